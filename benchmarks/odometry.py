"""Visual odometry from rolling-shutter, corrected and ground-truth frames: python benchmarks/odometry.py

A rig that is turned by hand looks at a curved wall. OpenCV tracks corners from frame to frame and fits a rotation,
assuming a global shutter. The error is that rotation's angle from the true one, as an RMS over all frame pairs.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np
import torch
from rigs import make_waved_scene
from scipy.spatial.transform import Rotation
from torch import Tensor

from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.memory_source import MemorySource
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.model.backends.loading import load_backend
from unjello.pipeline.correction import correct_source
from unjello.simulator.capture import capture_scene
from unjello.simulator.event_camera import make_random_event_camera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.scene import Layer, Scene

SIZE = 424, 240
PERIOD_US = 33_333
# (readout in ms, exposure in ms, angular speed in image widths per second, largest disparity in pixels)
RIGS = ((28, 2, 0.7, 0), (16, 5, 1.2, 0), (28, 10, 0.7, 8), (20, 15, 0.5, 8))
INLIER_THRESHOLD_PX = 3.0
MAX_ROUND_TRIP_ERROR_PX = 1.0


@dataclass
class RotatingScene(Scene):
    """A curved wall under exact 3-D rotations. `Scene` only approximates them, which would bias the fit."""

    def get_rotation(self, time_us: float) -> Rotation:
        """Return the rotation from camera to world coordinates."""
        return Rotation.from_rotvec(self._compute_rotation_vectors(torch.tensor(time_us / 1e6)).numpy())

    def _compute_rotation_vectors(self, time_s: Tensor) -> Tensor:
        pan_x_px, pan_y_px, roll, *_ = self.camera(time_s)
        return torch.stack([-pan_y_px / self.focal_px, pan_x_px / self.focal_px, roll], -1)

    def _undo_rotation(self, layer: Layer, x: Tensor, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rays = torch.stack([x, y, torch.full_like(x, self.focal_px)], -1)
        vectors, rays = torch.broadcast_tensors(self._compute_rotation_vectors(t), rays)
        angle = vectors.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        tangent = torch.linalg.cross(vectors / angle, rays)
        rays = rays + angle.sin() * tangent + (1 - angle.cos()) * torch.linalg.cross(vectors / angle, tangent)
        x, y = (self.focal_px * rays[..., :2] / rays[..., 2:]).unbind(-1)
        return x, y, torch.sin(7 * x / self.size[0]) * torch.cos(5 * y / self.size[0])  # inverse depth, less its mean


def estimate_rotation(first: np.ndarray, second: np.ndarray, focal_px: float) -> Rotation:
    """Return the rotation from the second BGR image's camera coordinates to the first's."""
    first, second = (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in (first, second))
    corners = cv2.goodFeaturesToTrack(first, 400, 0.01, 7)
    tracked, is_found, _ = cv2.calcOpticalFlowPyrLK(first, second, corners, None, maxLevel=4)
    returned, _, _ = cv2.calcOpticalFlowPyrLK(second, first, tracked, None, maxLevel=4)
    corners, tracked, returned = (points.reshape(-1, 2) for points in (corners, tracked, returned))
    is_valid = (is_found.ravel() > 0) & (np.linalg.norm(returned - corners, axis=1) < MAX_ROUND_TRIP_ERROR_PX)
    corners, tracked = corners[is_valid], tracked[is_valid]
    is_inlier = cv2.findHomography(corners, tracked, cv2.RANSAC, INLIER_THRESHOLD_PX)[1].ravel() > 0

    def unproject(points: np.ndarray) -> np.ndarray:
        rays = np.column_stack([points - (np.array(first.shape[::-1]) - 1) / 2, np.full(len(points), focal_px)])
        return rays / np.linalg.norm(rays, axis=1, keepdims=True)

    return Rotation.align_vectors(unproject(corners[is_inlier]), unproject(tracked[is_inlier]))[0]


def measure_error_deg(images: list[np.ndarray], rotations: list[Rotation], focal_px: float) -> float:
    errors = [
        (estimate_rotation(first, second, focal_px).inv() * first_rotation.inv() * second_rotation).magnitude()
        for (first, first_rotation), (second, second_rotation) in pairwise(zip(images, rotations, strict=True))
    ]
    return float(np.degrees(np.sqrt(np.mean(np.square(errors)))))


def measure_rig(
    seed: int,
    readout_ms: float,
    exposure_ms: float,
    speed: float,
    disparity_px: float,
    frame_count: int,
    model: str = "live",
    size: Size = SIZE,
) -> dict[str, float]:
    """Return the rotation error in degrees for each kind of frame."""
    rng = np.random.default_rng(seed)
    scene = RotatingScene(**vars(make_waved_scene(rng, size, speed=speed)))
    camera = FrameCamera(Shutter(readout_ms * 1e3), round(exposure_ms * 1e3))
    event_camera = replace(make_random_event_camera(rng, size), baseline_px=(disparity_px, 0, 0))
    timestamps_us = [index * PERIOD_US for index in range(frame_count)]
    items = list(capture_scene(scene, camera, event_camera, timestamps_us, seed=seed, step_us=1000))
    frames = [item for item in items if isinstance(item, Frame)]
    packets = [item for item in items if not isinstance(item, Frame)]
    rig = Rig(camera.shutter, alignment=event_camera.alignment)
    results = correct_source(MemorySource(frames, packets, event_camera.size, rig), rig, load_backend(model, "cpu"))
    # Every kind is timestamped at mid-exposure of the middle row, which is the best case for the rolling shutter.
    times_us = [camera.shutter.compute_target_time_us(frame) for frame in frames]
    images = {
        "rolling shutter": [frame.image for frame in frames],
        "corrected": [result.output.image for result in results],
        "ground truth": [camera.get_ground_truth(scene, time_us) for time_us in times_us],
    }
    rotations = [scene.get_rotation(time_us) for time_us in times_us]
    return {kind: measure_error_deg(sequence, rotations, scene.focal_px) for kind, sequence in images.items()}


def compute_removed_fraction(errors: dict[str, float]) -> float:
    """Return the fraction of the error added by the rolling shutter that the correction removes."""
    return (errors["rolling shutter"] - errors["corrected"]) / (errors["rolling shutter"] - errors["ground truth"])


def print_row(name: str, errors: dict[str, float]) -> None:
    cells = " | ".join(f"{error:.4f}" for error in errors.values())
    print(f"| {name} | {cells} | {compute_removed_fraction(errors):.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=20, help="per rig (default 20)")
    parser.add_argument("--model", default="live")
    args = parser.parse_args()
    print("| Rig | Rolling shutter (deg) | Corrected (deg) | Ground truth (deg) | Error removed |")
    print("| --- | --- | --- | --- | --- |")
    rows = []
    for seed, rig in enumerate(RIGS):
        rows.append(measure_rig(seed, *rig, args.frames, args.model))
        print_row("{} ms readout, {} ms exposure, {} widths/s, {} px disparity".format(*rig), rows[-1])
    print_row("Mean", {kind: float(np.mean([row[kind] for row in rows])) for kind in rows[0]})


if __name__ == "__main__":
    main()
