"""The initial motion that the networks refine, for numpy arrays and torch tensors. `ops.motion_fields` has its layout.

A velocity is a displacement between two frames over their gap. At constant velocity, the flow from a target pixel to
a frame is exactly that velocity times the time of the target pixel's own row, whatever the vertical motion: the change
of row time along the way scales both alike.
"""

from typing import Any

from unjello.core.row_timing import NormalizedTiming
from unjello.ops.camera_path import estimate_path_flow
from unjello.ops.motion_search import MotionKernels, fill_unreliable, invert_gap, search_motion
from unjello.ops.patch_grid import CELL_PX

_FRAME, _EARLY, _LATE = 1, 2, 3  # indices into the images of the search
_OTHER_NEIGHBOR_WEIGHT = 0.3  # of the velocity that a row's other neighbor implies, at equal confidence


def compute_event_motion(kernels: MotionKernels, images: Any, timing: NormalizedTiming) -> Any:
    """Return a packed `EventMotion`. `images` is (4, h, w): the intensity estimate, the frame and its neighbors."""
    xp, geometry = kernels.xp, kernels.get_geometry(images.shape[1], images.shape[2], 2)

    def pair_rows(row_positions: Any) -> tuple[Any, Any]:
        rows = timing.compute_rows(row_positions)
        indices = xp.where(rows.is_early, _EARLY, _LATE)
        return xp.stack([xp.full_like(indices, _FRAME), indices]), xp.stack([xp.ones_like(rows.gap), rows.gap])

    halves = kernels.downsample(images, 2)
    motion, _ = search_motion(kernels, halves, geometry, pair_rows, is_thorough=False)
    rows = timing.compute_rows(geometry.cell_positions)
    flow, velocity = geometry.to_cells.apply(motion).reshape(2, 2, len(rows.time), -1)
    velocity = _move_to_target(kernels, velocity, rows.time)

    flows = kernels.upsample(xp.concatenate([flow, velocity * rows.time, velocity * (rows.time + rows.gap)]) * 0.5)
    frame, neighbors = halves[_FRAME:_EARLY], kernels.warp(halves[_EARLY:], flows[4:])
    residuals = _pool_residuals(
        kernels,
        xp.concatenate([halves[:1] - kernels.warp(frame, flows[:2]), kernels.warp(frame, flows[2:4]) - neighbors]),
    )
    return xp.concatenate([flow, velocity, residuals[:1], xp.where(rows.is_early, residuals[1:2], residuals[2:])])


def compute_frame_motion(kernels: MotionKernels, frames: Any, timing: NormalizedTiming) -> Any:
    """Return a packed `FrameMotion`. `frames` is (3, h, w): the frame and the neighbors of its early and late rows.

    Each point moves along a parabola through the three frames, or along a line if there is only one neighbor. The
    camera's own path adds to that.
    """
    xp, geometry = kernels.xp, kernels.get_geometry(frames.shape[1], frames.shape[2], 1)
    gaps, span = xp.stack([timing.early_gap, timing.late_gap]), timing.early_gap - timing.late_gap

    def pair_rows(row_positions: Any) -> tuple[Any, Any]:
        indices = [xp.full_like(row_positions, index, dtype=xp.int64) for index in (_EARLY, _LATE)]
        return xp.stack(indices), gaps[:, None] * xp.ones_like(row_positions)

    images, grid = kernels.downsample(xp.concatenate([frames[:1], frames]), 1), geometry.grids[-1]
    motion, confidence = search_motion(kernels, images, geometry, pair_rows, is_thorough=True)
    path_flow = estimate_path_flow(kernels, geometry, motion, confidence, timing)
    half_acceleration = kernels.filter_median((motion[:1] - motion[1:]) * invert_gap(span), grid.window)
    half_acceleration = fill_unreliable(xp, grid, half_acceleration, confidence[:1] * confidence[1:])
    # A point that one neighbor does not show takes its velocity from the other.
    implied = xp.concatenate([motion[1:] + half_acceleration * span, motion[:1] - half_acceleration * span])
    other_weight = xp.concatenate([confidence[1:], confidence[:1]]) * _OTHER_NEIGHBOR_WEIGHT
    motion = motion + (implied - motion) * (other_weight / (other_weight + confidence + 1e-3))

    rows = timing.compute_rows(geometry.cell_positions)
    fields = geometry.to_cells.apply(xp.concatenate([motion, half_acceleration])).reshape(3, 2, len(rows.time), -1)
    velocity = _move_to_target(kernels, xp.where(rows.is_early, fields[0], fields[1]), rows.time)
    acceleration_flow = path_flow - fields[2] * (rows.time * (rows.time + rows.gap))

    halves = kernels.downsample(images[_FRAME:], 2)
    warped = [kernels.warp(halves[n + 1 : n + 2], kernels.upsample(fields[n] * (gaps[n] * 0.5))) for n in range(2)]
    return xp.concatenate([acceleration_flow, velocity, _pool_residuals(kernels, xp.concatenate(warped) - halves[:1])])


def _move_to_target(kernels: MotionKernels, velocity: Any, times: Any) -> Any:
    """Resample `velocity` from where the frame shows each point to where it is at the target, by fixed-point steps."""
    moved, scale = velocity, times * (1 / CELL_PX)
    for _ in range(2):
        moved = kernels.warp(velocity, moved * scale)
    return moved


def _pool_residuals(kernels: MotionKernels, differences: Any) -> Any:
    """From gray levels at half the input's size to each cell's mean magnitude, as a fraction of white."""
    return kernels.downsample(abs(differences), CELL_PX // 2) * (1 / 255)
