"""Pairs images with their timestamps."""

from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path

import numpy as np

from unjello.core.frames import Frame
from unjello.drivers.files.bit_depth import find_bit_depth
from unjello.drivers.files.cache import load_or_compute
from unjello.drivers.files.file_names import list_files, select_sequence
from unjello.drivers.files.images import IMAGE_SUFFIXES, ImageDirectory, ImageSequence
from unjello.drivers.files.pulses.matching import PulseMatch, match_pulses
from unjello.drivers.files.readers import EventReader, FrameReader
from unjello.drivers.files.timestamp_file import FrameTimes
from unjello.drivers.files.video import Video


class TimedFrameReader(FrameReader):
    def __init__(self, images: ImageSequence, times: FrameTimes, rows: np.ndarray | None = None, bits: int = 0) -> None:
        """`rows` holds each image's index into `times`, or -1 to skip it. `bits` is `Frame.bits`, if it is known."""
        self._images, self._times = images, times
        self._rows = np.arange(images.count) if rows is None else rows
        self._bits = bits or _find_bits(images)

    @property
    def is_damaged(self) -> bool:  # type: ignore[override]
        return self._images.is_damaged

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        position = np.searchsorted(np.maximum.accumulate(self.read_timestamps_us()), start_us, "right") - 1
        first_index = int(np.flatnonzero(self._rows >= 0)[position]) if position > 0 else 0
        for index, image in self._images.read_images(first_index):
            if (row := self._rows[index]) >= 0:
                bits = self._bits if image.dtype == np.uint16 else 0
                yield Frame(image, int(self._times.starts_us[row]), int(self._times.exposures_us[row]), bits)

    def read_timestamps_us(self) -> np.ndarray:
        return self._times.starts_us[self._rows[self._rows >= 0]]

    def get_span_us(self) -> tuple[int, int] | None:
        timestamps_us = self.read_timestamps_us()
        return (int(timestamps_us[0]), int(timestamps_us[-1])) if len(timestamps_us) else None


def open_images(path: Path, file_stems: Sequence[str] | None = None) -> ImageSequence:
    """Open a video or a directory. Where a table's `file_stems` name the images, they select and order them."""
    if not path.is_dir():
        return Video(path)
    files = list_files(path, IMAGE_SUFFIXES)
    files_by_stem = {file.stem.lower(): file for file in files}
    named_files = [files_by_stem[stem] for stem in dict.fromkeys(file_stems or ()) if stem in files_by_stem]
    return ImageDirectory(path, named_files or select_sequence(files))


def time_images_by_pulses(
    images: ImageSequence, events: EventReader, edges: np.ndarray, event_paths: Sequence[Path]
) -> PulseMatch | None:
    """Return None if there are too few pulses. Matching reads the whole recording, so its result is cached."""

    def read_frames() -> Iterator[tuple[int, Frame]]:
        bits = _find_bits(images)
        return ((index, Frame(image, 0, bits=bits)) for index, image in images.read_images())

    def compute_arrays() -> list[np.ndarray]:
        if (match := match_pulses(read_frames, images.get_period_indices(), events, edges)) is None:
            return []
        return [match.times.starts_us, match.times.exposures_us, match.rows, np.array(match.notes, str)]

    if not (arrays := load_or_compute("pulses-1", [*event_paths, *images.files], compute_arrays)):
        return None
    starts_us, exposures_us, rows, notes = arrays
    return PulseMatch(FrameTimes(starts_us, exposures_us), rows, notes.tolist())


def pair_rows(images: ImageSequence, times: FrameTimes) -> np.ndarray:
    """Return each image's row of `times`, or -1: by file name, else by frame number, else by position."""
    row_count = len(times.starts_us)
    if times.file_stems and isinstance(images, ImageDirectory):
        rows = _look_up([file.stem.lower() for file in images.files], times.file_stems)
        if (rows >= 0).any():
            return rows
    numbers = images.numbers
    if numbers is None:
        numbers = (images.get_period_indices() + (times.numbers[0] if times.numbers else 0)).tolist()
    if images.count != row_count or (images.numbers and times.numbers and _is_same_counter(numbers, times.numbers)):
        # Rows without numbers count from 0 or 1 like the images, or else from the first image.
        for start in (min(numbers[0], 1), numbers[0]):
            rows = _look_up(numbers, times.numbers or range(start, start + row_count))
            if 2 * np.count_nonzero(rows >= 0) > min(images.count, row_count):
                return rows
    return np.where(np.arange(images.count) < row_count, np.arange(images.count), -1)


def _find_bits(images: ImageSequence) -> int:
    return images.bits or find_bit_depth((image for _, image in images.read_images()), images.files)


def _is_same_counter(image_numbers: Sequence[int], row_numbers: Sequence[int]) -> bool:
    """With equal counts, a side that counts from 0 or 1 without gaps may merely enumerate the other's frames."""
    steps, starts = (np.diff(image_numbers), np.diff(row_numbers)), (image_numbers[0], row_numbers[0])
    if np.array_equal(*steps):
        return max(starts) > 1
    return not any(start <= 1 and (side == 1).all() for start, side in zip(starts, steps, strict=True))


def _look_up[T](keys: Sequence[T], row_keys: Sequence[T]) -> np.ndarray:
    rows = {key: row for row, key in enumerate(row_keys)}
    return np.array([rows.get(key, -1) for key in keys])
