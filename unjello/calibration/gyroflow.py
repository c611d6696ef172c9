"""Reads the readout and the intrinsics of one sensor mode from a Gyroflow lens profile."""

from itertools import product
from typing import Any

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.shutter import Shutter

_DIRECTIONS = {"TopToBottom": "down", "BottomToTop": "up", "LeftToRight": "right", "RightToLeft": "left"}
_RELATIVE_TOLERANCE = 0.02  # of the aspect ratio and the frame rate
# A mode with one of these has a projection that `fisheye_params` alone does not describe.
_GEOMETRY_KEYS = ("crop", "digital_lens", "interpolations")
_NUMBER_KEYS = ("width", "height", "fps", "frame_readout_time")
_STRETCH_KEYS = ("input_horizontal_stretch", "input_vertical_stretch")

Mode = dict[str, Any]


def is_gyroflow_profile(tree: dict[str, Any]) -> bool:
    return "calib_dimension" in tree


def parse_gyroflow_profile(
    profile: dict[str, Any], frame_size: Size, frame_rate_hz: float | None
) -> tuple[Shutter | None, CameraIntrinsics | None]:
    """Return what the profile gives for the mode with the frames' size and rate."""
    size = int(profile["calib_dimension"]["w"]), int(profile["calib_dimension"]["h"])
    base = profile | {"width": size[0], "height": size[1]}
    overrides = [
        {key: value for key, value in mode.items() if value is not None}
        for mode in profile.get("compatible_settings") or ()
    ]
    modes = [base, *(base | override for override in overrides)]
    for mode, key in product(modes, _NUMBER_KEYS):
        if not isinstance(mode.get(key), int | float | None):
            raise UnjelloError(f"{key} must be a number, without quotes; got {mode[key]!r}.")
    mode = _select_mode(modes, frame_size, frame_rate_hz)
    parameters = mode.get("fisheye_params") or {}
    has_intrinsics = (
        parameters.get("camera_matrix")
        and mode.get("distortion_model") in (None, "opencv_fisheye")
        and not any(mode.get(key) for key in _GEOMETRY_KEYS)
        and all(mode.get(key) in (None, 0, 1) for key in _STRETCH_KEYS)
        and _is_close(size[0] / size[1], frame_size[0] / frame_size[1])
    )
    if not has_intrinsics:
        return _get_shutter(mode), None
    camera = CameraIntrinsics.from_matrix(
        size, parameters["camera_matrix"], "equidistant", parameters["distortion_coeffs"]
    )
    return _get_shutter(mode), camera.resize(frame_size)


def _select_mode(modes: list[Mode], frame_size: Size, frame_rate_hz: float | None) -> Mode:
    """Frames may have been resized or retimed, so a mismatch is an error only if it leaves the readout ambiguous."""
    candidates = [mode for mode in modes if _is_close(mode["width"] / mode["height"], frame_size[0] / frame_size[1])]
    candidates = [
        mode for mode in candidates if _is_close(mode.get("fps"), frame_rate_hz or modes[0].get("fps"))
    ] or candidates
    candidates = [mode for mode in candidates if (mode["width"], mode["height"]) == frame_size] or candidates
    candidates.sort(key=lambda mode: abs((mode.get("fps") or 0) - (frame_rate_hz or 0)) * bool(frame_rate_hz))
    if candidates and (not frame_rate_hz or _is_close(candidates[0].get("fps"), frame_rate_hz)):
        # A mode's own entry overrides the profile's top level.
        return [mode for mode in candidates if _describe_mode(mode) == _describe_mode(candidates[0])][-1]
    if len(set(map(_get_shutter, candidates))) == 1:
        return candidates[0]
    actual = _describe_mode({"width": frame_size[0], "height": frame_size[1], "fps": frame_rate_hz})
    raise UnjelloError(
        f"Frames of {actual} come from another sensor mode. The profile's modes are "
        f"{', '.join(dict.fromkeys(map(_describe_mode, modes)))}."
    )


def _describe_mode(mode: Mode) -> str:
    return f"{mode['width']}x{mode['height']}" + (f" at {mode['fps']:.4g} frames/s" if mode.get("fps") else "")


def _get_shutter(mode: Mode) -> Shutter | None:
    if mode.get("global_shutter"):
        return Shutter(0)
    if not (readout_ms := mode.get("frame_readout_time")):
        return None
    direction = _DIRECTIONS[mode.get("frame_readout_direction") or "TopToBottom"]
    return Shutter(abs(readout_ms) * 1e3, "up" if readout_ms < 0 and direction == "down" else direction)


def _is_close(first: float | None, second: float | None) -> bool:
    return bool(first and second and abs(first / second - 1) < _RELATIVE_TOLERANCE)
