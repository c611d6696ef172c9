"""Paints a pane's color legend."""

from PyQt6.QtCore import QRectF, Qt
from PyQt6.QtGui import QColor, QPainter, QPaintEvent
from PyQt6.QtWidgets import QWidget

from unjello.app.gui import theme
from unjello.pipeline.legends import Legend

_SWATCH_PX, _TEXT_GAP_PX, _ENTRY_GAP_PX = 10, 3, 9


class LegendBar(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.legend = Legend()

    def set_legend(self, legend: Legend) -> None:
        if legend != self.legend:
            self.legend = legend
            self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """It is right-aligned, and scaled down if it does not fit."""
        items = [*self.legend.entries, *([(None, self.legend.caption)] if self.legend.caption else [])]
        text_widths_px = [self.fontMetrics().horizontalAdvance(text) + 1 for _, text in items]
        total_px = sum(text_widths_px) + len(items) * _ENTRY_GAP_PX
        total_px += len(self.legend.entries) * (_SWATCH_PX + _TEXT_GAP_PX)
        scale, left_px = min(self.width() / max(total_px, 1), 1), -total_px
        with QPainter(self) as painter:
            painter.translate(self.width(), self.height() / 2)
            painter.scale(scale, scale)
            painter.setPen(QColor(theme.TEXT))
            for (color, text), text_width_px in zip(items, text_widths_px, strict=True):
                left_px += _ENTRY_GAP_PX
                if color is not None:
                    painter.fillRect(QRectF(left_px, -_SWATCH_PX / 2, _SWATCH_PX, _SWATCH_PX), QColor(*color[::-1]))
                    left_px += _SWATCH_PX + _TEXT_GAP_PX
                text_rect = QRectF(left_px, -self.height() / 2, text_width_px, self.height())
                painter.drawText(text_rect, Qt.AlignmentFlag.AlignVCenter, text)
                left_px += text_width_px
