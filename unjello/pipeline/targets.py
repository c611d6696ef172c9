"""Target times: turns one request per frame into one request per output image."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, pairwise

from unjello.core.errors import UnjelloError
from unjello.core.request import CorrectionRequest
from unjello.pipeline.synchronizer import get_data_span_us

MAX_FPS = 100_000


def validate_target_fraction(at: float) -> None:
    if not 0 <= at <= 1:
        raise UnjelloError(f"The target time `at` must be 0 to 1 (first row to last), not {at:g}.")


def validate_fps(fps: float) -> None:
    if not 0 < fps <= MAX_FPS:
        raise UnjelloError(f"The frame rate `fps` must be above 0 and at most {MAX_FPS}, not {fps:g}.")


def set_target_time(request: CorrectionRequest, at: float) -> CorrectionRequest:
    """Return `request` with its target at the fraction `at` of the frame's readout."""
    validate_target_fraction(at)
    return replace(request, target_us=request.rig.shutter.compute_target_time_us(request.frame, at))


def resample_at_times(
    requests: Iterable[CorrectionRequest], times_us: Iterable[float], is_endless: bool = False
) -> Iterator[CorrectionRequest]:
    """Yield a request on the nearest frame for each of the ascending frame-clock `times_us`.

    If they are `is_endless`, they stop at the last frame; otherwise a time after it is an error.
    """
    times = iter(times_us)
    time_us = next(times, None)
    for request, next_request in pairwise(chain(requests, [None])):
        assert request is not None
        start_us, end_us = get_data_span_us(request)
        if next_request is not None:
            limit_us = (request.target_us + next_request.target_us) / 2
        else:
            limit_us = request.target_us + 0.5 if is_endless else end_us
        while time_us is not None and time_us <= limit_us:
            if not start_us <= time_us <= end_us:
                raise UnjelloError(
                    f"The time {time_us:.0f} us is too far from any frame; the nearest is at {request.target_us:.0f}."
                )
            yield replace(request, target_us=time_us)
            time_us = next(times, None)
        if time_us is None:
            return
        if next_request is None and not is_endless:
            raise UnjelloError(
                f"The time {time_us:.0f} us is after the last frame, which is at {request.target_us:.0f}."
            )


def resample_at_rate(requests: Iterator[CorrectionRequest], fps: float) -> Iterator[CorrectionRequest]:
    """Yield `fps` requests per second of the scene, from the first frame's mid-readout to the last one's."""
    validate_fps(fps)
    if (first := next(requests, None)) is not None:
        start_us, requests = first.target_us, chain([first], requests)
        del first  # its frames and events must not live as long as this generator
        yield from resample_at_times(requests, (start_us + index * 1e6 / fps for index in count()), is_endless=True)
