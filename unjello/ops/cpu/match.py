"""Warps a frame and its neighbors by a motion, and sums the Lucas-Kanade products of each cell.

It is the numba twin of `model.live.features.match_images`, for one sample, and several times as fast on a CPU.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from unjello.core.row_timing import Rows
from unjello.ops.cpu.upsampling import make_row_upsampler, upsample_row

ESTIMATE_GRADIENT_WEIGHT = 0.22
GAIN_OFFSET = 0.01  # keeps the gain of a black row finite
_SUM_COUNT, _CHANGE_COUNT = 11, 4


class Match(NamedTuple):
    """How well a motion explains the images, as (N, C, ...) arrays or tensors."""

    # Per cell: xx, xy, yy; the right-hand sides in x for flow and velocity, then in y; three residuals; the intensity.
    sums: Any
    changes: Any  # per cell: the change that the warp makes to the frame, times x, y, the residual and itself
    gains: Any  # per row: the estimate's mean over the warped frame's, and over the warped neighbor's
    images: Any  # per pixel: the estimate minus the warped frame, minus the warped neighbor, and the warped frame


def match_images(images: np.ndarray, motion: np.ndarray, rows: Rows, pixel_px: int) -> Match:
    """`images` is (4, h, w) float32: the estimate, the frame and its two neighbors. `motion` is (4, cells, cells)."""
    (_, height, width), cell_shape = images.shape, motion.shape[1:]
    warped, gains = np.empty((3, height, width), np.float32), np.empty((2, height, 1), np.float32)
    blend = np.empty((height, width + 2), np.float32)
    _warp(images, motion * np.float32(1 / pixel_px), rows.is_early, rows.gap.astype(np.float32), warped, gains, blend)
    pooled = np.empty((1, _SUM_COUNT + _CHANGE_COUNT, *cell_shape), np.float32)
    _sum_products(warped, images[1], blend, pooled[0])
    return Match(pooled[:, :_SUM_COUNT], pooled[:, _SUM_COUNT:], gains[None], warped[None])


@numba.njit(nogil=True, cache=True, fastmath={"contract", "reassoc", "nsz", "arcp"}, error_model="numpy")
def _sample_row(
    image: np.ndarray, y: int, dx: np.ndarray, dy: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> np.float32:
    """Sample bilinearly with a replicated border, and return the row's mean."""
    f32, u64, (height, width), flat = np.float32, np.uint64, image.shape, image.reshape(-1)
    across, down, indices = scratch[0], scratch[1], scratch[2].view(np.uint32)
    max_x, max_y = f32(width - 1.001), f32(height - 1.001)
    for x in range(width):
        u, v = f32(x) + dx[x], f32(y) + dy[x]
        u, v = min(u, max_x) if u > 0 else f32(0), min(v, max_y) if v > 0 else f32(0)  # NaN lands on the border
        left, top = np.floor(u), np.floor(v)
        across[x], down[x], indices[x] = u - left, v - top, np.int32(top) * np.int32(width) + np.int32(left)
    taps = scratch[3:].reshape(-1)
    for x in range(width):
        index, below = u64(indices[x]), u64(indices[x]) + u64(width)
        taps[4 * x], taps[4 * x + 1], taps[4 * x + 2], taps[4 * x + 3] = (
            flat[index],
            flat[index + u64(1)],
            flat[below],
            flat[below + u64(1)],
        )
    total = f32(0)
    for x in range(width):
        upper = taps[4 * x] + (taps[4 * x + 1] - taps[4 * x]) * across[x]
        lower = taps[4 * x + 2] + (taps[4 * x + 3] - taps[4 * x + 2]) * across[x]
        out[x] = upper + (lower - upper) * down[x]
        total += out[x]
    return total / f32(width)


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _warp(
    images: np.ndarray,
    motion: np.ndarray,
    is_early: np.ndarray,
    gaps: np.ndarray,
    warped: np.ndarray,
    gains: np.ndarray,
    blend: np.ndarray,
) -> None:
    """Fill `warped` and `gains` as in `Match`, and `blend`, the image to differentiate, with a border in x."""
    f32, (_, height, width) = np.float32, images.shape
    motion_rows, scratch = make_row_upsampler(motion, width), np.empty((7, width), f32)
    frame, neighbor = np.empty(width, f32), np.empty(width, f32)
    for y in range(height):
        row = upsample_row(motion_rows, y, height)
        flow_x, flow_y, velocity_x, velocity_y = row[0], row[1], row[2], row[3]
        estimate, gap, total = images[0, y], gaps[y], f32(0)
        for x in range(width):
            velocity_x[x], velocity_y[x] = flow_x[x] + velocity_x[x] * gap, flow_y[x] + velocity_y[x] * gap
            total += estimate[x]
        mean = total / f32(width) + f32(GAIN_OFFSET)
        frame_gain = f32(mean / (_sample_row(images[1], y, flow_x, flow_y, scratch, frame) + GAIN_OFFSET))
        neighbor_mean = _sample_row(images[2 if is_early[y] else 3], y, velocity_x, velocity_y, scratch, neighbor)
        neighbor_gain = f32(mean / (neighbor_mean + GAIN_OFFSET))
        gains[0, y, 0], gains[1, y, 0] = frame_gain, neighbor_gain
        frame_residual, neighbor_residual, scaled, blended = warped[0, y], warped[1, y], warped[2, y], blend[y, 1:]
        for x in range(width):
            scaled[x], frame_residual[x] = frame[x] * frame_gain, estimate[x] - frame[x] * frame_gain
        for x in range(width):
            neighbor_residual[x] = estimate[x] - neighbor[x] * neighbor_gain
            blended[x] = scaled[x] + (f32(2) * frame_residual[x] - neighbor_residual[x]) * f32(ESTIMATE_GRADIENT_WEIGHT)
        blend[y, 0], blend[y, -1] = blend[y, 1], blend[y, -2]


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _sum_products(warped: np.ndarray, frame: np.ndarray, blend: np.ndarray, pooled: np.ndarray) -> None:
    """Fill `pooled` (C, cell rows, cell columns) with each cell's means. A cell has 2 or 4 pixels a side."""
    f32, (height, width) = np.float32, frame.shape
    cell_size = height // pooled.shape[1]
    sums, rows = np.zeros((len(pooled), width), f32), np.empty((4, width), f32)
    gx, gy, pair, change = rows[0], rows[1], rows[2], rows[3]
    for y in range(height):
        above, center, below = blend[max(y - 1, 0), 1:], blend[y], blend[min(y + 1, height - 1), 1:]
        residual, neighbor_residual, scaled, unwarped = warped[0, y], warped[1, y], warped[2, y], frame[y]
        for x in range(width):
            gx[x], gy[x] = (center[x + 2] - center[x]) * f32(0.5), (below[x] - above[x]) * f32(0.5)
        for x in range(width):
            pair[x], change[x] = neighbor_residual[x] - residual[x], scaled[x] - unwarped[x]
        _add_product(sums[0], gx, gx)
        _add_product(sums[1], gx, gy)
        _add_product(sums[2], gy, gy)
        _add_product(sums[3], gx, residual)
        _add_product(sums[4], gx, pair)
        _add_product(sums[5], gy, residual)
        _add_product(sums[6], gy, pair)
        _add_magnitude(sums[7], residual)
        _add_magnitude(sums[8], neighbor_residual)
        _add_magnitude(sums[9], pair)
        _add_magnitude(sums[10], scaled)
        _add_product(sums[11], gx, change)
        _add_product(sums[12], gy, change)
        _add_product(sums[13], residual, change)
        _add_product(sums[14], change, change)
        if y % cell_size == cell_size - 1:
            for c in range(len(sums)):
                if cell_size == 2:
                    _pool_columns(sums[c], 2, pooled[c, y // 2])
                else:
                    _pool_columns(sums[c], 4, pooled[c, y // 4])


@numba.njit(forceinline=True, fastmath=True)
def _pool_columns(sums: np.ndarray, cell_size: int, out: np.ndarray) -> None:
    """Also clear `sums`. With a constant `cell_size`, this vectorizes."""
    for x in range(len(out)):
        total = np.float32(0)
        for k in range(cell_size):
            total += sums[cell_size * x + k]
        out[x] = total * np.float32(1 / cell_size**2)
    for x in range(len(sums)):
        sums[x] = 0


@numba.njit(inline="always", fastmath=True)
def _add_product(out: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for x in range(len(out)):
        out[x] += first[x] * second[x]


@numba.njit(inline="always", fastmath=True)
def _add_magnitude(out: np.ndarray, values: np.ndarray) -> None:
    for x in range(len(out)):
        out[x] += abs(values[x])
