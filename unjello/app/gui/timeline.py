"""A recording's timeline, with its event rate, the in and out marks and the position. A click or a drag seeks."""

import numpy as np
from PyQt6.QtCore import QPointF, QRect, QRectF, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPolygonF, QResizeEvent
from PyQt6.QtWidgets import QWidget

from unjello.app.gui import theme

RATE_SAMPLE_COUNT = 160


class Timeline(QWidget):
    """Every position is a fraction of the recording."""

    seek_requested = pyqtSignal(float)

    def __init__(self) -> None:
        super().__init__()
        self.event_rates: list[float] = []
        self.position, self._marks = 0.0, (0.0, 1.0)
        self._rate_polygon: QPolygonF | None = None
        self.setFixedHeight(38)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setToolTip("The event rate over the recording. Click or drag to seek")

    def set_event_rates(self, event_rates: list[float]) -> None:
        self.event_rates, self._rate_polygon = event_rates, None
        self.update()

    def set_marks(self, in_position: float, out_position: float) -> None:
        self._marks = in_position, out_position
        self.update()

    def set_position(self, position: float) -> None:
        for changed_position in (self.position, position):
            self.update(QRect(round(changed_position * self.width()) - 4, 0, 8, self.height()))
        self.position = position

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        assert event is not None
        self.set_position(min(max(event.position().x() / self.width(), 0), 1))
        self.seek_requested.emit(self.position)

    def mouseMoveEvent(self, event: QMouseEvent | None) -> None:
        self.mousePressEvent(event)

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        self._rate_polygon = None

    def paintEvent(self, event: QPaintEvent | None) -> None:
        width, height = self.width(), self.height()
        if self._rate_polygon is None:
            xs = np.arange(len(self.event_rates)) * width / (RATE_SAMPLE_COUNT - 1)
            ys = height - (height - 4) * np.divide(self.event_rates, max([*self.event_rates, 1]))
            points = map(QPointF, xs, ys, strict=True)
            self._rate_polygon = QPolygonF([QPointF(0, height), *points, QPointF(xs.max(initial=0), height)])
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(theme.BASE))
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor("#35608c"))
            painter.drawPolygon(self._rate_polygon)
            for start, end in ((0, self._marks[0]), (self._marks[1], 1)):
                painter.fillRect(QRectF(start * width, 0, (end - start) * width, height), QColor(34, 37, 44, 200))
            lines = [(mark, theme.WARNING) for mark in self._marks if 0 < mark < 1] + [(self.position, "white")]
            for position, color in lines:
                painter.setPen(QPen(QColor(color), 2))
                painter.drawLine(QPointF(1 + position * (width - 2), 0), QPointF(1 + position * (width - 2), height))
