"""The base of readers for formats that store events as columns of t, x, y and polarity, in chunks."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from math import inf
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.event_validation import sanitize_events
from unjello.core.events import Size, make_events, slice_events
from unjello.core.source import validate_size
from unjello.drivers.files.readers import EventReader
from unjello.drivers.files.time_units import US_PER_UNIT, Span, infer_conventional_unit, infer_event_unit

CHUNK_EVENTS = 1 << 16
_SAMPLED_CHUNKS = 8
_KNOWN_SENSOR_SIZES = ((128, 128), (240, 180), (304, 240), (320, 240), (346, 260), (320, 320), (640, 480), (1280, 720))

Columns = tuple[np.ndarray, ...]  # t, x, y and polarity, of equal length and any numeric dtype


class ColumnEventReader(EventReader):
    """Call `resolve` before reading, because these formats may omit the time unit and the sensor size."""

    path: Path
    chunk_count: int
    unit: str | None = None
    allows_outside_events = False  # warped events may lie outside the image without being corrupt

    def read_chunk(self, index: int) -> Columns | None:
        """Return None, and set `is_damaged`, if the chunk is corrupt."""
        raise NotImplementedError

    @cached_property
    def conventional_span_us(self) -> Span | None:
        """The first and last timestamps if the unit is the conventional one, for use before `resolve`."""
        if self._stored_span is None:
            return None
        scale = float(US_PER_UNIT[self._conventional_unit])
        return self._stored_span[0] * scale, self._stored_span[1] * scale

    def resolve(self, frame_size: Size | None = None, frame_span_us: Span | None = None) -> None:
        """Set `size` and `unit` where the file does not state them, from the events and the frames."""
        self.size = validate_size(self.size or self._infer_size(frame_size), f"The sensor of {self.path}")
        if self.unit is None and frame_span_us is not None and (span := self._stored_span) is not None:
            self.unit = infer_event_unit(span, self._conventional_unit, frame_span_us)
            if self.unit is None:
                raise UnjelloError(
                    f"The time unit of {self.path} is unknown: its events run from {span[0]} to {span[1]}, which fits "
                    f"the frames ({frame_span_us[0]} to {frame_span_us[1]} us) in none of s, ms, us and ns."
                )
        self.unit = self._conventional_unit

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        def read_start_us(index: int) -> float:
            return next((int(events["t"][0]) for events in self._read_from(index)), inf)

        chunks = range(self.chunk_count)
        first_index = bisect_right(chunks, min(start_us, 2.0**63), key=read_start_us) if start_us > -inf else 0
        for events in self._read_from(max(first_index - 1, 0)):
            (events,) = slice_events([events], min(start_us, int(events["t"][-1])), inf)
            yield from (events[start : start + CHUNK_EVENTS] for start in range(0, len(events), CHUNK_EVENTS))

    def _read_from(self, first_index: int) -> Iterator[np.ndarray]:
        assert self.size is not None and self.unit is not None
        for t, x, y, polarity in self._read_chunks(range(first_index, self.chunk_count)):
            x, y = (np.rint(column) if column.dtype.kind == "f" else column for column in (x, y))
            is_inside = (x >= 0) & (x < self.size[0]) & (y >= 0) & (y < self.size[1])
            columns = _convert_to_us(t, self.unit), x, y, polarity > 0
            inside = make_events(*(columns if is_inside.all() else (column[is_inside] for column in columns)))
            events = sanitize_events(inside, self.size)
            self.is_damaged |= len(events) < len(inside if self.allows_outside_events else t)
            if len(events):
                yield events

    def _read_chunks(self, indices: range) -> Iterator[Columns]:
        """Yield the non-empty chunks, without rows whose timestamp is not finite."""
        for columns in filter(None, map(self.read_chunk, indices)):
            if not (is_finite := np.isfinite(columns[0])).all():
                self.is_damaged, columns = True, tuple(column[is_finite] for column in columns)
            if len(columns[0]):
                yield columns

    def _sample_chunks(self) -> Iterator[Columns]:
        return self._read_chunks(range(0, self.chunk_count, max(self.chunk_count // _SAMPLED_CHUNKS, 1)))

    @cached_property
    def _stored_span(self) -> Span | None:
        first = next(self._read_chunks(range(self.chunk_count)), None)
        last = next(self._read_chunks(range(self.chunk_count)[::-1]), None)
        return None if first is None or last is None else (first[0].min().item(), last[0].max().item())

    @property
    def _conventional_unit(self) -> str:
        if self.unit is not None or self._stored_span is None:
            return self.unit or "us"
        t = next(self._read_chunks(range(self.chunk_count)))[0]
        return infer_conventional_unit(self._stored_span, has_fractions=t.dtype.kind == "f" and bool((t % 1).any()))

    def _infer_size(self, frame_size: Size | None) -> Size:
        """Prefer a known sensor that the events fill, then the frames' size, then the smallest known sensor."""
        extents = [
            [np.nanquantile(column, 0.9999, method="higher") + 1 for column in (x, y)]
            for _, x, y, _ in self._sample_chunks()
        ]
        width, height = (int(side) for side in np.nan_to_num(np.max(extents or [[2, 2]], axis=0)).clip(2, 1e9))
        sizes = [size for size in (frame_size, *_KNOWN_SENSOR_SIZES) if size and width <= size[0] and height <= size[1]]
        filled_sizes = [size for size in sizes if width >= 0.98 * size[0] and height >= 0.98 * size[1]]
        return (filled_sizes or sizes or [(width, height)])[0]


def _convert_to_us(t: np.ndarray, unit: str) -> np.ndarray:
    if t.dtype.kind == "f":
        return np.rint((t.astype(float) * float(US_PER_UNIT[unit])).clip(-(2.0**62), 2.0**62)).astype(np.int64)
    return (t.astype(np.int64) + 500) // 1000 if unit == "ns" else t.astype(np.int64) * int(US_PER_UNIT[unit])
