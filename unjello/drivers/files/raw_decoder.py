"""Decodes a stream of Prophesee bytes, from a file or a camera, in chunks of any length."""

import numpy as np

from unjello.core.events import EVENT_DTYPE
from unjello.core.triggers import make_edges
from unjello.drivers.files import raw_kernels as kernels
from unjello.drivers.files.raw_header import RawHeader

# Bit masks of the word types that no camera sends. They are frequent in corrupt data.
_UNUSED_EVT3 = sum(1 << word_type for word_type in (0x9, 0xB, 0xC))
_UNUSED_EVT2 = sum(1 << word_type for word_type in (0x4, 0x5, 0x6, 0x7, 0x9, 0xB, 0xC))
_CORRUPTION_MARGIN_WORDS = 96  # discarded on either side of such a word
_MIN_BUFFER_FILL = 0.8  # below it, the events are copied so that they do not keep a large buffer alive
_WORD_BYTES = {"EVT3": 2, "EVT2": 4, "EVT21": 8}


class RawDecoder:
    def __init__(self, header: RawHeader, state: np.ndarray | None = None) -> None:
        self.header, self._has_invalid_words, self.leftover = header, False, b""
        self.state = np.zeros(kernels.STATE_SIZE, np.int64) if state is None else state.copy()
        if state is None:
            self.state[kernels.TIME_HIGH] = -1
            self._reset_sync()
        self.word_bytes = _WORD_BYTES[header.encoding]

    @property
    def time_us(self) -> int | None:
        """The stream's current time, which also advances without events."""
        return int(self.state[kernels.TIME_US]) if self.state[kernels.TIME_HIGH] >= 0 else None

    @property
    def is_damaged(self) -> bool:
        return self._has_invalid_words or bool(self.state[kernels.DROPPED_COUNT])

    def decode(self, data: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return an EVENT_DTYPE array and an EDGE_DTYPE array. An incomplete last word stays in `leftover`."""
        data, word_bytes = self.leftover + data, self.word_bytes
        byte_count = len(data) // word_bytes * word_bytes
        self.leftover = data[byte_count:]
        words = np.frombuffer(memoryview(data)[:byte_count], "<u2" if word_bytes == 2 else "<u4")
        masks = np.empty(0, np.uint32)
        if word_bytes == 8:
            masks, words = (half.copy() for half in words.reshape(-1, 2).T[:: -1 if self.header.is_swapped else 1])
        shift, unused_types = (12, _UNUSED_EVT3) if word_bytes == 2 else (28, _UNUSED_EVT2)
        has_invalid_words, trigger_count, max_event_count = kernels.count_word_types(words, shift, unused_types)
        # The kernels write each event before they know whether it counts, so they need one spare slot.
        buffer = np.empty(2 * (max_event_count + int(np.bitwise_count(masks).sum()) + 1), np.int64)
        edges, event_count, edge_count = np.empty((trigger_count, 3), np.int64), 0, 0
        runs = self._find_valid_runs(words >> shift, unused_types) if has_invalid_words else [(0, len(words))]
        for start, end in runs:
            if start:
                self._reset_sync()
            arguments = self.state, *self.header.size, buffer[2 * event_count :], edges[edge_count:]
            if word_bytes == 2:
                run_counts = kernels.decode_evt3(words[start:end], *arguments)
            else:
                run_counts = kernels.decode_evt2(words[start:end], masks[start:end], *arguments)
            event_count, edge_count = event_count + run_counts[0], edge_count + run_counts[1]
        events = buffer[: 2 * event_count]
        events = events if len(events) > _MIN_BUFFER_FILL * len(buffer) else events.copy()
        return events.view(EVENT_DTYPE), make_edges(*edges[:edge_count].T)

    def _find_valid_runs(self, word_types: np.ndarray, unused_types: int) -> list[tuple[int, int]]:
        """Return (start, end) word ranges. The last is returned even if empty, so that `decode` resets the sync."""
        self._has_invalid_words = True
        invalid_indices = np.flatnonzero(unused_types >> word_types.astype(np.int32) & 1)
        starts, ends = (
            np.r_[0, invalid_indices + _CORRUPTION_MARGIN_WORDS],
            np.r_[invalid_indices - _CORRUPTION_MARGIN_WORDS, len(word_types)],
        )
        is_valid = ends > starts
        is_valid[-1] = True
        return list(zip(starts[is_valid].tolist(), ends[is_valid].tolist(), strict=True))

    def _reset_sync(self) -> None:
        self.state[[kernels.IS_UNSYNCED, kernels.ROW, kernels.COLUMN]] = 1, -1, -1
