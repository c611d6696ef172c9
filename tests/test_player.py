import queue
import threading
from dataclasses import replace
from math import inf

import pytest
from helpers import make_blank_frames, make_memory_source, wait_until

from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.model.result import CorrectionResult
from unjello.pipeline.player import Player, RenderOptions
from unjello.pipeline.synchronizer import synchronize
from unjello.pipeline.transport import Decision, PlaybackOptions, Transport
from unjello.pipeline.workers import get_worker_count

RIG = Rig(Shutter(1000))
TIMEOUT_S = 60


class IdentityBackend:
    def __init__(self, on_correct=lambda request: None):
        self.on_correct = on_correct

    def update_state(self, request, state):
        return state

    def correct(self, request, state):
        self.on_correct(request)
        return CorrectionResult(request.frame, request, False, None)


@pytest.fixture
def start_player():
    """The returned player has a queue of its `frames`, and an event `ended`."""
    players = []

    def start(source, backend, playback=None, **options):
        frames, ended, started, lock = queue.Queue(), threading.Event(), threading.Event(), threading.Lock()

        def on_output():
            assert started.wait(TIMEOUT_S)
            with lock:
                try:
                    if (frame := player.take_frame()) is not None:
                        frames.put(frame)
                except UnjelloError as error:
                    frames.put(error)

        player = Player(
            source, RIG, RenderOptions(backend), playback or PlaybackOptions(), on_output, ended.set, **options
        )
        player.frames, player.ended = frames, ended
        players.append(player)
        started.set()
        return player

    yield start
    for player in players:
        player.close()


def get_next_timestamp_us(player):
    return player.frames.get(timeout=TIMEOUT_S).request.frame.stamp_us


def test_blocked_workers_drop_and_count_the_oldest_frames(start_player):
    source = make_memory_source(make_blank_frames(range(0, 200_000, 2000)))

    def block_until_all_are_submitted(request):
        if request.frame.stamp_us:  # playback waits for the first frame, which compiles the kernels
            wait_until(lambda: players and players[0].counts.submitted == 100)

    players = []
    players.append(player := start_player(source, IdentityBackend(block_until_all_are_submitted)))
    assert player.ended.wait(TIMEOUT_S)
    wait_until(lambda: player.counts.delivered + player.counts.dropped == 100)
    assert player.counts.delivered <= get_worker_count() + 2
    timestamps_us = [get_next_timestamp_us(player)]
    while timestamps_us[-1] != 198_000:
        timestamps_us.append(get_next_timestamp_us(player))
    assert timestamps_us == sorted(timestamps_us)


def test_worker_error_is_raised_by_take_frame(start_player):
    def fail(request):
        raise UnjelloError("out of memory")

    player = start_player(make_memory_source(make_blank_frames([0, 2000, 4000])), IdentityBackend(fail))
    assert str(player.frames.get(timeout=TIMEOUT_S)) == "out of memory"


def test_paused_frame_is_redrawn_at_full_size(start_player, monkeypatch):
    monkeypatch.setattr("unjello.pipeline.adaptive_resolution._DOWNSCALE_FACTORS", (2,))
    source = make_memory_source(make_blank_frames(range(0, 3_000_000, 30_000), size=(160, 120)), [], (160, 120))
    player = start_player(source, IdentityBackend())
    assert player.frames.get(timeout=TIMEOUT_S).request.frame.size == (80, 60)
    player.set_playing(False)
    while (size := player.frames.get(timeout=TIMEOUT_S).request.frame.size) == (80, 60):
        pass
    assert size == (160, 120)


def test_paused_player_seeks_steps_and_redraws_with_new_options(start_player):
    source = make_memory_source(make_blank_frames(range(0, 300_000, 30_000)))
    player = start_player(source, IdentityBackend(), is_playing=False, start_us=100_000)
    assert get_next_timestamp_us(player) == 90_000
    for is_forward, expected_us in ((True, 120_000), (False, 90_000), (False, 60_000)):
        player.transport.step(is_forward)
        assert get_next_timestamp_us(player) == expected_us
    player.transport.seek(inf)
    assert get_next_timestamp_us(player) == 270_000
    player.set_options(replace(player.options, at=1))
    while (frame := player.frames.get(timeout=TIMEOUT_S)).request.target_us != 271_000:
        pass
    assert frame.request.previous_frame.stamp_us == 240_000
    assert player.counts.submitted == 5


def test_transport_paces_by_speed_and_loops_between_the_marks(monkeypatch):
    now_s = [50.0]
    monkeypatch.setattr("time.perf_counter", lambda: now_s[0])
    requests = list(synchronize(make_memory_source(make_blank_frames([0, 40_000, 80_000])), RIG))
    transport = Transport(False, PlaybackOptions(speed=2, is_looping=True, in_us=0, out_us=40_000), True, -inf)
    assert transport.wait_for_seek() == -inf
    assert transport.wait_until_due(requests[0]) == (Decision.SHOW, pytest.approx(50))
    now_s[0] += 0.03
    assert transport.wait_until_due(requests[1]) == (Decision.SHOW, pytest.approx(50.02))
    assert transport.wait_until_due(requests[2])[0] is Decision.END_PASS
    assert (transport.wait_for_end_of_pass(0), transport.wait_for_seek()) == (False, 0)


def test_paused_transport_skips_live_frames():
    transport = Transport(True, PlaybackOptions(), False, -inf)
    transport.wait_for_seek()
    request = next(synchronize(make_memory_source(make_blank_frames([0])), RIG))
    assert [transport.wait_until_due(request)[0] for _ in range(2)] == [Decision.SHOW, Decision.SKIP]
