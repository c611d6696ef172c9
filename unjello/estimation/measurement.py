"""What a request's events and frames each measure of the change in log intensity."""

from typing import NamedTuple

import cv2
import numpy as np

from unjello.core.request import CorrectionRequest
from unjello.core.row_timing import Rows
from unjello.core.sensor_model import EventSensorModel, make_log_intensity_table
from unjello.ops.cpu.integration import FROM_FRAME, FROM_NEIGHBOR, LOG_INTENSITY_UNIT, EventResponse, integrate_events
from unjello.ops.cpu.intensity import estimate_intensity
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.event_gaps import RowSources, choose_row_sources, find_event_gaps
from unjello.ops.resampling import downsample_plane, get_working_size

MAX_SMOOTHING_GAIN = 0.3  # above this, smoothing the events gains more than it loses
_TYPICAL_R_SQUARED = 0.9  # assumed before any fit


class Changes(NamedTuple):
    """float32 changes of log intensity from each row's exposure to its neighbor's, as captured (not transposed)."""

    frames: np.ndarray  # at the frame's working size
    events: np.ndarray  # over the event sensor, at a like density


def integrate_request(registration: EventRegistration, sensor_model: EventSensorModel) -> np.ndarray:
    """Return the sums of `integrate_events`, on the event sensor's grid, corrected for the sensor and the exposure."""
    request, model = registration.request, sensor_model
    response = EventResponse(model.on_threshold, model.off_threshold, model.refractory_period_us, model.gamma_ratio)
    target_us = request.event_target_us + model.latency_us
    sums = integrate_events(
        request.packets, request.event_size, registration.row_delay_us, target_us, request.timing, response
    )
    sums[tuple(model.hot.T)] = 0
    return cv2.GaussianBlur(sums, (3, 3), 0) if model.smoothing_gain > MAX_SMOOTHING_GAIN else sums


def measure_changes(request: CorrectionRequest, sums: np.ndarray, sensor_model: EventSensorModel) -> Changes:
    size, table = get_working_size(request.frame.size), make_log_intensity_table(sensor_model.log_offset)
    frame, early, late = (
        cv2.LUT(downsample_plane(frame.grey, size), table) for frame in (request.frame, *request.neighbor_frames)
    )
    axis = 0 if request.rig.shutter.is_column_wise else 1
    is_early = np.expand_dims(request.normalized_timing.get_rows(size[axis]).is_early, axis)
    events = cv2.subtract(cv2.extractChannel(sums, FROM_FRAME), cv2.extractChannel(sums, FROM_NEIGHBOR))
    while events.size > 2.5 * frame.size:
        events = cv2.resize(events, (events.shape[1] // 2, events.shape[0] // 2), interpolation=cv2.INTER_AREA)
    return Changes(np.where(is_early, early, late) - frame, events * np.float32(LOG_INTENSITY_UNIT))


def choose_request_sources(request: CorrectionRequest, rows: Rows, sensor_model: EventSensorModel) -> RowSources:
    gaps = find_event_gaps(request, sensor_model.latency_us)
    return choose_row_sources(rows, gaps, sensor_model.r_squared or _TYPICAL_R_SQUARED)


def estimate_request_intensity(
    registration: EventRegistration, sums: np.ndarray, sensor_model: EventSensorModel
) -> tuple[np.ndarray, RowSources]:
    """Return the planes of `estimate_intensity`, and each row's source. `sums` is from `integrate_request`."""
    request, to_rows = registration.request, registration.request.rig.shutter.transpose_to_rows
    gray, early, late = (to_rows(frame.grey) for frame in (request.frame, *request.neighbor_frames))
    rows, neighbor = request.normalized_timing.get_rows(len(gray)), late.copy()
    neighbor[rows.is_early] = early[rows.is_early]
    sources = choose_request_sources(request, rows, sensor_model)
    sums = to_rows(registration.remap_sums(sums))
    return estimate_intensity(sums, gray, neighbor, request, sources, sensor_model.log_offset), sources
