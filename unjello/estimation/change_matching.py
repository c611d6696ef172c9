"""Two-dimensional block matching between stacks of log-intensity changes, as two cameras measured them."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_DESCRIPTOR_LENGTH = 300  # the window grows until it holds about this many values
_MAX_WINDOW_RADIUS = 3
_NOISE_FLOOR = 0.05  # of the mean descriptor energy; keeps textureless windows from correlating by chance
_REFINEMENT_RADIUS_PX = 5
_REFINEMENT_ITERATIONS = 3


class Matches(NamedTuple):
    positions: np.ndarray  # (N, 2): [x, y] in the reference stack
    offsets: np.ndarray  # (N, 2): to the same point in the target stack
    correlations: np.ndarray  # (N,)

    def select(self, mask: np.ndarray) -> "Matches":
        return Matches(*(values[mask] for values in self))


def match_changes(reference: np.ndarray, target: np.ndarray, max_offset: float, stride: int) -> Matches:
    """Match every `stride`-th pixel of `reference` within `max_offset` pixels, by normalized cross-correlation.

    Both stacks are (K, h, w) float32, and small: the cost is quadratic in h * w. Matches are in row-major order.
    """
    count, height, width = reference.shape
    radius = int(np.clip(round((np.sqrt(_DESCRIPTOR_LENGTH / count) - 1) / 2), 1, _MAX_WINDOW_RADIUS))
    queries, candidates = _compute_descriptors(reference, radius, stride), _compute_descriptors(target, radius, 1)
    columns, rows = np.arange(0, width, stride), np.arange(0, height, stride)
    is_out_of_range = np.abs(np.arange(width) - columns[:, None]) > max_offset
    matches = []
    for row, row_queries in zip(rows, queries, strict=True):
        top = max(row - int(max_offset), 0)
        band = candidates[top : row + int(max_offset) + 1]
        scores = (row_queries @ band.reshape(-1, band.shape[2]).T).reshape(len(columns), -1, width)
        y, x = np.divmod((scores - 2 * is_out_of_range[:, None]).reshape(len(columns), -1).argmax(1), width)
        scores, index = np.pad(scores, ((0, 0), (1, 1), (1, 1)), "reflect"), np.arange(len(columns))
        peak = scores[index, y + 1, x + 1]
        dx = x + _interpolate_peak(scores[index, y + 1, x], peak, scores[index, y + 1, x + 2]) - columns
        dy = y + _interpolate_peak(scores[index, y, x + 1], peak, scores[index, y + 2, x + 1]) + top - row
        matches.append(np.column_stack([columns, np.full(len(columns), row), dx, dy, peak]))
    table = np.concatenate(matches)
    return Matches(table[:, :2], table[:, 2:4], table[:, 4])


def refine_matches(reference: np.ndarray, target: np.ndarray, matches: Matches) -> Matches:
    """Refine offsets that are within about a pixel, by Lucas-Kanade iterations with a gain and bias per window."""
    steps = np.arange(-_REFINEMENT_RADIUS_PX, _REFINEMENT_RADIUS_PX + 1)
    windows = matches.positions[:, None] + np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    template = _sample_windows(reference, windows)
    norm = np.linalg.norm(template, axis=1, keepdims=True) + 1e-6
    gradients = np.stack([_sample_windows(np.gradient(reference, axis=axis), windows) for axis in (2, 1)], 1)
    gradients /= norm[..., None]
    template, offsets = template / norm, matches.offsets
    inverse_hessians = np.linalg.inv(gradients @ gradients.transpose(0, 2, 1) + 1e-4 * np.eye(2))
    for _ in range(_REFINEMENT_ITERATIONS):
        samples = _sample_windows(target, windows + offsets[:, None])
        samples /= np.linalg.norm(samples, axis=1, keepdims=True) + 1e-6
        correlations = (template * samples).sum(1)
        residuals = template - samples / np.maximum(correlations, 0.5)[:, None]
        offsets = offsets + (inverse_hessians @ (gradients @ residuals[..., None]))[..., 0].clip(-1, 1)
    return Matches(matches.positions, offsets, correlations)


def _compute_descriptors(stack: np.ndarray, radius: int, stride: int) -> np.ndarray:
    """Return (h / stride, w / stride, D): each pixel's high-pass filtered window, with about unit length."""
    filtered = np.stack([plane - cv2.GaussianBlur(plane, (0, 0), 4) for plane in stack], -1)
    padded = np.pad(filtered, ((radius, radius), (radius, radius), (0, 0)))
    windows = sliding_window_view(padded, (2 * radius + 1,) * 2, (0, 1))[::stride, ::stride]
    descriptors = windows.transpose(0, 1, 3, 4, 2).reshape(*windows.shape[:2], -1)
    energy = np.einsum("yxd,yxd->yx", descriptors, descriptors)[..., None]
    return descriptors / np.sqrt(energy + np.float32(_NOISE_FLOOR * np.median(energy) + 1e-9))


def _interpolate_peak(before: np.ndarray, peak: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the vertex of the parabola through three samples, relative to the middle one."""
    return ((after - before) / (2 * np.maximum(2 * peak - before - after, 1e-6))).clip(-0.5, 0.5)


def _sample_windows(stack: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return (N, K * P) for (N, P, 2) positions, with each plane's window mean subtracted."""
    positions = windows.astype(np.float32)
    samples = np.stack(
        [cv2.remap(plane, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for plane in stack], 1
    )
    return (samples - samples.mean(2, keepdims=True)).reshape(len(windows), -1)
