"""Simulated hand-held rigs of two separate cameras, written in the layout that a capture script would produce."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from unjello.core.alignment import Alignment, get_corner_pixels, to_points
from unjello.core.events import EVENT_DTYPE, Size
from unjello.core.frames import Frame
from unjello.core.rig import ClockModel, Rig, normalize_epipole
from unjello.core.rig_file import save_rig
from unjello.core.shutter import DIRECTIONS, Shutter
from unjello.core.triggers import make_edges
from unjello.drivers.files.raw_encoder import encode_evt2
from unjello.drivers.files.raw_header import RawHeader
from unjello.simulator import textures
from unjello.simulator.capture import capture_scene
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import sample_log_uniform, track
from unjello.simulator.scene import Layer, Scene

FRAME_SIZES = ((320, 240), (424, 240), (480, 270), (640, 360))
_SMALL_SENSORS = (240, 180), (346, 260)
SENSOR_SIZES = (*_SMALL_SENSORS, (320, 320), (640, 480), *_SMALL_SENSORS[::-1], (480, 320), (320, 320), (1280, 720))
INVERSE_DEPTH_RANGE = (0.2, 1.0)  # of `add_depth`'s wall and nearest board


@dataclass
class RecordingSpec:
    scene: Scene
    camera: FrameCamera
    event_camera: EventCamera
    period_us: int = 33_333
    seconds: float = 2
    event_start_us: int = 5_000_000  # each clock's reading when the scene starts
    frame_start_us: int = 900_000_000
    pulse_edge: str | None = None
    lost_frames: tuple[int, ...] = ()
    webcam: bool = False  # 5 ms of timestamp jitter, JPEG, changing gain and no reported exposure
    has_ground_truth_images: bool = True


def _make_surface(rng: np.random.Generator, size: Size, photos: Sequence[np.ndarray], detailed: bool) -> np.ndarray:
    """A `detailed` surface has contrast over most of its area; others can be mostly blank."""
    while True:
        surface = textures.plain_surface(rng, size, photos)
        gray = cv2.resize(surface, (128, 128), interpolation=cv2.INTER_AREA).mean(2)
        contrast = (np.log(gray.clip(0, 240) + 40) * 2.2).reshape(8, 16, 8, 16).std((1, 3))
        if not detailed or (contrast > 0.15).mean() > 0.85:
            return surface


def make_waved_scene(
    rng: np.random.Generator, size: Size, photos: Sequence[np.ndarray] = (), speed: float = 0.7, detailed: bool = True
) -> Scene:
    """Return one textured wall, seen by a rig that turns back and forth at about `speed` frame widths per second."""
    velocities, oscillations = np.array([1, 0.7, 0.5 / size[0], 0, 0, 0]) * speed * size[0], []
    for frequency_hz, weight in ((rng.uniform(0.8, 1.8), 1), (rng.uniform(2, 4), 0.6), (rng.uniform(5, 9), 0.3)):
        phases, amplitudes = rng.uniform(0, 2 * np.pi, 6), velocities * weight / (2 * np.pi * frequency_hz)
        oscillations.append((frequency_hz, np.sin(phases) * amplitudes, np.cos(phases) * amplitudes))
    wall = textures.to_texture(_make_surface(rng, (size[0] * 2, size[1] * 2), photos, detailed), None, 0.5)
    camera = track(np.zeros(6), 0, oscillations)
    return Scene(size, [Layer(wall, track([0, 0, 0.1, 0]))], camera, track([0.0]), 1.3 * size[0])


def add_depth(
    rng: np.random.Generator, scene: Scene, photos: Sequence[np.ndarray] = (), detailed: bool = True
) -> Scene:
    """Add three slanted boards in front of the wall, and the translation of a rig that turns about the wrist."""
    (farthest, nearest), size = INVERSE_DEPTH_RANGE, np.array(scene.size)
    layers = [replace(scene.layers[0], inverse_depth=(farthest, 0, 0))]
    columns, rows = rng.permutation([-0.33, 0, 0.33]), rng.permutation([-0.3, 0, 0.3])
    for inverse_depth, column, row in zip((*np.sort(rng.uniform(0.35, 0.8, 2)), nearest), columns, rows, strict=True):
        width, height = (size * rng.uniform(0.3, 0.55, 2)).astype(int).tolist()
        opacity = np.pad(np.full((height - 4, width - 4), 255, np.uint8), 2)
        texture = textures.to_texture(_make_surface(rng, (width, height), photos, detailed), opacity, 0.5)
        center, slope = size * [column, row], rng.normal(0, 0.3, 2) / size[0]
        pose = track([*center, rng.normal(0, 0.2), 0])
        layers.append(Layer(texture, pose, (inverse_depth - slope @ center, *slope.tolist())))
    weights = scene.camera.weights.clone()
    weights[:, 4:] = 0.15 * weights[:, :2]
    return replace(scene, layers=layers, camera=replace(scene.camera, weights=weights))


def make_random_alignment(rng: np.random.Generator, frame_size: Size, event_size: Size) -> Alignment:
    angle, diagonal = rng.integers(4) * np.pi / 2 + rng.uniform(-0.05, 0.05), np.hypot(*frame_size)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = get_corner_pixels(event_size) - get_corner_pixels(event_size).mean(0)
    corners = (
        corners @ (rotation * [[rng.choice([-1, 1])], [1]]) * rng.uniform(0.7, 1.2) * diagonal / np.hypot(*event_size)
    )
    corners += np.multiply(frame_size, 0.5 + rng.uniform(-0.08, 0.08, 2)) + rng.normal(0, 0.008 * diagonal, (4, 2))
    return Alignment(to_points(corners), (rng.uniform(-0.06, 0.06), 0), to_points(rng.normal(0, 0.02, (1, 2)))[0])


def make_random_spec(seed: int, photos: Sequence[np.ndarray] = (), detailed: bool = True) -> RecordingSpec:
    """Three rigs in five are side by side, with a baseline in any direction, in front of four depths."""
    rng = np.random.default_rng(seed)
    frame_size, event_size = FRAME_SIZES[seed % len(FRAME_SIZES)], SENSOR_SIZES[seed % len(SENSOR_SIZES)]
    readout_us = rng.choice([0, rng.uniform(3000, 32_000), rng.uniform(32_000, 90_000)], p=[0.12, 0.58, 0.3])
    period_us, threshold = round(max(33_333, readout_us / rng.uniform(0.75, 0.97))), sample_log_uniform(rng, 0.22, 0.5)
    shutter = Shutter(round(readout_us), str(rng.choice(DIRECTIONS)))
    camera = FrameCamera(shutter, round(sample_log_uniform(rng, 300, 5000)))
    event_camera = EventCamera(
        event_size,
        make_random_alignment(rng, frame_size, event_size),
        on_threshold=threshold * rng.uniform(0.8, 1.25),
        off_threshold=threshold,
        mismatch=rng.uniform(0.03, 0.15),
        log_offset=sample_log_uniform(rng, 0.008, 0.06),
        cutoff_hz=sample_log_uniform(rng, 2000, 8000),
        dim_slowdown=rng.uniform(0, 0.5),
        refractory_period_us=sample_log_uniform(rng, 10, 300),
        jitter_us=sample_log_uniform(rng, 5, 80),
        noise_hz=sample_log_uniform(rng, 0.1, 3),
        hot_pixels=int(rng.integers(40)),
    )
    spec = RecordingSpec(
        make_waved_scene(rng, frame_size, photos, rng.uniform(0.35, 0.9), detailed),
        camera,
        event_camera,
        period_us,
        event_start_us=int(rng.integers(1e5, 1e9)),
        frame_start_us=int(rng.choice([rng.integers(1e5, 1e9), 1_798_000_000_000_000])),
        pulse_edge=[None, None, "rising", "falling"][rng.integers(4)],
        lost_frames=tuple(rng.choice([0, 1, 7, 13], rng.integers(3), replace=False).tolist()),
        has_ground_truth_images=False,
    )
    if seed % 5 < 2:
        return spec
    angle, length_px = rng.uniform(0, 2 * np.pi), rng.uniform(0.02, 0.15) * frame_size[0]
    baseline_px = tuple((length_px * np.array([np.cos(angle), np.sin(angle), rng.normal(0, 0.2)])).tolist())
    scene = add_depth(rng, spec.scene, photos, detailed)
    return replace(spec, scene=scene, event_camera=replace(event_camera, baseline_px=baseline_px))


def make_webcam_spec(photos: Sequence[np.ndarray] = ()) -> RecordingSpec:
    event_camera = EventCamera((346, 260), Alignment(((-12, -60), (655, -52), (648, 428), (-6, 421)), (0.03, 0)))
    scene = make_waved_scene(np.random.default_rng(101), (640, 360), photos, detailed=False)
    return RecordingSpec(scene, FrameCamera(Shutter(30_000), 3000), event_camera, webcam=True)


def write_recording(directory: Path, spec: RecordingSpec) -> None:
    """Write the user's files to `directory/recording`, and the ground truth to `rig.toml` and `truth` beside it."""
    recording, camera, rng = directory / "recording", spec.camera, np.random.default_rng(0)
    (recording / "frames").mkdir(parents=True, exist_ok=True)
    (directory / "truth").mkdir(exist_ok=True)
    timestamps_us = list(range(0, round(spec.seconds * 1e6), spec.period_us))
    kept_us = [timestamp_us for index, timestamp_us in enumerate(timestamps_us) if index not in spec.lost_frames]
    pulses_us = np.array(timestamps_us if spec.pulse_edge else [], np.int64) + spec.event_start_us
    levels = np.tile([spec.pulse_edge == "rising", spec.pulse_edge != "rising"], len(pulses_us))
    edges = make_edges(np.add.outer(pulses_us, [0, camera.exposure_us]).ravel(), levels)
    lines = ["frame,time_us" if spec.webcam else "frame_index,exposure_start_us,exposure_end_us"]
    with (recording / "events.raw").open("wb") as raw:
        raw.write(RawHeader("EVT2", spec.event_camera.size).to_bytes())
        for item in capture_scene(spec.scene, camera, spec.event_camera, timestamps_us, step_us=1500):
            if not isinstance(item, Frame):
                item["t"] += spec.event_start_us
                packet_edges, edges = np.split(edges, [np.searchsorted(edges["t"], item["t"][-1])])
                raw.write(encode_evt2(item, packet_edges))
            elif item.stamp_us in kept_us:
                index, timestamp_us = len(lines) - 1, item.stamp_us + spec.frame_start_us
                gain = np.exp(0.15 * np.sin(index / 3)) if spec.webcam else 1
                if spec.webcam:
                    image = cv2.convertScaleAbs(item.image, alpha=gain)
                    cv2.imwrite(str(recording / f"frames/{index:06d}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 80])
                    lines.append(f"{index},{timestamp_us + round(rng.normal(0, 5000))}")
                else:
                    cv2.imwrite(str(recording / f"frames/{index:06d}.png"), item.image)
                    lines.append(f"{index},{timestamp_us},{timestamp_us + item.exposure_us}")
                if spec.has_ground_truth_images:
                    image = camera.get_ground_truth(spec.scene, camera.shutter.compute_target_time_us(item))
                    cv2.imwrite(str(directory / f"truth/{index:06d}.png"), cv2.convertScaleAbs(image, alpha=gain))
        raw.write(encode_evt2(np.empty(0, EVENT_DTYPE), edges))
    (recording / "timestamps.csv").write_text("\n".join(lines) + "\n")
    baseline_px = np.array(spec.event_camera.baseline_px)
    rig = Rig(
        camera.shutter,
        spec.event_start_us - spec.frame_start_us,
        spec.event_camera.alignment,
        ClockModel(pulse_edge=spec.pulse_edge),
        epipole=normalize_epipole(baseline_px) if baseline_px.any() else None,
    )
    save_rig(rig, directory / "rig.toml")
