"""The shipped `jamnet`: JAMNet's encoder and joint decoder, started from the initial motion.

Motion is kept as a velocity for each of the two frames and scaled by each row's time to the target, so the readout is
an input. docs/models.md lists the departures from the paper.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.jamnet.encoder import COARSEST_CELL_PX, Encoder, MotionEmbedding
from unjello.model.jamnet.level import DecoderLevel, LevelConfig, State
from unjello.model.layers import ResidualBlock, make_convolution, make_near_zero_head, project_to_contiguous
from unjello.model.losses import (
    compute_charbonnier_loss,
    compute_flow_loss,
    compute_log_mse_loss,
    compute_smoothness_loss,
)
from unjello.model.network import Batch, Network, Prediction
from unjello.ops.motion_fields import FrameMotion, split_channels
from unjello.ops.torch import matching as m
from unjello.ops.torch.compositing import CompositeFields, composite_image
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes


@dataclass(frozen=True)
class JamnetConfig:
    encoder_channels: tuple[int, ...] = (0, 8, 16, 24, 32)  # see `Encoder`
    embedding_channels: int = 32  # of the layers that read the motion embedding, at 1/16 size
    embedding_block_count: int = 0
    levels: tuple[tuple[Any, ...], ...] = (
        LevelConfig(8, 64, (2, 4, 8), 3, (2, 6)),
        LevelConfig(4, 32, (2, 4), 0, (2,)),
        LevelConfig(2, 16, (2,)),
    )
    hidden_channels: int = 16
    is_guided: bool = True  # by the initial motion and Lucas-Kanade steps; False only in weights of format 1


class Pyramids(NamedTuple):
    """(N, C, frames, h, w) tensors by their cell size in pixels."""

    images: dict[int, Tensor]
    features: dict[int, Tensor]


class JamnetFields(NamedTuple):
    flows: Tensor  # see `Prediction`
    mix: Tensor  # see `composite_image`
    color_residual: Tensor  # (N, 3, h, w), added to the composite


class Jamnet(Network):
    architecture = "jamnet"
    batch_types = ("frames_only",)
    config: JamnetConfig

    def __init__(self, config: JamnetConfig) -> None:
        super().__init__(config)
        feature_channels = {1 << index: channels for index, channels in enumerate(config.encoder_channels)}
        coarsest, channels = feature_channels[COARSEST_CELL_PX], config.embedding_channels
        self.encoder, self.embedding = Encoder(config.encoder_channels), MotionEmbedding(coarsest)
        self.embedding_trunk = make_convolution(2 * coarsest, channels)
        self.embedding_trunk.extend(ResidualBlock(channels) for _ in range(config.embedding_block_count))
        self.head = make_near_zero_head(channels, 4)
        self.hidden_projection = nn.Conv2d(channels, config.hidden_channels, 1)
        self.levels = [LevelConfig(*level) for level in config.levels]
        self.decoder = nn.ModuleList(
            DecoderLevel(level, feature_channels[level.cell_px], config.hidden_channels, config.is_guided)
            for level in self.levels
        )

    def predict(self, inputs: NetworkInputs) -> Prediction:
        fields = self.estimate_fields(inputs, self._make_pyramids(inputs))
        return Prediction(_composite(inputs, fields), fields.flows)

    def encode_frames(self, images: Tensor) -> Pyramids:
        """`images` are (N, 3, frames, H, W), at twice the working size. Each frame is encoded independently."""
        pyramid, stacked = {}, images.flatten(1, 2)
        for cell_px in (1, 2, 4, 8):
            stacked = m.downsample_area(stacked, min(cell_px, 2))
            pyramid[cell_px] = stacked.unflatten(1, (3, -1))
        return Pyramids({level.cell_px: pyramid[level.cell_px] for level in self.levels}, self.encoder(images))

    def estimate_fields(self, inputs: NetworkInputs, pyramids: Pyramids) -> JamnetFields:
        """`pyramids` replace `inputs.images`, which is not read."""
        return _make_fields(inputs, self._decode(inputs, pyramids)[-1][0])

    def loss(self, batch: Batch, progress: Any) -> Tensor:
        """The paper's terms, except the perceptual one, which the trainer adds; and the error of the true flow."""
        inputs, levels = batch.inputs, self._decode(batch.inputs, self._make_pyramids(batch.inputs))
        paper_loss = flow_loss = batch.ground_truth.new_zeros(())
        for state, images in levels:
            frame, neighbor = state.make_warp(inputs).apply(images)
            target = m.downsample_area(batch.ground_truth, batch.ground_truth.shape[3] // frame.shape[3])
            flows = state.compute_flows(inputs.timing)
            consistency = (compute_charbonnier_loss(frame, target) + compute_charbonnier_loss(neighbor, target)) / 2
            reconstruction = compute_charbonnier_loss(state.blend(frame, neighbor), target)
            paper_loss = paper_loss + reconstruction + consistency + compute_smoothness_loss(flows) / 500
            if self.config.is_guided:
                flow_loss = flow_loss + compute_flow_loss(flows, batch)
        # Every second pixel gives as good a gradient, at a quarter of the cost.
        image = _composite(inputs, _make_fields(inputs, levels[-1][0]), stride=2)
        image_loss = compute_log_mse_loss(image, batch.ground_truth[..., ::2, ::2])
        return image_loss + (2 * paper_loss + flow_loss * (0.6 - 0.4 * progress)) / len(levels)

    def _make_pyramids(self, inputs: NetworkInputs) -> Pyramids:
        size, images = [2 * side for side in inputs.planes.shape[2:]], inputs.images
        if list(images.shape[3:]) != size:
            images = F.interpolate(images.flatten(1, 2), size, mode="area").unflatten(1, (3, 3))
        return self.encode_frames(images)

    def _decode(self, inputs: NetworkInputs, pyramids: Pyramids) -> list[tuple[State, Tensor]]:
        """Return each decoder level's result, with the three frames at its size."""
        state, results = self._embed_motion(pyramids.features[COARSEST_CELL_PX], inputs), list[tuple[State, Tensor]]()
        for level, config in zip(self.decoder, self.levels, strict=True):
            images = pyramids.images[config.cell_px]
            state = State(*(m.resize_like(part, images) for part in state))  # U_P of the supplement's Eq. 1
            if self.config.is_guided and not results:
                motion = FrameMotion(*split_channels(inputs.initial_motion))
                velocities = state.velocities + motion.velocity.repeat(1, 2, 1, 1)
                state = state._replace(velocities=velocities, acceleration_flow=motion.acceleration_flow)
            state = level(state, pyramids.features[config.cell_px], images, inputs, level is self.decoder[-1])
            results.append((state, images))
        return results

    def _embed_motion(self, features: Tensor, inputs: NetworkInputs) -> State:
        frame, early, late = features.unbind(2)
        rows = RowTimes(inputs.timing, frame.shape[2])
        x = self.embedding_trunk(self.embedding(frame, torch.where(rows.early > 0, early, late)))
        velocities = project_to_contiguous(self.head, x) * (4 if self.config.is_guided else 32)
        # The nearer in time the neighbor's row is to the target, the more weight it starts with.
        neighbor_logit = (rows.time * rows.inverse_gap * -4 - 2.5).expand_as(velocities[:, :1])
        zeros = torch.zeros_like(velocities)
        return State(
            velocities, zeros[:, :2], neighbor_logit, zeros[:, :3], project_to_contiguous(self.hidden_projection, x)
        )


def _make_fields(inputs: NetworkInputs, state: State) -> JamnetFields:
    flows = state.compute_flows(inputs.timing) * (state.velocities.shape[3] / inputs.planes.shape[3])
    weight = state.neighbor_logit.sigmoid()
    mix = F.pad(torch.cat([1 - weight, weight], 1), (0, 0, 0, 0, 0, 2))
    has_neighbor = RowTimes(inputs.timing, weight.shape[2]).inverse_gap.ne(0)  # a single frame keeps its colors
    return JamnetFields(flows, mix, state.color_residual * has_neighbor)


def _composite(inputs: NetworkInputs, fields: JamnetFields, stride: int = 1) -> Tensor:
    """Return the last level's blend, made from the frames at their own size."""
    image = composite_image(inputs, CompositeFields(fields.flows[:, :2], fields.flows[:, 2:], fields.mix), stride)
    return image + m.resize_like(fields.color_residual, inputs.intensity_estimate)[..., ::stride, ::stride]
