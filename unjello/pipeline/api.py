"""The functions of the `unjello` package. docs/python.md describes them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any

from unjello.core import rig_file
from unjello.core.errors import UnjelloError
from unjello.core.files import check_output_file
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.drivers.cameras.live_rig import LiveRig
from unjello.drivers.files import recording as recording_files
from unjello.model.backends.loading import load_backend, resolve_weights_path
from unjello.model.result import CorrectionResult
from unjello.pipeline.adaptation import AdaptationResult, adapt_source
from unjello.pipeline.corrected_frame import CorrectedFrame
from unjello.pipeline.correction import OutputSchedule, start_correction
from unjello.pipeline.info import describe_source
from unjello.pipeline.rig_resolution import RigChoice, resolve_rig
from unjello.pipeline.runtime import configure_runtime
from unjello.pipeline.source_calibration import calibrate_source, load_priors

PathName = str | PathLike[str]


def open_recording(
    recording: PathName, *, frames: PathName | None = None, stamps: PathName | None = None, camera: str | None = None
) -> Source:
    """Open a recording or a bag for reading. The result can be passed wherever a `recording` is expected."""
    if not isinstance(recording, str | PathLike):
        raise UnjelloError(f"`recording` must be a path or an open recording; got {type(recording).__name__}.")
    frames_path, stamps_path = (Path(path) if path else None for path in (frames, stamps))
    return recording_files.open_recording(Path(recording), frames_path, stamps_path, camera)


def get_info(recording: PathName | Source) -> dict[str, Any]:
    """Read all of a recording, and return what `unjello info --json` prints."""
    return describe_source(_get_source(recording))


def load_rig(path: PathName) -> Rig:
    return rig_file.load_rig(Path(path))


def save_rig(rig: Rig, path: PathName, *, overwrite: bool = False) -> None:
    check_output_file(Path(path), overwrite, suffixes=(".toml",))
    rig_file.save_rig(rig, Path(path))


def calibrate(
    recording: PathName | Source,
    *,
    readout_ms: float | None = None,
    imports: Sequence[PathName] = (),
    progress: ProgressCallback = ignore_progress,
) -> Rig:
    """Estimate the readout, clock offset and alignment. `imports` are calibration files of other tools."""
    source, import_paths = _get_source(recording), [imports] if isinstance(imports, str | PathLike) else imports
    priors, _ = load_priors(source, [Path(path) for path in import_paths], readout_ms)
    with configure_runtime():
        return calibrate_source(source, priors, progress).rig


def adapt(
    recording: PathName | Source,
    out: PathName,
    *,
    seconds: float = 60,
    readout_ms: float | None = None,
    rig: RigChoice = None,
    model: str | Path = "live",
    device: str = "auto",
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> AdaptationResult:
    """Fine-tune `model` on the recording for `seconds`, and write the better of the two models to `out`."""
    if not 0 <= seconds < inf:
        raise UnjelloError(f"`seconds` must be finite and not negative; got {seconds}.")
    source = _get_source(recording)
    check_output_file(Path(out), overwrite, [*source.input_paths, resolve_weights_path(model)], (".safetensors",))
    with configure_runtime():
        resolved_rig = resolve_rig(source, rig, readout_ms, progress)
        return adapt_source(source, resolved_rig, Path(out), model, device, seconds, progress)


def correct(
    recording: PathName | Source,
    *,
    readout_ms: float | None = None,
    rig: RigChoice = None,
    at: float = 0.5,
    fps: float | None = None,
    times_us: Sequence[float] | None = None,
    use_next_frame: bool = True,
    model: str | Path = "live",
    device: str = "auto",
    frames: PathName | None = None,
    stamps: PathName | None = None,
    camera: str | None = None,
    trusted: bool = False,
) -> Iterator[CorrectedFrame]:
    """Yield global-shutter images in time order: one per frame, `fps` per second, or one per entry of `times_us`."""
    schedule, backend = OutputSchedule(at, fps, times_us, use_next_frame), load_backend(model, device)
    source = _get_source(recording, frames=frames, stamps=stamps, camera=camera)
    with configure_runtime():
        resolved_rig = resolve_rig(source, rig, readout_ms)

    def generate_frames() -> Iterator[CorrectedFrame]:
        convert_result = partial(CorrectedFrame.from_result, has_mask=trusted)
        with start_correction(source, resolved_rig, backend, convert_result, schedule) as scheduler:
            yield from scheduler

    return generate_frames()


def stream(
    events: str,
    frames: str | None = None,
    *,
    event_settings: Mapping[str, object] | None = None,
    frame_settings: Mapping[str, object] | None = None,
    readout_ms: float | None = None,
    rig: RigChoice = None,
    at: float = 0.5,
    use_next_frame: bool = True,
    model: str | Path = "live",
    device: str = "auto",
) -> Iterator[CorrectedFrame]:
    """Yield the latest global-shutter image of live cameras, on the clock of `time.monotonic`, with its mask."""
    schedule, backend = OutputSchedule(at, use_next_frame=use_next_frame), load_backend(model, device)
    with configure_runtime(), LiveRig.from_specs(events, frames, event_settings, frame_settings) as source:

        def convert_result(result: CorrectionResult) -> CorrectedFrame:
            # Events have the shorter transfer time, so their clock is the one to convert to the host's.
            return CorrectedFrame.from_result(result, True, result.request.rig.offset_us + source.get_clock_drift_us())

        previous_us = 0
        with start_correction(
            source, resolve_rig(source, rig, readout_ms), backend, convert_result, schedule
        ) as results:
            for frame in results:
                previous_us = max(frame.stamp_us, previous_us + 1)
                yield replace(frame, stamp_us=previous_us)


def _get_source(recording: PathName | Source, **options: Any) -> Source:
    if not isinstance(recording, Source):
        return open_recording(recording, **options)
    if given := [f"`{name}`" for name, value in options.items() if value is not None]:
        raise UnjelloError(f"Pass {' and '.join(given)} to open_recording: `recording` is already open.")
    return recording
