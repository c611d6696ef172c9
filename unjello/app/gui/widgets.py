"""Factories for the widgets and layouts that every panel uses."""

import html
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import pyqtgraph as pg
from PyQt6 import QtWidgets as W
from PyQt6.QtCore import Qt
from PyQt6.QtGui import QKeySequence, QShortcut

from unjello.app.gui import theme
from unjello.core.files import check_output_file


def make_label(text: str = "", style: str = "", word_wrap: bool = False) -> W.QLabel:
    """It is plain text, because it may hold a file or camera name. `style` is an object name in the style sheet."""
    label = W.QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setObjectName(style)
    label.setWordWrap(word_wrap)
    return label


def make_button(
    text: str, action: Callable[[], object], shortcut: str = "", tooltip: str = "", style: str = ""
) -> W.QPushButton:
    button = W.QPushButton(text)
    button.setObjectName(style)
    button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    button.clicked.connect(lambda: action())
    button.setToolTip(html.escape(f"{tooltip} ({shortcut})" if tooltip and shortcut else tooltip or shortcut))
    if shortcut:
        QShortcut(QKeySequence(shortcut), button).activated.connect(button.click)
    return button


def make_combo_box(items: Iterable[str]) -> W.QComboBox:
    box = W.QComboBox()
    box.addItems(items)
    box.setSizeAdjustPolicy(W.QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setMinimumContentsLength(6)
    return box


def make_spin_box(minimum: float, maximum: float, decimals: int, suffix: str = "") -> W.QDoubleSpinBox:
    box = W.QDoubleSpinBox()
    box.setDecimals(decimals)
    box.setRange(minimum, maximum)
    box.setSuffix(suffix)
    box.setKeyboardTracking(False)
    box.setSizePolicy(W.QSizePolicy.Policy.Ignored, W.QSizePolicy.Policy.Fixed)
    return box


def make_slider(minimum: int, maximum: int, value: int) -> W.QSlider:
    slider = W.QSlider(Qt.Orientation.Horizontal)
    slider.setRange(minimum, maximum)
    slider.setValue(value)
    slider.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    return slider


def make_progress_bar() -> W.QProgressBar:
    bar = W.QProgressBar()
    bar.setTextVisible(False)
    return bar


def make_plot(x_title: str, y_title: str) -> pg.PlotWidget:
    plot = pg.PlotWidget(background=theme.BASE, enableMenu=False, labels={"bottom": x_title, "left": y_title})
    plot.setMouseEnabled(False, False)
    plot.hideButtons()
    for side in ("left", "bottom"):
        plot.getAxis(side).enableAutoSIPrefix(False)
    return plot


def make_row(*items: W.QWidget | None) -> W.QHBoxLayout:
    """None is a stretch."""
    layout = W.QHBoxLayout()
    for item in items:
        layout.addStretch() if item is None else layout.addWidget(item)
    return layout


def make_column(parent: W.QWidget, *items: W.QWidget | W.QLayout | None) -> W.QVBoxLayout:
    """None is a stretch."""
    layout = W.QVBoxLayout(parent)
    for item in items:
        if isinstance(item, W.QLayout):
            layout.addLayout(item)
        else:
            layout.addStretch() if item is None else layout.addWidget(item)
    return layout


def make_form(*rows: tuple[str, W.QWidget | W.QLayout]) -> W.QFormLayout:
    layout = W.QFormLayout()
    layout.setFieldGrowthPolicy(W.QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for name, field in rows:
        layout.addRow(make_label(name), field)
    return layout


def parse_path(text: str) -> Path:
    """Return the absolute path that the user typed into a field."""
    return Path(os.path.expanduser(text.strip())).absolute()  # noqa: PTH111 - Path.expanduser raises for "~name"


def choose_output_file(parent: W.QWidget, title: str, default_path: Path, input_paths: Iterable[Path]) -> Path | None:
    """Ask for a file with the suffix of `default_path`. Raises if it is one of `input_paths`."""
    suffix = default_path.suffix
    if not (name := W.QFileDialog.getSaveFileName(parent, title, str(default_path), f"*{suffix}")[0]):
        return None
    # The dialog has asked before replacing the name that was typed, but not one with the suffix added.
    is_confirmed = bool(Path(name).suffix)
    path = Path(name if is_confirmed else name + suffix)
    check_output_file(path, is_confirmed, input_paths, (suffix,))
    return path
