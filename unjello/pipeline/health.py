"""Tracks the frame rate, latency, signal quality and correction quality of what the window shows."""

import time
from collections import deque
from enum import StrEnum
from statistics import median
from typing import NamedTuple

from unjello.core.sensor_model import LATENCY_RANGE_US
from unjello.core.source import Source
from unjello.model.adaptation.score import can_score, compute_holdout_psnr, compute_input_psnr
from unjello.model.backends.base import Backend
from unjello.pipeline.player import DisplayFrame
from unjello.pipeline.signal_metrics import SignalMetrics, measure_signal

_TIMING_SAMPLE_COUNT = 30
_STALL_TIMEOUT_S = 0.6
_SCORE_SAMPLE_COUNT, _MAX_SCORE_DROP_DB = 5, 2.0
_MAX_MOVING_PSNR_DB = 33  # between consecutive frames; above it the scene is too still to score
_MAX_POOR_FIT_COUNT = 3
_LATENCY_LIMIT_MARGIN_US = 300


class Suggestion(StrEnum):
    CALIBRATE = "The events no longer match the frames: the alignment or the clock offset has changed."
    ADAPT = "The image quality has fallen. Adapting to this scene may help."


class QualityScore(NamedTuple):
    """Of a frame that was held out and predicted from its neighbors."""

    psnr_db: float
    gain_db: float  # over the previous frame


class HealthMonitor:
    """`examine_frame` is slow, and runs on a background thread. The rest is for the window's thread."""

    def __init__(self, frame: DisplayFrame | None = None) -> None:
        self.frame = frame  # the one on the screen
        self.metrics: SignalMetrics | None = None
        self.has_trigger_pulses: bool | None = None
        self.is_scene_still = False
        self._latencies_s = deque[float](maxlen=_TIMING_SAMPLE_COUNT)
        self._display_times_s = deque[float](maxlen=_TIMING_SAMPLE_COUNT)
        self._examined_frame: DisplayFrame | None = None
        self._poor_fit_count = 0
        self.reset_quality()

    @property
    def latency_s(self) -> float | None:
        """From the last data to the screen."""
        return median(self._latencies_s) if self._latencies_s else None

    @property
    def frame_rate(self) -> float | None:
        times_s, now_s = self._display_times_s, time.perf_counter()
        if len(times_s) < 2:
            return None
        return (len(times_s) - 1) / ((now_s if now_s - times_s[-1] > _STALL_TIMEOUT_S else times_s[-1]) - times_s[0])

    @property
    def quality(self) -> QualityScore | None:
        """The median of the recent scores."""
        scores = list(self._scores)
        return QualityScore(*map(median, zip(*scores, strict=True))) if scores else None

    @property
    def suggestion(self) -> Suggestion | None:
        if self._poor_fit_count >= _MAX_POOR_FIT_COUNT:
            return Suggestion.CALIBRATE
        # Fast motion lowers only the PSNR, and slow motion only the gain. A model that does not fit lowers both.
        if len(self._scores) == _SCORE_SAMPLE_COUNT and (quality := self.quality) is not None:
            drops_db = (best_db - now_db for best_db, now_db in zip(self._best_quality, quality, strict=True))
            if min(drops_db) > _MAX_SCORE_DROP_DB:
                return Suggestion.ADAPT
        return None

    def record_display(self, frame: DisplayFrame) -> None:
        """Call it when `frame` has been painted."""
        self._display_times_s.append(time.perf_counter())
        self._latencies_s.append(self._display_times_s[-1] - frame.arrival_time_s)
        self.frame = frame

    def reset_frame_rate(self) -> None:
        self._display_times_s.clear()

    def reset_quality(self) -> None:
        """Call it after a change of model."""
        self._scores, self._best_quality = deque[QualityScore](maxlen=_SCORE_SAMPLE_COUNT), QualityScore(0, 0)

    def examine_frame(self, source: Source, backend: Backend | None) -> None:
        previous, frame = self._examined_frame, self.frame
        if frame is None or (previous and previous.request.frame is frame.request.frame):
            return
        self._examined_frame, self.metrics = frame, measure_signal(frame.request, frame.subsample_stride)
        if self.has_trigger_pulses is None or source.is_live:
            self.has_trigger_pulses = len(source.read_trigger_edges()) > 1
        if frame.is_corrected and backend is not None and backend.capabilities.uses_events:
            self._count_poor_fits(frame, previous)
            self._score_frame(frame, backend)

    def _count_poor_fits(self, frame: DisplayFrame, previous: DisplayFrame | None) -> None:
        sensor = frame.state.sensor_model
        r_squared = sensor.latest_r_squared
        if r_squared is None or (previous and previous.state.sensor_model.latest_r_squared == r_squared):
            return  # each fit counts once
        is_at_limit = sensor.latency_us > LATENCY_RANGE_US[1] - _LATENCY_LIMIT_MARGIN_US
        is_poor = is_at_limit or r_squared < max(0.5 * sensor.r_squared, 0.1)
        self._poor_fit_count = self._poor_fit_count + 1 if is_poor else 0

    def _score_frame(self, frame: DisplayFrame, backend: Backend) -> None:
        if not can_score(frame.request):
            return
        input_psnr_db = compute_input_psnr(frame.request)
        self.is_scene_still = input_psnr_db >= _MAX_MOVING_PSNR_DB
        if not self.is_scene_still:
            psnr_db = compute_holdout_psnr(backend, frame.request, frame.state)
            self._scores.append(QualityScore(psnr_db, psnr_db - input_psnr_db))
            if len(self._scores) == _SCORE_SAMPLE_COUNT and (quality := self.quality) is not None:
                self._best_quality = max(self._best_quality, quality, key=sum)
