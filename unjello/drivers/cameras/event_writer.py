"""Records an event camera inside its driver process, so that a busy parent process cannot lose its events."""

import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from unjello.drivers.cameras.camera import Batch, Camera
from unjello.drivers.cameras.event_gaps import EventGapDetector, TimeWordGapDetector
from unjello.drivers.cameras.messages import StatusMessage
from unjello.drivers.files.raw_header import RawHeader

MAX_QUEUED_BYTES = 512 << 20
SLOW_DISK_ERROR = "The disk is too slow for these cameras."
_IMU_HEADER = b"t_us,ax,ay,az,wx,wy,wz\n"


def describe_write_error(error: Exception) -> str:
    return f"Writing failed: {getattr(error, 'strerror', None) or error}."


class EventWriter:
    """Writes `events.raw` and `imu.csv`, or has the camera write its own file. Gaps and errors go to `send`."""

    def __init__(
        self, directory: str, camera: Camera, header: RawHeader, send: Callable[[StatusMessage], None]
    ) -> None:
        self.directory, self._camera, self._send = directory, camera, send
        self._word_detector, self._event_detector = TimeWordGapDetector(header), EventGapDetector()
        self._wrapped_us: int | None = None  # the camera clock minus the file's
        self._queue = queue.SimpleQueue[tuple[str, bytes] | None]()
        self._queued_bytes, self._written_bytes, self._has_failed = 0, 0, False
        self._thread = threading.Thread(target=self._write_files, daemon=True)
        if camera.has_native_recording:
            camera.set_recording_directory(directory)
        else:
            self._enqueue("events.raw", header.to_bytes())
        self._thread.start()

    def write_words(self, data: bytes) -> int | None:
        """Write a Prophesee camera's words, and return the file's time."""
        self._enqueue("events.raw", data)
        for gap in self._word_detector.find_gaps(data):
            self._send(StatusMessage("recording_gap", (self.directory, gap)))
        return self._word_detector.time_us

    def write_batch(self, batch: Batch, encoded_events: bytes) -> int | None:
        """Write a sanitized batch, and return the file's time if the batch has events."""
        from unjello.drivers.files.raw_encoder import WRAP_US, encode_evt2  # other drivers need not load numba

        events, is_native = batch.events, self._camera.has_native_recording
        if self._wrapped_us is None:
            if not len(events):
                return None
            self._wrapped_us = 0 if is_native else int(events["t"][0]) // WRAP_US * WRAP_US
        if not is_native:
            self._enqueue("events.raw", encode_evt2(events, batch.edges) if len(batch.edges) else encoded_events)
            self._write_imu(batch.imu, self._wrapped_us)
        if not len(events):
            return None
        for start_us, end_us in self._event_detector.find_gaps(events):
            gap = start_us - self._wrapped_us, end_us - self._wrapped_us
            self._send(StatusMessage("recording_gap", (self.directory, gap)))
        return int(events["t"][-1]) - self._wrapped_us

    def close(self) -> None:
        if self._camera.has_native_recording:
            self._camera.set_recording_directory(None)
        self._queue.put(None)
        while self._thread.is_alive():
            self._send(StatusMessage("heartbeat"))
            self._thread.join(1)

    def _write_imu(self, samples: np.ndarray, wrapped_us: int) -> None:
        lines = (
            ",".join(map(str, [t_us - wrapped_us, *acceleration.tolist(), *angular_velocity.tolist()])) + "\n"
            for t_us, acceleration, angular_velocity in samples.tolist()
        )
        self._enqueue("imu.csv", "".join(lines).encode())

    def _enqueue(self, file_name: str, data: bytes) -> None:
        if self._queued_bytes - self._written_bytes > MAX_QUEUED_BYTES:
            self._fail(SLOW_DISK_ERROR)
        if data and not self._has_failed:
            self._queued_bytes += len(data)
            self._queue.put((file_name, data))

    def _fail(self, error: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._send(StatusMessage("recording_error", error))

    def _write_files(self) -> None:
        files = dict[str, BinaryIO]()
        with suppress(OSError), ExitStack() as stack:  # closing repeats the error of a failed write
            try:
                for name, data in iter(self._queue.get, None):
                    if name not in files:
                        files[name] = stack.enter_context(Path(self.directory, name).open("xb"))
                        files[name].write(_IMU_HEADER * (name == "imu.csv"))
                    files[name].write(data)
                    files[name].flush()
                    self._written_bytes += len(data)
            except OSError as error:
                self._fail(describe_write_error(error))
