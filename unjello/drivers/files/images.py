"""Sequences of images that have an order but not necessarily timestamps."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.source import validate_size
from unjello.drivers.files.file_names import parse_frame_numbers, parse_timestamps_us

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".webp")


class ImageSequence:
    path: Path
    files: Sequence[Path]
    count: int
    numbers: Sequence[int] | None = None  # the camera's frame counter, where the file names carry it
    timestamps_us: np.ndarray | None = None  # from the file names or the video's container
    bits = 0  # `Frame.bits`, where the format states it
    is_damaged = False

    def read_images(self, first_index: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and pixels of each readable image, starting at or shortly before `first_index`."""
        raise NotImplementedError

    def get_period_indices(self) -> np.ndarray:
        """Return the number of frame periods from the first image to each, counting frames known to be missing."""
        positions = self.timestamps_us if self.numbers is None else self.numbers
        if positions is None or self.count < 3 or (period := np.median(np.diff(positions))) <= 0:
            return np.arange(self.count)
        steps = np.diff(positions) / period
        # Only frame numbers and exact multiples of the period are evidence; host timestamps jitter.
        is_regular = np.abs(steps - steps.round()).max() < 0.2
        return np.r_[0, np.cumsum(steps.round().clip(1), dtype=int)] if is_regular else np.arange(self.count)


class ImageDirectory(ImageSequence):
    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        if not files:
            raise UnjelloError(f"{path} holds no images.")
        self.path, self.files, self.count = path, files, len(files)
        self.numbers, self.timestamps_us = parse_frame_numbers(files), parse_timestamps_us(files)

    def read_images(self, first_index: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        for index in range(first_index, self.count):
            if (image := read_image(self.files[index])) is None:
                self.is_damaged = True
            else:
                yield index, image


def read_image(path: Path) -> np.ndarray | None:
    """Return gray or BGR pixels, or None for a corrupt file. EXIF rotation is ignored: rows are the sensor's."""
    data = np.fromfile(path, np.uint8)
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(data, flags) if len(data) else None
    if image is not None:
        if image.dtype not in (np.uint8, np.uint16):
            raise UnjelloError(f"{path} has {image.dtype} pixels; expected unsigned 8 or 16 bits.")
        validate_size((image.shape[1], image.shape[0]), str(path))
    return image
