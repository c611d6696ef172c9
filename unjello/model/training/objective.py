"""The full loss (Eq. 14 of the time-aware paper): a network's own loss, a perceptual term and the cycle term."""

import torch
from torch import Tensor, nn

from unjello.model.network import Batch, Network
from unjello.model.training.cycle import compute_cycle_loss
from unjello.model.training.perceptual import PerceptualLoss


class Objective(nn.Module):
    def __init__(
        self, network: Network, perceptual_weight: float = 0, cycle_weight: float = 0, backbone: str = ""
    ) -> None:
        """The weights are alpha and beta of Eq. 14."""
        super().__init__()
        self.network, self.perceptual_weight, self.cycle_weight = network, perceptual_weight, cycle_weight
        self.perceptual_loss = PerceptualLoss(backbone) if perceptual_weight else None

    def forward(self, batch: Batch, progress: Tensor | float) -> Tensor:
        with enable_mixed_precision(self.network, batch.ground_truth.device):
            loss = self.network.loss(batch, progress)
            if self.perceptual_loss is not None:
                image = self.network.predict_image(batch.inputs)
                loss = loss + self.perceptual_weight * self.perceptual_loss(image, batch.ground_truth)
            if self.cycle_weight:
                loss = loss + self.cycle_weight * compute_cycle_loss(self.network, batch.inputs)
        return loss


def enable_mixed_precision(network: Network, device: torch.device) -> torch.autocast:
    """Use bfloat16 where the hardware has it. The live network's convolutions are too small to gain."""
    if device.type == "cuda":
        is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_supported = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    is_enabled = is_supported and network.architecture != "live"
    # A CUDA graph must cast the weights on every replay, so the casts are not cached.
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, is_enabled, cache_enabled=False)
