"""Reads the order, frame numbers and timestamps that the names of a sequence of files carry."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.drivers.files.time_units import US_PER_UNIT, infer_period_unit

_INTEGER, _DECIMAL = re.compile(r"([0-9]+)"), re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_MIN_TIMESTAMP_STEP = 1000  # integers with smaller steps are frame numbers
_MIN_EPOCH_MS = 10**12


def list_files(directory: Path, suffixes: Sequence[str]) -> list[Path]:
    """Return the visible files with one of `suffixes`, ordered by the numbers in their names."""
    paths = sorted(
        path for path in directory.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith(".")
    )
    keys = _split_stems(paths)
    return [paths[index] for index in sorted(range(len(paths)), key=keys.__getitem__)]


def select_sequence(paths: list[Path]) -> list[Path]:
    """Drop single files, such as `preview.jpg`, from a numbered sequence. Refuse two interleaved sequences."""
    groups = defaultdict[tuple[str, ...], list[Path]](list)
    for path in paths:
        groups[tuple(_DECIMAL.split(path.name.lower())[::2])].append(path)
    sequences = sorted((group for group in groups.values() if len(group) > 1), key=len, reverse=True)
    if len(sequences) == 1 and 2 * len(sequences[0]) > len(paths):
        return sequences[0]
    if len(sequences) > 1 and 2 * sum(map(len, sequences[:4])) > len(paths):
        raise UnjelloError(
            f"{paths[0].parent} holds several image sequences, such as {sequences[0][0].name} and "
            f"{sequences[1][0].name}. Move the frames into a directory of their own."
        )
    return paths


def parse_frame_numbers(paths: Sequence[Path]) -> list[int] | None:
    """Return the frame counter in the names, if they have one."""
    counters = [column for column in _find_increasing_columns(paths) if not _is_timestamp(column)]
    return [int(value) for value in min(counters, key=_get_median_step)] if counters else None


def parse_timestamps_us(paths: Sequence[Path]) -> np.ndarray | None:
    """Return the timestamps in the names, if they have them."""
    for column in filter(_is_timestamp, _find_increasing_columns(paths)):
        scale = US_PER_UNIT[infer_period_unit(_get_median_step(column))]
        if column[-1] * scale < 2**62:
            return np.array([round(value * scale) for value in column], np.int64)
    return None


def _split_stems(paths: Sequence[Path]) -> list[list[str | Decimal]]:
    """Return alternating text and numbers. `1.25` is one number, unless the digits after the point are a counter."""
    stems = [path.stem.lower() for path in paths]
    fractions = sorted({int(match[1]) for stem in stems if (match := re.search(r".*[0-9]\.([0-9]+)", stem))})
    integers = {match[1] for stem in stems if (match := re.search(r"([0-9]+)\.[0-9]+[^.]*$", stem))}
    is_counter = len(integers) == 1 and len(fractions) > 1 and _get_median_step(fractions) == 1
    pattern = _INTEGER if is_counter else _DECIMAL
    return [[Decimal(part) if index % 2 else part for index, part in enumerate(pattern.split(stem))] for stem in stems]


def _find_increasing_columns(paths: Sequence[Path]) -> list[Sequence[Decimal]]:
    rows = [[part for part in parts if isinstance(part, Decimal)] for parts in _split_stems(paths)]
    if len(rows) < 2 or len(set(map(len, rows))) > 1:
        return []
    return [column for column in zip(*rows, strict=True) if all(a < b for a, b in pairwise(column))]


def _is_timestamp(column: Sequence[Decimal]) -> bool:
    has_fractions = any(value != value.to_integral_value() for value in column)
    step = _get_median_step(column)
    return has_fractions or step >= _MIN_TIMESTAMP_STEP or (column[0] >= _MIN_EPOCH_MS and step > 1)


def _get_median_step(values: Sequence[Decimal] | Sequence[int]) -> float:
    return median(float(after - before) for before, after in pairwise(values))  # type: ignore[operator]
