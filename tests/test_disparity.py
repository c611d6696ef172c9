"""Side-by-side rigs: rectification, the disparity estimate, registration, and the corrected image."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from helpers import compute_gain_db, make_memory_source, make_random_events, simulate_source
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.alignment import Alignment
from unjello.core.disparity import Disparity
from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig, compute_epipolar_directions, normalize_epipole
from unjello.core.shutter import Shutter
from unjello.estimation.disparity import estimate_disparity
from unjello.estimation.measurement import Changes
from unjello.ops.cpu.registration import EventRegistration, get_static_map, make_cell_centers, register_events
from unjello.ops.rectification import get_rectification
from unjello.pipeline.correction import OutputSchedule, correct_source
from unjello.simulator import textures
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import track
from unjello.simulator.scene import NO_BASELINE, Layer, Scene

SIZE = (320, 192)
CAMERA = FrameCamera(Shutter(26_000))
HORIZONTAL, OBLIQUE = (-40.0, 3.0, 8.0), (14.0, 27.0, 0.0)


def make_scene():
    """A wall and a near board, seen by an oscillating camera."""
    rng = np.random.default_rng(1)
    wall, board = (textures.to_texture(textures.plain_surface(rng, size, ())) for size in ((480, 320), (130, 110)))
    layers = [Layer(wall, track(np.zeros(4)), (0.2, 0, 0)), Layer(board, track([30, 10, 0, 0]), (1, 0, 0))]
    oscillation = 6, np.array([12, 3, 0.02, 0, 0, 0]), np.array([4, 7, 0, 0, 0, 0])
    return Scene(SIZE, layers, track(np.zeros(6), oscillations=[oscillation]), track([-0.1]))


@cache
def simulate_rig(baseline_px):
    alignment = Alignment.from_equal_field_of_view(SIZE, (280, 168))
    source, ground_truths = simulate_source(make_scene(), CAMERA, EventCamera((280, 168), alignment, baseline_px))
    rig = replace(source.rig, epipole=normalize_epipole(np.array(baseline_px)) if any(baseline_px) else None)
    return make_memory_source(source.frame_list, source.packets, source.event_size, rig), ground_truths


def make_texture(rng, size):
    return cv2.GaussianBlur(rng.normal(0, 1.5, size[::-1]).astype(np.float32), None, 1.2)


@given(st.floats(0, 2 * np.pi), st.floats(-0.6, 0.6))
def test_rectified_rows_follow_the_epipolar_lines(angle, forward):
    epipole = np.cos(angle), np.sin(angle), forward
    rectification = get_rectification(epipole, get_static_map(None, (96, 64), (96, 64)))
    expected = compute_epipolar_directions(epipole, make_cell_centers(rectification.field_size, (96, 64)), (96, 64))
    expected /= (expected @ epipole[:2])[..., None]
    np.testing.assert_allclose(rectification.directions, expected, atol=1e-4)


@pytest.mark.parametrize(("angle", "disparity_px"), [(0, 46), (0.4, -13.4), (np.pi / 2, 7.3), (2.5, -30)])
def test_uniform_disparity_is_found_to_a_fraction_of_a_pixel(angle, disparity_px):
    direction, frames = np.array([np.cos(angle), np.sin(angle)]), make_texture(np.random.default_rng(0), (160, 96))
    events = cv2.warpAffine(frames * 0.8, np.column_stack([np.eye(2), direction * disparity_px / 2]), (160, 96))
    rectification = get_rectification((*direction, 0), get_static_map(None, SIZE, SIZE))
    disparity = estimate_disparity(Changes(frames, events), rectification, SIZE, None)
    assert np.median(np.linalg.norm(disparity.offset_px - direction * disparity_px, axis=2)) < 0.2
    assert np.median(disparity.confidence) > 0.9


def test_disparity_is_held_through_a_still_interval():
    rng, rectification = np.random.default_rng(0), get_rectification((1, 0, 0), get_static_map(None, SIZE, SIZE))
    frames = make_texture(rng, (160, 96))
    events = np.roll(frames, 2, 1)
    events[30:70, 70:110] = frames[30:70, 60:100]
    held = measured = estimate_disparity(Changes(frames, events), rectification, SIZE, None)
    for _ in range(20):
        noise = rng.normal(0, 0.01, frames.shape).astype(np.float32)
        held = estimate_disparity(Changes(noise, np.zeros_like(noise)), rectification, SIZE, held)
    assert measured.disparity_px[[2, 12], 19] == pytest.approx([4, 20], abs=0.3)
    assert np.mean(np.abs(held.disparity_px - measured.disparity_px) < 0.1) > 0.95
    assert np.median(held.confidence) > 0.9


@given(st.integers(0, 2**32), st.integers(-9, 9), st.integers(-9, 9))
def test_registration_moves_events_and_their_row_times_by_the_disparity(seed, dx, dy):
    frame, ones = Frame(np.zeros((48, 64), np.uint8), 0), np.ones((6, 8), np.float32)
    request = CorrectionRequest(Rig(Shutter(47_000)), frame, None, None, 0, (64, 48))
    disparity = Disparity(ones[..., None] * np.float32([dx, dy]), ones, ones, ones * 0)
    events = make_random_events(np.random.default_rng(seed), 200, (64, 48), 0, 1000)
    expected = [(t, x - dx, y - dy, on) for t, x, y, on in events.tolist() if 0 <= x - dx < 64 and 0 <= y - dy < 48]
    assert register_events([events], request, disparity)[0].tolist() == expected
    registration = EventRegistration(request, disparity)
    assert registration.row_delay_us[20, 30] == pytest.approx((20 - dy) * 1000, abs=1)
    assert registration.sensor_positions[20, 30] == pytest.approx([30 + dx, 20 + dy], abs=0.01)


@pytest.mark.parametrize("baseline_px", [HORIZONTAL, OBLIQUE])
def test_disparity_of_a_simulated_rig_matches_the_true_disparity(backend, baseline_px):
    source, _ = simulate_rig(baseline_px)
    result = list(correct_source(source, source.rig, backend))[1]
    expected = make_scene().compute_disparity(result.output.stamp_us / 1e6, baseline_px).permute(1, 2, 0).numpy()
    disparity = result.get_disparity()
    errors = np.linalg.norm(disparity.offset_px - expected, axis=2)
    assert np.median(errors) < 0.5
    assert np.median(errors[np.linalg.norm(expected, axis=2) > 20]) < 1  # on the board


@pytest.mark.parametrize("baseline_px", [HORIZONTAL, OBLIQUE])
@pytest.mark.parametrize("has_epipole", [True, False])
def test_side_by_side_rig_keeps_most_of_a_beam_splitters_gain(backend, baseline_px, has_epipole):
    source, ground_truths = simulate_rig(baseline_px)
    rig = source.rig if has_epipole else replace(source.rig, epipole=None)
    assert compute_gain_db(source, ground_truths, backend, rig) > 0.6 * compute_gain_db(
        *simulate_rig(NO_BASELINE), backend
    )


def test_beam_splitter_rig_estimates_no_disparity(backend):
    source, _ = simulate_rig(NO_BASELINE)
    assert [result.get_disparity() for result in correct_source(source, source.rig, backend)] == [None] * 3


def test_slow_motion_of_a_side_by_side_rig_matches_the_ground_truth(backend):
    (source, _), scene = simulate_rig(HORIZONTAL), make_scene()
    for result in correct_source(source, source.rig, backend, OutputSchedule(fps=70)):
        ground_truth = CAMERA.get_ground_truth(scene, result.output.stamp_us)
        assert cv2.PSNR(result.output.image, ground_truth) > cv2.PSNR(result.request.frame.image, ground_truth) + 5
