"""Coarse maps of log-intensity change, from frames and from events, that can be correlated with each other."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numba
import numpy as np

from unjello.core.events import Size
from unjello.core.frames import Frame

GRID_SIDE = 40  # cells along the sensor's longer side
_THUMBNAIL_SIDE_PX = 2 * GRID_SIDE
_BAND_SIGMAS = (0.8, 5.0)  # in cells; the high-pass removes exposure changes and flicker
_LOG_INTENSITY = np.log(np.arange(256, dtype=np.float32) + 10)
_BINS_PER_PERIOD = 8


def make_thumbnail(frame: Frame) -> np.ndarray:
    return cv2.resize(frame.grey, _fit_size(frame.size, _THUMBNAIL_SIDE_PX), interpolation=cv2.INTER_AREA)


def compute_frame_change(first_thumbnail: np.ndarray, second_thumbnail: np.ndarray) -> np.ndarray:
    change = _LOG_INTENSITY[second_thumbnail] - _LOG_INTENSITY[first_thumbnail]
    return change - change.mean()


def apply_band_pass(change: np.ndarray) -> np.ndarray:
    fine, coarse = (cv2.GaussianBlur(change, (0, 0), sigma) for sigma in _BAND_SIGMAS)
    return fine - coarse


@dataclass(frozen=True)
class View:
    """A similarity transform from the frame to the event grid: a flip or quarter turn, a resize and a shift."""

    orientation: int  # bit 0 mirrors, bit 1 flips, and bit 2 transposes
    size: Size  # of the frame, in cells
    shift: tuple[int, int] = (0, 0)  # of the grid's center from the frame's

    def project(self, image: np.ndarray, grid_size: Size, margin: int = 0, is_filtered: bool = True) -> np.ndarray:
        """Return `image` on the grid and `margin` more cells on each side, with zeros outside the frame."""
        image = image[:: -1 if self.orientation & 2 else 1, :: -1 if self.orientation & 1 else 1]
        image = cv2.resize(image.T if self.orientation & 4 else image, self.size, interpolation=cv2.INTER_AREA)
        left, top = (np.subtract(grid_size, self.size) // 2 + margin - self.shift).tolist()
        return cv2.warpAffine(
            apply_band_pass(image) if is_filtered else image,
            np.array([[1.0, 0, left], [0, 1, top]]),
            (grid_size[0] + 2 * margin, grid_size[1] + 2 * margin),
            flags=cv2.INTER_NEAREST,
        )


class EventGrid:
    """The running sum of event polarities in each cell, at regular times."""

    def __init__(
        self, packets: Iterable[np.ndarray], sensor_size: Size, span_us: tuple[int, int], period_us: float
    ) -> None:
        self.size, self._start_us = _fit_size(sensor_size, GRID_SIDE), span_us[0]
        self._bin_us = max(round(period_us / _BINS_PER_PERIOD), 1)
        columns, rows = (
            np.arange(pixels) * cells // pixels for pixels, cells in zip(sensor_size, self.size, strict=True)
        )
        # int16 halves the memory. The sums wrap, but their differences over a few periods are exact.
        counts = np.zeros(((span_us[1] - span_us[0]) // self._bin_us + 2, self.size[1], self.size[0]), np.int16)
        first_us, last_us = span_us[::-1]
        for packet in packets:
            _add_events(counts, packet, columns, rows, self._start_us, self._bin_us)
            first_us, last_us = min(first_us, int(packet["t"][0])), int(packet["t"][-1])
            if last_us > span_us[1]:
                break
        self.span_us = max(first_us, span_us[0]), min(last_us, span_us[1])
        # Hot pixels and unequal contrast thresholds add a constant rate.
        self._drift_per_us = counts.sum(0) / max(self.span_us[1] - self.span_us[0], 1)
        self._sums = np.cumsum(counts, 0, out=counts)
        self._cells = np.indices(self.size[::-1], sparse=True)

    def compute_change(self, start_us: float | np.ndarray, end_us: float | np.ndarray) -> np.ndarray:
        """Return the band-passed polarity sum between two times, each a scalar or one per cell."""
        start_us, end_us = np.clip(start_us, *self.span_us), np.clip(end_us, *self.span_us)
        (start_sums, start_fraction), (end_sums, end_fraction) = self._sample(start_us), self._sample(end_us)
        change = (end_sums - start_sums) + end_fraction - start_fraction - self._drift_per_us * (end_us - start_us)
        return apply_band_pass(change.astype(np.float32))

    def _sample(self, time_us: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the int16 sums at the start of the time's bin, and the interpolated remainder."""
        index, fraction = np.divmod((time_us - self._start_us) / self._bin_us, 1)
        index, cells = np.asarray(index, int), self._cells if np.ndim(time_us) else ()
        before, after = self._sums[(index, *cells)], self._sums[(index + 1, *cells)]
        return before, (after - before) * fraction


def _fit_size(size: Size, max_side: int) -> Size:
    scale = min(max_side / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


@numba.njit(nogil=True, cache=True)
def _add_events(
    counts: np.ndarray, events: np.ndarray, columns: np.ndarray, rows: np.ndarray, start_us: int, bin_us: int
) -> None:
    """Row n + 1 of `counts` is bin n, so that the cumulative sum starts at zero."""
    for event in events:
        index = (event["t"] - start_us) // bin_us + 1
        if 0 < index < len(counts):
            counts[index, rows[event["y"]], columns[event["x"]]] += 1 if event["on"] else -1
