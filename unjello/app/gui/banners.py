"""The banners above the panes: a message with its actions, and the progress of a job."""

from collections.abc import Callable
from enum import StrEnum, auto
from functools import partial

from PyQt6 import QtWidgets as W

from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.widgets import make_button, make_label, make_progress_bar

Action = tuple[str, Callable[[], object]]  # a button's text and its callback


class Severity(StrEnum):
    """Each has a color in the style sheet."""

    INFO = auto()
    SUCCESS = auto()
    WARNING = auto()
    ERROR = auto()


class _Banner(W.QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("banner")
        self.label, self._row = make_label(word_wrap=True), W.QHBoxLayout(self)
        self._row.setContentsMargins(12, 5, 8, 5)
        self._row.addWidget(self.label, 1)
        self.hide()


class MessageBanner(_Banner):
    def __init__(self) -> None:
        super().__init__()
        self.buttons: dict[str, W.QPushButton] = {}
        self._heading = make_label(style="heading")  # so that color is not the only sign of an error
        self._row.insertWidget(0, self._heading)

    def get_text(self) -> str:
        return "" if self.isHidden() else self.label.text()

    def show_message(self, severity: Severity, text: str, *actions: Action) -> None:
        for button in self.buttons.values():
            button.hide()
            button.deleteLater()
        self.buttons = {}
        for name, callback in (*actions, ("Dismiss", lambda: None)):
            self.buttons[name] = make_button(name, partial(self._run_action, callback))
            self._row.addWidget(self.buttons[name])
        self.label.setText(text)
        self._heading.setText(f"{severity.title()}:")
        self._heading.setVisible(severity in (Severity.WARNING, Severity.ERROR))
        self.setProperty("severity", str(severity))
        if style := self.style():  # a style sheet does not follow property changes by itself
            style.unpolish(self)
            style.polish(self)
        self.show()
        self.update()

    def _run_action(self, callback: Callable[[], object]) -> None:
        self.hide()
        callback()


class JobBanner(_Banner):
    def __init__(self) -> None:
        super().__init__()
        self._job: BackgroundJob | None = None
        self.progress_bar, self.cancel_button = make_progress_bar(), make_button("Cancel", self._cancel_job, "Esc")
        self._row.addWidget(self.progress_bar, 1)
        self._row.addWidget(self.cancel_button)

    def show_job(self, job: BackgroundJob, title: str) -> None:
        self._job = job
        self.label.setText(f"{title}...")
        self.progress_bar.setRange(0, 0)
        job.progressed.connect(self._show_progress)
        job.finished.connect(lambda: self.setVisible(self.isVisible() and self._job is not job))
        self.show()

    def _show_progress(self, stage: str, fraction: float) -> None:
        self.label.setText(stage)
        self.progress_bar.setRange(0, 100)
        self.progress_bar.setValue(round(100 * fraction))

    def _cancel_job(self) -> None:
        if self._job is not None:
            self._job.cancel()
            self.label.setText("Cancelling...")
