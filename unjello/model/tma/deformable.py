"""Deformable cross-attention in plain torch. Features are (N, h, w, C)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.tma.attention import make_feed_forward
from unjello.ops.torch import matching as m


def sum_sampled_values(values: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Return, for each query and head, the weighted sum of `values` at that head's points, which is zero outside.

    `points` is (N, h, w, heads, K, 2), from -1 to 1, and `weights` is (N, h, w, heads, K).
    """
    batch_size, height, width, head_count, _ = weights.shape
    values = values.float().permute(0, 3, 1, 2).reshape(batch_size * head_count, -1, *values.shape[1:3])
    points, weights = (x.flatten(1, 2).transpose(1, 2).flatten(0, 1) for x in (points, weights))
    sums = (F.grid_sample(values, points, align_corners=False) * weights[:, None]).sum(3)
    return sums.view(batch_size, -1, height, width).permute(0, 2, 3, 1)


class DeformableAttention(nn.Module):
    """Each query predicts sampling points around its reference point, and a weight for each."""

    def __init__(self, channels: int, head_count: int, point_count: int, offset_scale: float) -> None:
        """`offset_scale` is the offset, in cells, that an output of 1 stands for."""
        super().__init__()
        self.head_count, self.offset_scale = head_count, offset_scale
        self.norm, self.value_projection = nn.LayerNorm(channels), nn.Linear(channels, channels)
        self.head = nn.Linear(channels, head_count * point_count * 3)  # each point's offset and weight
        self.output_projection, self.feed_forward = nn.Linear(channels, channels), make_feed_forward(channels)
        # Each head's points start one cell apart along its own direction, with the first on the reference point.
        angles = torch.arange(head_count)[:, None] * (2 * math.pi / head_count)
        distances = torch.arange(point_count) / offset_scale
        x, y = angles.cos() * distances, angles.sin() * distances
        nn.init.zeros_(self.head.weight)
        self.head.bias = nn.Parameter(torch.stack([x, y, torch.zeros_like(x)], 2).flatten())

    def forward(self, queries: Tensor, context: Tensor, reference_points: Tensor) -> Tensor:
        """`reference_points` is (N, 2, h, w), from -1 to 1."""
        outputs = self.head(self.norm(queries)).float().unflatten(3, (self.head_count, -1, 3))
        offsets, logits = outputs.split([2, 1], 5)
        scale = m.get_grid_scale((context.shape[2], context.shape[1]), offsets).flatten() * self.offset_scale
        points = reference_points.permute(0, 2, 3, 1)[:, :, :, None, None] + offsets * scale
        values = sum_sampled_values(self.value_projection(context), points, logits[..., 0].softmax(4))
        queries = queries + self.output_projection(values)
        return queries + self.feed_forward(queries)
