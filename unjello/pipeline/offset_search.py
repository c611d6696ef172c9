"""Checks a live rig's clock offset against the images, because arrival times cannot say which pulse is whose.

The log-intensity change between two frames is correlated with the event sum at each candidate offset, on a coarse
grid. Each candidate gets its best spatial shift, so parallax cannot pass for a time offset. The price is that motion
at constant velocity fits every candidate equally; the search then gives no answer.
"""

from collections.abc import Sequence

import cv2
import numba
import numpy as np

from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.drivers.cameras.live_buffer import EventSample
from unjello.ops.cpu.registration import EventRegistration

SEARCH_RADIUS_US = 250_000
_WINDOW_US = 600_000  # of frames
_PAIR_INTERVAL_US = 33_333  # faster cameras skip frames
_BINS_PER_PAIR = 8
_MIN_PAIR_COUNT = 4
_GRID_CELL_COUNT = 48 * 27
_MAP_STRIDE_PX = 4
_MAX_SHIFT_CELLS = 2
_MIN_RMS_CHANGE = 0.004  # of the log intensity; less is a still scene
_MIN_SCORE = 0.3
_SCORE_MARGIN = 0.03  # relative; candidates within it of the best cannot be told apart
_MIN_OFFSET_ERROR_US = 3000  # the running sensor fit absorbs less


class OffsetSearch:
    def __init__(self, rig: Rig, frame: Frame, event_size: Size) -> None:
        """It serves all frames with the size of `frame`."""
        self.frame_size = frame_size = frame.size
        registration = EventRegistration(CorrectionRequest(rig, frame, None, None, frame.stamp_us, event_size))
        grid_width = max(round(np.sqrt(_GRID_CELL_COUNT * frame_size[0] / frame_size[1])), 1)
        self._grid_size = width, height = grid_width, max(_GRID_CELL_COUNT // grid_width, 1)
        rows, columns = (np.minimum(np.arange(0, n, _MAP_STRIDE_PX) + 2, n - 1) for n in event_size[::-1])
        positions = registration.frame_positions[np.ix_(rows, columns)]
        x, y = np.moveaxis(np.floor((positions + 0.5) / frame_size * self._grid_size).astype(np.int32), -1, 0)
        self._cells = np.where((x >= 0) & (x < width) & (y >= 0) & (y < height), y * width + x, -1).astype(np.int32)
        delays_us = np.broadcast_to(registration.row_delay_us, event_size[::-1])
        self._delays_us = np.ascontiguousarray(delays_us[np.ix_(rows, columns)], np.int32)
        is_covered = np.isin(np.arange(width * height), self._cells).reshape(height, width).astype(np.uint8)
        self._coverage = cv2.morphologyEx(is_covered, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))

    def find_offset_error_us(
        self, frames: Sequence[Frame], samples: Sequence[EventSample], offset_us: int, period_us: int, is_locked: bool
    ) -> int | None:
        """Return what to add to `offset_us`: 0 if the images confirm it, and None if they do not determine it.

        With `is_locked` the triggers have fixed the offset up to whole periods, and only those are tried.
        """
        frame_step = max(round(_PAIR_INTERVAL_US / period_us), 1)
        bin_us = frame_step * period_us / _BINS_PER_PAIR
        scores = self._score_offsets(frames, samples, offset_us, frame_step, bin_us)
        if scores is None:
            return None
        errors_us = (np.arange(len(scores)) - len(scores) // 2) * bin_us
        if is_locked:
            period_count = int(errors_us[-1] // period_us)
            candidates_us = np.arange(-period_count, period_count + 1) * float(period_us)
            errors_us, scores = candidates_us, np.interp(candidates_us, errors_us, scores)
        best = int(scores.argmax())
        plausible_us = errors_us[scores >= scores[best] * (1 - _SCORE_MARGIN)]
        max_spread_us = 0 if is_locked else _BINS_PER_PAIR * bin_us
        if scores[best] < _MIN_SCORE or best in (0, len(scores) - 1) or np.ptp(plausible_us) > max_spread_us:
            return None
        error_us = errors_us[best] + (0 if is_locked else bin_us * _fit_parabola(*scores[best - 1 : best + 2])[0])
        return 0 if 0 in plausible_us or abs(error_us) < _MIN_OFFSET_ERROR_US else round(error_us)

    def _score_offsets(
        self, frames: Sequence[Frame], samples: Sequence[EventSample], offset_us: int, frame_step: int, bin_us: float
    ) -> np.ndarray | None:
        """Return the correlation at offsets that are `bin_us` apart and centered on `offset_us`."""
        if not samples:
            return None
        radius = int(SEARCH_RADIUS_US / bin_us) + 1
        end_us = samples[-1].events["t"][-1] - offset_us - radius * bin_us - self._delays_us.max()
        times_us = {frame: frame.stamp_us + frame.exposure_us / 2 for frame in frames if frame.size == self.frame_size}
        frames = [frame for frame, time_us in times_us.items() if end_us - _WINDOW_US < time_us < end_us][::frame_step]
        bins = np.array([round((times_us[frame] - times_us[frames[0]]) / bin_us) for frame in frames])
        pair_indices = np.flatnonzero(np.diff(bins) == _BINS_PER_PAIR)
        if len(pair_indices) < _MIN_PAIR_COUNT:
            return None
        frame_changes = np.diff([self._compute_log_image(frame) for frame in frames], axis=0)[pair_indices]
        frame_changes = (frame_changes - frame_changes.mean((1, 2), keepdims=True)) * self._coverage
        if frame_changes.std() < _MIN_RMS_CHANGE:
            return None
        sums = np.zeros((bins[-1] + 2 * radius + 1, frame_changes[0].size), np.float32)
        start_us = times_us[frames[0]] + offset_us - radius * bin_us
        for events, stride in samples:
            _accumulate_events(sums[1:], events, stride, self._cells, self._delays_us, start_us, bin_us)
        np.cumsum(sums, 0, out=sums)
        event_changes = sums[_BINS_PER_PAIR:] - sums[:-_BINS_PER_PAIR]
        event_changes -= event_changes.mean(0)  # hot pixels
        event_changes -= event_changes.mean(1, keepdims=True)  # flicker
        return _correlate(frame_changes, event_changes, bins[pair_indices], 2 * radius + 1)

    def _compute_log_image(self, frame: Frame) -> np.ndarray:
        stride = max(frame.size[0] // (4 * self._grid_size[0]), 1)
        gray = Frame(np.ascontiguousarray(frame.image[::stride, ::stride]), 0, bits=frame.bits).grey
        return cv2.resize(np.log(gray + np.float32(10)), self._grid_size, interpolation=cv2.INTER_AREA)


def _correlate(frame_changes: np.ndarray, event_changes: np.ndarray, start_bins: np.ndarray, count: int) -> np.ndarray:
    """Correlate (pairs, H, W) frame changes with (bins, H * W) event changes at `count` lags, over spatial shifts."""
    side = 2 * _MAX_SHIFT_CELLS + 1
    products, event_energy = np.zeros((count, side * side), np.float32), np.zeros(count)
    bin_energy, frame_energy = np.einsum("ij,ij->i", event_changes, event_changes), 0.0
    for change, start in zip(frame_changes, start_bins, strict=True):
        blurred = cv2.GaussianBlur(change, (0, 0), 0.6)  # so that a parabola fits the peak between two shifts
        shifted = np.lib.stride_tricks.sliding_window_view(np.pad(blurred, _MAX_SHIFT_CELLS), change.shape)
        products += event_changes[start : start + count] @ shifted.reshape(side * side, -1).T
        event_energy += bin_energy[start : start + count]
        frame_energy += float(np.vdot(blurred, blurred))
    scores = products.reshape(count, side, side) / np.sqrt(frame_energy * event_energy + 1e-12)[:, None, None]
    scores = np.pad(scores, ((0, 0), (1, 1), (1, 1)), "reflect")
    lags, (y, x) = np.arange(count), np.add(np.divmod(products.argmax(1), side), 1)
    peaks = scores[lags, y, x]
    x_gain = _fit_parabola(scores[lags, y, x - 1], peaks, scores[lags, y, x + 1])[1]
    y_gain = _fit_parabola(scores[lags, y - 1, x], peaks, scores[lags, y + 1, x])[1]
    return peaks + x_gain + y_gain


def _fit_parabola(before: np.ndarray, peak: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position of the maximum relative to `peak`, and how much it exceeds `peak`."""
    position = (after - before) / (2 * (2 * peak - before - after) + 1e-12)
    return position, position * (after - before) / 4


@numba.njit(nogil=True, cache=True)
def _accumulate_events(
    sums: np.ndarray,
    events: np.ndarray,
    weight: int,
    cells: np.ndarray,
    delays_us: np.ndarray,
    start_us: float,
    bin_us: float,
) -> None:
    """Add each event to its cell, in the bin of its time minus its row's readout delay."""
    for event in events:
        row, column = event["y"] // _MAP_STRIDE_PX, event["x"] // _MAP_STRIDE_PX
        position = (event["t"] - delays_us[row, column] - start_us) / bin_us
        if cells[row, column] >= 0 and 0 <= position < len(sums):
            sums[int(position), cells[row, column]] += weight if event["on"] else -weight
