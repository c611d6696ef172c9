"""Fits the event sensor model to the frames, while running."""

from dataclasses import replace

import cv2
import numpy as np

from unjello.core.events import accumulate_counts, select_events, slice_events
from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import (
    GOOD_FIT_R_SQUARED,
    LATENCY_RANGE_US,
    EventSensorModel,
    find_hot_pixels,
    make_log_intensity_table,
)
from unjello.ops.cpu.integration import (
    FROM_FRAME,
    FROM_NEIGHBOR,
    LOG_INTENSITY_UNIT,
    EventResponse,
    has_long_exposure,
    integrate_events,
)
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.event_gaps import find_event_gaps

_LOG_OFFSETS = np.array([0.0003, 0.002, 0.006, 0.013, 0.025, 0.05, 0.1, 0.25])
_REFRACTORY_PERIODS_US = (0, 50, 150, 400, 1000)
_GAMMA_RATIOS = (1.0, 0.7, 0.45)  # the last is a linear camera's
_SAMPLED_PIXELS = 30_000
_MIN_R_SQUARED = 0.08
_MAX_LOST_PERIODS = 0.08
_MAX_PEAK_WIDTH_US = 7500
_TYPICAL_THRESHOLD = 0.3
_MIN_RMS_CHANGE = 0.1  # log intensity; less fires too few events to judge by
_BLENDED_FIELDS = (
    "on_threshold",
    "off_threshold",
    "log_offset",
    "latency_us",
    "smoothing_gain",
    "r_squared",
    "gamma_ratio",
)


def fit_sensor_model(
    registration: EventRegistration, current: EventSensorModel, at_target: np.ndarray | None = None
) -> EventSensorModel:
    """Regress the change between two images on the events between them. Return `current` if that explains little.

    The second image is the frame's neighbors or, for a single frame, `at_target`: its gray levels at the target.
    """
    timing, hot = registration.request.timing, _find_request_hot_pixels(registration.request)
    regression = _Regression(registration, hot, at_target)
    latency_us, refractory_us = current.latency_us, current.refractory_period_us
    if current.r_squared < GOOD_FIT_R_SQUARED:
        # Flicker and vibration are periodic, so several latencies may fit; the shortest is the most likely.
        latencies_us = range(LATENCY_RANGE_US[0], LATENCY_RANGE_US[1] + 1, 1000)
        latency_us = max(latencies_us, key=lambda us: regression.score(us, 0) * (1 - abs(us) / 3 / timing.period_us))
        if at_target is None:
            refractory_us = max(_REFRACTORY_PERIODS_US, key=lambda us: regression.score(latency_us, us))
    step_us = max(250, timing.period_us / 64)
    below, center, above = (regression.score(latency_us + side * step_us, refractory_us) for side in (-1, 0, 1))
    curvature = max(2 * center - below - above, 5e-4)
    latency_us += np.clip((above - below) / (2 * curvature), -1, 1) * step_us
    # Blurred frames and sparse events leave the score flat, and then the rig's latency is the better estimate.
    prior_us = (registration.request.rig.sensor or EventSensorModel()).latency_us
    peak_width_us = step_us * np.sqrt(max(1 - center, 0) / curvature)
    latency_us = prior_us + (latency_us - prior_us) / (1 + (peak_width_us / _MAX_PEAK_WIDTH_US) ** 4)
    fit = regression.fit(float(np.clip(latency_us, *LATENCY_RANGE_US)), refractory_us)
    latest_r_squared = fit.r_squared if regression.rms_change > _MIN_RMS_CHANGE else None
    if fit.r_squared < _MIN_R_SQUARED:
        return replace(current, hot=hot, latest_r_squared=latest_r_squared)
    # A better fit has more weight, so that a still interval does not undo what was fitted during motion.
    weight = fit.r_squared**4 / (fit.r_squared**4 + current.r_squared**4)
    blended = {name: weight * getattr(fit, name) + (1 - weight) * getattr(current, name) for name in _BLENDED_FIELDS}
    return replace(fit, hot=hot, latest_r_squared=latest_r_squared, **blended)


def _find_request_hot_pixels(request: CorrectionRequest) -> np.ndarray:
    """Return those of one frame period, and those that the rig lists."""
    counts = np.zeros(request.event_size[::-1], np.float32)
    center_us, half_us = request.event_target_us, request.timing.period_us / 2
    for packet in slice_events(request.packets, center_us - half_us, center_us + half_us):
        accumulate_counts(counts, packet, 1)
    listed = (request.rig.sensor or EventSensorModel()).hot
    return np.concatenate([find_hot_pixels(counts), listed[(listed < counts.shape).all(1)]])


class _Regression:
    """Works on 2x2 blocks, which is the network's resolution, in a few pairs of the sensor's rows."""

    def __init__(self, registration: EventRegistration, hot: np.ndarray, at_target: np.ndarray | None) -> None:
        self._request = request = registration.request
        self._is_single_frame, (width, height) = at_target is not None, request.event_size
        pairs = np.arange(0, height - 1, 2 * -(-width * height // _SAMPLED_PIXELS), dtype=int)
        rows, columns = np.add.outer(pairs, np.arange(2)).ravel(), np.arange(width // 2 * 2)
        self._size, self._packets = (
            (len(columns), len(rows)),
            select_events(request.packets, (width, height), columns, rows),
        )

        def select_pixels(plane: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(plane[rows, : len(columns)])

        self._row_delay_us = select_pixels(np.broadcast_to(registration.row_delay_us, (height, width)))
        is_early, positions = (
            request.timing.first_row_us + self._row_delay_us < 0,
            select_pixels(registration.frame_positions),
        )

        def sample_frame(gray: np.ndarray) -> np.ndarray:
            return cv2.remap(gray, positions, None, cv2.INTER_LINEAR)  # 0 outside the frame

        first = sample_frame(request.frame.grey)
        if at_target is None:
            second = np.where(is_early, *(sample_frame(frame.grey) for frame in request.neighbor_frames))
        else:
            second = sample_frame(at_target)
        is_hot = np.zeros((height, width), bool)
        is_hot[tuple(hot.T)] = True
        is_invalid = select_pixels(is_hot) | (np.minimum(first, second) == 0) | (np.maximum(first, second) > 252)
        is_invalid |= self._find_lost_events(is_early)
        if (disparity := registration.disparity) is not None:
            is_ambiguous = (disparity.occlusion > 0.5) | (
                cv2.morphologyEx(disparity.disparity_px, cv2.MORPH_GRADIENT, np.ones((3, 3))) > 4
            )
            is_invalid |= sample_frame(cv2.resize(is_ambiguous.astype(np.uint8), request.frame.size)) > 0
        # Errors are weighted as gray levels, where they are visible; in log intensity the shadows would dominate.
        self._weight = (_average_blocks(first / 510 + second / 510) + 0.15) * (_average_blocks(is_invalid) == 0)
        # Each side of the target has an intercept of its own, for a change of gain between the frames.
        self._sides = np.stack([_average_blocks(is_early) > 0.5, _average_blocks(is_early) <= 0.5]) * self._weight
        self._sides /= np.linalg.norm(self._sides, axis=1, keepdims=True) + 1e-9
        tables = map(make_log_intensity_table, _LOG_OFFSETS)
        self._pixel_changes = [cv2.LUT(second, table) - cv2.LUT(first, table) for table in tables]
        self._changes = np.stack([self._center(change) for change in self._pixel_changes])
        self._totals = np.square(self._changes).sum(1) + 1e-6
        self.rms_change = np.sqrt(self._totals[len(_LOG_OFFSETS) // 2] / (self._weight @ self._weight + 1e-6))

    def score(self, latency_us: float, refractory_us: float) -> float:
        """Return r squared with equal thresholds: half the work of `fit`, and enough to compare timings."""
        counts = self._center(self._integrate(latency_us, EventResponse(1, 1, refractory_us)))
        return float(((self._changes @ counts).clip(0) ** 2 / self._totals).max() / (counts @ counts + 1))

    def fit(self, latency_us: float, refractory_us: float) -> EventSensorModel:
        on, off = (self._integrate(latency_us, EventResponse(*unit, refractory_us)) for unit in ((1, 0), (0, 1)))
        model = self._fit_thresholds(on, off, np.zeros_like(on))
        if has_long_exposure(self._request.timing):
            response = EventResponse(model.on_threshold, model.off_threshold, refractory_us)
            unbiased, models = self._integrate(latency_us, response), []
            for ratio in _GAMMA_RATIOS:
                bias = self._integrate(latency_us, response._replace(gamma_ratio=ratio)) - unbiased
                models.append(replace(self._fit_thresholds(on, off, bias), gamma_ratio=ratio))
            model = max(models, key=lambda model: model.r_squared)
        return replace(model, latency_us=latency_us, refractory_period_us=refractory_us)

    def _find_lost_events(self, is_early: np.ndarray) -> np.ndarray:
        """Return the pixels that a gap in the events affects. It would be taken for latency and high thresholds."""
        timing, lost = self._request.timing, np.zeros(is_early.shape, np.float32)
        times = (timing.first_row_us + self._row_delay_us) / timing.period_us
        gaps = np.where(is_early, timing.early_gap_us, timing.late_gap_us) / timing.period_us
        for start, end in find_event_gaps(self._request, 0):
            lost += np.abs(times.clip(start, end) - np.clip(0 if self._is_single_frame else times + gaps, start, end))
        return lost > _MAX_LOST_PERIODS

    def _fit_thresholds(self, on: np.ndarray, off: np.ndarray, bias: np.ndarray) -> EventSensorModel:
        """`bias` is the part of the frames' change that is due to averaging over the exposure."""
        counts, changes = np.stack([self._center(on), self._center(off)]), self._changes - self._center(bias)
        normal, moments = counts @ counts.T, counts @ changes.T
        thresholds = np.linalg.solve(normal + np.eye(2), moments).clip(0.02, 1.5)
        residuals = np.square(changes).sum(1) - (thresholds * (2 * moments - normal @ thresholds)).sum(0)
        r_squared = 1 - (residuals + 1e-6) / self._totals
        best = r_squared.argmax()
        # Least squares shrinks the thresholds of noisy events, which would leave a ghost of the frame in the intensity
        # estimate. They are `max_scale` times as large if all the noise is the events'; a typical size is most likely.
        max_scale = 1 / max(r_squared[best], 0.2)
        scale = np.clip(_TYPICAL_THRESHOLD / thresholds[:, best].mean(), max_scale**0.5, max_scale)
        on_threshold, off_threshold = (thresholds[:, best] * scale).tolist()
        gain = _compute_smoothing_gain(on * on_threshold + off * off_threshold, self._pixel_changes[best])
        return EventSensorModel(
            on_threshold,
            off_threshold,
            float(_LOG_OFFSETS[best]),
            smoothing_gain=gain,
            r_squared=float(r_squared[best]),
        )

    def _integrate(self, latency_us: float, response: EventResponse) -> np.ndarray:
        target_us, timing = self._request.event_target_us + latency_us, self._request.timing
        sums = integrate_events(self._packets, self._size, self._row_delay_us, target_us, timing, response)
        change = sums[..., FROM_FRAME] - (0 if self._is_single_frame else sums[..., FROM_NEIGHBOR])
        return change * np.float32(LOG_INTENSITY_UNIT)

    def _center(self, plane: np.ndarray) -> np.ndarray:
        values = _average_blocks(plane) * self._weight
        return values - self._sides @ values @ self._sides


def _compute_smoothing_gain(event_change: np.ndarray, frame_change: np.ndarray) -> float:
    """Dead pixels, sparse events and slight misalignment all make a pixel's neighbors as informative as itself."""
    smoothed = cv2.sepFilter2D(event_change, -1, np.array([0.25, 0.5, 0.25]), np.ones(1))  # the rows are not adjacent
    sharp_fit, smooth_fit = (
        np.vdot(x, frame_change) ** 2 / (np.vdot(x, x) + 1e-6) + 1e-6 for x in (event_change, smoothed)
    )
    return float(np.clip(smooth_fit / sharp_fit - 1, 0, 1))


def _average_blocks(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane.astype(np.float32), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA).ravel()
