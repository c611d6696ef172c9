"""The unit of training: three frames of a random scene, their events, and the ground truth at a few instants."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator

from unjello.core.events import EVENT_DTYPE, Size
from unjello.core.frames import Frame
from unjello.core.shutter import Shutter
from unjello.simulator.event_camera import EventCamera, make_random_baseline, make_random_event_camera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import (
    make_natural_scene,
    make_particle_scene,
    make_random_scene,
    sample_log_uniform,
)
from unjello.simulator.scene import Scene

PERIOD_US = 33_000
_TARGET_COUNT = 4
_SIDE_BY_SIDE_PROBABILITY, _LONG_EXPOSURE_PROBABILITY, _CLEAN_PROBABILITY = 0.33, 0.36, 0.2
_WEBCAM_PROBABILITY = 0.12


@dataclass
class Clip:
    camera: FrameCamera
    event_camera: EventCamera
    frames: list[Frame]  # previous, current, next
    events: np.ndarray
    targets_us: np.ndarray
    ground_truths: np.ndarray  # (target, H, W, 3)
    flows: np.ndarray  # (target, frame, 2, H/2, W/2): pixels from the ground truth to each frame


def make_random_frame_camera(rng: Generator) -> FrameCamera:
    readout_ranges = (0, 0), (0.1, 0.6), (0.3, 0.55), (0.6, 1)
    readout = rng.uniform(*readout_ranges[rng.choice(4, p=[0.16, 0.28, 0.4, 0.16])])
    is_long = rng.random() < _LONG_EXPOSURE_PROBABILITY
    return FrameCamera(
        Shutter(readout * PERIOD_US, ("down", "up")[rng.integers(2)]),
        exposure_us=int(rng.uniform(4000, 24_000) if is_long else sample_log_uniform(rng, 150, 2500)),
        gain=sample_log_uniform(rng, 1, 3) if rng.random() < 0.12 else rng.uniform(0.8, 1),
        gamma=rng.uniform(1, 2.6) if rng.random() < 0.15 else 2.2,
        noise=sample_log_uniform(rng, 0.001, 0.014),
        contrast=rng.uniform(0, 0.7) * (rng.random() < 0.15),
    )


def _add_webcam_processing(camera: FrameCamera, rng: Generator) -> FrameCamera:
    return replace(
        camera,
        contrast=rng.uniform(0, 0.7),
        vignetting=rng.uniform(0, 0.4),
        sharpening=rng.uniform(0, 0.8),
        jpeg_quality=int(rng.integers(70, 97)),
    )


def _make_clean_cameras(rng: Generator, size: Size) -> tuple[FrameCamera, EventCamera]:
    """Low noise, a short exposure and a fast sensor, where the network's precision is the limit."""
    shutter = Shutter(rng.uniform(0.25, 0.6) * PERIOD_US, ("down", "up")[rng.integers(2)])
    camera = FrameCamera(shutter, int(sample_log_uniform(rng, 200, 1500)), noise=sample_log_uniform(rng, 0.0005, 0.005))
    threshold = sample_log_uniform(rng, 0.17, 0.4)
    return camera, EventCamera(
        size,
        on_threshold=threshold,
        off_threshold=threshold,
        mismatch=rng.uniform(0.03, 0.12),
        log_offset=sample_log_uniform(rng, 0.01, 0.04),
        cutoff_hz=sample_log_uniform(rng, 2000, 8000),
        dim_slowdown=rng.random(),
    )


def make_random_clip(seed: int, size: Size, photos: Sequence[np.ndarray] = ()) -> Clip:
    rng = np.random.default_rng(seed)
    make_scene = (make_particle_scene, make_natural_scene, make_random_scene)[rng.choice(3, p=[0.08, 0.36, 0.56])]
    scene, rig_type = make_scene(rng, size, photos), rng.random()
    if rig_type < _CLEAN_PROBABILITY:
        return capture_clip(scene, *_make_clean_cameras(rng, size), rng, seed)
    is_side_by_side = rig_type > 1 - _SIDE_BY_SIDE_PROBABILITY
    event_camera = make_random_event_camera(rng, size, 0.75 if is_side_by_side else 0.35)
    if is_side_by_side:
        event_camera = replace(event_camera, baseline_px=make_random_baseline(rng, size))
    camera = make_random_frame_camera(rng)
    if rng.random() < _WEBCAM_PROBABILITY:
        camera = _add_webcam_processing(camera, rng)
    return capture_clip(scene, camera, event_camera, rng, seed)


def capture_clip(scene: Scene, camera: FrameCamera, event_camera: EventCamera, rng: Generator, seed: int) -> Clip:
    generator, size = torch.Generator(torch.get_default_device()).manual_seed(seed), scene.size
    readout_us = camera.shutter.readout_us
    span_us = readout_us + camera.exposure_us
    log_gain_per_period = rng.normal(0, 0.15) * (rng.random() < 0.18)  # automatic exposure

    def get_camera(time_us: float) -> FrameCamera:
        return replace(camera, gain=camera.gain * np.exp(log_gain_per_period * time_us / PERIOD_US))

    centers_us = -PERIOD_US, 0, PERIOD_US
    frames = [get_camera(time_us).capture(scene, int(time_us - span_us / 2), generator) for time_us in centers_us]
    end_us = 1.13 * PERIOD_US + span_us / 2
    step_count = int(2 * end_us / 1e3 * scene.compute_renders_per_ms(-end_us, end_us))
    packets = list(event_camera.record(scene, -end_us, end_us, step_count, generator))

    # A clip stands for a strip of a taller frame, so its target often lies outside its own readout.
    max_target_us = np.clip(0.9 * PERIOD_US - readout_us / 2, 0, 0.55 * PERIOD_US)
    targets_us = rng.uniform(-1, 1, _TARGET_COUNT) * max_target_us
    targets_us *= rng.choice([0.5, 1], _TARGET_COUNT) if readout_us else [0.05, 1, 1, 1]  # the first is only deblurred
    top_us, bottom_us = camera.shutter.compute_row_delay_us(np.array([0.0, 1.0]))
    starts_us = np.array([frame.stamp_us + camera.exposure_us / 2 + top_us for frame in frames])
    pairs_s = torch.tensor(np.array(np.meshgrid(targets_us, starts_us, indexing="ij"), np.float32) / 1e6).flatten(1)
    flows = scene.compute_flow(pairs_s[0], pairs_s[1], (bottom_us - top_us) / 1e6 / (size[1] - 1))
    return Clip(
        camera,
        event_camera,
        frames,
        np.concatenate([np.empty(0, EVENT_DTYPE), *packets], dtype=EVENT_DTYPE),
        targets_us,
        np.stack([get_camera(time_us).get_ground_truth(scene, time_us) for time_us in targets_us]),
        F.avg_pool2d(flows, 2).unflatten(0, (_TARGET_COUNT, 3)).half().cpu().numpy(),
    )
