"""Reads a whole recording, and reports what it holds and whether it is fit for correction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unjello.calibration.agreement import GOOD_SCORE, measure_agreement
from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.core.timestamps import count_missing_frames
from unjello.drivers.files.pulses.rigless_agreement import measure_best_agreement
from unjello.drivers.files.pulses.train import build_pulse_train
from unjello.pipeline.rig_resolution import needs_timing

# A silence is a gap if it is this long, and this many events on either side of it take a small part of its duration.
_MIN_GAP_US, _GAP_CONTEXT_EVENTS, _MAX_CONTEXT_FRACTION = 10_000, 500, 0.2
_SATURATED_LEVEL, _MAX_SATURATED_FRACTION = 254, 0.15
_MAX_EXPOSURE_US = 20_000
_MIN_AGREEMENT = 0.35
_MAX_LOST_FRACTION = 0.1  # of the events' duration

Info = dict[str, Any]


def describe_source(source: Source, rig: Rig | None = None) -> Info:
    """Return JSON-ready statistics of a finite source. `usable` is False if `problems` has any entry.

    The agreement is measured under `rig` or the source's own; without either, under the best view and clock offset.
    """
    rig = rig or source.rig
    info = _describe_events(source) | _describe_frames(source)
    edges = source.read_trigger_edges()
    train = build_pulse_train(edges)
    info |= {
        "trigger_edges": len(edges),
        "trigger_pulses": int(np.count_nonzero(train.is_observed)) if train else 0,
        "imu_samples": sum(map(len, source.read_imu())),
        "readout_ms": rig and rig.shutter.readout_us / 1e3,
    }
    agreement, rig_problem = _measure_agreement(source, rig, info)
    info |= {"agreement": agreement and round(agreement, 2), "damaged": source.is_damaged}
    problems, warnings = _assess(info, source.name)
    problems += filter(None, [rig_problem])
    return info | {"usable": not problems, "problems": problems, "warnings": warnings, "notes": list(source.notes)}


@dataclass
class _GapDetector:
    """Finds silences that begin and end abruptly. A scene that comes to rest fades out instead."""

    gaps_us: list[tuple[int, int]] = field(default_factory=list)
    _recent_us: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def add_timestamps(self, t_us: np.ndarray) -> None:
        t_us, context = np.concatenate([self._recent_us, t_us]), _GAP_CONTEXT_EVENTS
        for index in context + np.flatnonzero(np.diff(t_us[context:-context]) >= _MIN_GAP_US):
            before_us, start_us, end_us, after_us = t_us[
                [index - context, index, index + 1, index + 1 + context]
            ].tolist()
            if max(start_us - before_us, after_us - end_us) <= _MAX_CONTEXT_FRACTION * (end_us - start_us):
                self.gaps_us.append((start_us, end_us))
        self._recent_us = t_us[-2 * context - 1 :]


def _describe_events(source: Source) -> Info:
    event_count = on_count = 0
    span_us: list[int] = []
    detector = _GapDetector()
    for packet in source.read_events():
        event_count, on_count = event_count + len(packet), on_count + int(np.count_nonzero(packet["on"]))
        span_us = [span_us[0] if span_us else int(packet["t"][0]), int(packet["t"][-1])]
        detector.add_timestamps(packet["t"])
    gaps_us: list[list[int]] = []
    for start_us, end_us in sorted([*source.get_event_gaps_us(), *detector.gaps_us]):
        if gaps_us and start_us <= gaps_us[-1][1]:
            gaps_us[-1][1] = max(gaps_us[-1][1], end_us)
        else:
            gaps_us.append([start_us, end_us])
    return {
        "events": event_count,
        "on_events": on_count,
        "event_size": list(source.event_size) if source.has_events else None,
        "event_span_us": span_us or None,
        "event_gaps_us": gaps_us,
    }


def _describe_frames(source: Source) -> Info:
    size, timestamps_us, exposures_us, saturated_sum = None, [], [], 0.0
    for frame in source.read_frames():
        size = size or list(frame.size)
        timestamps_us.append(int(frame.stamp_us))
        exposures_us.append(int(frame.exposure_us))
        saturated_sum += float(np.mean(frame.grey >= _SATURATED_LEVEL))
    count, intervals_us = len(timestamps_us), np.diff(timestamps_us).tolist()
    period_us = float(np.median(intervals_us)) if count > 1 else 0
    missing_count = sum(count_missing_frames(interval, period_us) for interval in intervals_us) if period_us > 0 else 0
    return {
        "frames": count,
        "frame_size": size,
        "frame_span_us": [timestamps_us[0], timestamps_us[-1]] if count else None,
        "frame_rate": round(1e6 / period_us, 3) if period_us > 0 else None,
        "dropped_frames": max(missing_count, source.dropped_frames),
        "exposure_us": exposures_us[0] if count else None,
        "exposure_range_us": [min(exposures_us), max(exposures_us)] if count else None,
        "saturated_fraction": round(saturated_sum / count, 4) if count else None,
    }


def _measure_agreement(source: Source, rig: Rig | None, info: Info) -> tuple[float | None, str | None]:
    """Return the correlation of frame and event changes (None if nothing moves), and what is wrong."""
    if not info["events"] or info["frames"] < 2:
        return None, None
    if rig is not None:
        try:
            rig.check_sizes(tuple(info["frame_size"]), source.event_size)
        except UnjelloError as error:
            return None, str(error)
        if not needs_timing(source, rig):
            score, problem = measure_agreement(source, rig)
            if problem or score is None or score >= _MIN_AGREEMENT:
                return score, problem
            return score, f"The events do not show the frames' motion under this rig (agreement {score:.2f})."
    score = measure_best_agreement(source, info["event_span_us"])
    if score is not None and score < _MIN_AGREEMENT:
        return score, (
            f"The events do not show the frames' motion (agreement {score:.2f}). Check that both are from the same "
            "recording, that they started within 5 s of each other, and that the cameras' views overlap."
        )
    return score, None


def _assess(info: Info, name: str) -> tuple[list[str], list[str]]:
    """Return the findings that prevent a good correction, and those that only degrade it."""
    problems, warnings = list[str](), list[str]()
    frame_count, pulse_count, dropped_count = info["frames"], info["trigger_pulses"], info["dropped_frames"]
    if not frame_count:
        problems.append(f"{name} has no frames, so there is nothing to correct.")
    if not info["events"]:
        warnings.append(f"{name} has no events, so its frames are corrected from each other, which is less accurate.")
    if info["damaged"]:
        warnings.append(f"{name} is damaged; only the readable parts are used.")
    if gaps_us := info["event_gaps_us"]:
        lost_us, duration_us = sum(end - start for start, end in gaps_us), np.ptp(info["event_span_us"] or 0)
        (problems if lost_us > _MAX_LOST_FRACTION * duration_us else warnings).append(
            f"Events are missing for {lost_us / 1e6:.3f} of {duration_us / 1e6:.3f} s (gaps: {len(gaps_us)}). Lower "
            "the event rate, or record on a less busy computer."
        )
    if _MIN_AGREEMENT <= (info["agreement"] or 0) < GOOD_SCORE:
        warnings.append(
            f"Events and frames agree weakly ({info['agreement']}). Check the focus, the light and the rig."
        )
    if dropped_count:
        warnings.append(f"{dropped_count} of {frame_count + dropped_count} frames were dropped.")
    if frame_count and pulse_count and pulse_count not in (frame_count, frame_count + dropped_count):
        warnings.append(f"There are {pulse_count} trigger pulses for {frame_count} frames.")
    if frame_count and info["saturated_fraction"] > _MAX_SATURATED_FRACTION:
        warnings.append(f"{info['saturated_fraction']:.0%} of the pixels are saturated. Lower the exposure or gain.")
    if frame_count and (exposure_us := info["exposure_range_us"][1]) > _MAX_EXPOSURE_US:
        warnings.append(f"Exposures of up to {exposure_us / 1e3:.1f} ms blur fast motion. Shorten the exposure.")
    if frame_count and info["events"] and not info["exposure_range_us"][1]:
        warnings.append("The exposure is unknown. Add a column for it to the timestamp file.")
    return problems, warnings
