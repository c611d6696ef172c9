"""The window's model: a source, its rig, a backend and their player. Panels act through it and observe it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from PyQt6.QtCore import QCoreApplication, QEvent, QObject, Qt, QTimer, pyqtSignal

from unjello.app.gui.banners import Action, Severity
from unjello.app.gui.jobs import BackgroundJob, start_thread
from unjello.core.progress import ProgressCallback
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.model.backends.base import Backend
from unjello.model.backends.loading import load_backend
from unjello.pipeline.health import HealthMonitor
from unjello.pipeline.health_readings import HealthReporter
from unjello.pipeline.player import Player, RenderOptions
from unjello.pipeline.preview import BlankFrameSource
from unjello.pipeline.rig_resolution import get_explicit_rig, needs_timing
from unjello.pipeline.transport import PlaybackOptions

_HEALTH_INTERVAL_MS = 1500


class _OpenedSource(NamedTuple):
    source: Source
    played_source: Source
    span_us: tuple[int, int] | None
    backend: Backend
    explicit_rig: Rig | None
    needs_calibration: bool


class Session(QObject):
    """Its signals arrive on the GUI thread."""

    source_opened = pyqtSignal(object)  # the explicit rig of the source, or None
    changed = pyqtSignal()  # the source, the rig, the model, the job or the playback state
    frame_ready = pyqtSignal(object)  # a DisplayFrame
    message_posted = pyqtSignal(object, str, list)  # the severity, the text and the actions
    message_cleared = pyqtSignal()
    failed = pyqtSignal(Exception)
    job_started = pyqtSignal(BackgroundJob, str)
    _posted = pyqtSignal(object, object)

    def __init__(self, model: str, device: str, use_next_frame: bool) -> None:
        super().__init__()
        self.model, self.device, self.use_next_frame = model, device, use_next_frame
        self.source: Source | None = None
        self.span_us: tuple[int, int] | None = None
        self.rig: Rig | None = None
        self.player: Player | None = None
        self.reporter: HealthReporter | None = None
        self.job: BackgroundJob | None = None  # the one long job, whose progress is shown
        self.options, self.playback, self.health = RenderOptions(), PlaybackOptions(), HealthMonitor()
        self._played_source: Source | None = None
        self._player_generation = 0  # calls that an earlier player posted are ignored
        self._is_examining = False
        self._posted.connect(self._invoke, Qt.ConnectionType.QueuedConnection)
        self._health_timer = QTimer(self)
        self._health_timer.timeout.connect(self._examine_frame)
        self._health_timer.start(_HEALTH_INTERVAL_MS)

    @property
    def is_playing(self) -> bool:
        return self.player is not None and self.player.transport.is_playing

    @property
    def position_us(self) -> float:
        return -inf if self.health.frame is None else self.health.frame.request.frame.stamp_us

    def post_message(self, severity: Severity, text: str, *actions: Action) -> None:
        self.message_posted.emit(severity, text, list(actions))

    def start_job(
        self,
        title: str,
        function: Callable[[BackgroundJob], Any],
        on_success: Callable[[Any], object],
        discard: Callable[[Any], object] = lambda _: None,
    ) -> BackgroundJob:
        """It replaces the running job."""
        if self.job is not None:
            self.job.cancel()
        self.job = job = BackgroundJob(function, discard)

        def release_job() -> None:
            if self.job is job:
                self.job = None
                self.changed.emit()

        for signal in (job.succeeded, job.failed, job.finished):
            signal.connect(release_job)
        job.succeeded.connect(on_success)
        job.failed.connect(self.failed)
        self.message_cleared.emit()
        self.job_started.emit(job, title)
        self.changed.emit()
        return job.start()

    def open(
        self, opener: Callable[[ProgressCallback], Source], rig: Path | None = None, readout_ms: float | None = None
    ) -> BackgroundJob:
        closing_thread = self.close()

        def open_source(job: BackgroundJob) -> _OpenedSource:
            closing_thread.join()  # the same cameras may be opened again
            backend = self.options.backend or load_backend(self.model, self.device)
            source = opener(job.report_progress)
            try:
                played_source = source if source.has_frames else BlankFrameSource(source)
                span_us = None if source.is_endless else played_source.get_frame_span_us()
                explicit_rig = get_explicit_rig(source, rig, readout_ms)
                needs_calibration = source.has_frames and (explicit_rig is None or needs_timing(source, explicit_rig))
                job.report_progress("Opening", 1)
            except BaseException:
                source.close()
                raise
            return _OpenedSource(source, played_source, span_us, backend, explicit_rig, needs_calibration)

        return self.start_job("Opening", open_source, self._use_source, lambda late: start_thread(late.source.close))

    def close(self) -> threading.Thread:
        """Return the thread that finishes closing the source."""
        if self.job is not None:
            self.job.cancel()
        resources = [resource for resource in (self._detach_player(), self.source) if resource is not None]
        self.source = self._played_source = self.rig = self.span_us = self.job = None
        self.health = HealthMonitor()
        self.changed.emit()
        return start_thread(lambda: [resource.close() for resource in resources])

    def set_rig(self, rig: Rig, is_playing: bool | None = None) -> None:
        self.rig = rig
        self.restart_player(is_playing)

    def load_model(self, model: str, device: str) -> BackgroundJob:
        return self.start_job(
            "Loading the model",
            lambda _: load_backend(model, device),
            lambda backend: self.use_model(model, device, backend),
        )

    def use_model(self, model: str, device: str, backend: Backend) -> None:
        self.model, self.device = model, device
        self.update_options(backend=backend, comparison_backend=None)
        self.health.reset_quality()
        self.changed.emit()

    def update_options(self, **changes: Any) -> None:
        self.options = replace(self.options, **changes)
        if self.player is not None:
            self.player.set_options(self.options)

    def update_playback(self, **changes: Any) -> None:
        self.playback = replace(self.playback, **changes)
        if self.player is not None:
            self.player.transport.set_options(self.playback)

    def set_playing(self, is_playing: bool) -> None:
        if self.player is None:
            self.restart_player(is_playing)
        else:
            self.player.set_playing(is_playing)
        self.health.reset_frame_rate()
        self.changed.emit()

    def restart_player(self, is_playing: bool | None = None) -> None:
        """Continue from the current position with the current rig."""
        if self.source is None or self._played_source is None:
            return
        is_playing = self.is_playing if is_playing is None else is_playing
        self._stop_player()
        generation, self.health = self._player_generation, HealthMonitor(self.health.frame)
        self.player = Player(
            self._played_source,
            self.rig,
            self.options,
            self.playback,
            on_output=lambda: self._posted.emit(generation, self._show_frame),
            on_end=lambda: self._posted.emit(generation, self.changed.emit),
            use_next_frame=self.use_next_frame,
            is_playing=is_playing,
            start_us=self.position_us,
        )
        self.reporter = HealthReporter(self.source, self.player, self.health)
        self.changed.emit()

    def _use_source(self, opened: _OpenedSource) -> None:
        self.source, self._played_source, self.span_us = opened.source, opened.played_source, opened.span_us
        self.update_options(backend=opened.backend, comparison_backend=None)
        self.update_playback(in_us=-inf, out_us=inf)
        self.rig = opened.explicit_rig if opened.source.has_frames and not opened.needs_calibration else None
        self.restart_player(is_playing=not opened.needs_calibration or opened.source.is_endless)
        self.source_opened.emit(opened.explicit_rig)

    def _detach_player(self) -> Player | None:
        player, self.player, self.reporter = self.player, None, None
        self._player_generation += 1
        return player

    def _stop_player(self) -> None:
        if (player := self._detach_player()) is not None:
            BackgroundJob(lambda _: player.close()).start()

    def _invoke(self, generation: int, action: Callable[[], None]) -> None:
        if generation == self._player_generation:
            action()

    def _show_frame(self) -> None:
        assert self.player is not None
        try:
            frame = self.player.take_frame()
        except Exception as error:
            self._stop_player()
            self.failed.emit(error)
            self.changed.emit()
            return
        if frame is not None:
            self.frame_ready.emit(frame)
            QCoreApplication.sendPostedEvents(None, QEvent.Type.UpdateRequest)  # paints now, ahead of other events
            self.health.record_display(frame)
            if self.health.metrics is None:
                self._examine_frame()

    def _examine_frame(self) -> None:
        source, health, backend = self.source, self.health, self.options.backend
        if source is not None and self.player is not None and not self._is_examining:
            self._is_examining = True
            job = BackgroundJob(lambda _: health.examine_frame(source, backend))
            job.finished.connect(lambda: setattr(self, "_is_examining", False))
            job.failed.connect(self.failed)
            job.start()
