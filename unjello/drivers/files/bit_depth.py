"""Finds the one white level of a clip whose files do not say how many of 16 bits the camera fills."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from unjello.core.frames import infer_bit_depth
from unjello.drivers.files.cache import load_or_compute

_MIN_SCANNED_IMAGES = 100
_MIN_SATURATED_SAMPLES = 16


def find_bit_depth(images: Iterator[np.ndarray], input_paths: Sequence[Path], stream_id: int = 0) -> int:
    """Return `Frame.bits` for a whole clip: 0 for uint8, else the smallest even depth that holds every pixel."""
    first_image = next(images, None)
    if first_image is None or first_image.dtype != np.uint16:
        return 0

    def scan_images() -> list[np.ndarray]:
        bits = 0
        for count, image in enumerate(chain([first_image], images), 1):
            bits = infer_bit_depth(image, bits)
            if bits == 16 or (count >= _MIN_SCANNED_IMAGES and _is_saturated(image, 2**bits - 1)):
                break
        return [np.array(bits)]

    return int(load_or_compute(f"bit-depth-{stream_id}", input_paths, scan_images)[0])


def _is_saturated(image: np.ndarray, level: int) -> bool:
    """A histogram peak at exactly `level` means that the sensor clips there, so no later image exceeds it."""
    peak_count, neighbor_count = (int(np.count_nonzero(image == value)) for value in (level, level - 1))
    return peak_count >= _MIN_SATURATED_SAMPLES + 4 * neighbor_count
