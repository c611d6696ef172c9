"""Integrates events into each pixel's change of log intensity between its row's exposure and a target time.

An event marks the end of a change by one threshold, not a jump. Each event is therefore spread as a ramp over the time
since the pixel's previous event, which removes most of the half-threshold lag of plain sums.

Those sums start from the mean log intensity L of the exposure, but a frame averages intensity. For a long exposure, the
bias log(mean(exp(L))) - mean(L) is subtracted, as in the event-based double integral (Pan et al., 2019).
"""

from typing import NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from unjello.core.events import Packets, Size, slice_events
from unjello.core.row_timing import RowTiming
from unjello.ops.cpu.bands import process_bands
from unjello.ops.cpu.fast_math import exp, log
from unjello.ops.cpu.scatter import GROUP_SIZE, MASK_BITS, add_at, load_group, pack_flags

# A pixel's sums are two int16, so that one 32-bit addition updates both.
FROM_FRAME, FROM_NEIGHBOR = range(2)
LOG_INTENSITY_UNIT = 1 / 512
REVERSAL_RAMP_FRACTION = 0.45  # after a change of polarity, the intensity went on for a while before it turned
EXPOSURE_BINS = 4  # L is sampled at their edges
MIN_EXPOSURE_FRACTION = 0.1  # of the frame period; the bias of a shorter exposure is not worth its cost
BIN_UNIT = 1 / 20  # log intensity; bins are int8
_TICK_COUNT = 32_000  # of the int16 clock, over the whole window
_STRIP_PX = 8  # events are first filtered by the time interval that matters to their strip of rows, and of columns
_CHUNK_EVENTS = 2048

_Intervals = tuple[np.ndarray, np.ndarray]  # (2, strips): the first and last tick of the strips of columns, and of rows


class EventResponse(NamedTuple):
    """The parameters of `EventSensorModel` that integration uses."""

    on_threshold: float
    off_threshold: float
    refractory_period_us: float
    gamma_ratio: float = 0.0  # 0 leaves the exposure's bias in


class _Constants(NamedTuple):
    """All are float32. Times are in ticks, and `target` counts from the origin."""

    ticks_per_us: np.float32
    target: np.float32
    exposure: np.float32
    early_gap: np.float32
    late_gap: np.float32
    max_ramp: np.float32
    refractory: np.float32
    first_row: np.float32
    on_threshold: np.float32
    off_threshold: np.float32


def has_long_exposure(timing: RowTiming) -> bool:
    return timing.exposure_us > MIN_EXPOSURE_FRACTION * timing.period_us


def integrate_events(
    packets: Packets, size: Size, row_delay_us: np.ndarray, target_us: float, timing: RowTiming, response: EventResponse
) -> np.ndarray:
    """Return (H, W, 2) int16: the change up to the target FROM_FRAME and FROM_NEIGHBOR, in LOG_INTENSITY_UNIT.

    `row_delay_us` broadcasts to (H, W), and `target_us` is on the event clock.
    """
    (width, height), (start_us, end_us) = size, timing.get_event_window_us()
    origin_us = int(target_us + start_us - 3 * timing.ramp_us)  # so that a previous event at tick 0 is long ago
    ticks_per_us = _TICK_COUNT / (target_us + end_us - origin_us)
    times_us = 1, target_us - origin_us, timing.exposure_us, timing.early_gap_us, timing.late_gap_us, timing.ramp_us
    times = np.multiply([*times_us, response.refractory_period_us, timing.first_row_us], ticks_per_us)
    constants = _Constants(*np.array([*times, response.on_threshold, response.off_threshold], np.float32))
    # Each pixel's state shares one cache line: its sums, its previous event and its row time; then its exposure bins.
    has_bins = bool(response.gamma_ratio) and has_long_exposure(timing)
    sums, window = (
        np.empty((height, width, 2), np.int16),
        slice_events(packets, target_us + start_us, target_us + end_us),
    )

    def integrate_band(top: int, bottom: int) -> None:
        records = np.empty((bottom - top, width, 1 + has_bins), np.int64)
        delays_us = row_delay_us[top:bottom] if len(row_delay_us) > 1 else row_delay_us
        intervals = _initialize_records(records, np.ascontiguousarray(delays_us, np.float32), constants)
        for packet in window:
            _accumulate(packet.view(np.uint32), records, top, intervals, origin_us, constants)
        gamma_ratio = np.float32(response.gamma_ratio * has_bins)
        _read_sums(records.reshape(-1), gamma_ratio, sums[top:bottom].reshape(-1).view(np.int32))

    process_bands(integrate_band, height)
    if has_bins and not timing.early_gap_us:  # a single frame is its own neighbor
        sums[..., FROM_NEIGHBOR] = sums[..., FROM_FRAME]
    return sums


@numba.njit(nogil=True, cache=True, fastmath=True)
def _initialize_records(records: np.ndarray, row_delay_us: np.ndarray, c: _Constants) -> _Intervals:
    f32, (height, width, stride) = np.float32, records.shape
    column_strips, row_strips = np.zeros((2, -(-width // _STRIP_PX)), f32), np.zeros((2, -(-height // _STRIP_PX)), f32)
    rows, first, last = np.empty(width, f32), np.zeros(width, f32), np.zeros(width, f32)
    for y in range(height):
        delays, out = row_delay_us[min(y, len(row_delay_us) - 1)], records[y].reshape(-1)
        if len(delays) == width:
            for x in range(width):
                rows[x] = np.rint(c.first_row + delays[x] * c.ticks_per_us)
        else:
            rows[:] = np.rint(c.first_row + delays[0] * c.ticks_per_us)
        if stride == 1:
            for x in range(width):
                out[x] = np.int64(np.int32(rows[x])) << 48
        else:
            for x in range(width):
                out[2 * x], out[2 * x + 1] = np.int64(np.int32(rows[x])) << 48, 0
        for x in range(width):
            neighbor = rows[x] + (c.early_gap if rows[x] < 0 else c.late_gap)
            first[x], last[x] = min(first[x], min(rows[x], neighbor)), max(last[x], max(rows[x], neighbor))
        if y % _STRIP_PX == _STRIP_PX - 1 or y == height - 1:
            for x in range(width):
                for strips, strip in ((column_strips, x // _STRIP_PX), (row_strips, y // _STRIP_PX)):
                    strips[0, strip], strips[1, strip] = min(strips[0, strip], first[x]), max(strips[1, strip], last[x])
            first[:], last[:] = 0, 0
    margin = c.exposure * f32(0.5) + c.max_ramp
    for strips in (column_strips, row_strips):
        for strip in range(strips.shape[1]):
            strips[0, strip], strips[1, strip] = (
                strips[0, strip] + (c.target - margin),
                strips[1, strip] + (c.target + margin),
            )
    return column_strips, row_strips


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _accumulate(
    words: np.ndarray, records: np.ndarray, top: int, intervals: _Intervals, origin_us: int, c: _Constants
) -> None:
    """`records` start at the sensor's row `top`.

    Gathers and scatters have loops of their own, so that the arithmetic between them vectorizes.
    """
    f32, i32, u32, length = np.float32, np.int32, np.uint32, _CHUNK_EVENTS
    width, stride, flat = u32(records.shape[1]), records.shape[2], records.reshape(-1)
    halves, quarters, bins = flat.view(i32), flat.view(np.int16), flat.view(np.int8)
    indices, now, bin_steps = np.zeros(length, u32), np.zeros(length, i32), np.empty(length, i32)
    states, addends, bin_indices = np.empty(length, i32), np.empty(length, i32), np.empty(length, u32)
    kept = np.empty((3, length), u32)
    is_kept = np.empty(length, np.uint8)
    ticks_per_us, target, exposure, early_gap, late_gap, max_ramp, refractory, _, on_threshold, off_threshold = c
    on_step, off_step = i32(np.rint(on_threshold / BIN_UNIT)), -i32(np.rint(off_threshold / BIN_UNIT))
    for first in range(0, len(words) // 4, length):
        chunk = words[4 * first : 4 * (first + length)]
        start, end = _to_ticks(chunk[0], origin_us, ticks_per_us), _to_ticks(chunk[-4], origin_us, ticks_per_us)
        columns = _find_active_range(intervals[0], start, end, 0, records.shape[1])
        rows = _find_active_range(intervals[1], start, end, top, records.shape[0])
        count = _select_events(chunk, columns, rows, is_kept, kept)
        for i in range(count):
            ticks, x, y = _to_ticks(kept[0, i], origin_us, ticks_per_us), kept[1, i] & 0xFFFF, kept[1, i] >> 16
            indices[i] = u32(u32(u32(y - top) * width) + u32(x)) * u32(2 * stride)  # of the record's first int32
            now[i] = ticks if u32(kept[2, i] & 0xFF) else -ticks  # signed by polarity
        _exchange_times(halves, quarters, indices[:count], now, states)
        for i in range(count):
            signed, signed_before, row = f32(now[i]), f32(np.int16(states[i])), f32(i32(states[i] >> 16))
            interval = abs(signed) - abs(signed_before)
            ramp = interval if signed * signed_before > 0 else interval * f32(REVERSAL_RAMP_FRACTION)
            ramp = max(min(ramp, max_ramp), f32(1))
            center = abs(signed) - target - ramp * f32(0.5)
            # Change during the refractory period is not reported, so it is assumed to have gone on at the same rate.
            step = on_threshold if signed > 0 else -off_threshold
            step *= f32(1) + refractory / max(interval - refractory, refractory + f32(1))
            neighbor_row = row + (early_gap if row < 0 else late_gap)
            inverse_width = f32(1) / np.sqrt(ramp * ramp + exposure * exposure)
            at_target = _clamp_to_ramp(-center / ramp)
            frame = _quantize(step * (at_target - _clamp_to_ramp((row - center) * inverse_width)))
            neighbor = _quantize(step * (at_target - _clamp_to_ramp((neighbor_row - center) * inverse_width)))
            addends[i] = i32(frame << 16 * FROM_FRAME) + i32(neighbor << 16 * FROM_NEIGHBOR)
        add_at(halves, indices[:count], addends)
        if stride == 1:
            continue
        bins_per_tick = f32(EXPOSURE_BINS) / exposure
        for i in range(count):
            row = f32(i32(states[i] >> 16))
            in_frame = abs(f32(now[i])) - target - row
            in_neighbor = in_frame - (early_gap if row < 0 else late_gap)
            is_frame = abs(in_frame) <= abs(in_neighbor)
            offset = (in_frame if is_frame else in_neighbor) * bins_per_tick
            is_inside = abs(offset) < f32(0.4999 * EXPOSURE_BINS)
            position = offset + f32(0.5 * EXPOSURE_BINS if is_frame else 1.5 * EXPOSURE_BINS) if is_inside else f32(0)
            bin_indices[i] = 4 * indices[i] + 8 + i32(position)
            bin_steps[i] = (on_step if now[i] > 0 else off_step) if is_inside else 0
        add_at(bins, bin_indices[:count], bin_steps)


@numba.njit(inline="always")
def _to_ticks(low_word: np.uint32, origin_us: int, ticks_per_us: np.float32) -> np.int32:
    return np.int32(np.float32(np.int32(low_word - np.uint32(origin_us))) * ticks_per_us)


@numba.njit(nogil=True, cache=True)
def _find_active_range(
    intervals: np.ndarray, start: np.int32, end: np.int32, first_line: int, line_count: int
) -> tuple[np.uint16, np.uint16]:
    """Return the first and the count of the lines that span all those whose interval overlaps `start` to `end`."""
    first, last = 0, intervals.shape[1] - 1
    while first <= last and not (intervals[0, first] <= end and start <= intervals[1, first]):
        first += 1
    while first <= last and not (intervals[0, last] <= end and start <= intervals[1, last]):
        last -= 1
    return np.uint16(first_line + first * _STRIP_PX), np.uint16(
        max(min((last + 1) * _STRIP_PX, line_count) - first * _STRIP_PX, 0)
    )


@numba.njit(nogil=True, cache=True)
def _select_events(
    words: np.ndarray,
    columns: tuple[np.uint16, ...],
    rows: tuple[np.uint16, ...],
    is_kept: np.ndarray,
    kept: np.ndarray,
) -> int:
    """Copy the low time word, the position and the polarity of the events in a rectangle, and return their count."""
    u16, u64, count = np.uint16, np.uint64, np.uint64(0)
    for i in range(len(words) // 4):
        position = words[4 * i + 2]
        is_kept[i] = (u16(u16(position) - columns[0]) < columns[1]) & (u16(u16(position >> 16) - rows[0]) < rows[1])
    is_kept[len(words) // 4 :] = 0
    times, positions, polarities, flags = kept[0], kept[1], kept[2], is_kept.view(u64)
    for first in range(0, len(words) // 4, MASK_BITS):
        mask = pack_flags(flags, first)
        while mask:
            index = u64(4) * (u64(first) + trailing_zeros(mask))  # type: ignore[call-arg]
            times[count], positions[count], polarities[count] = (
                words[index],
                words[index + u64(2)],
                words[index + u64(3)],
            )
            mask, count = mask & (mask - u64(1)), count + u64(1)
    return int(np.int64(count))


@numba.njit(nogil=True, cache=True)
def _exchange_times(
    halves: np.ndarray, quarters: np.ndarray, indices: np.ndarray, now: np.ndarray, states: np.ndarray
) -> None:
    """Read each pixel's previous event and row time into `states`, and store `now` as its previous event."""
    one, grouped_count = np.uint64(1), len(indices) - len(indices) % GROUP_SIZE
    for first in range(0, grouped_count, GROUP_SIZE):
        group = load_group(indices, first)
        for k in range(GROUP_SIZE):
            i, index = np.uint64(first + k), group[k] + one
            states[i], quarters[index + index] = halves[index], now[i]
    for j in range(grouped_count, len(indices)):
        index = indices[j] + one
        states[j], quarters[index + index] = halves[index], now[j]


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _read_sums(records: np.ndarray, gamma_ratio: np.float32, sums: np.ndarray) -> None:
    """`gamma_ratio` is 0 for records without bins."""
    halves = records.view(np.int32)
    if gamma_ratio == 0:
        for i in range(len(sums)):
            sums[i] = halves[2 * i]
        return
    bin_scale, sum_scale = gamma_ratio * np.float32(BIN_UNIT), np.float32(1 / LOG_INTENSITY_UNIT) / gamma_ratio
    for i in range(len(sums)):
        frame = np.int32(_compute_bias(halves[4 * i + 2], bin_scale) * sum_scale)
        neighbor = np.int32(_compute_bias(halves[4 * i + 3], bin_scale) * sum_scale)
        sums[i] = halves[4 * i] - np.int32(frame << 16 * FROM_FRAME) - np.int32(neighbor << 16 * FROM_NEIGHBOR)


@numba.njit(inline="always")
def _compute_bias(packed_bins: np.int32, bin_scale: np.float32) -> np.float32:
    """The means are by the trapezoid rule, with L = 0 at the start of the exposure."""
    f32, level, total, intensity = np.float32, np.float32(0), np.float32(0), np.float32(0.5)
    for index in range(EXPOSURE_BINS):
        level += f32(np.int8(packed_bins >> 8 * index)) * bin_scale
        weight = f32(0.5 if index == EXPOSURE_BINS - 1 else 1)
        total, intensity = total + weight * level, intensity + weight * exp(level)
    return log(intensity * f32(1 / EXPOSURE_BINS)) - total * f32(1 / EXPOSURE_BINS)


@numba.njit(inline="always")
def _clamp_to_ramp(ramps_past_center: np.float32) -> np.float32:
    return min(max(ramps_past_center, np.float32(-0.5)), np.float32(0.5))


@numba.njit(inline="always")
def _quantize(log_intensity: np.float32) -> np.int32:
    return np.int32(np.rint(log_intensity * np.float32(1 / LOG_INTENSITY_UNIT)))
