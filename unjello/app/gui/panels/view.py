"""The View tab: the second pane's content, the layout, and the overlays for inspecting the image."""

from PyQt6 import QtWidgets as W
from PyQt6.QtGui import QKeySequence, QShortcut

from unjello.app.gui.panes_view import PanesView
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import make_column, make_combo_box, make_form, make_label, make_spin_box
from unjello.pipeline.panes import DisplayOptions, View

_DESCRIPTIONS = {
    View.EVENTS: "The events around the target time.",
    View.OVERLAY: "Each row's own events. With a correct rig they lie on the frame's edges, except for parallax.",
    View.FLOW: "The direction and distance that the correction moved each pixel.",
    View.DISPARITY: "The parallax between the cameras, from the calibrated plane. With an imported stereo calibration, "
    "it is depth in meters.",
    View.TRUSTED: "Red pixels were seen by no frame, or the events contradict them.",
}


class ViewPanel(W.QWidget):
    def __init__(self, session: Session, panes: PanesView, settings: Settings) -> None:
        super().__init__()
        self._session, self._panes, self._settings = session, panes, settings
        self.view_box, self.accumulation_box = make_combo_box(map(str, View)), make_spin_box(0.1, 30, 1, " ms")
        self.wipe_box = W.QCheckBox("Wipe between frame and result (W)")
        self.guide_box = W.QCheckBox("Straight guide line (G)")
        self.large_result_box = W.QCheckBox("Large corrected pane (F)")
        self._description = make_label(style="secondary", word_wrap=True)
        self.view_box.setCurrentText(settings.get("view", str(View.EVENTS)))
        self.accumulation_box.setValue(settings.get("accumulation_ms", 4.0))
        self.large_result_box.setChecked(settings.get("large_result", False))
        check_boxes = {"W": self.wipe_box, "G": self.guide_box, "F": self.large_result_box}
        hint = "The wheel zooms, a drag pans, and a double click resets the view. Drag the wipe, or the guide's ends."
        make_column(
            self,
            make_form(("Second pane (E)", self.view_box), ("Event window", self.accumulation_box)),
            self._description,
            *check_boxes.values(),
            make_label(hint, "secondary", word_wrap=True),
            None,
        )
        self.view_box.currentIndexChanged.connect(self._apply_display_options)
        self.accumulation_box.valueChanged.connect(self._apply_display_options)
        QShortcut(QKeySequence("E"), panes).activated.connect(self._select_next_view)
        for key, box in check_boxes.items():
            box.toggled.connect(self._apply_overlays)
            QShortcut(QKeySequence(key), panes).activated.connect(box.toggle)
        self._apply_display_options()
        self._apply_overlays()

    def _select_next_view(self) -> None:
        self.view_box.setCurrentIndex((self.view_box.currentIndex() + 1) % self.view_box.count())

    def _apply_display_options(self) -> None:
        view, accumulation_ms = View(self.view_box.currentText()), self.accumulation_box.value()
        self._settings.put("view", view)
        self._settings.put("accumulation_ms", accumulation_ms)
        self._description.setText(_DESCRIPTIONS[view])
        self._session.update_options(display=DisplayOptions(view, accumulation_ms * 1e3))

    def _apply_overlays(self) -> None:
        self._settings.put("large_result", self.large_result_box.isChecked())
        self._panes.set_overlays(self.wipe_box.isChecked(), self.guide_box.isChecked())
        self._panes.set_large_result(self.large_result_box.isChecked())
