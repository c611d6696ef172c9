"""Decides which rig a source is corrected with: the user's, the source's own, or a newly calibrated one."""

import hashlib
from dataclasses import replace
from os import PathLike
from pathlib import Path

from unjello.calibration.agreement import measure_agreement
from unjello.calibration.clip import CalibrationError
from unjello.calibration.priors import CalibrationPriors
from unjello.core.errors import UnjelloError
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import ClockModel, Rig
from unjello.core.rig_file import load_rig, save_rig, serialize_rig
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.core.user_paths import get_cache_path
from unjello.pipeline.source_calibration import calibrate_source, load_priors
from unjello.pipeline.synchronizer import format_no_frames_error

_SHARED_CLOCK_OFFSET_US = 500_000  # a smaller offset suggests that both streams are on one clock

RigChoice = Rig | str | PathLike[str] | None


class UnknownRigError(UnjelloError):
    pass


def resolve_rig(
    source: Source, rig: RigChoice = None, readout_ms: float | None = None, progress: ProgressCallback = ignore_progress
) -> Rig:
    """Raise an UnjelloError if there is no rig and none can be calibrated, or if the events contradict the rig."""
    explicit_rig = get_explicit_rig(source, rig, readout_ms)
    if explicit_rig is None:
        if not source.has_frames:
            raise UnknownRigError(format_no_frames_error(source))
        if not source.has_events:
            cause = f"{rig} has no readout time, and " if rig else ""
            raise UnknownRigError(
                f"{cause}{source.name} has no events to calibrate with. Give `readout_ms` (first row to last)."
            )
        result = _load_or_calibrate(source, None, progress)
        if isinstance(rig, str | PathLike):  # a lens profile without a readout
            result = replace(result, frame_intrinsics=load_priors(source, [Path(rig)])[0].frame_intrinsics)
    else:
        result = (
            _load_or_calibrate(source, explicit_rig, progress) if needs_timing(source, explicit_rig) else explicit_rig
        )
        check_rig(source, result)
    return replace(result, frame_intrinsics=result.frame_intrinsics or source.frame_intrinsics)


def get_explicit_rig(source: Source, rig: RigChoice = None, readout_ms: float | None = None) -> Rig | None:
    """Return the rig that the user gave, or else the source's own; None if the readout is unknown."""
    priors = CalibrationPriors()
    if isinstance(rig, str | PathLike) and Path(rig).suffix.lower() == ".json" and source.has_frames:
        priors, rig = load_priors(source, [Path(rig)])[0], None  # a Gyroflow profile
        if priors.shutter is None and readout_ms is None:
            return None
    if readout_ms is not None and (rig is not None or priors.shutter is not None):
        raise UnjelloError(
            f"`rig` and `readout_ms` are mutually exclusive; got a rig and a readout of {readout_ms} ms."
        )
    if shutter := priors.shutter if readout_ms is None else Shutter(readout_ms * 1e3):
        clock = ClockModel(epoch_us=0 if source.has_two_clocks else None)  # a foreign epoch has the offset measured
        return Rig(shutter, clock=clock, frame_intrinsics=priors.frame_intrinsics)
    return load_rig(Path(rig)) if isinstance(rig, str | PathLike) else rig or source.rig


def check_rig(source: Source, rig: Rig) -> None:
    """Raise if a recording's events clearly contradict `rig`. Live sources are monitored while they run instead."""
    if source.is_endless or source.is_live or not source.has_events:
        return
    if (frame := next(source.read_frames(), None)) is not None:
        rig.check_sizes(frame.size, source.event_size)
        if problem := measure_agreement(source, rig).problem:
            raise UnjelloError(f"The events of {source.name} do not agree with its frames under this rig. {problem}")


def needs_timing(source: Source, rig: Rig) -> bool:
    """Whether the rig's clock offset was measured on another recording, and so does not hold for this source."""
    if rig.clock.epoch_us is None or not source.has_events or not source.has_frames:
        return False
    return source.is_endless or rig.clock.epoch_us != next(source.read_frames()).stamp_us


def cache_rig(source: Source, rig: Rig, explicit_rig: Rig | None = None) -> None:
    """Store a recording's calibration in the user's cache. `explicit_rig` is the rig that it was retimed from."""
    if path := _get_rig_cache_path(source, explicit_rig):
        save_rig(rig, path)


def _get_rig_cache_path(source: Source, explicit_rig: Rig | None) -> Path | None:
    if source.fingerprint is None:
        return None
    # The blank rig's serialization holds the format version, so rigs that an older method gave are not reused.
    key = explicit_rig is None, serialize_rig(explicit_rig or Rig(Shutter(0)))
    return get_cache_path(f"rigs/{source.fingerprint}-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}.toml")


def _load_or_calibrate(source: Source, explicit_rig: Rig | None, progress: ProgressCallback) -> Rig:
    """Calibrate the whole rig, or only the clocks of `explicit_rig`."""
    if (path := _get_rig_cache_path(source, explicit_rig)) and path.exists():
        return load_rig(path)
    if explicit_rig is not None:
        rig = _calibrate_clocks(source, explicit_rig, progress)
    else:
        try:
            rig = calibrate_source(source, None, progress).rig
        except CalibrationError as error:
            raise UnknownRigError(
                f"{source.name} has no rig, and cannot be calibrated. {error} Or give `rig` or `readout_ms`."
            ) from error
    cache_rig(source, rig, explicit_rig)
    return rig


def _calibrate_clocks(source: Source, rig: Rig, progress: ProgressCallback) -> Rig:
    if (frame := next(source.read_frames(), None)) is not None:
        rig.check_sizes(frame.size, source.event_size)
    has_shared_clock = abs(rig.offset_us) < _SHARED_CLOCK_OFFSET_US
    priors = CalibrationPriors.from_rig(rig, source.event_size, rig.offset_us if has_shared_clock else None)
    try:
        retimed = calibrate_source(source, priors, progress).rig
    except CalibrationError as error:
        if has_shared_clock and not source.has_two_clocks:
            return replace(rig, clock=replace(rig.clock, epoch_us=None, drift_ppm=0))
        raise UnknownRigError(f"The clocks of {source.name} cannot be matched under this rig. {error}") from error
    return replace(retimed, alignment=rig.alignment, uncertainty=rig.uncertainty | retimed.uncertainty)
