"""Follows the offset between the frame clock and the event clock from frame to frame, and counts mismatches.

Triggers fix the offset up to whole frame periods. With two live cameras, `offset_search` decides the rest.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.core.timestamps import count_missing_frames, smooth_timestamps
from unjello.core.triggers import find_nearest, get_edge_times
from unjello.drivers.cameras.live_buffer import LiveBuffer
from unjello.pipeline.offset_search import OffsetSearch

_MEDIAN_LENGTH = 9
_TOLERANCE_US = 1500  # between a pulse and where it is expected, once locked
_MAX_ACQUISITION_US = 15_000  # the first pulse is looked for this far away, or 0.4 periods
_RELOCK_FRAME_COUNT = 4  # consecutive frames that agree on a new offset
_DEFAULT_PERIOD_US = 33_333
_RESTART_US = 500_000
_SEARCH_INTERVAL_US = 600_000


@dataclass
class SyncReport:
    frame_count: int = 0
    matched_count: int = 0  # frames with a trigger pulse
    unmatched_count: int = 0
    spurious_pulse_count: int = 0
    lost_frame_count: int = 0  # before they reached Unjello; frames that a slow reader skips are not included
    slip_count: int = 0  # jumps of the clock offset, each followed by a new lock
    frame_clock_restart_count: int = 0
    event_clock_restart_count: int = 0

    def describe_mismatches(self) -> list[str]:
        counts = {
            "Frames with no trigger pulse": self.unmatched_count,
            "Trigger pulses with no frame": self.spurious_pulse_count,
            "Frames lost before they reached Unjello": self.lost_frame_count,
            "Jumps of the clock offset": self.slip_count,
            "Restarts of the frame clock": self.frame_clock_restart_count,
            "Restarts of the event clock": self.event_clock_restart_count,
        }
        return [f"{description}: {count}." for description, count in counts.items() if count]


class ClockTracker:
    def __init__(self, source: Source, rig: Rig, report: SyncReport) -> None:
        self._source, self._rig, self._report = source, rig, report
        self._live = source if isinstance(source, LiveBuffer) else None
        self._pulses_us: np.ndarray | None = None
        self._intervals_us = deque[int](maxlen=_MEDIAN_LENGTH)
        self._corrections_us = deque[int](maxlen=_MEDIAN_LENGTH)  # of the rig's offset, by the last matched pulses
        self._candidates_us: list[int] = []  # corrections that the last unmatched frames agree on
        self._last_pulse_us: int | None = None
        self._is_locked = False
        self._frame_shift_us = self.event_shift_us = 0  # these continue each clock across its restarts
        self._executor = ThreadPoolExecutor(1)
        self._search: OffsetSearch | None = None
        self._pending_search: tuple[Future[int | None], int] | None = None  # with the correction that it tests
        self._next_search_us = 0

    def iterate_monotonic_frames(self, frames: Iterator[Frame]) -> Iterator[tuple[Frame, bool]]:
        """Yield each frame with a timestamp that never decreases, and whether it follows a restart of its clock."""
        smoothed_us, previous_us = self._smooth_timestamps(), None
        for frame in frames:
            timestamp_us = smoothed_us.get(frame.stamp_us, frame.stamp_us) + self._frame_shift_us
            has_restarted = previous_us is not None and timestamp_us < previous_us
            if previous_us is not None and has_restarted:
                self._report.frame_clock_restart_count += 1
                self._frame_shift_us += previous_us + self._get_period_us() - timestamp_us
                timestamp_us = previous_us + self._get_period_us()
            elif self._live is not None:
                self._report.lost_frame_count = self._live.losses.frame_count
            elif previous_us is not None and timestamp_us > previous_us:
                interval_us = timestamp_us - previous_us
                if len(self._intervals_us) > 2:
                    self._report.lost_frame_count += count_missing_frames(interval_us, self._get_period_us())
                self._intervals_us.append(interval_us)
            previous_us = timestamp_us
            yield frame if timestamp_us == frame.stamp_us else replace(frame, stamp_us=timestamp_us), has_restarted

    def get_offset_us(self, frame: Frame) -> int:
        """Return the best estimate so far of the event clock minus the frame clock."""
        # Clocks that restart together are one clock, so the offset holds. Otherwise only continuity is known.
        is_one_clock = self._report.frame_clock_restart_count == self._report.event_clock_restart_count
        restart_shift_us = self.event_shift_us - self._frame_shift_us if is_one_clock else 0
        return self._rig.compute_offset_us(frame.stamp_us) + restart_shift_us + self._get_correction_us()

    def update_offset(self, frame: Frame) -> None:
        """Match the frame to its trigger pulse, by time. Call this once the events have been read past the frame."""
        self._report.frame_count += 1
        live = self._live if self._source.has_two_clocks else None
        if live is not None:
            self._apply_search_result(live)
        if self._rig.clock.pulse_edge is not None:
            self._is_locked = self._match_pulse(frame, self._rig.clock.pulse_edge)
            self._report.matched_count += self._is_locked
            self._report.unmatched_count += not self._is_locked
        if live is not None:
            if self._is_locked:
                live.clock.refine_offset(self._get_correction_us())
            self._start_search(live, frame)

    def _smooth_timestamps(self) -> dict[int, int]:
        if not self._rig.clock.smooth_stamps or self._source.is_endless:
            return {}
        timestamps_us = self._source.read_timestamps_us()
        runs = np.split(timestamps_us, np.flatnonzero(np.diff(timestamps_us) < -_RESTART_US) + 1)
        smoothed_us = np.concatenate([smooth_timestamps(run) for run in runs])
        return dict(zip(timestamps_us.tolist(), smoothed_us.tolist(), strict=True))

    def _get_period_us(self) -> int:
        if self._live is not None:
            return self._live.frame_period_us or _DEFAULT_PERIOD_US
        return round(median(self._intervals_us or [_DEFAULT_PERIOD_US]))

    def _get_correction_us(self) -> int:
        if self._corrections_us:
            return round(median(self._corrections_us))
        return 0 if self._live is None else self._live.clock.offset_correction_us

    def _match_pulse(self, frame: Frame, edge: str) -> bool:
        if self._pulses_us is None or self._source.is_endless:
            self._pulses_us = get_edge_times(self._source.read_trigger_edges(), edge)
        pulses_us, period_us, correction_us = self._pulses_us, self._get_period_us(), self._get_correction_us()
        if not len(pulses_us):
            return False
        expected_us = frame.stamp_us + self.get_offset_us(frame) + self._rig.clock.pulse_lag_us - self.event_shift_us
        uncorrected_us = expected_us - correction_us

        def find_correction_us(near_us: int) -> int:
            return int(find_nearest(pulses_us, np.array(uncorrected_us + near_us))) - uncorrected_us

        measured_us = find_correction_us(correction_us)
        is_acquiring = len(self._corrections_us) < 3
        tolerance_us = min(0.4 * period_us, _MAX_ACQUISITION_US if is_acquiring else _TOLERANCE_US)
        if abs(measured_us - correction_us) > tolerance_us:
            # Half a period away, the nearest pulse alternates between two, so the first candidate decides.
            first_us = self._candidates_us[0] if self._candidates_us else None
            if first_us is not None and abs(find_correction_us(first_us) - first_us) < tolerance_us:
                measured_us = find_correction_us(first_us)
                self._candidates_us.append(measured_us)
            else:
                self._candidates_us = [measured_us] if abs(measured_us - correction_us) < 0.6 * period_us else []
            if len(self._candidates_us) < _RELOCK_FRAME_COUNT:
                return False
            self._report.slip_count += not is_acquiring
            self._restart_lock(self._candidates_us[:-1])
            if self._live is not None:
                self._live.clock.revoke_confirmation()
        self._corrections_us.append(measured_us)
        self._candidates_us, pulse_us = [], uncorrected_us + measured_us
        if self._last_pulse_us is not None and pulse_us > self._last_pulse_us:
            pulse_count = int(np.ptp(np.searchsorted(pulses_us, [self._last_pulse_us, pulse_us])))
            period_count = round((pulse_us - self._last_pulse_us) / period_us)
            self._report.spurious_pulse_count += max(pulse_count - period_count, 0)
        self._last_pulse_us = pulse_us
        return True

    def _restart_lock(self, corrections_us: list[int]) -> None:
        self._corrections_us = deque(corrections_us, _MEDIAN_LENGTH)
        self._candidates_us, self._last_pulse_us, self._pending_search = [], None, None

    def _apply_search_result(self, live: LiveBuffer) -> None:
        if self._pending_search is not None and self._pending_search[0].done():
            (future, tested_us), self._pending_search = self._pending_search, None
            if (error_us := future.result()) is not None:
                self._report.slip_count += bool(error_us) and live.clock.is_offset_confirmed
                live.clock.confirm_offset(tested_us + error_us)
                if error_us:
                    self._restart_lock([])
        # Until the images have decided, the locked pulse is the nearest to what the arrival times give.
        distance_us = abs(self._get_correction_us() - live.clock.offset_correction_us)
        if distance_us > self._get_period_us() / 2 + _TOLERANCE_US:
            self._restart_lock([])

    def _start_search(self, live: LiveBuffer, frame: Frame) -> None:
        is_due = self._pending_search is None and frame.stamp_us >= self._next_search_us and not self._candidates_us
        if is_due and live.frame_period_us and self._rig.shutter.readout_us:  # an uncalibrated rig has no readout
            self._next_search_us = frame.stamp_us + _SEARCH_INTERVAL_US
            arguments = *live.get_recent_samples(), self.get_offset_us(frame), live.frame_period_us, self._is_locked
            self._pending_search = self._executor.submit(self._run_search, frame, arguments), self._get_correction_us()

    def _run_search(self, frame: Frame, arguments: tuple[Any, ...]) -> int | None:
        if self._search is None or self._search.frame_size != frame.size:
            self._search = OffsetSearch(self._rig, frame, self._source.event_size)
        return self._search.find_offset_error_us(*arguments)
