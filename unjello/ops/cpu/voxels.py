"""The voxel grid (Eq. 2 of the time-aware paper): each event's signed step, split between its two nearest time bins."""

import numba
import numpy as np

from unjello.core.events import Packets, Size, slice_events
from unjello.core.row_timing import RowTiming
from unjello.ops.cpu.scatter import add_at

BINS = 8
VOXEL_UNIT = 1 / 40  # in log intensity; grids are stored as int8
SPAN_MARGIN = 0.04  # in frame periods, so that a span is never empty
_CHUNK_EVENTS = 2048


def compute_voxel_span(timing: RowTiming) -> np.ndarray:
    """Return the first and last bins' times, in periods from the target. They span every exposure, and the target."""
    first_us, half_us = timing.first_row_us, timing.exposure_us / 2
    span_us = min(first_us - half_us, 0), max(first_us + timing.readout_us + half_us, 0)
    return (np.divide(span_us, timing.period_us) + np.array([-SPAN_MARGIN, SPAN_MARGIN])).astype(np.float32)


def make_voxel_grid(
    packets: Packets, size: Size, start_us: float, end_us: float, thresholds: tuple[float, float]
) -> np.ndarray:
    """Return (H, W, BINS) float32. `thresholds` weight ON and OFF events; the paper has 1 for both."""
    grid = np.zeros((size[1], size[0], BINS), np.float32)
    for packet in slice_events(packets, start_us, end_us):
        _accumulate_events(
            grid, packet.view(np.uint32), int(start_us), (BINS - 1) / (end_us - int(start_us)), *thresholds
        )
    return grid


@numba.njit(nogil=True, cache=True, fastmath=True)
def _accumulate_events(
    grid: np.ndarray, words: np.ndarray, start_us: int, bins_per_us: float, on_threshold: float, off_threshold: float
) -> None:
    """`words` is a packet viewed as uint32."""
    f32, u32, flat, width = np.float32, np.uint32, grid.reshape(-1), np.uint32(grid.shape[1])
    indices, steps = np.empty(2 * _CHUNK_EVENTS, u32), np.empty(2 * _CHUNK_EVENTS, f32)
    for first in range(0, len(words), 4 * _CHUNK_EVENTS):
        chunk = words[first : first + 4 * _CHUNK_EVENTS]
        for i in range(len(chunk) // 4):
            position = f32(np.int32(chunk[4 * i] - u32(start_us))) * f32(bins_per_us)  # t* in Eq. 2
            below, x, y = (
                min(max(np.floor(position), f32(0)), f32(BINS - 2)),
                chunk[4 * i + 2] & 0xFFFF,
                chunk[4 * i + 2] >> 16,
            )
            index = u32(u32(u32(y) * width) + u32(x)) * u32(BINS) + u32(np.int32(below))
            step = f32(on_threshold) if u32(chunk[4 * i + 3] & 0xFF) else f32(-off_threshold)
            indices[2 * i], indices[2 * i + 1] = index, index + 1
            steps[2 * i], steps[2 * i + 1] = step * (below + f32(1) - position), step * (position - below)
        add_at(flat, indices[: len(chunk) // 2], steps)
