"""Selects the few seconds of frames that calibration uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from unjello.calibration.motion import (
    SUFFICIENT_TRAVEL,
    FrameMotion,
    compute_varied_travel,
    make_thumbnail,
    measure_motion,
)
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.source import Source

MOTION_ADVICE = "Point the rig at something with detail, and turn it back and forth for two seconds."

_MIN_FRAME_COUNT, _MAX_FRAME_COUNT = 4, 61
_MIN_INTERVAL_US = 14_000  # frames that follow sooner are skipped
_MAX_INTERVAL_US = 500_000
_MAX_DURATION_US = 4_000_000
_MAX_SIDE_PX = 1400
_CANDIDATE_COUNT = 8  # clips spread over a long recording, tried in order until one has enough motion
_MIN_TRAVEL, _MIN_TEXTURED_FRACTION = 0.004, 0.02


class CalibrationError(UnjelloError):
    pass


@dataclass
class CalibrationClip:
    frames: list[Frame]  # gray, and downsampled if they were large
    frame_size: Size  # as captured
    motions: list[FrameMotion]  # between consecutive frames

    @property
    def timestamps_us(self) -> np.ndarray:
        return np.array([frame.stamp_us for frame in self.frames])

    @property
    def period_us(self) -> float:
        return float(np.median(np.diff(self.timestamps_us)))

    @property
    def exposure_us(self) -> float:
        return float(np.median([frame.exposure_us for frame in self.frames]))

    @property
    def mid_exposures_us(self) -> np.ndarray:
        """Of each frame's first row, from the first frame's timestamp."""
        return self.timestamps_us - self.frames[0].stamp_us + [frame.exposure_us / 2 for frame in self.frames]


def select_calibration_clip(source: Source, span_us: tuple[int, int] | None = None) -> CalibrationClip:
    """Return the first clip with enough motion, or else the one with the most. `span_us` limits where it starts."""
    span_us = span_us or source.get_frame_span_us()
    if span_us is None or not source.has_events:
        raise CalibrationError(f"Calibration needs frames and events, and {source.name} does not have both.")
    best: CalibrationClip | None = None
    for start_us in _list_clip_starts_us(*span_us):
        clip = read_calibration_clip(source, start_us)
        if best is None or compute_varied_travel(clip.motions) > compute_varied_travel(best.motions):
            best = clip
        if compute_varied_travel(best.motions) >= SUFFICIENT_TRAVEL:
            break
    assert best is not None
    if best.motions and np.median([motion.textured_fraction for motion in best.motions]) < _MIN_TEXTURED_FRACTION:
        raise CalibrationError(
            f"The images have too little texture to measure motion. Check the focus and the light. {MOTION_ADVICE}"
        )
    if len(best.frames) < _MIN_FRAME_COUNT:
        raise CalibrationError(
            f"Measuring motion needs {_MIN_FRAME_COUNT} consecutive frames; got {len(best.frames)}. {MOTION_ADVICE}"
        )
    if sum(motion.travel for motion in best.motions) < _MIN_TRAVEL:
        raise CalibrationError(f"There is too little motion to calibrate from. {MOTION_ADVICE}")
    return best


def read_calibration_clip(source: Source, start_us: float, max_frame_count: int = _MAX_FRAME_COUNT) -> CalibrationClip:
    """Read frames from `start_us` up to the first gap, clock restart or change of size."""
    frames, size = list[Frame](), (0, 0)
    for frame in source.read_frames(start_us):
        interval_us = frame.stamp_us - frames[-1].stamp_us if frames else _MIN_INTERVAL_US
        if frames and (
            frame.size != size
            or not 0 <= interval_us <= _MAX_INTERVAL_US
            or frame.stamp_us - frames[0].stamp_us > _MAX_DURATION_US
        ):
            break
        if frame.stamp_us >= start_us and interval_us >= _MIN_INTERVAL_US:
            size, factor = frame.size, -(-max(frame.size) // _MAX_SIDE_PX)
            gray = cv2.resize(frame.grey, (size[0] // factor, size[1] // factor), interpolation=cv2.INTER_AREA)
            frames.append(Frame(gray, frame.stamp_us, frame.exposure_us))
        if len(frames) == max_frame_count:
            break
    return CalibrationClip(frames, size, [measure_motion(*pair) for pair in pairwise(map(make_thumbnail, frames))])


def _list_clip_starts_us(first_us: int, last_us: int) -> Iterator[float]:
    """Yield the first few seconds densely, and then the rest of the span sparsely."""
    early_us = np.arange(first_us, max(last_us - 1e6, first_us + 1), 1.5e6)[: _CANDIDATE_COUNT // 2]
    yield from early_us.tolist()
    if last_us - early_us[-1] > 3e6:
        yield from np.linspace(early_us[-1] + 1.5e6, last_us - 2e6, _CANDIDATE_COUNT).tolist()
