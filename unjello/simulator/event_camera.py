"""An event sensor, with the imperfections of real ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from unjello.core.alignment import Alignment, compute_frame_positions, to_points
from unjello.core.events import Size, make_events
from unjello.simulator.random_scenes import sample_log_uniform
from unjello.simulator.scene import NO_BASELINE, Baseline, Scene

_PIXELS_PER_RENDER = 1_000_000


@dataclass(frozen=True)
class EventCamera:
    size: Size
    alignment: Alignment | None = None  # None: on the frame's own grid
    baseline_px: Baseline = NO_BASELINE
    on_threshold: float = 0.3  # contrast thresholds, in log intensity
    off_threshold: float = 0.3
    mismatch: float = 0.05  # relative standard deviation of the thresholds between pixels
    log_offset: float = 0.02  # the intensity below which the response stops being logarithmic
    spectrum: tuple[float, float, float] = (0.114, 0.587, 0.299)
    cutoff_hz: float = 3000.0  # in bright light
    dim_slowdown: float = 0.0  # 1: the bandwidth falls with the light
    refractory_period_us: float = 50.0
    resets_after_refractory: bool = True  # whether change during the refractory period is lost
    jitter_us: float = 0.0
    noise_hz: float = 0.2
    hot_pixels: int = 0

    def record(
        self, scene: Scene, start_us: float, end_us: float, steps: int, generator: torch.Generator
    ) -> Iterator[np.ndarray]:
        """Yield packets in time order. The scene is rendered `steps` times and interpolated linearly in between."""
        pixels = _PixelArray(self, generator)
        step_us, batch = (end_us - start_us) / steps, max(2, _PIXELS_PER_RENDER // (scene.size[0] * scene.size[1]))
        pending = np.empty((3, 0), np.int64)
        for first in range(0, steps + 1, batch):
            times_us = start_us + np.arange(first, min(first + batch, steps + 1)) * step_us
            light = self._render_intensity(scene, torch.tensor(times_us / 1e6, dtype=torch.float32))
            new_events = [pixels.advance(now, step_us, t_us) for now, t_us in zip(light, times_us, strict=True)]
            columns = np.concatenate([pending, torch.cat(new_events, 1).cpu().numpy()], 1)
            columns = columns[:, np.argsort(columns[0], kind="stable")]
            # Jitter can carry an event past this batch's end.
            (t, index, on), pending = np.split(columns, [np.searchsorted(columns[0], int(times_us[-1]))], 1)
            if len(t):
                yield make_events(t, index % self.size[0], index // self.size[0], on)

    def _render_intensity(self, scene: Scene, t: Tensor) -> Tensor:
        light = scene.render(t[:, None, None], t.new_tensor(self.spectrum), self.baseline_px)
        if self.alignment is not None:
            positions = torch.tensor(compute_frame_positions(self.alignment, self.size))
            if (positions[0, 1] - positions[0, 0]).norm() > 1.5:  # a large pixel gathers light from its whole area
                light = F.avg_pool2d(light, 3, 1, 1, count_include_pad=False)
            grid = ((positions + 0.5) / torch.tensor(scene.size) * 2 - 1).expand(len(t), -1, -1, -1)
            light = F.grid_sample(light, grid, padding_mode="reflection", align_corners=False)
        return light.flatten(1)


class _PixelArray:
    """The state of every pixel, advanced by one rendered image at a time."""

    def __init__(self, camera: EventCamera, generator: torch.Generator) -> None:
        self.camera, self.generator = camera, generator
        self.count = camera.size[0] * camera.size[1]
        scale = (torch.randn(2, self.count, generator=generator) * camera.mismatch).exp()
        self.on_threshold, self.off_threshold = camera.on_threshold * scale[0], camera.off_threshold * scale[1]
        self.hot = torch.randint(self.count, (camera.hot_pixels,), generator=generator)
        self.level: Tensor | None = None
        self.refractory_end = torch.zeros(
            self.count
        )  # the end of each refractory period, in steps from the last render

    def advance(self, light: Tensor, step_us: float, time_us: float) -> Tensor:
        """Return rows of time, pixel index and polarity for the step that ends at `time_us`."""
        camera, log_intensity = self.camera, (light + self.camera.log_offset).log()
        if self.level is None:
            self.level = log_intensity
            self.reference = log_intensity + (
                self._draw_uniform(self.count) - self._draw_uniform(self.count)
            ) * self.on_threshold.minimum(self.off_threshold)
            return torch.empty(3, 0, dtype=torch.int64)
        step_over_tau = (
            2e-6 * torch.pi * camera.cutoff_hz * step_us * (1 - camera.dim_slowdown * (1 - light).clamp(0, 0.93))
        )
        change = (
            (log_intensity - self.level) * step_over_tau / (1 + step_over_tau)
        )  # a first-order low-pass, at any step size
        fraction, index, on = (
            torch.cat(part)
            for part in zip(*self._find_crossings(change, step_us), self._draw_noise(step_us), strict=True)
        )
        self.level, self.refractory_end = self.level + change, (self.refractory_end - 1).clamp_(min=0)
        offset_us = (fraction - 1) * step_us - camera.jitter_us * (1 - self._draw_uniform(len(fraction))).log()
        return torch.stack([(offset_us.double() + time_us).long(), index, on.long()])

    def _find_crossings(self, change: Tensor, step_us: float) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        assert self.level is not None
        if self.camera.resets_after_refractory:
            self.reference = torch.where(
                self.refractory_end > 0, self.level + change * self.refractory_end.clamp(max=1), self.reference
            )
        excess = self.level + change - self.reference
        index = (
            ((excess >= self.on_threshold) | (excess <= -self.off_threshold)) & (self.refractory_end < 1)
        ).nonzero()[:, 0]
        state = torch.stack(
            [self.level, change, self.on_threshold, self.off_threshold, self.reference, self.refractory_end], 1
        ).index_select(0, index)
        while len(index):
            level, slope, on_threshold, off_threshold, reference, refractory_end = state.unbind(1)
            on = level + slope > reference
            reference += torch.where(on, on_threshold, -off_threshold)
            fraction = ((reference - level) / slope).nan_to_num(0).clamp(0, 1).maximum(refractory_end)
            refractory_end.copy_(fraction + self.camera.refractory_period_us / step_us)
            if self.camera.resets_after_refractory:
                reference.copy_(level + slope * refractory_end.clamp(max=1))
            self.reference.index_copy_(0, index, reference)
            self.refractory_end.index_copy_(0, index, refractory_end)
            yield fraction, index, on
            excess = level + slope - reference
            remaining = (((excess >= on_threshold) | (excess <= -off_threshold)) & (refractory_end < 1)).nonzero()[:, 0]
            index, state = index.index_select(0, remaining), state.index_select(0, remaining)

    def _draw_noise(self, step_us: float) -> tuple[Tensor, Tensor, Tensor]:
        count = int(self.camera.noise_hz * self.count * step_us / 1e6 + self._draw_uniform(1))
        hot = self.hot[self._draw_uniform(len(self.hot)) < 600e-6 * step_us]
        index = torch.cat([torch.randint(self.count, (count,), generator=self.generator), hot])
        return self._draw_uniform(len(index)), index, torch.cat([self._draw_uniform(count) < 0.55, hot % 4 > 0])

    def _draw_uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator)


def make_random_baseline(rng: Generator, frame_size: Size) -> Baseline:
    """Usually near horizontal, with a disparity of up to 15% of the width at inverse depth 1."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.3 else rng.integers(2) * np.pi + rng.normal(0, 0.12)
    length_px = rng.uniform(0.02, 0.15) * frame_size[0]
    return float(length_px * np.cos(angle)), float(length_px * np.sin(angle)), length_px * rng.normal(0, 0.2)


def make_random_event_camera(rng: Generator, frame_size: Size, off_grid_probability: float = 0.2) -> EventCamera:
    """Mostly good sensors on the frame's grid; the others are slow, noisy, coarse, or see only a part of the frame."""
    is_poor, threshold = rng.random() < 0.3, sample_log_uniform(rng, 0.14, 0.55)
    balance = np.exp(rng.normal(0, 0.3 if is_poor else 0.08))
    size, alignment = frame_size, None
    if rng.random() < off_grid_probability:
        scale = rng.uniform(0.45, 1)
        view = rng.uniform(0.55, 1.05, 2).clip(max=1) if rng.random() < 0.35 else np.ones(2)
        size = int(frame_size[0] * scale * view[0]), int(frame_size[1] * scale * view[1])
        corners = np.array(Alignment.from_equal_field_of_view(frame_size, size).corners)
        alignment = Alignment(to_points(corners * view + rng.random(2) * (1 - view) * frame_size))
    blue, green, red = rng.dirichlet(np.array([0.114, 0.587, 0.299]) * (15 if is_poor else 150))
    return EventCamera(
        size,
        alignment,
        on_threshold=float(np.clip(threshold * balance, 0.1, 0.7)),
        off_threshold=float(np.clip(threshold / balance, 0.1, 0.7)),
        mismatch=rng.uniform(0.08, 0.3) if is_poor else rng.uniform(0.02, 0.14),
        log_offset=sample_log_uniform(rng, 0.005, 0.08),
        spectrum=(blue, green, red),
        cutoff_hz=sample_log_uniform(rng, 150, 1500) if is_poor else sample_log_uniform(rng, 1000, 8000),
        dim_slowdown=rng.random(),
        refractory_period_us=sample_log_uniform(rng, 100, 2500) if is_poor else sample_log_uniform(rng, 10, 300),
        resets_after_refractory=rng.random() < 0.6,
        jitter_us=sample_log_uniform(rng, 20, 1500) if is_poor else sample_log_uniform(rng, 2, 80),
        noise_hz=sample_log_uniform(rng, 0.5, 12) if is_poor else sample_log_uniform(rng, 0.05, 2),
        hot_pixels=int(rng.integers(60 if is_poor else 8)),
    )
