"""Base classes for the event and frame halves of a recording, which may be in one file or in many."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from math import inf

import numpy as np

from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.triggers import EDGE_DTYPE


class EventReader:
    """The event camera's methods of `Source`. The base class represents a recording without events."""

    size: Size | None = None
    is_damaged = False

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return iter(())

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return iter(())

    def read_trigger_edges(self) -> np.ndarray:
        return np.empty(0, EDGE_DTYPE)

    def read_origin_us(self) -> int:
        """Return the timestamp that the vendor's tools show as zero."""
        return 0

    def read_span_us(self) -> tuple[int, int] | None:
        """Return the first and last event timestamps."""
        first, last = next(self.read_events(), None), deque(self.read_events(inf), 1)
        return None if first is None else (int(first["t"][0]), int((last[0] if last else first)["t"][-1]))


class FrameReader:
    """The frame camera's methods of `Source`. The base class represents a recording without frames."""

    is_damaged = False

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        return iter(())

    def read_timestamps_us(self) -> np.ndarray:
        return self._timestamps_us

    def get_span_us(self) -> tuple[int, int] | None:
        """Return the first and last timestamps, if they are known without decoding."""
        return None

    @cached_property
    def _timestamps_us(self) -> np.ndarray:
        return np.array([frame.stamp_us for frame in self.read_frames()], np.int64)
