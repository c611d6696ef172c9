"""Asks for the directory and the name of a new recording."""

import shutil
import time
from pathlib import Path

from PyQt6 import QtWidgets as W
from PyQt6.QtCore import pyqtSignal

from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import make_button, make_column, make_form, make_label, make_row, parse_path


class RecordDialog(W.QDialog):
    path_chosen = pyqtSignal(Path)

    def __init__(self, parent: W.QWidget, settings: Settings) -> None:
        super().__init__(parent)
        self._settings = settings
        self.setWindowTitle("Record")
        self.setMinimumWidth(520)
        self.directory_edit = W.QLineEdit(str(settings.get_output_directory()))
        self.name_edit = W.QLineEdit(time.strftime("unjello-%Y%m%d-%H%M%S"))
        self.error_label, self._space_label = make_label(style="advice", word_wrap=True), make_label(style="secondary")
        self.record_button = make_button("Record", self._confirm_path, style="primary")
        self.record_button.setDefault(True)
        directory_row = make_row(self.directory_edit, make_button("Browse...", self._choose_directory))
        make_column(
            self,
            make_form(("Directory", directory_row), ("Name", self.name_edit)),
            self.error_label,
            make_row(self._space_label, None, make_button("Cancel", self.reject), self.record_button),
        )
        self.directory_edit.textChanged.connect(self._show_free_space)
        self._show_free_space()
        self.name_edit.setFocus()
        self.name_edit.selectAll()

    def _show_free_space(self) -> None:
        directory = parse_path(self.directory_edit.text())
        self._space_label.setText(
            f"{shutil.disk_usage(directory).free / 1e9:.0f} GB free" if directory.is_dir() else ""
        )

    def _choose_directory(self) -> None:
        if name := W.QFileDialog.getExistingDirectory(self, "Record into", self.directory_edit.text()):
            self.directory_edit.setText(name)

    def _confirm_path(self) -> None:
        directory, name = parse_path(self.directory_edit.text()), self.name_edit.text().strip()
        if not self.directory_edit.text().strip() or not directory.is_dir():
            self.error_label.setText("Choose a directory that exists.")
        elif not name or Path(name).name != name:
            self.error_label.setText("Enter a name without a path separator.")
        elif (directory / name).exists():
            self.error_label.setText(f"{directory / name} already exists. Choose another name.")
        else:
            self._settings.set_output_directory(directory)
            self.accept()
            self.path_chosen.emit(directory / name)
