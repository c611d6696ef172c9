"""Turns an observation into a network's input. Every image here has the shutter's lines as rows."""

from dataclasses import dataclass

import cv2
import numpy as np

from unjello.core.disparity import Disparity
from unjello.core.sensor_model import EventSensorModel
from unjello.estimation.contradiction import compute_agreement
from unjello.estimation.measurement import estimate_request_intensity
from unjello.estimation.observation import Observation
from unjello.model.header import CAPABILITIES, ModelCapabilities
from unjello.ops.cpu.initial_motion import estimate_frame_motion, estimate_initial_motion
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.cpu.voxels import BINS, VOXEL_UNIT, compute_voxel_span, make_voxel_grid
from unjello.ops.motion_fields import EventMotion, split_channels
from unjello.ops.resampling import downsample_plane, get_working_size

# The planes of the input. The first two are `estimate_intensity`'s; COVERAGE is 255 where the events can be trusted.
ESTIMATE, DIFFERENCE, COVERAGE, FRAME, EARLY, LATE = range(6)
ENCODED_FIELDS = ("planes", "initial_motion", "timing", "span", "voxels", "intensity_estimate")  # besides the images
OCCLUDED_COVERAGE = 0.5  # occluded events show the motion, but not the intensities


@dataclass(frozen=True, eq=False)
class EncodedRequest:
    planes: np.ndarray  # (6, h, w) uint8, at the working size
    initial_motion: np.ndarray  # (6, h/4, w/4); see `ops.motion_fields`
    timing: np.ndarray  # packed `NormalizedTiming`
    intensity_estimate: np.ndarray  # (H, W) uint8
    images: tuple[np.ndarray, ...]  # the frame, and the neighbors of its early and late rows
    white_level: int
    span: np.ndarray  # see `compute_voxel_span`
    voxels: np.ndarray  # (BINS, H/2, W/2) int8, or (BINS, 1, 1) of zeros for a model that takes none
    agreement: np.ndarray  # (h/4, w/4); see `compute_agreement`
    disparity: Disparity | None


def encode_request(
    observation: Observation, scale: int = 1, capabilities: ModelCapabilities = CAPABILITIES["live"]
) -> EncodedRequest:
    """`scale` multiplies the working size."""
    request = observation.request
    frames, to_rows = (request.frame, *request.neighbor_frames), request.rig.shutter.transpose_to_rows
    images = tuple(to_rows(frame.image) for frame in frames)
    size = get_working_size((images[0].shape[1], images[0].shape[0]), scale)
    timing, span = np.array(request.normalized_timing, np.float32), compute_voxel_span(request.timing)
    planes, voxels = np.empty((6, size[1], size[0]), np.uint8), np.zeros((BINS, 1, 1), np.int8)
    planes[FRAME:] = [downsample_plane(to_rows(frame.grey), size) for frame in frames]
    if capabilities.uses_events:
        registration = observation.get_registration()
        estimate, initial_motion, agreement = _encode_events(observation, registration, planes, timing)
        disparity = registration.disparity
        if capabilities.uses_voxels:
            voxels = _encode_voxels(registration, observation.sensor_model, span)
    else:
        planes[ESTIMATE], planes[DIFFERENCE], planes[COVERAGE] = planes[FRAME], 128, 0
        estimate, initial_motion = to_rows(request.frame.grey), estimate_frame_motion(planes[FRAME:], timing)
        agreement, disparity = np.ones(initial_motion.shape[1:], np.float32), None
    white_level = request.frame.white_level
    return EncodedRequest(
        planes, initial_motion, timing, estimate, images, white_level, span, voxels, agreement, disparity
    )


def _encode_events(
    observation: Observation, registration: EventRegistration, planes: np.ndarray, timing: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill the first three `planes`. Return the full-size intensity estimate, the initial motion and the agreement."""
    request, (height, width) = observation.request, planes.shape[1:]
    shutter, cells = request.rig.shutter, (width // 4, height // 4)
    (estimate, difference), sources = estimate_request_intensity(
        registration, observation.get_sums(), observation.sensor_model
    )
    planes[ESTIMATE], planes[DIFFERENCE] = (
        downsample_plane(plane, (width, height)) for plane in (estimate, difference)
    )
    initial_motion = estimate_initial_motion(planes[ESTIMATE], planes[FRAME:], timing)
    if sources.time_error.any():
        estimate = _move_to_target(estimate, planes, EventMotion(*split_channels(initial_motion)), sources.time_error)

    coverage = shutter.transpose_to_rows(
        registration.compute_view_mask(cells[::-1] if shutter.is_column_wise else cells)
    )
    neighbor = np.where(request.normalized_timing.get_rows(height).is_early[:, None], planes[EARLY], planes[LATE])
    agreement = compute_agreement(planes[ESTIMATE], planes[DIFFERENCE], planes[FRAME], neighbor, coverage)
    is_usable = request.has_events and observation.sensor_model.on_threshold > 0
    coverage = coverage * agreement * cv2.resize(sources.coverage[:, None], (1, cells[1])) * is_usable
    if (disparity := registration.disparity) is not None:
        occlusion = cv2.resize(shutter.transpose_to_rows(disparity.occlusion * disparity.confidence), cells)
        coverage *= 1 - occlusion * np.float32(1 - OCCLUDED_COVERAGE)
    planes[COVERAGE] = cv2.resize(cv2.convertScaleAbs(coverage, alpha=255), (width, height))
    return estimate, initial_motion, agreement


def _move_to_target(
    estimate: np.ndarray, planes: np.ndarray, motion: EventMotion, time_error: np.ndarray
) -> np.ndarray:
    """Bridge a gap in the events by the frames' velocity. Update `planes` and `motion`, and return the new estimate."""
    size, working_size = (estimate.shape[1], estimate.shape[0]), (planes.shape[2], planes.shape[1])
    shift = motion.velocity * cv2.resize(time_error[:, None], (1, motion.flow.shape[1]))
    motion.flow[:] += shift
    shift_px = cv2.resize(np.dstack(shift) * np.divide(size, working_size, dtype=np.float32), size)
    estimate = cv2.remap(
        estimate, shift_px, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP, borderMode=cv2.BORDER_REPLICATE
    )
    planes[ESTIMATE] = downsample_plane(estimate, working_size)
    return estimate


def _encode_voxels(registration: EventRegistration, sensor_model: EventSensorModel, span: np.ndarray) -> np.ndarray:
    request, thresholds = registration.request, (sensor_model.on_threshold, sensor_model.off_threshold)
    start_us, end_us = request.event_target_us + sensor_model.latency_us + span.astype(float) * request.timing.period_us
    grid = make_voxel_grid(request.packets, request.event_size, start_us, end_us, thresholds)
    grid[tuple(sensor_model.hot.T)] = 0
    half_size = (request.frame.size[0] + 1) // 2, (request.frame.size[1] + 1) // 2
    parts = (np.ascontiguousarray(part) for part in np.split(grid, BINS // 4, 2))  # OpenCV is fastest with 4 channels
    grid = np.dstack([downsample_plane(registration.remap_to_frame(part), half_size) for part in parts])
    grid = grid.transpose((2, 1, 0) if request.rig.shutter.is_column_wise else (2, 0, 1))
    return np.rint(grid / VOXEL_UNIT).clip(-127, 127).astype(np.int8, order="C")
