"""The dark theme."""

from PyQt6.QtGui import QColor, QPalette
from PyQt6.QtWidgets import QApplication

WINDOW, BASE, TEXT, SECONDARY, ACCENT, WARNING = "#22252c", "#16181d", "#d8dbe2", "#8b919d", "#4a9df0", "#f0b04a"
SUCCESS, ERROR, _BUTTON = "#5fc483", "#f06a6a", "#343945"

_STYLE_SHEET = f"""
QToolBar {{ border: none; padding: 4px; spacing: 6px; }}
QPushButton {{ background: {_BUTTON}; border: none; border-radius: 4px; padding: 6px 12px; }}
QPushButton:hover {{ background: #434a59; }}
QPushButton:checked, QPushButton#primary:enabled {{ background: #2f6db3; color: white; }}
QPushButton#record:checked {{ background: #b33a3a; }}
QPushButton:disabled {{ background: #2a2e37; color: #5f6570; }}
QComboBox:disabled {{ color: {SECONDARY}; }}
QCheckBox::indicator {{ border: 1px solid {SECONDARY}; border-radius: 3px; width: 12px; height: 12px; }}
QCheckBox::indicator:checked {{ background: {ACCENT}; }}
QProgressBar {{ background: {BASE}; border: none; border-radius: 3px; max-height: 8px; }}
QProgressBar::chunk {{ background: {ACCENT}; border-radius: 3px; }}
QTabWidget::pane, QScrollArea, QListWidget {{ border: none; }}
QTabBar::tab {{ background: none; color: {SECONDARY}; padding: 7px 9px; border-bottom: 2px solid {_BUTTON}; }}
QTabBar::tab:selected {{ color: {TEXT}; border-color: {ACCENT}; }}
QListWidget::item {{ padding: 5px; }}
#card {{ background: #2a2e37; border-radius: 8px; }}
#title {{ font-size: 22pt; }}
#heading {{ font-weight: bold; }}
#secondary {{ color: {SECONDARY}; }}
#advice {{ color: {WARNING}; }}
#banner {{ background: #2c4563; }}
#banner[severity="success"] {{ background: #28563a; }}
#banner[severity="warning"] {{ background: #6b4f16; }}
#banner[severity="error"] {{ background: #8a2b2b; }}
"""


def apply_theme() -> None:
    application, role = QApplication.instance(), QPalette.ColorRole
    assert isinstance(application, QApplication)
    if application.styleSheet() == _STYLE_SHEET:
        return
    palette = QPalette(QColor(_BUTTON), QColor(WINDOW))
    colors = {role.Base: BASE, role.Highlight: ACCENT, role.PlaceholderText: SECONDARY, role.ToolTipBase: _BUTTON}
    for color_role, color in (
        colors | dict.fromkeys((role.Text, role.WindowText, role.ButtonText, role.ToolTipText), TEXT)
    ).items():
        palette.setColor(color_role, QColor(color))
    for color_role in (role.Text, role.WindowText, role.ButtonText):
        palette.setColor(QPalette.ColorGroup.Disabled, color_role, QColor("#5f6570"))
    application.setStyle("Fusion")
    application.setPalette(palette)
    application.setStyleSheet(_STYLE_SHEET)
