"""Checks on a few frames that the events agree with them under a rig, and diagnoses a rig that is clearly wrong.

A low score alone proves nothing: noise, blur, parallax and a real sensor's response all lower it. A rig is wrong only
if a specific alternative explains the same frames much better.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from unjello.calibration.clip import CalibrationClip, read_calibration_clip
from unjello.calibration.estimate import (
    CORNERS,
    OFFSET,
    PARAMETER_COUNT,
    READOUTS,
    Estimate,
    to_shutter,
    to_signed_readouts_ms,
)
from unjello.calibration.event_samples import CumulativeEventGrid
from unjello.calibration.frame_samples import FrameSamples
from unjello.calibration.parallax import BlockDisparities
from unjello.calibration.photometric import PhotometricModel
from unjello.calibration.refine import match_and_refine
from unjello.calibration.timing_search import TimingScores
from unjello.core.rig import Rig, normalize_positions
from unjello.core.sensor_model import LATENCY_RANGE_US
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.estimation.change_matching import match_changes
from unjello.estimation.epipolar import decompose_offsets
from unjello.ops.rectification import MAX_DISPARITY

GOOD_SCORE = 0.6
_CONCLUSIVE_SCORE = 0.9  # at the static alignment; no alternative is tried above it
_MAX_MIRRORED_SCORE = 0.8  # that mirrored or inverted events reach by chance
_MIN_PAIR_COUNT, _MAX_FRAME_COUNT = 2, 8
_CLIP_POSITIONS = (0, 0.5, 0.25, 0.75)  # fractions of the recording, tried in order until one has motion
_MIN_ACTIVITY = 0.002
_MAX_UNEXPLAINED_RATIO = 0.65  # of an alternative's unexplained variance to the rig's
_MIN_READOUT_ERROR, _MIN_READOUT_ERROR_PERIODS = 0.3, 0.15  # of the longer readout, and of the frame period
_MIN_FIT_R_SQUARED, _MAX_FIT_UNEXPLAINED_RATIO, _MIN_READOUT_ERROR_SIGMAS = 0.7, 0.92, 4
_MATCHED_SCORE_TOLERANCE = 0.01  # an alternative that scores this much lower may still fit better
_MATCHING_STRIDE = 4
_EPIPOLAR_TOLERANCE_CELLS = 0.8
_CORNER_ORDERS = {
    "mirrored left to right": [1, 0, 3, 2],
    "mirrored top to bottom": [3, 2, 1, 0],
    "rotated by 180 degrees": [2, 3, 0, 1],
}
_REMEDY = "Calibrate this recording, which happens automatically without `rig`, `readout_ms` or a rig file beside it."


class Agreement(NamedTuple):
    score: float | None  # the correlation of frame and event changes, allowing for parallax; None without motion
    problem: str | None = None  # the likely cause and its remedy, if the rig is clearly wrong


class _Scores(NamedTuple):
    static: float  # at the static alignment
    matched: float  # at each window's best disparity


def measure_agreement(source: Source, rig: Rig) -> Agreement:
    """`source` must be finite, and `rig` must have its sizes."""
    if (clip := _find_moving_clip(source)) is None:
        return Agreement(None)
    first_us, shutter, period_us = clip.frames[0].stamp_us, rig.shutter, round(clip.period_us)
    base_us = first_us + rig.compute_offset_us(first_us)
    stated = Estimate(np.zeros(PARAMETER_COUNT), clip.frame_size, source.event_size, clip.mid_exposures_us, base_us)
    stated = stated.with_alignment(rig.get_alignment(source.event_size))
    stated = stated.with_parameters(READOUTS, to_signed_readouts_ms(shutter))
    end_us = base_us + round(stated.times_us[-1] + max(shutter.readout_us, period_us)) + period_us
    grid = CumulativeEventGrid(source, base_us - period_us, end_us)
    if grid.span_us[1] - grid.span_us[0] < period_us:
        return Agreement(None)
    scorer = _Scorer(rig, FrameSamples(clip, grid.cell_px * stated.scale), grid)
    # The running correction follows the sensor's latency, and trigger pulses up to half a period away.
    delays_us = (
        np.linspace(-period_us / 2, period_us / 2, 9) if rig.clock.pulse_edge else np.linspace(*LATENCY_RANGE_US, 5)
    )
    delayed = (stated.with_parameters(OFFSET, (shutter.readout_us / 2 + delay_us) / 1e3) for delay_us in delays_us)
    best = max(delayed, key=scorer.compute_global_correlation)
    # Parallax can bias that choice of the delay, so no delay is tried too.
    candidates = best, stated.with_parameters(OFFSET, shutter.readout_us / 2e3)
    scores, stated = max(((scorer.compute_scores(each), each) for each in candidates), key=lambda pair: pair[0].matched)
    if scores.static > _CONCLUSIVE_SCORE:
        return Agreement(max(scores))
    problems = [*_list_timing_problems(scorer, stated, scores), *_list_sensor_problems(scorer, stated, scores)]
    return Agreement(max(scores), max(problems, default=(0, None))[1])


@dataclass
class _Scorer:
    rig: Rig
    frames: FrameSamples
    grid: CumulativeEventGrid

    def compute_global_correlation(self, estimate: Estimate) -> float:
        first, second = (changes - changes.mean((1, 2), keepdims=True) for changes in self._sample_changes(estimate))
        return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))

    def compute_scores(self, estimate: Estimate, polarity: int = 1) -> _Scores:
        """Average the windows' correlations, weighted by how much the frames change in them."""
        (frame_changes, event_changes), grid = self._sample_changes(estimate), self.grid
        weights = grid.pool(np.square(frame_changes).sum(0).ravel(), 2).reshape(grid.shape)
        weights = weights[::_MATCHING_STRIDE, ::_MATCHING_STRIDE].ravel() + 1e-12
        cell_px = grid.cell_px * estimate.scale
        static, matches = (
            match_changes(frame_changes, polarity * event_changes, max_offset, _MATCHING_STRIDE)
            for max_offset in (0, MAX_DISPARITY * estimate.frame_size[0] / cell_px)
        )
        correlations = matches.correlations
        if self.rig.epipole:  # offsets across the epipolar lines are not parallax
            cells = matches.positions, matches.positions + matches.offsets
            start, end = (estimate.map_to_frame((each + 0.5) * grid.cell_px - 0.5) for each in cells)
            across_px = decompose_offsets(
                self.rig.epipole, normalize_positions(start, estimate.frame_size), end - start
            )[1]
            correlations = correlations / (1 + (across_px / cell_px / _EPIPOLAR_TOLERANCE_CELLS) ** 4)
            correlations = np.maximum(correlations, static.correlations)
        return _Scores(*(float(np.average(each, weights=weights)) for each in (static.correlations, correlations)))

    def fit_timing(self, estimate: Estimate, is_readout_free: bool) -> tuple[Estimate, float]:
        """Fit the offset, with a free disparity per block. Return the result and its explained variance."""
        model = PhotometricModel(self.grid, self.frames, self.frames.clip.period_us / 16)
        is_free = np.arange(PARAMETER_COUNT) == OFFSET
        is_free[READOUTS] = is_readout_free & (estimate.parameters[READOUTS] != 0)
        disparities = BlockDisparities(model, estimate, self.rig.epipole, is_alignment_known=False)
        return match_and_refine(model, self.grid, estimate, is_free, disparities), disparities.high_r_squared

    def _sample_changes(self, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
        """Return the (K - 1, h, w) changes of the frames and of the events, zero where either has no data."""
        grid, positions = self.grid, estimate.map_to_frame(self.grid.pixels)
        times_us = estimate.compute_event_times_us(positions, grid.start_us)
        is_valid = (times_us[:-1] >= grid.span_us[0]) & (times_us[1:] <= grid.span_us[1])
        is_valid &= self.frames.is_inside(positions)
        frame_changes, event_changes = (
            grid.pool(np.diff(values, axis=0) * is_valid, 0.7).reshape(-1, *grid.shape)
            for values in (self.frames.sample(positions), grid.sample(times_us)[0])
        )
        return frame_changes, event_changes


def _find_moving_clip(source: Source) -> CalibrationClip | None:
    if not source.has_events or (span_us := source.get_frame_span_us()) is None:
        return None
    for position in _CLIP_POSITIONS:
        clip = read_calibration_clip(source, span_us[0] + round(position * (span_us[1] - span_us[0])), _MAX_FRAME_COUNT)
        if sum(motion.activity > _MIN_ACTIVITY for motion in clip.motions) >= max(
            _MIN_PAIR_COUNT, len(clip.motions) / 2
        ):
            return clip
    return None


def _list_timing_problems(scorer: _Scorer, stated: Estimate, scores: _Scores) -> Iterator[tuple[float, str]]:
    """Yield the score and the error message of each offset or readout that is much better than the stated one."""
    shutter, period_ms = scorer.rig.shutter, scorer.frames.clip.period_us / 1e3
    readouts_ms = stated.parameters[READOUTS]
    centered = stated.with_parameters(OFFSET, min(stated.parameters[OFFSET], period_ms / 2))
    timing_scores = TimingScores(centered, scorer.frames, scorer.grid)
    retimed = timing_scores.find_best_estimate(to_signed_readouts_ms(shutter))
    retimed_scores = scorer.compute_scores(retimed)
    # Parallax biases the searches, which assume the static alignment, so the usual mistakes are also tried explicitly.
    nominal = stated.with_parameters(OFFSET, shutter.readout_us / 2e3)
    offset_scores = {retimed.parameters[OFFSET] - nominal.parameters[OFFSET]: retimed_scores}
    for error_ms in (-period_ms, period_ms) if scorer.rig.epipole else ():
        offset_scores[error_ms] = scorer.compute_scores(
            nominal.with_parameters(OFFSET, nominal.parameters[OFFSET] + error_ms)
        )
    for error_ms, other in offset_scores.items():
        if _is_much_better(other.matched, scores.matched):
            yield other.matched, f"The clock offset seems to be wrong by roughly {error_ms:.0f} ms. {_REMEDY}"

    alternatives = [timing_scores.find_best_estimate(), nominal.with_parameters(READOUTS, -readouts_ms)]
    half_ms, double_ms = shutter.readout_us / 2e3, min(shutter.readout_us / 500, period_ms)
    for readout_ms in (0.4 * period_ms, 0.8 * period_ms, half_ms, double_ms) if shutter.readout_us else ():
        scaled = stated.with_parameters(READOUTS, np.sign(readouts_ms) * readout_ms)
        alternatives.append(scaled.with_parameters(OFFSET, readout_ms / 2))
    best, best_score = None, scores.matched - _MATCHED_SCORE_TOLERANCE
    for estimate in alternatives:
        if not _has_distinct_readout(estimate, stated, period_ms):
            continue
        other = scorer.compute_scores(estimate)
        # Under constant velocity a wrong readout looks like parallax, so only the static score reveals it. That
        # score counts if no parallax is known, and the alternative needs none.
        is_planar = scorer.rig.epipole is None and other.static > other.matched - 0.03
        if _is_much_better(other.matched, scores.matched) or (
            is_planar and _is_much_better(other.static, max(scores.static, retimed_scores.static))
        ):
            yield other.matched, _format_readout_problem(estimate, shutter)
        if other.matched > best_score:
            best, best_score = estimate, other.matched
    if best and (fitted := _confirm_readout(scorer, stated, best)):
        yield best_score, _format_readout_problem(fitted, shutter)


def _confirm_readout(scorer: _Scorer, stated: Estimate, alternative: Estimate) -> Estimate | None:
    """Return the readout that a fit from `alternative` reaches, if it is clearly better than the stated one.

    Depth edges dominate the matched scores, and hide the difference. The fits leave them out.
    """
    fitted, r_squared = scorer.fit_timing(alternative, is_readout_free=True)
    period_ms = scorer.frames.clip.period_us / 1e3
    if (
        r_squared < _MIN_FIT_R_SQUARED
        or fitted.deviations is None
        or not _has_distinct_readout(fitted, stated, period_ms)
    ):
        return None
    error_ms = np.abs(fitted.parameters - stated.parameters)[READOUTS].max()
    if error_ms < _MIN_READOUT_ERROR_SIGMAS * fitted.deviations[:, READOUTS].std(0).max():
        return None
    stated_r_squared = scorer.fit_timing(stated, is_readout_free=False)[1]
    return fitted if 1 - r_squared < _MAX_FIT_UNEXPLAINED_RATIO * (1 - stated_r_squared) else None


def _has_distinct_readout(estimate: Estimate, stated: Estimate, period_ms: float) -> bool:
    pair_ms = np.array([estimate.parameters[READOUTS], stated.parameters[READOUTS]])
    min_error_ms = max(_MIN_READOUT_ERROR * np.abs(pair_ms).max(), _MIN_READOUT_ERROR_PERIODS * period_ms)
    return bool(np.ptp(pair_ms, axis=0).max() >= min_error_ms)


def _format_readout_problem(estimate: Estimate, stated: Shutter) -> str:
    actual = to_shutter(estimate.parameters[READOUTS])
    name = "direction" if actual.readout_us and stated.readout_us and actual.direction != stated.direction else "time"
    return (
        f"The readout {name} seems to be wrong: the events fit roughly {actual.readout_us / 1e3:.0f} ms "
        f"{actual.direction}, not {stated.readout_us / 1e3:g} ms {stated.direction}. {_REMEDY}"
    )


def _list_sensor_problems(scorer: _Scorer, stated: Estimate, scores: _Scores) -> Iterator[tuple[float, str]]:
    """Like `_list_timing_problems`, for the sensor's orientation and polarity."""
    if scores.matched > _MAX_MIRRORED_SCORE:
        return
    if scorer.rig.epipole:  # a mirror axis off the sensor's center shifts the events across the epipolar lines
        scorer = replace(scorer, rig=replace(scorer.rig, epipole=None))
        scores = scorer.compute_scores(stated)
    for description, order in _CORNER_ORDERS.items():
        mirrored = stated.with_parameters(CORNERS, stated.parameters[CORNERS].reshape(4, 2)[order].ravel())
        if _is_much_better(score := scorer.compute_scores(mirrored).matched, scores.matched):
            yield score, f"The events seem to be {description} relative to the rig's alignment. {_REMEDY}"
    if _is_much_better(score := scorer.compute_scores(stated, -1).matched, scores.matched):
        yield score, "The events' polarity seems to be inverted. Swap ON and OFF in the event file."


def _is_much_better(score: float, reference: float) -> bool:
    return score > GOOD_SCORE and 1 - score**2 < _MAX_UNEXPLAINED_RATIO * (1 - max(reference, 0) ** 2)
