"""The process-wide settings that every interface runs with. Nothing is set at import."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

# A worker releases the GIL in each of hundreds of native calls per frame. While another thread runs Python code, it
# then waits one switch interval to get it back, which is 5 ms by default.
SWITCH_INTERVAL_S = 0.00025
_MMAP_THRESHOLD_BYTES = 30 << 20  # glibc's dynamic threshold stops at 32 MB

_lock, _restore_stack, _user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def configure_runtime() -> Iterator[None]:
    """Limit OpenCV and BLAS to one thread each, since frames run in parallel, and shorten the GIL switch interval.

    Uses may nest and overlap across threads. The host program's settings are restored when the last one exits.
    """
    global _user_count
    with _lock:
        if not _user_count:
            _apply_settings()
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _restore_stack.close()


def _apply_settings() -> None:
    _restore_stack.callback(cv2.setNumThreads, cv2.getNumThreads())
    cv2.setNumThreads(1)
    _restore_stack.enter_context(threadpool_limits(1, "blas"))
    _restore_stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    # glibc unmaps large blocks and faults them in again for every frame, a tenth of the frame rate, until it has seen
    # a larger block freed. Unlike mallopt, freeing one leaves the allocator's own adaptation enabled.
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
