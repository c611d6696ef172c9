"""Shows a source that cannot be corrected, because it has no rig yet or no frames."""

import time
from collections import deque
from collections.abc import Iterator
from math import inf

import numpy as np

from unjello.core.alignment import Alignment
from unjello.core.events import slice_events
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.core.source import Source

_BLANK_FRAME_PERIOD_US = 33_333
_MAX_SHARED_CLOCK_OFFSET_US = 2_000_000
_RATE_WINDOW_RANGE_US = (1000, 10_000)


def make_preview_rig(source: Source) -> Rig:
    """Return a rig that is good enough to show both streams side by side, but not to correct."""
    frame, packet = next(source.read_frames(), None), None if source.is_live else next(source.read_events(), None)
    offset_us = 0 if frame is None or packet is None else int(packet["t"][0]) - frame.stamp_us
    alignment = None if frame is None else Alignment.from_equal_field_of_view(frame.size, source.event_size)
    return Rig(Shutter(0), offset_us if abs(offset_us) > _MAX_SHARED_CLOCK_OFFSET_US else 0, alignment)


class BlankFrameSource(Source):
    """Adds black frames to a source of events, to pace its playback."""

    def __init__(self, source: Source) -> None:
        self._source, self._image = source, np.zeros(source.event_size[::-1], np.uint8)
        self.name, self.event_size = source.name, source.event_size
        self.is_live, self.is_endless = source.is_live, source.is_endless
        self._timestamps_us = range(0)
        if not source.is_live:
            first_packet, last_packets = next(source.read_events(), None), deque(source.read_events(inf), 1)
            first_us = 0 if first_packet is None else int(first_packet["t"][0])
            last_us = int(last_packets[0]["t"][-1]) if last_packets else first_us
            start_us = first_us + min(_BLANK_FRAME_PERIOD_US, last_us - first_us) // 2
            self._timestamps_us = range(start_us, max(last_us, start_us) + 1, _BLANK_FRAME_PERIOD_US)

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        if self.is_live:
            while not self._source.is_closed:
                time.sleep(_BLANK_FRAME_PERIOD_US / 1e6)
                yield Frame(self._image, self.get_time_us())
            return
        position = (start_us - self._timestamps_us[0]) / _BLANK_FRAME_PERIOD_US
        for timestamp_us in self._timestamps_us[int(np.clip(position, 0, len(self._timestamps_us) - 1)) :]:
            yield Frame(self._image, timestamp_us)

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return self._source.read_events(start_us)

    def read_event_feed(self, start_us: float = -inf) -> Iterator[np.ndarray | int]:
        return self._source.read_event_feed(start_us)

    def get_time_us(self) -> int:
        return self._source.get_time_us()


def sample_event_rates(source: Source, span_us: tuple[int, int], offset_us: int, sample_count: int) -> Iterator[float]:
    """Yield events per second in a short window at each of `sample_count` even steps of the frame-clock `span_us`."""
    step_us = (span_us[1] - span_us[0]) / sample_count
    window_us = float(np.clip(step_us, *_RATE_WINDOW_RANGE_US))
    for index in range(sample_count):
        start_us, event_count = span_us[0] + offset_us + index * step_us, 0
        for packet in source.read_events(start_us):
            event_count += sum(map(len, slice_events([packet], start_us, start_us + window_us)))
            if packet["t"][-1] >= start_us + window_us:
                break
        yield event_count * 1e6 / window_us
