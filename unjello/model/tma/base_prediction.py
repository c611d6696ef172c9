"""The live network's prediction as `tma`'s starting point: features that describe its errors, and proposed fixes.

Nothing here is learned. A short training run cannot teach a network to move pixels, but can teach it to weight
proposals. The constant factors bring features to about unit scale.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.model.encoding import COVERAGE, DIFFERENCE
from unjello.model.live.config import MIN_GRADIENT_ENERGY
from unjello.model.live.features import compress_residual
from unjello.ops.torch import matching as m
from unjello.ops.torch.compositing import CompositeFields, WarpedLayers, blend_layers, compute_luma, warp_layers
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes

FINE_FEATURE_COUNT, COARSE_FEATURE_COUNT, PROPOSAL_COUNT, SHIFT_COUNT = 8, 49, 12, 6
_PROPAGATION_PX = 7  # about how far the live network blurs motion across an edge


class BasePrediction(NamedTuple):
    image: Tensor
    frame_grid: Tensor  # each pixel's position in the frame, from -1 to 1
    flows: Tensor  # `Prediction.flows`, at half size
    fine_features: Tensor  # at full size
    coarse_features: Tensor  # at half size
    proposals: list[Tensor]  # changes to the image, of three channels or one; the first two are its gradients
    shifts: list[Tensor]  # changes to the flow, at half size


def make_base_prediction(inputs: NetworkInputs, fields: CompositeFields) -> BasePrediction:
    """The width and height of the images must be even."""
    layers, intensity_estimate = warp_layers(inputs, fields), inputs.intensity_estimate
    frame_grid, neighbor_grid, _, frame, neighbor, mix, _ = layers
    image = blend_layers(layers, intensity_estimate)
    gray, frame_gray, neighbor_gray = compute_luma(image), compute_luma(frame), compute_luma(neighbor)
    derivatives = _compute_derivatives(image)
    dx, dy, dxx, dyy = (compute_luma(derivative) for derivative in derivatives[:4])
    event_residual, frame_residual = intensity_estimate - gray, frame_gray - neighbor_gray
    signed_details = dx, dy, dxx, dyy, event_residual, frame_residual, frame_gray - gray
    fine = torch.cat([*(_squash(detail, 12, 2.5) for detail in signed_details), gray * 3 - 1.5], 1)

    propagated_images, propagated_residuals = _propagate_flows(inputs, layers)
    products = [dx * dx, dx * dy, dy * dy, dx * event_residual, dx * frame_residual, dy * event_residual]
    products += [dy * frame_residual, event_residual * event_residual]
    sums = m.apply_binomial_filter(m.pool_and_concatenate(products, 2))
    xx, xy, yy, rhs_x, rhs_y, variance = sums.split([1, 1, 1, 2, 2, 1], 1)
    rows, half_image = RowTimes(inputs.timing, xx.shape[2]), m.downsample_area(image)
    grids = m.pool_and_concatenate([frame_grid, neighbor_grid], 2)
    half_extent = m.get_constant((xx.shape[3] / 2, xx.shape[2] / 2) * 2, xx.device)[:, None, None]
    border_distances = (1 - grids.abs()) * half_extent
    blur = (grids[:, 2:] - grids[:, :2]) * half_extent[:2] * (rows.inverse_gap * rows.exposure)
    planes = m.resize_like(inputs.planes[:, DIFFERENCE : COVERAGE + 1] / 255, xx)
    estimate_difference, coverage_mask = planes.split(1, 1)
    flows_px = (grids - m.make_identity_grid(grids).repeat(2, 1, 1)) * (half_extent * 2)  # in full-size pixels
    flow, neighbor_flow = flows_px.split(2, 1)
    shifts = [
        *_fit_row_shifts(dx, dy, event_residual, gray - compute_luma(inputs.images[:, :, 0])),
        *(m.smooth_across_rows(flow, sigma_rows) - flow for sigma_rows in (8, 28)),
        ((neighbor_flow - flow) * rows.inverse_gap * rows.time - flow) * rows.gap.ne(0),  # to a constant velocity
    ]
    shifts = [F.softsign(shift) for shift in shifts]
    signed_features = [  # each with its gain
        *((shift, 5) for shift in shifts),
        (flow, 0.25),
        (m.solve_lucas_kanade(xx, xy, yy, rhs_x, rhs_y, MIN_GRADIENT_ENERGY), 3),
        (torch.minimum(border_distances[:, 0::2], border_distances[:, 1::2]), 1),
        (blur, 1),
        (blur[:, :1] * blur[:, 1:], 1),
        (estimate_difference - 0.5, 12),
        (half_image[:, ::2] - compute_luma(half_image), 6),
    ]
    magnitudes = [(xx + yy).sqrt(), variance.sqrt(), m.downsample_area(frame_residual.abs()), propagated_residuals]
    timing = torch.cat([rows.time.abs() * 3, rows.gap.abs(), rows.time * rows.inverse_gap * 2, rows.exposure * 5], 1)
    coarse = [
        *(_squash(feature, gain, 2) for feature, gain in signed_features),
        compress_residual(torch.cat(magnitudes, 1)),
        m.downsample_area(mix[:, 1:3]) * 3,
        torch.hypot(blur[:, :1], blur[:, 1:]).log1p(),
        coverage_mask,
        torch.cos(flows_px * (2 * torch.pi)),  # interpolation blurs most halfway between pixels
        timing.expand(-1, -1, -1, xx.shape[3]),
    ]
    proposals = [*derivatives, frame - image, neighbor - image, event_residual]
    proposals += [propagated - image for propagated in propagated_images]
    return BasePrediction(image, frame_grid, flows_px * 0.5, fine, torch.cat(coarse, 1), proposals, shifts)


def _squash(values: Tensor, gain: float, limit: float) -> Tensor:
    """Return `softsign(values * gain) * limit`, with fewer passes over memory."""
    return values / values.abs().add_(1 / gain).mul_(1 / limit)


def _fit_row_shifts(dx: Tensor, dy: Tensor, residual: Tensor, change: Tensor) -> list[Tensor]:
    """Return three Lucas-Kanade steps of whole rows. The last allows for events that scale every `change` alike."""
    weight = 1 / (m.apply_binomial_filter(residual * residual) * 4 + (dx * dx + dy * dy) + 4e-4)

    def average_rows(values: Tensor) -> Tensor:
        return (values * weight).mean(3, keepdim=True)

    residual = residual - average_rows(residual) / weight.mean(3, keepdim=True)
    unexplained = residual - change * (average_rows(change * residual) / (average_rows(change * change) + 0.01))
    x, y = dx * weight, dy * weight
    products = [x * dx, x * dy, y * dy, x * residual, y * residual, x * unexplained, y * unexplained]
    terms = m.pool_and_concatenate(products, 2)
    damping = m.get_constant((0.01,), dx.device)
    systems = (terms[:, :5], 0.6), (terms[:, :5], 5), (torch.cat([terms[:, :3], terms[:, 5:]], 1), 1.5)
    return [m.fit_rows(system, damping, sigma_rows) for system, sigma_rows in systems]


def _compute_derivatives(image: Tensor) -> list[Tensor]:
    """Return the first and second derivatives, of which any slight shift, sharpening or smoothing is a sum."""
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    left, right = padded[..., 1:-1, :-2], padded[..., 1:-1, 2:]
    above, below = padded[..., :-2, 1:-1], padded[..., 2:, 1:-1]
    dx, dy = (right - left).mul_(0.5), (below - above).mul_(0.5)
    return [dx, dy, (left + dx).sub_(image), (above + dy).sub_(image), m.compute_gradients(dx)[1]]


def _propagate_flows(inputs: NetworkInputs, layers: WarpedLayers) -> tuple[list[Tensor], Tensor]:
    """Return the frame warped by the flow from the left, right, above and below, and each warp's two residuals."""
    frame_grid, neighbor_grid, is_early, *_ = layers
    identity, distance = m.make_identity_grid(inputs.intensity_estimate), _PROPAGATION_PX
    flows = F.pad(torch.cat([frame_grid - identity, neighbor_grid - identity], 1), (distance,) * 4, mode="replicate")
    height, width = identity.shape[1:]
    neighbors = compute_luma(inputs.images[:, :, 1:].flatten(2, 3))
    images, residuals = [], []
    for left, top in ((0, distance), (2 * distance, distance), (distance, 0), (distance, 2 * distance)):
        flow, neighbor_flow = flows[..., top : top + height, left : left + width].split(2, 1)
        images.append(m.sample_grid(inputs.images[:, :, 0], identity + flow))
        gray, neighbor_gray = (
            compute_luma(images[-1]),
            m.sample_neighbors(neighbors, identity + neighbor_flow, is_early),
        )
        residuals += [(gray - inputs.intensity_estimate).abs(), (gray - neighbor_gray).abs()]
    return images, m.pool_and_concatenate(residuals, 2)
