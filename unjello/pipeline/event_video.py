"""Exports the events alone, accumulated into images. This needs no frames and no rig."""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from math import inf

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import accumulate_counts, slice_events
from unjello.core.frames import Frame
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.source import Source
from unjello.pipeline.correction import OutputSchedule
from unjello.pipeline.export import ExportSummary
from unjello.pipeline.export_options import GEOMETRY_OPTIONS, ExportOptions, check_export
from unjello.pipeline.image_clock import RESTART_STEP_US
from unjello.pipeline.panes import draw_event_counts
from unjello.pipeline.sinks import video

_MAX_IDLE_US = 10_000_000  # longer intervals without events are skipped


def export_events(
    source: Source, schedule: OutputSchedule, options: ExportOptions, progress: ProgressCallback = ignore_progress
) -> ExportSummary:
    """Write a video with one image per 1 / `schedule.fps` seconds of events. The range is on the event clock."""
    if options.kind != "video":
        raise UnjelloError(
            f"Events alone are exported as a video ({', '.join(video.VIDEO_SUFFIXES)}); got {options.out}."
        )
    for name in ("panes", *GEOMETRY_OPTIONS):
        if getattr(options, name):
            raise UnjelloError(f"`{name}=True` has no effect on a video of events.")
    check_export(source, schedule, options)
    summary, fps = ExportSummary(), schedule.fps or video.SLOW_MOTION_FPS
    first_us, last_us = get_event_span_us(source)
    start_us, end_us = max(first_us, schedule.start_us), min(last_us + 1, schedule.end_us)
    if schedule.start_us > last_us:
        raise UnjelloError(f"`start` is after the last event; the events run for {(last_us - first_us) / 1e6:.3f} s.")

    def draw_frames() -> Iterator[Frame]:
        for time_us, counts in _accumulate_events(source, start_us, schedule.end_us, 1e6 / fps, summary.notes):
            progress("Drawing events", min(max((time_us - start_us) / max(end_us - start_us, 1), 0), 1))
            yield Frame(draw_event_counts(counts.clip(-127, 127).astype(np.int8)), round(time_us))

    playback_fps = video.get_playback_fps(fps)
    summary.image_count = video.write_video(options.out, draw_frames(), playback_fps, is_lossless=options.lossless)
    return summary


def get_event_span_us(source: Source) -> tuple[int, int]:
    """Return the timestamps of the first and last events."""
    first = next(source.read_events(), None)
    if first is None:
        raise UnjelloError(f"{source.name} has no events.")
    return int(first["t"][0]), int(deque(chain([first], source.read_events(inf)), 1)[0]["t"][-1])


def _accumulate_events(
    source: Source, start_us: float, end_us: float, period_us: float, notes: list[str]
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the start of each period and its (H, W) ON minus OFF counts."""
    counts, last_us = np.zeros(source.event_size[::-1], np.int32), -inf
    for packet in source.read_events(start_us):
        first_us = int(packet["t"][0])
        if last_us > start_us - period_us and not -RESTART_STEP_US < first_us - last_us < _MAX_IDLE_US:
            notes.append(f"The video skips a step of {(first_us - last_us) / 1e6:+.1f} s in the event timestamps.")
            start_us += first_us - last_us
        last_us = int(packet["t"][-1])
        while True:
            for part in slice_events([packet], start_us, min(start_us + period_us, end_us)):
                accumulate_counts(counts, part, -1)
            if last_us < start_us + period_us or start_us + period_us >= end_us - 1:
                break
            yield start_us, counts
            counts, start_us = np.zeros_like(counts), start_us + period_us
        if last_us >= end_us:
            break
    yield start_us, counts
