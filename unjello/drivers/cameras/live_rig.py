"""One or two cameras, each in a driver process, that feed a `LiveBuffer` and can be recorded."""

import hashlib
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import Rig
from unjello.core.source import validate_size
from unjello.core.user_paths import get_data_path
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.cameras.connection import CameraConnection
from unjello.drivers.cameras.live_buffer import EncodedEvents, LiveBuffer
from unjello.drivers.cameras.messages import EventChunk, FrameMessage, Message, StatusMessage
from unjello.drivers.cameras.recorder import Recorder
from unjello.drivers.files.raw_decoder import RawDecoder
from unjello.drivers.files.raw_header import RawHeader

_MODE_SETTINGS = ("region", "size", "pixel_format", "sensor_mode")  # each can change the readout or the field of view
_MAX_WORD_SILENCE_US = 4_000_000  # after longer, a decoder cannot know how often EVT3 time has wrapped
_FRAME_STALL_US = 3_000_000
_OPEN_POLL_S = 0.1


class LiveRig(LiveBuffer):
    can_record = True
    connections: list[CameraConnection]
    recorder: Recorder | None

    def __init__(
        self,
        specs: list[str],
        settings: list[dict[str, str]] | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        """`specs` names an event camera and then a frame camera, or one camera that is both."""
        super().__init__("", (0, 0), has_two_clocks=len(specs) > 1, keeps_timestamps=False)
        self._is_ready, self._recorder_lock = False, threading.RLock()
        self._decoder: RawDecoder | None = None
        self._last_chunk_arrival_us = 0
        self.connections = [
            CameraConnection(spec, camera_settings, self._handle_message)
            for spec, camera_settings in zip(specs, settings or [{}] * len(specs), strict=True)
        ]
        try:
            self._wait_for_cameras(progress)
        except BaseException:
            self.close()
            raise
        self._last_frame_arrival_us, self._is_ready = get_host_time_us(), True

    @classmethod
    def from_specs(
        cls,
        events: str,
        frames: str | None,
        event_settings: Mapping[str, object] | None = None,
        frame_settings: Mapping[str, object] | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> LiveRig:
        """`frames` is None for a camera that has both streams; it then gets both sets of settings."""
        settings = [{name: str(value) for name, value in (s or {}).items()} for s in (event_settings, frame_settings)]
        if frames is None or frames == events:
            return cls([events], [settings[0] | settings[1]], progress)
        return cls([events, frames], settings, progress)

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        notes = [
            f"{connection.info.name} is disconnected, and will be opened again. {connection.error}"
            for connection in self.connections
            if connection.error
        ]
        if self.has_frames and not notes and get_host_time_us() - self._last_frame_arrival_us > _FRAME_STALL_US:
            name = self.connections[-1].info.name
            notes.append(f"{name} is delivering no frames. Check its cable, and its trigger input if it uses one.")
        return notes

    def store_rig(self, rig: Rig) -> None:
        super().store_rig(rig)
        if self.recorder is not None and self.rig is not None:
            self.recorder.set_rig(self.rig)

    def record(self, directory: Path, rig: Rig | None = None) -> Recorder:
        with self._recorder_lock:
            self.stop_recording()
            self.recorder = Recorder(directory, self.connections, self.clock, rig or self.rig)
            return self.recorder

    def stop_recording(self) -> None:
        with self._recorder_lock:
            if self.recorder is not None:
                self.recorder.stop()

    def close(self) -> None:
        self.stop_recording()
        self._closed.set()
        for connection in self.connections:
            connection.close()
        super().close()  # last, when nothing more can be pushed

    def _wait_for_cameras(self, progress: ProgressCallback) -> None:
        for index, connection in enumerate(self.connections):
            while not connection.wait_for_attempt(_OPEN_POLL_S):
                stage = "Opening" if connection.has_started else "Loading the driver of"
                progress(f"{stage} {connection.spec}", (index + connection.has_started / 2) / len(self.connections))
            if index == 0 and connection.info.size is None:
                raise UnjelloError(f"{connection.info.name} is not an event camera.")
        event_info, frame_info = self.connections[0].info, self.connections[-1].info
        if self.has_two_clocks and not frame_info.has_frames:
            raise UnjelloError(f"{frame_info.name} has no frames.")
        assert event_info.raw_header is not None
        self._header, self.event_size = event_info.raw_header, event_info.raw_header.size
        self.name = " + ".join(connection.info.name for connection in self.connections)
        self.has_frames = frame_info.has_frames
        RawDecoder(self._header).decode(b"")  # loads the kernels before the stream needs them

    def _get_rig_path(self) -> Path:
        """Each pair of cameras has one rig per sensor mode."""
        controls = self.connections[-1].info.controls
        mode = [self.name, self.event_size, *(controls[name].value for name in _MODE_SETTINGS if name in controls)]
        return get_data_path(f"rigs/{hashlib.sha256(repr(mode).encode()).hexdigest()[:24]}.toml")

    def _handle_message(self, connection: CameraConnection, message: Message) -> None:
        if not self._is_ready or self.is_closed:
            return
        is_event_camera, is_frame_camera = connection is self.connections[0], connection is self.connections[-1]
        match message:
            case EventChunk() if is_event_camera:
                self._push_chunk(message)
            case FrameMessage(frame, arrival_us, is_host_stamped, lost_count) if is_frame_camera:
                validate_size(frame.size, "A frame")
                self._last_frame_arrival_us, previous_loss_count = get_host_time_us(), self.losses.frame_count
                pushed = self.push_frame(frame, arrival_us, is_host_stamped=is_host_stamped, lost_count=lost_count)
                if pushed is not None and self.recorder is not None:
                    self.recorder.add_frame(pushed, self.losses.frame_count - previous_loss_count)
            case StatusMessage("disconnected"):
                if is_event_camera:
                    self._restart_event_stream()
                if is_frame_camera:
                    self.clock.reset_frame_clock()
            case StatusMessage("recording_gap", (directory, gap)) if self.recorder is not None:
                self.recorder.add_event_gap(directory, gap)
            case StatusMessage("recording_error", error) if self.recorder is not None:
                self.recorder.abort(error)

    def _restart_event_stream(self) -> None:
        self._decoder = None
        self.clock.reset_event_clock()
        self.mark_event_loss()

    def _push_chunk(self, chunk: EventChunk) -> None:
        if chunk.follows_loss:
            self.mark_event_loss()
        end_us: int | None
        if chunk.last_event_us is not None:
            decode = partial(_decode_batch, self._header, chunk.data, chunk.last_event_us)
            events, edges, end_us = decode(), chunk.edges, chunk.last_event_us
        elif chunk.data:
            if self._decoder is not None and chunk.arrival_us - self._last_chunk_arrival_us > _MAX_WORD_SILENCE_US:
                self._restart_event_stream()
            self._decoder = decoder = self._decoder or RawDecoder(self._header)
            decode = partial(_decode_words, self._header, chunk.data, decoder.state.copy())
            (events, edges), end_us = decoder.decode(chunk.data), decoder.time_us
        else:
            edges, end_us = chunk.edges, None
        self._last_chunk_arrival_us = chunk.arrival_us
        if end_us is not None:
            encoded = EncodedEvents(decode, chunk.byte_count)
            previous_gap_us = self.losses.event_gap_us
            has_restarted = self.push_events(events, chunk.arrival_us, end_us=end_us, encoded=encoded)
            if self.recorder is not None and has_restarted:
                self.recorder.start_next_part(self.losses.event_gap_us - previous_gap_us)
            elif self.recorder is not None and chunk.file_time is not None:
                self.recorder.match_file_clock(*chunk.file_time, end_us)
        if edges is not None:
            self.push_triggers(edges)
        if chunk.imu is not None:
            self.push_imu(chunk.imu)


def _decode_words(header: RawHeader, data: bytes, state: np.ndarray) -> np.ndarray:
    return RawDecoder(header, state).decode(data)[0]


def _decode_batch(header: RawHeader, data: bytes, last_event_us: int) -> np.ndarray:
    events = RawDecoder(header).decode(data)[0]
    if len(events) and (wrapped_us := last_event_us - events["t"][-1]):
        events["t"] += wrapped_us
    return events
