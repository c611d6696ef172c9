"""The Model tab: the choice of model and device, and adaptation."""

import time
from functools import partial
from pathlib import Path

import pyqtgraph as pg
from PyQt6 import QtWidgets as W

from unjello.app.gui import theme
from unjello.app.gui.banners import Action, Severity
from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import (
    make_button,
    make_column,
    make_combo_box,
    make_form,
    make_label,
    make_plot,
    make_row,
    make_spin_box,
)
from unjello.core.files import create_temporary_directory
from unjello.model.backends.base import Backend
from unjello.model.backends.loading import SHIPPED_WEIGHTS, list_devices, list_profiles, load_backend, make_profile_path
from unjello.pipeline.adaptation import CLIP_US, AdaptationResult, adapt_in_background, select_adaptation_clip

_DESCRIPTIONS = {
    "live": "Real time on two CPU cores.",
    "tma": "The best image quality. On a CPU it is for exports and paused frames.",
    "jamnet": "Frames only. It ignores the events.",
}
_MAX_TIME_LIMIT_S = 3600
_PROFILE_DESCRIPTION = "Adapted to one scene and sensor. Choose live for others."


class ModelPanel(W.QWidget):
    def __init__(self, session: Session, settings: Settings) -> None:
        super().__init__()
        self._session, self._settings = session, settings
        self._previous_model: tuple[str, Backend] | None = None  # from before the adaptation
        self._curve_points: list[tuple[float, float]] = []
        self.model_box, self.device_box = make_combo_box([]), make_combo_box(["auto", "cpu"])
        self._description = make_label(style="secondary", word_wrap=True)
        self.next_frame_box = W.QCheckBox("Wait for the next frame")
        self.next_frame_box.setToolTip("Cleaner borders and edges, for one frame more latency")
        self.next_frame_box.setChecked(session.use_next_frame)
        self.name_edit, self.time_limit_box = W.QLineEdit(), make_spin_box(3, _MAX_TIME_LIMIT_S, 0, " s")
        self.name_edit.setPlaceholderText("after the source")
        self.time_limit_box.setValue(settings.get("adapt_s", 60.0))
        plot = make_plot("Progress", "Score, dB")
        plot.setXRange(0, 1)
        plot.setFixedHeight(170)
        self.curve = plot.plot(pen=pg.mkPen(theme.ACCENT, width=2), symbol="o", symbolSize=5, symbolBrush=theme.ACCENT)
        self.compare_button = make_button("Before and after", self._apply_comparison)
        self.compare_button.setCheckable(True)
        self.revert_button = make_button("Revert", self._revert_model, tooltip="Use the model from before adapting")
        make_column(
            self,
            make_form(("Model", self.model_box), ("Device", self.device_box)),
            self._description,
            self.next_frame_box,
            make_label("Adaptation", "heading"),
            make_form(("Profile name", self.name_edit), ("Time limit", self.time_limit_box)),
            plot,
            make_row(self.compare_button, self.revert_button),
            None,
        )
        for box in (self.model_box, self.device_box):
            box.textActivated.connect(self._load_selected_model)
        self.next_frame_box.toggled.connect(self._set_use_next_frame)
        session.changed.connect(self._refresh)
        session.source_opened.connect(self._list_devices)
        self._refresh()

    def start_adaptation(self, time_limit_s: float | None = None) -> None:
        """`time_limit_s` defaults to the value in the panel."""
        session, source, rig = self._session, self._session.source, self._session.rig
        if source is None or rig is None:
            return
        model, device, duration_s = session.model, session.device, time_limit_s or self.time_limit_box.value()
        end_us = max(session.position_us, session.span_us[0] + CLIP_US) if session.span_us else session.position_us
        path = make_profile_path(self.name_edit.text() or f"{Path(source.name).stem} {time.strftime('%Y-%m-%d')}")

        def adapt(job: BackgroundJob) -> tuple[AdaptationResult, Backend | None]:
            def report_progress(fraction: float, score_db: float | None) -> None:
                job.report_progress("Adapting to this scene. Playback continues meanwhile", fraction)
                if score_db is not None:
                    job.post(partial(self._add_curve_point, fraction, score_db))

            with create_temporary_directory(path.parent) as directory:
                clip = select_adaptation_clip(source, rig, end_us)
                result = adapt_in_background(clip, model, device, duration_s, directory / path.name, report_progress)
                if not result.is_better:
                    return result, None
                report_progress(1, None)  # raises if it was cancelled
                (directory / path.name).rename(path)
            return result, load_backend(str(path), device)

        self._curve_points = []
        self.curve.setData([], [])
        self._settings.put("adapt_s", self.time_limit_box.value())
        session.start_job("Adapting", adapt, lambda outcome: self._finish_adaptation(path.stem, *outcome))

    def _add_curve_point(self, fraction: float, score_db: float) -> None:
        self._curve_points.append((fraction, score_db))
        self.curve.setData(*zip(*self._curve_points, strict=True))

    def _finish_adaptation(self, name: str, result: AdaptationResult, backend: Backend | None) -> None:
        session = self._session
        retry_actions: list[Action] = []
        if time_limit_s := min(result.suggested_seconds or 0, _MAX_TIME_LIMIT_S):
            retry_actions.append((f"Adapt for {time_limit_s} s", partial(self.start_adaptation, time_limit_s)))
        if backend is None:
            session.post_message(Severity.WARNING, result.summary, *retry_actions)
            return
        assert session.options.backend is not None
        self._previous_model = session.model, session.options.backend
        session.use_model(name, session.device, backend)
        self._store_selection()
        self.compare_button.click()
        session.post_message(
            Severity.SUCCESS,
            f"{result.summary} It is saved as the profile {name}.",
            ("Keep", self._stop_comparison),
            ("Revert", self._revert_model),
            *retry_actions,
        )

    def _revert_model(self) -> None:
        if self._previous_model is not None:
            (model, backend), self._previous_model = self._previous_model, None
            self._session.use_model(model, self._session.device, backend)
            self._store_selection()
            self._session.post_message(Severity.INFO, f"Reverted to {model}. The profile is still in the Model list.")

    def _apply_comparison(self) -> None:
        previous = self._previous_model if self.compare_button.isChecked() else None
        self._session.update_options(comparison_backend=previous[1] if previous else None)

    def _stop_comparison(self) -> None:
        self.compare_button.setChecked(False)
        self._apply_comparison()

    def _load_selected_model(self) -> None:
        job = self._session.load_model(self.model_box.currentText(), self.device_box.currentText())
        job.succeeded.connect(lambda _: self._store_selection())

    def _store_selection(self) -> None:
        self._settings.put("model", self._session.model)
        self._settings.put("device", self._session.device)

    def _set_use_next_frame(self, use_next_frame: bool) -> None:
        self._settings.put("next_frame", use_next_frame)
        self._session.use_next_frame = use_next_frame
        self._session.restart_player()

    def _list_devices(self) -> None:
        """Once only, and not at start-up, because it may import torch."""
        self._session.source_opened.disconnect(self._list_devices)
        job, box = BackgroundJob(lambda _: list_devices()), self.device_box
        job.succeeded.connect(lambda names: box.addItems([name for name in names if box.findText(name) < 0]))
        job.start()

    def _refresh(self) -> None:
        session = self._session
        if session.job is None:
            self.model_box.clear()
            self.model_box.addItems(dict.fromkeys([*SHIPPED_WEIGHTS, *list_profiles(), session.model]))
            self.model_box.setCurrentText(session.model)
            if self.device_box.findText(session.device) < 0:
                self.device_box.addItem(session.device)
            self.device_box.setCurrentText(session.device)
        self._description.setText(_DESCRIPTIONS.get(session.model, _PROFILE_DESCRIPTION))
        self.compare_button.setChecked(session.options.comparison_backend is not None)
        for box in (self.model_box, self.device_box):
            box.setEnabled(session.job is None)
        for button in (self.compare_button, self.revert_button):
            button.setEnabled(self._previous_model is not None and session.job is None)
