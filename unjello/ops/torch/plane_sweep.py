"""`ops.cpu.plane_sweep` in torch. Everything is float32, which holds the whole-number costs exactly."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.ops.cpu.plane_sweep import MAX_PIXEL_COST
from unjello.ops.rectification import DISPARITY_CELL_PX as CELL_PX
from unjello.ops.torch import matching as m
from unjello.ops.torch.resampling import extract_windows


def compute_costs(reference: Tensor, target: Tensor, discounts: Tensor) -> Tensor:
    (height, width), plane_count = reference.shape, target.shape[1] - reference.shape[1]
    differences = (
        (reference[:, :, None] - target.unfold(1, plane_count, 1)[:, :width]).abs_().clamp_(max=MAX_PIXEL_COST)
    )
    costs = differences.reshape(height // CELL_PX, CELL_PX, width // CELL_PX, CELL_PX, plane_count).sum((1, 3))
    return costs - discounts.unfold(1, plane_count, CELL_PX)[:, : width // CELL_PX]


def aggregate_costs(
    costs: Tensor, prior: Tensor, prior_slopes: Tensor, max_prior_cost: int, step_penalty: int, jump_penalty: int
) -> Tensor:
    """The paths of all four directions advance together, and their minima are subtracted after the scan."""
    height, width, plane_count = costs.shape
    distances = (torch.arange(plane_count, device=costs.device) - prior.trunc()[:, :, None]).abs_()
    unary = torch.addcmul(costs + jump_penalty, distances.clamp_(max=max_prior_cost), prior_slopes[:, :, None])
    step_count, across = max(height, width), unary.transpose(0, 1)
    directions = unary, unary.flip(0), across, across.flip(0)
    steps = torch.cat([F.pad(part, (0, 0, 0, 0, 0, step_count - len(part))) for part in directions], 1)

    paths = costs.new_full((step_count + 1, steps.shape[1], plane_count + 2), torch.inf)  # a sentinel at both ends
    paths[0, :, 1:-1].zero_()
    minima = costs.new_empty(step_count, steps.shape[1], 1)
    penalties = m.get_constant((float(step_penalty), 0.0, float(step_penalty)), costs.device) - jump_penalty
    for step in range(step_count):
        torch.amin(paths[step], 1, keepdim=True, out=minima[step])
        nearby = (paths[step].unfold(1, 3, 1) + penalties).amin(2)
        torch.add(steps[step], torch.minimum(nearby, minima[step]), out=paths[step + 1, :, 1:-1])
    down, up, right, left = (paths[1:, :, 1:-1] - minima).split([width, width, height, height], 1)
    return down[:height] + up[:height].flip(0) + (right[:width] + left[:width].flip(0)).transpose(0, 1)


def select_planes(total: Tensor, costs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    best_costs, planes = total.min(2)
    return planes.float(), best_costs, costs.mean(2) - costs.gather(2, planes[:, :, None])[:, :, 0]


def compute_normal_equations(reference: Tensor, target: Tensor, planes: Tensor, noise: float) -> Tensor:
    (height, width), device = planes.shape, planes.device
    positions = (torch.arange(0, width * CELL_PX, CELL_PX, device=device) + planes).clamp_(
        1, target.shape[1] - CELL_PX - 2
    )
    starts = positions.long()
    columns = (starts[:, :, None] + torch.arange(-1, CELL_PX + 2, device=device)).view(height, 1, -1)
    taps = target.reshape(height, CELL_PX, -1).gather(2, columns.expand(-1, CELL_PX, -1)).unflatten(2, (width, -1))
    values = torch.lerp(taps[..., :-1], taps[..., 1:], (positions - starts)[:, None, :, None])
    residuals = reference.reshape(height, CELL_PX, width, CELL_PX) - values[..., 1:-1]
    slopes = (values[..., 2:] - values[..., :-2]) * 0.5
    sums = torch.stack([slopes * slopes, slopes * residuals, residuals * residuals]).sum((2, 4))
    return sums[:2] / (sums[2] + noise)


def solve_within_surfaces(planes: Tensor, equations: Tensor, radius: int, tolerance: float, damping: float) -> Tensor:
    weights = equations[0] + damping
    windows = extract_windows(torch.stack([planes, weights * planes + equations[1], weights]), radius, "constant")
    similarities = (1 - ((planes[:, :, None] - windows[0]) * (1 / tolerance)).square()).clamp_(min=0)
    numerator, denominator = (windows[1:] * similarities).sum(3)
    return numerator / denominator


def find_occlusions(planes: Tensor, costs: Tensor, plane_count: int) -> Tensor:
    height, width = planes.shape
    columns = torch.arange(width, device=planes.device)
    targets = columns + (planes / CELL_PX + 0.5).long()
    keys = costs.long() * width + columns  # the lowest cost, and of equal costs the first column
    owners = keys.new_zeros(height, width + plane_count // CELL_PX + 2)
    owners.scatter_reduce_(1, targets, keys, "amin", include_self=False)
    return ((owners.gather(1, targets) % width - columns).abs() > 1).float()
