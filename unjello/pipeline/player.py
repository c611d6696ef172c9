"""Plays a source in real time: the transport paces it, the scheduler corrects it, and `panes` draws it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from math import inf

import numpy as np

from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.base import Backend
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.panes import DisplayOptions, Panes, add_result, draw_input_panes
from unjello.pipeline.preview import make_preview_rig
from unjello.pipeline.scheduler import Job, PreparedRequest, Scheduler, get_capture_time_s
from unjello.pipeline.synchronizer import get_last_data_us, synchronize
from unjello.pipeline.targets import set_target_time
from unjello.pipeline.transport import Decision, PlaybackOptions, Transport

_BEHIND_RECORDER_INTERVAL_S = 0.5  # between displayed frames while the recorder needs the CPU


@dataclass(frozen=True)
class RenderOptions:
    """What is computed for each frame. It may change during playback."""

    backend: Backend | None = None
    comparison_backend: Backend | None = None
    at: float = 0.5
    display: DisplayOptions = field(default_factory=DisplayOptions)


@dataclass(frozen=True, eq=False)
class DisplayFrame:
    panes: Panes
    comparison_image: np.ndarray | None
    request: CorrectionRequest  # after load control
    state: StreamState
    subsample_stride: int
    arrival_time_s: float  # of the last data that it needs, on `time.perf_counter`

    @property
    def is_corrected(self) -> bool:
        return self.panes.corrected is not None

    @property
    def data_delay_s(self) -> float:
        """The time from the target instant to the last data."""
        return (get_last_data_us(self.request) - self.request.target_us) / 1e6


class Player:
    """Without a rig, it shows the frames and the events and corrects nothing.

    `on_output` is called when `take_frame` may have a result, and `on_end` when playback reaches the end. Both are
    called from other threads, with no lock held.
    """

    def __init__(
        self,
        source: Source,
        rig: Rig | None,
        options: RenderOptions,
        playback: PlaybackOptions,
        on_output: Callable[[], object],
        on_end: Callable[[], object],
        *,
        use_next_frame: bool = True,
        is_playing: bool = True,
        start_us: float = -inf,
    ) -> None:
        self.options, self.report = options, SyncReport()
        self.transport = Transport(source.is_live, playback, is_playing, start_us)
        self._source, self._rig, self.use_next_frame, self._on_end = source, rig, use_next_frame, on_end
        self._current_request: CorrectionRequest | None = None
        self._submit_lock = threading.Lock()  # so that a redraw never follows a newer frame or newer options
        self._last_due_s = -inf
        self._warmed_up = set[object]()
        self._drawing_executor = ThreadPoolExecutor(1, "unjello-drawing")
        self._scheduler = Scheduler[DisplayFrame](is_lossless=False, can_downscale=True, on_output=on_output)
        self.counts = self._scheduler.counts
        self._scheduler.start_producer(self._play_source, can_block=source.is_live)

    @property
    def _period_us(self) -> float:
        return 0 if self._current_request is None else self._current_request.timing.period_us

    def take_frame(self) -> DisplayFrame | None:
        """Return the newest finished frame without blocking. Raises the exception that ended playback."""
        return self._scheduler.get_output(timeout_s=0)

    def set_playing(self, is_playing: bool) -> None:
        self.transport.set_playing(is_playing)
        self._redraw_if_paused()

    def set_options(self, options: RenderOptions) -> None:
        self.options = options
        self._redraw_if_paused()

    def close(self) -> None:
        self.transport.close()
        self._scheduler.close()
        self._drawing_executor.shutdown()
        self._current_request = None

    def _play_source(self) -> None:
        rig = self._rig or make_preview_rig(self._source)
        while (start_us := self.transport.wait_for_seek()) is not None:
            self.report = SyncReport()
            for request in synchronize(
                self._source, rig, self.use_next_frame, start_us, self.report, self._period_us, lambda: self.options.at
            ):
                decision, due_s = self.transport.wait_until_due(request)
                if decision is Decision.END_PASS:
                    break
                if decision is Decision.SHOW:
                    self._show_request(request, due_s)
            if not self.transport.is_interrupted():
                self._scheduler.wait_until_idle()
            if self.transport.wait_for_end_of_pass(self._period_us):
                self._redraw_if_paused()
                self._on_end()

    def _show_request(self, request: CorrectionRequest, due_s: float) -> None:
        recorder = self._source.recorder
        is_recorder_behind = recorder is not None and recorder.is_behind and self.transport.is_playing
        if is_recorder_behind and due_s < self._last_due_s + _BEHIND_RECORDER_INTERVAL_S:
            self._scheduler.count_dropped_frame()
            return
        self._last_due_s = due_s
        with self._submit_lock:
            self._current_request, is_playing = request, self.transport.is_playing
            self._submit_request(request, due_s, is_playing)
        configuration = request.frame.size, request.is_single_frame, request.has_events, self.options.backend
        if not self._source.is_live and (configuration not in self._warmed_up or not is_playing):
            # A recording waits for compilation instead of dropping frames, and a seek is not slowed by read-ahead.
            self._scheduler.wait_until_idle()
            self._warmed_up.add(configuration)
            self.transport.reset_clock()

    def _redraw_if_paused(self) -> None:
        """A paused frame is computed at full resolution."""
        with self._submit_lock:
            if (request := self._current_request) is not None and not self.transport.is_playing:
                self._submit_request(request, time.perf_counter(), is_playing=False, is_counted=False)

    def _submit_request(
        self, request: CorrectionRequest, arrival_time_s: float, is_playing: bool, is_counted: bool = True
    ) -> None:
        options = self.options
        self._scheduler.submit(
            Job(
                set_target_time(request, options.at),
                options.backend if self._rig else None,
                partial(self._render_frame, options, arrival_time_s),
                request.timing.period_us / 1e6 / self.transport.options.speed if is_playing else None,
                get_capture_time_s(self._source, request) if is_playing else None,
                is_counted,
            )
        )

    def _render_frame(self, options: RenderOptions, arrival_time_s: float, prepared: PreparedRequest) -> DisplayFrame:
        request, state, subsample_stride = prepared
        input_panes = self._drawing_executor.submit(
            lambda: draw_input_panes(state.observe(request).get_registration(), options.display)
        )
        result = options.backend.correct(request, state) if options.backend and self._rig else None
        comparison_image = None
        if result is not None and options.comparison_backend is not None:
            comparison_image = options.comparison_backend.correct(request, state).output.to_bgr8()
        panes = add_result(input_panes.result(), result, options.display.view)
        return DisplayFrame(panes, comparison_image, request, state, subsample_stride, arrival_time_s)
