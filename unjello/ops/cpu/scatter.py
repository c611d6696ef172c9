"""Scatters for numba kernels, in which no load follows a store whose address it would have to wait for.

Where speculative store bypass is disabled, as on many virtual machines, plain loops take up to twice as long.
"""

import numba
import numpy as np

GROUP_SIZE, MASK_BITS = 8, 64
_PACK_FLAGS = np.uint64(0x0102040810204080)  # moves the low bits of 8 bytes into the top byte of a product


@numba.njit(forceinline=True)
def load_group(indices: np.ndarray, first: int) -> tuple[np.uint64, ...]:
    """Return GROUP_SIZE indices, which are all loaded before the caller's first store."""
    u64, i = np.uint64, np.uint64(first)
    low = u64(indices[i]), u64(indices[i + u64(1)]), u64(indices[i + u64(2)]), u64(indices[i + u64(3)])
    return (
        *low,
        u64(indices[i + u64(4)]),
        u64(indices[i + u64(5)]),
        u64(indices[i + u64(6)]),
        u64(indices[i + u64(7)]),
    )


@numba.njit(nogil=True, cache=True)
def add_at(array: np.ndarray, indices: np.ndarray, addends: np.ndarray) -> None:
    """As `np.add.at`, without bounds checks."""
    grouped_count = len(indices) - len(indices) % GROUP_SIZE
    for first in range(0, grouped_count, GROUP_SIZE):
        group = load_group(indices, first)
        for k in range(GROUP_SIZE):
            array[group[k]] += addends[np.uint64(first + k)]
    for i in range(grouped_count, len(indices)):
        array[indices[i]] += addends[i]


@numba.njit(forceinline=True)
def pack_flags(flags: np.ndarray, first: int) -> np.uint64:
    """Return MASK_BITS flags from `first` on as one mask. `flags` is uint8 of 0 or 1, viewed as uint64."""
    mask = np.uint64(0)
    for k in range(MASK_BITS // 8):
        mask |= (flags[np.uint64(first // 8 + k)] * _PACK_FLAGS >> np.uint64(56)) << np.uint64(8 * k)
    return mask
