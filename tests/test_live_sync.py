"""The live clock logic on simulated time: seeded arrival delays, no processes and no dependence on the machine."""

import io
import pickle
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_random_events, wait_until

from unjello.core.events import make_events
from unjello.core.frames import Frame
from unjello.core.rig import ClockModel, Rig
from unjello.core.shutter import Shutter
from unjello.core.triggers import make_edges
from unjello.drivers.cameras.event_gaps import EventGapDetector, TimeWordGapDetector
from unjello.drivers.cameras.live_buffer import EventSample, LiveBuffer
from unjello.drivers.cameras.messages import EventChunk, MessageSender, StatusMessage
from unjello.drivers.files.raw_header import RawHeader
from unjello.drivers.simulated_rig import EXPOSURE_US, load_loop
from unjello.pipeline.clock import ClockTracker, SyncReport
from unjello.pipeline.offset_search import OffsetSearch

READOUT_US, PACKET_US, EVENT_ZERO_US, FRAME_ZERO_US = 28_000, 20_000, -987_654_321, 55_555_555
WIRED_RIG = Rig(Shutter(READOUT_US), -READOUT_US, clock=ClockModel(pulse_edge="rising"))
UNWIRED_RIG = replace(WIRED_RIG, clock=ClockModel())


@pytest.fixture(scope="module")
def loop(demo_loop):
    loop = load_loop(demo_loop)
    return replace(loop, events=loop.events[np.random.default_rng(0).random(len(loop.events)) < 0.1])


@pytest.fixture(autouse=True)
def inline_executor(monkeypatch):
    def submit(function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future

    monkeypatch.setattr("unjello.pipeline.clock.ThreadPoolExecutor", lambda _: SimpleNamespace(submit=submit))


def get_no_delay_us(time_us):
    return 0


@dataclass
class Scenario:
    """Functions of the true time. A camera's messages arrive in order, so a delay also holds up the following ones."""

    duration_us: int
    get_event_delay_us: object = get_no_delay_us
    get_frame_delay_us: object = get_no_delay_us
    get_frame_clock_error_us: object = get_no_delay_us


def simulate(loop, rig, scenario):
    """Return each frame's true time, the error of its time on the event clock, and the report."""
    frame_times_us = np.add.outer(np.arange(0, scenario.duration_us, loop.length_us), loop.timestamps_us).ravel()
    packet_times_us = np.arange(0, scenario.duration_us, PACKET_US)
    messages = []
    for kind, times_us, ready_us, get_delay_us in (
        ("events", packet_times_us, PACKET_US, scenario.get_event_delay_us),
        ("frame", frame_times_us, EXPOSURE_US + READOUT_US, scenario.get_frame_delay_us),
    ):
        arrivals_us = np.maximum.accumulate([t + ready_us + round(get_delay_us(t)) for t in times_us.tolist()])
        messages += zip(arrivals_us.tolist(), [kind] * len(times_us), times_us.tolist(), strict=True)
    host, report = SimpleNamespace(time_us=0), SyncReport()
    source = LiveBuffer(
        "", loop.size, has_two_clocks=True, keeps_timestamps=False, get_host_time_us=lambda: host.time_us
    )
    tracker, pending, rows, events_end_us = ClockTracker(source, rig, report), deque(), [], 0
    for host.time_us, kind, time_us in sorted(messages):
        if kind == "events":
            events_end_us = time_us + PACKET_US
            (events,) = loop.iterate_events(time_us, events_end_us)
            events["t"] -= EVENT_ZERO_US
            source.push_events(events, end_us=events_end_us - EVENT_ZERO_US)
            pulses_us = frame_times_us[(frame_times_us >= time_us) & (frame_times_us < events_end_us)]
            source.push_triggers(make_edges(pulses_us - EVENT_ZERO_US, 1))
        else:
            image = loop.images[np.searchsorted(loop.timestamps_us, time_us % loop.length_us)]
            timestamp_us = time_us - FRAME_ZERO_US + round(scenario.get_frame_clock_error_us(time_us))
            pending.append((time_us, source.push_frame(Frame(image, timestamp_us, EXPOSURE_US))))
        while pending and pending[0][0] + READOUT_US < events_end_us:
            true_us, frame = pending.popleft()
            tracker.update_offset(frame)
            event_time_us = frame.stamp_us + tracker.get_offset_us(frame) - source.clock.event_shift_us
            rows.append((true_us, event_time_us + EVENT_ZERO_US - true_us))
    return *np.array(rows).T, report


def make_busy_delays(seed, backlog_us=0):
    """Heavy-tailed scheduling delays with stalls of 0.3 s, on top of a backlog that shrinks in steps for 3 s."""
    rng = np.random.default_rng(seed)

    def get_delay_us(time_us):
        stall_us = 300_000 * (rng.random() < 0.02)
        return rng.exponential(15_000) + stall_us + backlog_us * max(3 - time_us // 1_000_000, 0) / 3

    return get_delay_us


@pytest.mark.parametrize(("seed", "event_backlog_us", "frame_backlog_us"), [(0, 0, 0), (1, 90_000, 0), (2, 0, 150_000)])
def test_wired_sync_is_exact_whatever_the_arrival_times(loop, seed, event_backlog_us, frame_backlog_us):
    delays = make_busy_delays(seed, event_backlog_us), make_busy_delays(seed + 10, frame_backlog_us)
    times_us, errors_us, report = simulate(loop, WIRED_RIG, Scenario(6_000_000, *delays, lambda t: 80e-6 * t))
    assert np.abs(errors_us[times_us > 2_000_000]).max() < 60
    assert (report.slip_count, report.spurious_pulse_count) == (0, 0)


def test_wired_sync_finds_the_right_pulse_when_every_frame_is_two_periods_late(loop):
    times_us, errors_us, _ = simulate(loop, WIRED_RIG, Scenario(3_000_000, get_frame_delay_us=lambda t: 70_000))
    assert errors_us[0] == pytest.approx(66_667, abs=2)  # triggers and arrival times alone give this
    assert np.abs(errors_us[times_us > 2_000_000]).max() < 60


@pytest.mark.parametrize(
    ("rig", "slip_us", "tolerance_us"),
    [
        *((WIRED_RIG, slip_us, 60) for slip_us in (9000, 33_333, -50_000, 120_000, 600_000, -5_000_000)),
        *((UNWIRED_RIG, slip_us, 3000) for slip_us in (20_000, -70_000)),
    ],
)
def test_sync_locks_again_within_two_seconds_of_a_clock_jump(loop, rig, slip_us, tolerance_us):
    scenario = Scenario(5_000_000, make_busy_delays(3), make_busy_delays(4), lambda t: slip_us * (t >= 2_200_000))
    times_us, errors_us, _ = simulate(loop, rig, scenario)
    assert np.abs(errors_us[(times_us > 1_900_000) & (times_us < 2_200_000)]).max() < tolerance_us
    assert np.abs(errors_us[times_us >= 4_200_000]).max() < tolerance_us


def test_unwired_sync_ignores_a_backlog_longer_than_the_arrival_window(loop):
    scenario = Scenario(12_000_000, get_event_delay_us=lambda t: 200_000 * (t > 1_000_000))
    _, errors_us, report = simulate(loop, UNWIRED_RIG, scenario)
    assert (np.abs(errors_us).max() < 100, report.slip_count) == (True, 0)


@pytest.mark.parametrize("is_locked", [True, False])
@pytest.mark.parametrize("disparity_px", [0, 5, 12])
def test_offset_search_does_not_take_parallax_for_a_time_offset(loop, is_locked, disparity_px):
    events = np.concatenate(list(loop.iterate_events(0, 2_000_000)))
    events["x"] += disparity_px
    samples = [EventSample(events[events["x"] < loop.size[0]], 1)]
    frames = [Frame(loop.images[n % 30], n * 1_000_000 // 30, EXPOSURE_US) for n in range(60)]
    search = OffsetSearch(UNWIRED_RIG, frames[0], loop.size)
    assert search.find_offset_error_us(frames, samples, 0, 33_333, is_locked) == 0
    assert search.find_offset_error_us(frames, samples, 66_666, 33_333, is_locked) == pytest.approx(-66_666, abs=3000)
    still_frames = [replace(frame, image=loop.images[0]) for frame in frames]
    assert search.find_offset_error_us(still_frames, samples, 66_666, 33_333, is_locked) is None


def test_calibrated_offset_is_stored_relative_to_the_best_arrival_times():
    host = SimpleNamespace(time_us=0)
    source = LiveBuffer("", (8, 8), has_two_clocks=True, keeps_timestamps=False, get_host_time_us=lambda: host.time_us)

    def push_period(time_us, frame_delay_us):
        host.time_us = time_us
        source.push_events(make_events(np.array([time_us]), 0, 0, 0))
        return source.push_frame(Frame(np.zeros((8, 8), np.uint8), time_us), time_us + frame_delay_us)

    frames = [push_period(index * 50_000, 45_000 if index < 5 else 30_000) for index in range(10)]
    assert set(np.diff([frame.stamp_us for frame in frames])) == {50_000}
    assert source.get_recent_clip().frame_list[0].stamp_us == 30_000
    push_period(500_000, 20_000)  # while the clip is being calibrated
    source.store_rig(Rig(Shutter(0), -30_000, clock=ClockModel(epoch_us=30_000)))
    frame = push_period(550_000, 10_000)
    assert source.rig.offset_us == -20_000
    assert frame.stamp_us + source.rig.offset_us + source.clock.offset_correction_us == 550_000


def test_slow_reader_gets_the_newest_frames_and_a_gap_for_evicted_events():
    source, rng = LiveBuffer("", (8, 8), get_host_time_us=lambda: 10**9), np.random.default_rng(0)
    frames, packets = source.read_frames(), source.read_events(0)

    def push_periods(indices):
        for index in indices:
            source.push_events(make_random_events(rng, 100, (8, 8), index * 50_000, (index + 1) * 50_000))
            source.push_frame(Frame(np.zeros((8, 8), np.uint8), index * 50_000))

    push_periods([0])
    first_end_us = next(packets)["t"][-1]
    push_periods(range(1, 320))
    assert (next(frames).stamp_us, source.skipped_frames) == (318 * 50_000, 318)
    next_start_us = next(packets)["t"][0]
    assert (source.get_event_gaps_us(), source.losses.event_gap_count) == (((first_end_us, next_start_us),), 0)


@pytest.mark.parametrize("packet_length", [7, 500, 100_000])
def test_abrupt_silence_is_a_gap_and_a_scene_coming_to_rest_is_not(packet_length):
    slowing_us = 100_000 + np.cumsum(np.geomspace(1, 50_000, 2000)).astype(int)
    times_us = np.r_[np.arange(0, 20_000, 4), np.arange(60_000, 100_000, 4), slowing_us]
    events, detector = make_events(times_us, 0, 0, 0), EventGapDetector()
    packets = np.split(events, range(packet_length, len(events), packet_length))
    assert [gap for packet in packets for gap in detector.find_gaps(packet)] == [(19_996, 60_000)]


def test_time_words_reveal_gaps_across_the_wrap_but_not_glitches():
    highs = [4090, 4091, 4091, 4090, 4091, 4092, 4097 % 4096, 2]
    words, detector = (
        np.array([[0x8000 | high, 0x2001] for high in highs], "<u2"),
        TimeWordGapDetector(RawHeader("EVT3", (8, 8))),
    )
    assert [gap for word in words for gap in detector.find_gaps(word.tobytes())] == [(4093 * 4096, 4097 * 4096)]
    assert detector.time_us == 4098 * 4096


def test_sender_merges_a_backlog_and_skips_it_once_it_has_expired():
    pipe = io.BytesIO()
    sender = MessageSender(pipe)
    for _ in range(2):  # the parent acknowledges neither
        sender.send(StatusMessage("heartbeat"))
        sender.flush(90)
    start = pipe.tell()
    for index in range(30):
        sender.send(EventChunk(bytes([index]), index * 100_000))
        if index == 3:
            sender.send(StatusMessage("setting"))
    sender.acknowledge()
    wait_until(lambda: pipe.tell() > start)
    sender.flush(90)
    expected_chunk = EventChunk(bytes(range(24, 30)), 2_900_000, follows_loss=True)
    assert pickle.loads(pipe.getvalue()[start:]) == [StatusMessage("setting"), expected_chunk]
