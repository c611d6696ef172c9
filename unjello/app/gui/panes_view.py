"""Three panes that zoom and pan together. A double click resets the view."""

from typing import NamedTuple, cast

import cv2
import numpy as np
import pyqtgraph as pg
from PyQt6.QtCore import QRectF, Qt
from PyQt6.QtGui import QImage, QPainter, QResizeEvent
from PyQt6.QtWidgets import QGridLayout, QHBoxLayout, QWidget

from unjello.app.gui import theme
from unjello.app.gui.legend_bar import LegendBar
from unjello.app.gui.widgets import make_column, make_label
from unjello.pipeline.player import DisplayFrame

FRAME_PANE, ANALYSIS_PANE, CORRECTED_PANE = range(3)
_GRID_SIZE = 12
_TITLE_HEIGHT_PX = 20


class _Cell(NamedTuple):
    """In units of 1 / _GRID_SIZE of the widget."""

    row: int
    column: int
    row_span: int
    column_span: int


# The cells of the frame, the analysis and the corrected image.
_EQUAL_LAYOUTS = (
    (_Cell(0, 0, 12, 4), _Cell(0, 4, 12, 4), _Cell(0, 8, 12, 4)),
    (_Cell(0, 0, 6, 6), _Cell(6, 3, 6, 6), _Cell(0, 6, 6, 6)),
    (_Cell(0, 0, 4, 12), _Cell(4, 0, 4, 12), _Cell(8, 0, 4, 12)),
)
_LARGE_RESULT_LAYOUTS = (
    (_Cell(0, 0, 6, 4), _Cell(6, 0, 6, 4), _Cell(0, 4, 12, 8)),
    (_Cell(0, 0, 4, 6), _Cell(0, 6, 4, 6), _Cell(4, 0, 8, 12)),
)


class BgrImageItem(pg.GraphicsObject):
    """Paints an 8-bit BGR image into `rect`, in the one pixel format that Qt scales without converting."""

    def __init__(self) -> None:
        super().__init__()
        self.image: np.ndarray | None = None
        self._rect = QRectF()

    def set_image(self, image: np.ndarray | None, rect: QRectF) -> None:
        if rect != self._rect:
            self.prepareGeometryChange()
        self.image, self._rect = image, rect
        self.getViewWidget().viewport().update()  # the scene's own update would take another pass of the event loop

    def boundingRect(self) -> QRectF:
        return self._rect

    def paint(self, painter: QPainter, *_: object) -> None:
        if self.image is not None:
            pixels = cv2.cvtColor(self.image, cv2.COLOR_BGR2BGRA)
            height, width = pixels.shape[:2]
            # Magnified pixels stay square, so that they can be inspected.
            scale = painter.transform().m22() * self._rect.height() / height
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, scale < 3)
            buffer = cast(bytes, pixels.data)  # Qt takes any buffer, without a copy
            painter.drawImage(self._rect, QImage(buffer, width, height, 4 * width, QImage.Format.Format_RGB32))


class PanesView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.view_boxes = [
            pg.ViewBox(lockAspect=True, invertY=True, enableMenu=False, defaultPadding=0) for _ in range(3)
        ]
        self.image_items = [BgrImageItem() for _ in range(3)]
        self.titles, self.legend_bar = [make_label(style="secondary") for _ in range(3)], LegendBar()
        self.cells = [self._make_cell(index) for index in range(3)]
        self.guides = [pg.LineSegmentROI([(0, 0), (1, 1)], pen=pg.mkPen(theme.WARNING, width=2)) for _ in range(2)]
        self.wipe = pg.InfiniteLine(movable=True, pen=pg.mkPen("w", width=2), hoverPen=pg.mkPen(theme.ACCENT, width=4))
        self._image_rect = self._view_rect = QRectF()
        self._frame: DisplayFrame | None = None
        self._has_frames, self._has_wipe, self._has_large_result = True, False, False
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(3, 2, 3, 2)
        self._grid.setSpacing(0)
        for index in range(_GRID_SIZE):
            self._grid.setRowStretch(index, 1)
            self._grid.setColumnStretch(index, 1)
        for guide, index in zip(self.guides, (FRAME_PANE, CORRECTED_PANE), strict=True):
            self.view_boxes[index].addItem(guide, ignoreBounds=True)
            guide.hide()
            guide.sigRegionChanged.connect(self._synchronize_guides)
        self.view_boxes[CORRECTED_PANE].addItem(self.wipe, ignoreBounds=True)
        self.wipe.hide()
        self.wipe.sigPositionChanged.connect(self._draw_result)
        self._arrange_cells()

    def show_frame(self, frame: DisplayFrame) -> None:
        height, width = frame.panes.frame.shape[:2]
        # A frame that load control downscaled covers the same rectangle, so the zoom does not change.
        rect, self._frame = QRectF(0, 0, round(width / height, 2), 1), frame
        if rect != self._image_rect:
            self._reset_view(rect)
        for index, image in ((FRAME_PANE, frame.panes.frame), (ANALYSIS_PANE, frame.panes.analysis)):
            self.image_items[index].set_image(image, rect)
            self.titles[index].setText(frame.panes.get_titles()[index])
        self.legend_bar.set_legend(frame.panes.legend)
        self._draw_result()

    def set_overlays(self, has_wipe: bool, has_guide: bool) -> None:
        self._has_wipe = has_wipe
        for guide in self.guides:
            guide.setVisible(has_guide)
        self._draw_result()

    def set_large_result(self, has_large_result: bool) -> None:
        self._has_large_result = has_large_result
        self._arrange_cells()

    def set_has_frames(self, has_frames: bool) -> None:
        """Without frames, only the events are shown."""
        self._has_frames = has_frames
        self._arrange_cells()

    def clear_panes(self) -> None:
        self._image_rect, self._frame = QRectF(), None
        for item in self.image_items:
            item.set_image(None, self._image_rect)

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        self._arrange_cells()

    def _make_cell(self, index: int) -> QWidget:
        cell, header, box = QWidget(), QHBoxLayout(), self.view_boxes[index]
        view = pg.GraphicsView(background=theme.BASE)
        view.setCentralItem(box)
        view.setAcceptDrops(False)
        view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        view.scene().sigMouseClicked.connect(
            lambda click: self._set_view_rect(self._image_rect) if click.double() else None
        )
        box.disableAutoRange()
        box.addItem(self.image_items[index])
        box.sigRangeChangedManually.connect(lambda _: self._set_view_rect(box.viewRect()))
        box.sigResized.connect(lambda: self._set_view_rect(self._view_rect))
        self.titles[index].setFixedHeight(_TITLE_HEIGHT_PX)
        header.addWidget(self.titles[index])
        if index == ANALYSIS_PANE:
            header.addWidget(self.legend_bar, 1)
        layout = make_column(cell, header, view)
        layout.setContentsMargins(3, 0, 3, 2)
        layout.setSpacing(0)
        layout.setStretch(1, 1)
        cell.setSizePolicy(cell.sizePolicy().Policy.Ignored, cell.sizePolicy().Policy.Ignored)
        return cell

    def _reset_view(self, image_rect: QRectF) -> None:
        self._image_rect, guide_x = image_rect, 0.35 * image_rect.width()
        self._arrange_cells()
        self._set_view_rect(image_rect)
        self.wipe.setBounds((0, image_rect.width()))
        self.wipe.setValue(image_rect.width() / 2)
        self.guides[0].setState({"pos": (0, 0), "size": (1, 1), "angle": 0, "points": [(guide_x, 0.1), (guide_x, 0.9)]})
        self._synchronize_guides(self.guides[0])

    def _draw_result(self) -> None:
        if (frame := self._frame) is None:
            return
        image, title, left_image = frame.panes.corrected, frame.panes.get_titles()[CORRECTED_PANE], None
        if frame.comparison_image is not None:
            left_image, title = frame.comparison_image, "Before adapting | After"
        elif self._has_wipe and image is not None:
            left_image, title = frame.panes.frame, "Rolling shutter | Corrected"
        if left_image is not None and image is not None:
            column = round(self.wipe.value() / self._image_rect.width() * image.shape[1])
            image = np.hstack([left_image[:, :column], image[:, column:]])
        self.wipe.setVisible(left_image is not None)
        self.titles[CORRECTED_PANE].setText(title)
        self.image_items[CORRECTED_PANE].set_image(image, self._image_rect)

    def _synchronize_guides(self, moved_guide: pg.LineSegmentROI) -> None:
        for guide in self.guides:
            if guide is not moved_guide:
                guide.blockSignals(True)
                guide.setState(moved_guide.saveState())
                guide.blockSignals(False)

    def _arrange_cells(self) -> None:
        """Choose the layout in which the corrected image is largest."""
        aspect_ratio = self._image_rect.width() or 16 / 9

        def get_image_width_px(layout: tuple[_Cell, ...]) -> float:
            cell = layout[CORRECTED_PANE]
            height_px = self.height() * cell.row_span / _GRID_SIZE - _TITLE_HEIGHT_PX
            return min(self.width() * cell.column_span / _GRID_SIZE, height_px * aspect_ratio)

        layout = max(_LARGE_RESULT_LAYOUTS if self._has_large_result else _EQUAL_LAYOUTS, key=get_image_width_px)
        for index, (widget, cell) in enumerate(zip(self.cells, layout, strict=True)):
            self._grid.addWidget(widget, *(cell if self._has_frames else _Cell(0, 0, _GRID_SIZE, _GRID_SIZE)))
            widget.setVisible(self._has_frames or index == ANALYSIS_PANE)

    def _set_view_rect(self, rect: QRectF) -> None:
        self._view_rect = rect
        if not rect.isEmpty():
            for box in self.view_boxes:
                box.setRange(rect, padding=0)
