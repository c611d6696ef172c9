"""Solves for one clip's timing and geometry: searches first, then fits from coarse to fine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from unjello.calibration.clip import MOTION_ADVICE, CalibrationClip, CalibrationError
from unjello.calibration.estimate import (
    CORNERS,
    DARK_LATENCY,
    DRIFT,
    GEOMETRY,
    LENS,
    PARAMETER_COUNT,
    READOUTS,
    Estimate,
    to_signed_readouts_ms,
)
from unjello.calibration.event_samples import CumulativeEventGrid, EventPatches, list_patch_centers
from unjello.calibration.frame_samples import FrameSamples
from unjello.calibration.geometry_fit import MIN_CORRESPONDENCE_COUNT, StereoGeometry, fit_stereo_geometry
from unjello.calibration.parallax import BlockDisparities
from unjello.calibration.photometric import ExtrapolatedPatchModel, InterpolatedPatchModel, PhotometricModel
from unjello.calibration.priors import CalibrationPriors
from unjello.calibration.refine import match_and_refine, refine_estimate
from unjello.calibration.timing_search import (
    MAX_START_DIFFERENCE_US,
    ScoreCurves,
    TimingScores,
    search_clip_starts_us,
)
from unjello.calibration.view_search import SeriesMatch, match_time_series, search_alignments
from unjello.core.alignment import Alignment
from unjello.core.progress import ProgressCallback
from unjello.core.rig import Epipole
from unjello.core.source import Source
from unjello.core.timestamps import smooth_timestamps

NEAR_SEARCH_RADIUS_US, WIDE_SEARCH_RADIUS_US = 500_000, 4_000_000
_CONFIDENT_SCORE, _MIN_SCORE, _MIN_CANDIDATE_SCORE = 0.7, 0.4, 0.24
_CONCLUSIVE_INLIER_FRACTION = 0.25
_NEARBY_START_PERIODS = np.arange(-3, 4, 0.5)
_SAMPLE_SPACING = 0.004  # of the frame's longer side; a smaller patch sees too little texture to find its depth
_MIN_JITTER_US = 150
_MIN_SCORE_GAIN = 0.001
_MIN_SCORE_RATIO = 0.9  # a finer fit that scores below this fraction of the previous one has diverged
_EXTRAPOLATED_BIAS, _INTERPOLATED_BIAS = 0.002, 0.008  # each model's timing bias, in a pixel's event intervals
_MAX_EXTRAPOLATED_EXPOSURE_US = 8000  # that model ignores motion blur
_SAME_GRID_TOLERANCE_PX = 0.7
_MIN_PARALLAX = 0.0015  # frame widths
_MIN_PARALLAX_CELLS = 0.15


class MismatchError(CalibrationError):
    def __init__(self) -> None:
        super().__init__(
            "The events do not match the motion in the frames. Check that both cameras see the same scene in focus, "
            f"and were started within {MAX_START_DIFFERENCE_US // 10**6} s of each other. {MOTION_ADVICE}"
        )


@dataclass
class Solution:
    estimate: Estimate
    epipole: Epipole | None
    has_smoothed_timestamps: bool
    is_same_grid: bool
    hot_pixels: np.ndarray
    model_error_us: float  # of any time, in addition to the jackknife's
    curves: ScoreCurves


class Solver:
    def __init__(
        self, source: Source, clip: CalibrationClip, priors: CalibrationPriors, progress: ProgressCallback
    ) -> None:
        self._source, self._clip, self._priors, self._progress = source, clip, priors, progress
        self._sizes, self._first_us = (clip.frame_size, source.event_size), clip.frames[0].stamp_us
        self._times_us = clip.mid_exposures_us + _compute_jitter_corrections_us(source, clip.timestamps_us)
        self._held_epipole = priors.epipole if priors.alignment else None
        self._is_free = np.ones(PARAMETER_COUNT, bool)
        self._is_free[GEOMETRY], self._is_free[READOUTS] = priors.alignment is None, priors.shutter is None
        self._is_free[[DRIFT, DARK_LATENCY]] = False

    def solve(self) -> Solution:
        estimate, grid = self._search_coarse_estimate()
        is_smoothed = (self._times_us != self._clip.mid_exposures_us).any()
        if is_smoothed:  # the timestamps may be uneven because the frames really were
            unsmoothed = self._fit_grid(replace(estimate, times_us=self._clip.mid_exposures_us), grid)
            estimate, is_smoothed = (unsmoothed, False) if unsmoothed.score >= estimate.score else (estimate, True)
        self._is_free[DRIFT] = is_smoothed  # a line through jittery timestamps has a slightly wrong slope

        self._progress("Refining", 0.6)
        epipole, is_same_grid = self._priors.epipole, False
        if stereo := self._fit_with_parallax(estimate, grid):
            estimate, bias, epipole, patches = stereo
        else:
            model = self._make_patch_model(estimate, 1)
            (estimate, bias, is_same_grid), patches = self._fit_plane(estimate, model), model.events
        curves = TimingScores(estimate, self._make_grid_model(estimate, grid).frames, grid).compute_curves()
        model_error_us = bias * patches.mean_interval_us
        return Solution(estimate, epipole, bool(is_smoothed), is_same_grid, patches.hot_pixels, model_error_us, curves)

    def _search_coarse_estimate(self) -> tuple[Estimate, CumulativeEventGrid]:
        best: tuple[Estimate, CumulativeEventGrid] | None = None
        for offset_us, radius_us in self._list_search_windows_us():
            self._progress("Reading the events", 0.1)
            start_us = self._first_us + offset_us
            grid = CumulativeEventGrid(
                self._source, start_us - radius_us, start_us + round(self._times_us[-1]) + radius_us
            )
            starts = self._list_start_candidates(grid, start_us)
            for index, (candidate, is_conclusive) in enumerate(self._list_alignment_candidates(grid, starts, start_us)):
                self._progress("Matching events to frames", 0.55 - 0.35 / (1 + index / 3))
                estimate = self._fit_grid(self._search_timing(candidate, grid), grid)
                if best is None or estimate.score > best[0].score:
                    best = estimate, grid
                # Strong parallax lowers the score of the right alignment.
                if is_conclusive and _MIN_CANDIDATE_SCORE < estimate.score <= _CONFIDENT_SCORE:
                    return estimate, grid
                if estimate.score > _CONFIDENT_SCORE or (
                    estimate.score > _MIN_CANDIDATE_SCORE
                    and self._fit_grid_disparities(estimate, grid)[0].score > _CONFIDENT_SCORE
                ):
                    return self._resolve_periodic_ambiguity(estimate, grid, starts), grid
        if best is None or best[0].score < _MIN_SCORE:
            raise MismatchError
        return best

    def _resolve_periodic_ambiguity(
        self, best: Estimate, grid: CumulativeEventGrid, starts: list[Estimate]
    ) -> Estimate:
        """Hand motion is nearly periodic, so an offset that is one cycle wrong can score almost as high."""
        for other in [start.with_alignment(best.alignment) for start in starts if start.base_us != best.base_us]:
            self._progress("Matching events to frames", 0.55)
            other = self._search_timing(other, grid)
            is_distinct = abs(other.center_time_us - best.center_time_us) > self._clip.period_us / 2
            is_promising = is_distinct and other.score > 0.5 * min(best.score, _CONFIDENT_SCORE)
            if is_promising and (other := self._fit_grid(other, grid)).score > best.score + _MIN_SCORE_GAIN:
                best = other
        return best

    def _list_search_windows_us(self) -> list[tuple[int, int]]:
        """Return (offset, radius) pairs: around a known offset, a shared clock, and then a simultaneous start."""
        first_packet, span_us = next(self._source.read_events(), None), self._source.get_frame_span_us()
        if first_packet is None or span_us is None:
            return []
        likely_us, simultaneous_us = self._priors.likely_offset_us, int(first_packet["t"][0]) - span_us[0]
        if likely_us is not None and self._priors.offset_is_near:
            return [(likely_us, NEAR_SEARCH_RADIUS_US)]
        if likely_us is None and NEAR_SEARCH_RADIUS_US < abs(simultaneous_us) < 3600e6:
            likely_us = 0
        windows_us = [(simultaneous_us, NEAR_SEARCH_RADIUS_US), (simultaneous_us, WIDE_SEARCH_RADIUS_US)]
        return windows_us if likely_us is None else [(likely_us, NEAR_SEARCH_RADIUS_US), *windows_us]

    def _list_start_candidates(self, grid: CumulativeEventGrid, expected_us: int) -> list[Estimate]:
        """Return estimates that have only `base_us`."""
        activity, period_us = np.array([motion.activity for motion in self._clip.motions]), self._clip.period_us
        starts_us = search_clip_starts_us(activity, self._times_us, grid) if len(activity) > 8 else []
        for start_us in (self._first_us + round(0.3 * period_us), expected_us + round(0.3 * period_us)):
            is_new = all(abs(start_us - other_us) > period_us / 2 for other_us in starts_us)
            if is_new and 0 <= start_us - grid.start_us <= grid.span_us[1]:
                starts_us.insert(2, start_us)
        return [self._make_start(start_us) for start_us in starts_us]

    def _make_start(self, base_us: int) -> Estimate:
        return Estimate(np.zeros(PARAMETER_COUNT), *self._sizes, self._times_us, base_us)

    def _list_alignment_candidates(
        self, grid: CumulativeEventGrid, starts: list[Estimate], expected_us: int
    ) -> Iterator[tuple[Estimate, bool]]:
        """Yield the cheap and likely candidates first, each with whether its search has already confirmed it."""
        priors, (frame_size, event_size) = self._priors, self._sizes
        if priors.alignment:
            yield from ((start.with_alignment(priors.alignment), False) for start in starts)
            return
        identity = Alignment.from_equal_field_of_view(*self._sizes) if frame_size == event_size else None
        if alignment := priors.likely_alignment or identity:
            yield from ((start.with_alignment(alignment), False) for start in starts[:3])
        if match := self._match_time_series(grid, starts, expected_us):
            yield self._with_prior_lens(match.estimate), match.inlier_fraction > _CONCLUSIVE_INLIER_FRACTION
        for rolls, count in (((0.0,), len(starts)), ((-0.12, 0.12), 1)):
            for start in starts[:count]:
                for alignment in search_alignments(self._clip, start, grid, rolls, 2):
                    yield self._with_prior_lens(start.with_alignment(alignment)), False

    def _with_prior_lens(self, estimate: Estimate) -> Estimate:
        return estimate.with_alignment(Alignment(estimate.alignment.corners, *self._priors.lens or ()))

    def _match_time_series(
        self, grid: CumulativeEventGrid, starts: list[Estimate], expected_us: int
    ) -> SeriesMatch | None:
        """Also try starts near `expected_us`: under fast motion, the event rate can miss the right one."""
        nearby = [self._make_start(expected_us + round(step * self._clip.period_us)) for step in _NEARBY_START_PERIODS]
        best = None
        for group in (starts, nearby):
            matches = filter(None, [best, *(match_time_series(self._clip, start, grid) for start in group)])
            best = max(matches, key=lambda match: match.estimate.score, default=None)
            if best and best.inlier_fraction > _CONCLUSIVE_INLIER_FRACTION:
                break
        return best

    def _search_timing(self, estimate: Estimate, grid: CumulativeEventGrid) -> Estimate:
        scores, shutter = (
            TimingScores(estimate, self._make_grid_model(estimate, grid).frames, grid),
            self._priors.shutter,
        )
        return scores.find_best_estimate(to_signed_readouts_ms(shutter) if shutter else None)

    def _make_grid_model(self, estimate: Estimate, grid: CumulativeEventGrid) -> PhotometricModel:
        frames = FrameSamples(self._clip, grid.cell_px * estimate.scale)
        return PhotometricModel(grid, frames, self._clip.period_us / 16)

    def _make_patch_model(self, estimate: Estimate, stride_px: int) -> InterpolatedPatchModel:
        margin_us, center_us = 2 * self._clip.period_us, estimate.center_time_us
        span_us = center_us - round(margin_us), center_us + round(estimate.times_us[-1] + margin_us)
        frames, centers = FrameSamples(self._clip, estimate.scale), list_patch_centers(estimate.event_size, stride_px)
        patches = EventPatches(
            self._source, *span_us, stride_px, centers[frames.is_inside(estimate.map_to_frame(centers))]
        )
        return InterpolatedPatchModel(patches, frames, min(self._clip.period_us / 40, 1000))

    def _fit_grid(self, estimate: Estimate, grid: CumulativeEventGrid) -> Estimate:
        model, is_free = self._make_grid_model(estimate, grid), self._is_free.copy()
        is_free[CORNERS.stop : GEOMETRY.stop] = False
        estimate = refine_estimate(model, estimate, is_free, 2, 3)
        if estimate.score < _MIN_CANDIDATE_SCORE:
            return estimate
        is_free[LENS.start] = self._is_free[LENS.start]
        return refine_estimate(model, refine_estimate(model, estimate, is_free, 1.5, 4), is_free, 0.7, 5)

    def _fit_grid_disparities(self, estimate: Estimate, grid: CumulativeEventGrid) -> tuple[Estimate, BlockDisparities]:
        model = self._make_grid_model(estimate, grid)
        disparities = BlockDisparities(model, estimate, self._held_epipole, self._priors.alignment is not None)
        return match_and_refine(model, grid, estimate, self._is_free, disparities), disparities

    def _fit_with_parallax(
        self, estimate: Estimate, grid: CumulativeEventGrid
    ) -> tuple[Estimate, float, Epipole | None, EventPatches] | None:
        """Return the estimate, its model's timing bias, the epipole and the patches; or None without parallax."""
        priors, min_parallax_px = self._priors, max(_MIN_PARALLAX * estimate.frame_size[0], 0.5 * estimate.scale)
        estimate, coarse = self._fit_grid_disparities(estimate, grid)
        if len(coarse.get_correspondences().pixels) < MIN_CORRESPONDENCE_COUNT:
            return None

        coarse_min_px = max(min_parallax_px, _MIN_PARALLAX_CELLS * grid.cell_px * estimate.scale)
        if priors.alignment and coarse.has_offsets(coarse_min_px):
            alignment, epipole = priors.alignment, priors.epipole
        elif not priors.alignment and (
            geometry := self._fit_geometry(coarse, estimate.alignment, coarse_min_px, priors.epipole)
        ):
            alignment, epipole, _ = geometry
        else:
            return None
        estimate = estimate.with_alignment(alignment)
        stride_px = max(round(_SAMPLE_SPACING * max(estimate.frame_size) / estimate.scale), 1)
        model = self._make_patch_model(estimate, stride_px)
        if not len(model.events.pixels):
            return None
        disparities = BlockDisparities(model, estimate, epipole, priors.alignment is not None)
        disparities.initialize_from(coarse)
        estimate = self._fit_pooled_patches(estimate, model, self._is_free, disparities)
        if epipole:
            disparities.reinitialize_by_sweep(model, estimate, epipole)
        estimate, bias = self._fit_patches(estimate, model, self._is_free, disparities)
        if priors.alignment:
            return estimate, bias, priors.epipole, model.events
        geometry = self._fit_geometry(disparities, alignment, min_parallax_px, epipole)
        if estimate.deviations is None or geometry is None:
            return None
        deviations = estimate.deviations.copy()
        deviations[:, GEOMETRY] = geometry.deviations[: len(deviations)]
        estimate = replace(estimate.with_alignment(geometry.alignment), deviations=deviations)
        return estimate, bias, geometry.epipole, model.events

    def _fit_geometry(
        self, disparities: BlockDisparities, initial: Alignment, min_parallax_px: float, epipole: Epipole | None
    ) -> StereoGeometry | None:
        """Only the best blocks decide whether there is parallax. The others have outliers, but refine the epipole."""

        def fit_geometry(is_strict: bool) -> StereoGeometry | None:
            matches = disparities.get_correspondences(is_strict)
            return fit_stereo_geometry(matches, initial, self._sizes, min_parallax_px, epipole)

        strict = fit_geometry(is_strict=True)
        return strict and (fit_geometry(is_strict=False) or strict)

    def _fit_plane(self, estimate: Estimate, model: InterpolatedPatchModel) -> tuple[Estimate, float, bool]:
        """Return the estimate, its model's timing bias, and whether events and frames share one pixel grid."""
        is_free, is_same_grid = self._is_free.copy(), False
        estimate = self._fit_pooled_patches(estimate, model, is_free)
        if self._sizes[0] == self._sizes[1] and self._priors.alignment is None:
            # A hybrid sensor, or events that were already warped.
            identity = estimate.with_alignment(Alignment.from_equal_field_of_view(*self._sizes))
            sigmas_px = 0 if estimate.deviations is None else estimate.deviations.std(0)[CORNERS]
            if (
                np.abs(estimate.parameters - identity.parameters)[CORNERS] < _SAME_GRID_TOLERANCE_PX + 3 * sigmas_px
            ).all():
                is_timing = is_free & (np.arange(PARAMETER_COUNT) >= GEOMETRY.stop)
                if (identity := self._fit_pooled_patches(identity, model, is_timing)).score > estimate.score - 0.003:
                    estimate, is_free, is_same_grid = identity, is_timing, True
        return *self._fit_patches(estimate, model, is_free), is_same_grid

    def _fit_pooled_patches(
        self,
        estimate: Estimate,
        model: PhotometricModel,
        is_free: np.ndarray,
        disparities: BlockDisparities | None = None,
    ) -> Estimate:
        model = replace(model, derivative_step_us=2 * model.derivative_step_us)
        return refine_estimate(model, estimate, is_free, 4, 3, disparities)

    def _fit_patches(
        self,
        estimate: Estimate,
        model: PhotometricModel,
        is_free: np.ndarray,
        disparities: BlockDisparities | None = None,
    ) -> tuple[Estimate, float]:
        """Return the final estimate, with one readout axis, and its model's timing bias."""
        self._progress("Refining", 0.75)
        is_free = is_free.copy()
        is_free[DARK_LATENCY], pool_radius = True, 1 if disparities else 2  # each patch has its own parameters to fit
        if is_free[READOUTS].all():
            minor_axis = READOUTS.start + int(np.abs(estimate.parameters[READOUTS]).argmin())
            estimate, is_free[minor_axis] = estimate.with_parameters(minor_axis, 0), False
        if self._clip.exposure_us < _MAX_EXTRAPOLATED_EXPOSURE_US:
            extrapolated_model = ExtrapolatedPatchModel(model.events, model.frames, model.derivative_step_us)
            extrapolated = refine_estimate(extrapolated_model, estimate, is_free, pool_radius, 9, disparities)
            if extrapolated.score >= _MIN_SCORE_RATIO * estimate.score:
                return extrapolated, _EXTRAPOLATED_BIAS
        return refine_estimate(model, estimate, is_free, pool_radius, 6, disparities), _INTERPOLATED_BIAS


def _compute_jitter_corrections_us(source: Source, timestamps_us: np.ndarray) -> np.ndarray | int:
    """Return what makes `timestamps_us` evenly spaced, or 0 if their jitter is negligible."""
    if np.ptp(np.diff(timestamps_us)) <= _MIN_JITTER_US:
        return 0
    nearby_us = source.read_timestamps_us()
    nearby_us = nearby_us[(nearby_us > timestamps_us[0] - 5e6) & (nearby_us < timestamps_us[-1] + 5e6)]
    corrections = dict(zip(nearby_us.tolist(), (smooth_timestamps(nearby_us) - nearby_us).tolist(), strict=True))
    corrections_us = np.array([corrections[timestamp_us] for timestamp_us in timestamps_us.tolist()])
    return corrections_us if corrections_us.std() > _MIN_JITTER_US else 0
