"""Detects intervals in which a live stream has lost events."""

import numpy as np

from unjello.drivers.files.raw_header import RawHeader

Gap = tuple[int, int]  # start_us, end_us

_MIN_SILENCE_US = 10_000
_MIN_MISSING_EVENTS = 1000
_TAIL_LENGTH = 256
_MIN_DISTINCT_TIMESTAMPS = 4  # a driver may give all events of a batch one timestamp
_MIN_TIME_WORD_GAP_US = 4096
_TIME_HIGH_TYPE = 0x8
# By encoding: the type of a word's head, the position of its type bits, and the bits that time-high words omit.
_WORD_LAYOUTS = {"EVT3": ("<u2", 12, 12), "EVT2": ("<u4", 28, 6), "EVT21": ("<u4", 28, 6)}


class EventGapDetector:
    """Finds silences that start abruptly. A scene that comes to rest lowers the event rate gradually."""

    def __init__(self) -> None:
        self._tail_us = np.empty(0, np.int64)

    def find_gaps(self, events: np.ndarray) -> list[Gap]:
        """Return the gaps before and within `events`, the stream's next non-empty packet."""
        times_us, tail_us = events["t"], self._tail_us
        self._tail_us = np.concatenate([tail_us, times_us[-_TAIL_LENGTH:]])[-_TAIL_LENGTH:]
        if np.diff(np.concatenate([tail_us[-1:], times_us[::_TAIL_LENGTH], times_us[-1:]])).max() < _MIN_SILENCE_US:
            return []
        times_us, gaps = np.concatenate([tail_us, times_us]), []
        for end_index in np.flatnonzero(np.diff(times_us) >= _MIN_SILENCE_US) + 1:
            if end_index >= _TAIL_LENGTH:
                before_us, end_us = times_us[end_index - _TAIL_LENGTH : end_index], int(times_us[end_index])
                missing_count = _TAIL_LENGTH * (end_us - before_us[-1]) / max(before_us[-1] - before_us[0], 1)
                if missing_count >= _MIN_MISSING_EVENTS and len(np.unique(before_us)) >= _MIN_DISTINCT_TIMESTAMPS:
                    gaps.append((int(before_us[-1]), end_us))
        return gaps


class TimeWordGapDetector:
    """Finds jumps in the time-high words of a Prophesee stream, which the sensor sends even when nothing moves."""

    def __init__(self, header: RawHeader) -> None:
        self._dtype, self._type_shift, self._low_bits = _WORD_LAYOUTS[header.encoding]
        self._heads = slice(0 if header.is_swapped else 1, None, 2) if header.encoding == "EVT21" else slice(None)
        self._high: int | None = None

    @property
    def time_us(self) -> int | None:
        """The time of the last time-high word, on the clock of a file that starts with the first data."""
        return None if self._high is None else self._high << self._low_bits

    def find_gaps(self, data: bytes) -> list[Gap]:
        """Return the gaps before and within `data`, the stream's next whole words."""
        heads, period = np.frombuffer(data, self._dtype)[self._heads], 1 << self._type_shift
        highs = heads[heads >> self._type_shift == _TIME_HIGH_TYPE].astype(np.int64) % period
        if not len(highs):
            return []
        previous = int(highs[0]) if self._high is None else self._high
        steps = (np.diff(highs, prepend=previous) + period // 2) % period - period // 2
        highs = previous + np.cumsum(steps)
        self._high = int(highs[-1])
        gap_indices = np.flatnonzero((steps - 1) << self._low_bits >= _MIN_TIME_WORD_GAP_US)
        return [(int(highs[i] - steps[i] + 1) << self._low_bits, int(highs[i]) << self._low_bits) for i in gap_indices]
