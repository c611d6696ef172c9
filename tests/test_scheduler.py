import subprocess
import sys
import threading
import time
from itertools import count

import cv2
import numpy as np
import pytest
from helpers import make_blank_frames, make_memory_source, make_random_events, wait_until
from threadpoolctl import threadpool_info

from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.pipeline.adaptive_resolution import AdaptiveResolutionController
from unjello.pipeline.correction import OutputSchedule, correct_source, start_correction
from unjello.pipeline.runtime import configure_runtime
from unjello.pipeline.scheduler import MAX_AGE_S, FrameCounts, Job, Scheduler, get_capture_time_s
from unjello.pipeline.synchronizer import get_last_data_us, synchronize
from unjello.pipeline.workers import get_worker_count, map_ordered

RIG = Rig(Shutter(1000))
TIMEOUT_S = 60


class FakeBackend:
    """Its state is the list of the timestamps that it was updated with, and its result is the request."""

    def __init__(self):
        self.updated_us = []

    def update_state(self, request, state):
        self.updated_us.append(request.frame.stamp_us)
        return state

    def correct(self, request, state):
        return request


def make_requests(frame_count, size=(64, 48), event_count=0, period_us=30_000):
    end_us = frame_count * period_us
    events = make_random_events(np.random.default_rng(0), event_count, size, 0, end_us)
    packets = np.array_split(events, 7 * frame_count) if event_count else []
    source = make_memory_source(make_blank_frames(range(0, end_us, period_us), size=size), packets, size)
    return list(synchronize(source, RIG))


def get_timestamp_us(prepared):
    return prepared.request.frame.stamp_us


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr("unjello.pipeline.scheduler.get_worker_count", lambda: 2)


def test_lossless_output_is_ordered_when_a_later_job_finishes_first(two_workers):
    requests, backend, second_done = make_requests(30), FakeBackend(), threading.Event()

    def process(prepared):
        if prepared.request is requests[0]:
            assert second_done.wait(TIMEOUT_S)
        elif prepared.request is requests[2]:
            second_done.set()
        return get_timestamp_us(prepared)

    with Scheduler(is_lossless=True) as scheduler:
        scheduler.start_producer(lambda: [scheduler.submit(Job(request, backend, process)) for request in requests])
        assert list(scheduler) == backend.updated_us == [request.frame.stamp_us for request in requests]
    assert scheduler.counts == FrameCounts(submitted=30, delivered=30)


def test_lossless_read_ahead_is_bounded_and_closing_stops_all_threads():
    source, thread_count, read_indices = make_memory_source([]), threading.active_count(), []
    source.read_frames = lambda *_: (read_indices.append(n) or make_blank_frames([n * 30_000])[0] for n in count())
    results = correct_source(source, RIG, FakeBackend())
    for index in range(50):
        assert next(results).frame.stamp_us == index * 30_000
        assert len(read_indices) <= index + get_worker_count() + 10
    results.close()
    assert threading.active_count() <= thread_count


def test_iteration_continues_past_outputs_that_are_none():
    source = make_memory_source(make_blank_frames([0, 30_000, 60_000]))
    with start_correction(source, RIG, FakeBackend(), lambda _: None) as scheduler:
        assert list(scheduler) == [None] * 3


def test_reader_error_is_raised_after_the_results_before_it():
    source = make_memory_source(make_blank_frames([0, 30_000]))
    results = correct_source(source, RIG, FakeBackend(), OutputSchedule(times_us=[0, 100, 9_000_000]))
    assert [next(results).target_us for _ in range(2)] == [0, 100]
    with pytest.raises(UnjelloError, match="9000000"):
        next(results)


@pytest.mark.parametrize("is_lossless", [True, False])
def test_worker_error_reaches_the_consumer_and_is_not_replaced_by_later_output(is_lossless):
    first, second = make_requests(2)
    with Scheduler(is_lossless) as scheduler:
        scheduler.submit(Job(first, None, lambda _: 1 / 0))
        wait_until(lambda: scheduler._outputs)
        scheduler.submit(Job(second, None, get_timestamp_us))
        wait_until(lambda: not scheduler._inputs and not scheduler._running)
        with pytest.raises(ZeroDivisionError):
            scheduler.get_output()


def test_busy_workers_drop_the_oldest_jobs_without_updating_the_state(two_workers):
    requests, backend, release = make_requests(50), FakeBackend(), threading.Event()

    def process(prepared):
        assert release.wait(TIMEOUT_S)
        return get_timestamp_us(prepared)

    with Scheduler(is_lossless=False) as scheduler:
        for index, request in enumerate(requests):
            scheduler.submit(Job(request, backend, process))
            wait_until(lambda index=index: len(backend.updated_us) == min(index + 1, 2))
        assert scheduler.counts.overloaded == 47
        release.set()
        scheduler.wait_until_idle()
        assert (scheduler.get_output(0), scheduler.get_output(0)) == (49 * 30_000, None)
    assert backend.updated_us == [0, 30_000, 49 * 30_000]
    assert (scheduler.counts.submitted, scheduler.counts.delivered, scheduler.counts.dropped) == (50, 1, 49)


def test_slow_consumer_gets_the_newest_outputs():
    with Scheduler(is_lossless=False, queue_size=2) as scheduler:
        for request in make_requests(5):
            scheduler.submit(Job(request, None, get_timestamp_us))
            scheduler.wait_until_idle()
        assert [scheduler.get_output(0) for _ in range(3)] == [90_000, 120_000, None]
    assert scheduler.counts == FrameCounts(submitted=5, delivered=2, unread=3)


def test_stale_frames_are_dropped_before_and_after_processing(monkeypatch):
    now_s, backend, requests = [100.0], FakeBackend(), make_requests(3)
    monkeypatch.setattr(time, "perf_counter", lambda: now_s[0])
    source = make_memory_source([])
    source.is_live = True

    def process_request(request, source_lag_s, consumer_lag_s):
        source.get_time_us = lambda: get_last_data_us(request) + source_lag_s * 1e6
        scheduler.submit(Job(request, backend, get_timestamp_us, None, get_capture_time_s(source, request)))
        scheduler.wait_until_idle()
        now_s[0] += consumer_lag_s
        return scheduler.get_output(0)

    with Scheduler(is_lossless=False) as scheduler:
        assert process_request(requests[0], 16, 0) is None
        assert process_request(requests[1], 0, 16) is None
        assert process_request(requests[2], MAX_AGE_S / 3, MAX_AGE_S / 3) == 60_000
    assert backend.updated_us == [30_000, 60_000]
    assert scheduler.counts == FrameCounts(submitted=3, delivered=1, stale=2)


def test_output_callback_runs_without_a_lock():
    is_unlocked = []

    def on_output():
        other = threading.Thread(target=scheduler.get_output, args=(0,))
        other.start()
        other.join(TIMEOUT_S)
        is_unlocked.append(not other.is_alive())

    with Scheduler(is_lossless=False, on_output=on_output) as scheduler:
        scheduler.submit(Job(make_requests(1)[0], None, get_timestamp_us))
        assert wait_until(lambda: is_unlocked) == [True]


def test_runtime_settings_are_restored_when_the_last_user_exits():
    def get_settings():
        blas_counts = {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
        return cv2.getNumThreads(), sys.getswitchinterval(), blas_counts

    code = """
import os, sys, cv2
cv2.setNumThreads(3)
get_settings = lambda: (cv2.getNumThreads(), sys.getswitchinterval(), dict(os.environ))
before = get_settings()
import unjello.pipeline.correction
from unjello.pipeline.runtime import configure_runtime
assert get_settings() == before
first, second = configure_runtime(), configure_runtime()
first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
assert cv2.getNumThreads() == 1
second.__exit__(None, None, None)
assert get_settings() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    with configure_runtime():
        assert get_settings()[0] == 1
        assert get_settings()[1] < 0.001
        assert 1 in get_settings()[2]


def test_map_ordered_keeps_order_and_bounds_read_ahead():
    read_items = []
    for index, result in enumerate(map_ordered(lambda n: -n, (read_items.append(n) or n for n in range(100)))):
        assert result == -index
        assert len(read_items) <= index + get_worker_count() + 2
    assert index == 99


def record_loads(controller, request, duration_periods, sample_count=9):
    for _ in range(sample_count):
        controller.record_load(controller.reduce_request(request)[0], duration_periods)


@pytest.mark.parametrize(
    ("size", "event_count", "factor", "stride"), [((1920, 1080), 20, 1.5, 1), ((160, 120), 300_000, 1, 2)]
)
def test_load_control_reduces_the_larger_cost_and_recovers(size, event_count, factor, stride):
    request, controller = make_requests(2, size, event_count)[0], AdaptiveResolutionController(2)
    record_loads(controller, request, 3)
    reduced, actual_stride = controller.reduce_request(request)
    assert reduced.frame.size == reduced.next_frame.size == (size[0] / factor, size[1] / factor)
    assert actual_stride == stride
    assert sum(map(len, reduced.packets)) == pytest.approx(sum(map(len, request.packets)) / stride**2, rel=0.05)
    record_loads(controller, request, 0.03)
    assert controller.reduce_request(request) == (request, 1)


def test_load_control_keeps_events_near_the_frame_resolution_and_can_keep_the_frame_size():
    request, controller = make_requests(2, (480, 360), 900_000)[0], AdaptiveResolutionController(2, False)
    record_loads(controller, request, 3, 50)
    reduced, stride = controller.reduce_request(request)
    assert (stride, reduced.frame.size) == (2, (480, 360))


def test_load_control_drops_frames_rather_than_go_below_540_rows_and_returns_there_after_a_burst():
    request, controller = make_requests(2, (1920, 1080))[0], AdaptiveResolutionController(2)

    def run_with_slowdown(slowdown):
        sizes = []
        for _ in range(80):
            reduced = controller.reduce_request(request)[0]
            controller.record_load(reduced, slowdown * (1.5 + np.prod(reduced.frame.size) / (960 * 540)))
            sizes.append(reduced.frame.size)
        return set(sizes[-30:])

    assert [run_with_slowdown(slowdown) for slowdown in (1, 4, 1, 0.2)] == [
        {(960, 540)},
        {(320, 180)},
        {(960, 540)},
        {(1920, 1080)},
    ]


def test_incremental_subsampling_matches_subsampling_each_request():
    requests, controller = make_requests(12, (32, 24), 100_000), AdaptiveResolutionController(2)
    record_loads(controller, requests[1], 3)
    for index in (1, 2, 3, 3, 5, 10, 9, 0, 11):
        reduced, stride = controller.reduce_request(requests[index])
        expected = np.concatenate(requests[index].packets)
        expected = expected[(expected["x"] % 2 == 0) & (expected["y"] % 2 == 0)]
        actual, first_us = np.concatenate(reduced.packets), requests[index].packets[0]["t"][0]
        assert stride == 2
        assert (actual["x"] * 2)[actual["t"] > first_us].tolist() == expected["x"][expected["t"] > first_us].tolist()
