"""The closed-form inputs of a stage: how well a motion explains the images. Nothing here is learned.

`ops.cpu.match` is the numba twin of `match_images`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from unjello.model.encoding import COVERAGE, DIFFERENCE, EARLY, ESTIMATE, FRAME
from unjello.ops.cpu.match import ESTIMATE_GRADIENT_WEIGHT, GAIN_OFFSET, Match
from unjello.ops.motion_fields import EventMotion, split_channels
from unjello.ops.torch import matching as m
from unjello.ops.torch.rows import RowTimes


class PyramidLevel(NamedTuple):
    intensity_estimate: Tensor
    frame: Tensor
    neighbors: Tensor  # the early rows' neighbor, stacked above the late rows'


class AuxiliaryFeatures(NamedTuple):
    """What is known of each cell whatever the motion."""

    initial_motion: Tensor  # flow and velocity
    residuals: Tensor  # compressed: of the initial flow, of the initial velocity, and the estimate difference
    coverage: Tensor


def compress_residual(residual: Tensor) -> Tensor:
    """Map a difference of intensity to a scale that suits a convolution."""
    return torch.log(residual + 0.003) * 0.8 + 3


def build_pyramid(planes: Tensor) -> dict[int, PyramidLevel]:
    """Return the images by their pixel size in working pixels."""
    planes = planes.float() * (1 / 255)
    images, levels = [planes[:, ESTIMATE, None], planes[:, FRAME, None], planes[:, EARLY:].flatten(1, 2)[:, None]], {}
    for pixel_px in (1, 2, 4):
        images = [m.downsample_area(image, min(pixel_px, 2)) for image in images]
        levels[pixel_px] = PyramidLevel(*images)
    return levels


def compute_trust_planes(planes: Tensor) -> Tensor:
    """Return (N, 2, h, w): the signed estimate difference, and the coverage from 0 to 1."""
    difference, coverage = (planes[:, DIFFERENCE : COVERAGE + 1].float() * (1 / 255)).split(1, 1)
    return torch.cat([difference - 128 / 255, coverage], 1)


def compute_cell_features(trust_planes: Tensor, initial_motion: Tensor, timing: Tensor) -> Tensor:
    """Return (N, 8, h/4, w/4) for `get_auxiliary_features`. Without coverage, the flow starts from the velocity."""
    difference, coverage = m.downsample_area(trust_planes.abs(), 4).split(1, 1)
    flow, velocity, residuals = EventMotion(*split_channels(initial_motion))
    flow = m.interpolate(velocity * RowTimes(timing, flow.shape[2]).time, flow, coverage)
    return torch.cat([flow, velocity, residuals, difference, coverage], 1)


def get_auxiliary_features(cell_features: Tensor, cell_px: int) -> AuxiliaryFeatures:
    motion, residuals, coverage = m.downsample_area(cell_features, cell_px // 4).split([4, 3, 1], 1)
    return AuxiliaryFeatures(motion, compress_residual(residuals), coverage)


def match_images(level: PyramidLevel, motion: Tensor, timing: Tensor, pixel_px: int) -> Match:
    """Warp both frames by `motion`, which is given per cell in working pixels, and compare them with the estimate."""
    estimate, (height, width) = level.intensity_estimate, level.frame.shape[2:]
    cell_size, rows = width // motion.shape[3], RowTimes(timing, height)
    scale = m.get_grid_scale((width * pixel_px, height * pixel_px), motion)
    flow, velocity = (m.upsample_bilinear(part * scale, cell_size) for part in motion.split(2, 1))
    grid = m.make_identity_grid(flow) + flow
    warped = (
        m.sample_grid(level.frame, grid),
        m.sample_neighbors(level.neighbors, grid + velocity * rows.gap, rows.early),
    )
    # Flicker and changes of gain scale whole rows.
    gains = [(estimate.mean(3, True) + GAIN_OFFSET) / (image.mean(3, True) + GAIN_OFFSET) for image in warped]
    frame, neighbor = (image * gain for image, gain in zip(warped, gains, strict=True))
    frame_residual, neighbor_residual, pair_residual = estimate - frame, estimate - neighbor, frame - neighbor
    # The gradient of a mean of all three images converges from further away.
    x, y = m.compute_gradients(frame + (frame_residual - pair_residual) * ESTIMATE_GRADIENT_WEIGHT)
    change = frame - level.frame
    products = [x * x, x * y, y * y, x * frame_residual, x * pair_residual, y * frame_residual, y * pair_residual]
    products += [frame_residual.abs(), neighbor_residual.abs(), pair_residual.abs(), frame]
    change_products = [x * change, y * change, frame_residual * change, change * change]
    return Match(
        m.pool_and_concatenate(products, cell_size),
        m.pool_and_concatenate(change_products, cell_size),
        torch.cat(gains, 1),
        torch.cat([frame_residual, neighbor_residual, frame], 1),
    )
