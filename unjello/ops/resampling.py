"""The sizes that motion and disparity are estimated at, and fast downsampling to them."""

import cv2
import numpy as np

from unjello.core.events import Size

WORKING_PIXELS = 320 * 240
CELL_PX = 8  # the working size is a whole number of the network's coarsest cells


def get_working_size(size: Size, scale: int = 1) -> Size:
    """Return half of `size`, or less to stay within WORKING_PIXELS, times `scale` each way."""
    factor = scale * min(0.5, (WORKING_PIXELS / (size[0] * size[1])) ** 0.5)
    width, height = (max(2, round(n * factor / CELL_PX)) * CELL_PX for n in size)
    return width, height


def downsample_plane(plane: np.ndarray, size: Size) -> np.ndarray:
    """Halve repeatedly and then resize linearly, because OpenCV's area filter is slow at any other ratio."""
    while plane.shape[1] >= 1.5 * size[0] and plane.shape[0] >= 1.5 * size[1]:
        plane = cv2.resize(plane, (plane.shape[1] // 2, plane.shape[0] // 2), interpolation=cv2.INTER_AREA)
    return cv2.resize(plane, size)
