"""Log intensity over time as the events measure it: binned for the whole sensor, or exact for sparse patches."""

from collections.abc import Iterator
from typing import Protocol

import numba
import numpy as np

from unjello.core.alignment import make_pixel_grid
from unjello.core.events import Size, accumulate_counts, slice_events
from unjello.core.sensor_model import find_hot_pixels
from unjello.core.source import Source

BIN_US = 2000
PATCH_SIDE = 4  # samples
_CELL_COUNT = 5000
_PATCH_COUNT = 3000
_NO_EVENT_MS = 1e3
_MIN_EVENT_INTERVAL_US = 200  # timestamp jitter dominates shorter intervals


class EventSamples(Protocol):
    pixels: np.ndarray  # (M, 2): the samples' sensor positions
    is_usable: np.ndarray  # (M,)
    block_indices: np.ndarray  # (M,): neighboring samples form a block, which shares one disparity model
    start_us: int
    span_us: tuple[int, int]  # the first and last event, from `start_us`

    def sample(self, times_us: np.ndarray) -> np.ndarray:
        """Return (C, K, M) float32 event counts at (K, M) increasing times from `start_us`.

        The log intensity is a weighted sum over the C channels.
        """
        ...

    def pool(self, values: np.ndarray, radius: float) -> np.ndarray:
        """Average (..., M) values over about `radius` neighbors in each direction."""
        ...


def read_packets(source: Source, start_us: int, end_us: int) -> Iterator[np.ndarray]:
    for packet in source.read_events(start_us):
        if packet["t"][0] >= end_us:
            return
        yield from slice_events([packet], start_us, end_us)


class CumulativeEventGrid:
    """Cumulative polarity sums over square cells and bins of BIN_US. They lag the light by half a threshold."""

    def __init__(self, source: Source, start_us: int, end_us: int) -> None:
        size = source.event_size
        self.start_us, self.cell_px = start_us, max(round((size[0] * size[1] / _CELL_COUNT) ** 0.5), 1)
        self.shape = height, width = max(size[1] // self.cell_px, 2), max(size[0] // self.cell_px, 2)
        cells = make_pixel_grid((width, height)).reshape(-1, 2)
        self.pixels, self.is_usable = (cells + 0.5) * self.cell_px - 0.5, np.ones(len(cells), bool)
        self.block_indices = (cells // 2 @ [1, (width + 1) // 2]).astype(int)  # 2x2 cells
        counts = np.zeros((2, (end_us - start_us) // BIN_US + 2, height + 1, width + 1), np.uint16)
        columns, rows = (np.minimum(np.arange(size[i]) // self.cell_px, self.shape[1 - i]) for i in (0, 1))
        for packet in read_packets(source, start_us, end_us):
            _accumulate_bins(counts, packet, start_us, columns, rows)
        off, on = counts[:, :, :-1, :-1]
        bin_counts = counts.sum((2, 3))
        self.cumulative_counts = np.cumsum(bin_counts.sum(0), dtype=float)  # up to each bin's start
        occupied = np.flatnonzero(bin_counts.sum(0))
        self.span_us = ((occupied[0] - 1) * BIN_US, occupied[-1] * BIN_US) if len(occupied) else (0, 0)
        # Over a long time the intensity falls as much as it rises, which gives the ratio of the thresholds.
        threshold_ratio = np.float32(np.clip((bin_counts[1].sum() + 1) / (bin_counts[0].sum() + 1), 0.3, 3))
        self._sums = (on - off * threshold_ratio).reshape(len(on), -1)
        for row in range(1, len(on)):
            self._sums[row] += self._sums[row - 1]
        self._sums /= self.cell_px**2

    def sample(self, times_us: np.ndarray) -> np.ndarray:
        bin_positions = np.broadcast_to(times_us, (len(times_us), len(self.pixels))) / BIN_US
        return _interpolate_bins(self._sums, bin_positions)[None]

    def pool(self, values: np.ndarray, radius: float) -> np.ndarray:
        if not radius:
            return values
        vertical, horizontal = (_make_gaussian_matrix(count, radius) for count in self.shape)
        return (vertical @ values.reshape(-1, *self.shape) @ horizontal.T).reshape(values.shape)


def _make_gaussian_matrix(count: int, sigma: float) -> np.ndarray:
    distance = np.abs(np.arange(count) - np.arange(count)[:, None]) / sigma
    window = np.exp(-0.5 * distance**2) * (distance < 4)
    return (window / window.sum(1, keepdims=True)).astype(np.float32)


@numba.njit(nogil=True, cache=True)
def _accumulate_bins(
    counts: np.ndarray, packet: np.ndarray, start_us: int, columns: np.ndarray, rows: np.ndarray
) -> None:
    for event in packet:
        bin_index = min(max((event["t"] - start_us) // BIN_US + 1, 0), counts.shape[1] - 1)
        counts[np.int64(event["on"] > 0), bin_index, rows[event["y"]], columns[event["x"]]] += 1


@numba.njit(nogil=True, cache=True)
def _interpolate_bins(sums: np.ndarray, bin_positions: np.ndarray) -> np.ndarray:
    result = np.empty(bin_positions.shape, np.float32)
    for k in range(bin_positions.shape[0]):
        for m in range(bin_positions.shape[1]):
            position = min(max(bin_positions[k, m], 0), len(sums) - 1.001)
            index = int(position)
            result[k, m] = sums[index, m] + (sums[index + 1, m] - sums[index, m]) * (position - index)
    return result


class EventPatches:
    """All events of a random set of small square patches. A pixel's log intensity is known exactly at its events."""

    def __init__(self, source: Source, start_us: int, end_us: int, stride_px: int, centers: np.ndarray) -> None:
        """A patch's samples are `stride_px` apart. `centers` are those of `list_patch_centers` to choose from."""
        size, self.start_us, self.side_px = source.event_size, start_us, PATCH_SIDE * stride_px
        origins = np.random.default_rng(0).permutation(centers)[:_PATCH_COUNT] - (self.side_px - stride_px) / 2
        # In Z-order, so that `pool` averages consecutive samples: 4 are a 2x2 square, and 16 a patch.
        offsets = make_pixel_grid((PATCH_SIDE, PATCH_SIDE)).reshape(2, 2, 2, 2, 2).swapaxes(1, 2).reshape(-1, 2)
        self.pixels = (origins[:, None] + offsets * stride_px).reshape(-1, 2)
        self.block_indices = np.arange(len(self.pixels)) // len(offsets)
        sample_indices, (x, y) = np.full(size[::-1], -1, np.int32), self.pixels.astype(int).T
        sample_indices[y, x] = np.arange(len(x))
        counts, selected = np.zeros(size[::-1], np.float32), [np.empty((0, 2), np.int32)]
        for packet in read_packets(source, start_us, end_us):
            accumulate_counts(counts, packet, 1)
            selected.append(_select_events(packet, sample_indices, start_us))
        self.hot_pixels = find_hot_pixels(counts)
        self._row_starts, self._codes = _group_by_sample(np.concatenate(selected), len(x))
        is_hot = np.zeros(size[::-1], bool)
        is_hot[tuple(self.hot_pixels.T)] = True
        self.is_usable = ~is_hot[y, x]
        self.span_us = int(self._codes.min(initial=2**30)) // 2, int(self._codes.max(initial=0)) // 2

    @property
    def mean_interval_us(self) -> float:
        """Between one pixel's events."""
        return (self.span_us[1] - self.span_us[0]) * len(self.pixels) / max(len(self._codes), 1)

    def sample(self, times_us: np.ndarray) -> np.ndarray:
        """Interpolate linearly between events.

        After a reversal of polarity, the intensity first returns to the previous event's level without an event. The
        ramp therefore starts late, and is as steep as the next one; a full-length ramp would bias the time early.
        """
        return _interpolate_counts(self._row_starts, self._codes, np.ascontiguousarray(times_us.T, np.float32))

    def sample_nearest(self, times_us: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the counts at the nearest events, and the signed ms since those events.

        A third channel sums the signed event rate per ms at all earlier events. The change that a pixel has missed in
        its refractory periods is proportional to it.
        """
        result = _read_nearest(self._row_starts, self._codes, np.ascontiguousarray(times_us.T, np.float32))
        return result[:3], result[3]

    def pool(self, values: np.ndarray, radius: float) -> np.ndarray:
        count = round(radius) ** 2
        return values.reshape(*values.shape[:-1], -1, count) @ np.full(count, 1 / count, np.float32)


def list_patch_centers(size: Size, stride_px: int) -> np.ndarray:
    """Return the (N, 2) centers of patches that interleave, so that each pixel belongs to one of them."""
    side_px = PATCH_SIDE * stride_px
    tiles_px = make_pixel_grid((size[0] // side_px, size[1] // side_px)).reshape(-1, 1, 2) * side_px
    origins = tiles_px + make_pixel_grid((stride_px, stride_px)).reshape(-1, 2)
    return origins.reshape(-1, 2) + (side_px - stride_px) / 2


@numba.njit(nogil=True, cache=True)
def _select_events(packet: np.ndarray, sample_indices: np.ndarray, start_us: int) -> np.ndarray:
    """Return rows of sample index and event code, which is twice the time plus the polarity."""
    selected, count = np.empty((len(packet) + 1, 2), np.int32), 0
    for event in packet:
        selected[count, 0] = sample_indices[event["y"], event["x"]]
        selected[count, 1] = (event["t"] - start_us) * 2 + (event["on"] > 0)
        count += selected[count, 0] >= 0
    return selected[:count].copy()


@numba.njit(nogil=True, cache=True)
def _group_by_sample(selected: np.ndarray, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Counting sort into compressed sparse rows: return each sample's start index, and the event codes."""
    row_starts = np.zeros(sample_count + 1, np.int64)
    for sample_index in selected[:, 0]:
        row_starts[sample_index + 1] += 1
    row_starts = np.cumsum(row_starts)
    cursors, codes = row_starts.copy(), np.empty(len(selected), np.int32)
    for i in range(len(selected)):
        codes[cursors[selected[i, 0]]] = selected[i, 1]
        cursors[selected[i, 0]] += 1
    return row_starts, codes


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _interpolate_counts(row_starts: np.ndarray, codes: np.ndarray, times_us: np.ndarray) -> np.ndarray:
    """Return (2, K, M) for (M, K) times: the ON count and the negated OFF count."""
    result = np.empty((2, times_us.shape[1], len(times_us)), np.float32)
    for m in range(len(times_us)):
        i, end, on_count = row_starts[m], row_starts[m + 1], 0
        for k in range(times_us.shape[1]):
            while i < end and codes[i] >> 1 <= times_us[m, k]:
                on_count += codes[i] & 1
                i += 1
            result[0, k, m], result[1, k, m] = on_count, on_count - (i - row_starts[m])
            if row_starts[m] < i < end:
                ramp_us = float((codes[i] >> 1) - (codes[i - 1] >> 1))
                if (codes[i] ^ codes[i - 1]) & 1:
                    ramp_us /= 2
                    if i + 1 < end and not (codes[i] ^ codes[i + 1]) & 1:
                        ramp_us = min(ramp_us, (codes[i + 1] >> 1) - (codes[i] >> 1) + 1)
                fraction = max(1 - ((codes[i] >> 1) - times_us[m, k]) / ramp_us, 0)
                result[1 - (codes[i] & 1), k, m] += fraction if codes[i] & 1 else -fraction
    return result


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _read_nearest(row_starts: np.ndarray, codes: np.ndarray, times_us: np.ndarray) -> np.ndarray:
    """Return (4, K, M) for (M, K) times: the three channels of `sample_nearest`, and the ms since the nearest event."""
    result = np.zeros((4, times_us.shape[1], len(times_us)), np.float32)
    result[3] = _NO_EVENT_MS
    for m in range(len(times_us)):
        first, last = row_starts[m], row_starts[m + 1] - 1
        if last <= first:
            continue
        i, on_count, rate_sum, previous_rate = first, codes[first] & 1, 0.0, 0.0
        for k in range(times_us.shape[1]):
            while i < last and (codes[i] >> 1) + (codes[i + 1] >> 1) <= 2 * times_us[m, k]:
                rate = ((codes[i] & 1) + (codes[i + 1] & 1) - 1) * 1e3
                rate /= max((codes[i + 1] >> 1) - (codes[i] >> 1), _MIN_EVENT_INTERVAL_US)
                rate_sum, previous_rate = rate_sum + (previous_rate + rate) / 2, rate
                i += 1
                on_count += codes[i] & 1
            result[0, k, m], result[1, k, m], result[2, k, m] = on_count, on_count - (i + 1 - first), rate_sum
            if codes[first] >> 1 <= times_us[m, k] < codes[last] >> 1:
                result[3, k, m] = (times_us[m, k] - (codes[i] >> 1)) / 1e3
    return result
