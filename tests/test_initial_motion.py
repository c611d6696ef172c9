"""The initial motion against analytic motion fields. Positions are complex numbers, from the image's center."""

import cv2
import numpy as np
import pytest

from unjello.core.row_timing import NormalizedTiming
from unjello.ops.cpu.initial_motion import estimate_frame_motion, estimate_initial_motion

WIDTH, HEIGHT = 320, 184
POSITIONS = np.add.outer(1j * (np.arange(HEIGHT) + 0.5 - HEIGHT / 2), np.arange(WIDTH) + 0.5 - WIDTH / 2)
CELLS = POSITIONS[1::4, 1::4] + 0.5 + 0.5j
GLOBAL_SHUTTER = np.float32([0, 0, -1, -1, 0])


def make_texture(seed):
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.normal(size=(n, n)), (768, 768), interpolation=cv2.INTER_CUBIC) for n in (16, 32, 64, 192)
    ]
    return (128 + 24 * sum(octaves)).clip(0, 255).astype(np.uint8)


def render(texture, positions):
    return cv2.remap(texture, np.float32(positions.real + 384), np.float32(positions.imag + 384), cv2.INTER_LINEAR)


def to_complex(field):
    return field[0] + 1j * field[1]


def estimate_velocity(uses_events, frame, neighbor):
    frames = np.stack([frame, neighbor, neighbor])
    motion = (
        estimate_initial_motion(frame, frames, GLOBAL_SHUTTER)
        if uses_events
        else estimate_frame_motion(frames, GLOBAL_SHUTTER)
    )
    return to_complex(motion[2:4])


@pytest.mark.parametrize("uses_events", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_velocity_reaches_a_third_of_the_frame_with_rotation_and_zoom(uses_events, seed):
    rng, angle, texture = np.random.default_rng(seed), seed * np.pi / 4, make_texture(seed)
    shift = (np.cos(angle) * WIDTH + 1j * np.sin(angle) * HEIGHT) / 3
    similarity = np.exp(rng.uniform(-0.1, 0.1) + 1j * rng.uniform(-0.15, 0.15))
    velocity = estimate_velocity(
        uses_events, render(texture, POSITIONS), render(texture, (POSITIONS - shift) / similarity)
    )
    errors_px = np.abs(velocity + (CELLS * similarity + shift - CELLS))
    assert np.median(errors_px) < 0.7
    assert np.percentile(errors_px, 95) < 4  # a third of the cells leave the view, and are extrapolated


@pytest.mark.parametrize("uses_events", [True, False])
@pytest.mark.parametrize("shift", [45, -40 + 8j])
def test_near_object_keeps_its_own_velocity_over_a_slow_background(uses_events, shift):
    def is_inside(positions, margin_px=0):
        return (np.abs(positions.real) < 55 + margin_px) & (np.abs(positions.imag) < 50 + margin_px)

    frame, neighbor = (
        np.where(is_inside(moved), render(make_texture(1), moved), render(make_texture(2), background))
        for moved, background in ((POSITIONS, POSITIONS), (POSITIONS - shift, POSITIONS - 2))
    )
    velocity = estimate_velocity(uses_events, frame, neighbor)
    assert np.mean(np.abs(velocity + shift)[is_inside(CELLS, -12)] < 1) > 0.9
    assert np.mean(np.abs(velocity + 2)[~is_inside(CELLS, 12) & ~is_inside(CELLS - shift, 12)] < 1) > 0.9


@pytest.mark.parametrize("uses_events", [True, False])
def test_repeated_structure_is_not_matched_one_period_away(uses_events):
    texture, is_band = make_texture(3), np.abs(POSITIONS.imag) < 36
    repeated = np.tile(texture[:, :48], 16)
    frame, neighbor = (
        np.where(is_band, render(repeated, POSITIONS - shift), render(texture, POSITIONS)) for shift in (0, 6)
    )
    assert np.mean(np.abs(estimate_velocity(uses_events, frame, neighbor) + 6)[np.abs(CELLS.imag) < 24] < 1) > 0.95


@pytest.mark.parametrize("true_velocity", [20 + 45j, -30 - 50j])
@pytest.mark.parametrize("direction", [1, -1])
def test_velocity_times_row_time_is_the_flow_under_fast_vertical_motion(true_velocity, direction):
    timing, texture = np.float32([-0.4 * direction, 0.4 * direction, 1, -1, 0]), make_texture(4)
    times = NormalizedTiming(*timing).get_rows(HEIGHT).time[:, None]
    frames = np.stack([render(texture, POSITIONS - true_velocity * (times + gap)) for gap in (0, 1, -1)])
    # The frame shows a point at the row whose own time it reaches.
    cell_times = NormalizedTiming(*timing).get_rows(HEIGHT // 4).time[:, None]
    expected = true_velocity * cell_times / (1 - true_velocity.imag * (timing[1] - timing[0]) / HEIGHT)
    with_events = estimate_initial_motion(render(texture, POSITIONS), frames, timing)
    frames_only = estimate_frame_motion(frames, timing)
    is_in_frame = np.abs((CELLS + expected).imag) < HEIGHT / 2 - 8
    assert np.percentile(np.abs(to_complex(with_events[:2]) - expected)[is_in_frame], 90) < 1
    # The velocity also holds for the rows that have left the view.
    assert np.percentile(np.abs(to_complex(with_events[2:4]) * cell_times - expected), 95) < 0.3
    flow = to_complex(frames_only[:2]) + to_complex(frames_only[2:4]) * cell_times
    assert np.percentile(np.abs(flow - expected), 95) < 0.3


def test_acceleration_flow_completes_a_parabolic_path():
    timing, texture = np.float32([-0.4, 0.4, 1, -1, 0]), make_texture(5)
    times, cell_times = (NormalizedTiming(*timing).get_rows(count).time[:, None] for count in (HEIGHT, HEIGHT // 4))
    frames = np.stack([render(texture, POSITIONS - 15 * (times + gap) - 8 * (times + gap) ** 2) for gap in (0, 1, -1)])
    motion = estimate_frame_motion(frames, timing)
    assert np.percentile(np.abs(motion[0] + motion[2] * cell_times - 15 * cell_times - 8 * cell_times**2), 90) < 0.2


@pytest.mark.parametrize(("gaps", "frequency"), [((1, -1), 1.5), ((1, -1), 2.5), ((-1, -1), 0.5)])
def test_frame_motion_follows_a_camera_path_that_is_no_parabola_or_line(gaps, frequency):
    def get_position(time):
        return 6 * time + 12 / frequency * (np.sin(frequency * time + 0.7) - np.sin(0.7))

    timing, texture = np.float32([-0.4, 0.4, *gaps, 0]), make_texture(5)
    times, cell_times = (NormalizedTiming(*timing).get_rows(count).time[:, None] for count in (HEIGHT, HEIGHT // 4))
    frames = np.stack([render(texture, POSITIONS - get_position(times + gap)) for gap in (0, *gaps)])
    motion, nodes = estimate_frame_motion(frames, timing), np.unique([0, *gaps])
    polynomial_error = np.mean(
        [abs(np.polyfit(t + nodes, get_position(t + nodes), len(nodes) - 1)[-1]) for t in cell_times[:, 0]]
    )
    assert np.abs(motion[0] + motion[2] * cell_times - get_position(cell_times)).mean() < polynomial_error / 2


@pytest.mark.parametrize("shape", [(16, 16), (16, 400), (200, 16), (40, 56)])
@pytest.mark.parametrize("contrast", [1, 256])
def test_single_frame_has_no_velocity_at_any_size_or_contrast(shape, contrast):
    frame, timing = (
        np.random.default_rng(0).integers(contrast, size=shape, dtype=np.uint8),
        np.float32([-0.4, 0.4, 0, 0, 0]),
    )
    frames = np.stack([frame] * 3)
    for motion in (estimate_initial_motion(frame, frames, timing), estimate_frame_motion(frames, timing)):
        assert (motion.shape, motion.dtype) == ((6, shape[0] // 4, shape[1] // 4), np.float32)
        assert not motion[2:4].any()
        assert np.abs(motion).max() < 0.1
