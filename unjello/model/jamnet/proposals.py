"""Closed-form proposals for the velocity, which the shipped network's decoder weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.model.live.config import MIN_GRADIENT_ENERGY
from unjello.ops.torch import matching as m
from unjello.ops.torch.rows import RowTimes

_SEARCH_SHARPNESS = 16.0  # of the softmax over matching costs, which are relative to their mean


class Warp:
    """The positions of a level's pixels in the frame and in the neighbor."""

    def __init__(self, flows: Tensor, timing: Tensor, working_size: tuple[int, int], copy_count: int = 1) -> None:
        """`flows` are in working pixels, and hold `copy_count` candidates side by side."""
        self.rows = RowTimes(timing, flows.shape[2])
        identity = m.make_identity_grid(flows[..., : flows.shape[3] // copy_count]).repeat(1, 1, copy_count)
        scale = m.get_grid_scale(working_size, flows)
        self.frame_grid, self.neighbor_grid = (identity + flow * scale for flow in flows.split(2, 1))

    def apply(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """`frames` is (N, C, 3, h, w): the frame, and the neighbors of its early and late rows."""
        neighbor = m.sample_neighbors(frames[:, :, 1:].flatten(2, 3), self.neighbor_grid, self.rows.early)
        return m.sample_grid(frames[:, :, 0], self.frame_grid), neighbor


def compute_lucas_kanade_step(frame: Tensor, neighbor: Tensor) -> Tensor:
    """Return the remaining displacement from the warped gray `frame` to the warped `neighbor`, of under 3 pixels."""
    (dx, dy), residual = m.compute_gradients((frame + neighbor) / 2), frame - neighbor
    products = torch.cat([dx * dx, dx * dy, dy * dy, dx * residual, dy * residual], 1)
    xx, xy, yy, rhs_x, rhs_y = m.apply_binomial_filter(m.apply_binomial_filter(products)).split(1, 1)
    return F.softsign(m.solve_lucas_kanade(xx, xy, yy, rhs_x, rhs_y, MIN_GRADIENT_ENERGY * 4) / 3) * 3


def search_cost_volume(frame: Tensor, neighbor: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Return the soft-argmin displacement between two warped feature maps, in cells, and 3 channels of confidence."""
    batch_size, channels, height, width = frame.shape
    side = 2 * radius + 1
    shifted = F.unfold(F.pad(neighbor, (radius,) * 4, mode="replicate"), side)
    costs = (shifted.view(batch_size, channels, side * side, height, width) - frame[:, :, None]).abs().mean(1)
    costs = F.avg_pool2d(costs, 3, 1, 1)
    costs = costs / (costs.mean(1, keepdim=True) + 1e-6)
    probabilities = (costs * -_SEARCH_SHARPNESS).softmax(1)
    offsets = (torch.arange(side, device=frame.device, dtype=costs.dtype) - radius)[:, None, None]
    grid = probabilities.unflatten(1, (side, side))
    displacement = torch.stack([(grid.sum(1) * offsets).sum(1), (grid.sum(2) * offsets).sum(1)], 1)
    center = side * side // 2
    confidence = [probabilities.amax(1), costs.amin(1), costs[:, center]]
    return displacement, torch.stack(confidence, 1).detach() * 2 - 1


def gather_candidates(field: Tensor, distances: tuple[int, ...]) -> Tensor:
    """Return (N, C, h, K, w): `field` itself, then as it is at each of `distances` to the left, right, top, bottom."""
    margin, (height, width) = max(distances), field.shape[2:]
    padded = F.pad(field, (margin,) * 4, mode="replicate")
    offsets = [(0, 0)] + [offset for d in distances for offset in ((-d, 0), (d, 0), (0, -d), (0, d))]
    return torch.stack(
        [padded[..., margin + y : margin + y + height, margin + x : margin + x + width] for x, y in offsets], 3
    )
