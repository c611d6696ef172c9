"""A disk cache for arrays that take a whole pass over a recording to compute."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from unjello.core.files import fingerprint, write_atomically
from unjello.core.user_paths import get_cache_path

_MIN_CACHED_DURATION_S = 0.5


def load_or_compute(
    name: str, input_paths: Sequence[Path], compute: Callable[[], Sequence[np.ndarray]]
) -> Sequence[np.ndarray]:
    """Return `compute()`, cached until one of `input_paths` changes. `name` includes the result's format version."""
    path = get_cache_path(f"indexes/{fingerprint(*input_paths)}-{name}.npz")
    if path.exists():
        with np.load(path) as file:
            return list(file.values())
    start_s = time.monotonic()
    arrays = compute()
    if time.monotonic() - start_s >= _MIN_CACHED_DURATION_S:
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, *arrays, allow_pickle=False)
    return arrays
