"""A table of readings with advice: the Health tab."""

from collections.abc import Sequence

from PyQt6 import QtWidgets as W

from unjello.app.gui.widgets import make_column, make_label
from unjello.pipeline.health_readings import Reading


class HealthPanel(W.QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.readings: Sequence[Reading] = ()
        self._rows: list[tuple[W.QLabel, W.QLabel, W.QLabel]] = []
        self._grid = W.QGridLayout()
        self._grid.setColumnStretch(1, 1)
        make_column(self, self._grid, None)

    def show_readings(self, readings: Sequence[Reading]) -> None:
        self.readings = readings
        while len(self._rows) < len(readings):
            name, value = make_label(style="secondary"), make_label(word_wrap=True)
            advice, grid_row = make_label(style="advice", word_wrap=True), 2 * len(self._rows)
            self._grid.addWidget(name, grid_row, 0)
            self._grid.addWidget(value, grid_row, 1)
            self._grid.addWidget(advice, grid_row + 1, 0, 1, 2)
            self._rows.append((name, value, advice))
        for index, labels in enumerate(self._rows):
            for label, text in zip(labels, readings[index] if index < len(readings) else ("", "", ""), strict=True):
                if text != label.text() or label.isHidden() == bool(text):
                    label.setText(text)
                    label.setVisible(bool(text))
