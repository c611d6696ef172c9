"""Per-pixel disparity. Frames and events measure the same change of log intensity, so they match as a stereo pair."""

import cv2
import numpy as np

from unjello.core.disparity import Disparity
from unjello.core.events import Size
from unjello.estimation.measurement import Changes
from unjello.ops.cpu import plane_sweep
from unjello.ops.rectification import DISPARITY_CELL_PX, Rectification

HIGH_PASS_PX = 11  # removes changes of gain and illumination
LEVELS_PER_LOG_UNIT = 40  # of the matched images, near zero
COMPRESSION_LOG_UNITS = 1.0  # large changes are compressed, so that an error of the thresholds costs little
# Costs are sums of absolute differences over a cell, in those levels.
TEXTURE_DISCOUNT = 0.4
STEP_PENALTY, JUMP_PENALTY = 40, 320
PRIOR_SLOPE, MAX_PRIOR_PLANES = 2, 4  # the previous frame's disparity breaks ties
REFINEMENT_STEPS, REFINEMENT_RADIUS, SURFACE_TOLERANCE = 2, 1, 2.0
REFINEMENT_NOISE, REFINEMENT_DAMPING = 100.0, 0.05
CONFIDENT_MARGIN = 25.0  # of the best cost under the mean cost
MAX_HELD_CONFIDENCE, MAX_HELD_EXCESS = 0.25, 4.0
CONFIDENCE_DECAY = 0.999  # per frame, where the disparity is held


def estimate_disparity(
    changes: Changes, rectification: Rectification, event_size: Size, previous: Disparity | None
) -> Disparity:
    """`previous` is the estimate of an earlier frame of the same size."""
    scale = np.divide(changes.events.shape[::-1], event_size, dtype=np.float32)
    reference = _prepare_image(changes.frames, rectification.working_positions)
    target = _prepare_image(changes.events, (rectification.sensor_positions + 0.5) * scale - 0.5)
    reference_levels, target_levels = (cv2.convertScaleAbs(image, beta=128) for image in (reference, target))
    costs = plane_sweep.compute_costs(reference_levels, target_levels, _compute_discounts(target))

    if previous is None:
        prior, prior_confidence = np.zeros((2, *costs.shape[:2]), np.float32)
    else:
        prior, prior_confidence = (_sample_nearest(field, rectification.field_positions) for field in previous[1:3])
    prior = prior / np.float32(rectification.pixel_px) + rectification.radius
    slopes = np.rint(prior_confidence * PRIOR_SLOPE + 0.51)
    total = plane_sweep.aggregate_costs(costs, prior + 0.5, slopes, MAX_PRIOR_PLANES, STEP_PENALTY, JUMP_PENALTY)
    planes, best_costs, margins = plane_sweep.select_planes(total, costs)
    occlusion = plane_sweep.find_occlusions(planes, best_costs, costs.shape[2])

    planes = cv2.medianBlur(planes, 3)
    planes = np.where(np.abs(planes - prior) < 1, prior, planes)
    for _ in range(REFINEMENT_STEPS):
        equations = plane_sweep.compute_normal_equations(reference, target, planes, REFINEMENT_NOISE)
        planes = plane_sweep.solve_within_surfaces(
            planes, equations, REFINEMENT_RADIUS, SURFACE_TOLERANCE, REFINEMENT_DAMPING
        )
    confidence = (cv2.blur(margins, (3, 3)) / np.float32(CONFIDENT_MARGIN)).clip(0, 1)

    disparity_px = _sample_within_surfaces(planes, rectification.cell_positions) - rectification.radius
    disparity_px *= np.float32(rectification.pixel_px)
    confidence, occlusion = (_sample_nearest(field, rectification.cell_positions) for field in (confidence, occlusion))
    if previous is not None:  # where nothing moves, nothing is measured, and the previous disparity fits as well as any
        excess = cv2.blur(_get_plane_costs(costs, prior) - _get_plane_costs(costs, planes), (3, 3))
        is_held = (_sample_nearest(excess, rectification.cell_positions) < MAX_HELD_EXCESS) & (
            confidence < MAX_HELD_CONFIDENCE
        )
        is_held &= previous.confidence > confidence
        disparity_px = np.where(is_held, previous.disparity_px, disparity_px)
        confidence = np.where(is_held, previous.confidence * np.float32(CONFIDENCE_DECAY), confidence)
        occlusion = np.where(is_held, previous.occlusion, occlusion)
    return Disparity(rectification.directions * disparity_px[..., None], disparity_px, confidence, occlusion)


def _prepare_image(change: np.ndarray, positions: np.ndarray) -> np.ndarray:
    change = change - cv2.blur(change, (HIGH_PASS_PX, HIGH_PASS_PX))
    change *= LEVELS_PER_LOG_UNIT / (1 + np.abs(change) * np.float32(1 / COMPRESSION_LOG_UNITS))
    return cv2.remap(change, positions, None, cv2.INTER_LINEAR)


def _compute_discounts(target: np.ndarray) -> np.ndarray:
    """A region without events matches anything better than a wrong texture does. This evens that out."""
    magnitudes = cv2.min(cv2.convertScaleAbs(target), plane_sweep.MAX_PIXEL_COST)
    sums = cv2.boxFilter(magnitudes, cv2.CV_16S, (DISPARITY_CELL_PX,) * 2, anchor=(0, 0), normalize=False)
    return (sums[::DISPARITY_CELL_PX] * np.float32(TEXTURE_DISCOUNT)).astype(np.int16)


def _get_plane_costs(costs: np.ndarray, planes: np.ndarray) -> np.ndarray:
    indices = np.rint(planes).astype(np.intp).clip(0, costs.shape[2] - 1)
    return np.take_along_axis(costs, indices[..., None], 2)[..., 0].astype(np.float32)


def _sample_nearest(field: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return cv2.remap(field, positions, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)


def _sample_within_surfaces(planes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate linearly, but not across a depth edge."""
    nearest = _sample_nearest(planes, positions)
    linear = cv2.remap(planes, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return np.where(np.abs(linear - nearest) < 0.5, linear, nearest)
