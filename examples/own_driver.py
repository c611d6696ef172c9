"""Custom drivers for two synthetic cameras that view a swaying texture. The rig calibrates itself.

python examples/own_driver.py
PYTHONPATH=examples unjello --event-camera own_driver.MyEvents --frame-camera own_driver.MyFrames
"""

import time
from itertools import islice

import cv2
import numpy as np

import unjello

WIDTH, HEIGHT, PERIOD_US, READOUT_US = 192, 128, 40_000, 25_000
STEP_US, STEPS_PER_READ, CONTRAST_THRESHOLD, BUFFER_US = 2000, 4, 0.2, 500_000
NOISE = np.random.default_rng(0).uniform(40, 220, (20, 28)).astype(np.float32)
TEXTURE = cv2.resize(NOISE, (320, 240), interpolation=cv2.INTER_CUBIC).clip(10, 255)
Y, X = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


def render_view(time_us: float | np.ndarray) -> np.ndarray:
    shift_x, shift_y = np.float32(64 + 40 * np.sin(time_us / 1.3e5)), np.float32(56 + 25 * np.sin(time_us / 0.9e5))
    return cv2.remap(TEXTURE, X + shift_x, Y + shift_y, cv2.INTER_LINEAR)


def get_time_us() -> int:
    return time.monotonic_ns() // 1000


def sleep_until(time_us: int) -> None:
    """Takes the place of a camera's blocking read."""
    time.sleep(max(time_us - get_time_us(), 0) / 1e6)


class MyEvents(unjello.EventCamera):
    name, size = "My event camera", (WIDTH, HEIGHT)

    def __init__(self, address: str) -> None:
        self._time_us = get_time_us()
        self._log_intensity = np.log(render_view(self._time_us))
        self._reference = self._log_intensity.copy()  # each pixel's log intensity at its last event

    def read(self) -> unjello.Batch:
        self._time_us = max(self._time_us, get_time_us() - BUFFER_US)  # a camera's buffer overflows too
        sleep_until(self._time_us + STEPS_PER_READ * STEP_US)
        events = np.concatenate([self._simulate_step() for _ in range(STEPS_PER_READ)], axis=1)
        return unjello.Batch(unjello.make_events(*events[:, np.argsort(events[0])]))

    def _simulate_step(self) -> np.ndarray:
        """Return rows of time, x, y and polarity. Each event has the time at which its pixel crossed the threshold."""
        self._time_us += STEP_US
        previous, self._log_intensity = self._log_intensity, np.log(render_view(self._time_us))
        change = self._log_intensity - self._reference
        y, x = np.nonzero(np.abs(change) >= CONTRAST_THRESHOLD)
        self._reference[y, x] += np.copysign(CONTRAST_THRESHOLD, change[y, x])
        overshoot, step_change = (np.abs(self._log_intensity[y, x] - a[y, x]) for a in (self._reference, previous))
        age_us = (STEP_US * np.minimum(overshoot / (step_change + 1e-9), 1)).astype(np.int64)
        return np.array([self._time_us - age_us, x, y, change[y, x] > 0])


class MyFrames(unjello.FrameCamera):
    name = "My frame camera"

    def __init__(self, address: str) -> None:
        self._timestamp_us = get_time_us()

    def read(self) -> unjello.Frame:
        self._timestamp_us += PERIOD_US
        sleep_until(self._timestamp_us + READOUT_US)
        row_times_us = self._timestamp_us + np.linspace(0, READOUT_US, HEIGHT)[:, None]
        return unjello.Frame(render_view(row_times_us).astype(np.uint8), self._timestamp_us)


if __name__ == "__main__":
    for frame in islice(unjello.stream("own_driver.MyEvents", "own_driver.MyFrames"), 30):
        print(frame.stamp_us, f"{cv2.PSNR(frame.image, render_view(frame.stamp_us).astype(np.uint8)):.1f} dB")
