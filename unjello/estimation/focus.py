"""Estimates defocus, as the sigma of a Gaussian blur, from how the strongest edges respond at two scales.

A step edge with blur sigma has a gradient peak proportional to 1 / hypot(sigma, s) after a further blur of s. An
event sum over a short interval is such a gradient already.
"""

from collections.abc import Callable
from math import inf

import cv2
import numpy as np

from unjello.core.events import Size, accumulate_counts

EVENTS_PER_PIXEL = 0.04
_MAX_COUNT = 2  # limits hot pixels
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 1.5, 4.0
_EDGE_PERCENTILE = 99.5


def estimate_frame_blur_px(gray: np.ndarray) -> float:
    def compute_gradient(image: np.ndarray) -> np.ndarray:
        return cv2.magnitude(cv2.Sobel(image, -1, 1, 0, ksize=1), cv2.Sobel(image, -1, 0, 1, ksize=1))

    return _estimate_blur_px(gray.astype(np.float32), compute_gradient)


def estimate_event_blur_px(events: np.ndarray, sensor_size: Size) -> float:
    """`events` should be `EVENTS_PER_PIXEL` per pixel: more add motion blur, and fewer make noise look sharp."""
    signed_counts = np.zeros(sensor_size[::-1], np.float32)
    accumulate_counts(signed_counts, events, -1)
    return _estimate_blur_px(signed_counts.clip(-_MAX_COUNT, _MAX_COUNT), np.abs)


def _estimate_blur_px(image: np.ndarray, compute_response: Callable[[np.ndarray], np.ndarray]) -> float:
    fine, coarse = (
        compute_response(cv2.GaussianBlur(image, (0, 0), sigma)) for sigma in (_FINE_SIGMA_PX, _COARSE_SIGMA_PX)
    )
    is_edge = coarse >= np.percentile(coarse, _EDGE_PERCENTILE)  # chosen at the scale with less noise
    squared_ratio = (float(fine[is_edge].mean()) / (float(coarse[is_edge].mean()) + 1e-9)) ** 2
    if squared_ratio <= 1:
        return inf
    return float(np.sqrt(max((_COARSE_SIGMA_PX**2 - squared_ratio * _FINE_SIGMA_PX**2) / (squared_ratio - 1), 0)))
