"""A bounds-checked FlatBuffers reader. Fields are addressed by their index in the schema."""

import struct

import numpy as np
from numpy.typing import DTypeLike

PARSE_ERRORS = (struct.error, ValueError, IndexError)  # what corrupt data raises
_UNPACKERS = {code: struct.Struct(f"<{code}").unpack_from for code in "bhHiIq"}


class Table:
    """The table that the 32-bit offset at `position` of `data` points to."""

    def __init__(self, data: bytes | memoryview, position: int) -> None:
        self._data = data
        self._table = position + self._unpack("I", position)
        self._vtable = self._table - self._unpack("i", self._table)

    def read_scalar(self, field: int, struct_code: str, default: int = 0) -> int:
        position = self._find_field(field)
        return default if position is None else self._unpack(struct_code, position)

    def read_vector(self, field: int, item_bytes: int = 1) -> memoryview:
        return memoryview(self._data)[slice(*self._find_vector(field, item_bytes))]

    def read_columns(self, field: int, dtypes: dict[int, DTypeLike]) -> list[np.ndarray]:
        """Return fields of every table in the vector `field`, given their dtypes by index. Absent values are 0."""
        offsets = np.arange(*self._find_vector(field, 4), 4)
        tables = offsets + self._gather("<u4", offsets)
        vtables = tables - self._gather("<i4", tables)
        vtable_sizes = self._gather("<u2", vtables)
        columns = []
        for index, dtype in dtypes.items():
            has_slot = 4 + 2 * index < vtable_sizes
            field_offsets = self._gather("<u2", (vtables + 4 + 2 * index) * has_slot) * has_slot
            is_present = field_offsets > 0
            columns.append(np.where(is_present, self._gather(dtype, (tables + field_offsets) * is_present), 0))
        return columns

    def _find_vector(self, field: int, item_bytes: int) -> tuple[int, int]:
        position = self._find_field(field)
        if position is None:
            return 0, 0
        start = position + self._unpack("I", position) + 4
        end = start + self._unpack("I", start - 4) * item_bytes
        if end > len(self._data):
            raise ValueError(f"vector ends at byte {end} of a {len(self._data)}-byte buffer")
        return start, end

    def _find_field(self, field: int) -> int | None:
        slot = 4 + 2 * field
        offset = self._unpack("H", self._vtable + slot) if slot < self._unpack("H", self._vtable) else 0
        return self._table + offset if offset else None

    def _unpack(self, struct_code: str, position: int) -> int:
        return _UNPACKERS[struct_code](self._data, position)[0]

    def _gather(self, dtype: DTypeLike, positions: np.ndarray) -> np.ndarray:
        count = len(self._data) - np.dtype(dtype).itemsize + 1
        return np.ndarray(count, dtype, self._data, strides=(1,))[positions]
