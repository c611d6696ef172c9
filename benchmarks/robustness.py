"""The gain over the input under adverse conditions, on random simulated scenes that training never saw.

python benchmarks/robustness.py [--scenes N] [--model MODEL]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import cv2
import numpy as np
import torch

from unjello.core.alignment import Alignment
from unjello.core.events import slice_events
from unjello.core.memory_source import MemorySource
from unjello.core.rig import Rig, normalize_epipole
from unjello.core.shutter import Shutter
from unjello.model.backends.base import Backend
from unjello.model.backends.loading import load_backend
from unjello.pipeline.correction import OutputSchedule, correct_source
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import make_random_scene, track
from unjello.simulator.scene import Scene

SIZE = (384, 216)
CAMERA, SENSOR = FrameCamera(Shutter(20_000)), EventCamera(SIZE)
TIMESTAMPS_US = (-43_333, -10_000, 23_333)
FIRST_SEED = 1_000_000


@dataclass(frozen=True)
class Condition:
    camera: FrameCamera = CAMERA
    sensor: EventCamera = SENSOR
    flicker: float = 0  # amplitude at 100 Hz, in log intensity
    pan: float = 0  # frame widths per frame period, with rotation and zoom; 0 keeps the scene's own motion
    gain_step: float = 1  # from one frame to the next
    gap_us: tuple[float, float] = (0, 0)  # the interval without events
    offset_error_us: int = 0


_POOR_SENSOR = replace(SENSOR, on_threshold=0.2, off_threshold=0.5, mismatch=0.25, cutoff_hz=300, noise_hz=8)
CONDITIONS = {
    "None": Condition(),
    "10 ms exposure": Condition(replace(CAMERA, exposure_us=10_000)),
    "Gain changing 15% a frame": Condition(gain_step=0.85),
    "10 ms without events": Condition(gap_us=(-8000, 2000)),
    "No events, so `jamnet` takes over": Condition(gap_us=(-np.inf, np.inf)),
    "Clocks 20 ms apart": Condition(offset_error_us=20_000),
    "100 Hz flicker, 30% deep": Condition(flicker=0.15),
    "Pan of 30% of the width a frame": Condition(pan=0.3),
    "The same with no events": Condition(pan=0.3, gap_us=(-np.inf, np.inf)),
    "Sensor with a quarter of the pixels": Condition(
        sensor=EventCamera((192, 108), Alignment.from_equal_field_of_view(SIZE, (192, 108)))
    ),
    "Sensor that sees half the frame": Condition(
        sensor=EventCamera((272, 152), Alignment(((56, 32), (327, 32), (327, 183), (56, 183))))
    ),
    "Disparity of up to 10 px": Condition(sensor=replace(SENSOR, baseline_px=(10, 0, 0))),
    "Vertical disparity of up to 15% of the width": Condition(sensor=replace(SENSOR, baseline_px=(0, 57, 0))),
    "Slow, noisy sensor with unequal thresholds": Condition(sensor=replace(_POOR_SENSOR, refractory_period_us=1500)),
}


@lru_cache(maxsize=1)
def _record_events(seed: int, sensor: EventCamera, flicker: float, pan: float) -> tuple[Scene, list[np.ndarray]]:
    scene = make_random_scene(np.random.default_rng(seed), SIZE)
    scene.light = track([-0.2], oscillations=[(100, flicker, 0)])
    if pan:
        scene.camera = track(np.zeros(6), np.array([SIZE[0], SIZE[0] / 8, 0.2, 0.1, 0, 0]) * pan * 30)
    generator = torch.Generator().manual_seed(seed)
    return scene, list(sensor.record(scene, -50_000, 60_000, 260 if pan else 130, generator))


def simulate_source(seed: int, condition: Condition) -> tuple[MemorySource, Callable[[int], np.ndarray]]:
    """Return three frames with their events and rig, and the ground truth as a function of time."""
    camera, sensor, generator = condition.camera, condition.sensor, torch.Generator().manual_seed(seed)
    scene, packets = _record_events(seed, sensor, condition.flicker, condition.pan)
    frames = [
        replace(camera, gain=condition.gain_step ** (index - 1)).capture(scene, timestamp_us, generator)
        for index, timestamp_us in enumerate(TIMESTAMPS_US)
    ]
    packets = slice_events(packets, -np.inf, condition.gap_us[0]) + slice_events(packets, condition.gap_us[1], np.inf)
    epipole = normalize_epipole(np.array(sensor.baseline_px)) if any(sensor.baseline_px) else None
    rig = Rig(camera.shutter, condition.offset_error_us, sensor.alignment, epipole=epipole)
    return MemorySource(frames, packets, sensor.size, rig), partial(camera.get_ground_truth, scene)


def compute_middle_psnr(
    source: MemorySource, get_ground_truth: Callable[[int], np.ndarray], backend: Backend, at: float = 0.5
) -> np.ndarray:
    """Return the PSNR of the middle frame, and of its correction."""
    result = list(correct_source(source, source.rig, backend, OutputSchedule(at)))[1]
    ground_truth = get_ground_truth(result.output.stamp_us)
    return np.array([cv2.PSNR(frame.image, ground_truth) for frame in (result.request.frame, result.output)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=12)
    parser.add_argument("--model", default="live")
    args = parser.parse_args()
    backend, seeds = load_backend(args.model), range(FIRST_SEED, FIRST_SEED + args.scenes)
    psnrs = [
        [compute_middle_psnr(*simulate_source(seed, case), backend) for case in CONDITIONS.values()] for seed in seeds
    ]
    print("| Condition | Mean gain, dB | Worst scene, dB |\n| --- | --- | --- |")
    for name, gains in zip(CONDITIONS, np.diff(psnrs)[..., 0].T, strict=True):
        print(f"| {name} | {gains.mean():.1f} | {gains.min():.1f} |")


if __name__ == "__main__":
    main()
