"""The paper's network: one frame and its events in, and the image synthesized from the decoder's features alone."""

from typing import Any

import torch
from torch import Tensor, nn

from unjello.model.layers import ResidualBlock, make_convolution, to_channels_last
from unjello.model.losses import compute_charbonnier_loss
from unjello.model.network import Batch, Network, Prediction
from unjello.model.tma.transformer import Transformer, TransformerConfig
from unjello.ops.cpu.voxels import BINS, VOXEL_UNIT
from unjello.ops.torch import matching as m
from unjello.ops.torch.inputs import NetworkInputs

_CELL_PX = 4  # of one token


class PaperTmaNet(Network):
    architecture = "tma"
    config: TransformerConfig

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        channels, group_count = config.channels, config.head_count
        self.frame_stem = nn.Sequential(nn.Conv2d(3, channels, _CELL_PX, _CELL_PX), ResidualBlock(channels))
        # Grouped, so that each head's channels hold one time interval.
        self.event_stem = nn.Sequential(
            make_convolution(BINS, channels, 2, group_count), make_convolution(channels, channels, 1, group_count)
        )
        self.transformer = Transformer(config)
        self.reconstruction = nn.Sequential(
            ResidualBlock(channels), ResidualBlock(channels), nn.Conv2d(channels, 3 * _CELL_PX**2, 3, padding=1)
        )

    def predict(self, inputs: NetworkInputs) -> Prediction:
        """The network has no explicit motion, so the flows are zero."""
        height, width = inputs.images.shape[3:]
        frame = self.frame_stem(to_channels_last(m.pad_to_multiple(inputs.images[:, :, 0] * 6 - 3, _CELL_PX)))
        events = self.event_stem(to_channels_last(m.pad_to_multiple(inputs.voxels * (4 * VOXEL_UNIT), _CELL_PX // 2)))
        flows = inputs.timing.new_zeros(len(frame), 4, *frame.shape[2:])
        features = self.transformer(inputs, frame, events, m.make_identity_grid(flows)[None], None)
        image = torch.pixel_shuffle(self.reconstruction(features).float().contiguous(), _CELL_PX)
        return Prediction(image[..., :height, :width] * 0.25 + 0.5, flows)

    def loss(self, batch: Batch, progress: Any) -> Tensor:
        """L_error of Eq. 14. The trainer adds the other two terms."""
        return compute_charbonnier_loss(self.predict_image(batch.inputs), batch.ground_truth)
