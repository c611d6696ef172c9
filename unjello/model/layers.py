"""Building blocks that the networks share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.ops.cpu.convolution import NEGATIVE_SLOPE


def make_convolution(in_channels: int, out_channels: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    """Return a convolution and its activation. Stride 2 has a 4x4 kernel, so that outputs stay centered on inputs."""
    convolution = nn.Conv2d(in_channels, out_channels, 2 + stride, stride, 1, groups=groups)
    return nn.Sequential(convolution, nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))


def make_near_zero_head(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Return an output layer that starts near zero, so that an untrained network keeps its initial estimate."""
    head = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.normal_(head.weight, std=0.002)
    nn.init.zeros_(head.get_parameter("bias"))
    return head


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(F.leaky_relu(self.first(x), NEGATIVE_SLOPE, inplace=True)).add_(x)


def encode_sinusoid(position: Tensor, channels: int) -> Tensor:
    """Eq. 4 of the time-aware paper, along a new last axis: sines at even indices and cosines at odd ones."""
    frequencies = torch.exp(torch.arange(0, channels, 2, device=position.device) * (-math.log(10000) / channels))
    angles = position[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def to_channels_last(features: Tensor) -> Tensor:
    """Return `features` in the memory format in which convolutions are fastest."""
    return features.contiguous(memory_format=torch.channels_last)


def project_to_channels_last(projection: nn.Conv2d, features: Tensor) -> Tensor:
    """Apply a 1x1 convolution to contiguous `features`. The matrix product changes the memory format for free."""
    weight = projection.weight.flatten(1).T.expand(len(features), -1, -1)
    outputs = torch.baddbmm(projection.get_parameter("bias"), features.flatten(2).mT, weight)
    return outputs.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)


def project_to_contiguous(projection: nn.Conv2d, features: Tensor) -> Tensor:
    """Apply a 1x1 convolution to channels-last `features`, and return contiguous float32."""
    weight = projection.weight.flatten(1).expand(len(features), -1, -1)
    outputs = torch.baddbmm(projection.get_parameter("bias")[:, None], weight, features.flatten(2))
    return outputs.unflatten(2, features.shape[2:]).float()
