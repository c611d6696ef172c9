"""A live source that is fed by the caller, whose timestamps and frame numbers it preserves."""

import threading
import weakref
from collections.abc import Iterator
from math import inf

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.cameras.live_buffer import LiveBuffer
from unjello.model.result import CorrectionResult
from unjello.pipeline.corrected_frame import CorrectedFrame

_MAX_CLOCK_DIFFERENCE_US = 5_000_000


class PushSource(LiveBuffer):
    def __init__(self, name: str, event_size: Size, has_two_clocks: bool) -> None:
        super().__init__(name, event_size, has_two_clocks=has_two_clocks)
        self.pushed_frame_count = 0
        self.uncalibrated_frame_count = 0  # pushed before the latest reader started
        self.expected_offset_us: int | None = 0  # event clock minus frame clock; None once it has been checked
        self.has_reader = threading.Event()
        self._origins: dict[int, tuple[int, int]] = {}  # by id(image): the frame's index and the caller's timestamp
        self._event_lag_us: int | None = None  # host clock minus rig clock, at the latest push
        self._frame_lag_us = 0

    def add_events(self, events: np.ndarray, end_us: int | None = None) -> None:
        """Take ownership of valid `events`. `end_us` is the time up to which the stream is complete."""
        end_us = int(events["t"][-1]) if end_us is None and len(events) else end_us
        if end_us is not None:
            self.push_events(events, end_us=end_us)
            self._event_lag_us = get_host_time_us() - end_us - (self.clock.event_shift_us or 0)

    def add_frame(self, frame: Frame) -> None:
        """Take ownership of `frame`, whose image must not have been added before."""
        self._check_shared_clock(frame)
        key = id(frame.image)
        self._origins[key] = self.pushed_frame_count, frame.stamp_us
        weakref.finalize(frame.image, self._origins.pop, key)
        self.pushed_frame_count += 1
        self._frame_lag_us = get_host_time_us() - frame.stamp_us
        self.push_frame(frame)

    def get_time_us(self) -> int:
        """Follow the pushed data, so that a replay that pauses or runs slowly does not count as late."""
        return get_host_time_us() - (self._frame_lag_us if self._event_lag_us is None else self._event_lag_us)

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        frames = super().read_frames(start_us)
        self.uncalibrated_frame_count = self.pushed_frame_count
        self.has_reader.set()
        return frames

    def convert_result(self, result: CorrectionResult, has_mask: bool) -> CorrectedFrame:
        """Return `result` with the caller's frame index and clock."""
        index, timestamp_us = self._origins[id(result.request.frame.image)]
        return CorrectedFrame.from_result(result, has_mask, timestamp_us - result.request.frame.stamp_us, index)

    def _check_shared_clock(self, frame: Frame) -> None:
        """Otherwise no frame would ever meet its events, and all would be corrected without them."""
        if self.has_two_clocks or self.expected_offset_us is None or self._event_lag_us is None:
            return
        difference_us = self.get_time_us() - frame.stamp_us - self.expected_offset_us
        if abs(difference_us) > _MAX_CLOCK_DIFFERENCE_US:
            raise UnjelloError(
                f"A frame at {frame.stamp_us} us arrived with events at {self.get_time_us()} us. If the cameras have "
                "separate clocks, set `two_clocks=True`."
            )
        self.expected_offset_us = None
