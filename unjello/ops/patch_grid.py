"""The geometry of the motion search: a grid of patches per pyramid level, and the linear operators on those grids.

All of it depends only on the image size. Fields on a grid are (..., N), with the N patches in row-major order.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

CELL_PX = 4  # the side of one cell of the search's output, in input pixels
PATCH_PX = 8
_STRIDE_PX = 4
MARGIN_PX = PATCH_PX + 2  # around each image of a level: one replicated pixel, then NaN
_HYPOTHESIS_COUNTS = (15, 48, 32)  # translations, similarities and affine maps
_MAX_COARSEST_PIXEL_COUNT = 1600  # the exhaustive search is quadratic in this
_NEIGHBOR_OFFSETS = ((0, 0), (0, -1), (0, 1), (-1, 0), (1, 0))  # [row, column]
_FILL_SIGMA = 1.5  # in patches


class Separable(NamedTuple):
    """A linear operator on fields that acts on rows and on columns independently."""

    vertical: Any  # (output rows, input rows)
    horizontal: Any  # (input columns, output columns)

    def apply(self, field: Any) -> Any:
        batch_shape = field.shape[:-1]
        field = field.reshape(-1, self.vertical.shape[1], self.horizontal.shape[0])
        return (self.vertical @ (field @ self.horizontal)).reshape(*batch_shape, -1)


class PatchGrid(NamedTuple):
    """The patches of one pyramid level. Arrays are numpy's, or their copies on a device."""

    pixel_px: int  # the size of this level's pixel, in pixels of the input
    image_shape: tuple[int, int]
    shape: tuple[int, int]
    origins: Any  # (2, N) int64: the x and y of each patch's first pixel
    row_positions: Any  # (N,): the patch center, from 0 at the top edge to 1 at the bottom edge
    basis: Any  # (2 * N, P): the global motion model's x components, then its y components
    neighbors: Any  # (5, N): each patch's own index, and those of the four patches at a distance of 2
    window: Any  # (9, N): the indices of the 3x3 patches around each
    parents: Any  # (4, N): the patches of the next coarser grid that lie diagonally around each patch
    nearest_parent: Any  # (1, N)
    upsample: Separable  # from the next coarser grid
    blur: Separable


class SearchGeometry(NamedTuple):
    grids: tuple[PatchGrid, ...]  # from coarse to fine
    hypothesis_indices: Any  # (K, 6): which of the coarsest grid's 2 * N motion components define each hypothesis
    hypothesis_weights: Any  # (K, 6, 2 * N): from those components to the hypothesis at every patch
    ridge: Any  # (P, P): the regularizer of the global motion model
    to_cells: Separable  # from the finest grid to the output's cells
    cell_positions: Any  # (h/4, 1): as `PatchGrid.row_positions`


@lru_cache(maxsize=16)
def make_search_geometry(height: int, width: int, finest_pixel_px: int) -> SearchGeometry:
    """`height` and `width` are at least PATCH_PX * `finest_pixel_px`."""
    pixel_sizes = [finest_pixel_px]
    while (
        height * width > _MAX_COARSEST_PIXEL_COUNT * pixel_sizes[0] ** 2
        and min(height, width) >= 2 * PATCH_PX * pixel_sizes[0]
    ):
        pixel_sizes.insert(0, 2 * pixel_sizes[0])
    grids = tuple(_make_grid(height, width, pixel_px) for pixel_px in pixel_sizes)
    vertical, horizontal = (
        _make_interpolation(_get_centers(length, finest_pixel_px), np.arange(CELL_PX / 2, length, CELL_PX))
        for length in (height, width)
    )
    to_cells = Separable(vertical, horizontal.T.copy())
    cell_positions = (np.arange(CELL_PX / 2, height, CELL_PX, dtype=np.float32) / height)[:, None]
    ridge = np.diag(np.array([1e-5] * 2 + [1e-4] * 4 + [1e-3] * 2, np.float32))
    return SearchGeometry(grids, *_make_hypotheses(grids[0]), ridge, to_cells, cell_positions)


def _get_origins(length: int, pixel_px: int) -> np.ndarray:
    """Evenly spaced, with the first and last patch at the image's edges."""
    last = max(length // pixel_px - PATCH_PX, 0)
    return np.linspace(0, last, -(-last // _STRIDE_PX) + 1).round().astype(np.int64)


def _get_centers(length: int, pixel_px: int) -> np.ndarray:
    return (_get_origins(length, pixel_px) + PATCH_PX / 2) * pixel_px


def _make_interpolation(source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Return the (destination, source) matrix of linear interpolation, which extrapolates beyond the ends."""
    matrix = np.stack([np.interp(destination, source, unit) for unit in np.eye(len(source))], 1)
    if len(source) > 2:
        for end, inner in ((0, 2), (-1, -3)):
            excess = ((destination - source[end]) / (source[end] - source[inner])).clip(0, 1)
            matrix[:, end] += excess
            matrix[:, inner] -= excess
    return matrix.astype(np.float32)


def _make_blur(count: int) -> np.ndarray:
    """A heavy-tailed kernel, so that patches far from any match still get the nearest ones' mean."""
    distance = (np.arange(count)[:, None] - np.arange(count)) / _FILL_SIGMA
    kernel = (1 + distance**2) ** -2
    return (kernel / kernel.sum(1).max()).astype(np.float32)


def _flatten_indices(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return np.ravel_multi_index((rows[:, None], columns[None]), shape, mode="clip").ravel()


def _make_grid(height: int, width: int, pixel_px: int) -> PatchGrid:
    y, x = (_get_centers(length, pixel_px) for length in (height, width))
    coarse_y, coarse_x = (_get_centers(length, 2 * pixel_px) for length in (height, width))
    shape, rows, columns = (len(y), len(x)), np.arange(len(y)), np.arange(len(x))
    above, left = np.searchsorted(coarse_y, y) - 1, np.searchsorted(coarse_x, x) - 1
    u, v = (part.ravel() * 2 / max(height, width) for part in np.meshgrid(x - width / 2, y - height / 2))
    one, zero = np.ones_like(u), np.zeros_like(u)
    # Translation, the other affine terms, and the two perspective terms of a homography.
    basis = [(one, zero), (zero, one), (u, zero), (v, zero), (zero, u), (zero, v), (u * u, u * v), (u * v, v * v)]
    coarse_shape = len(coarse_y), len(coarse_x)
    return PatchGrid(
        pixel_px,
        (height // pixel_px, width // pixel_px),
        shape,
        np.stack(np.meshgrid(_get_origins(width, pixel_px), _get_origins(height, pixel_px))).reshape(2, -1),
        np.repeat(y / height, len(x)).astype(np.float32),
        np.array(basis, np.float32).reshape(len(basis), -1).T.copy(),
        np.stack([_flatten_indices(rows + 2 * dy, columns + 2 * dx, shape) for dy, dx in _NEIGHBOR_OFFSETS]),
        np.stack([_flatten_indices(rows + dy, columns + dx, shape) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]),
        np.stack([_flatten_indices(above + dy, left + dx, coarse_shape) for dy in (-1, 2) for dx in (-1, 2)]),
        _flatten_indices(abs(y[:, None] - coarse_y).argmin(1), abs(x[:, None] - coarse_x).argmin(1), coarse_shape)[
            None
        ],
        Separable(_make_interpolation(coarse_y, y), _make_interpolation(coarse_x, x).T.copy()),
        Separable(_make_blur(len(y)), _make_blur(len(x))),
    )


def _make_hypotheses(grid: PatchGrid) -> tuple[np.ndarray, np.ndarray]:
    """Hypothesis 0 is no motion. The others pass through the matches of one, two or three random patches."""
    patch_count, rng = grid.origins.shape[1], np.random.default_rng(0)
    x, y = grid.origins - grid.origins.mean(1, keepdims=True)
    one, zero = np.ones_like(x), np.zeros_like(x)
    translation = [(one, zero), (zero, one)]
    families = translation, [*translation, (x, y), (-y, x)], [*translation, (x, zero), (y, zero), (zero, x), (zero, y)]
    indices, weights = [np.zeros(6, np.int64)], [np.zeros((6, 2 * patch_count))]
    for family, count in zip(families, _HYPOTHESIS_COUNTS, strict=True):
        basis = np.reshape(family, (len(family), -1))
        samples = rng.integers(patch_count, size=(4 * count, len(family) // 2))
        samples = np.hstack([samples, samples + patch_count])
        # Patches that are close together or in a line would magnify the errors of their matches.
        spreads = np.abs(np.linalg.det(basis.T[samples]))
        for sample in samples[spreads >= np.quantile(spreads, 0.3)][:count]:
            indices.append(np.resize(sample, 6))
            weights.append(np.pad(np.linalg.pinv(basis[:, sample]) @ basis, ((0, 6 - len(sample)), (0, 0))))
    return np.array(indices), np.array(weights, np.float32)
