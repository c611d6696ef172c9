"""`ops.cpu.compositing` in torch, for gradients and for GPUs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.ops.cpu.compositing import DETAIL_RADIUS_PX, LUMA_WEIGHTS, SATURATION_OFFSET
from unjello.ops.torch import matching as m
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes


class CompositeFields(NamedTuple):
    """See `ops.cpu.compositing`."""

    flow: Tensor
    neighbor_flow: Tensor
    mix: Tensor
    detail: Tensor | None = None


class WarpedLayers(NamedTuple):
    """The composite fields, applied at the image's size. Grids run from -1 to 1."""

    frame_grid: Tensor
    neighbor_grid: Tensor
    early: Tensor
    frame: Tensor  # the frame, warped
    neighbor: Tensor  # the neighbor, warped
    mix: Tensor
    detail: Tensor | None


def compute_luma(image: Tensor) -> Tensor:
    blue, green, red = image.split(1, 1)
    return blue * LUMA_WEIGHTS[0] + green * LUMA_WEIGHTS[1] + red * LUMA_WEIGHTS[2]


def warp_layers(inputs: NetworkInputs, fields: CompositeFields, stride: int = 1) -> WarpedLayers:
    """Only every `stride`-th row and column is computed. With `fields.detail`, `stride` must be 1."""
    intensity_estimate, images = inputs.intensity_estimate, inputs.images
    strided = ..., slice(None, None, stride), slice(None, None, stride)
    flow, neighbor_flow, mix = (m.resize_like(field, intensity_estimate)[strided] for field in fields[:3])
    detail = None if fields.detail is None else m.resize_like(fields.detail, intensity_estimate)
    identity, grid_scale = (
        m.make_identity_grid(intensity_estimate)[strided],
        m.get_grid_scale((fields.flow.shape[3], fields.flow.shape[2]), intensity_estimate),
    )
    frame_grid, neighbor_grid = identity + flow * grid_scale, identity + neighbor_flow * grid_scale
    early = RowTimes(inputs.timing, intensity_estimate.shape[2]).early[strided]
    frame = m.sample_grid(images[:, :, 0], frame_grid, "bicubic")
    neighbor = m.sample_neighbors(images[:, :, 1:].flatten(2, 3), neighbor_grid, early, "bicubic")
    return WarpedLayers(frame_grid, neighbor_grid, early, frame, neighbor, mix, detail)


def blend_layers(layers: WarpedLayers, intensity_estimate: Tensor) -> Tensor:
    a, b, estimate_weight, offset = layers.mix.split(1, 1)
    blended = torch.addcmul(a * layers.frame, b, layers.neighbor)
    luma = compute_luma(blended)
    residual = estimate_weight * (intensity_estimate - luma)
    if layers.detail is None:
        return blended + (residual + offset)
    filter_weights, saturation_gain = layers.detail.split([4, 1], 1)
    change = residual + offset + (_compute_laplacians(torch.cat([luma, residual], 1)) * filter_weights).sum(1, True)
    saturation = (blended - luma) / (luma.abs() + SATURATION_OFFSET)
    return blended + change * (1 + saturation * saturation_gain)


def _compute_laplacians(planes: Tensor) -> Tensor:
    """Return each pixel minus the mean of its four neighbors: for all planes at distance 1, then at distance 2."""
    radius, (height, width) = DETAIL_RADIUS_PX, planes.shape[2:]
    padded = F.pad(planes, (radius,) * 4, mode="replicate")

    def shift(x: int, y: int) -> Tensor:
        return padded[..., radius + y : radius + y + height, radius + x : radius + x + width]

    sums = (shift(-d, 0) + shift(d, 0) + shift(0, -d) + shift(0, d) for d in range(1, radius + 1))
    return torch.cat([torch.add(planes, total, alpha=-0.25) for total in sums], 1)


def composite_image(inputs: NetworkInputs, fields: CompositeFields, stride: int = 1) -> Tensor:
    return blend_layers(warp_layers(inputs, fields, stride), inputs.intensity_estimate[..., ::stride, ::stride])
