"""False-color views of a result's fields. Every scale is fixed, so a color means the same in every frame."""

import cv2
import numpy as np

from unjello.core.depth import compute_depth_m
from unjello.core.disparity import Disparity
from unjello.core.request import CorrectionRequest
from unjello.model.result import CorrectionResult
from unjello.pipeline.legends import Color, Legend

_SATURATED_FLOW = 0.03  # in frame widths
_FLOW_DIRECTIONS = {"right": (1, 0), "down": (0, 1), "left": (-1, 0), "up": (0, -1)}
# The disparity scale is linear near 0 and logarithmic beyond. Both values are in frame widths.
_LINEAR_DISPARITY, _MAX_DISPARITY = 0.008, 0.15
_DISPARITY_TICKS = (-0.1, -0.02, 0, 0.02, 0.1)
_DEPTH_TICKS_M = (0.3, 0.6, 1.2, 2.5, 5, 10)
_COLOR_GRID_WIDTH_PX = 160
_UNKNOWN_COLOR, _UNTRUSTED_COLOR = (110, 110, 110), (60, 60, 235)


def draw_flow(result: CorrectionResult) -> tuple[np.ndarray, Legend]:
    """Hue is the direction in which the correction moved each pixel, and saturation the distance."""
    saturated_px = _SATURATED_FLOW * result.output.size[0]
    values = cv2.convertScaleAbs(result.output.grey, alpha=0.4, beta=140)
    directions = np.array([list(_FLOW_DIRECTIONS.values())], np.float32)
    colors = _colorize_flow(directions, 1, np.full(directions.shape[:2], 230, np.uint8))
    legend = Legend(_make_entries(colors, list(_FLOW_DIRECTIONS)), f"full color: {saturated_px:.0f} px")
    return _colorize_flow(-result.get_flow(), saturated_px, values), legend


def draw_disparity(request: CorrectionRequest, disparity: Disparity | None) -> tuple[np.ndarray, Legend]:
    """Metric depth if the rig has a stereo calibration, and otherwise disparity. Uncertain pixels are gray."""
    gray = cv2.cvtColor(cv2.convertScaleAbs(request.frame.grey, alpha=0.5, beta=45), cv2.COLOR_GRAY2BGR)
    if disparity is None:
        cause = "no parallax was found between the cameras" if request.has_events else "there are no events"
        return gray, Legend(caption=f"No disparity: {cause}")
    width, height = request.frame.size
    disparity = disparity.resize((_COLOR_GRID_WIDTH_PX, max(_COLOR_GRID_WIDTH_PX * height // width, 1)))
    if (depth_m := compute_depth_m(request.rig, disparity)) is not None:
        colors, tick_colors = _colorize_depth(depth_m), _colorize_depth(np.array([_DEPTH_TICKS_M]))
        labels, unit = [f"{tick_m:g}" for tick_m in _DEPTH_TICKS_M], "m"
    else:
        ticks_px = np.array([[float(f"{tick * width:.1g}") for tick in _DISPARITY_TICKS]])
        colors, tick_colors = _colorize_disparity(disparity.disparity_px / width), _colorize_disparity(ticks_px / width)
        labels, unit = [f"{tick_px:g}" for tick_px in ticks_px[0]], "px"
    labels[-1] += f" {unit}"
    weights = cv2.resize(0.85 * np.sqrt((disparity.confidence * (1 - disparity.occlusion)).clip(0, 1)), (width, height))
    image = cv2.blendLinear(cv2.resize(colors, (width, height)), gray, weights, 1 - weights)
    return image, Legend((*_make_entries(tick_colors, labels), (_UNKNOWN_COLOR, "uncertain")))


def draw_trusted_mask(result: CorrectionResult) -> tuple[np.ndarray, Legend]:
    """The corrected image in gray, tinted where it is not trusted."""
    image, is_untrusted = cv2.cvtColor(result.output.grey, cv2.COLOR_GRAY2BGR), ~result.get_trusted_mask()
    tinted = cv2.add(cv2.convertScaleAbs(image, alpha=0.3), tuple(0.7 * channel for channel in _UNTRUSTED_COLOR))
    cv2.copyTo(tinted, is_untrusted.view(np.uint8), image)
    fraction = np.count_nonzero(is_untrusted) / is_untrusted.size
    return image, Legend(((_UNTRUSTED_COLOR, f"not trusted: {fraction:.0%} of pixels"),))


def _colorize_flow(flow_px: np.ndarray, saturated_px: float, values: np.ndarray) -> np.ndarray:
    x_px, y_px = cv2.split(flow_px)
    length_px, angle_degrees = cv2.cartToPolar(x_px, y_px, angleInDegrees=True)
    hues = cv2.convertScaleAbs(angle_degrees, alpha=0.5)
    saturations = cv2.convertScaleAbs(length_px, alpha=255 / saturated_px)
    return cv2.cvtColor(cv2.merge((hues, saturations, values)), cv2.COLOR_HSV2BGR)


def _colorize_disparity(disparity_widths: np.ndarray) -> np.ndarray:
    limit = np.arcsinh(_MAX_DISPARITY / _LINEAR_DISPARITY)
    return _apply_color_map(0.5 + 0.5 * np.arcsinh(disparity_widths / _LINEAR_DISPARITY) / limit)


def _colorize_depth(depth_m: np.ndarray) -> np.ndarray:
    near_m, far_m = _DEPTH_TICKS_M[0], _DEPTH_TICKS_M[-1]
    return _apply_color_map(0.05 + 0.9 * np.log(far_m / depth_m.clip(near_m, far_m)) / np.log(far_m / near_m))


def _apply_color_map(fractions: np.ndarray) -> np.ndarray:
    return cv2.applyColorMap((255 * np.nan_to_num(fractions).clip(0, 1)).astype(np.uint8), cv2.COLORMAP_TURBO)


def _make_entries(colors: np.ndarray, labels: list[str]) -> tuple[tuple[Color, str], ...]:
    return tuple(zip(map(tuple, colors[0].tolist()), labels, strict=True))
