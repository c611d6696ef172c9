"""Connects a source to a scheduler: the path of `correct`, `bench`, exports, the Python API and the ROS node."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from math import inf

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.model.backends.base import Backend
from unjello.model.result import CorrectionResult
from unjello.pipeline import targets
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.scheduler import Job, PreparedRequest, Scheduler, get_capture_time_s
from unjello.pipeline.synchronizer import synchronize


@dataclass(frozen=True)
class OutputSchedule:
    """Which images to compute: one per frame, `fps` per second, or one per timestamp."""

    at: float = 0.5
    fps: float | None = None
    times_us: Sequence[float] | None = None
    use_next_frame: bool = True
    start_us: float = -inf  # the timestamps of the first and last frames to use
    end_us: float = inf

    def __post_init__(self) -> None:
        if self.fps is not None and self.times_us is not None:
            raise UnjelloError(
                f"`fps` and `times_us` are mutually exclusive; got `fps={self.fps:g}` and {len(self.times_us)} "
                "timestamps."
            )
        if not self.use_next_frame and (self.fps is not None or self.times_us is not None):
            raise UnjelloError(
                "`fps` and `times_us` interpolate between frames and need the next frame, so they cannot be combined "
                "with `use_next_frame=False`."
            )
        targets.validate_target_fraction(self.at)
        if self.fps is not None:
            targets.validate_fps(self.fps)


def correct_source(
    source: Source, rig: Rig, backend: Backend, schedule: OutputSchedule | None = None, report: SyncReport | None = None
) -> Iterator[CorrectionResult]:
    """Yield results in time order: all of a recording's, and the most recent of a live source's."""
    with start_correction(source, rig, backend, lambda result: result, schedule, report) as scheduler:
        yield from scheduler


def start_correction[Output](
    source: Source,
    rig: Rig,
    backend: Backend,
    postprocess: Callable[[CorrectionResult], Output],
    schedule: OutputSchedule | None = None,
    report: SyncReport | None = None,
    *,
    is_lossless: bool | None = None,
    queue_size: int = 1,
) -> Scheduler[Output]:
    """Return a running scheduler, which the caller must close. `postprocess` runs on its workers.

    By default it is lossless unless the source is live. Outputs always have the frames' size.
    """
    scheduler = Scheduler[Output](not source.is_live if is_lossless is None else is_lossless, queue_size=queue_size)

    def process(prepared: PreparedRequest) -> Output:
        return postprocess(backend.correct(prepared.request, prepared.state))

    def produce() -> None:
        for request in make_requests(source, rig, schedule or OutputSchedule(), report):
            interval_s = request.timing.period_us / 1e6
            if not scheduler.submit(Job(request, backend, process, interval_s, get_capture_time_s(source, request))):
                return

    scheduler.start_producer(produce, can_block=source.is_live)
    return scheduler


def make_requests(
    source: Source, rig: Rig, schedule: OutputSchedule, report: SyncReport | None = None
) -> Iterator[CorrectionRequest]:
    """Yield one request per output image of `schedule`."""
    is_per_frame = schedule.fps is None and schedule.times_us is None
    get_at = (lambda: schedule.at) if is_per_frame else None
    requests = synchronize(source, rig, schedule.use_next_frame, schedule.start_us, report, get_target_fraction=get_at)
    requests = takewhile(lambda request: request.frame.stamp_us <= schedule.end_us, requests)
    if schedule.start_us > -inf and not source.is_endless:
        first_index = max(int(np.count_nonzero(source.read_timestamps_us() <= schedule.start_us)) - 1, 0)
        requests = (replace(request, frame_index=first_index + request.frame_index) for request in requests)
    if schedule.times_us is not None:
        return targets.resample_at_times(requests, sorted(schedule.times_us))
    if schedule.fps is not None:
        return targets.resample_at_rate(requests, schedule.fps)
    return (targets.set_target_time(request, schedule.at) for request in requests)
