"""The periodic fit of what changes slowly: the event sensor model and, where the rig has none, the epipole."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from unjello.core.request import CorrectionRequest
from unjello.core.rig import Epipole
from unjello.core.sensor_model import GOOD_FIT_R_SQUARED, EventSensorModel
from unjello.estimation.epipolar import estimate_epipole
from unjello.estimation.measurement import Changes, measure_changes
from unjello.estimation.observation import Observation
from unjello.estimation.sensor_fit import fit_sensor_model
from unjello.ops.cpu.registration import EventRegistration, make_cell_centers

_REFIT_INTERVAL_FRAMES = 45
_RETRY_INTERVAL_FRAMES = 10  # while no fit has been good, as in a still scene, or the epipole is being refined
_EPIPOLE_PAIR_COUNT = 5
_MIN_R_SQUARED_GAIN = 0.03  # that disparity must bring for a new epipole to be adopted
# A rig with no alignment is said to have one pixel grid, so only a poor fit is taken for parallax.
_MAX_R_SQUARED_WITH_PARALLAX, _MAX_R_SQUARED_ON_ONE_GRID = 0.93, 0.8


@dataclass(frozen=True, eq=False)
class RunningFit:
    sensor_model: EventSensorModel = field(default_factory=EventSensorModel)
    epipole: Epipole | None = None
    changes: tuple[
        Changes, ...
    ] = ()  # the latest, both on the frame's working grid, that the epipole is estimated from

    @property
    def interval_frames(self) -> int:
        """Until the next fit."""
        is_refining = self.epipole is not None and len(self.changes) < _EPIPOLE_PAIR_COUNT
        is_settled = self.sensor_model.r_squared > GOOD_FIT_R_SQUARED and not is_refining
        return _REFIT_INTERVAL_FRAMES if is_settled else _RETRY_INTERVAL_FRAMES

    def observe(self, request: CorrectionRequest, previous: Observation | None) -> Observation:
        return Observation(request, self.sensor_model, request.rig.epipole or self.epipole, previous)


def update_running_fit(observation: Observation, fit: RunningFit) -> tuple[RunningFit, Observation]:
    """Also return the observation whose disparity the fit used, which the same frame's next estimate starts from."""
    request, start = observation.request, fit.sensor_model
    fit = replace(fit, sensor_model=fit_sensor_model(observation.get_registration(), start))
    r_squared = fit.sensor_model.latest_r_squared
    if request.rig.epipole is not None or r_squared is None:
        return fit, observation
    max_r_squared = _MAX_R_SQUARED_WITH_PARALLAX if request.rig.alignment else _MAX_R_SQUARED_ON_ONE_GRID
    is_settled = r_squared > max_r_squared if fit.epipole is None else len(fit.changes) == _EPIPOLE_PAIR_COUNT
    if is_settled and r_squared > GOOD_FIT_R_SQUARED:
        return fit, observation

    latest = _measure_aligned_changes(observation)
    changes = [pair for pair in fit.changes if pair.frames.shape == latest.frames.shape]
    fit = replace(fit, changes=(*changes[1 - _EPIPOLE_PAIR_COUNT :], latest))
    epipole = estimate_epipole(*zip(*fit.changes, strict=True))
    if epipole is None:
        return fit, observation
    trial = Observation(request, start, epipole, None)
    trial_model = fit_sensor_model(trial.get_registration(), start)
    if (trial_model.latest_r_squared or 0) < r_squared + (_MIN_R_SQUARED_GAIN if fit.epipole is None else -0.005):
        return fit, observation
    return RunningFit(trial_model, epipole, fit.changes), trial


def _measure_aligned_changes(observation: Observation) -> Changes:
    """Return the changes with the events resampled by the static alignment alone."""
    request = observation.request
    frames, events = measure_changes(request, observation.get_sums(), observation.sensor_model)
    positions = EventRegistration(request).static_map.map_to_sensor(
        make_cell_centers(frames.shape[::-1], request.frame.size)
    )
    scale = np.divide(events.shape[::-1], request.event_size, dtype=np.float32)
    return Changes(frames, cv2.remap(events, (positions + 0.5) * scale - 0.5, None, cv2.INTER_LINEAR))
