"""Thread pool helpers."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_WORKER_COUNT = 12  # each holds a frame's events, and more only contend for the GIL


def get_worker_count() -> int:
    return min(os.process_cpu_count() or 1, _MAX_WORKER_COUNT)


def map_ordered[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, on every core. The read-ahead is bounded, and so is memory."""
    worker_count = get_worker_count()
    futures: deque[Future[Result]] = deque()
    executor = ThreadPoolExecutor(worker_count, "unjello-map")
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > worker_count + 1:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
