"""Reads events from text with one per line, such as `events.txt` (t x y p) or Metavision's CSV (x,y,p,t)."""

import re
import warnings
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.text_table import NUMBER, find_separator, normalize_name, split_cells
from unjello.drivers.files.column_events import ColumnEventReader, Columns
from unjello.drivers.files.time_units import parse_unit

_CHUNK_BYTES = 1 << 19
_HEAD_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 12
_COLUMN_PATTERNS = (r"t|ts|time(_?stamp)?s?", "xs?", "ys?", "ps?|pol(arity)?|on")
_SIZE_LINE = re.compile(r"(?:\W*geometry\W*)?(\d+)[ ,;x\t](\d+)\W*", re.IGNORECASE)
_LINE_END = re.compile(rb"[\r\n]")


class TextEventReader(ColumnEventReader):
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            head, file_bytes = file.read(_HEAD_BYTES), file.seek(0, 2)
        lines = head.splitlines(keepends=True)[: -1 if len(head) < file_bytes else None]
        texts = [line.decode("utf-8-sig", "replace").strip() for line in lines]
        self._separator = find_separator(texts)
        rows = [split_cells(text, self._separator) for text in texts]
        data_indices = [index for index, row in enumerate(rows) if sum(map(_is_number, row)) >= 4]
        if not data_indices:
            raise UnjelloError(f"{path} is a text file without events: expected lines of t, x, y and polarity.")
        # A row with one invalid cell is damage, and not a header.
        first_index = next(index for index, row in enumerate(rows) if sum(map(_is_number, row)) >= 3)
        self._data_start = sum(map(len, lines[:first_index]))
        self.chunk_count = -(-(file_bytes - self._data_start) // _CHUNK_BYTES)
        header_lines = [text for text in texts[:first_index] if re.search(r"\w", text)]
        for match in filter(None, map(_SIZE_LINE.fullmatch, header_lines)):
            self.size = int(match[1]), int(match[2])
        self._columns = self._parse_header(header_lines) or self._infer_columns([rows[n] for n in data_indices])

    def read_chunk(self, index: int) -> Columns:
        text = self._read_lines(index).decode("utf-8-sig", "replace")
        text = text.replace('"', "") if self._separator == "," else text.replace('"', "").replace(",", ".")
        lines = text.splitlines()
        try:
            with warnings.catch_warnings(action="ignore"):  # about a chunk without data
                table = np.loadtxt(lines, delimiter=self._separator, usecols=self._columns, ndmin=2)
        except ValueError:
            table = self._parse_valid_lines(lines)
        return tuple(table.reshape(-1, 4).T)

    def _read_lines(self, chunk_index: int) -> bytes:
        """Return the lines that start in a chunk."""
        with self.path.open("rb") as file:
            file.seek(self._data_start + chunk_index * _CHUNK_BYTES)
            data = file.read(_CHUNK_BYTES + _MAX_LINE_BYTES)
        start, end = (match.end() if (match := _LINE_END.search(data, n)) else len(data) for n in (0, _CHUNK_BYTES))
        return data[start if chunk_index else 0 : end]

    def _parse_valid_lines(self, lines: list[str]) -> np.ndarray:
        rows = []
        for line in lines:
            cells = split_cells(line, self._separator)
            values = [cells[column] for column in self._columns if column < len(cells)]
            if sum(map(_is_number, values)) == 4:
                rows.append(values)
            elif any(map(_is_number, values)) and not line.startswith(("#", "%")):
                self.is_damaged = True
        return np.array(rows, float)

    def _parse_header(self, lines: list[str]) -> list[int] | None:
        """Return the column indices of t, x, y and polarity, and set `unit`, if one of `lines` names them."""
        for line in lines:
            names = [normalize_name(cell) for cell in split_cells(line.lstrip("#% "), find_separator([line[1:]]))]
            columns = [
                [index for index, name in enumerate(names) if re.search(rf"(?<![a-z])({pattern})(?![a-z])", name)]
                for pattern in _COLUMN_PATTERNS
            ]
            if all(len(indices) == 1 for indices in columns):
                self.unit = parse_unit(names[columns[0][0]])
                return [index for (index,) in columns]
        return None

    def _infer_columns(self, rows: list[list[str]]) -> list[int]:
        """Choose among the orders in use: t x y p, x y p t, and x y t p."""
        table = np.array([row[:4] for row in rows if all(map(_is_number, row[:4]))], float).reshape(-1, 4)
        orders = [
            [t, x, y, p]
            for t, x, y, p in ((0, 1, 2, 3), (3, 0, 1, 2), (2, 0, 1, 3))
            if np.isin(table[:, p], (-1, 0, 1)).mean() > 0.9 and (np.diff(table[:, t]) < 0).sum() <= len(table) / 10
        ]
        if not orders:
            raise UnjelloError(
                f"The columns of {self.path} are unknown: expected t x y p, x y p t or x y t p in time order, or a "
                "header line that names t, x, y and p."
            )
        return min(orders, key=lambda order: (np.diff(table[:, order[0]]) < 0).sum())


def _is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None
