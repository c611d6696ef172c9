"""The estimates that last from one frame of a stream to the next."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

from unjello.core.events import Size
from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import EventSensorModel
from unjello.estimation.observation import Observation
from unjello.estimation.running_fit import RunningFit, update_running_fit


@dataclass(frozen=True, eq=False)
class StreamState:
    """An immutable snapshot, so that several frames can be corrected at once. `StreamState()` starts a stream.

    With a `fit_executor`, every fit but the first runs there, and a later frame adopts its result. That bounds the
    latency, but makes the output depend on timing.
    """

    fit: RunningFit = field(default_factory=RunningFit)
    observation: Observation | None = None  # of the last frame; it holds the disparity
    frames_until_fit: int = 0
    fit_executor: Executor | None = None
    pending_fit: Future[tuple[RunningFit, Observation]] | None = None

    @property
    def sensor_model(self) -> EventSensorModel:
        return self.fit.sensor_model

    def observe(self, request: CorrectionRequest) -> Observation:
        """Return the observation to encode `request` from. A request that this state is not for keeps its disparity."""
        last = self.observation
        if last is not None and last.request is request:
            return last
        is_same_grid = last is not None and get_sizes(last.request) == get_sizes(request)
        return Observation(request, self.sensor_model, None, last if is_same_grid else None)


def get_sizes(request: CorrectionRequest) -> tuple[Size, Size]:
    return request.frame.size, request.event_size


def update_stream_state(request: CorrectionRequest, state: StreamState) -> StreamState:
    """Return the state to correct `request` with. `request` must have events and a neighbor frame."""
    last = state.observation
    if last is not None and last.request.frame is request.frame and last.request.event_size == request.event_size:
        return state
    fit, pending, frames_until_fit = state.fit, state.pending_fit, state.frames_until_fit - 1
    if last is None:
        fit = replace(fit, sensor_model=request.rig.sensor or fit.sensor_model)
    if last is None or last.request.event_size != request.event_size:  # another subsample stride moves the hot pixels
        fit = replace(fit, sensor_model=replace(fit.sensor_model, hot=EventSensorModel().hot))
        pending, frames_until_fit = None, -1
    if pending is not None and pending.done():
        fit, pending = pending.result()[0], None
        frames_until_fit = fit.interval_frames
    if frames_until_fit < 0 and pending is None:
        observation = fit.observe(request, last)
        if state.fit_executor is not None and last is not None:
            pending = state.fit_executor.submit(update_running_fit, observation, fit)
            return StreamState(fit, observation, 0, state.fit_executor, pending)
        fit, last = update_running_fit(observation, fit)
        frames_until_fit = fit.interval_frames
    return StreamState(fit, fit.observe(request, last), frames_until_fit, state.fit_executor, pending)
