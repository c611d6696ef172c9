"""float32 approximations for numba kernels. Unlike the C library's functions, they vectorize."""

import numba
import numpy as np


@numba.njit(inline="always")
def exp(x: np.float32) -> np.float32:
    """Within 0.05% for |x| < 4, and 3% for |x| < 12."""
    y = np.float32(1) + x * (np.float32(1 / 32) + x * (np.float32(1 / 2048) + x * np.float32(1 / 196608)))
    for _ in range(5):
        y *= y
    return y


@numba.njit(inline="always")
def log(x: np.float32) -> np.float32:
    """Within 0.02 for 1/50 < x < 50, by a Pade approximant at the fourth root."""
    root = np.sqrt(np.sqrt(x))
    return np.float32(12) * (root * root - np.float32(1)) / (root * (root + np.float32(4)) + np.float32(1))


@numba.njit(inline="always")
def sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + exp(-min(max(x, np.float32(-16)), np.float32(16))))


@numba.njit(inline="always")
def tanh(x: np.float32) -> np.float32:
    return np.float32(2) * sigmoid(np.float32(2) * x) - np.float32(1)


@numba.njit(inline="always")
def softsign(x: np.float32) -> np.float32:
    return x / (np.float32(1) + abs(x))


@numba.njit(inline="always")
def interpolate(start: np.float32, end: np.float32, weight: np.float32) -> np.float32:
    return start + (end - start) * weight
