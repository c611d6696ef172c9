"""Metric depth from disparity, for rigs with an imported stereo calibration."""

import numpy as np

from unjello.core.alignment import make_pixel_grid
from unjello.core.disparity import Disparity
from unjello.core.rig import Rig

MIN_BASELINE_M = 0.002  # a beam splitter's residual baseline gives no usable depth


def has_metric_baseline(rig: Rig) -> bool:
    """Return whether the rig has both cameras' intrinsics, and a baseline that gives depth."""
    if rig.frame_intrinsics is None or rig.event_intrinsics is None or rig.frame_to_event is None:
        return False
    return bool(np.linalg.norm(np.array(rig.frame_to_event)[:3, 3]) >= MIN_BASELINE_M)


def compute_depth_m(rig: Rig, disparity: Disparity) -> np.ndarray | None:
    """Triangulate (h, w) float32 depth along the frame camera's optical axis, on the grid of `disparity`.

    Return None unless the rig has both cameras' intrinsics and `frame_to_event`. Depth is inf where the rays do not
    converge. `disparity` must be in pixels of frames of the size `rig.frame_intrinsics.size`.
    """
    frame_camera, event_camera = rig.frame_intrinsics, rig.event_intrinsics
    if frame_camera is None or event_camera is None or not has_metric_baseline(rig):
        return None
    transform = np.array(rig.frame_to_event)
    rotation, translation_m = transform[:3, :3], transform[:3, 3]
    height, width = disparity.disparity_px.shape
    positions = (make_pixel_grid((width, height)) + 0.5) * np.divide(frame_camera.size, (width, height)) - 0.5
    pixels = rig.get_alignment(event_camera.size).map_to_sensor(positions + disparity.offset_px, event_camera.size)
    frame_rays, event_rays = frame_camera.unproject(positions), event_camera.unproject(pixels)
    # Least squares for the inverse range in: event_ray x (R frame_ray + t / range) = 0.
    rotated, shifted = np.cross(event_rays, frame_rays @ rotation.T), np.cross(event_rays, translation_m)
    inverse_range = -(rotated * shifted).sum(-1) / np.square(shifted).sum(-1)
    with np.errstate(divide="ignore"):
        return (frame_rays[..., 2] / np.where(inverse_range <= 0, 0, inverse_range)).astype(np.float32)
