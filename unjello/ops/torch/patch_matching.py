"""The pixel work of `ops.motion_search` in torch. `ops.cpu.patch_matching` is its twin."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from unjello.ops import motion_search as search
from unjello.ops.patch_grid import MARGIN_PX, PATCH_PX, PatchGrid, SearchGeometry, make_search_geometry
from unjello.ops.torch import matching as m


class _Atlas(NamedTuple):
    """A level's images with their margins, one above the other. Positions run from -1 to 1, as in `grid_sample`."""

    per_px: Tensor  # (2,)
    per_image: Tensor  # (2,): from one image to the next
    positions: Tensor  # (N, 64, 2): of the patches' pixels in the first image
    min_shift: Tensor  # (N, 2): the range of displacements that keeps a patch within its image's margin
    max_shift: Tensor
    stencil: Tensor  # (N, 5, 64): indices of the patches' pixels, then of those to the right, below, left and above
    candidate_costs: Tensor  # (2, 2): the switch cost and the outside cost, of the first candidate and of the others


@cache
def _make_atlas(origins: Tensor, image_count: int, height: int, width: int) -> _Atlas:
    corners, padded = origins.cpu().T + MARGIN_PX, torch.tensor([width, height]) + 2 * MARGIN_PX
    pixels = corners[:, None] + torch.cartesian_prod(torch.arange(PATCH_PX), torch.arange(PATCH_PX)).flip(1)
    per_px, stride = 2 / (padded * torch.tensor([1, image_count])), int(padded[0])
    atlas = _Atlas(
        per_px,
        torch.tensor([0, 2 / image_count]),
        (pixels + 0.5) * per_px - 1,
        -corners * per_px,
        (padded - PATCH_PX - 1 - corners) * per_px,
        (pixels[..., 1] * stride + pixels[..., 0])[:, None] + torch.tensor([0, 1, stride, -1, -stride])[:, None],
        torch.tensor([[0, search.SWITCH_COST], [search.PRIOR_OUTSIDE_COST, search.OUTSIDE_COST]]),
    )
    return _Atlas(*(tensor.to(origins.device) for tensor in atlas))


@cache
def _make_displacements(origins: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the (2, positions) first pixels of every patch inside the image, and their (N, positions) costs."""
    rows, columns = (torch.arange(length - PATCH_PX + 1.0, device=origins.device) for length in (height, width))
    positions = torch.cartesian_prod(rows, columns).flip(1).T.contiguous()
    distances = (positions[:, None] - origins[:, :, None]).square().sum(0)
    return positions, distances * (search.DISTANCE_COST / (height * height + width * width))


@cache
def _get_candidate_costs(candidate_costs: Tensor, count: int) -> Tensor:
    return torch.cat([candidate_costs[:, :1], candidate_costs[:, 1:].expand(-1, count - 1)], 1)[:, :, None]


class TorchPatchMatcher:
    """Motions are (B, K, N, 2) inside this class."""

    def __init__(self, images: Tensor, grid: PatchGrid, target_indices: Tensor, scale: Tensor) -> None:
        self._images, self._origins, self._target_indices = images, grid.origins, target_indices
        self._atlas = atlas = _make_atlas(grid.origins, *images.shape)
        padded = F.pad(F.pad(images, (1,) * 4, "replicate"), (MARGIN_PX - 1,) * 4, value=torch.nan)
        self._level = padded.flatten(0, 1)[None, None]
        self._positions = torch.addcmul(atlas.positions, target_indices[:, None, :, None, None], atlas.per_image)
        self._shift_per_motion = scale[:, None, :, None] * atlas.per_px
        self._inverse_scale = search.invert_gap(scale)[:, None, :, None]

        pixels = padded[: len(scale)].flatten(1)[:, atlas.stencil]
        self._templates = pixels[:, None, :, 0]
        self.variance = pixels[:, :, 0].var(-1, correction=0)
        self._cost_weight = (self.variance + search.NOISE_VARIANCE).reciprocal()[:, None]

        # The rows of `_solver` turn a patch's residual into its Gauss-Newton step. Differences are twice the gradient.
        differences = pixels[:, :, 1:3] - pixels[:, :, 3:]
        differences = differences - differences.mean(-1, keepdim=True)
        diagonal = differences.var(-1, correction=0, keepdim=True)
        xy = (differences[:, :, :1] * differences[:, :, 1:]).mean(-1, keepdim=True)
        diagonal = torch.add(
            diagonal + 4 * search.DAMPING, diagonal.sum(2, keepdim=True), alpha=search.RELATIVE_DAMPING
        )
        determinant = torch.addcmul(diagonal[:, :, :1] * diagonal[:, :, 1:], xy, xy, value=-1)
        solver = torch.addcmul(diagonal.flip(2) * differences, xy, differences.flip(2), value=-1)
        self._solver = (solver / (determinant * (PATCH_PX**2 / 2)))[:, None]

    def search_exhaustively(self) -> Tensor:
        positions, distance_costs = _make_displacements(self._origins, *self._images.shape[1:])
        windows = self._images.unfold(1, PATCH_PX, 1).unfold(2, PATCH_PX, 1).flatten(3).flatten(1, 2)
        templates = self._templates[:, 0] - self._templates[:, 0].mean(-1, keepdim=True)
        products = templates.flatten(0, 1) @ (windows - 128).mT
        errors = torch.add(windows.var(-1, correction=0)[:, None], products, alpha=-2 / PATCH_PX**2)
        errors = errors.gather(0, self._target_indices.reshape(1, -1, 1).expand(-1, -1, errors.shape[2]))
        costs = torch.addcmul(distance_costs, errors.view(len(templates), *distance_costs.shape), self._cost_weight.mT)
        return positions[:, costs.argmin(-1)].transpose(0, 1) - self._origins

    def compute_costs(self, candidates: Tensor) -> Tensor:
        return self._compute_cost(self._compute_residual(candidates.permute(0, 2, 3, 1)), search.OUTSIDE_COST)[0]

    def refine(self, candidates: Tensor, iteration_count: int) -> search.Matches:
        motion = candidates.permute(0, 2, 3, 1)
        if motion.shape[1] > 1:
            switch_costs, outside_costs = _get_candidate_costs(self._atlas.candidate_costs, motion.shape[1])
            costs = self._compute_cost(self._compute_residual(motion), outside_costs)[0] + switch_costs
            motion = motion.gather(1, costs.argmin(1, keepdim=True)[..., None].expand(-1, -1, -1, 2))
        for _ in range(iteration_count):
            residual = self._compute_residual(motion)
            step = (self._solver * residual[:, :, :, None]).nansum(-1).clamp(-search.MAX_STEP_PX, search.MAX_STEP_PX)
            motion = torch.addcmul(motion, step, self._inverse_scale, value=-1)

        def load_quality() -> tuple[Tensor, Tensor]:
            cost, outside = self._compute_cost(residual, search.PRIOR_OUTSIDE_COST)
            return cost[:, 0], 1 - outside[:, 0]

        return search.Matches(motion[:, 0].mT, load_quality)

    def _compute_residual(self, motion: Tensor) -> Tensor:
        """Return (B, K, N, 64), with NaN outside the image."""
        shift = (motion * self._shift_per_motion).clamp(self._atlas.min_shift, self._atlas.max_shift)
        grid = self._positions + shift[:, :, :, None]
        samples = F.grid_sample(self._level, grid.reshape(1, -1, PATCH_PX**2, 2), align_corners=False)
        return samples.view(grid.shape[:-1]) - self._templates

    def _compute_cost(self, residual: Tensor, outside_cost: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the cost, and the fraction of each patch that is outside the image."""
        outside = residual.isnan().float().mean(-1)
        error = torch.addcmul(
            residual.nan_to_num().var(-1, correction=0), outside * outside_cost, self.variance[:, None]
        )
        return error * self._cost_weight, outside


@cache
def _get_geometry(height: int, width: int, finest_pixel_px: int, device: torch.device) -> SearchGeometry:
    geometry = make_search_geometry(height, width, finest_pixel_px)
    return tree_map_only(np.ndarray, lambda array: torch.tensor(array, device=device), geometry)


class TorchMotionKernels:
    xp: Any = torch
    make_matcher = TorchPatchMatcher

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def get_geometry(self, height: int, width: int, finest_pixel_px: int) -> SearchGeometry:
        return _get_geometry(height, width, finest_pixel_px, self._device)

    def gather(self, field: Tensor, indices: Tensor) -> Tensor:
        return field[..., indices]

    def filter_median(self, field: Tensor, window: Tensor) -> Tensor:
        return field[..., window.T].median(-1).values

    def solve(self, matrix: Tensor, rhs: Tensor) -> Tensor:
        """Gauss-Jordan elimination, because `torch.linalg.solve` waits for the device."""
        system, count = torch.cat([matrix, rhs], 2), matrix.shape[1]
        identity = m.get_constant(tuple(np.eye(count).ravel().tolist()), self._device).view(count, count)
        for index in range(count):
            row, pivot = system[:, index : index + 1], slice(index, index + 1)
            system = torch.addcmul(system, identity[:, pivot] - system[:, :, pivot], row / row[:, :, pivot])
        return system[:, :, count:]

    def warp(self, image: Tensor, flow: Tensor) -> Tensor:
        return m.sample_grid(image[None], torch.addcmul(*_get_pixel_grid(*image.shape[1:], self._device), flow)[None])[
            0
        ]

    def upsample(self, field: Tensor) -> Tensor:
        return m.upsample_bilinear(field[None])[0]

    def downsample(self, image: Tensor, factor: int) -> Tensor:
        return m.downsample_area(image.float(), factor)


@cache
def _get_pixel_grid(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    like = torch.empty(1, 1, height, width, device=device)
    return m.make_identity_grid(like), m.get_grid_scale((width, height), like)
