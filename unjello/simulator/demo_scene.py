"""The demo's scene: a street of poles and a fan, seen by an oscillating camera. It repeats exactly every LOOP_US."""

import cv2
import numpy as np
from torch import Tensor

from unjello.core.events import Size
from unjello.simulator import textures
from unjello.simulator.random_scenes import track
from unjello.simulator.scene import Layer, Scene

LOOP_US = 1_000_000
_BLADES = 4


def demo_scene(size: Size) -> Scene:
    width, height = size
    unit, frequency_hz = height / 360, 1e6 / LOOP_US
    town = textures.to_texture(_draw_town(int(width + 260 * unit), int(height + 60 * unit), unit), blur_sigma_px=0.5)
    poles = textures.make_bar_outline(
        (int(width + 420 * unit), int(height * 1.3)), int(170 * unit), max(2, int(9 * unit))
    )
    blades = textures.make_fan_outline(int(125 * unit), _BLADES, 0.2, hub=0.12)
    # The fan turns a whole number of blades in one loop.
    spin = 2 * np.pi / _BLADES * 6 * frequency_hz
    layers = [
        Layer(town, track([0, 0, 0, 0])),
        Layer(_make_flat_texture(poles, (35, 45, 110)), track([0, 0, 0, 0]), (1, 0, 0)),
        Layer(
            _make_flat_texture(blades, (50, 30, 35)),
            track([width * 0.17, -height * 0.08, 0, 0], [0, 0, spin, 0]),
            (0.3, 0, 0),
        ),
    ]
    sway = frequency_hz, np.array([80, 0, 0, 0, 70, 0]) * unit, np.array([0, 10 * unit, 0.015, 0, 0, 0])
    shake = 23 * frequency_hz, np.array([3.5, 0, 0, 0, 0, 0]) * unit, np.zeros(6)
    return Scene(size, layers, track(np.zeros(6), oscillations=[sway, shake]), track([0.0]), 1500 * unit)


def _make_flat_texture(outline: np.ndarray, color: tuple[int, int, int]) -> Tensor:
    return textures.to_texture(np.full((*outline.shape, 3), color, np.uint8), outline, 0.5)


def _draw_town(width: int, height: int, unit: float) -> np.ndarray:
    rng = np.random.default_rng(4)
    sky = np.linspace((235, 190, 140), (240, 232, 225), height)
    image = np.repeat(sky[:, None], width, 1).astype(np.uint8)
    left, step = 0, max(4, int(22 * unit))
    while left < width:
        right, top = left + step * int(rng.integers(3, 7)), int(height * rng.uniform(0.1, 0.55))
        wall = rng.uniform(140, 200) + rng.normal(0, 16, 3)
        cv2.rectangle(image, (left, top), (right, height), wall.tolist(), cv2.FILLED)
        for x in range(left + step // 4, right - step // 2, step):
            for y in range(top + step // 2, height, step * 4 // 3):
                glass = (170, 230, 245) if rng.random() < 0.2 else (wall * 0.68).tolist()
                cv2.rectangle(image, (x, y), (x + step // 2, y + step * 2 // 3), glass, cv2.FILLED)
        left = right + int(rng.integers(step))
    return image
