import numpy as np
import pytest
from helpers import make_blank_frames, make_memory_source, make_random_events
from hypothesis import given, settings
from hypothesis import strategies as st

from unjello.core.events import slice_events
from unjello.core.rig import ClockModel, Rig
from unjello.core.shutter import Shutter
from unjello.core.timestamps import smooth_timestamps
from unjello.core.triggers import make_edges
from unjello.drivers.cameras.clock_offset import ClockOffsetEstimator
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.synchronizer import synchronize

PERIOD_US, OFFSET_US = 33_333, -123_456_789
seeds = st.integers(0, 2**32)


def track_offsets(timestamps_us, pulses_us, level, initial_offset_us):
    edges = make_edges(np.add.outer(np.sort(pulses_us), [0, 700]).ravel(), np.tile([level, 1 - level], len(pulses_us)))
    rig = Rig(Shutter(0), initial_offset_us, clock=ClockModel(pulse_edge=["falling", "rising"][level]))
    source = make_memory_source(make_blank_frames(timestamps_us.tolist(), size=(2, 2)), (), (2, 2), edges=edges)
    report = SyncReport()
    return np.array([request.rig.offset_us for request in synchronize(source, rig, report=report)]), report


@settings(max_examples=25)
@given(seeds, st.integers(-300, 300), st.sampled_from([0, 1]), st.integers(-9000, 9000))
def test_frames_match_their_pulses_by_time_and_every_mismatch_is_counted(seed, drift_ppm, level, error_us):
    timestamps_us = 10**9 + PERIOD_US * np.arange(200)
    offsets_us = OFFSET_US + np.round((timestamps_us - timestamps_us[0]) * drift_ppm / 1e6).astype(int)
    pulses_us = timestamps_us + offsets_us
    pulses_us = np.r_[np.delete(pulses_us, 80), pulses_us[50] + np.random.default_rng(seed).integers(4000, 29_000)]
    actual_us, report = track_offsets(np.delete(timestamps_us, [20, 21]), pulses_us, level, OFFSET_US + error_us)
    assert np.abs(actual_us - np.delete(offsets_us, [20, 21])).max() <= 80
    assert (report.lost_frame_count, report.unmatched_count, report.spurious_pulse_count) == (2, 1, 1)
    assert len(report.describe_mismatches()) == 3


@pytest.mark.parametrize("slip_us", [-16_000, -2000, 5000, 14_500, 16_600])
def test_tracker_locks_again_within_four_frames_of_a_slip(slip_us):
    timestamps_us = PERIOD_US * np.arange(60)
    offsets_us = OFFSET_US + slip_us * (np.arange(60) >= 30)
    actual_us, report = track_offsets(timestamps_us, timestamps_us + offsets_us, 1, OFFSET_US)
    assert np.flatnonzero(actual_us != offsets_us).tolist() == [30, 31, 32]
    assert (report.slip_count, report.unmatched_count, report.spurious_pulse_count) == (1, 3, 0)


@pytest.mark.parametrize("restarted", ["both", "frames", "events"])
def test_restarted_clock_keeps_each_frame_with_its_events(restarted):
    timestamps_us, rng = 5_000_000 + PERIOD_US * np.arange(20), np.random.default_rng(0)
    packets = [make_random_events(rng, 400, (64, 48), start_us, start_us + PERIOD_US) for start_us in timestamps_us]
    for index, packet in enumerate(packets):
        packet["x"] = index
        packet["t"] -= 4_000_000 * (index >= 10 and restarted != "frames")
    timestamps_us[10:] -= 4_000_000 * (restarted != "events")
    source, report = make_memory_source(make_blank_frames(timestamps_us.tolist()), packets), SyncReport()
    requests = list(synchronize(source, Rig(Shutter(20_000)), report=report))
    assert [slice_events(r.packets, r.event_target_us, np.inf)[0]["x"][0] for r in requests] == list(range(20))
    assert (np.diff([request.target_us for request in requests]) > 0).all()
    assert report.frame_clock_restart_count == (restarted != "events")
    assert report.event_clock_restart_count == (restarted != "frames")


@given(st.integers(-(10**6), 10**6))
def test_seek_starts_at_the_current_frame_with_its_neighbors(time_us):
    timestamps_us = range(0, 500_000, 50_000)
    source = make_memory_source(make_blank_frames(timestamps_us))
    request = next(synchronize(source, Rig(Shutter(0)), start_us=time_us))
    assert request.frame.stamp_us == max([0, *(t_us for t_us in timestamps_us if t_us <= time_us)])
    assert (request.previous_frame is None) == (request.frame.stamp_us == 0)


@given(seeds, st.integers(-150, 150))
def test_offset_estimate_follows_drift_and_restarts_but_not_delays(seed, drift_ppm):
    estimator, rng, restart_indices = ClockOffsetEstimator(), np.random.default_rng(seed), []
    for index, host_us in enumerate(range(0, 60_000_000, 100_000)):
        camera_us = round(host_us * (1 + drift_ppm / 1e6)) + (9**9 if index < 300 else 0)
        delay_us = 3000 + rng.exponential(2000) + 400_000 * (100 <= index < 200)  # a backlog longer than the window
        restart_indices += [index] * estimator.update(camera_us, round(host_us + delay_us))
        if index % 300 > 90:
            assert estimator.offset_us == pytest.approx(host_us + 3000 - camera_us, abs=2000)
    assert restart_indices == [0, 300]


def test_smoothing_keeps_a_late_frame_before_the_gap_that_follows_it():
    true_us = np.delete(PERIOD_US * np.arange(100), 70)
    errors_us = smooth_timestamps(true_us + 15_000 * (true_us == 69 * PERIOD_US)) - true_us
    assert np.abs(errors_us).max() < 300
