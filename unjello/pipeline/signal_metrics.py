"""Measures the signal quality of one request: event rate, saturation, flicker, clipping and focus."""

from dataclasses import dataclass

import cv2
import numpy as np

from unjello.core.events import accumulate_counts, slice_events
from unjello.core.request import CorrectionRequest

_FLICKER_FREQUENCIES_HZ = (100, 120)
_MIN_FLICKER_DEPTH, _MIN_FLICKER_SPAN_US = 0.2, 25_000
_FLICKER_SAMPLE_RANGE = (500, 20_000)  # events
_MIN_BUSY_ROW_EVENTS = 60  # per frame period; between rows with fewer, an empty row is no sign of saturation
_FOCUS_WINDOW_US = 3000


@dataclass(frozen=True)
class SignalMetrics:
    events_per_s: float
    empty_row_fraction: float  # a saturated sensor leaves rows empty between busy ones
    flicker_hz: int | None
    clipped_fraction: float  # of the frame's pixels
    frame_focus: float  # both peak at the best focus, and cannot be compared between scenes
    event_focus: float


def measure_signal(request: CorrectionRequest, subsample_stride: int = 1) -> SignalMetrics:
    center_us, period_us = request.event_target_us, request.timing.period_us
    packets = slice_events(request.packets, center_us - period_us / 2, center_us + period_us / 2)
    counts, signed_counts = np.zeros((2, *request.event_size[::-1]), np.float32)
    for packet in packets:
        accumulate_counts(counts, packet, 1)
    for packet in slice_events(packets, center_us - _FOCUS_WINDOW_US / 2, center_us + _FOCUS_WINDOW_US / 2):
        accumulate_counts(signed_counts, packet, -1)
    row_counts, gray = counts.sum(1, keepdims=True), request.frame.grey
    closed_counts = cv2.morphologyEx(row_counts, cv2.MORPH_CLOSE, np.ones((15, 1), np.uint8))
    return SignalMetrics(
        float(row_counts.sum() * subsample_stride**2 * 1e6 / period_us),
        float(((row_counts == 0) & (closed_counts > _MIN_BUSY_ROW_EVENTS)).mean()),
        _detect_flicker_hz(request),
        float((gray[::4, ::4] > 252).mean()),
        _measure_focus(gray.astype(np.float32)),
        _measure_focus(signed_counts),
    )


def _detect_flicker_hz(request: CorrectionRequest) -> int | None:
    """Motion fires ON and OFF events at the same time; a flickering lamp alternates them."""
    if not request.packets:
        return None
    stride = max(sum(map(len, request.packets)) // _FLICKER_SAMPLE_RANGE[1], 1)
    times_us, is_on = (np.concatenate([packet[name][::stride] for packet in request.packets]) for name in ("t", "on"))
    times_us = times_us - times_us[0]
    if len(times_us) < _FLICKER_SAMPLE_RANGE[0] or times_us[-1] < _MIN_FLICKER_SPAN_US:
        return None
    signs = np.where(is_on, 1.0, -1.0)
    signs -= signs.mean()
    depths = {hz: abs(np.mean(signs * np.exp(2e-6j * np.pi * hz * times_us))) for hz in _FLICKER_FREQUENCIES_HZ}
    return max(depths, key=depths.__getitem__) if max(depths.values()) > _MIN_FLICKER_DEPTH else None


def _measure_focus(image: np.ndarray) -> float:
    """Return the ratio of two spatial frequency bands, from 0 to 1. The highest band is mostly noise, and unused."""
    fine, medium, coarse = (cv2.GaussianBlur(image, (0, 0), sigma) for sigma in (0.7, 1.4, 4))
    return min(float(cv2.norm(fine, medium) / (cv2.norm(medium, coarse) + 1e-3)) / 1.3, 1)
