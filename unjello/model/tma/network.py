"""The shipped `tma`: the paper's transformer inside a small U-Net that refines the live network's prediction."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.layers import (
    ResidualBlock,
    make_convolution,
    make_near_zero_head,
    project_to_channels_last,
    project_to_contiguous,
    to_channels_last,
)
from unjello.model.live.network import LiveConfig, LiveNet
from unjello.model.losses import compute_charbonnier_loss, compute_log_mse_loss
from unjello.model.network import Batch, Network, Prediction
from unjello.model.tma import base_prediction
from unjello.model.tma.base_prediction import BasePrediction
from unjello.model.tma.transformer import Transformer, TransformerConfig
from unjello.ops.cpu.convolution import NEGATIVE_SLOPE
from unjello.ops.cpu.voxels import BINS, VOXEL_UNIT
from unjello.ops.torch import matching as m
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes

_CELL_PX = 8  # of one token


@dataclass(frozen=True)
class TmaConfig(TransformerConfig):
    decoder_layer_count: int = 1
    offset_scale: float = 1.0
    time_scale: float = 16.0  # most channels of Eq. 4 hardly change between times 0 and 1
    half_channels: int = 32
    quarter_channels: int = 48
    steadiness: float = 0.0  # of the base model; see `LiveConfig`
    uses_flip_averaging: bool = False  # with the prediction for the rotated input: about 0.1 dB for twice the time
    has_base_model: bool = True  # False only in weights of format 1, whose paper forms refine the frame itself


class TmaNet(Network):
    architecture = "tma"
    batch_types = ("any", "any", "any", "single_frame")
    config: TmaConfig

    def __init__(self, config: TmaConfig) -> None:
        super().__init__(config)
        channels, half, quarter = config.channels, config.half_channels, config.quarter_channels
        has_base = config.has_base_model
        self.base_model = LiveNet(LiveConfig(steadiness=config.steadiness)).requires_grad_(False) if has_base else None
        self.frame_stem = nn.Sequential(
            nn.Conv2d(3, channels, _CELL_PX, _CELL_PX), make_convolution(channels, channels)
        )
        # Grouped, so that each head's channels hold one time interval.
        self.event_stem = nn.Sequential(
            make_convolution(BINS, 32, 2, config.head_count), make_convolution(32, channels, 2, config.head_count)
        )
        self.transformer = Transformer(config)

        # The U-Net carries the base prediction at half size, because tokens cannot hold its detail.
        fine_count = base_prediction.FINE_FEATURE_COUNT if has_base else 3
        coarse_count = base_prediction.COARSE_FEATURE_COUNT if has_base else 1
        self.fine_projection = make_convolution(fine_count, half, 2)
        self.coarse_projection = nn.Conv2d(coarse_count + BINS, half, 1)
        self.half_encoder, self.quarter_encoder = make_convolution(half, half), make_convolution(half, quarter, 2)
        self.query_bias_projection = nn.Conv2d(quarter, channels, 2, 2) if has_base else None
        self.token_upsampling = nn.Conv2d(channels, 4 * quarter, 1)
        self.quarter_upsampling = nn.Conv2d(quarter, half, 1)
        self.quarter_decoder = nn.Sequential(ResidualBlock(quarter, 2), ResidualBlock(quarter))
        self.row_context = nn.Conv2d(quarter, quarter, (3, 1), padding=(1, 0))
        self.half_decoder = ResidualBlock(half)
        self.head = make_near_zero_head(half, 4 * (3 + base_prediction.PROPOSAL_COUNT * has_base))
        self.shift_head = make_near_zero_head(quarter, base_prediction.SHIFT_COUNT) if has_base else None

    def predict(self, inputs: NetworkInputs) -> Prediction:
        image, flows = self._predict_once(inputs)
        if self.config.uses_flip_averaging and not self.training:
            image = (image + self._predict_once(inputs.rotate_180()).image.flip(-2, -1)) / 2
        return Prediction(image, flows)

    def loss(self, batch: Batch, progress: Any) -> Tensor:
        """L_error of Eq. 14. The trainer adds the other two terms."""
        compute_loss = compute_log_mse_loss if self.config.has_base_model else compute_charbonnier_loss
        return compute_loss(self._predict_once(batch.inputs).image, batch.ground_truth)

    def _predict_once(self, inputs: NetworkInputs) -> Prediction:
        height, width = inputs.intensity_estimate.shape[2:]
        images = m.pad_to_multiple(inputs.images.flatten(1, 2), 2).unflatten(1, (3, 3))
        inputs = inputs._replace(images=images, intensity_estimate=m.pad_to_multiple(inputs.intensity_estimate, 2))
        base = self._predict_base(inputs)
        image, flows = self._refine(base, *self._extract_features(inputs, base))
        return Prediction(image[..., :height, :width], flows)

    def _predict_base(self, inputs: NetworkInputs) -> BasePrediction:
        frame = inputs.images[:, :, 0]
        if self.base_model is None:
            half = frame[:, :1, ::2, ::2]
            time_map = RowTimes(inputs.timing, half.shape[2]).time.expand_as(half)
            flows = torch.zeros_like(half).expand(-1, 4, -1, -1)
            return BasePrediction(
                frame, m.make_identity_grid(frame)[None], flows, frame * 3 - 1.5, time_map * 3, [], []
            )
        with m.disable_autocast(frame):
            fields = self.base_model(inputs.planes, inputs.initial_motion, inputs.timing)
            return base_prediction.make_base_prediction(inputs, fields)

    def _extract_features(self, inputs: NetworkInputs, base: BasePrediction) -> tuple[Tensor, Tensor]:
        """Return the decoder's features at half and at quarter size, padded to whole tokens."""
        height, width = base.image.shape[2:]
        voxels = m.pad_to_multiple(F.softsign(inputs.voxels * (4 * VOXEL_UNIT)) * 2, _CELL_PX // 2)
        frame = to_channels_last(m.pad_to_multiple(inputs.images[:, :, 0] * 3 - 1.5, _CELL_PX))
        fine = to_channels_last(m.pad_to_multiple(base.fine_features, _CELL_PX))
        coarse = torch.cat([m.pad_to_multiple(base.coarse_features, _CELL_PX // 2), voxels], 1)
        half = project_to_channels_last(self.coarse_projection, coarse).add_(self.fine_projection(fine))
        half = half + self.half_encoder(half)
        quarter = self.quarter_encoder(half)

        # Padding extends the right and bottom sides, which moves normalized coordinates towards the top left.
        scale = m.get_constant((width / frame.shape[3], height / frame.shape[2]), frame.device)[:, None, None]
        reference_points = (m.downsample_area(m.pad_to_multiple(base.frame_grid, _CELL_PX), _CELL_PX) + 1) * scale - 1
        query_bias = None if self.query_bias_projection is None else self.query_bias_projection(quarter)
        tokens = self.transformer(
            inputs, self.frame_stem(frame), self.event_stem(to_channels_last(voxels)), reference_points, query_bias
        )

        quarter = quarter + F.pixel_shuffle(self.token_upsampling(tokens), 2)
        quarter = self.quarter_decoder(
            quarter + self.row_context(F.leaky_relu(quarter, NEGATIVE_SLOPE).mean(3, keepdim=True))
        )
        upsampled = F.interpolate(self.quarter_upsampling(quarter), scale_factor=2.0).to(half.dtype)
        return self.half_decoder(upsampled.add_(half)), quarter

    def _refine(self, base: BasePrediction, half: Tensor, quarter: Tensor) -> Prediction:
        height, width = base.image.shape[2:]
        outputs = F.pixel_shuffle(
            project_to_contiguous(self.head, F.leaky_relu(half, NEGATIVE_SLOPE, inplace=True)), 2
        )[..., :height, :width]
        color, *weights = outputs.split([3] + [1] * len(base.proposals), 1)
        if self.shift_head is None:
            return Prediction(base.image + color, base.flows)
        shift_weights = m.upsample_bilinear(project_to_contiguous(self.shift_head, quarter))
        shift = (torch.stack(base.shifts, 1) * shift_weights[:, :, None, : height // 2, : width // 2]).sum(1)
        # The first two proposals are the image's gradients, so their weights shift it: by `shift` half-size pixels.
        for axis, component in enumerate(m.upsample_bilinear(shift).split(1, 1)):
            weights[axis] = weights[axis] * 0.3 + component * 4
        image = torch.add(base.image, color, alpha=0.03)
        for weight, proposal in zip(weights, base.proposals, strict=True):
            image.addcmul_(weight, proposal, value=0.5)
        return Prediction(image, base.flows + shift.repeat(1, 2, 1, 1))
