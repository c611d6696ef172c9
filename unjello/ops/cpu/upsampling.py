"""Bilinear upsampling inside numba kernels, one row at a time, so that no full-size field leaves the cache."""

from typing import NamedTuple

import numba
import numpy as np

_kernel = numba.njit(nogil=True, cache=True, fastmath=True)


class RowUpsampler(NamedTuple):
    field: np.ndarray  # (C, h, w) float32
    columns: np.ndarray  # for each output column, the field's column on its left
    fractions: np.ndarray
    wide_rows: np.ndarray  # (2, C, width): an even and an odd row of the field
    wide_indices: np.ndarray  # which rows those are
    row: np.ndarray  # (C, width)


@numba.njit(forceinline=True)
def find_sources(index: int, count: int, source_count: int) -> tuple[int, int, np.float32]:
    """Return the two source samples around sample `index` of `count`, and the weight of the second."""
    position = min(max((index + 0.5) * source_count / count - 0.5, 0.0), source_count - 1.0)
    return int(position), min(int(position) + 1, source_count - 1), np.float32(position - int(position))


@_kernel
def make_row_upsampler(field: np.ndarray, width: int) -> RowUpsampler:
    columns, fractions = np.empty(width, np.uint32), np.empty(width, np.float32)
    for x in range(width):
        columns[x], _, fractions[x] = find_sources(x, width, field.shape[2])
    wide_rows, row = np.empty((2, len(field), width), np.float32), np.empty((len(field), width), np.float32)
    return RowUpsampler(field, columns, fractions, wide_rows, np.full(2, -1), row)


@_kernel
def upsample_row(upsampler: RowUpsampler, y: int, height: int) -> np.ndarray:
    """Return (C, width) for row `y` of `height`. It is valid until the next call. Rows in order are fastest."""
    field, _, _, wide_rows, wide_indices, row = upsampler
    above, below, fraction = find_sources(y, height, field.shape[1])
    for index in (above, below):
        if wide_indices[index % 2] != index:
            wide_indices[index % 2] = index
            for c in range(len(field)):
                _widen_row(field[c, index], upsampler.columns, upsampler.fractions, wide_rows[index % 2, c])
    values, upper, lower = row.reshape(-1), wide_rows[above % 2].reshape(-1), wide_rows[below % 2].reshape(-1)
    for i in range(len(values)):
        values[i] = upper[i] + (lower[i] - upper[i]) * fraction
    return row


@numba.njit(forceinline=True, fastmath=True)
def _widen_row(source: np.ndarray, columns: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    if len(out) == 2 * len(source):
        _widen_by_factor(source, 2, out)
    elif len(out) == 4 * len(source):
        _widen_by_factor(source, 4, out)
    else:
        last = np.uint32(len(source) - 1)
        for x in range(len(out)):
            left = source[columns[x]]
            out[x] = left + (source[min(np.uint32(columns[x] + 1), last)] - left) * fractions[x]


@numba.njit(forceinline=True, fastmath=True)
def _widen_by_factor(source: np.ndarray, factor: int, out: np.ndarray) -> None:
    """With a constant `factor`, this vectorizes."""
    inner = out[factor // 2 :]
    for x in range(len(source) - 1):
        for phase in range(factor):
            inner[factor * x + phase] = source[x] + (source[x + 1] - source[x]) * np.float32((phase + 0.5) / factor)
    for x in range(factor // 2):
        out[x], out[len(out) - 1 - x] = source[0], source[-1]
