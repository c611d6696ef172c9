"""Divides one image's rows among idle cores, which shortens a live frame's latency."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

_MAX_BAND_COUNT = 4
_MIN_BAND_ROWS = 96
_idle_cores = ContextVar[tuple[Executor, Callable[[], int]] | None]("idle_cores", default=None)


@contextmanager
def use_idle_cores(executor: Executor, count_idle_cores: Callable[[], int]) -> Iterator[None]:
    """Let `process_bands` on this thread submit bands to `executor`."""
    token = _idle_cores.set((executor, count_idle_cores))
    try:
        yield
    finally:
        _idle_cores.reset(token)


def process_bands(process_band: Callable[[int, int], object], row_count: int) -> None:
    """Call `process_band(start, stop)` for intervals that cover `row_count` rows, concurrently if cores are idle."""
    if (idle_cores := _idle_cores.get()) is None:
        process_band(0, row_count)
        return
    executor, count_idle_cores = idle_cores
    band_count = max(min(1 + count_idle_cores(), _MAX_BAND_COUNT, row_count // _MIN_BAND_ROWS), 1)
    first, *others = pairwise(row_count * index // band_count for index in range(band_count + 1))
    futures = [executor.submit(process_band, *band) for band in others]
    process_band(*first)
    for band, future in zip(others, futures, strict=True):
        if future.cancel():
            process_band(*band)
        else:
            future.result()
