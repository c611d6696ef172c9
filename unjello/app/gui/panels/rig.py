"""The Rig tab: runs calibration, and shows the rig's values for the user to read or override."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PyQt6 import QtWidgets as W

from unjello.app.gui.banners import Severity
from unjello.app.gui.calibration_review import CalibrationReview, describe_rig
from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import (
    choose_output_file,
    make_button,
    make_column,
    make_combo_box,
    make_form,
    make_label,
    make_row,
    make_spin_box,
)
from unjello.calibration.calibrate import Calibration
from unjello.calibration.priors import CalibrationPriors
from unjello.core.alignment import to_points
from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.rig_file import get_rig_path, load_rig, save_rig
from unjello.core.shutter import DIRECTIONS, MAX_READOUT_US, Shutter
from unjello.core.source import Source
from unjello.pipeline.rig_resolution import cache_rig, resolve_rig
from unjello.pipeline.source_calibration import calibrate_source, load_priors

CALIBRATION_SUFFIXES = (".toml", ".yaml", ".yml", ".xml", ".json", ".txt")
_UNKNOWN_READOUT_MS = -0.001
_CORNER_NAMES = ("Top left", "Top right", "Bottom right", "Bottom left")


class RigPanel(W.QWidget):
    def __init__(self, session: Session, settings: Settings) -> None:
        super().__init__()
        self._session, self._settings, self._is_refreshing = session, settings, False
        self._shown_state: object = None
        self.review: CalibrationReview | None = None
        self.readout_box = make_spin_box(_UNKNOWN_READOUT_MS, MAX_READOUT_US / 1e3, 3, " ms")
        self.readout_box.setSpecialValueText("unknown")
        self.readout_box.setToolTip("From the first row to the last; 0 for a global shutter")
        self.direction_box, self.offset_box = make_combo_box(DIRECTIONS), make_spin_box(-9e15, 9e15, 0, " us")
        self.offset_box.setSingleStep(100)
        self.offset_box.setToolTip("The event clock minus the frame clock")
        self.corner_boxes = [[make_spin_box(-30_000, 30_000, 1) for _ in "xy"] for _ in _CORNER_NAMES]
        self._description = make_label(style="secondary", word_wrap=True)
        load_button = make_button("Load...", self._choose_file, tooltip="A rig file, or another tool's calibration")
        self.save_button = make_button("Save...", self._save_rig)
        make_column(
            self,
            make_form(
                ("Readout", self.readout_box), ("Direction", self.direction_box), ("Clock offset", self.offset_box)
            ),
            make_label("The event sensor's corners, in the frame", "secondary"),
            make_form(*((name, make_row(*pair)) for name, pair in zip(_CORNER_NAMES, self.corner_boxes, strict=True))),
            self._description,
            make_row(load_button, self.save_button),
            None,
        )
        for box in (self.readout_box, self.offset_box, *(box for pair in self.corner_boxes for box in pair)):
            box.valueChanged.connect(lambda _, box=box: self._override_value(box))
        self.direction_box.currentTextChanged.connect(lambda _: self._override_value(self.direction_box))
        session.changed.connect(self._refresh)
        session.source_opened.connect(self._resolve_missing_rig)

    def start_calibration(self, priors: CalibrationPriors | None = None) -> None:
        if (source := self._session.source) is None:
            return

        def calibrate(job: BackgroundJob) -> Calibration:
            calibration = calibrate_source(source, priors, job.report_progress)
            cache_rig(source, calibration.rig)
            return calibration

        self._session.start_job("Calibrating", calibrate, self._finish_calibration)

    def load_calibration(self, path: Path) -> None:
        session, source = self._session, self._session.source
        if source is None or not source.has_frames:
            raise UnjelloError("Open a recording or the cameras first, and then the calibration.")
        if path.suffix.lower() == ".toml":
            session.start_job(
                "Loading the rig",
                lambda job: resolve_rig(source, load_rig(path), None, job.report_progress),
                session.set_rig,
            )
            return
        priors, notes = load_priors(source, [path])
        if source.has_events:
            self.start_calibration(priors)
        elif shutter := priors.shutter or (session.rig and session.rig.shutter):
            rig = session.rig or Rig(shutter)
            intrinsics = priors.frame_intrinsics or rig.frame_intrinsics
            session.set_rig(replace(rig, shutter=shutter, frame_intrinsics=intrinsics), is_playing=True)
        if notes:
            session.post_message(Severity.INFO, " ".join(notes))

    def _resolve_missing_rig(self, explicit_rig: Rig | None) -> None:
        session, source = self._session, self._session.source
        if source is None or not source.has_frames:
            return
        if session.rig is not None:
            self._check_rig(source, session.rig)
        elif not source.has_events:
            session.post_message(
                Severity.INFO,
                f"{source.name} has no events, so frames alone will be used. "
                "Type its readout time in the Rig tab, or load a Gyroflow profile there.",
            )
        elif explicit_rig is None and source.is_live:
            self.start_calibration()
        else:
            session.start_job(
                "Calibrating",
                lambda job: resolve_rig(source, explicit_rig, None, job.report_progress),
                lambda rig: session.set_rig(rig, is_playing=True),
            )

    def _check_rig(self, source: Source, rig: Rig) -> None:
        """Playback does not wait for it."""
        session = self._session

        def add_intrinsics(resolved: Rig) -> None:
            if session.rig is rig and resolved != rig:
                session.set_rig(resolved)

        def report_problem(error: Exception) -> None:
            if session.rig is rig and isinstance(error, UnjelloError):
                session.post_message(Severity.WARNING, str(error), ("Calibrate", self.start_calibration))
            elif session.rig is rig:
                session.failed.emit(error)

        job = BackgroundJob(lambda _: resolve_rig(source, rig))
        job.succeeded.connect(add_intrinsics)
        job.failed.connect(report_problem)
        job.start()

    def _finish_calibration(self, calibration: Calibration) -> None:
        if self.review is not None:
            self.review.deleteLater()
        self.review = CalibrationReview(self, calibration, self._session.rig)
        self._session.set_rig(calibration.rig, is_playing=True)
        self.review.show()

    def _refresh(self) -> None:
        source, rig = self._session.source, self._session.rig
        self.setEnabled(source is not None and source.has_frames)
        if (source, rig) == self._shown_state:
            return
        self._shown_state, self._is_refreshing = (source, rig), True
        self.readout_box.setValue(rig.shutter.readout_us / 1e3 if rig else _UNKNOWN_READOUT_MS)
        self.direction_box.setCurrentText(rig.shutter.direction if rig else DIRECTIONS[0])
        self.offset_box.setValue(rig.offset_us if rig else 0)
        corners = rig.get_alignment(source.event_size).corners if rig and source else [(0, 0)] * 4
        for pair, corner in zip(self.corner_boxes, corners, strict=True):
            for box, coordinate in zip(pair, corner, strict=True):
                box.setValue(coordinate)
                box.setEnabled(rig is not None)
        for widget in (self.offset_box, self.direction_box, self.save_button):
            widget.setEnabled(rig is not None)
        hint = "Press Calibrate, or type the readout if events and frames share one pixel grid and one clock."
        self._description.setText(describe_rig(rig) if rig else hint)
        self._is_refreshing = False

    def _override_value(self, field: W.QWidget) -> None:
        session, source = self._session, self._session.source
        if self._is_refreshing or source is None or self.readout_box.value() < 0:
            return
        shutter = Shutter(self.readout_box.value() * 1e3, self.direction_box.currentText())
        if session.rig is None and source.has_two_clocks:
            self.start_calibration(CalibrationPriors(shutter))
            return
        try:
            rig = (
                self._apply_field(session.rig, field, source)
                if session.rig
                else Rig(shutter, frame_intrinsics=source.frame_intrinsics)
            )
        except UnjelloError as error:
            self._shown_state = None
            self._refresh()  # restores the valid value
            session.failed.emit(error)
            return
        if session.job is not None and session.rig is None:
            session.job.cancel()
        session.message_cleared.emit()
        field.clearFocus()  # so that Space pauses
        session.set_rig(rig, is_playing=session.rig is None or session.is_playing)
        source.store_rig(rig)

    def _apply_field(self, rig: Rig, field: W.QWidget, source: Source) -> Rig:
        """Change only that field's value: the others are displayed rounded."""
        if field is self.direction_box:
            return replace(rig, shutter=replace(rig.shutter, direction=self.direction_box.currentText()))
        if field is self.readout_box:
            key, rig = (
                "readout_ms",
                replace(rig, shutter=replace(rig.shutter, readout_us=self.readout_box.value() * 1e3)),
            )
        elif field is self.offset_box:
            clock = replace(rig.clock, pulse_edge=None)
            key, rig = "offset_us", replace(rig, offset_us=round(self.offset_box.value()), clock=clock)
        else:
            alignment = rig.get_alignment(source.event_size)
            is_edited = [[box is field for box in pair] for pair in self.corner_boxes]
            values = [[box.value() for box in pair] for pair in self.corner_boxes]
            corners = to_points(np.where(is_edited, values, alignment.corners))
            key, rig = "event_corners", replace(rig, alignment=replace(alignment, corners=corners))
        return replace(rig, uncertainty={name: error for name, error in rig.uncertainty.items() if name != key})

    def _choose_file(self) -> None:
        filters = f"Calibrations ({' '.join(f'*{suffix}' for suffix in CALIBRATION_SUFFIXES)});;All files (*)"
        directory = str(self._settings.get_output_directory())
        if name := W.QFileDialog.getOpenFileName(self, "Load a calibration", directory, filters)[0]:
            self.load_calibration(Path(name))

    def _save_rig(self) -> None:
        source, rig = self._session.source, self._session.rig
        if source is None or rig is None:
            return
        default_path = get_rig_path(source.path) if source.path else self._settings.get_output_directory() / "rig.toml"
        input_paths = [path for path in source.input_paths if path.suffix.lower() != ".toml"]
        if path := choose_output_file(self, "Save the rig", default_path, input_paths):
            save_rig(rig, path)
            self._session.post_message(Severity.SUCCESS, f"Saved {path}.")
