import numpy as np
import pytest
from helpers import make_blank_frames, make_memory_source, make_random_events
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.alignment import Alignment
from unjello.core.errors import UnjelloError
from unjello.core.events import select_events, slice_events
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.sensor_model import LATENCY_RANGE_US
from unjello.core.shutter import Shutter
from unjello.ops.cpu.registration import EventRegistration
from unjello.pipeline import targets
from unjello.pipeline.correction import OutputSchedule, make_requests
from unjello.pipeline.synchronizer import get_data_span_us, get_last_data_us, synchronize

EPOCH_US = 1_798_000_000_000_000
RIG = Rig(Shutter(20_000))
seeds = st.integers(0, 2**32)


@pytest.mark.parametrize(
    ("direction", "corners_us"),
    [("down", [0, 0, 900, 900]), ("up", [900, 900, 0, 0]), ("right", [0, 900, 0, 900]), ("left", [900, 0, 900, 0])],
)
def test_row_delay_follows_the_readout_direction(direction, corners_us):
    before, frame, after = make_blank_frames([0, 1000, 2000], size=(8, 4))
    request = CorrectionRequest(Rig(Shutter(900, direction)), frame, before, after, 1450, frame.size)
    delays_us = np.broadcast_to(EventRegistration(request).row_delay_us, (4, 8))
    assert delays_us[[0, 0, -1, -1], [0, -1, 0, -1]].tolist() == corners_us


def test_target_time_is_measured_from_mid_exposure():
    (frame,) = make_blank_frames([EPOCH_US], exposure_us=1000)
    assert Shutter(20_000).compute_target_time_us(frame, 0.25) == EPOCH_US + 500 + 5000


@pytest.mark.parametrize("readout_us", [-1, float("nan"), 2e6])
def test_readout_out_of_range_raises(readout_us):
    with pytest.raises(UnjelloError, match="readout"):
        Shutter(readout_us)


@given(seeds, st.integers(-10, 110), st.integers(0, 60))
def test_slice_events_is_half_open(seed, start_us, length_us):
    events = make_random_events(np.random.default_rng(seed), 200, (8, 8), 0, 100)
    selected = slice_events(np.array_split(events, 7), start_us, start_us + length_us)
    assert all(len(packet) for packet in selected)
    assert [t for packet in selected for t in packet["t"]] == [t for t in events["t"] if 0 <= t - start_us < length_us]


@given(seeds, st.integers(1, 4))
def test_subsampled_events_keep_their_frame_positions(seed, subsample_stride):
    size, rng = (33, 22), np.random.default_rng(seed)
    corners = np.array([(90, 2), (3, 5), (1, 60), (95, 55)]) + rng.uniform(-4, 4, (4, 2))
    rig, events = (
        Rig(Shutter(0), alignment=Alignment(tuple(map(tuple, corners)))),
        make_random_events(rng, 900, size, 0, 99),
    )
    columns, rows = np.arange(0, 33, subsample_stride), np.arange(0, 22, subsample_stride)
    (subsampled,) = select_events([events], size, columns, rows)
    selected = events[(events["x"] % subsample_stride == 0) & (events["y"] % subsample_stride == 0)]
    positions = rig.downsample((100, 60), size, (50, 30), subsample_stride).get_event_positions(
        (len(columns), len(rows))
    )
    expected = (rig.get_event_positions(size)[selected["y"], selected["x"]] + 0.5) / 2 - 0.5
    np.testing.assert_allclose(positions[subsampled["y"], subsampled["x"]], expected, atol=1e-2)


@given(
    seeds, st.integers(0, 30_000), st.integers(0, 20_000), st.floats(0, 1), st.booleans(), st.integers(-(10**9), 10**9)
)
def test_each_request_holds_every_event_of_its_window(seed, readout_us, exposure_us, at, use_next_frame, offset_us):
    rng = np.random.default_rng(seed)
    timestamps_us = (EPOCH_US + np.cumsum(rng.integers(30_000, 70_000, 6))).tolist()
    events = make_random_events(rng, 5000, (64, 48), EPOCH_US + offset_us, EPOCH_US + offset_us + 500_000)
    source = make_memory_source(make_blank_frames(timestamps_us, exposure_us), np.array_split(events, 300))
    requests = list(synchronize(source, Rig(Shutter(readout_us), offset_us), use_next_frame))
    assert [request.frame.stamp_us for request in requests] == timestamps_us
    for request in (targets.set_target_time(request, at) for request in requests):
        window = [request.event_target_us + end for end in request.timing.get_event_window_us()]
        assert sum(map(len, slice_events(request.packets, *window))) == sum(map(len, slice_events([events], *window)))
        assert sum(map(len, request.packets)) < len(events) * 0.6


@given(st.lists(st.integers(0, 120_000), min_size=1).map(sorted))
def test_each_time_gets_one_request_on_the_nearest_frame(times_us):
    requests = list(
        targets.resample_at_times(
            synchronize(make_memory_source(make_blank_frames([0, 30_000, 100_000])), RIG), times_us
        )
    )
    assert [request.target_us for request in requests] == times_us
    for request in requests:
        nearest_us = min(abs(center_us - request.target_us) for center_us in (10_000, 40_000, 110_000))
        assert abs(RIG.shutter.compute_target_time_us(request.frame) - request.target_us) == nearest_us


def test_resampled_rate_runs_from_the_first_frame_to_the_last():
    requests = targets.resample_at_rate(
        synchronize(make_memory_source(make_blank_frames([0, 40_000, 80_000])), RIG), 250
    )
    assert [request.target_us for request in requests] == list(range(10_000, 90_001, 4000))


@pytest.mark.parametrize("time_us", [-500_000, 5_000_000])
def test_time_outside_the_recording_raises(time_us):
    with pytest.raises(UnjelloError, match=str(time_us)):
        list(targets.resample_at_times(synchronize(make_memory_source(make_blank_frames([0, 30_000])), RIG), [time_us]))


def test_distant_or_repeated_frames_are_not_neighbors():
    requests = synchronize(make_memory_source(make_blank_frames([0, 0, 30_000, 9_000_000])), RIG)
    assert [(bool(request.previous_frame), bool(request.next_frame)) for request in requests] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (0, 0),
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (make_memory_source([]), "no frames"),
        (make_memory_source(make_blank_frames([0]), event_size=(32, 24)), "64x48.*32x24"),
        (
            make_memory_source(
                make_blank_frames([EPOCH_US]), [make_random_events(np.random.default_rng(0), 9, (8, 8), 0, 99)]
            ),
            "offset_us",
        ),
    ],
)
def test_incompatible_streams_raise(source, cause):
    with pytest.raises(UnjelloError, match=cause):
        list(synchronize(source, RIG))


@given(st.integers(0, 30_000), st.integers(0, 20_000), st.floats(0, 1), st.booleans())
def test_live_request_waits_only_for_the_events_of_its_target(readout_us, exposure_us, at, use_next_frame):
    events = make_random_events(np.random.default_rng(0), 3000, (64, 48), 0, 300_000)
    source = make_memory_source(make_blank_frames([40_000, 80_000, 120_000], exposure_us), np.array_split(events, 600))
    source.is_live = True
    for request in make_requests(source, Rig(Shutter(readout_us)), OutputSchedule(at, use_next_frame=use_next_frame)):
        required_us = request.target_us + request.timing.get_event_window_us()[1] + LATENCY_RANGE_US[1]
        assert required_us <= request.packets[-1]["t"][-1]
        assert request.packets[-2]["t"][-1] < get_last_data_us(request)


@given(st.integers(-50_000, 400_000), st.sampled_from([0, 10_000, 30_000, 90_000]))
def test_seek_starts_at_the_last_frame_before_the_time_with_its_predecessor(start_us, period_hint_us):
    timestamps_us = [EPOCH_US + 30_000 * index for index in range(10)]
    source, index = make_memory_source(make_blank_frames(timestamps_us)), int(np.clip(start_us // 30_000, 0, 9))
    request = next(synchronize(source, RIG, start_us=EPOCH_US + start_us, period_hint_us=period_hint_us))
    assert request.frame.stamp_us == timestamps_us[index]
    assert (request.previous_frame and request.previous_frame.stamp_us) == (timestamps_us[index - 1] if index else None)
    requests = make_requests(source, RIG, OutputSchedule(start_us=EPOCH_US + start_us))
    assert [request.frame_index for request in requests] == list(range(index, 10))


@given(seeds, st.integers(0, 300_000), st.integers(1, 200))
def test_fast_seek_gives_the_same_events(seed, start_us, packet_count):
    events = make_random_events(np.random.default_rng(seed), 2000, (64, 48), 50_000, 250_000)
    source = make_memory_source(make_blank_frames(range(0, 300_000, 30_000)), np.array_split(events, packet_count))
    for request in synchronize(source, RIG, start_us=start_us, period_hint_us=30_000):
        actual, expected = (slice_events(part, *get_data_span_us(request)) for part in (request.packets, [events]))
        assert [t for packet in actual for t in packet["t"]] == [t for packet in expected for t in packet["t"]]


def test_frame_index_includes_the_frames_that_a_live_source_skips():
    source = make_memory_source([])

    def read_frames(start_us=0):
        for index, skipped_count in ((0, 7), (1, 0), (4, 2), (5, 0), (9, 3)):
            source.skipped_frames += skipped_count
            yield make_blank_frames([30_000 * index])[0]

    source.read_frames, source.is_live = read_frames, True
    assert [request.frame_index for request in synchronize(source, RIG)] == [0, 1, 4, 5, 9]
