"""Keeps one camera open: a camera that is unplugged, crashes or hangs is opened again in a new process."""

import threading
from collections.abc import Callable

from unjello.core.errors import UnjelloError
from unjello.drivers.cameras.driver_process import DriverProcess
from unjello.drivers.cameras.messages import CameraInfo, Message, StatusMessage

OPEN_TIMEOUT_S = 60.0
SILENCE_TIMEOUT_S = 5.0
RETRY_INTERVAL_S = 1.0


class CameraConnection:
    """`on_message` is called on the connection's thread with the data, and with a "disconnected" status message."""

    def __init__(
        self, spec: str, settings: dict[str, str], on_message: Callable[[CameraConnection, Message], None]
    ) -> None:
        self.spec, self.settings, self._on_message = spec, dict(settings), on_message
        self.error: str | None = None  # why it is not streaming
        self.setting_error: str | None = None  # why the last setting was rejected
        self._info: CameraInfo | None = None
        self._attempted, self._closed, self._recording_changed = (threading.Event() for _ in range(3))
        self._process = self._start_process()
        self._thread = threading.Thread(target=self._keep_open, daemon=True)
        self._thread.start()

    @property
    def info(self) -> CameraInfo:
        """Waits for the first attempt to open the camera, and raises its error."""
        self._attempted.wait()
        if self._info is None:
            raise UnjelloError(f"Cannot open {self.spec}. {self.error}")
        return self._info

    @property
    def has_started(self) -> bool:
        """Whether the driver process has loaded and is calling the vendor's library."""
        return self._process.has_started

    def wait_for_attempt(self, timeout_s: float) -> bool:
        """Return whether the first attempt to open the camera has ended."""
        return self._attempted.wait(timeout_s)

    def set(self, name: str, text: str) -> None:
        """Request a setting. `info.controls` then shows the camera's value, and `setting_error` any failure."""
        self._process.timeout_s = OPEN_TIMEOUT_S  # a driver may have to open the camera again
        self._process.send_command(["set", name, text])

    def start_recording(self, directory: str) -> None:
        self._process.send_command(["record", directory])

    def stop_recording(self) -> None:
        """Return once the driver process has finished its files, or has ended."""
        self._recording_changed.clear()
        if self.error is None:
            self._process.send_command(["record", None])
            self._recording_changed.wait(OPEN_TIMEOUT_S)

    def close(self) -> None:
        self._closed.set()
        self._process.stop(SILENCE_TIMEOUT_S if self._info is not None else 0)
        self._thread.join()

    def _start_process(self) -> DriverProcess:
        return DriverProcess({"spec": self.spec, "settings": self.settings}, OPEN_TIMEOUT_S)

    def _keep_open(self) -> None:
        while True:
            error = self._read_until_failure()
            self._process.stop(SILENCE_TIMEOUT_S)
            was_streaming, self.error = self._info is not None and self.error is None, error
            self._attempted.set()
            self._recording_changed.set()
            if was_streaming and not self._closed.is_set():
                self._on_message(self, StatusMessage("disconnected"))
            if self._info is None or self._closed.wait(RETRY_INTERVAL_S):
                return
            self._process = self._start_process()
            if self._closed.is_set():
                self._process.stop(0)

    def _read_until_failure(self) -> str:
        for message in self._process.read_messages():
            match message:
                case StatusMessage("opened", info):
                    if self._info is not None and (self._info.name, self._info.size) != (info.name, info.size):
                        return f"{info.name} is at its address."
                    self._info, self.error, self._process.timeout_s = info, None, SILENCE_TIMEOUT_S
                    self._attempted.set()
                case StatusMessage("setting", (name, text, error, controls)):
                    self._info, self.setting_error = self.info._replace(controls=controls), error
                    self._process.timeout_s = SILENCE_TIMEOUT_S
                    self.settings = self.settings | ({name: text} if error is None else {})
                case StatusMessage("recording", directory):
                    if directory is None:
                        self._recording_changed.set()
                case StatusMessage("failed" | "missing", error):
                    return str(error)
                case _:
                    try:
                        self._on_message(self, message)
                    except UnjelloError as invalid_data_error:
                        return str(invalid_data_error)
        return "Its driver stopped answering." if self._process.has_timed_out else "Its driver crashed."
