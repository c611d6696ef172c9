"""Estimates the offset between a camera's clock and the host's from the arrival times of its data."""

import time
from collections import deque

MAX_DRIFT = 200e-6  # between two crystal oscillators
_WINDOW_S = 8
_CONGESTED_US = 5000  # a whole window whose data is this late is a backlog, and not drift
_MAX_CONGESTION_US = 60_000_000
_RESTART_BACKWARD_US, _RESTART_FORWARD_US = 100_000, 1_000_000


def get_host_time_us() -> int:
    """Return the time on the monotonic clock that all processes share."""
    return time.monotonic_ns() // 1000


class ClockOffsetEstimator:
    """Follows the lower envelope of arrival time minus camera time: data is delayed by varying amounts, never early.

    The estimate falls at once, but rises no faster than clocks drift, so a backlog does not move it.
    """

    def __init__(self) -> None:
        self.offset_us = 0.0  # host clock minus camera clock
        self._minima = deque[list[int]]()  # per second of arrival time: [second, minimum difference]
        self._previous: tuple[int, int] | None = None
        self._uncongested_at_us = 0

    def reset(self) -> None:
        """Treat the next sample as the start of a new camera clock."""
        self._previous = None

    def update(self, camera_us: int, arrival_us: int) -> bool:
        """Add one sample, and return whether the camera clock has just started or restarted."""
        difference_us, second = arrival_us - camera_us, arrival_us // 1_000_000
        previous, self._previous = self._previous, (camera_us, arrival_us)
        if (
            previous is None
            or camera_us < previous[0] - _RESTART_BACKWARD_US
            or difference_us < self.offset_us - _RESTART_FORWARD_US
        ):
            self._minima = deque([[second, difference_us]])
            self.offset_us, self._uncongested_at_us = difference_us, arrival_us
            return True
        if self._minima[-1][0] != second:
            self._minima.append([second, difference_us])
        self._minima[-1][1] = min(self._minima[-1][1], difference_us)
        while self._minima[0][0] < second - _WINDOW_S:
            self._minima.popleft()
        error_us = min(minimum for _, minimum in self._minima) - self.offset_us
        if error_us < _CONGESTED_US:
            self.offset_us += min(error_us, MAX_DRIFT * max(arrival_us - previous[1], 0))
            self._uncongested_at_us = arrival_us
        elif arrival_us - self._uncongested_at_us > _MAX_CONGESTION_US:
            self.offset_us += error_us  # the camera clock has paused, or the transfer time has changed for good
        return False
