"""The learned part of every stage."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.live.config import HEAD_CHANNELS
from unjello.ops.cpu.convolution import NEGATIVE_SLOPE
from unjello.ops.torch import matching as m


class Trunk(nn.Module):
    """Residual convolutions over new features and the previous stage's hidden state."""

    def __init__(
        self,
        input_projection: nn.Conv2d,
        hidden_channels: int,
        hidden_scale: int,
        dilations: tuple[int, ...],
        has_row_context: bool,
    ) -> None:
        """The hidden state has `hidden_channels`, and is upsampled by `hidden_scale`."""
        super().__init__()
        channels, self.input_projection, self.hidden_scale = (
            input_projection.out_channels,
            input_projection,
            hidden_scale,
        )
        self.hidden_projection = nn.Conv2d(hidden_channels, channels, 1, bias=False) if hidden_channels else None
        self.context = nn.Conv2d(2 * channels, channels, 1) if has_row_context else None
        self.layers = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=n, dilation=n) for n in dilations)
        self.head = nn.Conv2d(channels, HEAD_CHANNELS, 1)
        nn.init.normal_(self.head.weight, std=0.004)
        nn.init.zeros_(self.head.get_parameter("bias"))

    def forward(self, features: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the next hidden state and the head's output."""
        x = F.leaky_relu(self.input_projection(features), NEGATIVE_SLOPE)
        if self.hidden_projection is not None and hidden is not None:
            x = x + m.upsample_bilinear(self.hidden_projection(hidden), self.hidden_scale)
        for index, layer in enumerate(self.layers):
            x = x + F.leaky_relu(layer(x), NEGATIVE_SLOPE)
            if index == 0 and self.context is not None:
                row = x.mean(3, keepdim=True)
                x = x + self.context(torch.cat([row, row.mean(2, keepdim=True).expand_as(row)], 1))
        return x, self.head(x).float()  # motion needs more digits than half precision has
