"""Captures a scene with both cameras."""

from collections.abc import Iterator

import numpy as np
import torch

from unjello.core.frames import Frame
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.scene import Scene

LEAD_US = 10_000  # events start this long before the first frame, and end as long after the last


def capture_scene(
    scene: Scene,
    camera: FrameCamera,
    event_camera: EventCamera,
    timestamps_us: list[int],
    end_us: int = 0,
    seed: int = 0,
    step_us: int = 600,
) -> Iterator[Frame | np.ndarray]:
    """Yield frames and event packets, interleaved in time. Events run to `end_us` at least.

    The scene is rendered every `step_us` for the events; objects should move a pixel or two in that time.
    """
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    start_us = timestamps_us[0] - LEAD_US
    end_us = max(end_us, timestamps_us[-1] + int(camera.shutter.readout_us) + camera.exposure_us + LEAD_US)
    pending_us = timestamps_us[::-1]
    for packet in event_camera.record(scene, start_us, end_us, (end_us - start_us) // step_us, generator):
        while pending_us and pending_us[-1] < packet["t"][0]:
            yield camera.capture(scene, pending_us.pop(), generator)
        yield packet
    while pending_us:
        yield camera.capture(scene, pending_us.pop(), generator)
