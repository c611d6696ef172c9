"""Calibrates simulated rigs and reports the errors. The recordings are rendered into DIRECTORY once (about 5 GB).

python benchmarks/calibration.py DIRECTORY [--photos DIRECTORY] [--rigs 50]
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from rigs import INVERSE_DEPTH_RANGE, make_random_spec, make_webcam_spec, write_recording

import unjello
from unjello.calibration.calibrate import calibrate
from unjello.core.alignment import get_corner_pixels, make_pixel_grid
from unjello.core.rig import Rig, compute_epipolar_directions, normalize_positions
from unjello.core.rig_file import load_rig
from unjello.drivers.files.recording import open_recording
from unjello.estimation.epipolar import decompose_offsets
from unjello.simulator.scene import Baseline
from unjello.simulator.textures import load_photos


class Errors(NamedTuple):
    readout_us: float
    offset_us: float
    corners_px: float
    in_view_px: float


def compute_errors(actual: Rig, expected: Rig, baseline_px: Baseline) -> Errors:
    """With a baseline, the alignment's error is the distance to the epipolar line, averaged over the scene's depths."""
    assert actual.sizes is not None
    (frame_size, event_size), baseline = actual.sizes, np.array(baseline_px)

    def compute_distances_px(pixels: np.ndarray) -> np.ndarray:
        aligned, at_infinity = (
            rig.get_alignment(event_size).map_to_frame(pixels, event_size) for rig in (actual, expected)
        )
        distances_px = []
        for inverse_depth in np.linspace(*INVERSE_DEPTH_RANGE, 3):
            positions = at_infinity + inverse_depth * compute_epipolar_directions(baseline, at_infinity, frame_size)
            if actual.epipole and expected.epipole:
                across_px = decompose_offsets(
                    actual.epipole, normalize_positions(positions, frame_size), aligned - positions
                )[1]
                distances_px.append(np.abs(across_px))
            else:
                distances_px.append(np.linalg.norm(aligned - positions, axis=1))
        return np.mean(distances_px, 0)

    pixels = make_pixel_grid(event_size)[::8, ::8].reshape(-1, 2)
    positions = expected.get_alignment(event_size).map_to_frame(pixels, event_size)
    sign = 1 if actual.shutter.direction == expected.shutter.direction else -1
    return Errors(
        abs(actual.shutter.readout_us - sign * expected.shutter.readout_us),
        abs(actual.offset_us - expected.offset_us),
        compute_distances_px(get_corner_pixels(event_size)).mean(),
        compute_distances_px(pixels[((positions >= 0) & (positions < frame_size)).all(1)]).mean(),
    )


def classify_result(actual: Rig, expected: Rig, errors: Errors) -> str:
    """An error beyond a tolerance is overconfident if it also exceeds four times the stated uncertainty."""
    if (actual.epipole is None) != (expected.epipole is None):
        return "wrong about parallax"
    tolerances = max(0.005 * expected.shutter.readout_us, 100), 50 if expected.clock.pulse_edge else 300, 1
    sigmas = (
        actual.uncertainty["readout_ms"] * 1e3,
        actual.uncertainty["offset_us"],
        actual.uncertainty["event_corners"],
    )
    ratios = [
        error / sigma
        for error, tolerance, sigma in zip(errors[:3], tolerances, sigmas, strict=True)
        if error > tolerance
    ]
    return "within the tolerances" if not ratios else "overconfident" if max(ratios) > 4 else "outside a tolerance"


def compute_gain_db(directory: Path, rig: Rig) -> float:
    """Return the corrected frames' mean PSNR over the input's."""
    frames, outputs = (
        open_recording(directory / "recording").read_frames(),
        unjello.correct(directory / "recording", rig=rig),
    )
    ground_truths = (cv2.imread(str(path)) for path in sorted((directory / "truth").iterdir()))
    triples = zip(frames, outputs, ground_truths, strict=True)
    return float(
        np.mean([cv2.PSNR(output.image, truth) - cv2.PSNR(frame.image, truth) for frame, output, truth in triples])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--rigs", type=int, default=50)
    parser.add_argument("--only", nargs="*", help="rig numbers, or webcam")
    parser.add_argument("--any-scene", action="store_true", help="also dark and blank scenes; use another DIRECTORY")
    args = parser.parse_args()
    photos, columns, outcomes = (
        load_photos(args.photos) if args.photos else [],
        dict[str, list[float]](),
        Counter[str](),
    )
    for name in args.only or [*map(str, range(args.rigs)), "webcam"]:
        directory = args.directory / name
        spec = make_webcam_spec(photos) if name == "webcam" else make_random_spec(int(name), photos, not args.any_scene)
        if not (directory / "rig.toml").exists():
            write_recording(directory, spec)
        expected, start_s = load_rig(directory / "rig.toml"), time.process_time()
        mount = "side by side" if expected.epipole else "beam splitter"
        try:
            actual = calibrate(open_recording(directory / "recording")).rig
        except unjello.UnjelloError as error:
            outcomes["refused"] += 1
            print(name, mount, "refused:", error, flush=True)
            continue
        errors = compute_errors(actual, expected, spec.event_camera.baseline_px)
        values = errors._asdict() | {"cpu_s": time.process_time() - start_s}
        values["wired_offset_us" if expected.clock.pulse_edge else "unwired_offset_us"] = values.pop("offset_us")
        if expected.shutter.readout_us:
            values["readout_percent"] = 100 * errors.readout_us / expected.shutter.readout_us
        print(name, mount, expected.shutter, *(f"{key}={value:.2f}" for key, value in values.items()), end=": ")
        if name == "webcam":
            print(f"{compute_gain_db(directory, actual):.1f} dB over the input")
            continue
        outcome = classify_result(actual, expected, errors)
        print(outcome, f"(readout sigma {actual.uncertainty['readout_ms'] * 1e3:.0f} us)", flush=True)
        outcomes[outcome] += 1
        for key, value in values.items():
            columns.setdefault(f"{mount}, {key}", []).append(value)
    for key, column in sorted(columns.items()):
        print(f"{key}: median, 90th percentile, worst", np.percentile(column, [50, 90, 100]).round(2))
    print(dict(outcomes))


if __name__ == "__main__":
    main()
