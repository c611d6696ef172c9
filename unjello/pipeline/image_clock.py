"""Moves events and IMU samples from the event camera's clock to the corrected images' clock."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from math import inf

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.model.result import CorrectionResult
from unjello.pipeline.correction import OutputSchedule

_MARGIN_US = 100_000  # around a partial export, so that its first and last images have data on both sides
RESTART_STEP_US = 100_000  # a smaller backward step is jitter
_MAX_BATCH_LENGTH = 2_000_000


class ImageClockStream:
    """Passes each sample to `write` with the result nearest to it in time, whose clock offset it gets.

    `read(start_us)` yields arrays with a "t" field. `write` receives copies, whose timestamps never decrease.
    """

    def __init__(
        self,
        read: Callable[[float], Iterator[np.ndarray]],
        write: Callable[[list[np.ndarray], CorrectionResult], None],
        schedule: OutputSchedule,
    ) -> None:
        self._read, self._write = read, write
        self._is_start_bounded, self._is_end_bounded = schedule.start_us > -inf, schedule.end_us < inf
        self._packets: Iterator[np.ndarray] = iter(())
        self._pending: np.ndarray | None = None
        self._result: CorrectionResult | None = None
        self._start_us = self._last_read_us = self._last_written_us = -inf

    def advance(self, result: CorrectionResult) -> None:
        if self._result is not None:
            self._write_until((self._result.request.event_target_us + result.request.event_target_us) / 2)
        else:
            self._start_us = result.request.event_target_us - _MARGIN_US if self._is_start_bounded else -inf
            self._packets = self._read(self._start_us)
        self._result = result

    def finish(self) -> None:
        if self._result is not None:
            self._write_until(self._result.request.event_target_us + _MARGIN_US if self._is_end_bounded else inf)

    def _write_until(self, end_us: float) -> None:
        assert self._result is not None
        batch, batch_length = [], 0
        for packet in self._read_until(end_us):
            packet = packet.copy()
            timestamps_us = packet["t"] - self._result.request.rig.offset_us
            timestamps_us[0] = max(timestamps_us[0], self._last_written_us)
            packet["t"] = np.maximum.accumulate(timestamps_us)
            self._last_written_us = int(packet["t"][-1])
            batch.append(packet)
            if (batch_length := batch_length + len(packet)) > _MAX_BATCH_LENGTH:
                self._write(batch, self._result)
                batch, batch_length = [], 0
        if batch:
            self._write(batch, self._result)

    def _read_until(self, end_us: float) -> Iterator[np.ndarray]:
        while (packet := next(self._packets, None) if self._pending is None else self._pending) is not None:
            timestamps_us = packet["t"]
            if self._pending is None:
                if min(timestamps_us[0] - self._last_read_us, np.diff(timestamps_us).min(initial=0)) < -RESTART_STEP_US:
                    raise UnjelloError(
                        "The event camera's clock restarts during the recording, so its events and IMU samples cannot "
                        "be put on the images' clock. Export the part before the restart with `end`."
                    )
                self._last_read_us = int(timestamps_us[-1])
            first, last = bisect_left(timestamps_us, self._start_us), bisect_left(timestamps_us, end_us)
            self._pending = packet[last:] if last < len(packet) else None
            if first < last:
                yield packet[first:last]
            if self._pending is not None:
                return
