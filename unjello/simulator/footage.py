"""High-speed video as a scene. It has no true flow, so only the image loss applies."""

import numpy as np
import torch
from torch import Tensor

from unjello.simulator.random_scenes import track
from unjello.simulator.scene import NO_BASELINE, Baseline, Scene, upsample_to_pixels
from unjello.simulator.textures import GAMMA


class Footage(Scene):
    def __init__(self, images: np.ndarray, seconds: float) -> None:
        """(N, H, W, 3) BGR frames, spread evenly over `seconds` around time zero and blended in between."""
        super().__init__((images.shape[2], images.shape[1]), [], track(np.zeros(6)), track([0.0]))
        self._light, self._seconds = (torch.tensor(images).permute(0, 3, 1, 2) / 255) ** GAMMA, seconds

    def render(self, t: Tensor, spectrum: Tensor | None = None, baseline_px: Baseline = NO_BASELINE) -> Tensor:
        last, (width, height) = len(self._light) - 1, self.size
        t = upsample_to_pixels(t.expand(-1, *self.make_grid()[0].shape)[:, None])[..., :height, :width]
        position = ((t / self._seconds + 0.5) * last).clamp(0, last - 1e-3).expand(-1, 3, -1, -1)
        light = torch.lerp(
            self._light.gather(0, position.long()), self._light.gather(0, position.long() + 1), position.frac()
        )
        return light if spectrum is None else (light * spectrum[:, None, None]).sum(1, keepdim=True)

    def compute_flow(self, t: Tensor, start_s: Tensor, seconds_per_row: float) -> Tensor:
        return torch.full((len(t), 2, *self.size[::-1]), torch.nan)

    def compute_renders_per_ms(self, start_us: float, end_us: float) -> float:
        return len(self._light) / self._seconds / 1e3
