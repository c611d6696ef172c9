"""Textures and outlines for layers: photographs, drawn patterns, and cut-out shapes."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.simulator.scene import TEXELS_PER_PX

GAMMA = 2.2
_PHOTO_SIDE_PX = 1024


def load_photos(directory: Path) -> list[np.ndarray]:
    photos = []
    for path in sorted(directory.rglob("*")):
        if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
            photo = cv2.imread(str(path))
            if photo is None:
                raise UnjelloError(f"{path} is not a readable image.")
            scale = min(1, _PHOTO_SIDE_PX / max(photo.shape))
            photos.append(cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
    if not photos:
        raise UnjelloError(f"There are no PNG or JPEG photographs in {directory}.")
    return photos


def to_texture(image: np.ndarray, outline: np.ndarray | None = None, blur_sigma_px: float = 0.3) -> torch.Tensor:
    """Convert a BGR image and its uint8 opacity to a texture, blurred as by a lens."""
    outline = np.full(image.shape[:2], 255, np.uint8) if outline is None else outline
    both: np.ndarray = np.dstack([image, outline]).astype(np.float32) / 255
    both = cv2.resize(both, None, fx=TEXELS_PER_PX, fy=TEXELS_PER_PX, interpolation=cv2.INTER_CUBIC)
    both = cv2.GaussianBlur(both, (0, 0), blur_sigma_px * TEXELS_PER_PX)
    texture = torch.from_numpy(both).permute(2, 0, 1).contiguous().clamp_(1e-4, 1)
    texture[:3] **= GAMMA
    return texture.to(torch.get_default_device())


def make_random_surface(rng: Generator, size: Size, photos: Sequence[np.ndarray]) -> np.ndarray:
    """A BGR image: a crop of a photograph, a drawn pattern, or one over the other."""
    image = _crop_photo(rng, size, photos) if photos and rng.random() < 0.8 else _make_clouds(rng, size)
    if rng.random() < (0.35 if photos else 0.9):
        overlay = _make_dead_leaves(rng, size) if rng.random() < 0.6 else _make_lattice(rng, size)
        fraction = rng.uniform(0.3, 0.9)
        image = cv2.addWeighted(image, 1 - fraction, overlay, fraction, 0)
    gray = image.mean(2, keepdims=True, dtype=np.float32)
    tinted = (gray + (image[..., rng.permutation(3)] - gray) * rng.uniform(0.3, 1.4)) * rng.uniform(0.85, 1.15, 3)
    contrast = (tinted - gray.mean()) * rng.uniform(0.8, 1.6) + gray.mean() * rng.uniform(0.7, 1.3)
    return contrast.clip(0, 255).astype(np.uint8)


def plain_surface(rng: Generator, size: Size, photos: Sequence[np.ndarray]) -> np.ndarray:
    """A finely detailed BGR image in its own colors, with low-contrast areas like water or sky."""
    image = (_crop_photo(rng, size, photos, (0.3, 0.9)) if photos else _make_dead_leaves(rng, size)).astype(np.float32)
    if rng.random() < 0.5:
        waves = cv2.resize(_make_noise(rng, (size[0] // int(rng.integers(1, 5)), size[1]), rng.uniform(1, 3)), size)
        faint = image.mean((0, 1)) + rng.uniform(0, 70) + waves[..., None] * rng.uniform(2, 12)
        image += (faint - image) * (_make_noise(rng, size, 150) * 8 + rng.normal(0, 3)).clip(0, 1)
    return (image * rng.uniform(0.9, 1.4)).clip(0, 255).astype(np.uint8)


def _crop_photo(
    rng: Generator, size: Size, photos: Sequence[np.ndarray], scales: tuple[float, float] = (0.4, 1.5)
) -> np.ndarray:
    scale = np.exp(rng.uniform(*np.log(scales)))
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    photo = cv2.resize(photos[int(rng.integers(len(photos)))], None, fx=scale, fy=scale, interpolation=interpolation)
    photo = np.rot90(photo, rng.choice([0, 0, 1, 2, 3]))
    photo = np.pad(photo, [(0, max(0, n - m)) for n, m in zip((*size[::-1], 3), photo.shape, strict=True)], "reflect")
    top, left = rng.integers(photo.shape[0] - size[1] + 1), rng.integers(photo.shape[1] - size[0] + 1)
    return np.ascontiguousarray(photo[top : top + size[1], left : left + size[0]])


def _make_noise(rng: Generator, size: Size, grain_px: float, channels: int = 1) -> np.ndarray:
    coarse = rng.standard_normal((int(size[1] / grain_px) + 2, int(size[0] / grain_px) + 2, channels), np.float32)
    return np.atleast_3d(cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC))


def _make_clouds(rng: Generator, size: Size) -> np.ndarray:
    slope = rng.uniform(0, 0.7)
    gray = np.sum([_make_noise(rng, size, grain) * grain**slope for grain in (1.5, 3, 6, 12, 24, 48)], 0)
    image = rng.uniform(60, 190, 3) + gray / gray.std() * rng.uniform(8, 55) + _make_noise(rng, size, 40, 3) * 15
    return image.clip(0, 255).astype(np.uint8)


def _draw_color(rng: Generator) -> list[float]:
    return (rng.uniform(0, 255) + rng.normal(0, 35, 3)).clip(0, 255).tolist()


def _make_dead_leaves(rng: Generator, size: Size) -> np.ndarray:
    """Overlapping shapes of every size, whose statistics resemble natural images."""
    image = _make_clouds(rng, size)
    for radius in np.sort(3 / rng.uniform(0.04, 1, size[0] * size[1] // 300) ** 0.9)[::-1]:
        corners = rng.uniform((0, 0), size) + rng.normal(0, radius, (rng.integers(3, 6), 2))
        cv2.fillConvexPoly(image, cv2.convexHull(corners.astype(np.int32)), _draw_color(rng), cv2.LINE_AA)
    return image


def _make_lattice(rng: Generator, size: Size) -> np.ndarray:
    """Fences, blinds and windows: periodic patterns, which make matching ambiguous."""
    x, y = np.meshgrid(*(np.arange(n, dtype=np.float32) for n in size))
    angle, bend = (
        rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]),
        _make_noise(rng, size, 90)[..., 0] * rng.uniform(0, 5),
    )
    ink = np.ones_like(x)
    for turn in (angle, angle + np.pi / 2)[: rng.integers(1, 3)]:
        period = rng.uniform(7, 45)
        wave = np.sin((x * np.cos(turn) + y * np.sin(turn) + bend) * 2 * np.pi / period)
        ink *= ((wave + rng.uniform(-0.3, 0.8)) * period / 7 + 0.5).clip(0, 1)
    log_offset, bright = rng.uniform(0, 70, 3), rng.uniform(170, 255, 3)
    return (log_offset + ink[..., None] * (bright - log_offset)).astype(np.uint8)


def make_fan_outline(radius_px: int, count: int, fraction: float, hub: float = 0.15) -> np.ndarray:
    """A fan's outline; the blades fill `fraction` of the circle."""
    x, y = np.meshgrid(*[np.arange(2 * radius_px + 4) - radius_px - 1.5] * 2)
    distance = np.hypot(x, y)
    off_center = np.abs((np.arctan2(y, x) * count / (2 * np.pi)) % 1 - 0.5)
    inside_px = np.minimum((fraction / 2 - off_center) * 2 * np.pi / count * distance, radius_px - distance)
    return ((np.maximum(inside_px, hub * radius_px - distance) + 0.5).clip(0, 1) * 255).astype(np.uint8)


def make_bar_outline(size: Size, spacing_px: int, width_px: int) -> np.ndarray:
    """The outline of upright poles."""
    phase = (np.arange(size[0]) - 2) % spacing_px
    return np.tile(((phase < width_px) * 255).astype(np.uint8), (size[1], 1))


def make_blob_outline(rng: Generator, size: Size, grain_px: float, fill: float) -> np.ndarray:
    """An irregular outline: one blob for a large `grain_px`, spray or foliage for a small one."""
    x, y = np.meshgrid(*(np.linspace(-1, 1, n) for n in size))
    power = rng.choice([2, 2, 8])
    height = (
        fill + _make_noise(rng, size, grain_px)[..., 0] * 0.3 - (np.abs(x) ** power + np.abs(y) ** power) * (fill + 0.4)
    )
    outline = (height * grain_px * 2 + 0.5).clip(0, 1)
    outline[[0, -1]] = outline[:, [0, -1]] = 0
    return (outline * 255).astype(np.uint8)
