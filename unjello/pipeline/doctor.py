"""Checks a live rig step by step, for `unjello doctor` and the window, and formats the results for a bug report."""

import json
import platform
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from unjello.calibration.clip import CalibrationError
from unjello.calibration.priors import CalibrationPriors
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.source import Source
from unjello.drivers.cameras.discovery import DiscoveryResult, iterate_discovery
from unjello.drivers.cameras.live_buffer import LiveBuffer
from unjello.pipeline import doctor_checks as checks
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.doctor_checks import STEP_TITLES, CheckResult, StreamCounts
from unjello.pipeline.preview import make_preview_rig
from unjello.pipeline.signal_metrics import SignalMetrics, measure_signal
from unjello.pipeline.source_calibration import calibrate_live, wait_for_motion
from unjello.pipeline.synchronizer import synchronize

__all__ = ["STEP_TITLES", "CheckResult", "discover_devices", "format_report", "iterate_setup_results", "run_checks"]

REPORT_VERSION = 1
_STREAM_DURATION_S, _POLL_INTERVAL_S = 2.0, 0.1
_METRICS_STRIDE = 8
_LIBRARIES = ("unjello", "numpy", "numba", "opencv-python-headless", "torch", "dv-processing")
_OPTIONAL_LIBRARIES = ("neuromorphic-drivers", "pypylon", "harvesters", "cyclonedds")
_PATH_PATTERN = re.compile(r"""(?<![\w/])(?:/(?!(?:dev|etc|sys|usr)/)[^\s/'"]+/|~/|[A-Za-z]:\\)[^\s'"]*""")


def discover_devices(network: bool, progress: ProgressCallback = ignore_progress) -> DiscoveryResult:
    for devices in iterate_discovery(network):
        progress("Asking the camera drivers", devices.fraction_done)
    return devices


def run_checks(
    source: Source | None, network: bool = False, progress: ProgressCallback = ignore_progress
) -> Iterator[CheckResult]:
    """Yield one result for each of `STEP_TITLES`, in order. Nothing is stored: a calibration stays as it was.

    `source` is an open live source. Without one, only the libraries and permissions can be checked.
    """
    if not isinstance(source, LiveBuffer):
        yield from iterate_setup_results(discover_devices(network, progress))
        return
    yield CheckResult(checks.SETUP, "passed", f"Opened {source.name}.")
    yield (streams := checks.check_streams(_count_streams(source, progress), source.has_frames, source.notes))
    if streams.status == "failed":
        yield from _skip_steps(checks.FOCUS, "It needs both streams.")
        return
    frames, metrics = list(source.get_recent_clip().read_frames()), _measure_signals(source.get_recent_clip())
    try:
        clip = wait_for_motion(source, progress)
    except CalibrationError as error:
        yield CheckResult(checks.FOCUS, "failed", "It needs motion.", str(error))
        yield CheckResult(checks.OVERLAP, "skipped", "It needs motion.")
        clip, report = source.get_recent_clip(), None
    else:
        yield checks.check_focus(clip)
        try:
            clip, calibration = calibrate_live(source, CalibrationPriors(), progress)
        except CalibrationError as error:
            report = None
            yield CheckResult(checks.OVERLAP, "failed", "The events could not be matched to the frames.", str(error))
        else:
            *_, request = synchronize(clip, calibration.rig, report=(report := SyncReport()))
            yield checks.check_overlap(calibration.rig, request.frame.size, clip.event_size)
    if source.has_two_clocks:
        yield checks.check_triggers(clip, report)
    else:
        yield CheckResult(checks.TRIGGERS, "skipped", "Events and frames share one clock, so no pulses are needed.")
    yield checks.check_exposure(frames, metrics) if metrics else next(_skip_steps(checks.EXPOSURE, "Too few frames."))


def iterate_setup_results(devices: DiscoveryResult, open_error: str | None = None) -> Iterator[CheckResult]:
    """Yield the results of all steps for a rig that is not open."""
    yield checks.check_setup(devices, open_error)
    yield from _skip_steps(checks.STREAMS, "It needs open cameras.")


def format_report(results: Sequence[CheckResult], source: Source | None) -> str:
    """Return JSON text with the results, the cameras' settings and the versions, and no images or personal paths."""
    installed = {distribution.name.lower().replace("_", "-"): distribution for distribution in metadata.distributions()}
    connections = source.connections if source else ()
    report = {
        "unjello_doctor": REPORT_VERSION,
        "system": {"platform": platform.platform(), "python": platform.python_version()},
        "libraries": {name: installed[name].version for name in _LIBRARIES + _OPTIONAL_LIBRARIES if name in installed},
        "cameras": [
            {
                "driver": connection.spec.partition(":")[0],
                "name": connection.info.name,
                "settings": {name: control.value for name, control in connection.info.controls.items()},
            }
            for connection in connections
        ],
        "checks": [asdict(result) for result in results],
    }
    return json.dumps(_redact_paths(report), indent=2) + "\n"


def _skip_steps(first_title: str, reason: str) -> Iterator[CheckResult]:
    return (CheckResult(title, "skipped", reason) for title in STEP_TITLES[STEP_TITLES.index(first_title) :])


def _count_streams(source: LiveBuffer, progress: ProgressCallback) -> StreamCounts:
    def read_counters() -> list[int]:
        return [source.frame_count, source.event_count, source.losses.frame_count, source.losses.event_gap_count]

    start_s, initial_counts = time.monotonic(), read_counters()
    while (duration_s := time.monotonic() - start_s) < _STREAM_DURATION_S:
        progress("Measuring the streams", duration_s / _STREAM_DURATION_S)
        time.sleep(_POLL_INTERVAL_S)
    counts = (count - initial for count, initial in zip(read_counters(), initial_counts, strict=True))
    return StreamCounts(round(duration_s, 3), *counts)


def _measure_signals(clip: Source) -> list[SignalMetrics]:
    """Measured before the rig is moved, because motion hides flicker."""
    if next(clip.read_frames(), None) is None:
        return []
    requests = synchronize(clip, make_preview_rig(clip))
    return [measure_signal(request) for request in islice(requests, 0, None, _METRICS_STRIDE)]


def _redact_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    for directory in (Path.cwd(), Path.home()):  # first, because these may contain spaces
        value = value.replace(str(directory), "~/") if len(directory.parts) > 1 else value
    return _PATH_PATTERN.sub("<path>", value)
