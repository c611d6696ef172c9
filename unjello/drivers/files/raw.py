"""Reads the events and triggers of a Prophesee `.raw` file, without the SDK."""

from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from threading import Lock

import numpy as np

from unjello.core.triggers import EDGE_DTYPE
from unjello.drivers.files.cache import load_or_compute
from unjello.drivers.files.raw_decoder import RawDecoder
from unjello.drivers.files.raw_header import MAX_HEADER_BYTES, find_header_length, parse_header
from unjello.drivers.files.raw_kernels import STATE_SIZE, TIME_HIGH, TIME_US
from unjello.drivers.files.readers import EventReader

_CHUNK_BYTES = 1 << 17


class RawEventReader(EventReader):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            head = file.read(MAX_HEADER_BYTES)
        self._path, self._data_start = path, find_header_length(head)
        self._header = parse_header(head[: self._data_start], str(path))
        self.size = self._header.size
        self._index: Sequence[np.ndarray] | None = None
        self._index_lock = Lock()

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        chunk_index, state = 0, None
        if start_us > -inf:
            states, _ = self._get_index()
            earlier = np.flatnonzero((states[:, TIME_US] < start_us) | (states[:, TIME_HIGH] < 0))
            # Start one chunk early, because the file's last chunk may hold no event.
            chunk_index = max(earlier[-1] - 1, 0) if len(earlier) else 0
            state = states[chunk_index] if len(states) else None
        return (events for _, events, _ in self._decode_chunks(chunk_index, state) if len(events))

    def read_trigger_edges(self) -> np.ndarray:
        return self._get_index()[1]

    def read_origin_us(self) -> int:
        """Metavision counts from the first time word, or for EVT3 from one step of it earlier."""
        decoder = RawDecoder(self._header)
        with self._path.open("rb") as file:
            file.seek(self._data_start)
            while decoder.time_us is None and (data := file.read(decoder.word_bytes)):
                decoder.decode(data)
        return max((decoder.time_us or 0) - 4096 * (self._header.encoding == "EVT3"), 0)

    def _get_index(self) -> Sequence[np.ndarray]:
        with self._index_lock:
            self._index = self._index or load_or_compute("raw-index-1", [self._path], self._build_index)
            return self._index

    def _build_index(self) -> list[np.ndarray]:
        """Return the decoder's state at the start of each chunk, and all edges. Time wraps, so it takes a full pass."""
        rows = [(state, edges) for state, _, edges in self._decode_chunks(0, None)]
        states = np.array([state for state, _ in rows], np.int64).reshape(-1, STATE_SIZE)
        return [states, np.concatenate([np.empty(0, EDGE_DTYPE), *(edges for _, edges in rows if len(edges))])]

    def _decode_chunks(
        self, first_index: int, state: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each chunk's initial decoder state, events and edges."""
        decoder = RawDecoder(self._header, state)
        with self._path.open("rb") as file:
            file.seek(self._data_start + first_index * _CHUNK_BYTES)
            while data := file.read(_CHUNK_BYTES):
                initial_state, (events, edges) = decoder.state.copy(), decoder.decode(data)
                self.is_damaged |= decoder.is_damaged or bool(decoder.leftover)
                yield initial_state, events, edges
