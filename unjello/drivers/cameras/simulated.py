"""The simulated rig as two cameras with separate clocks and a trigger line, for use without hardware."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.user_paths import get_cache_path
from unjello.drivers.cameras.camera import DiscoveredCamera, EventCamera, FrameCamera
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.files.raw_header import RawHeader

EXPOSURE_US = 500
_TICK_US = 64  # of an EVT2 time-high word
_TIME_HIGH_WORD, _TRIGGER_WORD, _TIME_HIGH_MASK = 0x8 << 28, 0xA << 28, (1 << 28) - 1
_MIN_READ_TICKS, _MAX_READ_TICKS = 4000 // _TICK_US, 50_000 // _TICK_US
_BUFFER_US = 1_000_000  # a reader that falls further behind loses data, as with a real camera


def get_demo_loop_path() -> Path:
    return get_cache_path("demo-loop-2.npz")


def _open_loop_file(address: str) -> Any:
    """Return the arrays that `simulated_rig.Loop.save` wrote. That module loads numba, which a camera does not need."""
    if not address and not get_demo_loop_path().exists():
        from unjello.drivers.simulated_rig import load_loop

        load_loop(with_events=False)
    return np.load(address or get_demo_loop_path())


def _encode_loop(arrays: Any, tick_count: int) -> np.ndarray:
    """Return EVT2 words with the strobe's edges, and an empty time-high word at the start of every tick."""
    times_us = arrays["t"]
    words = (times_us % _TICK_US << 22).view(np.uint32)
    for name, bit_position in (("on", 28), ("x", 11), ("y", 0)):
        words |= arrays[name].astype(np.uint32) << bit_position
    ticks_us, edges_us = np.arange(tick_count) * _TICK_US, np.add.outer(arrays["stamps_us"], [0, EXPOSURE_US]).ravel()
    edge_words = _TRIGGER_WORD | edges_us % _TICK_US << 22 | np.arange(1, len(edges_us) + 1) % 2
    other_us, other_words = np.r_[ticks_us, edges_us], np.r_[np.full(tick_count, _TIME_HIGH_WORD), edge_words]
    order = np.argsort(other_us, kind="stable")
    return np.insert(words, np.searchsorted(times_us, other_us[order].astype(times_us.dtype)), other_words[order])


class SimulatedEvents(EventCamera):
    """Sends EVT2 words like a Prophesee camera. The address is a loop file, by default the demo's.

    The scene runs on the host clock, so both cameras see the same one.
    """

    name, is_raw = "Simulated event camera", True

    def __init__(self, address: str) -> None:
        with _open_loop_file(address) as arrays:
            length_us, self.size = int(arrays["times_us"][0]), tuple(arrays["size"].tolist())
            if length_us % _TICK_US:
                raise UnjelloError(f"The loop's length must be a multiple of {_TICK_US} us; got {length_us}.")
            self._loop_ticks, self.raw_header = length_us // _TICK_US, RawHeader("EVT2", self.size)
            self._words = _encode_loop(arrays, self._loop_ticks)
        self._tick_indices = np.r_[np.flatnonzero(self._words >> 28 == 8), len(self._words)]
        self._zero_tick = self._next_tick = get_host_time_us() // _TICK_US

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        return [
            DiscoveredCamera("simulated-events", cls.name, "events"),
            DiscoveredCamera("simulated-frames", SimulatedFrames.name, "frames"),
        ]

    def read(self) -> bytes:
        _sleep_until((self._next_tick + _MIN_READ_TICKS) * _TICK_US)
        now_tick = get_host_time_us() // _TICK_US
        start_tick = max(self._next_tick, now_tick - _BUFFER_US // _TICK_US)
        phase = start_tick % self._loop_ticks
        tick_count = min(now_tick - start_tick, _MAX_READ_TICKS, self._loop_ticks - phase)
        self._next_tick, indices = start_tick + tick_count, self._tick_indices[phase : phase + tick_count + 1]
        words = self._words[indices[0] : indices[-1]]
        camera_ticks = np.arange(start_tick, self._next_tick) - self._zero_tick
        words[indices[:-1] - indices[0]] = _TIME_HIGH_WORD | camera_ticks & _TIME_HIGH_MASK
        return words.tobytes()


class SimulatedFrames(FrameCamera):
    name = "Simulated frame camera"

    def __init__(self, address: str) -> None:
        with _open_loop_file(address) as arrays:
            self._images, self._timestamps_us = arrays["images"], arrays["stamps_us"]
            self._length_us, self._readout_us = arrays["times_us"].tolist()
        self._zero_us = self._next_us = get_host_time_us()

    def read(self) -> Frame:
        cycle, phase_us = divmod(max(self._next_us, get_host_time_us() - _BUFFER_US), self._length_us)
        extra_cycle, index = divmod(int(np.searchsorted(self._timestamps_us, phase_us)), len(self._images))
        timestamp_us = (cycle + extra_cycle) * self._length_us + int(self._timestamps_us[index])
        _sleep_until(timestamp_us + EXPOSURE_US + self._readout_us)
        self._next_us = timestamp_us + 1
        return Frame(self._images[index], timestamp_us - self._zero_us, EXPOSURE_US)


def _sleep_until(host_us: int) -> None:
    time.sleep(max(host_us - get_host_time_us(), 0) / 1e6)
