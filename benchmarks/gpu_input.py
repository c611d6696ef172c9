"""The input of benchmarks/gpu.py and of the device backend's tests: a simulated loop, held in memory."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from unjello.core.alignment import Alignment
from unjello.core.events import EVENT_DTYPE, Size, slice_events
from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.simulator.demo_scene import demo_scene
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import track

PERIOD_US = 33_000
_PACKET_US = 2000
_STEPS_PER_FRAME = 40
_LEAD_STEPS = 10  # for the event pixels to reach their steady state


@dataclass(frozen=True)
class Loop:
    """A whole number of frame periods, after which the scene repeats."""

    rig: Rig
    event_size: Size
    frames: list[Frame]
    events: np.ndarray
    ground_truths: list[np.ndarray]

    def make_requests(self, count: int) -> list[CorrectionRequest]:
        """Return consecutive requests with both neighbors. They share frames and packets, as a source's do."""
        frames, packets, length = [], [], len(self.frames)
        for index in range(-1, count + 2):
            shift_us, frame = index // length * length * PERIOD_US, self.frames[index % length]
            frames.append(replace(frame, image=frame.image.copy(), stamp_us=frame.stamp_us + shift_us))
            for start_us in range(frame.stamp_us, frame.stamp_us + PERIOD_US, _PACKET_US):
                for packet in slice_events(
                    [self.events], start_us, min(start_us + _PACKET_US, frame.stamp_us + PERIOD_US)
                ):
                    packets.append(packet.view(np.int64).copy().view(EVENT_DTYPE))
                    packets[-1]["t"] += shift_us
        requests, first_times_us = [], [packet["t"][0] for packet in packets]
        for previous, frame, following in zip(frames, frames[1:], frames[2 : count + 2], strict=False):
            first, last = np.searchsorted(first_times_us, [previous.stamp_us - 6000, following.stamp_us + 45_000])
            target_us = self.rig.shutter.compute_target_time_us(frame)
            requests.append(
                CorrectionRequest(self.rig, frame, previous, following, target_us, self.event_size, packets[first:last])
            )
        return requests


def simulate_loop(
    size: Size,
    camera: FrameCamera = FrameCamera(Shutter(26_000)),  # noqa: B008
    *,
    frame_count: int = 6,
    events_per_frame: int | None = None,
    side_by_side_size: Size | None = None,
) -> Loop:
    """A camera circles in front of a street, at 2% of the frame's width per frame. It runs on torch's default device.

    With `side_by_side_size`, the event sensor has that size, and a parallax of up to 2% of the width.
    """
    scene, loop_us = demo_scene(size), frame_count * PERIOD_US
    radius_px = 0.02 * size[0] * frame_count / (2 * np.pi)
    circle = 1e6 / loop_us, np.array([radius_px, 0, 0, 0, radius_px / 2, 0]), np.array([0, radius_px, 0, 0, 0, 0])
    scene = replace(scene, layers=scene.layers[:2], camera=track(np.zeros(6), oscillations=[circle]))
    sensor, rig = EventCamera(size, hot_pixels=3), Rig(camera.shutter)
    if side_by_side_size is not None:
        alignment = Alignment.from_equal_field_of_view(size, side_by_side_size)
        sensor = EventCamera(side_by_side_size, alignment, (0.02 * size[0], 0, 0))
        rig = replace(rig, alignment=alignment, epipole=(1.0, 0.0, 0.0))
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)

    def record_events(sensor: EventCamera, frame_count: int) -> np.ndarray:
        lead_us, step_count = _LEAD_STEPS * PERIOD_US / _STEPS_PER_FRAME, frame_count * _STEPS_PER_FRAME + _LEAD_STEPS
        packets = list(sensor.record(scene, -lead_us, frame_count * PERIOD_US, step_count, generator))
        return np.concatenate(slice_events(packets, 0, loop_us), dtype=EVENT_DTYPE)

    if events_per_frame is not None:
        for _ in range(3):
            threshold = sensor.on_threshold * (len(record_events(sensor, 2)) / 2 / events_per_frame) ** 0.75
            sensor = replace(sensor, on_threshold=threshold, off_threshold=threshold)
    frames = [camera.capture(scene, index * PERIOD_US, generator) for index in range(frame_count)]
    ground_truths = [camera.get_ground_truth(scene, camera.shutter.compute_target_time_us(frame)) for frame in frames]
    return Loop(rig, sensor.size, frames, record_events(sensor, frame_count), ground_truths)
