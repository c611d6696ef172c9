"""The perceptual loss: the distance between two images' early features in a pretrained network."""

import torch
from torch import Tensor, nn

from unjello.core.errors import UnjelloError
from unjello.ops.torch import matching as m

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as red, green and blue
_STAGE_COUNT = 2


class PerceptualLoss(nn.Module):
    def __init__(self, backbone: str) -> None:
        """`backbone` is a ResNet's name on the Hugging Face hub, or its directory."""
        super().__init__()
        try:
            from transformers import ResNetModel
        except ImportError as error:
            raise UnjelloError('The perceptual loss needs an extra: pip install ".[perceptual]"') from error
        resnet = ResNetModel.from_pretrained(backbone, use_safetensors=True)
        stages = [resnet.embedder, *resnet.encoder.stages[:_STAGE_COUNT]]
        self.stages = nn.ModuleList(stages).requires_grad_(False).eval()

    def forward(self, image: Tensor, ground_truth: Tensor) -> Tensor:
        mean, std = (m.get_constant(values, ground_truth.device)[:, None, None] for values in (_MEAN, _STD))
        features, true_features = ((bgr.flip(1) - mean) / std for bgr in (image, ground_truth))
        distances = []
        for stage in self.stages:
            features, true_features = stage(features), stage(true_features)
            distances.append((features - true_features).abs().mean())
        return torch.stack(distances).mean()
