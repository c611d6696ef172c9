"""The Cameras tab: each live camera's controls, and a focus meter for each camera."""

from collections.abc import Sequence

from PyQt6 import QtWidgets as W

from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import make_column, make_combo_box, make_form, make_label, make_progress_bar, make_spin_box
from unjello.drivers.cameras.camera import Control
from unjello.drivers.cameras.connection import CameraConnection


class CamerasPanel(W.QWidget):
    def __init__(self, session: Session, settings: Settings) -> None:
        super().__init__()
        self._session, self._settings, self._controls_widget = session, settings, W.QWidget()
        self.event_focus_bar, self.frame_focus_bar = make_progress_bar(), make_progress_bar()
        self._shown_state: object = None
        hint = make_label("Turn each lens until its meter is highest. Events need some motion.", "secondary", True)
        meters = make_form(("Event focus", self.event_focus_bar), ("Frame focus", self.frame_focus_bar))
        self._layout = make_column(self, meters, hint, self._controls_widget, None)

    def refresh(self) -> None:
        source, metrics = self._session.source, self._session.health.metrics
        self.event_focus_bar.setValue(round(100 * metrics.event_focus) if metrics else 0)
        self.frame_focus_bar.setValue(round(100 * metrics.frame_focus) if metrics else 0)
        connections = source.connections if source else ()
        state = [(connection, connection.info.controls, connection.setting_error) for connection in connections]
        if state != self._shown_state:
            self._shown_state = state
            self._rebuild_controls(connections)

    def _rebuild_controls(self, connections: Sequence[CameraConnection]) -> None:
        old_widget, self._controls_widget = self._controls_widget, W.QWidget()
        layout = make_column(self._controls_widget)
        layout.setContentsMargins(0, 6, 0, 0)
        for connection in connections:
            self._settings.put(f"settings of {connection.spec}", connection.settings)
            controls = connection.info.controls
            layout.addWidget(make_label(connection.info.name, "heading", True))
            layout.addLayout(make_form(*((name, _make_editor(connection, name, controls[name])) for name in controls)))
            if connection.setting_error:
                layout.addWidget(make_label(connection.setting_error, "advice", True))
            elif not controls:
                layout.addWidget(make_label("It has no settings.", "secondary"))
        self._layout.replaceWidget(old_widget, self._controls_widget)
        old_widget.hide()
        old_widget.deleteLater()


def _make_editor(connection: CameraConnection, name: str, control: Control) -> W.QWidget:
    if control.choices:
        combo_box = make_combo_box(control.choices)
        combo_box.setCurrentText(str(control.value))
        combo_box.textActivated.connect(lambda text: connection.set(name, text))
        return combo_box
    if control.least is None or control.most is None:
        line_edit = W.QLineEdit(str(control.value))
        line_edit.returnPressed.connect(lambda: connection.set(name, line_edit.text()))
        return line_edit
    spin_box = make_spin_box(control.least, control.most, 0 if isinstance(control.value, int) else 2)
    spin_box.setValue(float(control.value))
    spin_box.valueChanged.connect(lambda value: connection.set(name, str(value)))
    return spin_box
