"""Background work whose progress and result are signaled on the GUI thread."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from PyQt6.QtCore import QObject, Qt, pyqtSignal

from unjello.core.progress import CancelledError

_PROGRESS_INTERVAL_S = 0.05


class BackgroundJob(QObject):
    """`function` gets the job, for `report_progress` and `post`. After `cancel`, only `finished` is signaled."""

    progressed = pyqtSignal(str, float)
    succeeded = pyqtSignal(object)
    failed = pyqtSignal(Exception)
    finished = pyqtSignal()
    _posted = pyqtSignal(object)

    def __init__(
        self, function: Callable[[BackgroundJob], Any], discard: Callable[[Any], object] = lambda result: None
    ) -> None:
        """`discard` gets a result that arrives after `cancel`."""
        super().__init__()
        self.is_cancelled, self._function, self._discard = False, function, discard
        self._last_stage, self._last_progress_s = "", 0.0
        self._posted.connect(self._invoke, Qt.ConnectionType.QueuedConnection)

    def start(self) -> BackgroundJob:
        _THREADS_BY_JOB[self] = thread = threading.Thread(target=self._run)
        thread.start()
        return self

    def cancel(self) -> None:
        self.is_cancelled = True

    def report_progress(self, stage: str, fraction: float) -> None:
        if self.is_cancelled:
            raise CancelledError
        if stage != self._last_stage or time.monotonic() - self._last_progress_s > _PROGRESS_INTERVAL_S:
            self._last_stage, self._last_progress_s = stage, time.monotonic()
            self.post(lambda: self.progressed.emit(stage, fraction))

    def post(self, action: Callable[[], object]) -> None:
        """Call `action` on the GUI thread, unless the job is cancelled first."""
        self._posted.emit(lambda: self.is_cancelled or action())

    def _run(self) -> None:
        try:
            result = self._function(self)
        except CancelledError:
            pass
        except Exception as error:
            self.post(partial(self.failed.emit, error))
        else:
            self._posted.emit(lambda: self._discard(result) if self.is_cancelled else self.succeeded.emit(result))
        self._posted.emit(self._finish)

    def _finish(self) -> None:
        del _THREADS_BY_JOB[self]
        self.finished.emit()
        # Slots often refer to the job. Without this, that cycle would keep their frames and events in memory.
        for signal in (self.progressed, self.succeeded, self.failed, self.finished):
            if self.receivers(signal):
                signal.disconnect()
        del self._function

    def _invoke(self, action: Callable[[], object]) -> None:
        action()


_THREADS_BY_JOB: dict[BackgroundJob, threading.Thread] = {}  # Qt drops the signals of an unreferenced object


def cancel_all_jobs() -> None:
    """Call it before Qt shuts down: a job that outlived Qt would signal deleted objects."""
    threads_by_job = dict(_THREADS_BY_JOB)
    for job in threads_by_job:
        job.cancel()
    for thread in threads_by_job.values():
        thread.join()


def start_thread(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target)
    thread.start()
    return thread
