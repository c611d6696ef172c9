"""Published benchmarks: sequences of rolling-shutter frames, each with its ground truth at mid-readout."""

import re
from collections.abc import Iterator
from math import inf
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.drivers.files.file_names import list_files
from unjello.drivers.files.frame_timing import TimedFrameReader
from unjello.drivers.files.hdf5 import Hdf5EventReader
from unjello.drivers.files.images import IMAGE_SUFFIXES, ImageDirectory, read_image
from unjello.drivers.files.readers import EventReader
from unjello.drivers.files.timestamp_file import FrameTimes

_NOMINAL_PERIOD_US = 33_333  # where only the ratio of the readout to the period is known
_BS_RSC_READOUT_RATIO = 0.45
_GEV_NAME = re.compile(r"(.+)_(\d{1,5})_(\d{1,5})")  # the readout and the exposure, in ticks
_GEV_TICK_US, _GEV_PERIOD_TICKS = 200, 100


class Sequence(Source):
    def __init__(
        self,
        directory: Path,
        inputs: list[Path],
        ground_truths: list[Path],
        readout_us: float,
        times: FrameTimes | None = None,
        events: Hdf5EventReader | None = None,
    ) -> None:
        if len(inputs) != len(ground_truths):
            raise UnjelloError(f"{directory} has {len(inputs)} frames and {len(ground_truths)} ground-truth images.")
        times = times or FrameTimes(np.arange(len(inputs)) * _NOMINAL_PERIOD_US, np.zeros(len(inputs), np.int64))
        self.name, self._readout_us, self.has_events = directory.name, readout_us, events is not None
        self._ground_truths = dict(zip(times.starts_us.tolist(), ground_truths, strict=True))
        self._frames, self._events = TimedFrameReader(ImageDirectory(directory, inputs), times), events or EventReader()
        self.event_size = self._events.size = self.get_ground_truth(int(times.starts_us[0])).size

    @property
    def rig(self) -> Rig:
        return Rig(Shutter(self._readout_us))

    def get_ground_truth(self, timestamp_us: int) -> Frame:
        if (image := read_image(self._ground_truths[timestamp_us])) is None:
            raise UnjelloError(f"{self._ground_truths[timestamp_us]} is not an image that can be read.")
        return Frame(image, timestamp_us)

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        return self._frames.read_frames(start_us)

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return self._events.read_events(start_us)

    def read_timestamps_us(self) -> np.ndarray:
        return self._frames.read_timestamps_us()


def find_sequences(root: Path) -> list[Sequence]:
    """Return every Gev-RS, Fastec-RS and BS-RSC sequence in or below the directory `root`."""
    if not root.is_dir():
        raise UnjelloError(f"{root} is not a directory.")
    sequences: list[Sequence] = []
    for directory in [root, *sorted(root.glob("**/*/"))]:
        entries = {path.name.lower(): path for path in directory.iterdir()}
        inputs = [path for path in list_files(directory, (".png",)) if path.stem.lower().endswith("_rolling")]
        if {"rs_blur", "gt"} <= set(entries):
            sequences.append(_open_gev_sequence(directory))
        elif {"rs", "gs"} <= set(entries):
            inputs, ground_truths = (list_files(entries[name], IMAGE_SUFFIXES) for name in ("rs", "gs"))
            sequences.append(Sequence(directory, inputs, ground_truths, _BS_RSC_READOUT_RATIO * _NOMINAL_PERIOD_US))
        elif inputs:
            names = (path.name.lower().replace("_rolling", "_global_middle") for path in inputs)
            ground_truths = [entries[name] for name in names if name in entries]
            sequences.append(Sequence(directory, inputs, ground_truths, _NOMINAL_PERIOD_US))
    if not sequences:
        raise UnjelloError(f"{root} holds no sequence in the layout of Gev-RS, Fastec-RS or BS-RSC.")
    return sequences


def _open_gev_sequence(directory: Path) -> Sequence:
    if (match := _GEV_NAME.fullmatch(directory.name)) is None:
        raise UnjelloError(f"{directory} must be named SEQUENCE_READOUT_EXPOSURE, as in Gev-RS.")
    events = Hdf5EventReader(_find_gev_events(directory, match[1]))
    events.unit, events.allows_outside_events = "us", True
    inputs, ground_truths = (list_files(directory / name, IMAGE_SUFFIXES) for name in ("rs_blur", "gt"))
    starts_us = np.arange(len(inputs)) * _GEV_PERIOD_TICKS * _GEV_TICK_US
    try:
        table = events.file["events"]
        first_rows = events.file["img_to_idx"][::_GEV_PERIOD_TICKS][: len(inputs)].ravel().clip(max=len(table) - 1)
        # Each frame's first event is at or shortly after its start.
        starts_us += min(round(table[int(row), 0]) - starts_us[index] for index, row in enumerate(first_rows))
    except (LookupError, ValueError, TypeError) as error:
        raise UnjelloError(f"{events.path} must hold events, with columns t, x, y and p, and img_to_idx.") from error
    times = FrameTimes(starts_us, np.full(len(inputs), max(int(match[3]) - 1, 0) * _GEV_TICK_US))
    return Sequence(directory, inputs, ground_truths, int(match[2]) * _GEV_TICK_US, times, events)


def _find_gev_events(directory: Path, name: str) -> Path:
    for parent in directory.absolute().parents:
        root = parent / "Gev-RS-DVS"
        splits = sorted(root.glob("*/"))
        for candidate in (root / name, *splits, *(split / name for split in splits)):
            if (path := candidate / f"{name}.h5").is_file():
                return path
    raise UnjelloError(f"There is no Gev-RS-DVS/SPLIT/{name}/{name}.h5 next to or above {directory}.")
