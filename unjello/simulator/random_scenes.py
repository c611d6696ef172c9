"""Random scenes that span what a rig meets, from a tripod to a vibrating mount with fast objects."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike

from unjello.core.events import Size
from unjello.simulator import textures
from unjello.simulator.scene import Layer, Ripple, Scene, Track


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def track(
    start: ArrayLike, rate: ArrayLike = 0.0, oscillations: Sequence[tuple[float, ArrayLike, ArrayLike]] = ()
) -> Track:
    """Constant velocity plus oscillations, each given as (frequency in Hz, sine weights, cosine weights)."""
    rows = np.broadcast_arrays(
        start,
        rate,
        0.0,
        *(oscillation[1] for oscillation in oscillations),
        *(oscillation[2] for oscillation in oscillations),
    )
    return Track(
        torch.tensor(np.array(rows, np.float32)), torch.tensor([float(oscillation[0]) for oscillation in oscillations])
    )


def _make_oscillation(rng: Generator, frequency_hz: float, speeds: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    sine, cosine = rng.normal(0, 0.6, (2, len(speeds))) * speeds / (2 * np.pi * frequency_hz)
    return frequency_hz, sine, cosine


def _make_camera_track(rng: Generator) -> Track:
    """Speeds are px/s for pan and translation, and per second for roll and zoom."""
    kind = rng.choice(["still", "steady", "handheld", "vibrating", "fast"], p=[0.16, 0.17, 0.37, 0.2, 0.1])
    if kind == "still":
        return track(np.zeros(6))
    translation = rng.uniform(0.2, 1) * (rng.random() < 0.4)
    mix = np.array([1, 0.6, rng.uniform(0, 1.5e-3), rng.uniform(0, 5e-4), translation, translation / 3])
    speed = sample_log_uniform(rng, 40, 300) if rng.random() < 0.25 else rng.uniform(200, 1300)
    if kind == "fast":  # up to a third of a training clip's width in one frame period
        speed = rng.uniform(1200, 2600)
        return track(
            np.zeros(6),
            rng.normal(0, 0.8, 6).clip(-1.3, 1.3) * mix * speed,
            [_make_oscillation(rng, 2, mix * speed / 2)],
        )
    drift = rng.normal(0, 0.8, 6) * mix * speed
    if kind == "steady":
        return track(np.zeros(6), drift)
    oscillations = [
        _make_oscillation(rng, rng.uniform(1.5, 5), mix * speed),
        _make_oscillation(rng, rng.uniform(5, 16), mix * speed / 2),
    ]
    if kind == "vibrating":
        oscillations = [
            _make_oscillation(rng, sample_log_uniform(rng, 18, 160), mix * rng.uniform(200, 1500)) for _ in range(2)
        ]
    return track(np.zeros(6), drift / 3, oscillations)


def _make_ripples(rng: Generator, probability: float, lengths_px: tuple[float, float] = (40, 300)) -> list[Ripple]:
    ripples = []
    for _ in range(2 * (rng.random() < probability)):
        length_px, frequency_hz = sample_log_uniform(rng, *lengths_px), rng.uniform(2, 14)
        amplitude, wave = rng.normal(0, length_px / 45, 2), rng.normal(0, 4.4 / length_px, 2)
        ripples.append(Ripple((amplitude[0], amplitude[1]), (wave[0], wave[1]), frequency_hz))
    return ripples


def _make_object(rng: Generator, size: Size, photos: Sequence[np.ndarray], blur_sigma_px: float) -> Layer:
    kind = rng.choice(["lump", "fan", "poles", "spray"], p=[0.5, 0.2, 0.18, 0.12])
    speed = sample_log_uniform(rng, 100, 1600)
    start = np.array([*rng.uniform(-0.45, 0.45, 2) * size, rng.uniform(0, 2 * np.pi) * rng.integers(2), 0])
    rate = rng.normal(0, 1, 4) * (speed, speed / 2, rng.uniform(0, 2), 0.3)
    extent = int(rng.uniform(40, 260)), int(rng.uniform(40, 220))
    if kind == "fan":
        radius_px = int(rng.uniform(40, 160))
        outline = textures.make_fan_outline(radius_px, int(rng.integers(2, 7)), rng.uniform(0.2, 0.6))
        rate *= (rng.uniform(0, 0.3) * rng.integers(2),) * 2 + (0, 0)
        rate[2] = rng.choice([-1, 1]) * rng.uniform(400, 3200) / radius_px
    elif kind == "poles":
        outline = textures.make_bar_outline(
            (extent[0] + 60, 2 * size[1]), int(rng.uniform(40, 200)), int(sample_log_uniform(rng, 2, 22))
        )
        rate[2] /= 4
    elif kind == "spray":
        outline = textures.make_blob_outline(rng, extent, rng.uniform(3, 12), rng.uniform(-0.1, 0.3))
    else:
        outline = textures.make_blob_outline(rng, extent, rng.uniform(25, 120), rng.uniform(0.6, 2))
    surface = textures.make_random_surface(rng, (outline.shape[1], outline.shape[0]), photos)
    oscillations = [
        _make_oscillation(
            rng, rng.uniform(1, 9), np.array([speed, speed, 2, 0.2]) * rng.uniform(0, 0.6) * rng.integers(2)
        )
    ]
    return Layer(
        textures.to_texture(surface, outline, blur_sigma_px),
        track(start, rate * (rng.random() < 0.85), oscillations),
        (rng.uniform(0.2, 1), 0, 0),
        _make_ripples(rng, 0.8 if kind == "spray" else 0.15),
    )


def make_random_scene(rng: Generator, size: Size, photos: Sequence[np.ndarray] = ()) -> Scene:
    """Its objects are in view around time zero."""
    blur_sigma_px = sample_log_uniform(rng, 0.2, 0.7)
    surface = textures.make_random_surface(rng, (size[0] + 128, size[1] + 96), photos)
    inverse_depth = rng.uniform(0, 0.4), rng.normal(0, 7e-4), rng.normal(0, 2e-3)
    pose = track([0, 0, rng.normal(0, 0.1), 0])
    layers = [Layer(textures.to_texture(surface, None, blur_sigma_px), pose, inverse_depth, _make_ripples(rng, 0.12))]
    count = rng.choice(5, p=[0.3, 0.24, 0.22, 0.15, 0.09])
    layers += sorted(
        (_make_object(rng, size, photos, blur_sigma_px) for _ in range(count)), key=attrgetter("inverse_depth")
    )
    depth, frequency_hz = rng.uniform(0.03, 0.3) * (rng.random() < 0.15), sample_log_uniform(rng, 40, 200)
    light = track([0.0], oscillations=[(frequency_hz, rng.normal(0, depth), rng.normal(0, depth))])
    return Scene(size, layers, _make_camera_track(rng), light, sample_log_uniform(rng, 400, 2000))


def make_natural_scene(rng: Generator, size: Size, photos: Sequence[np.ndarray] = ()) -> Scene:
    """Closer to real video than `make_random_scene`: aliased detail, slow motion at many depths, and ripples."""
    blur_sigma_px, is_moving = sample_log_uniform(rng, 0.08, 0.35), rng.random() < 0.75
    pan, translation = (
        sample_log_uniform(rng, 60, 900) * is_moving,
        sample_log_uniform(rng, 50, 500) * (rng.random() < 0.5) * is_moving,
    )
    speeds = np.array([pan, pan * 0.8, pan * rng.uniform(0, 2e-3), translation * 1e-3, translation, translation / 2])
    oscillations = [_make_oscillation(rng, rng.uniform(2, 12), speeds * rng.uniform(0, 0.7))]
    camera = track(np.zeros(6), rng.normal(0, 0.8, 6) * speeds, oscillations)

    def layer(
        outline: np.ndarray | None, pose: Track, inverse_depth: tuple[float, float, float], shimmer: float
    ) -> Layer:
        extent = (size[0] * 2, size[1] * 2) if outline is None else (outline.shape[1], outline.shape[0])
        texture = textures.to_texture(textures.plain_surface(rng, extent, photos), outline, blur_sigma_px)
        return Layer(texture, pose, inverse_depth, _make_ripples(rng, shimmer, (8, 60)) + _make_ripples(rng, shimmer))

    ground = rng.uniform(0, 0.4), rng.normal(0, 1e-3), rng.normal(0, 3e-3)
    layers = [layer(None, track([0, 0, rng.normal(0, 0.1), rng.uniform(-0.45, 0)]), ground, 0.12)]
    for _ in range(rng.choice(4, p=[0.3, 0.3, 0.25, 0.15])):
        kind, extent = rng.choice(["lump", "wires", "spray"], p=[0.45, 0.25, 0.3]), rng.integers(60, 330, 2).tolist()
        if kind == "wires":
            outline = textures.make_bar_outline(
                (extent[0], 3 * size[1]), int(rng.uniform(15, 150)), int(sample_log_uniform(rng, 1, 14))
            )
        elif kind == "spray":
            outline = textures.make_blob_outline(
                rng, (extent[0] + 100, extent[1]), rng.uniform(1.5, 6), rng.uniform(-0.3, 0.4)
            )
        else:
            outline = textures.make_blob_outline(rng, (extent[0], extent[1]), rng.uniform(25, 120), rng.uniform(0.6, 2))
        speed = sample_log_uniform(rng, 30, 700) * (kind == "spray" or rng.random() < 0.6)
        start = [*rng.uniform(-0.4, 0.4, 2) * size, rng.uniform(0, np.pi), rng.uniform(-0.3, 0)]
        pose = track(start, rng.normal(0, 1, 4) * (speed, speed / 2, speed / 500, speed / 500))
        layers.append(layer(outline, pose, (rng.uniform(0.2, 1), 0, 0), 0.6 if kind == "spray" else 0.1))
        if kind == "spray" and rng.random() < 0.6:  # specular drops
            layers[-1].texture[:3] = layers[-1].texture[:3] * 0.5 + rng.uniform(0.3, 1.5)
    return Scene(size, layers, camera, track([0.0]), sample_log_uniform(rng, 400, 2000))


def make_particle_scene(rng: Generator, size: Size, photos: Sequence[np.ndarray] = ()) -> Scene:
    """A natural scene behind spray, snow or leaves: layers of particles with similar velocities."""
    scene, wind = make_natural_scene(rng, size, photos), rng.normal(0, sample_log_uniform(rng, 120, 600), 2)
    scene.layers = scene.layers[:2]
    scene.layers[0].texture[:3] *= rng.uniform(0.15, 1)
    scene.camera.weights *= float(rng.choice([0, 0.3]))
    for _ in range(rng.integers(2, 4)):
        extent = int(size[0] * rng.uniform(0.8, 1.8)), int(size[1] * rng.uniform(1, 2.2))
        outline = textures.make_blob_outline(rng, extent, rng.uniform(2, 7), rng.uniform(-0.2, 0.25))
        texture = textures.to_texture(textures.plain_surface(rng, extent, photos), outline, rng.uniform(0.3, 0.8))
        texture[:3] = texture[:3] * 0.6 + rng.uniform(0, 1.3)
        rate = [*wind * rng.normal(1, 0.15, 2) + rng.normal(0, 30, 2), *rng.normal(0, 1.2, 2)]
        pose = track([*rng.uniform(-0.2, 0.2, 2) * size, rng.normal(0, 0.3), 0], rate)
        scene.layers.append(Layer(texture, pose, ripples=_make_ripples(rng, 0.5, (40, 150))))
    return scene
