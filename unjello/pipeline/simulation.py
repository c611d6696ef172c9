"""Writes a simulated recording with its rig file and its global-shutter ground truth."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.files import check_output_file, write_atomically
from unjello.core.frames import Frame
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import Rig
from unjello.core.rig_file import get_rig_path, save_rig
from unjello.core.shutter import Shutter
from unjello.drivers.files.aedat4_writer import write_aedat4
from unjello.pipeline import sinks
from unjello.simulator.capture import capture_scene
from unjello.simulator.demo_scene import demo_scene
from unjello.simulator.event_camera import EventCamera, make_random_event_camera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import make_random_scene
from unjello.simulator.textures import load_photos

_MIN_SIDE_PX, _MAX_SIDE_PX = 64, 4096
_MAX_FRAME_COUNT = 3000  # beyond 100 s, float32 seconds are too coarse for the scene's motion
_FPS = 30
_EPOCH_US = 10_000_000_000  # scene time is centered on zero, and files hold no negative timestamps


def write_simulation(
    path: Path,
    size: Size,
    shutter: Shutter,
    frame_count: int,
    seed: int | None = None,
    photos: Path | None = None,
    device: str = "cpu",
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> tuple[Path, Path, Path]:
    """Return the paths of the recording, the rig file and the directory of ground-truth images at mid-readout."""
    if not _MIN_SIDE_PX <= min(size) <= max(size) <= _MAX_SIDE_PX:
        raise UnjelloError(f"Each side of `size` must be {_MIN_SIDE_PX} to {_MAX_SIDE_PX} px; got {size[0]}x{size[1]}.")
    if frame_count > _MAX_FRAME_COUNT:
        raise UnjelloError(f"The simulator makes at most {_MAX_FRAME_COUNT} frames; got {frame_count}.")
    if photos and seed is None:
        raise UnjelloError("`photos` textures random scenes, so it needs `seed`.")
    check_output_file(path, overwrite, suffixes=(".aedat4",))
    rig_path, ground_truth_directory = get_rig_path(path), path.with_name(f"{path.stem}-truth")
    check_output_file(rig_path, overwrite)
    sinks.check_png_directory(ground_truth_directory, overwrite, [photos])

    with torch.device(device):
        if seed is None:
            scene, event_camera = demo_scene(size), EventCamera(size)
        else:
            rng = np.random.default_rng(seed)
            scene = make_random_scene(rng, size, load_photos(photos) if photos else ())
            event_camera = make_random_event_camera(rng, size)
        camera, target_times_us = FrameCamera(shutter), list[float]()
        timestamps_us = [(index - frame_count // 2) * 1_000_000 // _FPS for index in range(frame_count)]

        def capture_items() -> Iterator[Frame | np.ndarray]:
            for item in capture_scene(scene, camera, event_camera, timestamps_us, seed=seed or 0):
                if isinstance(item, Frame):
                    target_times_us.append(shutter.compute_target_time_us(item))
                    progress("Simulating", len(target_times_us) / frame_count)
                    yield replace(item, stamp_us=item.stamp_us + _EPOCH_US)
                else:
                    item["t"] += _EPOCH_US
                    yield item

        with write_atomically(path) as temporary_path:
            write_aedat4(temporary_path, size, event_camera.size, capture_items())
            images = (Frame(camera.get_ground_truth(scene, time_us), round(time_us)) for time_us in target_times_us)
            sinks.write_pngs(ground_truth_directory, enumerate(images))
            save_rig(Rig(shutter, alignment=event_camera.alignment), rig_path)
    return path, rig_path, ground_truth_directory
