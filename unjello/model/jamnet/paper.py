"""The supplement's network: two frames in, and the image synthesized level by level up to the input's size."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unjello.model.jamnet.encoder import COARSEST_CELL_PX, Encoder, MotionEmbedding
from unjello.model.layers import ResidualBlock, make_convolution, make_near_zero_head, to_channels_last
from unjello.model.losses import compute_charbonnier_loss, compute_smoothness_loss
from unjello.model.network import Batch, Network, Prediction
from unjello.ops.torch import matching as m
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes, unpack_timing


@dataclass(frozen=True)
class PaperJamnetConfig:
    encoder_channels: tuple[int, ...] = (16, 28, 40, 64, 96)  # from full size to 1/16
    decoder_channels: tuple[int, ...] = (192, 128, 80, 56, 6)  # from 1/16 to full size
    block_count: int = 3
    hidden_channels: int = 16


class _Outputs(NamedTuple):
    """The left side of the supplement's Eq. 1."""

    velocities: Tensor  # (N, 4, h, w) pixels of this level per period; times a row's time, they are the fields U
    image: Tensor  # G
    hidden: Tensor  # h


class _Decoder(nn.Module):
    """D of the supplement's Eq. 1."""

    def __init__(self, in_channels: int, channels: int, config: PaperJamnetConfig) -> None:
        super().__init__()
        blocks = (ResidualBlock(channels) for _ in range(config.block_count))
        self.trunk = nn.Sequential(make_convolution(in_channels, channels), *blocks)
        self.head = make_near_zero_head(channels, 4)
        self.synthesis = nn.Conv2d(channels, 3 + config.hidden_channels, 3, padding=1)

    def forward(self, features: Tensor) -> _Outputs:
        """The velocities are a residual."""
        x = self.trunk(to_channels_last(features))
        outputs = self.synthesis(x).float()
        return _Outputs(self.head(x).float() * 4, outputs[:, :3] * 0.5 + 0.5, outputs[:, 3:])


class PaperJamnet(Network):
    architecture = "jamnet"
    batch_types = ("frames_only",)
    config: PaperJamnetConfig

    def __init__(self, config: PaperJamnetConfig) -> None:
        super().__init__(config)
        coarsest, *finer = reversed(config.encoder_channels)
        self.encoder, self.embedding = Encoder(config.encoder_channels), MotionEmbedding(coarsest)
        in_channels = [2 * coarsest, *(2 * channels + 4 + 3 + config.hidden_channels for channels in finer)]
        self.decoder = nn.ModuleList(
            _Decoder(*channels, config) for channels in zip(in_channels, config.decoder_channels, strict=True)
        )

    def predict(self, inputs: NetworkInputs) -> Prediction:
        height, width = inputs.images.shape[3:]
        images, timing = _pad_inputs(inputs)
        velocities, image, _ = self._decode(images, timing)[-1]
        return Prediction(image[..., :height, :width], _compute_fields(velocities, timing)[..., :height, :width])

    def loss(self, batch: Batch, progress: Any) -> Tensor:
        """The paper's terms, except the perceptual one, which the trainer adds."""
        images, timing = _pad_inputs(batch.inputs)
        ground_truth, levels = m.pad_to_multiple(batch.ground_truth, COARSEST_CELL_PX), self._decode(images, timing)
        loss = compute_charbonnier_loss(levels[-1].image, ground_truth)
        for velocities, image, _ in levels:
            cell_px, fields = ground_truth.shape[3] // image.shape[3], _compute_fields(velocities, timing)
            target = m.downsample_area(ground_truth, cell_px)
            warped = _warp(m.downsample_area(images.flatten(1, 2), cell_px).unflatten(1, (3, 2)), fields)
            consistency = sum(compute_charbonnier_loss(frame, target) for frame in warped) / 2
            terms = compute_charbonnier_loss(image, target) + consistency + compute_smoothness_loss(fields) / 500
            loss = loss + terms / len(levels)
        return loss

    def _decode(self, images: Tensor, timing: Tensor) -> list[_Outputs]:
        coarsest, *finer = reversed(self.encoder(images).values())
        levels = [self.decoder[0](self.embedding(*coarsest.unbind(2)))]
        for index, features in enumerate(finer, 1):
            velocities, image, hidden = (m.upsample_bilinear(part) for part in levels[-1])  # U_P
            fields = _compute_fields(velocities * 2, timing)
            outputs = self.decoder[index](torch.cat([*_warp(features.float(), fields), fields / 8, image, hidden], 1))
            levels.append(outputs._replace(velocities=velocities * 2 + outputs.velocities))
        return levels


def _pad_inputs(inputs: NetworkInputs) -> tuple[Tensor, Tensor]:
    """Return the frame and the neighbor of its late rows, which is the previous frame, with the padded rows' timing."""
    images = m.pad_to_multiple(inputs.images[:, :, ::2].flatten(1, 2), COARSEST_CELL_PX).unflatten(1, (3, 2))
    timing = unpack_timing(inputs.timing)
    bottom = timing.top + (timing.bottom - timing.top) * (images.shape[3] / inputs.images.shape[3])
    return images, torch.cat(timing._replace(bottom=bottom, early_gap=timing.late_gap), 1).flatten(1)


def _compute_fields(velocities: Tensor, timing: Tensor) -> Tensor:
    rows = RowTimes(timing, velocities.shape[2])
    return torch.cat([velocities[:, :2] * rows.time, velocities[:, 2:] * (rows.time + rows.gap)], 1)


def _warp(pair: Tensor, fields: Tensor) -> list[Tensor]:
    """`pair` is (N, C, 2, h, w)."""
    identity, scale = m.make_identity_grid(fields), m.get_grid_scale((fields.shape[3], fields.shape[2]), fields)
    grids = (identity + field * scale for field in fields.split(2, 1))
    return [m.sample_grid(frame, grid) for frame, grid in zip(pair.unbind(2), grids, strict=True)]
