"""The individual checks of `doctor`. Each judges data that has been collected, and names the remedy for a fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from unjello.core.events import EVENT_DTYPE, Size
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.core.triggers import EDGE_LEVELS, get_edge_times
from unjello.drivers.cameras.discovery import DiscoveryResult
from unjello.estimation.focus import EVENTS_PER_PIXEL, estimate_event_blur_px, estimate_frame_blur_px
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.health_readings import MAX_EXPOSURE_US
from unjello.pipeline.signal_metrics import SignalMetrics

Status = Literal["passed", "warning", "failed", "skipped"]

SETUP, STREAMS, FOCUS, OVERLAP, TRIGGERS, EXPOSURE = STEP_TITLES = (
    "Libraries and permissions",
    "Camera streams",
    "Focus",
    "Overlap of the views",
    "Trigger pulses",
    "Exposure and flicker",
)
_MAX_FRAME_BLUR_PX, _MAX_EVENT_BLUR_PX, _FOCUS_WIDTH_PX, _FOCUS_SAMPLE_COUNT = 4.0, 5.0, 960, 12
_MIN_OVERLAP, _GOOD_OVERLAP, _OVERLAP_GRID_SIDE = 0.3, 0.8, 50
_MIN_MATCHED_FRACTION, _PULSE_RATIO_RANGE = 0.9, (0.8, 1.2)
_MAX_CLIPPED_FRACTION, _MIN_MEAN_GRAY, _MAX_EXPOSURE_VARIATION = 0.15, 25, 0.05


@dataclass(frozen=True)
class CheckResult:
    title: str
    status: Status
    finding: str
    remedy: str = ""
    measurements: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fault:
    is_present: bool
    status: Status
    finding: str
    remedy: str


@dataclass(frozen=True)
class StreamCounts:
    """What a live source delivered in `duration_s`."""

    duration_s: float
    frame_count: int
    event_count: int
    lost_frame_count: int
    event_gap_count: int


def make_result(title: str, summary: str, faults: Sequence[Fault], **measurements: Any) -> CheckResult:
    faults = [fault for fault in faults if fault.is_present]
    status: Status = (
        "failed" if any(fault.status == "failed" for fault in faults) else "warning" if faults else "passed"
    )
    finding = " ".join([summary, *(fault.finding for fault in faults)]).strip()
    return CheckResult(title, status, finding, " ".join(fault.remedy for fault in faults).strip(), measurements)


def check_setup(devices: DiscoveryResult, open_error: str | None = None) -> CheckResult:
    """The drivers' messages name their own remedies."""
    cameras = [camera for camera in devices.cameras if not camera.spec.startswith("simulated-")]
    problems = [*devices.problems, *(f"{camera.name}: {camera.problem}" for camera in cameras if camera.problem)]
    has_event_camera = any(camera.streams != "frames" for camera in cameras)
    hints = " ".join(devices.hints)
    faults = [
        Fault(bool(open_error), "failed", open_error or "", ""),
        Fault(bool(problems), "failed", "A camera or a driver cannot be used.", " ".join(dict.fromkeys(problems))),
        Fault(
            not has_event_camera,
            "failed",
            "No event camera was found.",
            f"Connect it to a USB 3 port, and install its library if it is among these. {hints}",
        ),
    ]
    summary = f"Found {', '.join(f'{camera.name} ({camera.spec})' for camera in cameras)}." if cameras else ""
    return make_result(SETUP, summary, faults, hints=list(devices.hints))


def check_streams(counts: StreamCounts, has_frames: bool, notes: Sequence[str]) -> CheckResult:
    fps, events_per_s = counts.frame_count / counts.duration_s, counts.event_count / counts.duration_s
    faults = [
        Fault(bool(notes), "failed", " ".join(notes), "Check the cables, and avoid unpowered USB hubs."),
        Fault(not has_frames, "failed", "There is no frame camera.", "Choose one too."),
        Fault(
            has_frames and not counts.frame_count,
            "failed",
            "No frames arrive.",
            "If the frame camera waits for pulses, start their source or set trigger=off.",
        ),
        Fault(
            not counts.event_count,
            "failed",
            "No events arrive.",
            "Remove the lens cap, open the aperture, and lower the contrast thresholds.",
        ),
        Fault(
            counts.lost_frame_count > 0,
            "warning",
            f"{counts.lost_frame_count} frames were lost.",
            "Give the frame camera its own USB port, or lower its frame rate or size.",
        ),
        Fault(
            counts.event_gap_count > 0,
            "warning",
            f"The event stream had {counts.event_gap_count} gaps.",
            "Set rate_limit_mev or raise the contrast thresholds, and close other programs.",
        ),
    ]
    summary = f"{fps:.1f} frames/s and {events_per_s / 1e6:.2f} million events/s."
    return make_result(STREAMS, summary, faults, **vars(counts))


def check_focus(clip: Source) -> CheckResult:
    """`clip` has motion. Its sharpest frame counts, since the others also have motion blur."""
    frames = list(clip.read_frames())
    frames = frames[:: max(len(frames) // _FOCUS_SAMPLE_COUNT, 1)]
    scale = min(_FOCUS_WIDTH_PX / frames[0].size[0], 1)
    size = round(frames[0].size[0] * scale), round(frames[0].size[1] * scale)
    frame_blur_px = min(estimate_frame_blur_px(frame.resize(size).grey) for frame in frames)
    event_blur_px = float(np.median([_measure_event_blur_px(clip, frame) for frame in frames]))
    remedy = "Turn its focus ring until its meter in the window's Cameras tab peaks."
    faults = [
        Fault(frame_blur_px > _MAX_FRAME_BLUR_PX, "warning", "The frames look defocused.", f"Frame camera: {remedy}"),
        Fault(event_blur_px > _MAX_EVENT_BLUR_PX, "warning", "The events look defocused.", f"Event camera: {remedy}"),
    ]
    frame_blur_px, event_blur_px = (round(min(blur_px, 99), 1) for blur_px in (frame_blur_px, event_blur_px))
    summary = f"Edges have a blur of {frame_blur_px} px in the frames and {event_blur_px} px in the events."
    return make_result(FOCUS, summary, faults, frame_blur_px=frame_blur_px, event_blur_px=event_blur_px)


def check_overlap(rig: Rig, frame_size: Size, event_size: Size) -> CheckResult:
    fractions = (np.arange(_OVERLAP_GRID_SIDE) + 0.5) / _OVERLAP_GRID_SIDE
    positions = np.stack(np.meshgrid(fractions, fractions), -1).reshape(-1, 2) * frame_size - 0.5
    pixels = rig.get_alignment(event_size).map_to_sensor(positions, event_size) + 0.5
    overlap = float(((pixels >= 0) & (pixels <= event_size)).all(-1).mean())
    fault = Fault(
        overlap < _GOOD_OVERLAP,
        "failed" if overlap < _MIN_OVERLAP else "warning",
        "The rest is corrected without events.",
        "Aim both cameras at the same point, and give the event camera a lens at least as wide as the frame camera's.",
    )
    readout_ms, direction = round(rig.shutter.readout_us / 1e3, 2), rig.shutter.direction
    shutter = f"The readout is {readout_ms} ms, {direction}." if readout_ms else "The shutter is global."
    summary = f"{shutter} The events cover {overlap:.0%} of the frame."
    return make_result(OVERLAP, summary, [fault], overlap=round(overlap, 3), readout_ms=readout_ms, direction=direction)


def check_triggers(clip: Source, report: SyncReport | None) -> CheckResult:
    """`report` is of `clip` under its calibrated rig, or None if it could not be calibrated."""
    timestamps_us = clip.read_timestamps_us()
    pulses_us = max((get_edge_times(clip.read_trigger_edges(), edge) for edge in EDGE_LEVELS), key=len)
    if len(pulses_us) < 3:
        remedy = (
            "A trigger line is optional, and makes the clock offset exact. If there is one, set strobe=LINE on the "
            "frame camera, connect the grounds, and give an open-collector output a pull-up resistor."
        )
        return CheckResult(TRIGGERS, "warning", "No pulses arrive.", remedy, {"pulses_per_frame": 0})
    ratio = round(float(np.median(np.diff(timestamps_us)) / np.mean(np.diff(pulses_us))), 2)
    has_too_few, has_too_many = ratio < _PULSE_RATIO_RANGE[0], ratio > _PULSE_RATIO_RANGE[1]
    is_unmatched = report is not None and report.matched_count < _MIN_MATCHED_FRACTION * report.frame_count
    faults = [
        Fault(has_too_few, "failed", "Pulses are missing.", "Check the signal's voltage and pull-up resistor."),
        Fault(
            has_too_many,
            "failed",
            "There are more pulses than frames.",
            "Slow the pulse source to a rate that the frame camera can follow, or shield the line from noise.",
        ),
        Fault(
            is_unmatched and not has_too_few and not has_too_many,
            "failed",
            "The pulses are not in phase with the frames.",
            "Set trigger=LINE if one source pulses both cameras, or strobe=LINE if the frame camera sends the pulses.",
        ),
    ]
    summary, measurements = f"{ratio} pulses per frame.", {"pulses_per_frame": ratio} | (vars(report) if report else {})
    if report is not None:
        summary += f" {report.matched_count} of {report.frame_count} frames match a pulse."
    return make_result(TRIGGERS, summary, faults, **measurements)


def check_exposure(frames: Sequence[Frame], metrics: Sequence[SignalMetrics]) -> CheckResult:
    exposures_us = [frame.exposure_us for frame in frames]
    exposure_us, mean_gray = int(np.median(exposures_us)), float(np.mean([f.grey[::8, ::8].mean() for f in frames]))
    clipped_fraction = float(np.median([metric.clipped_fraction for metric in metrics]))
    frequencies_hz = [metric.flicker_hz for metric in metrics if metric.flicker_hz]
    flicker_hz = max(frequencies_hz, key=frequencies_hz.count) if len(frequencies_hz) > len(metrics) / 4 else None
    faults = [
        Fault(
            exposure_us > MAX_EXPOSURE_US,
            "warning",
            "It blurs fast motion.",
            f"Add light or gain, and set exposure_us to {MAX_EXPOSURE_US} or less.",
        ),
        Fault(
            bool(np.ptp(exposures_us) > _MAX_EXPOSURE_VARIATION * exposure_us),
            "warning",
            "It changes from frame to frame.",
            "Turn auto-exposure off.",
        ),
        Fault(
            clipped_fraction > _MAX_CLIPPED_FRACTION,
            "warning",
            f"{clipped_fraction:.0%} of the pixels are clipped.",
            "Lower the exposure or the gain.",
        ),
        Fault(
            mean_gray < _MIN_MEAN_GRAY, "warning", "The frames are dark.", "Add light or gain, or open the aperture."
        ),
        Fault(
            flicker_hz is not None,
            "warning",
            f"The light flickers at {flicker_hz} Hz.",
            f"Use daylight or DC lamps, or set anti_flicker={(flicker_hz or 0) // 2}Hz if the event camera has it.",
        ),
    ]
    summary = f"The exposure is {exposure_us / 1e3:.3g} ms." if exposure_us else "The exposure is not reported."
    measurements = {"mean_gray": round(mean_gray), "clipped_fraction": round(clipped_fraction, 3)}
    return make_result(EXPOSURE, summary, faults, exposure_us=exposure_us, flicker_hz=flicker_hz, **measurements)


def _measure_event_blur_px(clip: Source, frame: Frame) -> float:
    required_count, packets = round(EVENTS_PER_PIXEL * clip.event_size[0] * clip.event_size[1]), []
    for packet in clip.read_events(frame.stamp_us):
        packets.append(packet[np.searchsorted(packet["t"], frame.stamp_us) :][:required_count])
        if sum(map(len, packets)) >= required_count:
            break
    events = np.concatenate([np.empty(0, EVENT_DTYPE), *packets], dtype=EVENT_DTYPE)
    return estimate_event_blur_px(events[:required_count], clip.event_size)
