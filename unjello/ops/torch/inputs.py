"""The tensors that every network takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from unjello.ops.torch.rows import unpack_timing


class NetworkInputs(NamedTuple):
    """A batch of `EncodedRequest`. The last two fields run from 0 to 1."""

    planes: Tensor  # (N, 6, h, w) uint8, at the working size
    initial_motion: Tensor  # (N, 6, h/4, w/4); see `ops.motion_fields`
    timing: Tensor  # (N, 5): packed `NormalizedTiming`
    span: Tensor  # (N, 2): the times of the first and last voxel bins
    voxels: Tensor
    intensity_estimate: Tensor  # (N, 1, H, W)
    images: Tensor  # (N, 3, 3, H, W): color, then the frame and the neighbors of its early and late rows

    def rotate_180(self) -> "NetworkInputs":
        vectors, residuals = self.initial_motion.flip(-2, -1).split([4, 2], 1)
        return NetworkInputs(
            self.planes.flip(-2, -1),
            torch.cat([-vectors, residuals], 1),
            torch.cat(unpack_timing(self.timing).flip_vertically(), 1).flatten(1),
            self.span,
            self.voxels.flip(-2, -1),
            self.intensity_estimate.flip(-2, -1),
            self.images.flip(-2, -1),
        )


def make_network_inputs(images: Tensor, *encoded: Tensor) -> NetworkInputs:
    """From (N, 3, H, W, C) images that run from 0 to 1, and batches of the ENCODED_FIELDS arrays."""
    planes, initial_motion, timing, span, voxels, intensity_estimate = encoded
    color = images.permute(0, 4, 1, 2, 3).expand(-1, 3, -1, -1, -1).contiguous()
    return NetworkInputs(planes, initial_motion, timing, span, voxels, intensity_estimate[:, None] / 255, color)
