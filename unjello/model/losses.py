"""The terms that the networks' losses are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.model.encoding import FRAME
from unjello.model.network import Batch
from unjello.ops.torch import matching as m

_MSE_FLOOR = 4e-5  # 44 dB; without a floor, still scenes would dominate the gradient


def compute_mse(image: Tensor, ground_truth: Tensor) -> Tensor:
    """Return one value per sample."""
    return (image - ground_truth).square().mean((1, 2, 3))


def compute_psnr(image: Tensor, ground_truth: Tensor) -> Tensor:
    """Return one value per sample, of at most 60 dB."""
    return -10 * (compute_mse(image.clamp(0, 1), ground_truth) + 1e-6).log10()


def compute_log_mse_loss(image: Tensor, ground_truth: Tensor) -> Tensor:
    """The logarithm weights each sample as a mean PSNR does."""
    return (compute_mse(image, ground_truth) + _MSE_FLOOR).log().mean() / 2


def compute_charbonnier_loss(image: Tensor, ground_truth: Tensor) -> Tensor:
    return ((image - ground_truth).square() + 1e-6).sqrt().mean()


def compute_flow_loss(flows: Tensor, batch: Batch, power: float = 0.5) -> Tensor:
    """Return the log endpoint error of (N, 4, ...) `flows` on any coarser grid, weighted by the frame's texture."""
    cell_px = batch.flows.shape[3] // flows.shape[3]
    dx, dy = m.compute_gradients(batch.inputs.planes[:, FRAME : FRAME + 1] / 255)
    texture = m.apply_binomial_filter(m.downsample_area(dx.abs() + dy.abs(), 4)) + 0.015
    is_known = batch.flows.isfinite().all(1, keepdim=True)
    weight = m.downsample_area(F.interpolate(texture, scale_factor=4.0) * is_known, cell_px)
    residual = flows - m.downsample_area(batch.flows.nan_to_num(0, 0, 0), cell_px)
    squared_distance = residual.square().unflatten(1, (2, 2)).sum(2)
    error = ((squared_distance + 1e-4) ** power * weight).sum((2, 3)) / (weight.sum((2, 3)) + 1e-6)
    return torch.log(error[:, 0] + 0.5 * error[:, 1] + 0.03 * cell_px).mean()


def compute_smoothness_loss(flows: Tensor) -> Tensor:
    return flows.diff(dim=2).abs().mean() + flows.diff(dim=3).abs().mean()
