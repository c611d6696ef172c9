"""Shows a calibration: the events over a frame before and after it, and how sharply its score peaks."""

from dataclasses import replace

import pyqtgraph as pg
from PyQt6 import QtWidgets as W
from PyQt6.QtCore import Qt
from PyQt6.QtGui import QImage, QPixmap

from unjello.app.gui import theme
from unjello.app.gui.widgets import make_button, make_column, make_label, make_plot, make_row
from unjello.calibration.calibrate import Calibration
from unjello.core.alignment import Alignment
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.ops.cpu.registration import EventRegistration
from unjello.pipeline.panes import draw_overlay

_IMAGE_SIZE_PX = (520, 320)
_ACCUMULATION_US = 3000


def describe_rig(rig: Rig) -> str:
    clock, sensor, uncertainty, readout_ms = rig.clock, rig.sensor, rig.uncertainty, rig.shutter.readout_us / 1e3
    readout_error = f" ± {uncertainty['readout_ms']:g}" if "readout_ms" in uncertainty else ""
    direction = rig.shutter.direction if readout_ms else "a global shutter"
    lines = [f"Readout {readout_ms:g}{readout_error} ms, {direction}."]
    if "offset_us" in uncertainty:
        method = f"the trigger's {clock.pulse_edge} edge" if clock.pulse_edge else "the images"
        lines.append(f"Clocks matched to {uncertainty['offset_us']:g} us, by {method}.")
    if "event_corners" in uncertainty:
        lines.append(f"Aligned to {uncertainty['event_corners']:g} px.")
    if rig.epipole is not None:
        lines.append("The cameras have a baseline, so disparity is estimated for every frame.")
    if rig.frame_intrinsics is not None:
        lines.append("The frame camera's intrinsics are known.")
    if sensor is not None:
        lines.append(
            f"Contrast thresholds: ON {sensor.on_threshold:.2f}, OFF {sensor.off_threshold:.2f}. "
            f"{len(sensor.hot)} hot pixels."
        )
    return "\n".join(lines)


class CalibrationReview(W.QDialog):
    def __init__(self, parent: W.QWidget, calibration: Calibration, previous_rig: Rig | None) -> None:
        super().__init__(parent)
        self.setWindowTitle("Calibration")
        after, grid = calibration.request, W.QGridLayout()
        assert after is not None
        default_rig = Rig(Shutter(0), 0, Alignment.from_equal_field_of_view(after.frame.size, after.event_size))
        # It gets the new offset, because two clocks that were never matched would show no events at all.
        before = replace(after, rig=replace(previous_rig or default_rig, offset_us=after.rig.offset_us))
        after_title = "After: the events should lie on the edges" + ", except for parallax" * bool(after.rig.epipole)
        for column, (title, request) in enumerate((("Before", before), (after_title, after))):
            grid.addWidget(make_label(title, "secondary"), 0, column)
            grid.addWidget(self._make_overlay_label(request), 1, column)
        for column, (name, (changes_ms, scores)) in enumerate(calibration.curves.items()):
            plot = make_plot(f"Change of the {name}, ms", "Score")
            plot.plot(changes_ms, scores, pen=pg.mkPen(theme.ACCENT, width=2))
            plot.addLine(x=0, pen=pg.mkPen(theme.SECONDARY))
            plot.setFixedHeight(160)
            grid.addWidget(plot, 2, column)
        done_button = make_button("Done", self.accept, style="primary")
        make_column(self, grid, make_row(make_label(describe_rig(calibration.rig)), None, done_button))

    def _make_overlay_label(self, request: CorrectionRequest) -> W.QLabel:
        overlay, pixel_ratio = draw_overlay(EventRegistration(request), _ACCUMULATION_US), self.devicePixelRatioF()
        pixels = overlay.tobytes()
        image = QImage(pixels, *request.frame.size, overlay.strides[0], QImage.Format.Format_BGR888)
        width, height = (round(side_px * pixel_ratio) for side_px in _IMAGE_SIZE_PX)
        pixmap = QPixmap.fromImage(image).scaled(
            width, height, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
        )
        pixmap.setDevicePixelRatio(pixel_ratio)
        label = make_label()
        label.setPixmap(pixmap)
        return label
