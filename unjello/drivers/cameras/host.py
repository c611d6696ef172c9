"""The child process that runs one driver. It reads JSON lines from stdin, and writes the messages of `messages`."""

import json
import os
import queue
import signal
import sys
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras.camera import Batch, Camera, FrameCamera, MissingLibraryError
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.cameras.event_writer import EventWriter, describe_write_error
from unjello.drivers.cameras.messages import CameraInfo, EventChunk, FrameMessage, MessageSender, StatusMessage
from unjello.drivers.cameras.registry import load_driver_class
from unjello.drivers.files.raw_header import MAX_SIDE_PX, RawHeader

_HEARTBEAT_INTERVAL_US = 250_000
_EXIT_TIMEOUT_S = 5  # for a driver to finish its file once the parent has gone
_WORD_BYTES = 8  # a multiple of every encoding's

CommandQueue = queue.SimpleQueue[list[Any] | None]


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # these go to the whole group; the parent finishes a recording first
        signal.signal(getattr(signal, name, signal.SIGINT), lambda *_: None)
    sender, commands = MessageSender(os.fdopen(os.dup(1), "wb")), CommandQueue()
    os.dup2(2, 1)  # vendor libraries print
    task = json.loads(sys.stdin.readline())
    sys.path[:] = task["path"]
    threading.Thread(target=_read_commands, args=(commands, sender), daemon=True).start()
    sender.send(StatusMessage("started"))
    try:
        if "discover" in task:
            sender.send(StatusMessage("found", load_driver_class(task["discover"]).discover_cameras(task["network"])))
        else:
            _run_camera(task["spec"], task["settings"], commands, sender)
    except Exception as error:
        kind = "missing" if isinstance(error, MissingLibraryError) else "failed"
        sender.send(StatusMessage(kind, _describe_error(error)))
    sender.flush(_EXIT_TIMEOUT_S)
    os._exit(0)  # some vendor libraries hang at exit


def _read_commands(commands: CommandQueue, sender: MessageSender) -> None:
    for line in sys.stdin:
        if (command := json.loads(line)) == ["acknowledge"]:
            sender.acknowledge()
        else:
            commands.put(command)
    sender.stop_waiting()
    commands.put(None)
    threading.Timer(_EXIT_TIMEOUT_S, os._exit, [1]).start()


def _run_camera(spec: str, settings: dict[str, str], commands: CommandQueue, sender: MessageSender) -> None:
    driver_name, _, address = spec.partition(":")
    driver = load_driver_class(driver_name)
    if not issubclass(driver, FrameCamera) and not driver.is_raw:  # loading takes longer than a camera's buffers last
        _encode_batch(Batch(np.zeros(1, "i8, u2, u2, u1")), (2, 2))
    camera = driver(address)
    try:
        for name, text in settings.items():
            _apply_setting(camera, name, text)
        _CameraStream(camera, sender).run(commands)
    finally:
        camera.close()


class _CameraStream:
    def __init__(self, camera: Camera, sender: MessageSender) -> None:
        self._camera, self._send, self._header = camera, sender.send, camera.raw_header
        if camera.size is not None and self._header is None:
            if not 2 <= min(camera.size) <= max(camera.size) <= MAX_SIDE_PX:
                raise UnjelloError(f"The size of {camera.name} is {camera.size}; the limit is 2 to {MAX_SIDE_PX} px.")
            self._header = RawHeader("EVT2", camera.size)
        self._writer: EventWriter | None = None
        self._partial_word, self._reported_failure_count = b"", 0

    def run(self, commands: CommandQueue) -> None:
        camera, sent_us = self._camera, get_host_time_us()
        streams = camera.size, camera.has_frames, self._header, camera.has_native_recording
        self._send(StatusMessage("opened", CameraInfo(camera.name, *streams, camera.controls())))
        try:
            while True:
                if not commands.empty():
                    if (command := commands.get()) is None:
                        return
                    if command[0] == "set":
                        self._set_control(*command[1:])
                    else:
                        self._set_recording_directory(command[1])
                items, now_us = camera.poll(), get_host_time_us()
                for item in items:
                    self._send_item(item, now_us)
                if items:
                    sent_us = now_us
                elif now_us - sent_us > _HEARTBEAT_INTERVAL_US:
                    sent_us = now_us
                    self._send(StatusMessage("heartbeat"))
        finally:
            self._set_recording_directory(None)

    def _set_control(self, name: str, text: str) -> None:
        restart_count = self._camera.restart_count
        try:
            _apply_setting(self._camera, name, text)
            error_text = None
        except Exception as error:  # the stream continues
            error_text = _describe_error(error)
        if self._camera.restart_count != restart_count:  # the parent continues a recording in a new directory
            self._set_recording_directory(None)
            self._partial_word = b""
            self._send(StatusMessage("disconnected"))
        self._send(StatusMessage("setting", (name, text, error_text, self._camera.controls())))

    def _set_recording_directory(self, directory: str | None) -> None:
        writer, self._writer = self._writer, None
        try:
            if writer is not None:
                writer.close()
            if directory is not None and self._header is not None:
                self._writer = EventWriter(directory, self._camera, self._header, self._send)
        except (OSError, RuntimeError) as error:
            self._send(StatusMessage("recording_error", describe_write_error(error)))
        self._send(StatusMessage("recording", directory))

    def _send_item(self, item: Batch | bytes | Frame, arrival_us: int) -> None:
        if isinstance(item, Frame):
            self._send_frame(item, arrival_us)
        elif isinstance(item, Batch):
            self._send_batch(item, arrival_us)
        else:
            data = self._partial_word + item
            length = len(data) - len(data) % _WORD_BYTES
            data, self._partial_word = data[:length], data[length:]
            file_time = self._get_file_time(self._writer and self._writer.write_words(data))
            self._send(EventChunk(data, arrival_us, file_time=file_time))

    def _send_frame(self, frame: Frame, arrival_us: int) -> None:
        image = frame.image.copy()  # it is pickled later, and a driver may reuse its buffer
        if image.dtype not in (np.uint8, np.uint16) or image.shape[2:] not in ((), (3,)):
            raise UnjelloError(f"Frames must be gray or BGR, uint8 or uint16; got {image.dtype} {image.shape}.")
        lost_count = self._camera.failed_frame_count - self._reported_failure_count
        self._reported_failure_count += lost_count
        self._send(FrameMessage(replace(frame, image=image), arrival_us, self._camera.is_host_stamped, lost_count))

    def _send_batch(self, batch: Batch, arrival_us: int) -> None:
        """Events are sent as EVT2, a quarter of their size, which is also how the parent keeps its history."""
        if self._camera.size is None:
            return
        batch, data = _encode_batch(batch, self._camera.size)
        last_event_us = int(batch.events["t"][-1]) if len(batch.events) else None
        file_time = self._get_file_time(self._writer and self._writer.write_batch(batch, data))
        edges, imu = (array.copy() if len(array) else None for array in (batch.edges, batch.imu))
        self._send(EventChunk(data, arrival_us, last_event_us, edges, imu, file_time))

    def _get_file_time(self, time_us: Any) -> tuple[str, int] | None:
        return None if self._writer is None or time_us is None else (self._writer.directory, time_us)


def _encode_batch(batch: Batch, sensor_size: tuple[int, int]) -> tuple[Batch, bytes]:
    """Return the batch with valid events, and those as EVT2. Other drivers need not load numba."""
    from unjello.core.event_validation import sanitize_events
    from unjello.core.events import EVENT_DTYPE
    from unjello.drivers.files.raw_encoder import encode_evt2

    events = sanitize_events(np.ascontiguousarray(batch.events, EVENT_DTYPE), sensor_size)
    return batch._replace(events=events), encode_evt2(events, batch.edges[:0])


def _apply_setting(camera: Camera, name: str, text: str) -> None:
    controls = camera.controls()
    if name not in controls:
        raise UnjelloError(f"{camera.name} has no setting {name!r}. It has: {', '.join(controls) or 'none'}.")
    camera.set(name, controls[name].parse_value(name, text))


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, UnjelloError) else f"{type(error).__name__}: {str(error).strip()[:400]}"
