"""Reads a table from a text file with any common separator, an optional header, a title and comments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from unjello.core.errors import UnjelloError

MAX_TEXT_BYTES = 1 << 28
NUMBER = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
_PADDING = " \t\u00a0\"'"
_COMMENT_PREFIXES = ("#", "%", "//")
_INVALID_NUMBER = re.compile(r"[-+]?(nan|inf|n/?a|null|none)|#[A-Z/0]+[!?]?|[-+]?[0-9][0-9.,' \u00a0]*", re.IGNORECASE)
_GROUPED_DIGITS = re.compile(r"[0-9]{1,3}([,.' \u00a0\u202f])[0-9]{3}(\1[0-9]{3})+")
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$")


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # in snake case; empty without a header
    values: list[Decimal]  # exact, because nanoseconds since 1970 do not fit a float


@dataclass(frozen=True)
class Table:
    columns: list[Column]  # the numeric ones
    rows: list[list[str]]  # every cell of each data row


def read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UnjelloError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, which is the limit for a text file.")
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UnjelloError(f"{path} is not UTF-8 text. Save it as plain text or as CSV UTF-8.") from error


def read_table(path: Path) -> list[Column]:
    """Return the numeric columns."""
    return read_full_table(path).columns


def read_full_table(path: Path) -> Table:
    lines = [(number, line) for number, line in enumerate(read_lines(path), 1) if not _is_blank(line)]
    data_lines = _select_data_lines([line for _, line in lines])
    if _has_grouped_digits(data_lines):
        raise UnjelloError(f"The numbers in {path} seem to have thousands separators. Save them without.")
    separator = find_separator(data_lines)
    rows = [
        (number, cells)
        for number, line in lines
        if _INVALID_NUMBER.fullmatch((cells := split_cells(line, separator) or [""])[0])
        or not line.lstrip().startswith(_COMMENT_PREFIXES)
    ]
    indices = _find_numeric_indices(rows[len(rows) // 2][1]) if rows else []
    if not indices:
        raise UnjelloError(f"{path} holds no column of numbers.")
    first_number = next(number for number, cells in rows if _is_data_row(cells, indices))
    header_rows = [split_cells(line.lstrip("#%/ "), separator) for number, line in lines if number < first_number]
    names = _parse_names(header_rows, indices)
    rows = [(number, cells) for number, cells in rows if number >= first_number]
    for number, cells in rows:
        if not set(indices) <= set(_find_numeric_indices(cells)):
            is_last_row = len(rows) > 1 and number == rows[-1][0]
            if is_last_row and len(cells) <= max(indices) and NUMBER.fullmatch(cells[0]):
                rows.pop()  # the writer was stopped in the middle of a line
                break
            raise UnjelloError(f"{path}, line {number}: expected numbers as in the other lines, not {cells[:6]}.")
    columns = [Column(name, [Decimal(cells[index]) for _, cells in rows]) for index, name in names.items()]
    return Table(columns, [cells for _, cells in rows])


def find_separator(lines: Sequence[str]) -> str | None:
    """Return the separator of the middle data line, or None for whitespace."""
    data_lines = _select_data_lines(lines)
    line = data_lines[len(data_lines) // 2].strip() if data_lines else ""
    return next((separator for separator in ";\t|," if separator in line), None)


def split_cells(line: str, separator: str | None) -> list[str]:
    """Return the cells without quotes and padding, and with decimal commas as points."""
    cells = [cell.strip(_PADDING) for cell in line.split(separator)]
    return cells if separator == "," else [_DECIMAL_COMMA.sub(r"\1.\2", cell) for cell in cells]


def normalize_name(name: str) -> str:
    """SensorTimestampNs becomes sensor_timestamp_ns."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_blank(line: str) -> bool:
    return not line.strip(_PADDING + ",;|#")


def _select_data_lines(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not _is_blank(line) and not line.lstrip().startswith("#")]


def _parse_names(header_rows: list[list[str]], indices: list[int]) -> dict[int, str]:
    names = header_rows[-1] if header_rows and len(header_rows[-1]) > max(indices) else []
    if len(header_rows) > 1 and len(header_rows[-2]) == len(names) > 1 and all(header_rows[-2]):  # names, then units
        names = list(map(" ".join, zip(*header_rows[-2:], strict=True)))
    return {index: normalize_name(names[index]) if names else "" for index in indices}


def _has_grouped_digits(lines: list[str]) -> bool:
    """One unquoted line such as 1,133,233 may be three numbers; a whole file of such lines is not."""
    line = lines[len(lines) // 2] if lines else ""
    cells = re.split(r'[";\t|]' if '"' in line else r"[;\t|,]", line)
    is_every_line_grouped = len(lines) > 1 and all(_GROUPED_DIGITS.fullmatch(line.strip()) for line in lines[1:])
    return is_every_line_grouped or any(_GROUPED_DIGITS.fullmatch(cell.strip()) for cell in cells if cell != line)


def _is_data_row(cells: list[str], indices: list[int]) -> bool:
    """A row with an invalid cell counts too: mistaking it for a header would shift every frame's timestamp."""
    if len(cells) <= max(indices):
        return False
    is_numeric = [bool(NUMBER.fullmatch(cells[index]) or _INVALID_NUMBER.fullmatch(cells[index])) for index in indices]
    return is_numeric[0] or 2 * sum(is_numeric) > len(is_numeric)


def _find_numeric_indices(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if NUMBER.fullmatch(cell)]
