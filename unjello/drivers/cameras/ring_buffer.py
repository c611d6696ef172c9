"""The last few seconds of a live stream. Readers follow it at their own rate and never block the writer."""

import threading
from bisect import bisect_left
from collections import deque
from math import inf
from typing import NamedTuple


class _Entry[Item](NamedTuple):
    item: Item
    time_us: int
    byte_count: int


class RingBuffer[Item]:
    """Items in time order, evicted when older than `duration_us` or beyond `max_bytes`. Thread-safe."""

    def __init__(self, duration_us: int, max_bytes: int) -> None:
        self._duration_us, self._max_bytes, self._byte_count = duration_us, max_bytes, 0
        self._entries = deque[_Entry[Item]]()
        self._changed = threading.Condition()
        self.next_index = 0  # the number of items ever appended

    def append(self, item: Item, time_us: int, byte_count: int) -> None:
        with self._changed:
            entries = self._entries
            entries.append(_Entry(item, time_us, byte_count))
            self._byte_count += byte_count
            self.next_index += 1
            while len(entries) > 1 and (
                self._byte_count > self._max_bytes or entries[0].time_us < time_us - self._duration_us
            ):
                self._byte_count -= entries.popleft().byte_count
            self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._entries.clear()
            self._byte_count = 0

    def get_items(self, start_us: float = -inf) -> list[Item]:
        with self._changed:
            return [entry.item for entry in self._entries if entry.time_us >= start_us]

    def find_index(self, time_us: float) -> int:
        """Return the index of the first buffered item at or after `time_us`."""
        with self._changed:
            position = bisect_left(self._entries, time_us, key=lambda entry: entry.time_us)
            return self.next_index - len(self._entries) + position

    def wait_for_item(self, index: int, timeout_s: float) -> tuple[int, Item] | None:
        """Return (index, item), the oldest buffered pair if `index` was evicted, or None after `timeout_s`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._entries and index < self.next_index, timeout_s):
                return None
            index = max(index, self.next_index - len(self._entries))
            return index, self._entries[index - self.next_index].item
