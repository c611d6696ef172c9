"""Runs correction requests on all cores. The window, the command line and the Python API all use it.

    producer -> submit -> input queue -> load control -> Backend.update_state -> Job.process -> output queue -> consumer
                                         (one job at a time, in stream order)    (in parallel)

A lossless scheduler blocks the producer when it is full and delivers every job, in order. A real-time scheduler never
blocks: it drops the oldest entry of a full queue and any stale job, and counts each drop by its cause.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from unjello.core.request import CorrectionRequest
from unjello.core.source import Source
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.base import Backend
from unjello.ops.cpu.bands import use_idle_cores
from unjello.pipeline.adaptive_resolution import AdaptiveResolutionController
from unjello.pipeline.runtime import configure_runtime
from unjello.pipeline.synchronizer import get_last_data_us
from unjello.pipeline.workers import get_worker_count

MAX_AGE_S = 1.0  # beyond the processing time; a live rig may wait 0.4 s of it for late events
_READ_AHEAD_JOBS = 6  # keeps the workers busy while the producer refits the sensor model or decodes a key frame
_MAX_READ_AHEAD_PIXELS = 16_000_000
_DURATION_SAMPLE_COUNT = 3


class PreparedRequest(NamedTuple):
    request: CorrectionRequest  # after load control
    state: StreamState
    subsample_stride: int = 1  # load control kept one event row and column in this many


@dataclass(frozen=True, eq=False)
class Job[Output]:
    """Times are on `time.perf_counter`."""

    request: CorrectionRequest
    backend: Backend | None  # updates the stream state; None for a preview
    process: Callable[[PreparedRequest], Output]  # runs on a worker thread
    interval_s: float | None = None  # the time until the next job; None exempts this one from load control
    capture_time_s: float | None = None  # of its newest data; None if it never becomes stale
    is_counted: bool = True  # False for a frame that is processed a second time


@dataclass
class FrameCounts:
    """Every submitted frame ends up in exactly one of the other counts, unless the scheduler is closed first."""

    submitted: int = 0
    delivered: int = 0
    overloaded: int = 0  # dropped because the workers were busy
    unread: int = 0  # dropped because the consumer was busy
    stale: int = 0  # dropped because the data was older than MAX_AGE_S

    @property
    def dropped(self) -> int:
        return self.overloaded + self.unread + self.stale


@dataclass(eq=False)
class _Entry[Output]:
    job: Job[Output]
    prepared: PreparedRequest | None = None
    sequence_number: int = 0
    expected_duration_s: float = 0.0
    output: Output = field(init=False)
    error: Exception | None = None


def get_capture_time_s(source: Source, request: CorrectionRequest) -> float | None:
    """Return when a live source captured the newest data of `request`, on `time.perf_counter`."""
    if not source.is_live:
        return None
    age_us = source.get_time_us() - (get_last_data_us(request) + request.rig.offset_us)
    return time.perf_counter() - max(age_us, 0) / 1e6


class Scheduler[Output]:
    """Thread-safe, for one consumer. It calls neither `Job.process` nor `on_output` with a lock held."""

    def __init__(
        self,
        is_lossless: bool,
        *,
        can_downscale: bool = False,
        queue_size: int = 1,
        on_output: Callable[[], object] = lambda: None,
    ) -> None:
        """The keyword arguments are for real time.

        Load control subsamples events, and with `can_downscale` also resizes frames. `queue_size` bounds the output
        queue. `on_output` is called from another thread whenever `get_output` may have something to return or raise.
        """
        self.counts = FrameCounts()
        self._is_lossless, self._queue_size, self._on_output = is_lossless, queue_size, on_output
        self._worker_count = get_worker_count()
        self._controller = AdaptiveResolutionController(self._worker_count, can_downscale)
        lock = threading.RLock()
        self._input_ready, self._output_ready, self._job_done = (threading.Condition(lock) for _ in range(3))
        self._inputs, self._running, self._outputs = (deque[_Entry[Output]]() for _ in range(3))
        self._completed = set[_Entry[Output]]()  # running entries that wait for their predecessors
        self._durations_s = deque[float](maxlen=_DURATION_SAMPLE_COUNT)
        self._started_count = self._last_output_number = 0
        self._is_closed = self._is_input_finished = False
        self._producer_error: Exception | None = None
        self._resources = ExitStack()
        self._resources.enter_context(configure_runtime())
        fit_executor = None  # lossless output must not depend on timing
        if not is_lossless:
            fit_executor = self._resources.enter_context(ThreadPoolExecutor(1, "unjello-fit"))
        self._band_executor = self._resources.enter_context(ThreadPoolExecutor(self._worker_count, "unjello-band"))
        self._state, self._state_lock = StreamState(fit_executor=fit_executor), threading.Lock()
        self._threads = [self._start_thread(self._run_worker, "worker") for _ in range(self._worker_count)]
        atexit.register(self.close)  # the interpreter must not exit while a daemon thread is in native code

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Output]:
        while (entry := self._take_output(None)) is not None:  # an output may itself be None
            yield entry.output

    @property
    def is_finished(self) -> bool:
        """Whether no more output will come."""
        with self._output_ready:
            is_empty = not (self._inputs or self._running or self._outputs or self._producer_error)
            return self._is_closed or (self._is_input_finished and is_empty)

    def start_producer(self, produce: Callable[[], object], can_block: bool = False) -> None:
        """Run `produce`, which calls `submit`, on a thread. Its return or its exception ends the output.

        `close` waits for that thread, unless it `can_block` on a live source until that source is closed.
        """

        def run_producer() -> None:
            error = None
            try:
                produce()
            except Exception as raised:
                error = raised
            with self._output_ready:
                self._is_input_finished, self._producer_error = True, error
                self._output_ready.notify_all()
            if not self._is_closed:
                self._on_output()

        thread = self._start_thread(run_producer, "producer")
        if not can_block:
            self._threads.append(thread)

    def submit(self, job: Job[Output]) -> bool:
        """Queue `job`, or return False if the scheduler is closed. A lossless scheduler has one producer."""
        entry = _Entry(job)
        if self._is_lossless:  # nothing will be dropped, so the serial step can run ahead of the workers
            entry.prepared = self._prepare_request(job)
        with self._input_ready:
            if self._is_lossless:
                width, height = job.request.frame.size
                capacity = self._worker_count + min(_READ_AHEAD_JOBS, _MAX_READ_AHEAD_PIXELS // (width * height) + 1)
                self._job_done.wait_for(
                    lambda: self._is_closed or len(self._inputs) + len(self._running) + len(self._outputs) < capacity
                )
            elif len(self._inputs) + len(self._running) > self._worker_count:
                self.counts.overloaded += self._inputs.popleft().job.is_counted
            if self._is_closed:
                return False
            self.counts.submitted += job.is_counted
            self._inputs.append(entry)
            self._input_ready.notify()
        return True

    def count_dropped_frame(self) -> None:
        """For a frame that the producer does not submit, because other work has priority."""
        with self._input_ready:
            self.counts.submitted += 1
            self.counts.overloaded += 1

    def get_output(self, timeout_s: float | None = None) -> Output | None:
        """Return the next output, or None after `timeout_s` or once `is_finished`. Raises a job's exception."""
        entry = self._take_output(timeout_s)
        return None if entry is None else entry.output

    def _take_output(self, timeout_s: float | None) -> _Entry[Output] | None:
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        with self._output_ready:
            while not self.is_finished:
                if self._outputs:
                    entry = self._outputs.popleft()
                    self._job_done.notify_all()
                    if entry.error is not None:
                        raise entry.error
                    if not self._drop_if_stale(entry.job, entry.expected_duration_s):
                        self.counts.delivered += entry.job.is_counted
                        return entry
                elif (error := self._producer_error) is not None and not (self._inputs or self._running):
                    self._producer_error = None
                    raise error
                elif not self._output_ready.wait(None if deadline_s is None else deadline_s - time.monotonic()):
                    break
        return None

    def wait_until_idle(self) -> None:
        """Block until every submitted job has been processed or dropped."""
        with self._job_done:
            self._job_done.wait_for(lambda: self._is_closed or not (self._inputs or self._running))

    def close(self) -> None:
        """Discard the queued jobs, and wait for the running ones."""
        with self._input_ready:
            self._is_closed = True
            self._inputs.clear()
            self._outputs.clear()
            for condition in (self._input_ready, self._output_ready, self._job_done):
                condition.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._resources.close()
        # These hold frames and events, and the scheduler may stay in a reference cycle for long.
        self._state, self._controller = StreamState(), AdaptiveResolutionController(self._worker_count)
        atexit.unregister(self.close)

    def _start_thread(self, target: Callable[[], None], role: str) -> threading.Thread:
        thread = threading.Thread(target=target, name=f"unjello-{role}", daemon=True)
        thread.start()
        return thread

    def _run_worker(self) -> None:
        while True:
            with self._state_lock:  # held from the dequeue on, so that the state is updated in stream order
                if (entry := self._take_input()) is None:
                    return
                start_s = time.perf_counter()
                try:
                    entry.prepared = entry.prepared or self._prepare_request(entry.job)
                except Exception as error:
                    entry.error = error
            if entry.prepared is not None:
                try:
                    with use_idle_cores(self._band_executor, self._count_idle_workers):
                        entry.output = entry.job.process(entry.prepared)
                except Exception as error:
                    entry.error = error
            self._complete_entry(entry, time.perf_counter() - start_s)
            del entry  # an idle worker holds no frames
            self._on_output()

    def _count_idle_workers(self) -> int:
        """A lossless scheduler's next job is on its way, and dividing a frame costs throughput."""
        return 0 if self._is_lossless else self._worker_count - len(self._running) - len(self._inputs)

    def _take_input(self) -> _Entry[Output] | None:
        with self._input_ready:
            while self._input_ready.wait_for(lambda: self._is_closed or self._inputs) and not self._is_closed:
                entry = self._inputs.popleft()
                if self._drop_if_stale(entry.job):
                    self._job_done.notify_all()
                    self._output_ready.notify_all()
                    continue
                self._started_count = entry.sequence_number = self._started_count + 1
                self._running.append(entry)
                return entry
        return None

    def _prepare_request(self, job: Job[Output]) -> PreparedRequest:
        request, subsample_stride = job.request, 1
        if job.interval_s is not None and not self._is_lossless:
            request, subsample_stride = self._controller.reduce_request(request)
        if job.backend is not None:
            self._state = job.backend.update_state(request, self._state)
        return PreparedRequest(request, self._state, subsample_stride)

    def _complete_entry(self, entry: _Entry[Output], duration_s: float) -> None:
        with self._output_ready:
            if self._is_lossless:
                self._completed.add(entry)
                while self._running and self._running[0] in self._completed:
                    self._completed.remove(self._running[0])
                    self._outputs.append(self._running.popleft())
            else:
                self._running.remove(entry)
                self._publish_latest(entry, duration_s)
            self._job_done.notify_all()
            self._output_ready.notify_all()

    def _publish_latest(self, entry: _Entry[Output], duration_s: float) -> None:
        job = entry.job
        # A slow model is allowed its usual processing time. The minimum ignores compilation and a suspended process.
        entry.expected_duration_s = 2 * min(self._durations_s, default=0)
        self._durations_s.append(duration_s)
        if job.interval_s is not None and entry.prepared is not None:
            self._controller.record_load(entry.prepared.request, duration_s / job.interval_s)
        if entry.error is None and entry.sequence_number < self._last_output_number:  # overtaken by a later frame
            self.counts.overloaded += job.is_counted
            return
        self._last_output_number = max(self._last_output_number, entry.sequence_number)
        if len(self._outputs) >= self._queue_size:
            if self._outputs[0].error is not None:  # the consumer will stop there
                return
            self.counts.unread += self._outputs.popleft().job.is_counted
        self._outputs.append(entry)

    def _drop_if_stale(self, job: Job[Output], allowance_s: float = 0) -> bool:
        if self._is_lossless or job.capture_time_s is None:
            return False
        is_stale = time.perf_counter() - job.capture_time_s > MAX_AGE_S + allowance_s
        self.counts.stale += is_stale and job.is_counted
        return is_stale
