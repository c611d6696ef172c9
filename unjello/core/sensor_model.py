"""The photometric model of an event sensor."""

from dataclasses import dataclass, field

import cv2
import numpy as np

GAMMA = 2.2  # assumed of the frames; another gamma rescales the thresholds, and `gamma_ratio`
LATENCY_RANGE_US = (-2000, 7000)
GOOD_FIT_R_SQUARED = 0.3  # a fit this good has found the latency, which later fits only refine


@dataclass(frozen=True, eq=False)
class EventSensorModel:
    on_threshold: float = 0.27  # contrast thresholds, in log intensity
    off_threshold: float = 0.27
    log_offset: float = 0.025  # the intensity below which the response stops being logarithmic
    latency_us: float = 0.0
    refractory_period_us: float = 0.0
    smoothing_gain: float = 0.0  # the relative gain in r_squared from smoothing the events: 0 for a clean sensor
    r_squared: float = 0.0  # the fraction of the frames' change that the events explain; 0 before any fit
    latest_r_squared: float | None = None  # the same for the last fit alone; None if the frames hardly changed
    gamma_ratio: float = 1.0  # the frames' true gamma over GAMMA; it shows only in how a long exposure averages
    hot: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.intp))  # hot pixels, as rows of [y, x]


def make_log_intensity_table(log_offset: float) -> np.ndarray:
    """Return the sensor's log intensity for each 8-bit gray level."""
    return np.log((np.arange(256) / 255) ** GAMMA + log_offset).astype(np.float32)


def find_hot_pixels(counts: np.ndarray) -> np.ndarray:
    """Return rows of [y, x]: the pixels that fire far more often than all eight of their neighbors."""
    ring = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
    return np.argwhere(counts > 2 * cv2.dilate(counts, ring) + 5)
