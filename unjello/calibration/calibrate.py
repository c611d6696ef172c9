"""Calibrates a finite source: selects a clip, solves it, and converts the solution to a rig."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from unjello.calibration.clip import MOTION_ADVICE, CalibrationClip, CalibrationError, select_calibration_clip
from unjello.calibration.estimate import DRIFT, OFFSET, READOUTS, Estimate, to_shutter
from unjello.calibration.priors import CalibrationPriors
from unjello.calibration.solver import WIDE_SEARCH_RADIUS_US, MismatchError, Solution, Solver
from unjello.calibration.timing_search import ScoreCurves, search_distant_offsets_us
from unjello.calibration.trigger_timing import TYPICAL_LATENCY_US, find_trigger_sync
from unjello.calibration.uncertainty import compute_uncertainty
from unjello.core.alignment import Alignment, to_points
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.request import CorrectionRequest
from unjello.core.rig import ClockModel, Rig
from unjello.core.sensor_model import LATENCY_RANGE_US, EventSensorModel
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.core.timestamps import smooth_timestamps

_THRESHOLD_RELATIVE_SIGMA = 0.15  # thresholds are relative to the frames' tone curve, which is only assumed
_CONCLUSIVE_SCORE = 0.65  # chance matches at a wrong offset score lower
_MIN_DRIFT_DURATION_US = 10_000_000
_MIN_READOUT = 0.012  # frame periods; an event sensor's own rows lag a little too


@dataclass(frozen=True)
class Calibration:
    rig: Rig
    score: float  # the correlation between the frames' changes and the events'
    curves: ScoreCurves  # that score against the offset and the readout
    preview_timestamp_us: int  # of a frame with much motion
    request: CorrectionRequest | None = None  # that frame with its events, once they have been synchronized


def calibrate(
    source: Source, priors: CalibrationPriors | None = None, progress: ProgressCallback = ignore_progress
) -> Calibration:
    """Raise CalibrationError, with advice, if the data does not determine the rig."""
    priors = priors or CalibrationPriors()
    progress("Looking for motion", 0)
    clip, solution, uncertainty = _solve(source, priors, progress)
    estimate = solution.estimate
    shutter = priors.shutter or _get_shutter(estimate, uncertainty["readout_ms"], clip.period_us)
    on_threshold, off_threshold = np.clip(estimate.thresholds, 0.02, 2).tolist()
    uncertainty["on_step"], uncertainty["off_step"] = _THRESHOLD_RELATIVE_SIGMA * np.array(
        [on_threshold, off_threshold]
    )
    epipole = solution.epipole and tuple(round(value, 5) for value in solution.epipole)
    rig = Rig(
        shutter,
        alignment=None if solution.is_same_grid else priors.alignment or _round_alignment(estimate.alignment),
        sizes=(estimate.frame_size, estimate.event_size),
        sensor=EventSensorModel(on_threshold, off_threshold, hot=solution.hot_pixels),
        uncertainty=uncertainty,
        epipole=epipole,  # type: ignore[arg-type]
        frame_intrinsics=priors.frame_intrinsics,
        event_intrinsics=priors.event_intrinsics,
        frame_to_event=priors.frame_to_event,
        imu_to_frame=priors.imu_to_frame,
    )
    rig = _add_clock_model(rig, source, clip, solution, progress)
    rig = replace(rig, uncertainty={key: float(f"{sigma:.2g}") for key, sigma in rig.uncertainty.items()})
    preview_index = int(np.argmax([motion.travel for motion in clip.motions[1:]])) + 1
    return Calibration(rig, estimate.score, solution.curves, clip.frames[preview_index].stamp_us)


class _Attempt(NamedTuple):
    clip: CalibrationClip
    solution: Solution
    uncertainty: dict[str, float]


def _solve(source: Source, priors: CalibrationPriors, progress: ProgressCallback) -> _Attempt:
    """Assume that the streams started within seconds of each other, and search further if that fits poorly."""

    def solve_clip(clip: CalibrationClip, priors: CalibrationPriors) -> _Attempt:
        solution = Solver(source, clip, priors, progress).solve()
        return _Attempt(clip, solution, compute_uncertainty(solution, clip.period_us, priors))

    clip, attempts = select_calibration_clip(source), list[_Attempt]()
    first_error: CalibrationError = MismatchError()
    try:
        attempts.append(solve_clip(clip, priors))
    except CalibrationError as error:
        first_error = error
    if not priors.offset_is_near and not (attempts and attempts[0].solution.estimate.score > _CONCLUSIVE_SCORE):
        progress("Searching for the clock offset", 0.1)
        for offset_us, span_us in _list_distant_overlaps_us(source, clip):
            with suppress(CalibrationError):
                near = replace(priors, likely_offset_us=offset_us, offset_is_near=True)
                attempts.append(solve_clip(select_calibration_clip(source, span_us), near))
                if attempts[-1].solution.estimate.score > _CONCLUSIVE_SCORE:
                    break
    if not attempts:
        raise first_error
    return max(attempts, key=lambda attempt: attempt.solution.estimate.score)


def _list_distant_overlaps_us(source: Source, clip: CalibrationClip) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield likely offsets that solving `clip` has not covered, each with the span of frames that has events."""
    first_packet, span_us = next(source.read_events(), None), source.get_frame_span_us()
    if first_packet is None or span_us is None:
        return
    first_event_us = int(first_packet["t"][0])
    for offset_us in search_distant_offsets_us(source, span_us[0], first_event_us):
        event_start_us = first_event_us - offset_us  # on the frame clock
        has_events_for_clip = event_start_us < clip.frames[len(clip.frames) // 2].stamp_us
        if abs(event_start_us - span_us[0]) >= WIDE_SEARCH_RADIUS_US or not has_events_for_clip:
            yield offset_us, (max(event_start_us, span_us[0]), span_us[1])


def _add_clock_model(
    rig: Rig, source: Source, clip: CalibrationClip, solution: Solution, progress: ProgressCallback
) -> Rig:
    """Return `rig` with its offset at the source's first frame, its drift, its trigger edge and its latency."""
    span_us, uncertainty, estimate = source.get_frame_span_us(), dict(rig.uncertainty), solution.estimate
    assert span_us is not None and rig.sensor is not None
    reference_us, image_offset_us = _get_image_offset_us(estimate, clip, rig.shutter)
    clock = ClockModel(span_us[0], smooth_stamps=solution.has_smoothed_timestamps)
    sync, elapsed_us, duration_us = None, reference_us - span_us[0], span_us[1] - span_us[0]
    if len(edges := source.read_trigger_edges()):
        timestamps_us = source.read_timestamps_us()
        timestamps_us = smooth_timestamps(timestamps_us) if clock.smooth_stamps else timestamps_us
        sync = find_trigger_sync(edges, timestamps_us, reference_us, image_offset_us, clip.exposure_us)
    if sync:
        offset_us, drift_ppm = sync.offset_us, sync.drift_ppm
        latency_us = sync.compute_latency_us(image_offset_us, elapsed_us)
        clock = replace(clock, pulse_edge=sync.edge, pulse_lag_us=round(sync.lag_us))
        if not sync.lag_us:
            uncertainty |= {"delay_us": uncertainty["offset_us"], "offset_us": sync.error_us}
    else:
        latency_us, drift_ppm = TYPICAL_LATENCY_US, 0.0
        if duration_us > _MIN_DRIFT_DURATION_US:
            progress("Measuring the drift", 0.85)
            if drift := _measure_drift_ppm(source, rig, span_us, reference_us, image_offset_us):
                drift_ppm, uncertainty["drift_ppm"] = drift
        elif duration_us < 1.5 * estimate.times_us[-1]:
            drift_ppm = float(estimate.parameters[DRIFT]) * 1e3
        offset_us = image_offset_us - round(latency_us + drift_ppm * elapsed_us / 1e6)
    return replace(
        rig,
        offset_us=offset_us,
        clock=replace(clock, drift_ppm=round(drift_ppm, 2) + 0.0),  # adding 0.0 turns -0.0 into 0.0
        sensor=replace(rig.sensor, latency_us=float(np.clip(latency_us, *LATENCY_RANGE_US))),
        uncertainty=uncertainty,
    )


def _get_shutter(estimate: Estimate, sigma_ms: float, period_us: float) -> Shutter:
    readout_us = np.abs(estimate.parameters[READOUTS]).max() * 1e3
    if readout_us > 1.1 * period_us:
        raise CalibrationError(
            f"The motion gives a readout of {readout_us / 1e3:.1f} ms, which exceeds the frame period of "
            f"{period_us / 1e3:.1f} ms. {MOTION_ADVICE}"
        )
    is_global = readout_us < max(3e3 * sigma_ms, _MIN_READOUT * period_us)
    return Shutter(0) if is_global else to_shutter(estimate.parameters[READOUTS])


def _get_image_offset_us(estimate: Estimate, clip: CalibrationClip, shutter: Shutter) -> tuple[int, int]:
    """Return the timestamp at the clip's center, and the clock offset plus the sensor's latency there."""
    start_us = clip.frames[0].stamp_us
    first_row_us = round(estimate.parameters[OFFSET] * 1e3 - shutter.readout_us / 2)  # OFFSET is the center row's
    return start_us + round(estimate.times_us.mean()), estimate.base_us - start_us + first_row_us


def _measure_drift_ppm(
    source: Source, rig: Rig, span_us: tuple[int, int], reference_us: int, image_offset_us: int
) -> tuple[float, float] | None:
    """Measure the offset again far from `reference_us`. Return the drift and its sigma; None if nothing moves there."""
    priors = replace(CalibrationPriors.from_rig(rig, source.event_size, image_offset_us), offset_is_near=True)
    starts_us = sorted(np.linspace(span_us[0], span_us[1] - 2.5e6, 6), key=lambda start: -abs(start - reference_us))
    for start_us in (round(start) for start in starts_us[:3] if abs(start - reference_us) > _MIN_DRIFT_DURATION_US / 2):
        with suppress(CalibrationError):
            clip = select_calibration_clip(source, (start_us, start_us))
            solution = Solver(source, clip, priors, ignore_progress).solve()
            sigma_us = np.hypot(
                compute_uncertainty(solution, clip.period_us, priors)["offset_us"], rig.uncertainty["offset_us"]
            )
            timestamp_us, offset_us = _get_image_offset_us(solution.estimate, clip, rig.shutter)
            elapsed_s = (timestamp_us - reference_us) / 1e6
            return (offset_us - image_offset_us) / elapsed_s, float(sigma_us) / abs(elapsed_s)
    return None


def _round_alignment(alignment: Alignment) -> Alignment:
    lens, lens_center = to_points(np.round([alignment.lens, alignment.lens_center], 5))
    return Alignment(to_points(np.round(alignment.corners, 2)), lens, lens_center)
