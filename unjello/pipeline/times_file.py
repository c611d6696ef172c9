"""Reads a list of target times: frame-clock microseconds, one per line."""

import re
from decimal import Decimal
from pathlib import Path

from unjello.core.errors import UnjelloError
from unjello.core.text_table import NUMBER, read_lines

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")  # but not a spreadsheet's error value
_HEADER = re.compile(r"[^\W\d].*|.*[^\W\d_]{3}.*")
_INVALID_TIME = re.compile(r"[-+]?(nan|inf(inity)?|n/?a|null|none)|#.*|\D*\d{5,}\D*", re.IGNORECASE)
_PADDING = " \t\u00a0,;|\"'"


def read_times(path: Path) -> list[float]:
    """Empty lines, comments, and a title or header above the first number are skipped."""
    times_us: list[float] = []
    for line_number, line in enumerate(read_lines(path), 1):
        text, location = _COMMENT.sub("", line).strip(_PADDING), f"{path}, line {line_number}"
        if NUMBER.fullmatch(text):
            if int(Decimal(text).as_tuple().exponent) > 3:
                raise UnjelloError(f"{location}: {text} has lost its last digits. Save the times as integers.")
            times_us.append(float(text))
        elif text and (times_us or not _HEADER.fullmatch(text) or _INVALID_TIME.fullmatch(text)):
            raise UnjelloError(f"{location}: expected one time in microseconds, not {text[:40]!r}.")
    if not times_us:
        raise UnjelloError(f"{path} holds no times. It needs microseconds, one number per line.")
    return times_us
