"""Kernels that decode EVT2, EVT2.1 and EVT3 words into events, written as pairs of int64 (see EVENT_DTYPE).

Output timestamps are monotonic: EVT3's normal steps back of a few microseconds are clamped, and a restarted clock is
continued.
"""

from typing import Any

import numba
import numpy as np

# Indices into a decoder's state. TIME_HIGH is -1 until the first time word; IS_UNSYNCED is set until the next one.
STATE_SIZE = 8
WRAP_OFFSET_US, TIME_HIGH, TIME_US, ROW, COLUMN, IS_UNSYNCED, DROPPED_COUNT, RESTART_COUNT = range(STATE_SIZE)
_TIME_HIGH_TYPE, _TRIGGER_TYPE = 0x8, 0xA
_MAX_GLITCH_US = 20_000  # a larger step back of the timestamp's high bits is a clock restart


@numba.njit(nogil=True, cache=True)
def count_word_types(words: np.ndarray, type_shift: int, unused_types: int) -> tuple[bool, int, int]:
    """Return whether any word's type is in the bit mask `unused_types`, and upper bounds on edges and events.

    For EVT2.1, the bound on events excludes the masks.
    """
    type_mask = trigger_count = event_count = vector_count = np.uint32(0)
    min_event_type, max_event_type = (np.uint32(2), np.uint32(2)) if type_shift == 12 else (np.uint32(0), np.uint32(1))
    for i in range(len(words)):
        word_type = np.uint32(words[i] >> type_shift)
        type_mask |= np.uint32(np.uint32(1) << word_type)
        trigger_count = np.uint32(trigger_count + (word_type == _TRIGGER_TYPE))
        event_count = np.uint32(event_count + ((word_type == min_event_type) | (word_type == max_event_type)))
        vector_count = np.uint32(vector_count + (word_type >> 1 == 2))
    return type_mask & unused_types != 0, int(trigger_count), int(event_count) + 12 * int(vector_count)


@numba.njit(nogil=True, cache=True)
def _update_time_high(words: np.ndarray, i: int, type_shift: int, low_bits: int, state: np.ndarray) -> None:
    """Apply the time word at `i`, handling wraps and restarts. Skip it as corrupt if the next one contradicts it."""
    modulus, old_value = 1 << type_shift, state[TIME_HIGH]
    new_value = np.int64(words[i]) & (modulus - 1)
    state[IS_UNSYNCED] = 0
    if old_value < 0:
        state[TIME_HIGH] = new_value
        return
    if (new_value - old_value) % modulus > 1:
        for j in range(i + 1, len(words)):
            if words[j] >> type_shift == _TIME_HIGH_TYPE:
                next_value = np.int64(words[j]) & (modulus - 1)
                if (next_value - old_value) % modulus < min(
                    (new_value - old_value) % modulus, (next_value - new_value) % modulus
                ):
                    return
                break
    if old_value - new_value >= modulus // 2:
        state[WRAP_OFFSET_US] += modulus << low_bits
    elif new_value - old_value > modulus - 3:
        return  # a glitch back over the wrap
    elif (old_value - new_value) << low_bits > _MAX_GLITCH_US:
        state[WRAP_OFFSET_US] += (old_value + 1 - new_value) << low_bits
        state[RESTART_COUNT] += 1
    state[TIME_HIGH] = new_value


@numba.njit(nogil=True, cache=True)
def decode_evt3(
    words: np.ndarray, state: np.ndarray, width: int, height: int, output: np.ndarray, edges: np.ndarray
) -> tuple[int, int]:
    """Return the event and edge counts. Each row of `edges` receives the timestamp, level and channel."""
    event_count: Any = 0
    dropped_count: Any = 0
    edge_count, u64 = 0, np.uint64
    time_us, row, column = state[TIME_US], state[ROW], state[COLUMN]
    high_us, is_unsynced = state[WRAP_OFFSET_US] + (state[TIME_HIGH] << 12), state[IS_UNSYNCED]
    for i in range(len(words)):
        word_type, value = words[i] >> 12, np.int64(words[i] & 0xFFF)
        if word_type == _TIME_HIGH_TYPE:
            _update_time_high(words, i, 12, 12, state)
            high_us, is_unsynced = state[WRAP_OFFSET_US] + (state[TIME_HIGH] << 12), 0
            time_us = max(time_us, high_us)
        elif is_unsynced:
            row = value & 0x7FF if word_type == 0 else row
        elif word_type == 2:
            is_on_sensor = (value & 0x7FF) < width and 0 <= row < height
            output[u64(2 * event_count)], output[u64(2 * event_count + 1)] = (
                time_us,
                value & 0x7FF | row << 16 | value >> 11 << 32,
            )
            event_count, dropped_count = event_count + is_on_sensor, dropped_count + (not is_on_sensor and row >= 0)
        elif word_type == 0:
            row = value & 0x7FF
        elif word_type == 6:
            time_us = max(time_us, high_us + value)
        elif word_type == 3:
            column = value & 0x7FF | value >> 11 << 32
        elif word_type == 4 or word_type == 5:
            mask, x = value if word_type == 4 else value & 0xFF, column
            while mask and row >= 0 and column >= 0:
                is_on_sensor = (x & 0xFFFFFFFF) < width and row < height
                output[u64(2 * event_count)], output[u64(2 * event_count + 1)] = time_us, x | row << 16
                event_count, dropped_count = (
                    event_count + (mask & is_on_sensor),
                    dropped_count + (mask & (not is_on_sensor)),
                )
                mask, x = mask >> 1, x + 1
            column += (12 if word_type == 4 else 8) * (column >= 0)
        elif word_type == 1:
            row = -1  # a row of exposure measurements, which are not events
        elif word_type == _TRIGGER_TYPE:
            edges[edge_count, 0], edges[edge_count, 1], edges[edge_count, 2] = time_us, value & 1, value >> 8
            edge_count += 1
    state[TIME_US], state[ROW], state[COLUMN] = time_us, row, column
    state[DROPPED_COUNT] += dropped_count
    return event_count, edge_count


@numba.njit(nogil=True, cache=True)
def decode_evt2(
    words: np.ndarray,
    masks: np.ndarray,
    state: np.ndarray,
    width: int,
    height: int,
    output: np.ndarray,
    edges: np.ndarray,
) -> tuple[int, int]:
    """Like `decode_evt3`. EVT2.1 adds a mask of 32 columns to each word; for EVT2, `masks` is empty."""
    event_count: Any = 0
    dropped_count: Any = 0
    edge_count, u64 = 0, np.uint64
    time_us, high_us, is_unsynced = state[TIME_US], state[WRAP_OFFSET_US] + (state[TIME_HIGH] << 6), state[IS_UNSYNCED]
    for i in range(len(words)):
        word = np.int64(words[i])
        word_type = word >> 28
        if word_type == _TIME_HIGH_TYPE:
            _update_time_high(words, i, 28, 6, state)
            high_us, is_unsynced = state[WRAP_OFFSET_US] + (state[TIME_HIGH] << 6), 0
            time_us = max(time_us, high_us)
        elif not is_unsynced and word_type <= 1:
            time_us, x, y = max(time_us, high_us + (word >> 22 & 63)), word >> 11 & 0x7FF, word & 0x7FF
            mask: Any = np.int64(masks[i]) if len(masks) else 1
            while mask:
                is_on_sensor = x < width and y < height
                output[u64(2 * event_count)], output[u64(2 * event_count + 1)] = time_us, x | y << 16 | word_type << 32
                event_count, dropped_count = (
                    event_count + (mask & is_on_sensor),
                    dropped_count + (mask & (not is_on_sensor)),
                )
                mask, x = mask >> 1, x + 1
        elif not is_unsynced and word_type == _TRIGGER_TYPE:
            edges[edge_count, 0], edges[edge_count, 1] = high_us + (word >> 22 & 63), word & 1
            edges[edge_count, 2] = word >> 8 & 31
            edge_count += 1
    state[TIME_US] = time_us
    state[DROPPED_COUNT] += dropped_count
    return event_count, edge_count
