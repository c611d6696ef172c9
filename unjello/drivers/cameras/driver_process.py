"""The parent's handle on a driver process, with a watchdog that a busy machine does not set off."""

import contextlib
import json
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from unjello.drivers.cameras.messages import Message, StatusMessage

START_TIMEOUT_S = 300.0  # for Python and Unjello to load; the vendor's library has not been called yet
_WATCHDOG_TICK_S = 0.2
_PIPE_BYTES = 1 << 20


class DriverProcess:
    """Is killed if it sends nothing for `timeout_s` once it has started. `timeout_s` may change at any time."""

    def __init__(self, task: dict[str, Any], timeout_s: float) -> None:
        # With -P, files in the working directory cannot shadow libraries. The task carries the parent's `sys.path`.
        command = [sys.executable, "-P", "-c", "from unjello.drivers.cameras.host import main; main()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pipesize=_PIPE_BYTES)
        self.timeout_s, self.has_started, self.has_timed_out = timeout_s, False, False
        self._write_lock, self._stopped = threading.Lock(), threading.Event()
        self._bundle_count, self._is_waiting = 0, True
        self.send_command(task | {"path": sys.path})
        threading.Thread(target=self._run_watchdog, daemon=True).start()

    def send_command(self, command: object) -> None:
        assert self._process.stdin is not None
        with self._write_lock, contextlib.suppress(OSError, ValueError):  # `read_messages` ends if it has exited
            self._process.stdin.write(json.dumps(command).encode() + b"\n")
            self._process.stdin.flush()

    def read_messages(self) -> Iterator[Message]:
        assert self._process.stdout is not None
        with self._process.stdout:
            while True:
                try:
                    bundle = pickle.load(self._process.stdout)
                except EOFError, pickle.UnpicklingError:
                    return
                self._bundle_count += 1
                self._is_waiting = False  # the caller's time is not the driver's
                self.send_command(["acknowledge"])
                for message in bundle:
                    if isinstance(message, StatusMessage) and message.kind in ("started", "heartbeat"):
                        self.has_started = True
                    else:
                        yield message
                self._is_waiting = True

    def stop(self, timeout_s: float) -> None:
        """Ask the process to exit, and kill it after `timeout_s`."""
        assert self._process.stdin is not None
        self._stopped.set()
        with self._write_lock, contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _run_watchdog(self) -> None:
        """Counts ticks and not wall time, so that a stall of this process or of the whole machine is one tick."""
        previous_count, silence_s = 0, 0.0
        while not self._stopped.wait(_WATCHDOG_TICK_S):
            is_silent = self._is_waiting and self._bundle_count == previous_count
            previous_count, silence_s = self._bundle_count, silence_s + _WATCHDOG_TICK_S if is_silent else 0.0
            if silence_s > (self.timeout_s if self.has_started else START_TIMEOUT_S):
                self.has_timed_out = True
                self._process.kill()
                return
