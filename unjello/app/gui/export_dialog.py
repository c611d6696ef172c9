"""Asks what to export, and starts the export."""

from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path

from PyQt6 import QtWidgets as W

from unjello.app.gui.banners import Severity
from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import (
    make_button,
    make_column,
    make_combo_box,
    make_form,
    make_label,
    make_row,
    make_spin_box,
    parse_path,
)
from unjello.core.depth import has_metric_baseline
from unjello.core.errors import UnjelloError
from unjello.core.files import find_unused_path
from unjello.model.backends.loading import SHIPPED_WEIGHTS, list_profiles, load_backend
from unjello.pipeline.correction import OutputSchedule
from unjello.pipeline.event_video import export_events
from unjello.pipeline.export import ExportSummary, export_source
from unjello.pipeline.export_options import ExportOptions, check_export
from unjello.pipeline.rig_resolution import check_rig
from unjello.pipeline.targets import MAX_FPS

# The optional fields of `ExportOptions`.
_OPTION_LABELS = {
    "undistort": "Undistort",
    "with_masks": "Trusted masks",
    "with_events": "Registered events",
    "with_disparity": "Disparity",
    "with_depth": "Depth",
}


@dataclass(frozen=True)
class _Format:
    default_name: str
    flags: tuple[str, ...] = ()  # the fields of `ExportOptions` that it sets
    optional_flags: tuple[str, ...] = ("undistort",)
    has_rate: bool = False

    def make_options(self, out: Path, chosen_flags: list[str]) -> ExportOptions:
        flags = dict.fromkeys([*self.flags, *chosen_flags], True)
        expected_kind = ExportOptions(Path(self.default_name)).kind
        if ExportOptions(out).kind != expected_kind:
            suffix = Path(self.default_name).suffix
            raise UnjelloError(f"This format needs a {f'file name such as NAME{suffix}' if suffix else 'directory'}.")
        return ExportOptions(out, **flags)


_FORMATS = {
    "Corrected video": _Format("corrected.mp4"),
    "Slow motion": _Format("slow.mp4", has_rate=True),
    "Three panes": _Format("panes.mp4", ("panes",), ()),
    "Lossless video": _Format("corrected.mkv", ("lossless",)),
    "PNG images with timestamps": _Format("corrected", ("with_stamps",), (*_OPTION_LABELS,)),
    "EuRoC dataset": _Format("euroc", ("euroc",), (*_OPTION_LABELS,)),
    "ROS 2 bag": _Format("corrected.mcap", (), ("undistort", "with_masks")),
}
_EVENT_FORMATS = {
    "Event video": _Format("events.mp4", (), ()),
    "Event video in slow motion": _Format("events-slow.mp4", (), (), has_rate=True),
}


class ExportDialog(W.QDialog):
    def __init__(self, parent: W.QWidget, session: Session, settings: Settings) -> None:
        super().__init__(parent)
        assert session.source is not None
        self._session, self._source, self._settings = session, session.source, settings
        self._formats = _FORMATS if self._source.has_frames else _EVENT_FORMATS
        self._overwritable_path: Path | None = None
        self.setWindowTitle("Export")
        self.setMinimumWidth(560)
        self.format_box = make_combo_box(self._formats)
        self.model_box = make_combo_box(dict.fromkeys([session.model, *SHIPPED_WEIGHTS, *list_profiles()]))
        self.model_box.setEnabled(self._source.has_frames)
        self.fps_box = make_spin_box(1, MAX_FPS, 0, " images per second of the scene")
        self.fps_box.setValue(240)
        self.option_boxes = {name: W.QCheckBox(text) for name, text in _OPTION_LABELS.items()}
        self.path_edit, self.error_label = W.QLineEdit(), make_label(style="advice", word_wrap=True)
        self.export_button = make_button("Export", self._start_export, style="primary")
        self.export_button.setDefault(True)
        is_marked = isfinite(session.playback.in_us) or isfinite(session.playback.out_us)
        extent = "From the in mark to the out mark." if is_marked else "The whole recording. In and Out mark a part."
        self._form = make_form(
            ("Format", self.format_box),
            ("Rate", self.fps_box),
            ("Model", self.model_box),
            ("Output", make_row(self.path_edit, make_button("Browse...", self.choose_path))),
        )
        make_column(
            self,
            self._form,
            make_row(*self.option_boxes.values(), None),
            make_label(extent, "secondary"),
            self.error_label,
            make_row(None, make_button("Cancel", self.reject), self.export_button),
        )
        self.format_box.currentTextChanged.connect(self._apply_format)
        self._apply_format()

    def choose_path(self) -> None:
        if name := W.QFileDialog.getSaveFileName(self, "Export to", self.path_edit.text())[0]:
            self.path_edit.setText(name)
            self._overwritable_path = Path(name)  # that dialog has asked before replacing

    def _apply_format(self) -> None:
        output_format, rig = self._formats[self.format_box.currentText()], self._session.rig
        name = f"{Path(self._source.name).stem}-{output_format.default_name}"
        self.path_edit.setText(str(find_unused_path(self._settings.get_output_directory() / name)))
        self._form.setRowVisible(self.fps_box, output_format.has_rate)
        self.error_label.clear()
        missing_inputs = {
            "undistort": not (rig and rig.frame_intrinsics)
            and "the frame camera's intrinsics: load them in the Rig tab",
            "with_depth": not (rig and has_metric_baseline(rig)) and "a stereo calibration: load one in the Rig tab",
            "with_events": not self._source.has_events and "events",
            "with_disparity": not self._source.has_events and "events",
        }
        for flag, box in self.option_boxes.items():
            missing = missing_inputs.get(flag) if flag in output_format.optional_flags else "another format"
            box.setEnabled(not missing)
            box.setChecked(box.isChecked() and not missing)
            box.setToolTip(f"Needs {missing}" if missing else "")

    def _start_export(self) -> None:
        session, source, rig, backend = self._session, self._source, self._session.rig, self._session.options.backend
        output_format, out = self._formats[self.format_box.currentText()], parse_path(self.path_edit.text())
        model, device, fps = self.model_box.currentText(), session.device, self.fps_box.value()
        is_current_model = model == session.model
        schedule = OutputSchedule(
            session.options.at if source.has_frames else 0.5,
            fps if output_format.has_rate else None,
            start_us=session.playback.in_us,
            end_us=session.playback.out_us,
        )
        try:
            chosen_flags = [flag for flag, box in self.option_boxes.items() if box.isChecked()]
            overwrite = out == self._overwritable_path and out.is_file()
            options = replace(output_format.make_options(out, chosen_flags), overwrite=overwrite)
            if out.exists() and not overwrite:
                raise UnjelloError(f"{out} already exists. Choose another name.")
            check_export(source, schedule, options)
        except (UnjelloError, OSError) as error:
            self.error_label.setText(str(error))
            return

        def run_export(job: BackgroundJob) -> ExportSummary:
            if rig is None:
                return export_events(source, schedule, options, job.report_progress)
            check_rig(source, rig)
            export_backend = backend if backend and is_current_model else load_backend(model, device)
            return export_source(source, rig, export_backend, schedule, options, job.report_progress)

        def report_export(summary: ExportSummary) -> None:
            notes = list(summary.notes)
            if summary.without_event_count and source.has_events:
                notes.append(f"{summary.without_event_count} of them had no events, and come from frames alone.")
            text = " ".join([f"Wrote {summary.image_count} images to {out}.", *notes])
            session.post_message(Severity.WARNING if notes else Severity.SUCCESS, text)

        self._settings.set_output_directory(out.parent)
        session.set_playing(False)
        session.start_job("Exporting", run_export, report_export)
        self.accept()
