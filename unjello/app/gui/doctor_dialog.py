"""Runs the steps of `unjello doctor`, and shows each result as it arrives."""

from functools import partial

from PyQt6 import QtWidgets as W
from PyQt6.QtCore import Qt

from unjello.app.gui import theme
from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import (
    choose_output_file,
    make_button,
    make_column,
    make_label,
    make_progress_bar,
    make_row,
)
from unjello.core.files import find_unused_path, write_atomically
from unjello.core.source import Source
from unjello.pipeline.doctor import STEP_TITLES, CheckResult, format_report, run_checks

_STATUS_COLORS = {"passed": theme.SUCCESS, "warning": theme.WARNING, "failed": theme.ERROR}


class DoctorDialog(W.QDialog):
    """It is not modal, so that the panes and the focus meters can be used meanwhile."""

    def __init__(self, parent: W.QWidget, session: Session, settings: Settings) -> None:
        super().__init__(parent)
        self._session, self._settings = session, settings
        self._source: Source | None = None
        self._job: BackgroundJob | None = None
        self.results: list[CheckResult] = []
        self.setWindowTitle("Doctor")
        self.resize(640, 560)
        self.step_labels: dict[str, tuple[W.QLabel, W.QLabel, W.QLabel]] = {}
        steps, grid, scroll_area = W.QWidget(), W.QGridLayout(), W.QScrollArea()
        for index, title in enumerate(STEP_TITLES):
            self.step_labels[title] = status, finding, remedy = (
                make_label(),
                make_label(word_wrap=True),
                make_label(style="advice", word_wrap=True),
            )
            grid.addWidget(status, 3 * index, 0)
            for offset, label in enumerate((make_label(title, "heading"), finding, remedy)):
                label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)  # remedies hold commands
                grid.addWidget(label, 3 * index + offset, 1)
        grid.setColumnMinimumWidth(0, 70)
        grid.setColumnStretch(1, 1)
        make_column(steps, grid, None)
        scroll_area.setWidget(steps)
        scroll_area.setWidgetResizable(True)
        self.instruction_label, self._progress_bar = make_label(style="heading", word_wrap=True), make_progress_bar()
        self.run_button = make_button("Run again", self.start_checks)
        self.save_button = make_button("Save the report...", self._save_report, tooltip="No images or personal paths")
        buttons = make_row(self.run_button, self.save_button, None, make_button("Close", self.reject))
        make_column(self, scroll_area, self.instruction_label, self._progress_bar, buttons)
        self.finished.connect(self._cancel_checks)
        session.changed.connect(self._close_if_source_closed)

    def start_checks(self) -> None:
        self._cancel_checks()
        source = self._session.source
        self._source = source = source if source is not None and source.is_live else None
        self.results = []
        for status, finding, remedy in self.step_labels.values():
            status.setText("waiting")
            status.setStyleSheet(f"color: {theme.SECONDARY}")
            finding.hide()
            remedy.hide()

        def run(job: BackgroundJob) -> None:
            for result in run_checks(source, progress=job.report_progress):
                job.post(partial(self._show_result, result))

        self._job = job = BackgroundJob(run)
        job.progressed.connect(self._show_progress)
        job.succeeded.connect(lambda _: self._show_end("" if source else "Connect the cameras to run the other steps."))
        job.failed.connect(lambda _: self._show_end("The checks stopped."))
        job.failed.connect(self._session.failed)
        self._show_progress("Checking...", 0)
        job.start()

    def _cancel_checks(self) -> None:
        if self._job is not None:
            self._job.cancel()

    def _close_if_source_closed(self) -> None:
        if self._source is not None and self._source is not self._session.source:
            self._source = None
            self.reject()

    def _show_progress(self, instruction: str, fraction: float) -> None:
        self.instruction_label.setText(instruction)
        self._progress_bar.setValue(round(100 * fraction))
        self._set_running(True)

    def _show_end(self, text: str) -> None:
        self.instruction_label.setText(text)
        self._set_running(False)

    def _set_running(self, is_running: bool) -> None:
        self._progress_bar.setVisible(is_running)
        self.run_button.setEnabled(not is_running)
        self.save_button.setEnabled(not is_running)

    def _show_result(self, result: CheckResult) -> None:
        self.results.append(result)
        status, finding, remedy = self.step_labels[result.title]
        status.setText(result.status)
        status.setStyleSheet(f"color: {_STATUS_COLORS.get(result.status, theme.SECONDARY)}")
        for label, text in ((finding, result.finding), (remedy, result.remedy)):
            label.setText(text)
            label.setVisible(bool(text))

    def _save_report(self) -> None:
        default_path = find_unused_path(self._settings.get_output_directory() / "unjello-doctor.json")
        if path := choose_output_file(self, "Save the report", default_path, ()):
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(format_report(self.results, self._source), "utf-8")
            self.instruction_label.setText(f"Saved {path}.")
