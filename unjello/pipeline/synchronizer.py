"""Joins the two streams into requests: each frame with its neighbors and the events that span them."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, takewhile
from math import inf

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import EVENT_DTYPE, slice_events
from unjello.core.frames import Frame
from unjello.core.memory_source import MemorySource
from unjello.core.request import CorrectionRequest
from unjello.core.rig import ClockModel, Rig
from unjello.core.row_timing import MAX_RAMP_US
from unjello.core.sensor_model import LATENCY_RANGE_US
from unjello.core.source import Source
from unjello.pipeline.clock import ClockTracker, SyncReport

MAX_GAP_US = 500_000  # frames that are further apart are not each other's neighbors
MAX_HELD_EVENTS = 200_000_000
_MAX_EVENT_START_DELAY_US = 10_000_000  # events that start later than this after the frames are on another clock
_MAX_PACKET_OVERLAP_US = 100_000  # a longer step back in time is a restart of the event clock


def synchronize(
    source: Source,
    rig: Rig,
    use_next_frame: bool = True,
    start_us: float = -inf,
    report: SyncReport | None = None,
    period_hint_us: float = 0,
    get_target_fraction: Callable[[], float] | None = None,
) -> Iterator[CorrectionRequest]:
    """Yield one request per frame, with its target at mid-readout and events for any target up to its neighbors.

    The first request is for the last frame at or before `start_us`. `period_hint_us`, the frame period if it is known,
    makes that seek faster. `frame_index` counts from the first request, and includes the frames that a live source
    skips. With `get_target_fraction`, a live source is awaited only until `get_last_data_us` for that fraction of the
    readout.
    """
    report = report or SyncReport()
    clock = ClockTracker(source, rig, report)
    frames, start_us = _seek_frames(source, start_us, period_hint_us)
    event_window, frame, first_index, indices = None, None, None, deque[int]()

    def record_indices(frames: Iterator[Frame]) -> Iterator[Frame]:
        for read_count, frame in enumerate(frames):
            indices.append(read_count + source.skipped_frames)
            yield frame

    monotonic_frames = clock.iterate_monotonic_frames(record_indices(frames))
    for previous_frame, frame, next_frame in _add_neighbors(monotonic_frames, use_next_frame):
        index = indices.popleft()
        if frame.stamp_us < start_us:
            continue
        first_index = index if first_index is None else first_index
        rig.check_sizes(frame.size, source.event_size)
        request = CorrectionRequest(
            rig, frame, previous_frame, next_frame, rig.shutter.compute_target_time_us(frame), source.event_size
        )
        first_us, last_us = (time_us + clock.get_offset_us(frame) for time_us in get_data_span_us(request))
        if get_target_fraction is not None and source.is_live:
            target_us = rig.shutter.compute_target_time_us(frame, get_target_fraction())
            last_us = get_last_data_us(replace(request, target_us=target_us)) + clock.get_offset_us(frame)
        if event_window is None:
            is_from_start = start_us == -inf and not source.is_live
            if period_hint_us and not (is_from_start or source.is_live):
                feed: Iterator[np.ndarray | int] = _seek_events(source, first_us, last_us)
            else:
                feed = source.read_event_feed(-inf if is_from_start else first_us)
            event_window = _EventWindow(feed, clock, report, checks_overlap=is_from_start)
        packets = event_window.advance(first_us, last_us)
        clock.update_offset(frame)
        frame_rig = replace(rig, offset_us=clock.get_offset_us(frame))
        yield replace(request, rig=frame_rig, packets=packets, frame_index=index - first_index)
    if frame is None and not source.is_live:
        raise UnjelloError(format_no_frames_error(source))


def format_no_frames_error(source: Source) -> str:
    cause = " ".join(source.notes) or "If they are elsewhere, give their path as `frames`."
    return f"{source.name} has no frames, so there is nothing to correct. {cause}"


def read_clip(
    source: Source, rig: Rig, start_us: float, duration_us: float, max_event_count: int = MAX_HELD_EVENTS // 4
) -> MemorySource:
    """Read an interval of `source` into memory. The clip's rig has a constant offset, and needs no trigger."""
    frames, packets_by_id, event_count, offsets_us = list[Frame](), dict[int, np.ndarray](), 0, []
    for request in synchronize(source, rig, start_us=start_us):
        new_packets = {id(packet): packet for packet in request.packets if id(packet) not in packets_by_id}
        packets_by_id |= new_packets
        event_count += sum(map(len, new_packets.values()))
        frames.append(request.frame)
        offsets_us.append(request.rig.offset_us)
        if frames[-1].stamp_us - frames[0].stamp_us >= duration_us or event_count > max_event_count:
            break
    clip_rig = replace(rig, offset_us=int(np.median(offsets_us or [0])), clock=ClockModel())
    return MemorySource(frames, list(packets_by_id.values()), source.event_size, clip_rig, name=source.name)


def get_data_span_us(request: CorrectionRequest) -> tuple[float, float]:
    """Return the frame-clock interval whose data `request` needs."""
    first, last = request.previous_frame or request.frame, request.next_frame or request.frame
    end_us = last.stamp_us + last.exposure_us + request.rig.shutter.readout_us
    # The margin at the start is constant, so that the start never moves back to events that were released.
    return first.stamp_us - MAX_RAMP_US + LATENCY_RANGE_US[0], end_us + request.timing.ramp_us + LATENCY_RANGE_US[1]


def get_last_data_us(request: CorrectionRequest) -> float:
    """Return the frame-clock time of the last frame row or event that the request's own target needs."""
    last = request.next_frame or request.frame
    events_end_us = request.target_us + request.timing.get_event_window_us()[1] + LATENCY_RANGE_US[1]
    return max(last.stamp_us + last.exposure_us + request.rig.shutter.readout_us, events_end_us)


def _seek_frames(source: Source, start_us: float, period_hint_us: float) -> tuple[Iterator[Frame], float]:
    """Return the frames from the predecessor of the one at `start_us`, and a time between those two."""
    if start_us == -inf or source.is_live:
        return source.read_frames(), -inf
    frames, earlier_frames, later_frames = source.read_frames(start_us - period_hint_us), list[Frame](), []
    for frame in frames:
        if frame.stamp_us > start_us:
            later_frames.append(frame)
            break
        earlier_frames = [*earlier_frames[-1:], frame]
    if len(earlier_frames) == 1:
        first_us = earlier_frames[0].stamp_us
        earlier_frames[:0] = [*takewhile(lambda frame: frame.stamp_us < first_us, source.read_frames(first_us - 1))][
            -1:
        ]
    boundary_us = sum(frame.stamp_us for frame in earlier_frames) / 2 if len(earlier_frames) == 2 else -inf
    return chain(earlier_frames, later_frames, frames), boundary_us


def _seek_events(source: Source, start_us: float, end_us: float) -> Iterator[np.ndarray]:
    """Return the packets from `start_us` on. The two halves of the interval up to `end_us` are decoded in parallel."""
    middle_us = (start_us + end_us) / 2

    def read_until(packets: Iterator[np.ndarray], limit_us: float) -> list[np.ndarray]:
        result, event_count = [], 0
        for packet in packets:
            result.append(packet)
            event_count += len(packet)
            if packet["t"][-1] >= limit_us or event_count > MAX_HELD_EVENTS:
                break
        return result

    with ThreadPoolExecutor(1) as executor:
        first_half = executor.submit(read_until, source.read_events(start_us), middle_us)
        later_packets = source.read_events(middle_us)
        second_half = slice_events(read_until(later_packets, end_us), middle_us, inf)
        return chain(slice_events(first_half.result(), -inf, middle_us), second_half, later_packets)


def _add_neighbors(
    frames: Iterator[tuple[Frame, bool]], use_next_frame: bool
) -> Iterator[tuple[Frame | None, Frame, Frame | None]]:
    """`frames` are pairs of a frame and whether the clock restarted before it."""
    previous_frame = frame = None
    for new_frame, has_restarted in frames:
        is_adjacent = frame is not None and not has_restarted and _is_adjacent(frame, new_frame)
        if use_next_frame and frame is not None:
            yield previous_frame, frame, new_frame if is_adjacent else None
        previous_frame, frame = frame if is_adjacent else None, new_frame
        if not use_next_frame:
            yield previous_frame, frame, None
    if use_next_frame and frame is not None:
        yield previous_frame, frame, None


def _is_adjacent(first: Frame, second: Frame) -> bool:
    has_same_format = (first.image.shape, first.white_level) == (second.image.shape, second.white_level)
    return has_same_format and 0 < second.stamp_us - first.stamp_us <= MAX_GAP_US


class _EventWindow:
    """The packets of a time window that only moves forward."""

    def __init__(
        self, feed: Iterator[np.ndarray | int], clock: ClockTracker, report: SyncReport, checks_overlap: bool
    ) -> None:
        """With `checks_overlap`, it is an error if all events are far from the first window."""
        self._feed, self._clock, self._report, self._checks_overlap = feed, clock, report, checks_overlap
        self._packets: list[np.ndarray] = []
        self._read_until_us, self._last_event_us = -inf, -inf

    def advance(self, start_us: float, end_us: float) -> list[np.ndarray]:
        del self._packets[: bisect_left(self._packets, start_us, key=lambda packet: packet["t"][-1])]
        event_count = sum(map(len, self._packets))
        while self._read_until_us < end_us and (packet := next(self._feed, None)) is not None:
            if isinstance(packet, int):
                self._read_until_us = packet
                continue
            packet = self._unwrap_timestamps(packet)
            self._read_until_us = self._last_event_us = int(packet["t"][-1])
            if self._read_until_us >= start_us:
                self._packets.append(packet)
                event_count += len(packet)
            if event_count > MAX_HELD_EVENTS:
                raise UnjelloError(
                    f"More than {MAX_HELD_EVENTS:,} events fall within three frames, which is the limit."
                )
        checks_overlap, self._checks_overlap = self._checks_overlap and self._read_until_us > -inf, False
        if checks_overlap and not slice_events(self._packets, start_us, end_us + _MAX_EVENT_START_DELAY_US):
            raise UnjelloError(
                f"The frames start near {start_us:.0f} us and the events are near {self._read_until_us} us, so the "
                "clocks differ. Omit `readout_ms` and `rig` to calibrate, or set offset_us in a rig file."
            )
        return list(self._packets)

    def _unwrap_timestamps(self, packet: np.ndarray) -> np.ndarray:
        """Continue the timestamps across restarts of the event clock."""
        first_us = int(packet["t"][0]) + self._clock.event_shift_us
        if first_us < self._last_event_us - _MAX_PACKET_OVERLAP_US:
            self._report.event_clock_restart_count += 1
            self._clock.event_shift_us += int(self._last_event_us) - first_us
        if self._clock.event_shift_us:
            packet = packet.view(np.int64).copy().view(EVENT_DTYPE)
            packet["t"] += self._clock.event_shift_us
        return packet
