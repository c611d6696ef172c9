"""Runs calibration on any source. A live source is monitored until it has moved enough."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from unjello.calibration.calibrate import Calibration, calibrate
from unjello.calibration.clip import CalibrationError
from unjello.calibration.imports import import_files, load_homography_alignment
from unjello.calibration.motion import (
    SUFFICIENT_TRAVEL,
    FrameMotion,
    compute_varied_travel,
    make_thumbnail,
    measure_motion,
)
from unjello.calibration.priors import CalibrationPriors
from unjello.core.errors import UnjelloError
from unjello.core.memory_source import MemorySource
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.pipeline.synchronizer import format_no_frames_error, read_clip, synchronize

MOTION_PROMPT = "Turn the rig back and forth"
_CLIP_DURATION_US = 1_900_000
_MOTION_TIMEOUT_S, _RETRY_TIMEOUT_S, _POLL_INTERVAL_S = 60, 30, 0.15
_MAX_MONITORED_FRAME_COUNT = 60


def load_priors(
    source: Source, import_paths: Sequence[Path] = (), readout_ms: float | None = None
) -> tuple[CalibrationPriors, list[str]]:
    """Return the priors that other tools' files and a known downward readout give, and a note on each file."""
    priors, notes = CalibrationPriors(), list[str]()
    if missing_paths := [path for path in import_paths if not path.is_file()]:
        raise UnjelloError(f"The calibration file {missing_paths[0]} does not exist.")
    if import_paths:
        if not (frames := list(islice(source.read_frames(), 6))):
            raise UnjelloError(format_no_frames_error(source))
        period_us = float(np.median(np.diff([frame.stamp_us for frame in frames]))) if len(frames) > 1 else 0
        priors, notes = import_files(
            import_paths, frames[0].size, source.event_size, 1e6 / period_us if period_us else None
        )
    return priors if readout_ms is None else replace(priors, shutter=Shutter(readout_ms * 1e3)), notes


def calibrate_source(
    source: Source, priors: CalibrationPriors | None = None, progress: ProgressCallback = ignore_progress
) -> Calibration:
    """A live source stores the result for its cameras."""
    priors = priors or CalibrationPriors()
    priors = replace(priors, frame_intrinsics=priors.frame_intrinsics or source.frame_intrinsics)
    if source.homography_path and not priors.likely_alignment:
        priors = replace(priors, likely_alignment=load_homography_alignment(source.homography_path, source.event_size))
    if source.is_live:
        clip, result = calibrate_live(source, priors, progress)
    else:
        clip = (
            read_clip(source, source.rig or Rig(Shutter(0)), -np.inf, _CLIP_DURATION_US)
            if source.is_endless
            else source
        )
        result = calibrate(clip, priors, progress)
    request = next(synchronize(clip, result.rig, start_us=result.preview_timestamp_us))
    source.store_rig(result.rig)
    return replace(result, rig=(source.rig if source.is_live else None) or result.rig, request=request)


def calibrate_live(source: Source, priors: CalibrationPriors, progress: ProgressCallback) -> tuple[Source, Calibration]:
    """Retry, because one clip's motion can be too steady, or it can precede the clock offset's convergence."""
    priors = replace(priors, likely_offset_us=0, offset_is_near=True)
    deadline_s = time.monotonic() + _RETRY_TIMEOUT_S
    while True:
        clip = wait_for_motion(source, progress)
        try:
            return clip, calibrate(clip, priors, progress)
        except CalibrationError:
            if time.monotonic() > deadline_s:
                raise


def wait_for_motion(source: Source, progress: ProgressCallback) -> Source:
    """Return the last seconds, once they hold enough motion. `progress` receives the fraction of that motion."""
    start_s = time.monotonic()
    thumbnails, motions = dict[int, np.ndarray](), dict[int, FrameMotion]()
    while (elapsed_s := time.monotonic() - start_s) < _MOTION_TIMEOUT_S:
        if source.is_closed:
            raise UnjelloError(f"{source.name} was closed before calibration had seen enough motion.")
        clip = source.get_recent_clip()
        assert isinstance(clip, MemorySource)
        recent = clip.frame_list
        frames = [frame for frame in recent if frame.stamp_us > recent[-1].stamp_us - 1.1 * _CLIP_DURATION_US]
        thumbnails = {
            frame.stamp_us: thumbnails[frame.stamp_us] if frame.stamp_us in thumbnails else make_thumbnail(frame)
            for frame in frames[:: max(len(frames) // _MAX_MONITORED_FRAME_COUNT, 1)]
        }
        motions = {a: motions.get(a) or measure_motion(thumbnails[a], thumbnails[b]) for a, b in pairwise(thumbnails)}
        moving_count = sum(motion.travel > SUFFICIENT_TRAVEL / 200 for motion in motions.values())
        # At a very high event rate the buffer is shorter than a clip, so elapsed time counts too.
        duration_us = max(frames[-1].stamp_us - frames[0].stamp_us, elapsed_s * 8e5) if frames else 0
        fraction = min(
            compute_varied_travel(list(motions.values())) / SUFFICIENT_TRAVEL,
            moving_count / max(0.8 * len(motions), 1),
            duration_us / _CLIP_DURATION_US,
            1,
        )
        progress(MOTION_PROMPT, fraction)
        if fraction >= 1:
            return MemorySource(frames, clip.packets, clip.event_size, None, clip.read_trigger_edges(), clip.name)
        time.sleep(_POLL_INTERVAL_S)
    raise CalibrationError(f"There was too little motion for {_MOTION_TIMEOUT_S} s. {MOTION_PROMPT}.")
