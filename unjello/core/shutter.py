"""The readout of a rolling shutter."""

from dataclasses import dataclass

import cv2
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame

DIRECTIONS = ("down", "up", "left", "right")
MAX_READOUT_US = 1_000_000


@dataclass(frozen=True)
class Shutter:
    """`readout_us` runs from the first line to the last; it is 0 for a global shutter."""

    readout_us: float
    direction: str = "down"

    def __post_init__(self) -> None:
        if not 0 <= self.readout_us <= MAX_READOUT_US:
            raise UnjelloError(f"The readout must be 0 to {MAX_READOUT_US // 1000} ms, not {self.readout_us / 1e3:g}.")
        if self.direction not in DIRECTIONS:
            raise UnjelloError(f"The direction must be one of {', '.join(DIRECTIONS)}, not {self.direction!r}.")

    @property
    def is_column_wise(self) -> bool:
        return self.direction in ("left", "right")

    def transpose_to_rows(self, image: np.ndarray) -> np.ndarray:
        """Return `image` with the shutter's lines as its rows. It is its own inverse."""
        return cv2.transpose(image) if self.is_column_wise else image

    def compute_row_delay_us(self, position: np.ndarray) -> np.ndarray:
        """Return how long after the first line a line is read; `position` is y / (H - 1), or x / (W - 1)."""
        return self.readout_us * (1 - position if self.direction in ("up", "left") else position)

    def compute_target_time_us(self, frame: Frame, at: float = 0.5) -> float:
        """Return the mid-exposure of the line that is read a fraction `at` of the way through the readout."""
        return frame.stamp_us + (frame.exposure_us / 2 + at * self.readout_us)
