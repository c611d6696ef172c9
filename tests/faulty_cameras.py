"""User-defined drivers that fail on demand. The address is a directory, and a file in it names the fault."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

import unjello
from unjello.core.imu import make_imu_samples
from unjello.drivers.cameras.clock_offset import get_host_time_us

PERIOD_US = 20_000
EVENT_EPOCH_US = 1_798_000_000_000_000  # a Unix time, which EVT2 words cannot hold


class _FaultyCamera:
    def __init__(self, address):
        self.name, self._zero_us, self._read_count = type(self).__name__, get_host_time_us(), 0
        self._fault_path, self._gain = Path(address, self.name), 1.0
        self._inject_fault()

    def _inject_fault(self):
        fault = self._fault_path.read_text() if self._fault_path.exists() else ""
        if fault == "unplugged":
            raise OSError("no such device")
        if fault in ("crash", "hang", "lose"):
            self._fault_path.unlink()
        if fault == "crash":
            os._exit(9)
        if fault == "hang":
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        return fault

    def _wait_for_period(self):
        """Return the start of the next period and the current fault. "lose" skips five periods."""
        fault = self._inject_fault()
        self._read_count += 6 if fault == "lose" else 1
        time.sleep(max(self._zero_us + self._read_count * PERIOD_US - get_host_time_us(), 0) / 1e6)
        return (self._read_count - 1) * PERIOD_US, fault

    def controls(self):
        return {"gain": unjello.Control(self._gain, 1, 8)}

    def set(self, name, value):
        self._gain = round(value)


class Events(_FaultyCamera, unjello.EventCamera):
    size = (64, 48)

    def read(self):
        start_us, fault = self._wait_for_period()
        start_us += EVENT_EPOCH_US
        t = start_us + np.arange(0, PERIOD_US, 20)
        events = unjello.make_events(t, t // 20 % 64, t // 1280 % 48, t // 20 % 2)
        imu = make_imu_samples([start_us], [0, 9.81, 0], [0.1, 0.2, 0.3])
        return None if fault == "still" else unjello.Batch(events, unjello.make_edges([start_us], 1), imu)


class Frames(_FaultyCamera, unjello.FrameCamera):
    def read(self):
        start_us, fault = self._wait_for_period()
        image = np.full((48, 64), self._read_count % 4096, np.uint16)
        return None if fault == "still" else unjello.Frame(image, start_us + 777_000_000, 500, bits=12)


class Unresponsive(unjello.FrameCamera):
    @classmethod
    def discover_cameras(cls, network):
        time.sleep(600)
