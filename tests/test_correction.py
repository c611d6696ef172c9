"""The whole correction with the shipped live model, on simulated and real recordings."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from helpers import compute_gain_db, compute_mean_psnr, make_memory_source, simulate_source

import unjello
from unjello.core.alignment import Alignment
from unjello.core.events import make_events, slice_events
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.drivers.files.recording import open_recording
from unjello.estimation.contradiction import convert_to_agreement
from unjello.pipeline.correction import OutputSchedule, correct_source
from unjello.simulator.demo_scene import demo_scene
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import track

SIZE = (320, 192)
CAMERA = FrameCamera(Shutter(26_000))


@cache
def simulate_demo(frame_count=3):
    return simulate_source(demo_scene(SIZE), CAMERA, EventCamera(SIZE), frame_count)


def replace_packets(source, packets):
    return make_memory_source(source.frame_list, packets, source.event_size, source.rig)


def scramble_events(source):
    packets = [make_events(p["t"], (p["x"] + 131) % SIZE[0], SIZE[1] - 1 - p["y"], p["on"]) for p in source.packets]
    return replace_packets(source, packets)


def make_still_scene():
    scene = demo_scene(SIZE)
    scene.camera, scene.layers = track(np.zeros(6)), scene.layers[:2]
    return scene


def test_python_api_corrects_a_recording(recording, ground_truths):
    frames, outputs = list(open_recording(recording).read_frames()), list(unjello.correct(recording))
    assert [output.stamp_us for output in outputs] == [frame.stamp_us + 250 + 13_000 for frame in frames]
    input_db, output_db = (compute_mean_psnr([f.image for f in part], ground_truths) for part in (frames, outputs))
    assert output_db > input_db + 9


def test_trusted_mask_excludes_the_pixels_with_the_largest_error(recording, ground_truths):
    outputs = list(unjello.correct(recording, trusted=True, use_next_frame=False))
    masks = np.array([output.trusted for output in outputs])
    errors = np.abs(np.subtract([output.image for output in outputs], ground_truths, dtype=float)).mean(3)
    assert 0.8 < masks.mean() < 1
    assert errors[~masks].mean() > 2 * errors[masks].mean()


@pytest.mark.parametrize("direction", ["down", "up", "left", "right"])
def test_any_readout_direction_is_corrected_and_its_flow_gives_the_output(backend, direction):
    source, ground_truths = simulate_source(
        demo_scene(SIZE), FrameCamera(Shutter(26_000, direction)), EventCamera(SIZE)
    )
    assert compute_gain_db(source, ground_truths, backend) > 7
    result = next(correct_source(source, source.rig, backend))
    frame, flags = result.request.frame.image, cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP
    warped = cv2.remap(frame, result.get_flow(), None, flags, borderMode=cv2.BORDER_REPLICATE)
    assert cv2.PSNR(warped, ground_truths[0]) > cv2.PSNR(frame, ground_truths[0]) + 4


def test_misalignment_since_calibration_costs_little(backend):
    source, ground_truths = simulate_demo()
    corners = np.add(Alignment.from_equal_field_of_view(SIZE, SIZE).corners, (4, -2))
    rig = replace(source.rig, alignment=Alignment(tuple(map(tuple, corners.tolist()))))
    assert compute_gain_db(source, ground_truths, backend, rig) > compute_gain_db(source, ground_truths, backend) - 1.5


def test_next_frame_improves_the_output_but_is_optional(recording, ground_truths, backend):
    source = open_recording(recording)
    gains_db = [compute_gain_db(source, ground_truths, backend, use_next_frame=flag) for flag in (True, False)]
    assert gains_db[0] > gains_db[1] > 7


def test_single_frame_is_corrected(backend):
    event_camera = EventCamera(SIZE, on_threshold=0.2, off_threshold=0.2)
    assert compute_gain_db(*simulate_source(demo_scene(SIZE), CAMERA, event_camera, 1), backend) > 7


@pytest.mark.parametrize("at", [0, 1])
def test_any_instant_of_the_readout_is_corrected(backend, at):
    (source, _), scene = simulate_demo(), demo_scene(SIZE)
    times_us = [CAMERA.shutter.compute_target_time_us(frame, at) for frame in source.frame_list]
    assert (
        compute_gain_db(source, [CAMERA.get_ground_truth(scene, time_us) for time_us in times_us], backend, at=at) > 7
    )


def test_long_exposure_is_deblurred(backend):
    camera = FrameCamera(Shutter(0), exposure_us=20_000)
    assert compute_gain_db(*simulate_source(demo_scene(SIZE), camera, EventCamera(SIZE)), backend) > 4


def test_smaller_mirrored_sensor_on_another_clock_beats_frames_alone(backend):
    alignment = Alignment(((325.0, -4.0), (-3.0, -6.0), (-6.0, 196.0), (322.0, 199.0)))
    source, ground_truths = simulate_source(demo_scene(SIZE), CAMERA, EventCamera((200, 130), alignment))
    for packet in source.packets:
        packet["t"] += 7_000_000
    gain_db = compute_gain_db(source, ground_truths, backend, replace(source.rig, offset_us=7_000_000))
    assert gain_db > compute_gain_db(replace_packets(source, []), ground_truths, backend) + 2


@pytest.mark.parametrize("gap_us", [(2000, 9000), (5000, 15_000)])
def test_gap_in_the_events_beats_frames_alone(backend, gap_us):
    source, ground_truths = simulate_demo()
    packets = slice_events(source.packets, -np.inf, gap_us[0]) + slice_events(source.packets, gap_us[1], np.inf)
    results = (list(correct_source(replace_packets(source, p), source.rig, backend))[1] for p in (packets, []))
    gap_db, frames_only_db = (cv2.PSNR(result.output.image, ground_truths[1]) for result in results)
    assert gap_db > frames_only_db + 2


@pytest.mark.parametrize("fault", ["missing", "unrelated"])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_bad_events_never_give_an_output_worse_than_the_input(backend, fault, frame_count):
    source, ground_truths = simulate_demo(frame_count)
    source = replace_packets(source, []) if fault == "missing" else scramble_events(source)
    assert compute_gain_db(source, ground_truths, backend) > -0.1


def test_frame_that_disagrees_as_a_whole_has_no_agreement_anywhere():
    signal, residual = np.full((2, 10, 10), 5000.0)
    residual[:, 2:] = 0
    assert convert_to_agreement(residual, signal).mean(0).tolist() == [0] * 2 + [1] * 8
    residual[:, :6] = 5000
    assert not convert_to_agreement(residual, signal).any()


def test_events_that_contradict_the_frames_clear_the_trusted_mask(backend):
    source = scramble_events(simulate_demo()[0])
    assert list(correct_source(source, source.rig, backend))[1].get_trusted_mask().mean() < 0.25


def test_still_scene_is_unchanged(backend):
    event_camera = EventCamera(SIZE, noise_hz=2, hot_pixels=20)
    assert compute_gain_db(*simulate_source(make_still_scene(), CAMERA, event_camera), backend) > -0.5


def test_mains_flicker_below_the_contrast_threshold_is_removed(backend):
    scene, event_camera = make_still_scene(), EventCamera(SIZE, on_threshold=0.4, off_threshold=0.4)
    scene.layers, scene.light = scene.layers[:1], track([-0.2], oscillations=[(100, 0.12, 0)])
    assert compute_gain_db(*simulate_source(scene, CAMERA, event_camera), backend) > 6


def test_brightness_change_without_events_is_interpolated_over_time(backend):
    source, _ = simulate_source(make_still_scene(), FrameCamera(Shutter(0)), EventCamera(SIZE, noise_hz=1), 2)
    frames = [
        replace(f, image=cv2.convertScaleAbs(f.image, alpha=gain))
        for f, gain in zip(source.frame_list, (0.6, 0.8), strict=True)
    ]
    source = make_memory_source(frames, source.packets, SIZE, source.rig)
    means = [
        result.output.image.mean() for result in correct_source(source, source.rig, backend, OutputSchedule(fps=120.01))
    ]
    np.testing.assert_allclose(means, np.linspace(frames[0].image.mean(), frames[1].image.mean(), 5), atol=3)


@pytest.mark.parametrize("size", [(2, 2), (33, 17), (1000, 40)])
@pytest.mark.parametrize("epipole", [None, (0.6, 0.8, 0.1)])
def test_any_frame_size_is_kept_and_a_uniform_image_stays_uniform(backend, size, epipole):
    frames = [Frame(np.full(size[::-1], 100, np.uint8), timestamp_us, 9000) for timestamp_us in (0, 30_000)]
    packets = [make_events(np.array([20_000, 20_001]), 1, 1, np.array([0, 1]))] if epipole else []
    for result in correct_source(
        make_memory_source(frames, packets, size), Rig(CAMERA.shutter, epipole=epipole), backend
    ):
        assert result.output.size == result.get_trusted_mask().shape[::-1] == size
        assert np.abs(result.output.image.astype(int) - 100).max() <= 2


def test_real_events_predict_a_held_out_frame_better_than_a_blend(real_recordings, backend):
    real = open_recording(real_recordings / "davis346_room.aedat4")
    first, held_out, last = real.read_frames()
    source = make_memory_source([first, last], list(real.read_events()), real.event_size)
    schedule = OutputSchedule(times_us=[Shutter(0).compute_target_time_us(held_out)])
    (result,) = correct_source(source, Rig(Shutter(0)), backend, schedule)
    blend = cv2.addWeighted(first.image, 0.5, last.image, 0.5, 0)
    assert cv2.PSNR(result.output.image, held_out.image) > cv2.PSNR(blend, held_out.image) + 1
