"""The shared feature pyramid, and the motion embedding over two frames' coarsest features."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.layers import ResidualBlock, encode_sinusoid, make_convolution, to_channels_last

COARSEST_CELL_PX = 16


class Encoder(nn.ModuleList):
    """One convolution and one residual block per level."""

    def __init__(self, level_channels: tuple[int, ...]) -> None:
        """`level_channels` run from full size to 1/16. A first value of 0 leaves the full-size level out."""
        widths = [channels for channels in level_channels if channels]
        strides = [1 if level_channels[0] else 2] + [2] * (len(widths) - 1)
        super().__init__(
            nn.Sequential(make_convolution(in_channels, out_channels, stride), ResidualBlock(out_channels))
            for (in_channels, out_channels), stride in zip(pairwise([3, *widths]), strides, strict=True)
        )

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        """Return (N, C, frames, h, w) features by their cell size in pixels, for (N, 3, frames, H, W) `images`."""
        x, pyramid = to_channels_last(images.transpose(1, 2).flatten(0, 1) * 3 - 1.5), {}
        for level in self:
            x = level(x)
            pyramid[images.shape[4] // x.shape[3]] = x.unflatten(0, (len(images), -1)).transpose(1, 2)
        return pyramid


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query_projection = nn.Linear(channels, channels)
        self.key_value_projection = nn.Linear(channels, 2 * channels)
        self.output_projection = nn.Sequential(nn.Linear(channels, channels), nn.LayerNorm(channels))

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        keys, values = self.key_value_projection(context)[:, None].chunk(2, 3)
        output = F.scaled_dot_product_attention(self.query_projection(tokens)[:, None], keys, values)
        return tokens + self.output_projection(output[:, 0])


class MotionEmbedding(nn.Module):
    """One block of single-head self-attention and cross-attention, with a sine position code."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = _Attention(channels), _Attention(channels)

    def forward(self, frame: Tensor, neighbor: Tensor) -> Tensor:
        """Return (N, 2C, h, w): the features of both frames."""
        _, channels, height, width = frame.shape
        y, x = torch.meshgrid(*(torch.arange(side, device=frame.device) for side in (height, width)), indexing="ij")
        position = torch.cat([encode_sinusoid(y, channels // 2), encode_sinusoid(x, channels // 2)], 2).flatten(0, 1)
        tokens = torch.cat([frame, neighbor]).flatten(2).mT + position
        tokens = self.self_attention(tokens, tokens)
        tokens = self.cross_attention(tokens, tokens.roll(len(frame), 0))
        return torch.cat(tokens.mT.unflatten(2, (height, width)).chunk(2), 1)
