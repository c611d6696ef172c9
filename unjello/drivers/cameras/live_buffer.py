"""A live source that is fed by push calls: it matches the clocks, buffers the last seconds and counts losses."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np

from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.memory_source import MemorySource
from unjello.core.rig import ClockModel, Rig
from unjello.core.rig_file import load_rig, save_rig
from unjello.core.source import Source
from unjello.core.timestamps import count_missing_frames
from unjello.core.triggers import EDGE_DTYPE
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.cameras.event_gaps import EventGapDetector, Gap
from unjello.drivers.cameras.live_clock import LiveClock
from unjello.drivers.cameras.ring_buffer import RingBuffer

HISTORY_US = 3_000_000
_DECODED_HISTORY_US, _SAMPLE_HISTORY_US, _EDGE_HISTORY_US = 200_000, 1_500_000, 10_000_000
_MAX_EVENT_BYTES, _MAX_DECODED_BYTES, _MAX_FRAME_BYTES, _MAX_AUXILIARY_BYTES = 400 << 20, 128 << 20, 400 << 20, 64 << 20
_MAX_EDGE_COUNT, _MAX_GAP_COUNT = 20_000, 1000
_MAX_SAMPLES_PER_US = 0.5
# After this silence of the event stream, frames no longer wait for it; and then only briefly after the long silence.
_EVENT_TIMEOUT_US, _LONG_SILENCE_US, _SHORT_EVENT_TIMEOUT_US = 400_000, 1_000_000, 30_000
_MAX_FRAME_BACKLOG = 2
_FRAME_POLL_S, _EVENT_POLL_S = 0.1, 0.003


class EncodedEvents(NamedTuple):
    """A compact form of a packet. `decode` returns a new copy of the packet, on the camera's clock."""

    decode: Callable[[], np.ndarray]
    byte_count: int


class EventSample(NamedTuple):
    """Every `stride`-th event of a packet."""

    events: np.ndarray
    stride: int


class _Packet(NamedTuple):
    start_us: int
    get_events: Callable[[], np.ndarray]


@dataclass
class LossCounts:
    """What was lost before it reached the buffer."""

    event_gap_count: int = 0
    event_gap_us: int = 0
    frame_count: int = 0


class LiveBuffer(Source):
    """Events, triggers and IMU samples are on the event camera's clock, and frames too unless `has_two_clocks`.

    One thread may push frames while another pushes the rest. The buffer owns pushed arrays and shifts their timestamps
    in place; events must be valid (see `sanitize_events`). `arrival_us` is on the host clock and defaults to now.
    """

    is_live = is_endless = True

    def __init__(
        self,
        name: str,
        event_size: Size,
        *,
        has_two_clocks: bool = False,
        keeps_timestamps: bool = True,
        get_host_time_us: Callable[[], int] = get_host_time_us,
    ) -> None:
        self.name, self.event_size, self._get_host_time_us = name, event_size, get_host_time_us
        self.clock = LiveClock(has_two_clocks, keeps_timestamps, get_host_time_us)
        self.losses, self.event_count = LossCounts(), 0
        self.frame_period_us: int | None = None
        self._frames = RingBuffer[Frame](HISTORY_US, _MAX_FRAME_BYTES)
        self._packets = RingBuffer[_Packet](HISTORY_US, _MAX_EVENT_BYTES)
        self._decoded_packets = RingBuffer[np.ndarray](_DECODED_HISTORY_US, _MAX_DECODED_BYTES)  # same indices
        self._samples = RingBuffer[EventSample](_SAMPLE_HISTORY_US, _MAX_AUXILIARY_BYTES)
        self._imu = RingBuffer[np.ndarray](HISTORY_US, _MAX_AUXILIARY_BYTES)
        self._edges = np.empty(0, EDGE_DTYPE)  # replaced and never modified, like `_gaps`
        self._gaps: tuple[Gap, ...] = ()
        self._gap_detector, self._has_pending_loss, self._gap_lock = EventGapDetector(), False, threading.Lock()
        self._events_end_us: int | None = None
        self._last_event_push_us = get_host_time_us()
        self._last_frame_us: int | None = None
        self._frame_intervals_us = deque[int](maxlen=9)
        self._clip_correction_us = 0
        self._rig: Rig | None = None
        self._rig_path: Path | None = None
        self._closed, self._is_finished = threading.Event(), False

    @property
    def has_two_clocks(self) -> bool:
        return self.clock.has_two_clocks

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    @property
    def frame_count(self) -> int:
        return self._frames.next_index

    @property
    def rig(self) -> Rig | None:
        """The last rig that was stored for these cameras."""
        if (path := self._get_rig_path()) is not None and path != self._rig_path:
            self._rig, self._rig_path = load_rig(path) if path.exists() else None, path
        return self._rig

    def push_events(
        self,
        events: np.ndarray,
        arrival_us: int | None = None,
        *,
        end_us: int | None = None,
        encoded: EncodedEvents | None = None,
    ) -> bool:
        """Add a packet, which may be empty, and return whether the camera clock has restarted.

        `end_us` is the camera time up to which the stream is complete, if that is known. `encoded` is kept in place of
        `events` once they are too old for correction.
        """
        if end_us is None and not len(events):
            return False
        end_us = int(events["t"][-1]) if end_us is None else end_us
        start_us, previous_end_us = int(events["t"][0]) if len(events) else end_us, self._events_end_us
        self._last_event_push_us = now_us = self._get_host_time_us()
        min_shift_us = -inf if previous_end_us is None else previous_end_us - start_us
        shift_us, has_restarted = self.clock.update_event_clock(
            end_us, now_us if arrival_us is None else arrival_us, min_shift_us
        )
        if previous_end_us is not None and (self._has_pending_loss or has_restarted):
            self._add_gap((previous_end_us, max(start_us + shift_us, previous_end_us)))
            self._gap_detector = EventGapDetector()  # it would find the same gap
        self._has_pending_loss = False
        if len(events):
            self._store_packet(events, shift_us, encoded, previous_end_us)
        self._events_end_us = end_us + shift_us if previous_end_us is None else max(previous_end_us, end_us + shift_us)
        return has_restarted

    def mark_event_loss(self) -> None:
        """Record that events were lost between the previous packet and the next."""
        self._has_pending_loss = True

    def push_triggers(self, edges: np.ndarray) -> None:
        """Add EDGE_DTYPE rows."""
        if self._shift_to_rig_clock(edges):
            edges = np.concatenate([self._edges[-_MAX_EDGE_COUNT:], edges])
            self._edges = edges[edges["t"] > edges["t"][-1] - _EDGE_HISTORY_US]

    def push_imu(self, samples: np.ndarray) -> None:
        """Add IMU_DTYPE rows."""
        if self._shift_to_rig_clock(samples):
            self._imu.append(samples, int(samples["t"][-1]), samples.nbytes)

    def push_frame(
        self, frame: Frame, arrival_us: int | None = None, *, is_host_stamped: bool = False, lost_count: int = 0
    ) -> Frame | None:
        """Add a frame and return it on the rig clock, or None if it precedes the events that define that clock.

        `lost_count` frames are known to be missing before it; gaps in the timestamps are counted too.
        """
        arrival_us = self._get_host_time_us() if arrival_us is None else arrival_us
        if (timestamp_us := self.clock.convert_frame_time_us(frame, arrival_us, is_host_stamped)) is None:
            return None
        if self._last_frame_us is not None:
            timestamp_us = max(timestamp_us, self._last_frame_us + 1)
            interval_us = timestamp_us - self._last_frame_us
            if self.frame_period_us is not None:
                lost_count = max(lost_count, count_missing_frames(interval_us, self.frame_period_us))
            self._frame_intervals_us.append(interval_us)
            if len(self._frame_intervals_us) > 2:
                self.frame_period_us = round(median(self._frame_intervals_us))
        self.losses.frame_count += lost_count
        self._last_frame_us = timestamp_us
        frame = frame if timestamp_us == frame.stamp_us else replace(frame, stamp_us=timestamp_us)
        self._frames.append(frame, timestamp_us, frame.image.nbytes)
        return frame

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        """Yield frames from now on. A slow reader skips to the newest frames whose events have arrived."""
        return self._iterate_frames(self._frames.next_index)

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return (packet for packet in self.read_event_feed(start_us) if isinstance(packet, np.ndarray))

    def read_event_feed(self, start_us: float = -inf) -> Iterator[np.ndarray | int]:
        """Packets that are evicted before a slow reader gets to them become a gap in `get_event_gaps_us`."""
        read_until_us = start_us if start_us > -inf else self._get_events_complete_us() - _DECODED_HISTORY_US
        index = self._packets.find_index(read_until_us)
        while not self.is_closed and not (self._is_finished and index >= self._packets.next_index):
            complete_us = self._get_events_complete_us()  # before the wait, so that it precedes any packet after it
            if (entry := self._packets.wait_for_item(index, _EVENT_POLL_S)) is None:
                yield complete_us
                continue
            if entry[0] > index and read_until_us < entry[1].start_us:
                self._add_gap((int(read_until_us), entry[1].start_us), is_counted=False)
            events = self._get_events(*entry)
            index, read_until_us = entry[0] + 1, int(events["t"][-1])
            yield events

    def read_trigger_edges(self) -> np.ndarray:
        return self._edges

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return iter(self._imu.get_items(start_us))

    def get_event_gaps_us(self) -> Sequence[Gap]:
        return self._gaps

    def get_time_us(self) -> int:
        return self.clock.get_time_us()

    def get_clock_drift_us(self) -> int:
        """Return the host clock minus the rig clock."""
        return self.clock.get_drift_us()

    def get_recent_samples(self) -> tuple[list[Frame], list[EventSample]]:
        """Return the buffered frames and a subsample of the recent events. Unlike a clip, this decodes nothing."""
        return self._frames.get_items(), self._samples.get_items()

    def get_recent_clip(self) -> MemorySource:
        """Return the last seconds that both streams cover. The offset correction is part of its frame timestamps."""
        self._clip_correction_us = correction_us = self.clock.offset_correction_us
        frames = [replace(frame, stamp_us=frame.stamp_us + correction_us) for frame in self._frames.get_items()]
        entries = self._packets.get_items()
        start_us, end_us = (entries[0].start_us, self._events_end_us or inf) if entries else (-inf, inf)
        frames = [frame for frame in frames if start_us < frame.stamp_us < end_us and frame.size == frames[-1].size]
        imu = np.concatenate(samples) if (samples := self._imu.get_items()) else None
        packets = _LazyPackets([entry.get_events for entry in entries])
        return MemorySource(frames[:-1], packets, self.event_size, self.rig, self._edges, self.name, imu)

    def store_rig(self, rig: Rig) -> None:
        """Keep `rig`, with an offset that also holds for the next connection.

        A rig with `clock.epoch_us` was calibrated on the last clip, which confirms the current offset.
        """
        offset_us = rig.offset_us
        if rig.clock.epoch_us is not None:
            correction_us = self.clock.arrival_correction_us
            offset_us += self._clip_correction_us - correction_us
            self.clock.confirm_offset(correction_us)
        clock = ClockModel(pulse_edge=rig.clock.pulse_edge, pulse_lag_us=rig.clock.pulse_lag_us)
        self._rig, self._rig_path = replace(rig, offset_us=offset_us, clock=clock), self._get_rig_path()
        if self._rig_path is not None:
            save_rig(self._rig, self._rig_path)

    def finish(self) -> None:
        """Declare that nothing more will be pushed. Readers get what is buffered, and then end."""
        self._is_finished = True

    def close(self) -> None:
        """End the readers, and free the history now: callbacks can keep a closed source in a reference cycle."""
        self._closed.set()
        for ring in (self._frames, self._packets, self._decoded_packets, self._samples, self._imu):
            ring.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_rig_path(self) -> Path | None:
        """Return where a subclass keeps its rig between runs."""
        return None

    def _iterate_frames(self, index: int) -> Iterator[Frame]:
        while self.has_frames and not self.is_closed and not (self._is_finished and index >= self.frame_count):
            complete_us = self._get_events_complete_us() - self.clock.offset_correction_us
            newest_index = 0 if self._is_finished else self._frames.find_index(complete_us) - _MAX_FRAME_BACKLOG
            if (entry := self._frames.wait_for_item(max(index, newest_index), _FRAME_POLL_S)) is not None:
                self.skipped_frames += entry[0] - index
                index = entry[0] + 1
                yield entry[1]

    def _shift_to_rig_clock(self, rows: np.ndarray) -> bool:
        """Return False if there are no rows, or no events have defined the rig clock yet."""
        if (shift_us := self.clock.event_shift_us) is None or not len(rows):
            return False
        rows["t"] += shift_us
        return True

    def _store_packet(
        self, events: np.ndarray, shift_us: int, encoded: EncodedEvents | None, previous_end_us: int | None
    ) -> None:
        if shift_us:
            events["t"] += shift_us
        start_us, end_us = int(events["t"][0]), int(events["t"][-1])
        for gap in self._gap_detector.find_gaps(events):
            self._add_gap(gap)
        duration_us = max(end_us - (start_us if previous_end_us is None else previous_end_us), end_us - start_us, 100)
        stride = int(len(events) / (_MAX_SAMPLES_PER_US * duration_us)) + 1
        sample = events if stride == 1 else events.view("V16")[::stride].copy().view(events.dtype)
        self._samples.append(EventSample(sample, stride), end_us, sample.nbytes)
        self._decoded_packets.append(events, end_us, events.nbytes)
        if encoded is None:
            self._packets.append(_Packet(start_us, lambda: events), end_us, events.nbytes)
        else:
            self._packets.append(_Packet(start_us, _make_decoder(encoded, shift_us)), end_us, encoded.byte_count)
        self.event_count += len(events)

    def _get_events(self, index: int, packet: _Packet) -> np.ndarray:
        entry = self._decoded_packets.wait_for_item(index, 0)
        return entry[1] if entry is not None and entry[0] == index else packet.get_events()

    def _add_gap(self, gap: Gap, is_counted: bool = True) -> None:
        with self._gap_lock:
            self._gaps = tuple(sorted((*self._gaps[-_MAX_GAP_COUNT:], gap)))
            if is_counted:
                self.losses.event_gap_count += 1
                self.losses.event_gap_us += gap[1] - gap[0]

    def _get_events_complete_us(self) -> int:
        """Return the time up to which no more events are expected. Late events are waited for while any arrive."""
        silence_us, end_us = self._get_host_time_us() - self._last_event_push_us, self._events_end_us
        if end_us is not None and (silence_us < _EVENT_TIMEOUT_US or self._is_finished):
            return end_us
        timeout_us = _SHORT_EVENT_TIMEOUT_US if silence_us > _LONG_SILENCE_US else _EVENT_TIMEOUT_US
        return self.get_time_us() - timeout_us if end_us is None else max(end_us, self.get_time_us() - timeout_us)


def _make_decoder(encoded: EncodedEvents, shift_us: int) -> Callable[[], np.ndarray]:
    def decode_packet() -> np.ndarray:
        events = encoded.decode()
        events["t"] += shift_us
        return events

    return decode_packet


class _LazyPackets(Sequence[np.ndarray]):
    """Decodes each packet on access, so that a clip of a busy sensor takes no more memory than the buffer."""

    def __init__(self, decoders: list[Callable[[], np.ndarray]]) -> None:
        self._decoders = decoders

    def __len__(self) -> int:
        return len(self._decoders)

    def __getitem__(self, index: Any) -> Any:
        return _LazyPackets(self._decoders[index]) if isinstance(index, slice) else self._decoders[index]()
