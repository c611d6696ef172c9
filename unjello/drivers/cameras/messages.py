"""What a driver process sends to its parent, and the queue that keeps the camera from ever waiting for the parent."""

import pickle
import sys
import threading
from collections import deque
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from unjello.core.frames import Frame
from unjello.drivers.cameras.camera import Control
from unjello.drivers.files.raw_header import RawHeader

if TYPE_CHECKING:
    from unjello.core.events import Size

_MAX_EVENT_BACKLOG_US = 500_000  # then the display skips to the newest events; a recording has them all
_MAX_CLOCK_STEP_US = 1_000_000
_MAX_QUEUED_BYTES = 256 << 20
_MAX_BUNDLE_BYTES = 2 << 20
_MAX_UNACKNOWLEDGED_BUNDLES = 2
_HANDOVER_TIMEOUT_S = 0.002


class CameraInfo(NamedTuple):
    name: str
    size: Size | None  # of the event sensor
    has_frames: bool
    raw_header: RawHeader | None  # describes `EventChunk.data`
    has_native_recording: bool
    controls: dict[str, Control]


class StatusMessage(NamedTuple):
    kind: str
    content: Any = None


@dataclass(frozen=True)
class EventChunk:
    data: bytes  # whole words
    arrival_us: int
    last_event_us: int | None = None  # set if the driver gave arrays: `data` then needs no decoder state, but wraps
    edges: np.ndarray | None = None
    imu: np.ndarray | None = None
    file_time: tuple[str, int] | None = None  # while recording: the directory, and about the chunk's end on its clock
    follows_loss: bool = False

    @property
    def byte_count(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class FrameMessage:
    frame: Frame
    arrival_us: int
    is_host_stamped: bool
    lost_count: int  # failed grabs since the previous frame

    @property
    def byte_count(self) -> int:
        return self.frame.image.nbytes


Message = StatusMessage | EventChunk | FrameMessage


class MessageSender:
    """Writes pickled lists of messages from its own thread, and merges or drops what a slow parent has not read.

    The parent acknowledges each list. A backlog therefore forms here, where it is bounded, and not in the pipe.
    """

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe, self._queue, self._changed = pipe, deque[Message](), threading.Condition()
        self._queued_bytes, self._unacknowledged_count = 0, 0
        self._has_dropped_events, self._is_writing, self._is_broken = False, False, False
        threading.Thread(target=self._write_bundles, daemon=True).start()

    def send(self, message: Message) -> None:
        with self._changed:
            is_idle = not self._queue and self._unacknowledged_count < _MAX_UNACKNOWLEDGED_BUNDLES
            self._queue.append(message)
            if not isinstance(message, StatusMessage):
                self._queued_bytes += message.byte_count
                self._drop_backlog(message.arrival_us)
            self._changed.notify_all()
            if is_idle:  # the driver's next read may hold the GIL
                self._changed.wait_for(self._is_flushed, _HANDOVER_TIMEOUT_S)

    def acknowledge(self) -> None:
        with self._changed:
            self._unacknowledged_count -= 1
            self._changed.notify_all()

    def stop_waiting(self) -> None:
        """Send without acknowledgments from now on, because the parent has closed its end of the command pipe."""
        with self._changed:
            self._unacknowledged_count = -sys.maxsize
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(self._is_flushed, timeout_s)

    def _is_flushed(self) -> bool:
        return self._is_broken or not (self._queue or self._is_writing)

    def _drop_backlog(self, now_us: int) -> None:
        """Drop all events but the newest if the oldest have expired, and the oldest data if the queue is full."""
        oldest = next((message for message in self._queue if isinstance(message, EventChunk)), None)
        has_expired_events = oldest is not None and oldest.arrival_us < now_us - _MAX_EVENT_BACKLOG_US
        if not has_expired_events and self._queued_bytes <= _MAX_QUEUED_BYTES:
            return
        newest, kept = self._queue.pop(), deque[Message]()
        for message in self._queue:
            is_chunk, is_full = isinstance(message, EventChunk), self._queued_bytes > _MAX_QUEUED_BYTES
            if isinstance(message, StatusMessage) or not (is_full or (is_chunk and has_expired_events)):
                kept.append(message)
            else:
                self._queued_bytes -= message.byte_count
                self._has_dropped_events |= is_chunk
        self._queue = kept + deque([newest])

    def _take_bundle(self) -> list[Message]:
        bundle, byte_count = list[Message](), 0
        while self._queue and byte_count < _MAX_BUNDLE_BYTES:
            message = self._queue.popleft()
            if isinstance(message, EventChunk) and self._has_dropped_events:
                message, self._has_dropped_events = replace(message, follows_loss=True), False
            byte_count += 0 if isinstance(message, StatusMessage) else message.byte_count
            bundle.append(message)
        self._queued_bytes -= byte_count
        return bundle

    def _write_bundles(self) -> None:
        while not self._is_broken:
            with self._changed:
                self._changed.wait_for(lambda: self._queue and self._unacknowledged_count < _MAX_UNACKNOWLEDGED_BUNDLES)
                bundle, self._is_writing = self._take_bundle(), True
                self._unacknowledged_count += 1
            try:
                pickle.dump(_merge_chunks(bundle), self._pipe, 5)  # large buffers are written without a copy
                self._pipe.flush()
            except OSError:
                self._is_broken = True
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()


def _merge_chunks(bundle: list[Message]) -> list[Message]:
    """Join consecutive event chunks, because a slow parent pays per message."""
    runs: list[list[Any]] = []
    for is_chunk, messages in groupby(bundle, lambda message: isinstance(message, EventChunk)):
        runs.append([])
        for message in messages:
            if runs[-1] and not (is_chunk and _is_continuation(runs[-1], message)):
                runs.append([])
            runs[-1].append(message)
    return [run[0] if len(run) == 1 else _join_chunks(run) for run in runs]


def _is_continuation(run: list[EventChunk], chunk: Any) -> bool:
    """Whether `chunk` follows `run` without a jump of the camera clock, which the parent must see."""
    previous_us = next((other.last_event_us for other in reversed(run) if other.last_event_us is not None), None)
    if previous_us is None or chunk.last_event_us is None:
        return True
    return bool(0 <= chunk.last_event_us - previous_us < _MAX_CLOCK_STEP_US)


def _join_chunks(chunks: list[EventChunk]) -> EventChunk:
    def concatenate(arrays: list[np.ndarray | None]) -> np.ndarray | None:
        return np.concatenate(present) if (present := [array for array in arrays if array is not None]) else None

    last = next((chunk for chunk in reversed(chunks) if chunk.data), chunks[-1])
    return replace(
        last,
        data=b"".join(chunk.data for chunk in chunks),
        edges=concatenate([chunk.edges for chunk in chunks]),
        imu=concatenate([chunk.imu for chunk in chunks]),
        follows_loss=chunks[0].follows_loss,
    )
