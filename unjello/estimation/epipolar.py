"""Estimates the epipole of a side-by-side rig from the parallax that remains after the static alignment."""

from collections.abc import Sequence

import cv2
import numpy as np

from unjello.core.rig import Epipole, normalize_epipole, normalize_positions
from unjello.estimation.change_matching import Matches, match_changes, refine_matches
from unjello.ops.rectification import MAX_DISPARITY

_MATCHING_SIDE_PX = 80
_MATCHING_STRIDE = 3
_MIN_CORRELATION = 0.6
_MIN_DISPLACED_COUNT, _MIN_DISPLACED_FRACTION = 12, 0.04
_MIN_INLIER_FRACTION = 0.7  # of the displaced matches
_MIN_PARALLAX_PX = 0.8  # of the images given to `estimate_epipole`
_MAX_ANGLE_ERROR = 0.1  # radians between an inlier's offset and its epipolar line
_ELEVATION_PRIOR = 0.3  # where the matches do not constrain ez, the baseline is parallel to the image plane


def estimate_epipole(frame_changes: Sequence[np.ndarray], event_changes: Sequence[np.ndarray]) -> Epipole | None:
    """Return the epipole, or None if there is no significant parallax.

    Each element is the (h, w) float32 log-intensity change between two frames, as measured by the frames and by the
    statically aligned events. Under constant velocity a timing error looks like parallax, so the pairs should differ
    in their motion.
    """
    pyramid = [(np.stack(frame_changes), np.stack(event_changes))]
    while max(pyramid[-1][0].shape[1:]) > 1.5 * _MATCHING_SIDE_PX:
        frames, events = (np.stack([cv2.pyrDown(plane) for plane in stack]) for stack in pyramid[-1])
        pyramid.append((frames, events))
    matches = match_changes(*pyramid[-1], MAX_DISPARITY * pyramid[-1][0].shape[2], _MATCHING_STRIDE)
    for level, (frames, events) in enumerate(reversed(pyramid)):
        matches = matches.select(matches.correlations > 0.8 * _MIN_CORRELATION)
        if len(matches.positions) < _MIN_DISPLACED_COUNT:
            return None
        if level:
            matches = Matches(2 * matches.positions, 2 * matches.offsets, matches.correlations)
        if level or len(pyramid) == 1:
            matches = refine_matches(frames, events, matches)
    matches, (height, width) = matches.select(matches.correlations > _MIN_CORRELATION), frame_changes[0].shape
    positions, offsets = normalize_positions(matches.positions, (width, height)), matches.offsets / width
    epipole = fit_epipole(positions, offsets, _MIN_PARALLAX_PX / 4 / width)
    return epipole if has_parallax(epipole, positions, offsets, _MIN_PARALLAX_PX / width) else None


def fit_epipole(positions: np.ndarray, offsets: np.ndarray, noise: float) -> Epipole:
    """Minimize a Cauchy loss of the offsets across their epipolar lines, by a coarse-to-fine grid search.

    `positions` (N, 2) are in the epipole's coordinates; `offsets` (N, 2) and their `noise` are in frame widths.
    """
    azimuth, elevation, step = 0.0, 0.0, np.pi / 24
    steps = np.arange(-12, 13)
    for _ in range(5):
        grids = np.meshgrid(azimuth + step * steps, np.clip(elevation + step * steps, -1.55, 1.55))
        azimuths, elevations = (grid.ravel() for grid in grids)
        candidates = np.column_stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)])
        across = decompose_offsets(candidates[:, None], positions, offsets)[1]
        scale = np.maximum(noise, step / 2 * np.linalg.norm(offsets, axis=1))  # widens each basin to the grid step
        best = (np.log1p(np.square(across / scale)).sum(1) + np.square(elevations / _ELEVATION_PRIOR)).argmin()
        azimuth, elevation, step, steps = azimuths[best], elevations[best], step / 3, np.arange(-5, 6)
    return orient_epipole(candidates[best])


def orient_epipole(vector: np.ndarray) -> Epipole:
    """Normalize a homogeneous epipole, whose sign is arbitrary, so that the larger of ex and ey is positive."""
    return normalize_epipole(vector * np.sign(vector[np.abs(vector[:2]).argmax()]))


def decompose_offsets(
    epipole: Epipole | np.ndarray, positions: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components of `offsets` along and across the epipolar lines at `positions`."""
    vector = np.asarray(epipole)
    x, y = (vector[..., axis] - vector[..., 2] * positions[:, axis] for axis in (0, 1))
    length = np.hypot(x, y) + 1e-9
    return (x * offsets[:, 0] + y * offsets[:, 1]) / length, (x * offsets[:, 1] - y * offsets[:, 0]) / length


def has_parallax(epipole: Epipole, positions: np.ndarray, offsets: np.ndarray, min_parallax: float) -> bool:
    """Whether enough offsets exceed `min_parallax`, and most of those lie on their epipolar lines.

    Larger thresholds are tried too, so that small errors of the lens model do not hide a large parallax.
    """
    along, across = np.abs(decompose_offsets(epipole, positions, offsets))
    thresholds = min_parallax * np.array([[1], [2], [4], [8]])
    is_displaced = np.hypot(along, across) > thresholds
    inlier_counts = (is_displaced & (across < thresholds / 4 + _MAX_ANGLE_ERROR * along)).sum(1)
    min_count = max(_MIN_DISPLACED_COUNT, _MIN_DISPLACED_FRACTION * len(offsets))
    return bool((inlier_counts >= np.maximum(min_count, _MIN_INLIER_FRACTION * is_displaced.sum(1))).any())
