"""The color legends of the panes. The window draws them with Qt, and snapshots with OpenCV."""

from typing import NamedTuple

import cv2
import numpy as np

Color = tuple[int, int, int]  # BGR

BACKGROUND_COLOR, TEXT_COLOR = (32, 28, 26), (255, 255, 255)
_STRIP_HEIGHT_PX, _SWATCH_PX = 24, 12
_FONT = cv2.FONT_HERSHEY_SIMPLEX


class Legend(NamedTuple):
    entries: tuple[tuple[Color, str], ...] = ()
    caption: str = ""


def draw_legend(legend: Legend, width_px: int) -> np.ndarray:
    """Return a BGR strip of `width_px`. The content is scaled down if it is wider."""
    items = [*legend.entries, (None, legend.caption)]
    widths_px = [cv2.getTextSize(text, _FONT, 0.45, 1)[0][0] + _SWATCH_PX + 14 for _, text in items]
    strip = np.full((_STRIP_HEIGHT_PX, max(sum(widths_px) + 6, width_px), 3), BACKGROUND_COLOR, np.uint8)
    left_px = 6
    for (color, text), item_width_px in zip(items, widths_px, strict=True):
        if color is not None:
            strip[6 : 6 + _SWATCH_PX, left_px : left_px + _SWATCH_PX] = color
        cv2.putText(strip, text, (left_px + _SWATCH_PX + 4, 17), _FONT, 0.45, TEXT_COLOR, 1, cv2.LINE_AA)
        left_px += item_width_px
    return cv2.resize(strip, (width_px, _STRIP_HEIGHT_PX), interpolation=cv2.INTER_AREA)
