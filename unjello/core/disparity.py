"""Per-pixel disparity between the frame camera and an event camera beside it."""

from typing import NamedTuple

import cv2
import numpy as np

from unjello.core.events import Size


class Disparity(NamedTuple):
    """float32 maps on any grid that covers the frame as captured. Lengths are in frame pixels.

    The scene point at frame position `p` is seen by the event pixel that the rig's alignment maps to `p + offset_px`.
    """

    offset_px: np.ndarray  # (h, w, 2): [x, y]
    disparity_px: np.ndarray  # (h, w): the signed length of offset_px along the epipolar line
    confidence: np.ndarray  # (h, w), 0 to 1
    occlusion: np.ndarray  # (h, w), 0 to 1: 1 where the event camera cannot see the scene point

    def resize(self, size: Size) -> "Disparity":
        return Disparity(*(cv2.resize(field, size) for field in self))
