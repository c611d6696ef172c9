"""The intensity estimate: the frames' gray levels, advanced to the target time by each pixel's events.

It is noisy, but it has the geometry of the global-shutter image.
"""

from functools import lru_cache

import numba
import numpy as np

from unjello.core.request import CorrectionRequest
from unjello.core.row_timing import Rows
from unjello.core.sensor_model import GAMMA, make_log_intensity_table
from unjello.ops.cpu.integration import FROM_FRAME, FROM_NEIGHBOR, LOG_INTENSITY_UNIT
from unjello.ops.event_gaps import RowSources

FLICKER_FREQUENCIES_HZ = (100, 120)
MIN_FLICKER_R_SQUARED = 0.4  # of the rows' residual change, which a sinusoid must explain
ROW_MEAN_STRIDE = 8  # columns
_TABLE_LENGTH = 1024


def estimate_intensity(
    sums: np.ndarray,
    gray: np.ndarray,
    neighbor: np.ndarray,
    request: CorrectionRequest,
    sources: RowSources,
    log_offset: float,
) -> np.ndarray:
    """Return (2, H, W) uint8: the estimate, and the neighbor's estimate minus the frame's, plus 128.

    `sums` is from `integrate_events`, on the frame's grid. All images have the shutter's lines as rows.
    """
    tables = make_tone_tables(log_offset)
    residuals = _compute_row_residuals(sums, gray, neighbor, tables[0])
    offsets = fit_row_offsets(residuals, request.normalized_timing.get_rows(len(gray)), request.timing.period_us)
    result = np.empty((2, *gray.shape), np.uint8)
    _apply_sums(sums, gray, neighbor, sources.neighbor_weight, sources.difference_weight, offsets, *tables, result)
    return result


@lru_cache(maxsize=8)
def make_tone_tables(log_offset: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return log intensity by gray level; then, at even steps of log intensity, the gray level and its slope."""
    log_table = make_log_intensity_table(log_offset)
    intensities = np.exp(np.linspace(log_table[0], log_table[-1], _TABLE_LENGTH))
    grays = (intensities - log_offset).clip(0, 1) ** (1 / GAMMA) * 255
    slopes = intensities / GAMMA * 255 * np.maximum(grays / 255, 0.1) ** (1 - GAMMA)
    return log_table, grays.round().astype(np.uint8), slopes.astype(np.float32)


def fit_row_offsets(residuals: np.ndarray, rows: Rows, period_us: float) -> np.ndarray:
    """Return (2, H): the change of whole rows that events miss, up to the target from the frame and from the neighbor.

    `residuals` is what they miss from the frame to the neighbor. Mains flicker under one threshold fires few events,
    but shows there as a sinusoid. The rest is a change of gain or illumination, which is interpolated between the
    frames' centers.
    """
    early_count, row_count = int(rows.is_early.sum()), len(residuals)
    split = early_count if rows.is_early[0] else row_count - early_count
    sides = [side for side in (slice(0, split), slice(split, row_count)) if side.stop > side.start]
    offsets = np.zeros((2, row_count), np.float32)
    if abs(rows.time[-1] - rows.time[0]) * period_us * min(FLICKER_FREQUENCIES_HZ) > 1e6:
        _fit_flicker(residuals, np.stack([rows.time, rows.time + rows.gap]) * (period_us / 1e6), split, offsets)
    center, gain_at_target = (rows.time[0] + rows.time[-1]) / 2, 0.0
    for side in sides:
        gain_change, gap = _compute_median(residuals[side] - offsets[0, side] + offsets[1, side]), rows.gap[side.start]
        offsets[1, side] -= gain_change
        if center * gap < 0:  # this neighbor is on the target's side of the frame
            gain_at_target = gain_change * min(-center / gap, 1)
    return offsets + np.float32(gain_at_target)


def _compute_median(values: np.ndarray) -> float:
    """`np.median` takes ten times as long on a few hundred values."""
    ordered = np.sort(values)
    return (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def _fit_flicker(residuals: np.ndarray, times_s: np.ndarray, split: int, offsets: np.ndarray) -> None:
    """Fill `offsets` if a mains frequency fits. The rows on each side of `split` have a mean of their own."""
    angles = np.multiply.outer(np.float32(2 * np.pi * np.array(FLICKER_FREQUENCIES_HZ)), times_s.astype(np.float32))
    to_target = np.stack(
        [-np.sin(angles), 1 - np.cos(angles)], 1
    )  # frequency, sine and cosine, frame and neighbor, row
    columns = np.vstack([*(to_target[:, :, 0] - to_target[:, :, 1]), residuals])
    for side in (columns[:, :split], columns[:, split:]):
        side -= side.sum(1, keepdims=True) / max(side.shape[1], 1)
    gram, best_r_squared = columns @ columns.T, MIN_FLICKER_R_SQUARED
    for index in range(len(FLICKER_FREQUENCIES_HZ)):
        pair = slice(2 * index, 2 * index + 2)
        amplitudes = np.linalg.solve(gram[pair, pair] + 0.02 * len(residuals) * np.eye(2), gram[pair, -1])
        if (r_squared := amplitudes @ gram[pair, -1] / (gram[-1, -1] + 1e-9)) > best_r_squared:
            weight = min(1, 4 * (r_squared - MIN_FLICKER_R_SQUARED))
            offsets[:], best_r_squared = np.tensordot(amplitudes * weight, to_target[index], 1), r_squared


@numba.njit(nogil=True, cache=True, fastmath=True)
def _compute_row_residuals(
    sums: np.ndarray, gray: np.ndarray, neighbor: np.ndarray, log_table: np.ndarray
) -> np.ndarray:
    """Return each row's mean change from the frame to the neighbor, minus the events' measure of it."""
    residuals, columns = np.empty(len(gray)), range(0, gray.shape[1], ROW_MEAN_STRIDE)
    for y in range(len(gray)):
        frame_change, event_change = np.float32(0), 0
        for x in columns:
            frame_change += log_table[neighbor[y, x]] - log_table[gray[y, x]]
            event_change += sums[y, x, FROM_FRAME] - sums[y, x, FROM_NEIGHBOR]
        residuals[y] = (frame_change - event_change * LOG_INTENSITY_UNIT) / len(columns)
    return residuals


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _apply_sums(
    sums: np.ndarray,
    gray: np.ndarray,
    neighbor: np.ndarray,
    neighbor_weights: np.ndarray,
    difference_weights: np.ndarray,
    offsets: np.ndarray,
    log_table: np.ndarray,
    gray_table: np.ndarray,
    slope_table: np.ndarray,
    result: np.ndarray,
) -> None:
    f32, width = np.float32, gray.shape[1]
    lowest, entries_per_unit = log_table[0], f32(_TABLE_LENGTH - 1) / (log_table[-1] - log_table[0])
    frame, difference, slope = np.empty(width, f32), np.empty(width, f32), np.empty(width, f32)
    indices = np.empty(width, np.uint32)
    for y in range(len(gray)):
        row, weight, frame_offset, neighbor_offset = (
            sums[y].reshape(-1),
            neighbor_weights[y],
            offsets[0, y],
            offsets[1, y],
        )
        estimate_row, difference_row, difference_weight = result[0, y], result[1, y], difference_weights[y]
        # Table lookups and arithmetic are in separate loops, so that the arithmetic vectorizes.
        for x in range(width):
            frame[x], difference[x] = log_table[gray[y, x]], log_table[neighbor[y, x]]
        for x in range(width):
            from_frame = frame[x] + f32(row[2 * x + FROM_FRAME]) * f32(LOG_INTENSITY_UNIT) + frame_offset
            difference[x] += f32(row[2 * x + FROM_NEIGHBOR]) * f32(LOG_INTENSITY_UNIT) + neighbor_offset - from_frame
            indices[x] = _round_and_clamp(
                (from_frame + weight * difference[x] - lowest) * entries_per_unit, _TABLE_LENGTH - 1
            )
        for x in range(width):
            estimate_row[x], slope[x] = gray_table[indices[x]], slope_table[indices[x]]
        for x in range(width):
            difference_row[x] = _round_and_clamp(difference[x] * slope[x] * difference_weight + f32(128), 255)


@numba.njit(inline="always")
def _round_and_clamp(value: np.float32, maximum: int) -> np.int32:
    return np.int32(min(max(value + np.float32(0.5), np.float32(0)), np.float32(maximum)))
