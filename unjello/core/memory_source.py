"""A source of frames and events that are already in memory."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import inf

import numpy as np

from unjello.core.events import Packets, Size
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.source import Source


class MemorySource(Source):
    def __init__(
        self,
        frames: Sequence[Frame],
        packets: Packets,
        event_size: Size,
        rig: Rig | None = None,
        edges: np.ndarray | None = None,
        name: str = "memory",
        imu: np.ndarray | None = None,
    ) -> None:
        self.frame_list, self.packets, self.event_size, self.name = frames, packets, event_size, name
        self._rig, self._edges = rig, super().read_trigger_edges() if edges is None else edges
        self._imu = imu

    @property
    def rig(self) -> Rig | None:
        return self._rig

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        later_indices = (index for index, frame in enumerate(self.frame_list) if frame.stamp_us > start_us)
        return iter(self.frame_list[max(next(later_indices, len(self.frame_list)) - 1, 0) :])

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        # `packets` may decode each item on access, so it is neither scanned nor sliced.
        first_index = max(bisect_left(self.packets, start_us, key=lambda packet: packet["t"][0]) - 1, 0)
        return (self.packets[index] for index in range(first_index, len(self.packets)))

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        if self._imu is not None and len(samples := self._imu[self._imu["t"] >= start_us]):
            yield samples

    def read_trigger_edges(self) -> np.ndarray:
        return self._edges
