"""The demo's rig. Simulation is slower than real time, so it repeats one rendered loop of the demo scene."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from math import inf
from pathlib import Path

import numpy as np
from filelock import FileLock

from unjello.core.events import EVENT_DTYPE, Size, slice_events
from unjello.core.files import write_atomically
from unjello.core.frames import Frame
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.drivers.cameras.simulated import EXPOSURE_US, get_demo_loop_path

_PACKET_US = 2000
_DEMO_SIZE = (640, 360)


@dataclass
class Loop:
    images: np.ndarray
    timestamps_us: np.ndarray
    events: np.ndarray
    size: Size  # of the event sensor
    length_us: int
    readout_us: int

    def iterate_events(self, start_us: int, end_us: int) -> Iterator[np.ndarray]:
        for cycle_us in range(start_us // self.length_us * self.length_us, end_us, self.length_us):
            for view in slice_events([self.events], start_us - cycle_us, end_us - cycle_us):
                packet = view.view(np.int64).copy().view(EVENT_DTYPE)
                packet["t"] += cycle_us
                yield packet

    def save(self, path: Path) -> None:
        columns = {name: self.events[name] for name in ("x", "y", "on")} | {"t": self.events["t"].astype(np.int32)}
        metadata = {"stamps_us": self.timestamps_us, "size": self.size, "times_us": (self.length_us, self.readout_us)}
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, images=self.images, **columns, **metadata)  # type: ignore[arg-type]


def load_loop(path: Path | None = None, progress: ProgressCallback = ignore_progress, with_events: bool = True) -> Loop:
    """Load `path`, or else the demo's loop, which the first call renders."""
    if path is None:
        path = get_demo_loop_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # the two simulated cameras start together
            if not path.exists():
                render_loop(path, _DEMO_SIZE, progress)
    with np.load(path) as saved:
        events = np.zeros(len(saved["on"]) if with_events else 0, EVENT_DTYPE)
        for name in ("t", "x", "y", "on") if with_events else ():  # one column in memory at a time
            events[name] = saved[name]
        width, height = saved["size"].tolist()
        return Loop(saved["images"], saved["stamps_us"], events, (width, height), *saved["times_us"].tolist())


def render_loop(path: Path, size: Size, progress: ProgressCallback = ignore_progress) -> None:
    from unjello.simulator.capture import capture_scene  # these import torch
    from unjello.simulator.demo_scene import LOOP_US, demo_scene
    from unjello.simulator.event_camera import EventCamera
    from unjello.simulator.frame_camera import FrameCamera

    readout_us, timestamps_us = 28_000, [index * LOOP_US // 30 for index in range(30)]
    images, packets = [], []
    cameras = FrameCamera(Shutter(readout_us), EXPOSURE_US), EventCamera(size)
    for item in capture_scene(demo_scene(size), *cameras, timestamps_us, LOOP_US, step_us=1600):
        if isinstance(item, Frame):
            images.append(item.image)
            progress("Rendering the demo scene, once only", len(images) / len(timestamps_us))
        else:
            packets.append(item[(item["t"] >= 0) & (item["t"] < LOOP_US)])
    Loop(np.stack(images), np.array(timestamps_us), np.concatenate(packets), size, LOOP_US, readout_us).save(path)


class SimulatedRig(Source):
    name = "Simulated rig"
    is_endless = True

    def __init__(self, progress: ProgressCallback = ignore_progress) -> None:
        self.loop = load_loop(progress=progress)
        self.event_size = self.loop.size

    @property
    def rig(self) -> Rig:
        return Rig(Shutter(self.loop.readout_us))

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        length_us = self.loop.length_us
        for cycle_us in count(int(max(start_us, length_us)) // length_us * length_us, length_us):
            for image, timestamp_us in zip(self.loop.images, self.loop.timestamps_us.tolist(), strict=True):
                yield Frame(image, cycle_us + timestamp_us, EXPOSURE_US)

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        # The frames start with the second loop, so that there are events before them.
        for packet_us in count(int(max(start_us, 0.9 * self.loop.length_us)), _PACKET_US):
            yield from self.loop.iterate_events(packet_us, packet_us + _PACKET_US)
