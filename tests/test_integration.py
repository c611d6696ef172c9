from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_blank_frames, make_random_events, simulate_source
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.events import make_events, slice_events
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.row_timing import RowTiming
from unjello.core.sensor_model import EventSensorModel
from unjello.core.shutter import Shutter
from unjello.estimation.sensor_fit import fit_sensor_model
from unjello.ops.cpu.bands import use_idle_cores
from unjello.ops.cpu.integration import FROM_FRAME, FROM_NEIGHBOR, LOG_INTENSITY_UNIT, EventResponse, integrate_events
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.event_gaps import find_event_gaps
from unjello.pipeline.synchronizer import synchronize
from unjello.simulator.demo_scene import demo_scene
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import track

TARGET_US = 1_798_000_000_000_000
SIZE = (256, 160)


def compute_log_intensity(events, time_us, max_ramp_us):
    """Return one pixel's log intensity by a direct sum."""
    log_intensity, last_us, last_on = 0, -np.inf, None
    for t, on in zip((events["t"] - TARGET_US).tolist(), events["on"], strict=True):
        ramp_us = min((t - last_us) * (1 if on == last_on else 0.45), max_ramp_us) + 1e-6
        log_intensity += (0.3 if on else -0.2) * np.clip(1 + (time_us - t) / ramp_us, 0, 1)
        last_us, last_on = t, on
    return log_intensity


@given(st.integers(0, 2**32), st.integers(-25_000, 5000), st.integers(1, 9))
def test_kernel_matches_a_direct_sum(seed, first_us, packet_count):
    timing, row_delay_us = RowTiming(first_us, 20_000, 0, 32_000, -33_000, 32_000), np.linspace(0, 20_000, 5)[:, None]
    events = make_random_events(np.random.default_rng(seed), 400, (4, 5), TARGET_US - 70_000, TARGET_US + 70_000)
    sums = (
        integrate_events(
            np.array_split(events, packet_count), (4, 5), row_delay_us, TARGET_US, timing, EventResponse(0.3, 0.2, 0)
        )
        * LOG_INTENSITY_UNIT
    )
    (events,) = slice_events([events], *(TARGET_US + end for end in timing.get_event_window_us()))
    errors = []
    for y, x in np.ndindex(5, 4):
        pixel_events, row_us = events[(events["x"] == x) & (events["y"] == y)], first_us + row_delay_us[y, 0]
        for channel, start_us in (
            (FROM_FRAME, row_us),
            (FROM_NEIGHBOR, row_us + (32_000 if row_us < 0 else -33_000)),
        ):
            errors.append(
                abs(
                    sums[y, x, channel]
                    - compute_log_intensity(pixel_events, 0, 4000)
                    + compute_log_intensity(pixel_events, start_us, 4000)
                )
            )
    assert np.quantile(errors, 0.9) < 0.01  # the kernel's clock ticks every few microseconds


def test_constant_rate_of_change_is_integrated_without_lag():
    times = TARGET_US + np.arange(-60_000, 60_000, 3000) + 700
    events, timing = make_events(times, 0, 0, 1), RowTiming(-10_000, 0, 4000, 0, 0, 30_000)
    pixel = integrate_events([events], (2, 2), np.zeros((1, 1)), TARGET_US, timing, EventResponse(0.3, 0.3, 0))[0, 0]
    assert pixel[FROM_FRAME] * LOG_INTENSITY_UNIT == pytest.approx(1, abs=0.02)


def fit_to_scene(scene, event_camera, late_us=0):
    source, _ = simulate_source(scene, FrameCamera(Shutter(20_000)), event_camera)
    for packet in source.packets:
        packet["t"] += late_us
    return fit_sensor_model(EventRegistration(list(synchronize(source, source.rig))[1]), EventSensorModel())


@pytest.mark.parametrize(("on_threshold", "off_threshold"), [(0.15, 0.15), (0.35, 0.18)])
def test_sensor_fit_finds_thresholds_latency_and_hot_pixels(on_threshold, off_threshold):
    camera = EventCamera(SIZE, on_threshold=on_threshold, off_threshold=off_threshold, hot_pixels=20)
    sensor, late = (fit_to_scene(demo_scene(SIZE), camera, late_us) for late_us in (0, 3300))
    assert sensor.on_threshold / sensor.off_threshold == pytest.approx(on_threshold / off_threshold, rel=0.1)
    assert 1 <= sensor.on_threshold / on_threshold <= 1.3  # it also covers hysteresis and the refractory period
    assert -200 < sensor.latency_us < 700  # coarse thresholds are themselves a lag
    assert late.latency_us - sensor.latency_us == pytest.approx(3300, abs=200)
    assert 8 <= len(sensor.hot) <= 22


def test_sensor_fit_keeps_its_defaults_on_a_still_scene():
    scene = demo_scene(SIZE)
    scene.camera, scene.layers = track(np.zeros(6)), scene.layers[:1]
    sensor = fit_to_scene(scene, EventCamera(SIZE, noise_hz=5))
    assert (sensor.on_threshold, sensor.r_squared) == (EventSensorModel().on_threshold, 0)


@pytest.mark.parametrize("gamma_ratio", [1, 0.45])
def test_long_exposure_averages_intensity_and_not_its_log(gamma_ratio):
    times_us = np.arange(-9900, 10_000, 2000)  # a rise of 3 over the exposure
    events, timing = make_events(TARGET_US + times_us, 0, 0, 1), RowTiming(0, 0, 20_000, 0, 0, 30_000)
    plain, corrected = (
        integrate_events([events], (2, 2), np.zeros((1, 1)), TARGET_US, timing, EventResponse(0.3, 0.3, 0, ratio))[0, 0]
        for ratio in (0, gamma_ratio)
    )
    expected = np.log(np.exp(np.linspace(-1.5, 1.5, 999) * gamma_ratio).mean()) / gamma_ratio
    assert (plain - corrected) * LOG_INTENSITY_UNIT == pytest.approx([expected] * 2, abs=0.06)


@given(st.integers(0, 2**32), st.integers(-25_000, 15_000), st.integers(2000, 12_000))
def test_gap_is_found_at_its_exact_times_and_a_steady_stream_has_none(seed, start_us, length_us):
    frames = make_blank_frames([TARGET_US - 10_000 + index * 33_000 for index in (-1, 0, 1)])
    events = make_random_events(np.random.default_rng(seed), 400_000, (64, 48), TARGET_US - 50_000, TARGET_US + 50_000)
    request = CorrectionRequest(Rig(Shutter(20_000)), frames[1], frames[0], frames[2], TARGET_US, (64, 48), [events])
    assert len(find_event_gaps(request, 0)) == 0
    gap_us = TARGET_US + start_us, TARGET_US + start_us + length_us
    request = replace(request, packets=slice_events([events], 0, gap_us[0]) + slice_events([events], gap_us[1], np.inf))
    np.testing.assert_allclose(find_event_gaps(request, 0) * 33_000, [[start_us, start_us + length_us]], atol=10)


def test_sensor_fit_ignores_the_rows_that_a_gap_affects():
    source, _ = simulate_source(demo_scene(SIZE), FrameCamera(Shutter(20_000)), EventCamera(SIZE))
    request = list(synchronize(source, source.rig))[1]
    start_us, end_us = request.target_us + 15_000, request.target_us + 25_000
    packets = slice_events(request.packets, -np.inf, start_us) + slice_events(request.packets, end_us, np.inf)
    expected, actual = (
        fit_sensor_model(EventRegistration(candidate), EventSensorModel())
        for candidate in (request, replace(request, packets=packets))
    )
    assert 0.3 < actual.on_threshold < 1.03 * expected.on_threshold  # lost events would raise it
    assert actual.r_squared > expected.r_squared - 0.05


@pytest.mark.parametrize("delay_shape", [(301, 1), (1, 40), (301, 40)])
def test_integration_in_bands_matches_one_pass(delay_shape):
    events = make_random_events(np.random.default_rng(0), 200_000, (40, 301), TARGET_US - 70_000, TARGET_US + 70_000)
    delays_us = np.linspace(0, 20_000, np.prod(delay_shape)).reshape(delay_shape)
    timing = RowTiming(-9000, 20_000, 8000, 32_000, -33_000, 32_000)
    arguments = [events], (40, 301), delays_us, TARGET_US, timing, EventResponse(0.3, 0.2, 0, 1)
    with ThreadPoolExecutor(1) as executor, use_idle_cores(executor, lambda: 2):
        actual = integrate_events(*arguments)
    assert np.abs(actual - integrate_events(*arguments)).mean() * LOG_INTENSITY_UNIT < 1e-4
