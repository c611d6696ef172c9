"""Converts a solution's jackknife deviations to standard deviations, and rejects solutions that are too uncertain."""

from dataclasses import replace

import numpy as np

from unjello.calibration.clip import MOTION_ADVICE, CalibrationError
from unjello.calibration.estimate import OFFSET, READOUTS, Estimate
from unjello.calibration.priors import CalibrationPriors
from unjello.calibration.solver import Solution
from unjello.core.alignment import get_corner_pixels, make_pixel_grid
from unjello.core.rig import Epipole, normalize_positions
from unjello.estimation.epipolar import decompose_offsets

# Systematic errors that the jackknife cannot show: a real sensor's response differs from the model's.
_OFFSET_FLOOR_US, _CORNER_FLOOR_PX = 80, 0.15
_MAX_OFFSET_SIGMA_US = 1000
_MAX_READOUT_SIGMA = 0.015  # frame periods
_MAX_ALIGNMENT_SIGMA = 0.002  # frame diagonals
_MIN_SCORE = 0.3


def compute_uncertainty(solution: Solution, period_us: float, priors: CalibrationPriors) -> dict[str, float]:
    """Return one standard deviation of each measured value, by rig file key, or raise CalibrationError."""
    estimate, model_error_us = solution.estimate, solution.model_error_us
    if estimate.score < _MIN_SCORE or estimate.deviations is None:
        raise CalibrationError(
            f"The events match the motion in the frames only weakly (correlation {estimate.score:.2f}). "
            f"Check both cameras' focus. {MOTION_ADVICE}"
        )
    readouts_ms = estimate.deviations[:, READOUTS] @ np.sign(estimate.parameters[READOUTS])
    offsets_us = (estimate.deviations[:, OFFSET] - readouts_ms / 2) * 1e3
    corners_px = _compute_position_sigma_px(estimate, get_corner_pixels(estimate.event_size), solution.epipole)
    sigmas = {
        "readout_ms": float(np.hypot(readouts_ms.std(), model_error_us / 1e3)),
        "offset_us": float(np.hypot(offsets_us.std(), _OFFSET_FLOOR_US + model_error_us)),
        "event_corners": float(np.hypot(corners_px, _CORNER_FLOOR_PX)),
    }
    # The corners may lie far outside the frame, so the limit applies to the part of the sensor that the frame sees.
    pixels = make_pixel_grid((9, 9)).reshape(-1, 2) / 8 * (np.array(estimate.event_size) - 1)
    positions = estimate.map_to_frame(pixels)
    visible_pixels = pixels[((positions >= 0) & (positions < estimate.frame_size)).all(1)]
    visible_px = _compute_position_sigma_px(estimate, visible_pixels, solution.epipole)
    is_certain = {
        "readout": priors.shutter or sigmas["readout_ms"] <= _MAX_READOUT_SIGMA * period_us / 1e3,
        "clock offset": sigmas["offset_us"] <= _MAX_OFFSET_SIGMA_US,
        "alignment": visible_px <= _MAX_ALIGNMENT_SIGMA * np.hypot(*estimate.frame_size),
    }
    if names := [name for name, value in is_certain.items() if not value]:
        raise CalibrationError(
            "The motion is too slight, too steady or in too small a part of the image to determine the "
            f"{' and the '.join(names)}. {MOTION_ADVICE}"
        )
    is_held = {"readout_ms": priors.shutter, "event_corners": priors.alignment or solution.is_same_grid}
    return {key: sigma for key, sigma in sigmas.items() if not is_held.get(key)}


def _compute_position_sigma_px(estimate: Estimate, pixels: np.ndarray, epipole: Epipole | None) -> float:
    """Return the RMS error of the frame positions of `pixels`. Errors along epipolar lines only shift the disparity."""
    assert estimate.deviations is not None
    positions, step = estimate.map_to_frame(pixels), 1e-3
    perturbed = (replace(estimate, parameters=estimate.parameters + step * row) for row in estimate.deviations)
    errors_px = [(each.map_to_frame(pixels) - positions) / step for each in perturbed]
    if epipole:
        normalized = normalize_positions(positions, estimate.frame_size)
        errors_px = [decompose_offsets(epipole, normalized, errors)[1] for errors in errors_px]
    return float(np.sqrt(np.var(errors_px, 0).sum() / len(pixels)))
