"""Closed-form building blocks of motion estimation, on (N, C, H, W) tensors.

A flow points from the target image into a frame. A grid runs from -1 to 1 between the image's outer edges.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.ops.motion_fields import make_row_smoother


@cache
def get_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """It is made once, because a copy from the host cannot be part of a CUDA graph."""
    with torch.inference_mode(False):  # training may use it later
        return torch.tensor(values, device=device)


def disable_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Suspend mixed precision, which is too coarse for geometry."""
    is_enabled = not like.is_meta and torch.is_autocast_enabled(like.device.type)
    return torch.autocast(like.device.type, enabled=False) if is_enabled else nullcontext()


def interpolate(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return torch.addcmul(start, end - start, weight)  # unlike torch.lerp, it accepts mixed precision


def make_cell_centers(count: int, like: Tensor) -> Tensor:
    """Return the centers of `count` equal cells of -1 to 1."""
    return (torch.arange(count, dtype=like.dtype, device=like.device) * 2 + 1) / count - 1


def make_identity_grid(like: Tensor) -> Tensor:
    """Return (2, h, w): the x and y of each pixel of `like`."""
    x, y = torch.meshgrid(make_cell_centers(like.shape[3], like), make_cell_centers(like.shape[2], like), indexing="xy")
    return torch.stack([x, y])


def get_grid_scale(size: tuple[int, int], like: Tensor) -> Tensor:
    """Return (2, 1, 1): one pixel of an image of `size` (width, height), in grid units."""
    return get_constant((2 / size[0], 2 / size[1]), like.device)[:, None, None]


def sample_grid(image: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    return F.grid_sample(image, grid.permute(0, 2, 3, 1), mode, "border", align_corners=False)


def sample_neighbors(stacked: Tensor, grid: Tensor, early: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample the upper image of `stacked` for the `early` rows and the lower one for the others, in one pass."""
    edge = 1 - 2 / stacked.shape[2]
    x, y = grid.split(1, 1)
    return sample_grid(stacked, torch.cat([x, y.clamp(-edge, edge) * 0.5 + (0.5 - early)], 1), mode)


def upsample_bilinear(field: Tensor, factor: int = 2) -> Tensor:
    return field if factor == 1 else F.interpolate(field, scale_factor=float(factor), mode="bilinear")


def downsample_area(field: Tensor, factor: int = 2) -> Tensor:
    return field if factor == 1 else F.avg_pool2d(field, factor)


def resize_like(field: Tensor, like: Tensor) -> Tensor:
    """Resize bilinearly to the height and width of `like`."""
    is_same_size = field.shape[-2:] == like.shape[-2:]
    return field if is_same_size else F.interpolate(field, like.shape[-2:], mode="bilinear")


def pad_to_multiple(image: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column until both sides are a multiple of `multiple`."""
    right, bottom = -image.shape[3] % multiple, -image.shape[2] % multiple
    return F.pad(image, (0, right, 0, bottom), mode="replicate") if right or bottom else image


def pool_and_concatenate(fields: list[Tensor], factor: int) -> Tensor:
    """On a CPU, pooling first keeps the large tensors in cache. On a GPU, concatenating first saves kernel launches."""
    if fields[0].is_cpu:
        return torch.cat([downsample_area(field, factor) for field in fields], 1)
    return downsample_area(torch.cat(fields, 1), factor)


def compute_gradients(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the central differences along x and y."""
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    return (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) * 0.5, (
        padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    ) * 0.5


def apply_binomial_filter(field: Tensor) -> Tensor:
    """3x3, with a zero border."""
    kernel, channels = (
        get_constant(tuple(a * b / 16 for a in (1, 2, 1) for b in (1, 2, 1)), field.device),
        field.shape[1],
    )
    with disable_autocast(field):
        return F.conv2d(field, kernel.view(3, 3).expand(channels, 1, 3, 3), padding=1, groups=channels)


def smooth_across_rows(field: Tensor, sigma_rows: float) -> Tensor:
    with disable_autocast(field):
        return make_row_smoother(torch, field, sigma_rows) @ field


def solve_lucas_kanade(xx: Tensor, xy: Tensor, yy: Tensor, rhs_x: Tensor, rhs_y: Tensor, min_damping: float) -> Tensor:
    """Solve the damped 2x2 normal equations for each channel of the right-hand side: all x results, then all y."""
    damping = (xx + yy) * 0.03 + min_damping
    xx, yy = xx + damping, yy + damping
    return torch.cat([yy * rhs_x - xy * rhs_y, xx * rhs_y - xy * rhs_x], 1) / (xx * yy - xy * xy)


def fit_rows(terms: Tensor, damping: Tensor, sigma_rows: float) -> Tensor:
    """Return the flow, a parabola along each row, that best solves the normal equations of whole rows.

    All pixels of a row share one instant, so camera motion gives each row a smooth flow, which the whole row measures
    far more precisely than any local window. `terms` is (N, 5, h, w): xx, xy, yy, and the right-hand sides in x and y.
    """
    count, _, height, width = terms.shape
    x = make_cell_centers(width, terms)
    basis = torch.stack([torch.ones_like(x), x * 1.73, x * x * 3.35 - 1.12])  # orthonormal
    rows = torch.arange(height, dtype=terms.dtype, device=terms.device)
    window = torch.exp(-0.5 * ((rows[:, None] - rows) / sigma_rows) ** 2)
    pairs = (basis[:, None] * basis).flatten(0, 1) / width
    moments = (window / window.sum(1, keepdim=True)) @ (terms @ pairs.T)  # (N, 5, h, 9)
    moments = moments.permute(1, 3, 0, 2).reshape(45, -1)
    # The augmented 6x7 system, gathered from the moments; the right-hand sides need only the constant's products.
    indices = [
        [9 * (i // 3 + j // 3) + 3 * (i % 3) + j % 3 for j in range(6)] + [9 * (3 + i // 3) + i % 3] for i in range(6)
    ]
    identity = get_constant(tuple(float(i == j) for i in range(6) for j in range(7)), terms.device).view(6, 7, 1)
    system = moments.index_select(0, get_constant(tuple(chain(*indices)), terms.device)).view(6, 7, -1)
    system = system + identity * (system * 0.002 + damping)
    for i in range(6):  # Gauss-Jordan elimination, which needs no pivoting on a positive definite system
        row = system[i : i + 1]
        system = system - (system[:, i : i + 1] - identity[:, i : i + 1]) * (row / row[:, i : i + 1])
    return system[:, 6].reshape(2, 3, count, height).permute(2, 0, 3, 1) @ basis
