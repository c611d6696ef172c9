"""Fits the event sensor model where a frame has no neighbor to compare with."""

from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import EventSensorModel
from unjello.estimation.measurement import estimate_request_intensity, integrate_request
from unjello.estimation.sensor_fit import fit_sensor_model
from unjello.ops.cpu.initial_motion import warp_onto
from unjello.ops.cpu.registration import EventRegistration

_CHANCE_R_SQUARED = 0.2  # what events of another scene can seem to explain of a single frame


def fit_to_single_frame(request: CorrectionRequest) -> EventSensorModel:
    """Use the frame, warped onto a first intensity estimate, as the second image. A poor fit has zero thresholds."""
    registration, default = EventRegistration(request), EventSensorModel()
    (estimate, _), _ = estimate_request_intensity(registration, integrate_request(registration, default), default)
    estimate = request.rig.shutter.transpose_to_rows(estimate)
    sensor_model = fit_sensor_model(registration, default, warp_onto(estimate, request.frame.grey))
    is_usable = sensor_model.r_squared > _CHANCE_R_SQUARED
    return sensor_model if is_usable else EventSensorModel(on_threshold=0, off_threshold=0)
