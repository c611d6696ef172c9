"""An image with its timing."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:  # `events` imports numba, which a frame camera's process does not need
    from unjello.core.events import Size


@dataclass(frozen=True, eq=False)
class Frame:
    """`image` is gray (H, W) or BGR (H, W, 3), uint8 or uint16. `stamp_us` starts the first-read row's exposure."""

    image: np.ndarray
    stamp_us: int
    exposure_us: int = 0
    bits: int = 0  # the bit depth, if it is less than that of the image's dtype
    trusted: np.ndarray | None = None  # of a corrected frame, if requested; see `CorrectionResult.get_trusted_mask`

    @property
    def size(self) -> "Size":
        return self.image.shape[1], self.image.shape[0]

    @property
    def white_level(self) -> int:
        return 2 ** (self.bits or 8 * self.image.itemsize) - 1

    @cached_property
    def grey(self) -> np.ndarray:
        """8-bit luma."""
        return self._to_8_bits(self.image if self.image.ndim == 2 else cv2.cvtColor(self.image, cv2.COLOR_BGR2GRAY))

    def resize(self, size: "Size") -> "Frame":
        return (
            self
            if size == self.size
            else replace(self, image=cv2.resize(self.image, size, interpolation=cv2.INTER_AREA))
        )

    def to_bgr8(self) -> np.ndarray:
        image = self._to_8_bits(self.image)
        return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)

    def _to_8_bits(self, image: np.ndarray) -> np.ndarray:
        return image if image.dtype == np.uint8 else cv2.convertScaleAbs(image, alpha=255 / self.white_level)


def infer_bit_depth(image: np.ndarray, previous_bits: int) -> int:
    """Return the least of 10, 12, 14 and 16 bits that holds `image` and `previous_bits`, or 0 for 8-bit images."""
    return max(previous_bits, 10, (int(image.max()).bit_length() + 1) // 2 * 2) if image.dtype == np.uint16 else 0
