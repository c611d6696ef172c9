import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from calibration import compute_errors
from helpers import compute_mean_psnr, make_memory_source
from rigs import RecordingSpec, add_depth, make_random_alignment, make_waved_scene, write_recording

import unjello
from unjello.calibration.agreement import GOOD_SCORE, measure_agreement
from unjello.calibration.calibrate import calibrate
from unjello.calibration.clip import CalibrationError, select_calibration_clip
from unjello.calibration.estimate import PARAMETER_COUNT, Estimate
from unjello.calibration.event_samples import CumulativeEventGrid, EventPatches, list_patch_centers
from unjello.calibration.priors import CalibrationPriors
from unjello.calibration.view_search import match_time_series
from unjello.core.alignment import Alignment
from unjello.core.errors import UnjelloError
from unjello.core.events import make_events
from unjello.core.rig_file import load_rig, save_rig
from unjello.core.shutter import Shutter
from unjello.drivers.files.recording import open_recording
from unjello.pipeline.rig_resolution import resolve_rig
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import track
from unjello.simulator.scene import NO_BASELINE

FRAME_SIZE, EVENT_SIZE = (192, 128), (160, 120)
BASELINE_PX = (12.0, -16.0, 4.0)


def simulate_recording(directory, shutter, seed=0, scene=None, baseline_px=NO_BASELINE, **spec_fields):
    """Return the source and its true rig."""
    rng = np.random.default_rng(seed)
    scene = scene or make_waved_scene(rng, FRAME_SIZE, speed=1)
    event_camera = EventCamera(EVENT_SIZE, make_random_alignment(rng, FRAME_SIZE, EVENT_SIZE), baseline_px)
    scene = add_depth(rng, scene) if any(baseline_px) else scene
    write_recording(directory, RecordingSpec(scene, FrameCamera(shutter), event_camera, **spec_fields))
    return load_recording(directory)


def load_recording(directory):
    return open_recording(directory / "recording"), load_rig(directory / "rig.toml")


def compute_gain_db(truth_directory, recording, rig):
    ground_truths = [cv2.imread(str(path)) for path in sorted(truth_directory.iterdir())]
    input_psnr, output_psnr = (
        compute_mean_psnr([frame.image for frame in frames], ground_truths)
        for frames in (open_recording(recording).read_frames(), unjello.correct(recording, rig=rig))
    )
    return output_psnr - input_psnr


def delay_events(source, delay_us):
    packets = [packet.copy() for packet in source.read_events()]
    for packet in packets:
        packet["t"] += delay_us
    return packets


@pytest.fixture(scope="module")
def side_by_side_recording(get_shared_directory):
    def write(directory):
        fields = {"seconds": 1.5, "has_ground_truth_images": False}
        simulate_recording(directory, Shutter(27_000), 1, baseline_px=BASELINE_PX, **fields)

    return get_shared_directory("side-by-side", write)


def test_wired_rig_matches_ground_truth_and_reference_and_corrects_another_recording(
    run_cli, wired_recording, tmp_path
):
    arguments = "calibrate", wired_recording / "recording", "--out", tmp_path / "rig.toml"
    report, expected = run_cli(*arguments), load_rig(wired_recording / "rig.toml")
    assert (report["direction"], report["pulse_edge"]) == ("up", "falling")
    assert report["readout_ms"] == pytest.approx(24, rel=0.005)
    assert report["offset_us"] == pytest.approx(expected.offset_us, abs=50)
    np.testing.assert_allclose(report["event_corners"], expected.alignment.corners, atol=1)
    assert report["sensor"]["on_step"] == pytest.approx(0.3, abs=0.1)
    assert set(report["uncertainty"]) >= {"readout_ms", "offset_us", "event_corners", "on_step", "off_step", "delay_us"}
    assert "already exists" in run_cli(*arguments)

    rig, reference = (
        load_rig(tmp_path / "rig.toml"),
        load_rig(Path(__file__).parent / "data/reference-calibration.toml"),
    )
    assert replace(rig, shutter=reference.shutter, alignment=reference.alignment) == reference
    assert rig.shutter.readout_us == pytest.approx(reference.shutter.readout_us, abs=100)
    np.testing.assert_allclose(rig.alignment.corners, reference.alignment.corners, atol=0.2)
    save_rig(rig, tmp_path / "copy.toml")
    assert (tmp_path / "copy.toml").read_text() == (tmp_path / "rig.toml").read_text()

    # The same cameras on another day: the frame clock has advanced by a fractional number of frames.
    other = shutil.copytree(wired_recording / "recording", tmp_path / "other")
    timestamps_us = np.loadtxt(other / "timestamps.csv", np.int64, delimiter=",", skiprows=1)[:, 1:] + 77_712_345
    np.savetxt(other / "timestamps.csv", timestamps_us, "%d")
    assert compute_gain_db(wired_recording / "truth", other, rig) > 8


def test_calibrate_command_never_replaces_an_input(run_cli, wired_recording, tmp_path):
    recording = shutil.copytree(wired_recording / "recording", tmp_path / "recording")
    (tmp_path / "link.toml").hardlink_to(recording / "events.raw")
    for path in (recording / "events.raw", recording / "timestamps.csv", tmp_path / "link.toml"):
        assert "an input" in run_cli("calibrate", recording, "--out", path, "--overwrite")


@pytest.mark.parametrize(
    ("seed", "shutter"), [(0, Shutter(0)), (1, Shutter(15_000, "left")), (2, Shutter(70_000, "right"))]
)
def test_unwired_rig_is_within_its_stated_uncertainty(tmp_path, seed, shutter):
    period_us = max(33_333, round(1.2 * shutter.readout_us))
    source, expected = simulate_recording(
        tmp_path, shutter, seed, period_us=period_us, seconds=1.5, has_ground_truth_images=False
    )
    result = calibrate(source)
    errors, sigmas = compute_errors(result.rig, expected, NO_BASELINE), result.rig.uncertainty
    assert (result.rig.shutter.direction, result.rig.epipole) == (shutter.direction, None)
    assert errors.readout_us <= 4000 * sigmas["readout_ms"] * bool(shutter.readout_us)
    assert errors.offset_us < 4 * sigmas["offset_us"] < 2000
    assert errors.corners_px < 4 * sigmas["event_corners"] < 4
    changes_ms, scores = result.curves["offset"]
    assert abs(changes_ms[np.argmax(scores)]) < 8


def test_side_by_side_rig_gets_its_timing_and_epipolar_geometry(side_by_side_recording):
    source, expected = load_recording(side_by_side_recording)
    rig = calibrate(source).rig
    errors = compute_errors(rig, expected, BASELINE_PX)
    assert errors.readout_us < 0.005 * expected.shutter.readout_us
    assert errors.offset_us < 300
    assert errors.in_view_px < 0.2
    np.testing.assert_allclose(rig.epipole, np.negative(expected.epipole), atol=0.1)


def test_time_series_match_finds_the_orientation_despite_parallax_only_at_the_right_time(side_by_side_recording):
    source, expected = load_recording(side_by_side_recording)
    clip = select_calibration_clip(source)
    base_us = clip.frames[0].stamp_us + expected.offset_us + round(expected.shutter.readout_us / 2)
    grid = CumulativeEventGrid(source, base_us - 100_000, base_us + 1_600_000)
    start = Estimate(np.zeros(PARAMETER_COUNT), FRAME_SIZE, EVENT_SIZE, clip.mid_exposures_us, base_us)
    match = match_time_series(clip, start, grid)
    assert match.inlier_fraction > 0.4
    np.testing.assert_allclose(match.estimate.alignment.corners, expected.alignment.corners, atol=25)
    late = match_time_series(clip, replace(start, base_us=base_us + 150_000), grid)
    assert late is None or late.inlier_fraction < 0.25


def test_interpolated_event_counts_neither_lead_nor_lag_the_light():
    """Each pixel sees a 5 Hz sinusoid of a few thresholds, so its polarity reverses often."""
    rng, times_us, angular_rate = np.random.default_rng(0), np.arange(0, 1_000_000, 100), 2e-6 * np.pi * 5
    amplitudes, phases, references = rng.uniform(2, 6, 64), rng.uniform(0, 2 * np.pi, 64), rng.random(64)
    rows = []
    for time_us in times_us:
        differences = amplitudes * np.sin(angular_rate * time_us + phases) - references
        indices = np.flatnonzero(np.abs(differences) >= 1)
        references[indices] += np.sign(differences[indices])
        rows += [(time_us, index % 8, index // 8, differences[index] > 0) for index in indices]
    source = make_memory_source([], [make_events(*np.array(rows).T)], (8, 8))
    patches = EventPatches(source, 0, 1_000_000, 1, list_patch_centers((8, 8), 1))
    sample_times_us = np.tile(np.arange(200_000, 800_000, 1000)[:, None], 64)
    angles = angular_rate * sample_times_us + phases[(patches.pixels @ [1, 8]).astype(int)]
    counts = patches.sample(sample_times_us).sum(0)
    lead_us = np.arctan2((counts * np.cos(angles)).sum(), (counts * np.sin(angles)).sum()) / angular_rate
    assert abs(lead_us) < 0.04 * patches.mean_interval_us


def test_clock_offset_is_measured_despite_parallax_with_a_known_rig(side_by_side_recording):
    """The true alignment is for infinity, so no part of the scene is at zero disparity."""
    source, expected = load_recording(side_by_side_recording)
    rig = calibrate(source, CalibrationPriors.from_rig(expected, EVENT_SIZE, None)).rig
    assert rig.offset_us == pytest.approx(expected.offset_us, abs=300)


def test_webcam_timestamp_jitter_is_smoothed(tmp_path):
    source, _ = simulate_recording(tmp_path, Shutter(28_000), 4, webcam=True)
    rig = calibrate(source).rig
    assert rig.clock.smooth_stamps
    assert rig.shutter.readout_us == pytest.approx(28_000, rel=0.02)
    assert compute_gain_db(tmp_path / "truth", tmp_path / "recording", rig) > 6


def test_drift_is_measured_on_a_long_recording(wired_recording):
    """The recording repeats after 100 s, when the event clock has gained 5 ms."""
    source, expected = load_recording(wired_recording)
    frames, packets = list(source.read_frames()), delay_events(source, 0) + delay_events(source, 100_005_000)
    frames += [replace(frame, stamp_us=frame.stamp_us + 10**8) for frame in frames]
    priors = CalibrationPriors(likely_alignment=expected.alignment)
    rig = calibrate(make_memory_source(frames, packets, source.event_size), priors).rig
    assert rig.clock.drift_ppm == pytest.approx(50, abs=4)
    assert rig.compute_offset_us(frames[-1].stamp_us) == pytest.approx(expected.offset_us + 5000, abs=400)


@pytest.mark.parametrize("early_stream", ["events", "frames"])
def test_streams_that_start_a_minute_apart_are_matched(tmp_path, early_stream):
    source, expected = simulate_recording(tmp_path, Shutter(20_000), 3, seconds=1.5, has_ground_truth_images=False)
    frames, packets = list(source.read_frames()), list(source.read_events())
    if early_stream == "events":
        times_us = packets[0]["t"][0] - np.arange(58_000_000, 0, -10_000)
        packets.insert(0, make_events(times_us, *np.zeros((3, len(times_us)))))
    else:  # the rig was also moved before the event camera started
        delays_us = range(58_000_000, 0, -400_000)
        images = [frame.image for frame in frames[::-3]] + [frames[0].image] * len(delays_us)
        frames[:0] = (
            replace(frames[0], image=image, stamp_us=frames[0].stamp_us - us)
            for image, us in zip(images, delays_us, strict=False)
        )
    priors = CalibrationPriors.from_rig(expected, EVENT_SIZE, None)
    rig = calibrate(make_memory_source(frames, packets, EVENT_SIZE), priors).rig
    assert rig.compute_offset_us(frames[-1].stamp_us) == pytest.approx(expected.offset_us, abs=400)


@pytest.mark.parametrize("velocity_px_per_s", [0, 150])
def test_still_scene_or_constant_velocity_is_refused_with_advice_but_its_true_rig_is_accepted(
    tmp_path, velocity_px_per_s
):
    scene = make_waved_scene(np.random.default_rng(0), FRAME_SIZE)
    scene.camera = track(np.zeros(6), [velocity_px_per_s, 0, 0, 0, 0, 0])
    source, rig = simulate_recording(tmp_path, Shutter(25_000), scene=scene, seconds=0.7)
    with pytest.raises(CalibrationError, match=r"motion.*back and forth"):
        calibrate(source)
    assert resolve_rig(source, rig) == rig


def test_frames_and_events_of_different_scenes_are_refused(wired_recording, tmp_path):
    other = simulate_recording(tmp_path, Shutter(24_000), 9, seconds=0.5)[0]
    frames = list(load_recording(wired_recording)[0].read_frames())[:14]
    with pytest.raises(CalibrationError, match="do not match"):
        calibrate(make_memory_source(frames, list(other.read_events()), other.event_size))


@pytest.mark.parametrize("name", ["cradle", "road", "room"])
def test_real_global_shutter_recording_is_accepted_and_calibrates_correctly_or_not_at_all(real_recordings, name):
    source = open_recording(real_recordings / f"davis346_{name}.aedat4")
    assert resolve_rig(source, readout_ms=0).shutter == Shutter(0)
    try:
        rig = calibrate(source).rig
    except CalibrationError as error:
        assert "motion" in str(error)
    else:
        assert (rig.shutter.readout_us, rig.alignment) == (0, None)


@pytest.mark.parametrize("fixture_name", ["wired_recording", "side_by_side_recording"])
def test_resolve_rig_names_the_cause_of_a_wrong_rig(request, fixture_name):
    source, rig = load_recording(request.getfixturevalue(fixture_name))
    rig, shutter, corners = replace(rig, clock=replace(rig.clock, pulse_edge=None)), rig.shutter, rig.alignment.corners
    assert measure_agreement(source, rig).score > GOOD_SCORE
    for accepted in (rig, replace(rig, epipole=None), replace(rig, offset_us=rig.offset_us - 5000)):
        assert resolve_rig(source, accepted) == accepted
    wrong_fields = {
        "readout direction": {"shutter": replace(shutter, direction="down" if shutter.direction == "up" else "up")},
        "readout time": {"shutter": replace(shutter, readout_us=4 * shutter.readout_us)},
        "mirrored left to right": {"alignment": Alignment(tuple(corners[index] for index in (1, 0, 3, 2)))},
        "clock offset": {"offset_us": rig.offset_us + 30_000},
    }
    for cause, fields in wrong_fields.items():
        with pytest.raises(UnjelloError, match=f"{cause}.*Calibrate"):
            resolve_rig(source, replace(rig, **fields))


@pytest.mark.parametrize("factor", [0.5, 2])
def test_side_by_side_rig_with_half_or_double_the_readout_is_refused(side_by_side_recording, factor):
    source, rig = load_recording(side_by_side_recording)
    with pytest.raises(UnjelloError, match=r"readout time.*roughly 2\d ms down"):
        resolve_rig(source, replace(rig, shutter=Shutter(factor * rig.shutter.readout_us)))
