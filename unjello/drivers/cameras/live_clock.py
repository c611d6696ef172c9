"""Puts the timestamps of two live cameras on one clock, the rig clock.

The rig clock is the event camera's clock plus a constant. Frame timestamps get a shift that changes no faster than
clocks drift, so neither stream ever inherits the jitter of its arrival times. What the arrival times reveal later
about the first shift goes into `offset_correction_us`, until the images have confirmed the offset.
"""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from unjello.core.frames import Frame
from unjello.core.timestamps import smooth_timestamps
from unjello.drivers.cameras.clock_offset import MAX_DRIFT, ClockOffsetEstimator

_MIN_STEP_US = 2000  # smaller changes of the arrival estimate are slewed into the frame shift
_MAX_IGNORED_STEP_US = 200_000  # a larger one is a clock jump, and revokes the confirmation
_SMOOTHED_TIMESTAMP_COUNT = 90


class LiveClock:
    """Thread-safe. With `keeps_timestamps` the rig clock starts as the event clock, otherwise as the host clock."""

    def __init__(self, has_two_clocks: bool, keeps_timestamps: bool, get_host_time_us: Callable[[], int]) -> None:
        self.has_two_clocks, self._keeps_timestamps = has_two_clocks, keeps_timestamps
        self._get_host_time_us, self._lock = get_host_time_us, threading.RLock()
        self._event_estimator, self._frame_estimator = ClockOffsetEstimator(), ClockOffsetEstimator()
        self._host_timestamps_us = deque[int](maxlen=_SMOOTHED_TIMESTAMP_COUNT)
        self._frame_shift_us, self._drift_us = 0.0, 0
        self._last_frame_us: int | None = None
        self.event_shift_us: int | None = None  # rig clock minus event camera clock
        self.arrival_correction_us = 0  # the correction that the arrival times alone give
        self.offset_correction_us = 0  # to add to a rig's `offset_us`
        self.is_offset_confirmed = False

    def get_drift_us(self) -> int:
        """Return the host clock minus the rig clock."""
        return self._drift_us

    def get_time_us(self) -> int:
        return self._get_host_time_us() - self._drift_us

    def confirm_offset(self, correction_us: int) -> None:
        """Set the correction from the images. Arrival times no longer change it."""
        with self._lock:
            self.offset_correction_us, self.is_offset_confirmed = correction_us, True

    def refine_offset(self, correction_us: int) -> None:
        """Follow the triggers with a confirmed correction."""
        with self._lock:
            if self.is_offset_confirmed:
                self.offset_correction_us = correction_us

    def revoke_confirmation(self) -> None:
        with self._lock:
            self.is_offset_confirmed = False

    def reset_event_clock(self) -> None:
        with self._lock:
            self._event_estimator.reset()

    def reset_frame_clock(self) -> None:
        with self._lock:
            self._frame_estimator.reset()

    def update_event_clock(self, camera_us: int, arrival_us: int, min_shift_us: float) -> tuple[int, bool]:
        """Return the event shift and whether the camera clock has restarted; a new shift is >= `min_shift_us`."""
        with self._lock:
            has_restarted, shift_us = self._event_estimator.update(camera_us, arrival_us), self.event_shift_us
            if has_restarted or shift_us is None:
                keeps_shift = self._keeps_timestamps and (shift_us is None or not self.has_two_clocks)
                preferred_us = (shift_us or 0) if keeps_shift else arrival_us - camera_us - self._drift_us
                has_restarted, shift_us = shift_us is not None, int(max(preferred_us, min_shift_us))
                self.event_shift_us, self.is_offset_confirmed = shift_us, False
            self._drift_us = round(self._event_estimator.offset_us) - shift_us
            return shift_us, has_restarted

    def convert_frame_time_us(self, frame: Frame, arrival_us: int, is_host_stamped: bool) -> int | None:
        """Return the frame's timestamp on the rig clock, or None until the first events have defined that clock."""
        with self._lock:
            if not self.has_two_clocks:
                shift_us = (self.event_shift_us or 0) if self._keeps_timestamps else self.event_shift_us
                return None if shift_us is None else frame.stamp_us + shift_us
            if self._keeps_timestamps and self.event_shift_us is None:
                return None
            if self._frame_estimator.update(frame.stamp_us + frame.exposure_us, arrival_us):
                self._host_timestamps_us.clear()
                self._last_frame_us, self.is_offset_confirmed = None, False
            # Host timestamps need no offset, and the minimum of their delays would only add noise.
            self._follow_shift((0 if is_host_stamped else self._frame_estimator.offset_us) - self._drift_us, frame)
            shift_us = round(self._frame_shift_us)
            if not is_host_stamped:
                return frame.stamp_us + shift_us
            self._host_timestamps_us.append(frame.stamp_us)
            timestamps_us = np.array(self._host_timestamps_us)
        return int(smooth_timestamps(timestamps_us)[-1]) + shift_us

    def _follow_shift(self, target_us: float, frame: Frame) -> None:
        error_us = target_us - self._frame_shift_us - self.arrival_correction_us
        last_frame_us, self._last_frame_us = self._last_frame_us, frame.stamp_us
        if last_frame_us is None:
            self._frame_shift_us += error_us
        elif abs(error_us) < _MIN_STEP_US:
            max_slew_us = MAX_DRIFT * abs(frame.stamp_us - last_frame_us)
            self._frame_shift_us += min(max(error_us, -max_slew_us), max_slew_us)
        else:
            self.arrival_correction_us += round(error_us)
            self.is_offset_confirmed &= abs(error_us) < _MAX_IGNORED_STEP_US
            if not self.is_offset_confirmed:
                self.offset_correction_us += round(error_us)
