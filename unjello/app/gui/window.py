"""The main window: lays out the widgets, opens sources, and shows errors and warnings."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PyQt6 import QtWidgets as W
from PyQt6.QtCore import QByteArray, Qt, QTimer
from PyQt6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent

from unjello.app.gui.banners import Action, JobBanner, MessageBanner, Severity
from unjello.app.gui.doctor_dialog import DoctorDialog
from unjello.app.gui.export_dialog import ExportDialog
from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.panels.cameras import CamerasPanel
from unjello.app.gui.panels.health import HealthPanel
from unjello.app.gui.panels.model import ModelPanel
from unjello.app.gui.panels.rig import CALIBRATION_SUFFIXES, RigPanel
from unjello.app.gui.panels.view import ViewPanel
from unjello.app.gui.panes_view import PanesView
from unjello.app.gui.recording_control import RecordingControl
from unjello.app.gui.recording_paths import RecordingPaths, RecordingPathsPrompt
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.start_page import StartPage
from unjello.app.gui.theme import apply_theme
from unjello.app.gui.transport_bar import TransportBar
from unjello.app.gui.widgets import choose_output_file, make_button, make_column, make_label
from unjello.core.errors import UnjelloError
from unjello.core.files import find_unused_path
from unjello.core.progress import ProgressCallback
from unjello.core.source import Source
from unjello.core.user_paths import get_data_path
from unjello.drivers.cameras.live_rig import LiveRig
from unjello.drivers.files.recording import open_recording
from unjello.drivers.ros.topics import AmbiguousTopicError
from unjello.drivers.simulated_rig import SimulatedRig
from unjello.model.backends.loading import SHIPPED_WEIGHTS, list_profiles
from unjello.pipeline.health import Suggestion
from unjello.pipeline.panes import save_snapshot

_REFRESH_INTERVAL_MS = 250
_TAB_WIDTH_PX = 310
_logger = logging.getLogger(__name__)


class Window(W.QMainWindow):
    def __init__(self, model: str | None = None, device: str | None = None, use_next_frame: bool | None = None) -> None:
        """An argument that is None takes its stored value."""
        super().__init__()
        apply_theme()
        self.settings = settings = Settings()
        stored_model = settings.get("model", "live")
        model = model or (stored_model if stored_model in (*SHIPPED_WEIGHTS, *list_profiles()) else "live")
        use_next_frame = settings.get("next_frame", True) if use_next_frame is None else use_next_frame
        self.session = session = Session(model, device or settings.get("device", "auto"), use_next_frame)
        self.export_dialog: ExportDialog | None = None
        self.doctor_dialog = DoctorDialog(self, session, settings)
        self._paths_prompt: RecordingPathsPrompt | None = None
        self._shown_warnings: set[str] = set()
        self.message_banner, self.job_banner = MessageBanner(), JobBanner()
        self.start_page, self.panes, self.transport_bar = StartPage(settings), PanesView(), TransportBar(session)
        self.rig_panel, self.model_panel = RigPanel(session, settings), ModelPanel(session, settings)
        self.view_panel, self.cameras_panel = ViewPanel(session, self.panes, settings), CamerasPanel(session, settings)
        self.health_panel, self.status_label = HealthPanel(), make_label(style="secondary")
        self.recording_control = RecordingControl(session, settings, self.open_path)
        self._create_toolbar()
        self._create_layout()

        session.message_posted.connect(self._show_message)
        session.message_cleared.connect(self.message_banner.hide)
        session.failed.connect(self.show_error)
        session.job_started.connect(self.job_banner.show_job)
        session.frame_ready.connect(self.panes.show_frame)
        session.source_opened.connect(self._show_source)
        session.changed.connect(self._refresh)
        self.doctor_dialog.finished.connect(self._show_start_page_if_empty)
        self.start_page.cameras_chosen.connect(self.open_cameras)
        self.start_page.recording_chosen.connect(self.open_path)
        self.start_page.demo_chosen.connect(self.open_demo)
        self._refresh_timer = QTimer(self)
        self._refresh_timer.timeout.connect(self._refresh)
        self._refresh_timer.start(_REFRESH_INTERVAL_MS)
        self._refresh()

    def show_start_page(self) -> None:
        closing_thread = self.session.close()
        self.message_banner.hide()
        self.pages.setCurrentWidget(self.start_page)
        self.start_page.refresh(closing_thread)

    def open_path(self, path: Path) -> None:
        self.open_recording(RecordingPaths(path))

    def open_recording(self, paths: RecordingPaths, rig: Path | None = None, readout_ms: float | None = None) -> None:
        self.open_source(
            lambda _: open_recording(paths.path, paths.frames, paths.stamps, paths.camera), rig, readout_ms
        )
        self._paths_prompt = RecordingPathsPrompt(
            self, paths, partial(self.open_recording, rig=rig, readout_ms=readout_ms)
        )

    def open_demo(self) -> None:
        self.open_source(SimulatedRig)

    def open_cameras(
        self,
        event_spec: str,
        frame_spec: str | None,
        overrides: tuple[dict[str, str], ...] = ({}, {}),
        rig: Path | None = None,
        readout_ms: float | None = None,
    ) -> None:
        stored = (self.settings.get(f"settings of {spec}", dict[str, str]()) for spec in (event_spec, frame_spec))
        event_settings, frame_settings = [values | override for values, override in zip(stored, overrides, strict=True)]
        self.open_source(
            partial(LiveRig.from_specs, event_spec, frame_spec, event_settings, frame_settings), rig, readout_ms
        )

    def open_source(
        self, opener: Callable[[ProgressCallback], Source], rig: Path | None = None, readout_ms: float | None = None
    ) -> None:
        self.start_page.cancel_search()
        self.panes.clear_panes()
        self._shown_warnings, self._paths_prompt = set(), None
        self.session.open(opener, rig, readout_ms).finished.connect(self._show_start_page_if_empty)

    def show_error(self, error: BaseException) -> None:
        if not isinstance(error, UnjelloError | OSError):
            _logger.error("%s", error, exc_info=error)
            text = f"Unjello failed: {error!r}. The details are in {get_data_path('unjello.log')}."
            self.message_banner.show_message(Severity.ERROR, text)
            return
        _logger.error("%s", error)
        if (prompt := self._paths_prompt) and isinstance(error, AmbiguousTopicError):
            text = f"The bag has several topics that fit: {', '.join(error.topics)}."
            self.message_banner.show_message(
                Severity.INFO, text, ("Choose a topic...", partial(prompt.choose_topic, error))
            )
            QTimer.singleShot(0, partial(prompt.choose_topic, error))
        else:
            self.message_banner.show_message(
                Severity.ERROR, str(error), *(prompt.get_actions(str(error)) if prompt else ())
            )

    def request_close(self) -> None:
        """Close even if a modal dialog is open."""
        for widget in W.QApplication.topLevelWidgets():
            if isinstance(widget, W.QDialog):
                widget.reject()
        self.close()

    def dragEnterEvent(self, event: QDragEnterEvent | None) -> None:
        if event is not None and _get_dropped_path(event) is not None:
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent | None) -> None:
        if event is not None and (path := _get_dropped_path(event)) is not None:
            is_recording = path.name.lower() in ("events.txt", "metadata.yaml")
            is_calibration = path.suffix.lower() in CALIBRATION_SUFFIXES and not is_recording
            (self.rig_panel.load_calibration if is_calibration else self.open_path)(path)

    def closeEvent(self, event: QCloseEvent | None) -> None:
        for key, state in (("geometry", self.saveGeometry()), ("split", self._splitter.saveState())):
            self.settings.put(key, state.toHex().data().decode())
        self.settings.put("tab", self.tabs.currentIndex())
        self._refresh_timer.stop()
        self.hide()
        self.doctor_dialog.reject()
        self.session.close().join()  # its threads must not outlive the Qt objects that they signal

    def _create_toolbar(self) -> None:
        self.home_button = make_button("Home", self.show_start_page, "Ctrl+H")
        open_button = make_button("Open...", self.start_page.choose_file, "Ctrl+O")
        self.doctor_button = make_button(
            "Doctor...", self._open_doctor_dialog, "Ctrl+I", "Check the cameras step by step"
        )
        self.calibrate_button = make_button(
            "Calibrate", self._start_calibration, "Ctrl+K", "Find the readout, the clock offset and the alignment"
        )
        self.adapt_button = make_button(
            "Adapt", self._start_adaptation, "Ctrl+T", "Tune the model to the last few seconds"
        )
        self.export_button = make_button("Export...", self._open_export_dialog, "Ctrl+E")
        self.snapshot_button = make_button("Snapshot", self._save_snapshot, "Ctrl+S", "Save the panes as a PNG file")
        toolbar = W.QToolBar()
        toolbar.setObjectName("tools")
        toolbar.setMovable(False)
        for group in (
            (self.home_button, open_button),
            (self.doctor_button, self.calibrate_button, self.adapt_button),
            (self.recording_control.button, self.export_button, self.snapshot_button),
        ):
            if toolbar.actions():
                toolbar.addSeparator()
            for button in group:
                toolbar.addWidget(button)
        self.addToolBar(toolbar)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.NoContextMenu)

    def _create_layout(self) -> None:
        self.setAcceptDrops(True)
        self.resize(1280, 690)
        self.tabs, viewer, self._splitter = W.QTabWidget(), W.QWidget(), W.QSplitter()
        self._panels = {
            "Health": self.health_panel,
            "View": self.view_panel,
            "Rig": self.rig_panel,
            "Model": self.model_panel,
            "Cameras": self.cameras_panel,
        }
        for name, panel in self._panels.items():
            scroll_area = W.QScrollArea()
            scroll_area.setWidget(panel)
            scroll_area.setWidgetResizable(True)
            self.tabs.addTab(scroll_area, name)
        self.tabs.setMinimumWidth(_TAB_WIDTH_PX)
        viewer_layout = make_column(viewer, self.panes, self.transport_bar)
        viewer_layout.setContentsMargins(0, 0, 0, 0)
        viewer_layout.setStretch(0, 1)
        self._splitter.addWidget(viewer)
        self._splitter.addWidget(self.tabs)
        self._splitter.setStretchFactor(0, 1)
        self._splitter.setSizes([1000, _TAB_WIDTH_PX])
        self.pages, central_widget, status_bar = W.QStackedWidget(), W.QWidget(), W.QStatusBar()
        self.pages.addWidget(self.start_page)
        self.pages.addWidget(self._splitter)
        layout = make_column(central_widget, self.message_banner, self.job_banner, self.pages)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(1)
        layout.setStretch(2, 1)
        self.status_label.setSizePolicy(W.QSizePolicy.Policy.Ignored, W.QSizePolicy.Policy.Fixed)
        status_bar.addWidget(self.status_label, 1)
        self.setCentralWidget(central_widget)
        self.setStatusBar(status_bar)
        self.restoreGeometry(QByteArray.fromHex(self.settings.get("geometry", "").encode()))
        self._splitter.restoreState(QByteArray.fromHex(self.settings.get("split", "").encode()))
        self.tabs.setCurrentIndex(self.settings.get("tab", 0))

    def _show_message(self, severity: Severity, text: str, actions: list[Action]) -> None:
        self.message_banner.show_message(severity, text, *actions)

    def _show_start_page_if_empty(self) -> None:
        if self.session.source is None and self.session.job is None and self.isVisible():
            self.pages.setCurrentWidget(self.start_page)
            self.start_page.refresh()

    def _show_source(self) -> None:
        source, prompt = self.session.source, self._paths_prompt
        assert source is not None
        self.pages.setCurrentWidget(self._splitter)
        self.panes.set_has_frames(source.has_frames)
        if source.path is not None:
            self.settings.add_recent_path(source.path)
        if not source.has_frames:
            actions = [("Choose the frames...", prompt.choose_frames)] if prompt and source.event_path else []
            text = f"{source.name} has no frames, so only its events are shown: correction needs both."
            self.message_banner.show_message(Severity.INFO, text, *actions)
        elif not source.has_events and self.session.rig is None:
            self._select_tab("Rig")

    def _refresh(self) -> None:
        session, source, reporter = self.session, self.session.source, self.session.reporter
        is_idle, has_rig = session.job is None, session.rig is not None
        has_both_streams = source is not None and source.has_events and source.has_frames
        can_export = source is not None and not source.is_endless and (has_rig or not source.has_frames)
        self.setWindowTitle("Unjello" if source is None else f"{source.name} - Unjello".replace("[*]", "[*][*]"))
        self.home_button.setEnabled(source is not None)
        self.doctor_button.setEnabled(source is None or source.is_live)
        self.calibrate_button.setEnabled(is_idle and has_both_streams)
        self.adapt_button.setEnabled(is_idle and has_both_streams and has_rig)
        self.export_button.setEnabled(is_idle and can_export)
        self.snapshot_button.setEnabled(session.health.frame is not None)
        self.recording_control.refresh()
        self.cameras_panel.refresh()
        self.status_label.setText(reporter.format_status() if reporter else "")
        readings = reporter.get_readings() if reporter else []
        if readings or source is None:  # a restarted player has none for a moment
            self.health_panel.show_readings(readings)
            if (title := "Health" + " !" * any(reading.advice for reading in readings)) != self.tabs.tabText(0):
                self.tabs.setTabText(0, title)
        if source is not None and reporter is not None:
            self._show_warnings(source)

    def _show_warnings(self, source: Source) -> None:
        """Each is shown once. Only a live source's notes replace another message."""
        banner, prompt = self.message_banner, self._paths_prompt
        notes = [*source.notes, *[f"{source.name} is damaged. All that can be read is shown."] * source.is_damaged]
        warnings: dict[str, list[Action]] = {note: prompt.get_actions(note) if prompt else [] for note in notes}
        if self.session.job is None and (suggestion := self.session.health.suggestion) is not None:
            is_calibration = suggestion is Suggestion.CALIBRATE
            warnings[suggestion] = [
                ("Calibrate again", self._start_calibration) if is_calibration else ("Adapt", self._start_adaptation)
            ]
        if source.is_live and banner.get_text() in self._shown_warnings - warnings.keys():  # the cause is gone
            self._shown_warnings.discard(banner.get_text())
            banner.hide()
        for text, actions in warnings.items():
            if text not in self._shown_warnings and (banner.isHidden() or (source.is_live and text in notes)):
                self._shown_warnings.add(text)
                banner.show_message(Severity.WARNING, text, *actions)
                _logger.warning("%s", text)

    def _select_tab(self, name: str) -> None:
        self.tabs.setCurrentIndex(list(self._panels).index(name))

    def _start_calibration(self) -> None:
        self._select_tab("Rig")
        self.rig_panel.start_calibration()

    def _start_adaptation(self) -> None:
        self._select_tab("Model")
        self.model_panel.start_adaptation()

    def _open_doctor_dialog(self) -> None:
        if not self.doctor_dialog.isVisible():
            self.start_page.cancel_search()  # both would open the same devices
            self.doctor_dialog.start_checks()
        self.doctor_dialog.show()
        self.doctor_dialog.raise_()

    def _open_export_dialog(self) -> None:
        if self.export_dialog is not None:
            self.export_dialog.deleteLater()
        self.export_dialog = ExportDialog(self, self.session, self.settings)
        self.export_dialog.open()

    def _save_snapshot(self) -> None:
        """It asks for the path unless the user has chosen an output directory before."""
        source, frame = self.session.source, self.session.health.frame
        if source is None or frame is None:
            return
        path = find_unused_path(self.settings.get_output_directory() / "unjello-snapshot.png")
        if not self.settings.has_output_directory():
            if (chosen_path := choose_output_file(self, "Save the snapshot", path, source.input_paths)) is None:
                return
            path = chosen_path
            self.settings.set_output_directory(path.parent)
        job = BackgroundJob(lambda _: save_snapshot(frame.panes, path))
        job.succeeded.connect(lambda _: self.message_banner.show_message(Severity.SUCCESS, f"Saved {path}."))
        job.failed.connect(self.show_error)
        job.start()


def _get_dropped_path(event: QDropEvent) -> Path | None:
    data = event.mimeData()
    return next((Path(url.toLocalFile()) for url in (data.urls() if data else []) if url.isLocalFile()), None)
