"""Converts other tools' calibration files to priors. None of them describes a whole rig, so the rest is measured."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import scipy
import yaml

from unjello.calibration.camera_files import ImportedCamera, parse_cameras, parse_tree
from unjello.calibration.estimate import unpack_alignment
from unjello.calibration.gyroflow import is_gyroflow_profile, parse_gyroflow_profile
from unjello.calibration.priors import CalibrationPriors
from unjello.core.alignment import Alignment, Point, apply_homography, get_corner_pixels, make_pixel_grid, to_points
from unjello.core.camera_geometry import CameraIntrinsics, to_transform
from unjello.core.depth import MIN_BASELINE_M
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.text_table import read_lines, read_table
from unjello.estimation.epipolar import orient_epipole

_STRUCTURED_SUFFIXES = (".json", ".yaml", ".yml", ".xml")
_PARSE_ERRORS = AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError, SystemError
_EVENT_CAMERA_NAME = re.compile(r"event|dvs|dvx|evk|prophesee|metavision|e2vid|e2calib|reconstruct", re.IGNORECASE)
_TYPICAL_DEPTH_M = 2.0


def import_files(
    paths: Iterable[Path], frame_size: Size, event_size: Size, frame_rate_hz: float | None = None
) -> tuple[CalibrationPriors, list[str]]:
    """Return the files' combined priors, and for each file a note that says what it gave."""
    priors, notes = CalibrationPriors(), []
    for path in paths:
        if path.suffix.lower() not in _STRUCTURED_SUFFIXES:
            priors = replace(priors, likely_alignment=load_homography_alignment(path, event_size))
            notes.append(f"{path.name}: the alignment starts from it.")
            continue
        text = "\n".join(read_lines(path))
        try:
            if is_gyroflow_profile(tree := parse_tree(text)):
                priors, note = _import_gyroflow(priors, tree, frame_size, frame_rate_hz)
            else:
                priors, note = _import_cameras(priors, parse_cameras(tree), frame_size, event_size)
        except UnjelloError as error:
            raise UnjelloError(f"Cannot import {path}. {error}") from error
        except (json.JSONDecodeError, yaml.YAMLError) as error:
            raise UnjelloError(
                f"Cannot import {path}. It has a syntax error: {_describe_syntax_error(error)}."
            ) from error
        except (*_PARSE_ERRORS, cv2.error) as error:
            cause = f" It has no key {error}." if isinstance(error, KeyError) else ""
            raise UnjelloError(
                f"{path} is not a Kalibr, DV, ROS or OpenCV calibration, a homography or a Gyroflow profile.{cause}"
            ) from error
        notes.append(f"{path.name}: {note}")
    return priors, notes


def load_homography_alignment(path: Path, event_size: Size) -> Alignment:
    """The file is a 3x3 matrix from frame pixels to event pixels."""
    matrix = np.array([column.values for column in read_table(path)], float).T
    if matrix.size != 9 or abs(np.linalg.det(matrix.reshape(3, 3))) < 1e-12:
        raise UnjelloError(f"{path} must hold an invertible 3x3 matrix.")
    return Alignment(to_points(apply_homography(np.linalg.inv(matrix.reshape(3, 3)), get_corner_pixels(event_size))))


def _describe_syntax_error(error: json.JSONDecodeError | yaml.YAMLError) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}: line {error.problem_mark.line + 1}"
    return str(error)


def _import_gyroflow(
    priors: CalibrationPriors, profile: dict, frame_size: Size, frame_rate_hz: float | None
) -> tuple[CalibrationPriors, str]:
    shutter, intrinsics = parse_gyroflow_profile(profile, frame_size, frame_rate_hz)
    priors = replace(priors, shutter=shutter or priors.shutter, frame_intrinsics=intrinsics or priors.frame_intrinsics)
    readout = f"the readout is {shutter.readout_us / 1e3:g} ms, {shutter.direction}" if shutter else "it has no readout"
    return priors, readout + "; the frame camera's intrinsics are kept" * bool(intrinsics) + "."


def _import_cameras(
    priors: CalibrationPriors, cameras: list[ImportedCamera], frame_size: Size, event_size: Size
) -> tuple[CalibrationPriors, str]:
    """Assign cameras by their size, and by their name where sizes are equal."""
    if not cameras:
        raise LookupError
    frames, events = ([each for each in cameras if each.intrinsics.size == size] for size in (frame_size, event_size))
    if not frames and not events:
        sizes = ("{}x{}".format(*size) for size in (cameras[0].intrinsics.size, frame_size, event_size))
        raise UnjelloError("It is for a camera of {}, but the frames are {} and the event sensor is {}.".format(*sizes))
    if frame_size == event_size:
        events = [camera for camera in events if _EVENT_CAMERA_NAME.search(camera.name)]
        frames = [camera for camera in frames if not _EVENT_CAMERA_NAME.search(camera.name)]
    if events:
        priors = replace(priors, lens=_fit_lens(events[0].intrinsics))
    elif frame_size != event_size and not priors.lens:
        # The frame camera's distortion acts in the opposite direction, and its center on the sensor is unknown.
        priors = replace(priors, lens=((-_fit_lens(frames[0].intrinsics, 1)[0][0] / 2, 0), (0, 0)))
    notes = []
    for role, candidates in (("frame", frames), ("event", events)):
        if len(candidates) == 1:
            priors = replace(priors, **{f"{role}_intrinsics": candidates[0].intrinsics})  # type: ignore[arg-type]
            notes.append(f"the {role} camera's intrinsics are kept")
        elif candidates:
            notes.append(
                f"{' and '.join(camera.name for camera in candidates)} each fit the {role} camera, so their intrinsics "
                "are not kept (remove the other cameras, or put 'event' in the event camera's topic or name)"
            )
    if len(frames) == 1 and frames[0].from_imu is not None:
        priors = replace(priors, imu_to_frame=to_transform(frames[0].from_imu, "T_cam_imu"))
    if len(frames) == len(events) == 1 and frames[0].from_first is not None and events[0].from_first is not None:
        transform = events[0].from_first @ np.linalg.inv(frames[0].from_first)
        priors = _import_extrinsics(priors, frames[0].intrinsics, events[0].intrinsics, transform)
        notes.append(f"the baseline is {np.linalg.norm(transform[:3, 3]) * 100:.1f} cm")
    return priors, "; ".join(notes) + "."


def _import_extrinsics(
    priors: CalibrationPriors, frame_camera: CameraIntrinsics, event_camera: CameraIntrinsics, transform: np.ndarray
) -> CalibrationPriors:
    """Derive the epipole, and the alignment for a plane at a typical depth, from `transform` (frame to event)."""
    event_to_frame, size = np.linalg.inv(transform), event_camera.size
    origin_m = event_to_frame[:3, 3]
    if np.linalg.norm(origin_m) >= MIN_BASELINE_M:
        *position, ez = frame_camera.get_pinhole().matrix @ origin_m
        centered = (position - ez * (np.array(frame_camera.size) - 1) / 2) / frame_camera.size[0]
        priors = replace(priors, epipole=orient_epipole(np.r_[centered + 1e-9, ez]))
    priors = replace(priors, frame_to_event=to_transform(transform, "frame_to_event"))
    pixels = (make_pixel_grid((9, 9)).reshape(-1, 2) + 0.5) / 9 * size
    points = _TYPICAL_DEPTH_M * event_camera.unproject(pixels)
    positions = frame_camera.project(points @ event_to_frame[:3, :3].T + origin_m)
    is_visible = (np.abs(positions / frame_camera.size - 0.5) < 0.55).all(1)
    pixels, positions = pixels[is_visible], positions[is_visible]
    if len(pixels) < 12 or (homography := cv2.findHomography(pixels, positions)[0]) is None:
        return priors
    corners = apply_homography(homography, get_corner_pixels(size)).ravel()

    def to_alignment(parameters: np.ndarray) -> Alignment:  # the corners and k1
        return unpack_alignment(np.r_[parameters, 0, 0, 0])

    result = scipy.optimize.least_squares(
        lambda parameters: (to_alignment(parameters).map_to_frame(pixels, size) - positions).ravel(),
        np.r_[corners, 0],
        bounds=([-np.inf] * 8 + [-0.25], np.inf),  # keeps the distortion invertible
    )
    return replace(priors, likely_alignment=to_alignment(result.x))


def _fit_lens(camera: CameraIntrinsics, term_count: int = 2) -> tuple[Point, Point]:
    """Return `Alignment.lens` and `Alignment.lens_center` that undistort `camera`."""
    half_size, center = (np.array(camera.size) - 1) / 2, np.array(camera.principal_point_px)
    radii = np.linspace(0.05, 0.85, 30)  # calibrations are seldom accurate in the corners
    pixels = center + np.r_[radii, -radii][:, None] * half_size  # in both directions, so that tangential terms cancel
    undistorted = np.linalg.norm(camera.undistort_points(pixels) - center, axis=1).reshape(2, -1).mean(0)
    scales = undistorted / np.linalg.norm(half_size) / radii - 1
    is_valid = np.abs(scales) < 1  # excludes rays near 90 degrees, and NaN
    lens = np.zeros(2)
    lens[:term_count] = np.linalg.lstsq(radii[is_valid, None] ** [2, 4][:term_count], scales[is_valid])[0]
    coefficients, lens_center = to_points(np.array([lens, (center - half_size) / np.linalg.norm(half_size)]))
    return coefficients, lens_center
