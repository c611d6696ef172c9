"""Searches for the initial alignment, at any mirroring, rotation, scale and shift."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
import scipy

from unjello.calibration.clip import CalibrationClip
from unjello.calibration.estimate import CORNERS, Estimate
from unjello.calibration.event_samples import CumulativeEventGrid
from unjello.core.alignment import Alignment, get_corner_pixels, make_pixel_grid, to_points
from unjello.core.sensor_model import EventSensorModel, make_log_intensity_table

_SIDE_PX, _CANVAS_PX = 72, 144
_PAIR_COUNT = 10
_PREFERRED_TRAVEL = 0.02
_SCALES = np.geomspace(0.3, 3, 33)  # the sensor's diagonal over the frame's
_MIN_SERIES_LENGTH = 10  # frame pairs; shorter time series match by chance
_SERIES_DELAYS = (-0.3, 0, 0.3)  # frame periods, for the unknown readout
_SERIES_TOLERANCE = 0.06  # of the frame's longer side, for parallax and distortion
_MIN_INLIER_FRACTION = 0.1


class SeriesMatch(NamedTuple):
    inlier_fraction: float
    estimate: Estimate  # its score is the inliers' mean correlation times `inlier_fraction`


def match_time_series(clip: CalibrationClip, estimate: Estimate, grid: CumulativeEventGrid) -> SeriesMatch | None:
    """Match each event cell to the frame cell that changes most alike over time, and fit a similarity by RANSAC.

    Cells match independently, so parallax does not weaken the result.
    """
    pairs = _find_covered_pairs(estimate, grid)
    if len(pairs) < _MIN_SERIES_LENGTH:
        return None

    def compute_series(changes: np.ndarray) -> np.ndarray:
        features = np.stack([_compute_features(change) for change in changes - changes.mean(0)])
        return features / (np.linalg.norm(features, axis=0) + np.float32(0.2 * np.sqrt(len(pairs))))

    frame_series = compute_series(_compute_frame_changes(clip, pairs))
    size = frame_series.shape[:0:-1]
    correlations = np.float32(-1)
    for delay in _SERIES_DELAYS:
        series = compute_series(_compute_event_changes(estimate, grid, delay * clip.period_us)[pairs])[:, ::2, ::2]
        correlations = np.maximum(correlations, series.reshape(len(pairs), -1).T @ frame_series.reshape(len(pairs), -1))
    pixels = grid.pixels.reshape(*grid.shape, 2)[::2, ::2].reshape(-1, 2)
    positions = (make_pixel_grid(size).reshape(-1, 2)[correlations.argmax(1)] + 0.5) * clip.frame_size / size - 0.5
    peaks = correlations.max(1)
    is_strong = peaks >= np.median(peaks)
    fits = []
    for mirror in ([1, 1], [-1, 1]):
        affine, is_inlier = cv2.estimateAffinePartial2D(
            pixels[is_strong] * mirror,
            positions[is_strong],
            ransacReprojThreshold=_SERIES_TOLERANCE * max(clip.frame_size),
        )
        if affine is None:
            continue
        scale = np.hypot(*affine[0, :2]) * np.hypot(*estimate.event_size) / np.hypot(*clip.frame_size)
        if _SCALES[0] < scale < _SCALES[-1] and is_inlier.mean() > _MIN_INLIER_FRACTION:
            corners = get_corner_pixels(estimate.event_size) * mirror @ affine[:, :2].T + affine[:, 2]
            aligned = estimate.with_parameters(CORNERS, corners.ravel())
            score = float((is_inlier.ravel() * peaks[is_strong]).mean())
            fits.append(SeriesMatch(float(is_inlier.mean()), replace(aligned, score=score)))
    return max(fits, key=lambda fit: fit.estimate.score, default=None)


def search_alignments(
    clip: CalibrationClip, estimate: Estimate, grid: CumulativeEventGrid, rolls: tuple[float, ...], count: int
) -> list[Alignment]:
    """Return the `count` best distinct similarity transforms, by cross-correlating a few frame pairs' changes."""
    covered = _find_covered_pairs(estimate, grid)
    if not len(covered):
        return []
    costs = np.abs(np.log([motion.travel / _PREFERRED_TRAVEL + 1e-3 for motion in clip.motions]))
    pairs = [group[costs[group].argmin()] for group in np.array_split(covered, min(_PAIR_COUNT, len(covered)))]
    frame_features = [_compute_features(change) for change in _compute_frame_changes(clip, pairs)]
    size, canvas = frame_features[0].shape[::-1], (_CANVAS_PX, _CANVAS_PX)
    frame_spectra = scipy.fft.rfft2(np.stack([*frame_features, np.ones(size[::-1], np.float32)]), canvas).conj()
    changes = _compute_event_changes(estimate, grid)
    changes = (changes - changes.mean(0) * (len(changes) > 8))[pairs]  # removes hot pixels
    corner_cells = (get_corner_pixels(estimate.event_size) + 0.5) / grid.cell_px - 0.5

    candidates, center = [], (np.array(grid.shape[::-1]) - 1) / 2
    for scale in _SCALES:
        px_per_cell = scale * np.hypot(size[0], size[1]) / np.hypot(*grid.shape)
        planes = [_compute_features(change, 1 / px_per_cell) for change in changes] + [np.ones(grid.shape, np.float32)]
        for mirror, quarter_turns, roll in product((1, -1), range(4), rolls):
            angle = quarter_turns * np.pi / 2 + roll
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            linear = rotation * [mirror, 1] * px_per_cell
            affine = np.column_stack([linear, _CANVAS_PX / 2 - linear @ center])
            spectra = (
                scipy.fft.rfft2(np.stack([cv2.warpAffine(plane, affine, canvas) for plane in planes])) * frame_spectra
            )
            correlation, overlap = scipy.fft.irfft2(np.stack([spectra[:-1].sum(0), spectra[-1]]), canvas)
            scores = correlation / np.sqrt(np.maximum(overlap, 0.6 * overlap.max())) / max(px_per_cell, 1) ** 0.5
            y, x = np.unravel_index(scores.argmax(), canvas)
            # The frame's origin is at (x, y) of the canvas, modulo its size.
            origin = (np.array([x, y]) + np.divide(size, 2)) % _CANVAS_PX - np.divide(size, 2)
            corners = (corner_cells @ linear.T + affine[:, 2] - origin + 0.5) * np.divide(clip.frame_size, size) - 0.5
            candidates.append((float(scores[y, x]), corners))
    distinct, min_distance_px = list[np.ndarray](), 0.1 * max(clip.frame_size)
    for _, corners in sorted(candidates, key=lambda candidate: -candidate[0]):
        if len(distinct) < count and all(np.abs(corners - other).mean() > min_distance_px for other in distinct):
            distinct.append(corners)
    return [Alignment(to_points(corners)) for corners in distinct]


def _find_covered_pairs(estimate: Estimate, grid: CumulativeEventGrid) -> np.ndarray:
    """Return the indices of the frame pairs that have events."""
    times_us = estimate.times_us + (estimate.base_us - grid.start_us)
    return np.flatnonzero((times_us[:-1] >= grid.span_us[0]) & (times_us[1:] <= grid.span_us[1]))


def _compute_frame_changes(clip: CalibrationClip, pairs: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the (len(pairs), h, w) changes in log intensity, with a longer side of _SIDE_PX."""
    size = [max(round(side * _SIDE_PX / max(clip.frame_size)), 4) for side in clip.frame_size]
    table = make_log_intensity_table(EventSensorModel.log_offset)
    images = {
        index: cv2.resize(cv2.LUT(clip.frames[index].image, table), size, interpolation=cv2.INTER_AREA)
        for index in {*pairs, *np.add(pairs, 1)}
    }
    return np.stack([images[index + 1] - images[index] for index in pairs])


def _compute_event_changes(estimate: Estimate, grid: CumulativeEventGrid, delay_us: float = 0) -> np.ndarray:
    """Return the (K - 1, h, w) event sums between consecutive frames, without a readout."""
    times_us = estimate.times_us + (estimate.base_us - grid.start_us + delay_us)
    return np.diff(grid.sample(times_us[:, None])[0], axis=0).reshape(-1, *grid.shape)


def _compute_features(change: np.ndarray, unit_px: float = 1) -> np.ndarray:
    """Band-pass filter `change`, and compress its amplitude."""
    band = cv2.GaussianBlur(change, (0, 0), max(0.9 * unit_px, 0.4)) - cv2.GaussianBlur(change, (0, 0), 4 * unit_px)
    return np.tanh(band / (band.std() + np.float32(1e-6)))
