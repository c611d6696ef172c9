"""Reads Prophesee's `.dat` files: a text header, the record type and size, and 8-byte records."""

from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.triggers import make_edges
from unjello.drivers.files.column_events import CHUNK_EVENTS, ColumnEventReader, Columns
from unjello.drivers.files.raw_header import MAX_HEADER_BYTES, find_header_length, parse_header_fields

_RECORD_DTYPE = np.dtype([("t", "<u4"), ("data", "<u4")])
_EVENT_TYPES, _TRIGGER_TYPES = (0x00, 0x0C), (0x0E,)


class DatEventReader(ColumnEventReader):
    unit = "us"

    def __init__(self, path: Path, trigger_path: Path | None = None) -> None:
        self.path, self._trigger_path = path, trigger_path
        fields, self._data_start = _read_header(path, _EVENT_TYPES, "CD events")
        if fields.get("width", "").isdecimal() and fields.get("height", "").isdecimal():
            self.size = int(fields["width"]), int(fields["height"])
        record_count, extra_bytes = divmod(path.stat().st_size - self._data_start, _RECORD_DTYPE.itemsize)
        self.chunk_count, self.is_damaged = -(-record_count // CHUNK_EVENTS), extra_bytes > 0
        # A median of three is immune to one corrupt record.
        first_times = [np.sort(self._read_records(index, 3)["t"])[:2][-1] for index in range(self.chunk_count)]
        self._chunk_starts_us = _unwrap(np.array(first_times, np.uint32))

    def read_chunk(self, index: int) -> Columns:
        records, start_us = self._read_records(index, CHUNK_EVENTS), self._chunk_starts_us[index]
        t_us, data = start_us + (records["t"] - start_us.astype(np.uint32)).view(np.int32), records["data"]
        return t_us, data & 0x3FFF, data >> 14 & 0x3FFF, data >> 28 & 1

    def read_trigger_edges(self) -> np.ndarray:
        if self._trigger_path is None:
            return super().read_trigger_edges()
        _, data_start = _read_header(self._trigger_path, _TRIGGER_TYPES, "trigger events")
        records = np.fromfile(self._trigger_path, _RECORD_DTYPE, offset=data_start)
        return make_edges(_unwrap(records["t"]), records["data"] & 1, records["data"] >> 26)

    def _read_records(self, chunk_index: int, count: int) -> np.ndarray:
        offset = self._data_start + chunk_index * CHUNK_EVENTS * _RECORD_DTYPE.itemsize
        return np.fromfile(self.path, _RECORD_DTYPE, count, offset=offset)


def _read_header(path: Path, record_types: tuple[int, ...], description: str) -> tuple[dict[str, str], int]:
    """Return the header's fields and the offset of the first record."""
    with path.open("rb") as file:
        head = file.read(MAX_HEADER_BYTES)
    length = find_header_length(head)
    fields, (record_type, record_bytes) = parse_header_fields(head[:length]), head[length : length + 2].ljust(2)
    if record_type not in record_types or record_bytes != _RECORD_DTYPE.itemsize:
        raise UnjelloError(f"{path} holds {record_bytes}-byte records of type {record_type}, not {description}.")
    if fields.get("version", "2") != "2":
        raise UnjelloError(f"{path} is a .dat file of version {fields['version'][:9]}; Unjello reads version 2.")
    return fields, length + 2


def _unwrap(t_us: np.ndarray) -> np.ndarray:
    """Return int64 timestamps from uint32 ones, which wrap every 71 minutes."""
    return np.cumsum(np.concatenate([t_us[:1].astype(np.int64), np.diff(t_us).view(np.int32)]))
