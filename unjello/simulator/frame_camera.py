"""A rolling-shutter camera, and the global-shutter image that is its ground truth."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.core.frames import Frame
from unjello.core.shutter import Shutter
from unjello.simulator.scene import Scene
from unjello.simulator.textures import GAMMA


@dataclass(frozen=True)
class FrameCamera:
    shutter: Shutter
    exposure_us: int = 500
    gain: float = 1.0  # above 1, highlights clip in the frame but not for the event sensor
    gamma: float = GAMMA
    noise: float = 0.004  # standard deviation, as a fraction of white
    contrast: float = 0.0  # 0 to 1: the strength of an S-shaped tone curve, as webcams have
    vignetting: float = 0.0  # the fraction of the light that the corners lose
    sharpening: float = 0.0  # the gain of an unsharp mask
    jpeg_quality: int | None = None  # of the frames; the ground truth is not compressed

    def capture(self, scene: Scene, timestamp_us: int, generator: torch.Generator) -> Frame:
        axis = 0 if self.shutter.is_column_wise else 1
        position = scene.make_grid()[axis].cpu().numpy() / (scene.size[axis] - 1) + 0.5
        lines_us = torch.tensor(timestamp_us + self.shutter.compute_row_delay_us(position), dtype=torch.float32)
        count = min(24, 1 + self.exposure_us // 700)
        within_us = (torch.arange(count) + 0.5) / count * self.exposure_us
        light = scene.render((lines_us + within_us[:, None, None]) / 1e6).mean(0)
        noise = torch.randn(light.shape, generator=generator) * self.noise
        image = self._develop_image(light, noise)
        if self.jpeg_quality is not None:
            encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality])[1]
            image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
        return Frame(image, timestamp_us, self.exposure_us)

    def get_ground_truth(self, scene: Scene, time_us: float) -> np.ndarray:
        """Return the sharp, noise-free image of one instant."""
        return self._develop_image(scene.render(torch.full((1, 1, 1), time_us / 1e6))[0], 0)

    def _develop_image(self, light: Tensor, noise: Tensor | float) -> np.ndarray:
        y, x = (torch.linspace(-1, 1, side, device=light.device).square() for side in light.shape[1:])
        levels = (light * (self.gain * (1 - (y[:, None] + x) * (self.vignetting / 2)))).clamp(0, 1) ** (1 / self.gamma)
        levels = levels.lerp(levels * levels * (3 - 2 * levels), self.contrast)
        if self.sharpening:
            levels = levels.lerp(F.avg_pool2d(levels, 3, 1, 1, count_include_pad=False), -self.sharpening)
        return ((levels + noise).clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
