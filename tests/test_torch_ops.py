"""Each torch operation against its CPU twin. They also run on a GPU server, with `pytest --noconftest`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from gpu_input import PERIOD_US, simulate_loop

from unjello.core.events import EVENT_DTYPE, make_events, slice_events
from unjello.core.frames import Frame
from unjello.core.row_timing import NormalizedTiming, Rows
from unjello.core.sensor_model import EventSensorModel
from unjello.core.shutter import Shutter
from unjello.estimation import contradiction, measurement
from unjello.estimation.disparity import estimate_disparity
from unjello.estimation.observation import Observation
from unjello.model.backends.device import measurement as device_measurement
from unjello.model.backends.device import ring_buffers
from unjello.model.backends.device.streams import Stream
from unjello.model.backends.device.worker import DeviceWorker
from unjello.model.encoding import FRAME, encode_request
from unjello.ops.cpu import initial_motion, intensity, plane_sweep
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.cpu.voxels import compute_voxel_span, make_voxel_grid
from unjello.ops.initial_motion import compute_event_motion, compute_frame_motion
from unjello.ops.rectification import get_rectification
from unjello.ops.resampling import downsample_plane
from unjello.ops.torch import intensity as torch_intensity
from unjello.ops.torch import plane_sweep as torch_plane_sweep
from unjello.ops.torch.events import make_stamp
from unjello.ops.torch.patch_matching import TorchMotionKernels
from unjello.ops.torch.registration import DeviceRegistration
from unjello.ops.torch.resampling import downsample_planes

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
MODEL = EventSensorModel(0.3, 0.28, 0.02, latency_us=300.5, hot=np.array([[3, 5]]))


@cache
def get_side_by_side_requests():
    return simulate_loop((192, 128), frame_count=4, side_by_side_size=(160, 112)).make_requests(4)


@pytest.fixture
def correction_request():
    return get_side_by_side_requests()[1]


@pytest.fixture
def observation(correction_request):
    return Observation(correction_request, MODEL, correction_request.rig.epipole, None)


def upload(array):
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device=DEVICE)


def assert_mostly_close(actual, expected, tolerance, fraction=1.0):
    errors = np.abs(actual.cpu().numpy() - expected)
    assert actual.shape == expected.shape
    assert np.mean(errors <= tolerance) >= fraction, np.percentile(errors, [50, 90, 99, 100])


def change_shutter(request, direction="down", exposure_us=500):
    frames = {name: getattr(request, name) for name in ("previous_frame", "frame", "next_frame")}
    frames = {name: frame and replace(frame, exposure_us=exposure_us) for name, frame in frames.items()}
    return replace(request, rig=replace(request.rig, shutter=Shutter(26_000, direction)), **frames)


@pytest.mark.parametrize(
    ("direction", "exposure_us", "model_changes", "is_single_frame"),
    [
        ("down", 500, {}, False),
        ("left", 500, {"refractory_period_us": 400, "smoothing_gain": 0.5}, False),
        ("up", 15_000, {"gamma_ratio": 0.7}, False),
        ("down", 15_000, {}, True),
    ],
)
def test_integration_matches_cpu(correction_request, direction, exposure_us, model_changes, is_single_frame):
    request = (
        replace(correction_request, previous_frame=None, next_frame=None) if is_single_frame else correction_request
    )
    request, model = change_shutter(request, direction, exposure_us), replace(MODEL, **model_changes)
    expected = measurement.integrate_request(EventRegistration(request), model).transpose(2, 0, 1)
    actual = DeviceWorker(DEVICE).measure(request, model, None, None).wait().sums
    assert expected.std() > 50
    assert_mostly_close(actual, expected, 8, 0.99)  # one event is about 150


def test_voxel_grid_matches_cpu(correction_request):
    request, model = correction_request, replace(MODEL, hot=EventSensorModel().hot)
    span_us = compute_voxel_span(request.timing).astype(float) * request.timing.period_us
    start_us, end_us = request.event_target_us + model.latency_us + span_us
    expected = make_voxel_grid(request.packets, request.event_size, start_us, end_us, (0.3, 0.28))
    assert_mostly_close(DeviceWorker(DEVICE).make_voxels(request, model).wait(), expected.transpose(2, 0, 1), 1e-4)


@pytest.mark.parametrize("direction", ["down", "right"])
def test_registration_matches_cpu(observation, direction):
    disparity = observation.get_disparity()
    expected = EventRegistration(change_shutter(observation.request, direction), disparity)
    actual = DeviceRegistration(expected.static_map, True, direction == "right", DEVICE)
    offset_px = upload(disparity.offset_px.transpose(2, 0, 1))
    positions = actual.compute_sensor_positions(offset_px)
    assert_mostly_close(actual.compute_row_positions(offset_px) * 26_000, expected.row_delay_us, 13)  # 0.1 px
    assert_mostly_close(positions, expected.sensor_positions.transpose(2, 0, 1), 0.02)
    assert_mostly_close(actual.compute_view_mask(positions, (24, 16))[0], expected.compute_view_mask((24, 16)), 0.01)


@pytest.mark.parametrize(("shape", "size"), [((64, 96), (48, 32)), ((131, 203), (48, 32)), ((20, 20), (16, 16))])
def test_downsampling_matches_cpu(shape, size):
    plane = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert_mostly_close(downsample_planes(upload(plane[None]), size)[0], downsample_plane(plane, size), 1)


@pytest.mark.parametrize(
    "timing", [(-0.4, 0.4, 1, -1), (0.4, -0.4, -1, -1), (-0.9, -0.2, 1, -1), (0.3, 0.3, 1, -1), (-0.4, 0.4, 0, 0)]
)
@pytest.mark.parametrize("flicker_hz", [0, 100, 120])
def test_row_offsets_match_cpu(timing, flicker_hz):
    rows, period_us = NormalizedTiming(*np.float32([*timing, 0])).get_rows(101), 37_000
    phases = 2 * np.pi * flicker_hz * period_us / 1e6 * np.stack([rows.time, rows.time + rows.gap]) + 1
    residuals = (
        0.1 * np.diff(np.sin(phases), axis=0)[0] + 0.05 * rows.gap + np.random.default_rng(0).normal(0, 0.005, 101)
    )
    device_rows = Rows(upload(rows.time), upload(rows.is_early) > 0, upload(rows.gap))
    actual = torch_intensity.fit_row_offsets(upload(residuals), device_rows, upload([period_us]))
    assert_mostly_close(actual, intensity.fit_row_offsets(residuals, rows, period_us), 1e-3)


def test_intensity_estimate_matches_cpu(observation):
    request, registration = observation.request, observation.get_registration()
    expected, sources = measurement.estimate_request_intensity(registration, observation.get_sums(), MODEL)
    rows, sums = request.normalized_timing.get_rows(128), registration.remap_sums(observation.get_sums())
    neighbor = np.where(rows.is_early[:, None], *(frame.grey for frame in request.neighbor_frames))
    actual = torch_intensity.estimate_intensity(
        upload(sums.transpose(2, 0, 1)),
        upload([request.frame.grey, neighbor]),
        Rows(upload(rows.time), upload(rows.is_early) > 0, upload(rows.gap)),
        upload([request.timing.period_us]),
        type(sources)(*map(upload, sources)),
        torch_intensity.ToneTables(*map(upload, intensity.make_tone_tables(MODEL.log_offset))),
    )
    assert_mostly_close(actual, expected, 1, 0.999)


def test_agreement_matches_cpu():
    rng = np.random.default_rng(0)
    planes, mask = rng.integers(256, size=(4, 64, 96), dtype=np.uint8), rng.random((16, 24), np.float32)
    planes[3], planes[1, :, :73] = planes[2], 128  # still frames, which the events on the right contradict
    expected = contradiction.compute_agreement(*planes, mask)
    assert np.ptp(expected) > 0.5
    assert_mostly_close(device_measurement.compute_agreement(*upload(planes), upload(mask[None]))[0], expected, 1e-3)


def test_initial_motion_matches_cpu(observation):
    encoded, kernels = encode_request(observation), TorchMotionKernels(DEVICE)
    frames, timing = encoded.planes[FRAME:], NormalizedTiming(*upload(encoded.timing))
    actual = compute_event_motion(kernels, upload([encoded.planes[0], *frames]), timing)
    assert_mostly_close(
        actual, initial_motion.estimate_initial_motion(encoded.planes[0], frames, encoded.timing), 0.01, 0.99
    )
    actual = compute_frame_motion(kernels, upload(frames), timing)
    assert_mostly_close(actual, initial_motion.estimate_frame_motion(frames, encoded.timing), 0.01, 0.99)


@pytest.mark.parametrize("shape", [(5, 9), (9, 5)])
def test_cost_aggregation_equals_cpu(shape):
    rng = np.random.default_rng(0)
    costs = rng.integers(-50, 240, (*shape, 16), np.int16)
    prior, slopes = rng.uniform(0, 16, shape).astype(np.float32), rng.integers(1, 4, shape).astype(np.float32)
    actual = torch_plane_sweep.aggregate_costs(upload(costs), upload(prior), upload(slopes), 4, 40, 320)
    assert_mostly_close(actual, plane_sweep.aggregate_costs(costs, prior, slopes, 4, 40, 320), 0)


@pytest.mark.parametrize("epipole", [(1.0, 0.0, 0.0), (0.6, -0.8, 0.3)])
@pytest.mark.parametrize("motion_gain", [1, 0])
def test_disparity_matches_cpu(observation, epipole, motion_gain):
    request, static_map = observation.request, observation.get_registration().static_map
    rectification = get_rectification(epipole, static_map)
    previous = Observation(get_side_by_side_requests()[0], MODEL, epipole, None).get_disparity()
    changes = measurement.measure_changes(request, observation.get_sums(), MODEL)
    device_changes = device_measurement.measure_changes(
        DeviceRegistration(static_map, True, False, DEVICE),
        upload([frame.grey for frame in (request.frame, *request.neighbor_frames)]),
        upload(observation.get_sums().transpose(2, 0, 1)),
        upload(np.array(request.normalized_timing)),
        upload([MODEL.log_offset]),
    )
    for actual, expected in zip(device_changes, changes, strict=True):
        assert_mostly_close(actual[0], expected, 0.003)
    changes = measurement.Changes(*(change * motion_gain for change in changes))
    actual = device_measurement.estimate_disparity(
        device_measurement.Changes(*(upload(change[None]) for change in changes)),
        device_measurement.DeviceRectification(rectification, DEVICE),
        request.event_size,
        upload(device_measurement.pack_disparity(previous)),
    )
    expected = estimate_disparity(changes, rectification, request.event_size, previous)
    assert_mostly_close(actual, device_measurement.pack_disparity(expected), 0.02, 0.98)


@pytest.mark.parametrize("start_us", [0, 2**31 - 50_000, 1_700_000_000_000_000, -(2**30) - 40_000])
def test_event_ring_links_any_sequence_of_windows_and_uploads_a_stream_once(start_us, monkeypatch):
    monkeypatch.setattr(ring_buffers, "_CHUNK_EVENTS", 64)
    monkeypatch.setattr(ring_buffers, "_BLOCK_COUNT", 3)
    rng, count = np.random.default_rng(0), 4000
    times_us = start_us + np.sort(rng.integers(100_000, size=count))
    events = make_events(times_us, *rng.integers((5, 4, 2), size=(count, 3)).T)
    packets = np.split(events, np.sort(rng.choice(np.arange(1, count), 12, replace=False)))
    ring = ring_buffers.EventRing(Stream(DEVICE), ThreadPoolExecutor(2))

    def check_window(first_us, last_us):
        actual = [field.cpu().numpy() for field in ring.get_events(packets, (5, 4), first_us, last_us)]
        expected = np.concatenate([events[:0], *slice_events(packets, first_us, last_us)], dtype=EVENT_DTYPE)
        assert actual[0].tolist() == (expected["y"] * 5 + expected["x"]).tolist()
        assert actual[1].tolist() == [
            make_stamp(t) + int(on) for t, on in zip(expected["t"], expected["on"], strict=True)
        ]
        latest = {}
        for pixel, stamp, previous in zip(*actual, strict=True):
            assert previous == latest.get(pixel, previous)
            latest[pixel] = stamp

    for offset_us in range(0, 100_000, 8000):
        check_window(start_us + offset_us, start_us + offset_us + 20_000)
    assert ring.uploaded_event_count == count
    for offset_us, length_us in zip(rng.integers(-5000, 105_000, 40), rng.choice([0, 3, 900, 30_000], 40), strict=True):
        check_window(start_us + offset_us, start_us + offset_us + length_us)


@pytest.mark.parametrize(
    ("shape", "dtype", "bits"), [((9, 7, 3), np.uint8, 0), ((9, 7), np.uint16, 12), ((9, 7, 3), np.uint16, 16)]
)
def test_frame_ring_uploads_a_frame_once_with_its_gray_image(shape, dtype, bits):
    image = np.random.default_rng(0).integers(2 ** (bits or 8), size=shape, dtype=dtype)
    frame, ring = Frame(image[::-1], PERIOD_US, bits=bits), ring_buffers.FrameRing(Stream(DEVICE))
    uploaded = ring.get_frame(frame)
    assert ring.get_frame(frame) is uploaded
    assert_mostly_close(uploaded.value.image.float(), np.atleast_3d(frame.image), 0)
    assert_mostly_close(uploaded.value.gray.float(), frame.grey, 1)
