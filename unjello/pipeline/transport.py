"""Playback state: play, pause, step, seek, loop, and the clock that paces a recording."""

import threading
import time
from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from unjello.core.request import CorrectionRequest

_MAX_LAG_S = 0.25  # when reading is slower than real time, playback slows down instead of catching up
_MAX_LEAD_S = 2.25  # a longer gap between frames is skipped


@dataclass(frozen=True)
class PlaybackOptions:
    speed: float = 1.0
    is_looping: bool = False
    in_us: float = -inf  # the timestamps of the first and last frames to play
    out_us: float = inf


class Decision(Enum):
    SHOW = auto()
    SKIP = auto()  # a paused live source continues to deliver frames
    END_PASS = auto()  # after a seek, at the out mark, or on closing


class Transport:
    """Any thread may call the controls. One reader thread calls the `wait_*` methods.

    The reader makes passes over the source. Each starts at a seek position.
    """

    def __init__(self, is_live: bool, options: PlaybackOptions, is_playing: bool, start_us: float) -> None:
        self.options, self.is_playing = options, is_playing
        self._is_live, self._changed = is_live, threading.Condition()
        self._seek_us: float | None = start_us
        self._position_us: float | None = None  # of the last frame shown
        self._origin_s: float | None = None  # the wall time of timestamp 0; None until the next frame sets it
        self._pending_step_count = 0
        self._is_closed = self._is_at_end = False

    def set_playing(self, is_playing: bool) -> None:
        with self._changed:
            if is_playing and self._is_at_end and self._seek_us is None:
                self._seek_us = self.options.in_us
            self.is_playing, self._origin_s = is_playing, None
            self._changed.notify_all()

    def set_options(self, options: PlaybackOptions) -> None:
        with self._changed:
            self.options, self._origin_s = options, self._origin_s if options.speed == self.options.speed else None
            self._changed.notify_all()

    def seek(self, timestamp_us: float) -> None:
        """Seek to the last frame at or before `timestamp_us`."""
        with self._changed:
            self._seek_us = timestamp_us
            self._changed.notify_all()

    def step(self, is_forward: bool) -> None:
        with self._changed:
            self.is_playing = False
            if is_forward:
                self._pending_step_count += not self._is_at_end
            elif self._position_us is not None and not self._is_live:
                self._seek_us = self._position_us - 1
            self._changed.notify_all()

    def reset_clock(self) -> None:
        """Make the next frame due at once."""
        with self._changed:
            self._origin_s = None

    def close(self) -> None:
        with self._changed:
            self._is_closed, self.is_playing = True, False
            self._changed.notify_all()

    def wait_for_seek(self) -> float | None:
        """Return the timestamp that the next pass starts at, or None once closed."""
        with self._changed:
            self._changed.wait_for(self.is_interrupted)
            start_us, self._seek_us, self._origin_s = self._seek_us, None, None
            self._is_at_end, self._pending_step_count = False, int(not self.is_playing)
            return None if self._is_closed else start_us

    def wait_until_due(self, request: CorrectionRequest) -> tuple[Decision, float]:
        """Return what to do with `request`, and the time on `time.perf_counter` at which it became due."""
        with self._changed:
            # A paused seek shows its frame even if another seek follows, so that scrubbing updates the image.
            while not self._is_closed and (self._seek_us is None or self._pending_step_count):
                now_s = due_s = time.perf_counter()
                if self._pending_step_count:
                    self._pending_step_count -= 1
                elif not self.is_playing:
                    if self._is_live:
                        return Decision.SKIP, now_s
                    self._changed.wait()
                    continue
                elif request.frame.stamp_us > self.options.out_us:
                    break
                elif not self._is_live and (due_s := self._get_due_time_s(request, now_s)) > now_s + 1e-6:
                    self._changed.wait(due_s - now_s)
                    continue
                self._position_us = request.frame.stamp_us
                return Decision.SHOW, due_s
        return Decision.END_PASS, time.perf_counter()

    def wait_for_end_of_pass(self, period_us: float) -> bool:
        """Loop after one more frame period, or pause at the end. Return whether playback has ended."""
        with self._changed:
            if self.is_interrupted():
                return False
            if self.options.is_looping and self.is_playing and not self._is_live:
                if not self._changed.wait_for(self.is_interrupted, period_us / 1e6 / self.options.speed):
                    self._seek_us = self.options.in_us
                return False
            self.is_playing, self._is_at_end = False, True
            return True

    def is_interrupted(self) -> bool:
        """Whether a seek or `close` has ended the current pass."""
        return self._is_closed or self._seek_us is not None

    def _get_due_time_s(self, request: CorrectionRequest, now_s: float) -> float:
        media_time_s = request.target_us / 1e6 / self.options.speed
        if self._origin_s is None or not -_MAX_LAG_S <= self._origin_s + media_time_s - now_s <= _MAX_LEAD_S:
            self._origin_s = now_s - media_time_s
        return self._origin_s + media_time_s
