"""A stack of moving textured layers, rendered at any time and from either camera, with true flow and disparity.

Positions are pixels from the image center, times are seconds, and intensity is linear.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.core.events import Size

TEXELS_PER_PX = 2  # textures are oversampled, so bilinear lookups stay sharp at every sub-pixel phase
_CELL_PX = 4  # motion is smooth: it is evaluated on a grid of this spacing and interpolated

# The event camera's position. At inverse depth 1, its pixel p sees what the frame sees at p + (x, y) - z * p / width.
Baseline = tuple[float, float, float]
NO_BASELINE: Baseline = (0.0, 0.0, 0.0)


@dataclass
class Track:
    """Several quantities over time, each a parabola plus sinusoids.

    `weights` has one column per quantity, and rows for 1, t, t^2, each sine and each cosine.
    """

    weights: Tensor
    frequencies_hz: Tensor

    def __call__(self, t: Tensor) -> tuple[Tensor, ...]:
        t = t[..., None]
        angle = 2 * torch.pi * self.frequencies_hz * t
        return (torch.cat([torch.ones_like(t), t, t * t, angle.sin(), angle.cos()], -1) @ self.weights).unbind(-1)


class Ripple(NamedTuple):
    """A travelling wave that deforms a layer."""

    amplitude_px: tuple[float, float]
    radians_per_px: tuple[float, float]
    frequency_hz: float


@dataclass
class Layer:
    """`texture` is (4, H, W): blue, green, red and opacity. The first layer of a scene is tiled without end."""

    texture: Tensor
    pose: Track  # x, y, angle, log scale
    inverse_depth: tuple[float, float, float] = (0.0, 0.0, 0.0)  # at the center, and its slope per px along x and y
    ripples: list[Ripple] = field(default_factory=list)


@dataclass
class Scene:
    size: Size
    layers: list[Layer]
    camera: Track  # pan x, pan y, roll, log zoom, translation x, translation y
    light: Track  # log illumination
    focal_px: float = 600.0

    def render(self, t: Tensor, spectrum: Tensor | None = None, baseline_px: Baseline = NO_BASELINE) -> Tensor:
        """Return (N, C, H, W) images at times `t`, which broadcast against (N, *self.make_grid()[0].shape).

        `spectrum` weights blue, green and red into one channel.
        """
        x, y = self.make_grid()
        image = None
        for layer in self.layers:
            color, opacity = layer.texture[:3], layer.texture[3:]
            color = color if spectrum is None else torch.tensordot(spectrum, color, 1)[None]
            offset_x, offset_y = self._compute_parallax(layer, x, y, t, baseline_px) if any(baseline_px) else (0, 0)
            points = self._map_to_layer(layer, x + offset_x, y + offset_y, t)
            if image is None:
                image = _sample_texture(color, points, "reflection")
            elif (cells := _find_covered_cells(layer, points)) is not None:
                rows, columns = cells
                foreground = _sample_texture(torch.cat([color, opacity]), points[..., rows, columns], "zeros")
                background = image[..., _to_pixel_slice(rows), _to_pixel_slice(columns)]
                background.lerp_(foreground[:, :-1], foreground[:, -1:])
        assert image is not None
        light = self.light(t)[0].exp()[:, None]
        if light.shape[-2:] != (1, 1):
            light = upsample_to_pixels(light.expand(-1, -1, *x.shape))
        return (image * light)[..., : self.size[1], : self.size[0]]

    def compute_disparity(self, time_s: float, baseline_px: Baseline) -> Tensor:
        """Return (2, H, W): from each frame pixel to where the event camera sees the same point."""
        (x, y), t = self.make_grid(), torch.full((1, 1, 1), time_s)
        offsets = None
        for layer in self.layers:
            offset = x.new_zeros(2, 1, *x.shape)
            for _ in range(6):  # fixed-point iteration; a layer's inverse depth changes slowly
                offset = -torch.stack(self._compute_parallax(layer, x + offset[0], y + offset[1], t, baseline_px))
            offset = upsample_to_pixels(offset.transpose(0, 1))
            opacity = _sample_texture(layer.texture[3:], self._map_to_layer(layer, x, y, t), "zeros")
            offsets = offset if offsets is None else offset.where(opacity > 0.5, offsets)
        assert offsets is not None
        return offsets[0, :, : self.size[1], : self.size[0]]

    def compute_flow(self, t: Tensor, start_s: Tensor, seconds_per_row: float) -> Tensor:
        """Return (N, 2, H, W): from each pixel at times `t` (N) to where a rolling shutter sees the same point.

        That shutter exposes the top row at `start_s` (N). The flow is NaN where it is not unique.
        """
        x, y = self.make_grid()
        t, center_s = t[:, None, None], start_s[:, None, None] + (self.size[1] - 1) / 2 * seconds_per_row
        flow = None
        for layer in self.layers:
            points = self._map_to_layer(layer, x, y, t)
            cells = (slice(0, len(y)), slice(0, x.shape[1])) if flow is None else _find_covered_cells(layer, points)
            if cells is None:
                continue
            rows, columns = cells
            points = points[..., rows, columns]
            layer_flow = self._solve_flow(layer, x[cells], y[cells], points, center_s, seconds_per_row)
            layer_flow = upsample_to_pixels(layer_flow)
            if flow is None:
                flow = layer_flow
            else:
                background = flow[..., _to_pixel_slice(rows), _to_pixel_slice(columns)]
                is_opaque = _sample_texture(layer.texture[3:], points, "zeros") > 0.5
                background.copy_(layer_flow.where(is_opaque, background))
        assert flow is not None
        return flow[..., : self.size[1], : self.size[0]]

    def compute_renders_per_ms(self, start_us: float, end_us: float) -> float:
        """Return a rate at which most of the image moves about a pixel between two renders."""
        t = torch.linspace(start_us / 1e6, end_us / 1e6, 5)
        px_per_ms = self.compute_flow(t, t + 1e-3, 0)[..., ::8, ::8].norm(dim=1).nan_to_num(0).quantile(0.97)
        return float(px_per_ms.clamp(1.0 if self.light.weights.any() else 0.3, 1.7))

    def make_grid(self) -> tuple[Tensor, Tensor]:
        """Return the x and y of the points at which motion is evaluated."""
        device = self.camera.weights.device
        x, y = (torch.arange(0, n - 1 + _CELL_PX, _CELL_PX, device=device) - (n - 1) / 2 for n in self.size)
        x, y = torch.meshgrid(x, y, indexing="xy")
        return x, y

    def _undo_rotation(self, layer: Layer, x: Tensor, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the x and y in a camera that has not turned or zoomed, and the layer's inverse depth there."""
        pan_x, pan_y, roll, zoom, _, _ = self.camera(t)
        depth = 1 - (x * pan_x + y * pan_y) / self.focal_px**2
        x, y = _rotate_and_scale((x + pan_x) / depth, (y + pan_y) / depth, roll, zoom)
        return x, y, layer.inverse_depth[0] + layer.inverse_depth[1] * x + layer.inverse_depth[2] * y

    def _compute_parallax(
        self, layer: Layer, x: Tensor, y: Tensor, t: Tensor, baseline_px: Baseline
    ) -> tuple[Tensor, Tensor]:
        """Return the offset from the event camera's (x, y) to the frame's view of the same point."""
        inverse_depth, forward = self._undo_rotation(layer, x, y, t)[2], baseline_px[2] / self.size[0]
        return inverse_depth * (baseline_px[0] - forward * x), inverse_depth * (baseline_px[1] - forward * y)

    def _map_to_layer(self, layer: Layer, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        """Return (N, 2, ...): the point of the layer that the frame camera sees at (x, y) at time t."""
        x, y, inverse_depth = self._undo_rotation(layer, x, y, t)
        (*_, translation_x, translation_y), (layer_x, layer_y, angle, scale) = self.camera(t), layer.pose(t)
        x, y = x + inverse_depth * translation_x - layer_x, y + inverse_depth * translation_y - layer_y
        x, y = _rotate_and_scale(x, y, -angle, -scale)
        for amplitude, wave, frequency_hz in layer.ripples:
            displacement = torch.sin(wave[0] * x + wave[1] * y + 2 * torch.pi * frequency_hz * t)
            x, y = x + amplitude[0] * displacement, y + amplitude[1] * displacement
        return torch.stack([x, y], -3)

    def _solve_flow(
        self, layer: Layer, x: Tensor, y: Tensor, points: Tensor, center_s: Tensor, seconds_per_row: float
    ) -> Tensor:
        """Find by Newton's method the pixels that show the layer's `points` at their own row times."""

        def compute_residual(dx: Tensor, dy: Tensor) -> Tensor:
            return self._map_to_layer(layer, x + dx, y + dy, center_s + (y + dy) * seconds_per_row) - points

        dx = dy = torch.zeros_like(points[:, 0])
        for _ in range(4):
            residual = compute_residual(dx, dy)
            terms = residual, compute_residual(dx + 1, dy) - residual, compute_residual(dx, dy + 1) - residual
            (ex, ey), (a, c), (b, d) = (term.unbind(1) for term in terms)
            dx, dy = dx - (d * ex - b * ey) / (a * d - b * c), dy - (a * ey - c * ex) / (a * d - b * c)
        return torch.stack([dx, dy], 1).where(compute_residual(dx, dy).abs().sum(1, keepdim=True) < 0.2, torch.nan)


def _rotate_and_scale(x: Tensor, y: Tensor, angle: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos() * log_scale.exp(), angle.sin() * log_scale.exp()
    return cos * x - sin * y, sin * x + cos * y


def _get_half_extent_px(texture: Tensor) -> Tensor:
    return texture.new_tensor([texture.shape[-1], texture.shape[-2]])[:, None, None] / (2 * TEXELS_PER_PX)


def _find_covered_cells(layer: Layer, points: Tensor) -> tuple[slice, slice] | None:
    """Return the part of the grid that a finite layer covers. Drawing only there is most of the renderer's speed."""
    is_inside = (points.abs() < _get_half_extent_px(layer.texture) + 2 * _CELL_PX).all(1).any(0)
    rows, columns = (is_inside.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    if len(rows) < 2 or len(columns) < 2:
        return None
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _to_pixel_slice(cells: slice) -> slice:
    return slice(cells.start * _CELL_PX, (cells.stop - 1) * _CELL_PX + 1)


def upsample_to_pixels(coarse: Tensor) -> Tensor:
    size = [(n - 1) * _CELL_PX + 1 for n in coarse.shape[-2:]]
    return F.interpolate(coarse, size, mode="bilinear", align_corners=True)


def _sample_texture(texture: Tensor, points: Tensor, padding: str) -> Tensor:
    grid = upsample_to_pixels(points / _get_half_extent_px(texture)).permute(0, 2, 3, 1)
    return F.grid_sample(texture.expand(len(grid), -1, -1, -1), grid, padding_mode=padding, align_corners=False)
