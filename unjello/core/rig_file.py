"""Reads and writes the rig file, which is TOML that users may edit."""

import json
import tomllib
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from unjello.core.alignment import Alignment, to_points
from unjello.core.camera_geometry import CameraIntrinsics, Transform, to_transform
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.files import write_atomically
from unjello.core.rig import ClockModel, Epipole, Rig, normalize_epipole
from unjello.core.sensor_model import LATENCY_RANGE_US, EventSensorModel
from unjello.core.shutter import Shutter
from unjello.core.source import MAX_SIDE_PX
from unjello.core.triggers import EDGE_LEVELS

FORMAT_VERSION = 3
_MAX_FILE_BYTES = 16 << 20
_MAX_DRIFT_PPM = 10_000
_KEY_COMMENTS = {
    "version": "",
    "readout_ms": "first row to last; 0 for a global shutter",
    "direction": "down, up, left or right",
    "offset_us": "the event clock minus the frame clock",
    "epoch_us": "the timestamp at which offset_us was measured; it is measured again for other recordings",
    "drift_ppm": "the rate at which the offset grows",
    "pulse_edge": "the trigger edge that marks a frame",
    "pulse_lag_us": "from the frame's timestamp to that edge",
    "smooth_stamps": "the frames are evenly spaced, and their timestamps jitter",
    "frame_size": "",
    "event_size": "",
    "event_corners": "the sensor's top-left, top-right, bottom-right and bottom-left pixels, in the frame",
    "lens": "radial distortion between the two lenses: k1, k2",
    "lens_centre": "from the sensor's center, in half-diagonals",
    "epipole": "homogeneous, in frame widths from the frame's center",
    "frame_to_event": "from the frame camera's coordinates to the event camera's, in meters",
    "imu_to_frame": "from the IMU's coordinates to the frame camera's, in meters",
}
_CLOCK_KEYS = ("epoch_us", "drift_ppm", "pulse_edge", "pulse_lag_us", "smooth_stamps")
_TRANSFORM_KEYS = ("frame_to_event", "imu_to_frame")
_INTRINSICS_KEYS = ("frame_intrinsics", "event_intrinsics")
_SENSOR_KEYS = {  # key of the [sensor] table: the EventSensorModel attribute, its minimum and its maximum
    "on_step": ("on_threshold", 0.01, 3),
    "off_step": ("off_threshold", 0.01, 3),
    "dark": ("log_offset", 1e-5, 1),
    "delay_us": ("latency_us", *LATENCY_RANGE_US),
    "dead_us": ("refractory_period_us", 0, 10_000),
}

Table = dict[str, Any]


def get_rig_path(recording: Path) -> Path:
    """Return the path of the rig file that belongs to a recording."""
    return recording / "rig.toml" if recording.is_dir() else recording.with_suffix(".rig.toml")


def load_rig(path: Path) -> Rig:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UnjelloError(f"It is larger than {_MAX_FILE_BYTES >> 20} MB.")
        text = path.read_text("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")  # as in text copied from a web page
        return _parse_rig(_lowercase_keys(tomllib.loads(text), "The file"))
    except (UnjelloError, OSError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UnjelloError(f"Cannot use the rig file {path}. {error}") from error


def serialize_rig(rig: Rig) -> Table:
    """Return the rig file's contents as JSON-compatible values, without optional keys that have their default."""
    values: Table = {"version": FORMAT_VERSION, "readout_ms": round(rig.shutter.readout_us / 1e3, 6)}
    values |= {"direction": rig.shutter.direction, "offset_us": rig.offset_us}
    values |= {key: value for key in _CLOCK_KEYS if (value := getattr(rig.clock, key)) != getattr(ClockModel, key)}
    if rig.sizes:
        values |= {"frame_size": rig.sizes[0], "event_size": rig.sizes[1]}
    if alignment := rig.alignment:
        values["event_corners"] = alignment.corners
        if any(alignment.lens):
            values |= {"lens": alignment.lens, "lens_centre": alignment.lens_center}
    values |= {key: value for key in ("epipole", *_TRANSFORM_KEYS) if (value := getattr(rig, key))}
    values |= {key: asdict(value) for key in _INTRINSICS_KEYS if (value := getattr(rig, key))}
    if rig.sensor:
        values["sensor"] = {key: round(float(getattr(rig.sensor, name)), 4) for key, (name, *_) in _SENSOR_KEYS.items()}
        values["sensor"]["hot_pixels"] = rig.sensor.hot[:, ::-1].tolist()
    if rig.uncertainty:
        values["uncertainty"] = rig.uncertainty
    return json.loads(json.dumps(values))  # tuples become lists


def save_rig(rig: Rig, path: Path) -> None:
    lines = []
    for key, value in serialize_rig(rig).items():
        if isinstance(value, dict):
            lines += ["", f"[{key}]", *(f"{name} = {json.dumps(entry)}" for name, entry in value.items())]
        else:
            lines.append(f"{key} = {json.dumps(value)}" + f"  # {_KEY_COMMENTS[key]}" * bool(_KEY_COMMENTS[key]))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", "utf-8")


def _parse_rig(table: Table) -> Rig:
    if (version := _get_number(table, "version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise UnjelloError(f"Its version is {version}, so a newer Unjello wrote it. Upgrade to use it.")
    _check_keys(table, [*_KEY_COMMENTS, *_INTRINSICS_KEYS, "sensor", "uncertainty"])
    uncertainty = _lowercase_keys(table.get("uncertainty", {}), "uncertainty")
    has_sizes = "frame_size" in table or "event_size" in table
    return Rig(
        Shutter(_get_number(table, "readout_ms") * 1e3, str(table.get("direction", "down")).lower()),
        round(_get_number(table, "offset_us", 0)),
        _parse_alignment(table),
        _parse_clock(table),
        (_get_size(table, "frame_size"), _get_size(table, "event_size")) if has_sizes else None,
        _parse_sensor(_lowercase_keys(table["sensor"], "sensor")) if "sensor" in table else None,
        {key: _get_number(uncertainty, key) for key in uncertainty},
        _parse_epipole(table),
        frame_intrinsics=_parse_intrinsics(table, "frame_intrinsics"),
        event_intrinsics=_parse_intrinsics(table, "event_intrinsics"),
        frame_to_event=_parse_transform(table, "frame_to_event"),
        imu_to_frame=_parse_transform(table, "imu_to_frame"),
    )


def _parse_alignment(table: Table) -> Alignment | None:
    if "event_corners" not in table:
        if "lens" in table:
            raise UnjelloError("lens needs event_corners.")
        return None
    corners = to_points(_get_array(table, "event_corners", (4, 2), "four [x, y] points"))
    return Alignment(corners, _get_pair(table, "lens", [0, 0]), _get_pair(table, "lens_centre", [0, 0]))


def _parse_clock(table: Table) -> ClockModel:
    edge, is_smoothed = table.get("pulse_edge"), table.get("smooth_stamps", False)
    if edge is not None and (edge := str(edge).lower()) not in EDGE_LEVELS:
        raise UnjelloError(f"pulse_edge must be {' or '.join(EDGE_LEVELS)}; got {edge!r}.")
    if not isinstance(is_smoothed, bool):
        raise UnjelloError(f"smooth_stamps must be true or false; got {is_smoothed!r}.")
    if abs(drift_ppm := _get_number(table, "drift_ppm", 0)) > _MAX_DRIFT_PPM:
        raise UnjelloError(f"drift_ppm must be within {_MAX_DRIFT_PPM} of 0; got {drift_ppm}.")
    epoch_us = round(_get_number(table, "epoch_us")) if "epoch_us" in table else None
    return ClockModel(epoch_us, drift_ppm, edge, round(_get_number(table, "pulse_lag_us", 0)), is_smoothed)


def _parse_epipole(table: Table) -> Epipole | None:
    if "epipole" not in table:
        return None
    vector = _get_array(table, "epipole", (3,), "three numbers")
    if (length := np.hypot(*vector[:2])) < 1e-9:
        raise UnjelloError("epipole must have a nonzero x or y.")
    ex, ey, ez = vector.tolist()
    return (ex, ey, ez) if abs(length - 1) < 1e-4 else normalize_epipole(vector)  # saved values load unchanged


def _parse_intrinsics(parent: Table, key: str) -> CameraIntrinsics | None:
    if key not in parent:
        return None
    table = _lowercase_keys(parent[key], key)
    _check_keys(table, [field.name for field in fields(CameraIntrinsics)])
    return CameraIntrinsics(
        _get_size(table, "size"),
        _get_pair(table, "focal_length_px"),
        _get_pair(table, "principal_point_px"),
        str(table.get("distortion_model", "none")).lower(),
        tuple(_get_array(table, "distortion_coefficients", (-1,), "a list of numbers", []).tolist()),
        str(table.get("camera_model", "pinhole")).lower(),
        tuple(_get_array(table, "projection_parameters", (-1,), "a list of numbers", []).tolist()),
    )


def _parse_transform(table: Table, key: str) -> Transform | None:
    return to_transform(_get_array(table, key, (4, 4), "a 4x4 matrix"), key) if key in table else None


def _parse_sensor(table: Table) -> EventSensorModel:
    _check_keys(table, [*_SENSOR_KEYS, "hot_pixels"])
    values: Table = {}
    for key, (name, minimum, maximum) in _SENSOR_KEYS.items():
        values[name] = _get_number(table, key, getattr(EventSensorModel, name))
        if not minimum <= values[name] <= maximum:
            raise UnjelloError(f"{key} must be {minimum:g} to {maximum:g}; got {values[name]:g}.")
    hot_pixels = np.empty((0, 2))
    if table.get("hot_pixels"):
        hot_pixels = _get_array(table, "hot_pixels", (-1, 2), "a list of [x, y] pixels")
    return EventSensorModel(**values, hot=hot_pixels[:, ::-1].clip(0, MAX_SIDE_PX).astype(np.intp))


def _lowercase_keys(table: object, name: str) -> Table:
    if not isinstance(table, dict):
        raise UnjelloError(f"{name} must be a table.")
    return {key.lower(): value for key, value in table.items()}


def _check_keys(table: Table, keys: list[str]) -> None:
    if unknown := [key for key in table if key not in keys]:
        raise UnjelloError(f"It has an unknown key {unknown[0]!r}; the keys are {', '.join(keys)}.")


def _is_number(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, int | float) and abs(value) < 2**62


def _get_number(table: Table, key: str, default: float | None = None) -> float:
    value: Any = table.get(key, default)
    if not _is_number(value):
        raise UnjelloError(f"{key} must be a number.")
    return value


def _get_pair(table: Table, key: str, default: object = None) -> tuple[float, float]:
    first, second = _get_array(table, key, (2,), "two numbers", default).tolist()
    return first, second


def _get_size(table: Table, key: str) -> Size:
    width, height = _get_array(table, key, (2,), "[width, height]")
    return int(width), int(height)


def _get_array(table: Table, key: str, shape: tuple[int, ...], expected: str, default: object = None) -> np.ndarray:
    """A length of -1 in `shape` matches any length. `expected` describes the value in the error message."""
    array = np.array(table.get(key, default), object)
    has_shape = array.ndim == len(shape) and all(n in (-1, m) for n, m in zip(shape, array.shape, strict=True))
    if not (has_shape and all(map(_is_number, array.flat))):
        raise UnjelloError(f"{key} must be {expected}.")
    return array.astype(float)
