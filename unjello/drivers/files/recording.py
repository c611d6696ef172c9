"""Opens a recording by its path."""

import re
from collections.abc import Iterator
from functools import cached_property
from math import inf
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.files import fingerprint
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.rig_file import get_rig_path, load_rig
from unjello.core.shutter import Shutter
from unjello.core.source import Source
from unjello.drivers.files.aedat4 import open_aedat4
from unjello.drivers.files.column_events import ColumnEventReader
from unjello.drivers.files.dat import DatEventReader
from unjello.drivers.files.file_types import EventFormat, detect_event_format
from unjello.drivers.files.frame_timing import TimedFrameReader, open_images, pair_rows, time_images_by_pulses
from unjello.drivers.files.images import ImageSequence
from unjello.drivers.files.layouts import Layout, find_layout, is_derived
from unjello.drivers.files.manifest import MANIFEST_NAME, Manifest, read_manifest
from unjello.drivers.files.npz import NpzEventReader
from unjello.drivers.files.raw import RawEventReader
from unjello.drivers.files.readers import EventReader, FrameReader
from unjello.drivers.files.text_events import TextEventReader
from unjello.drivers.files.timestamp_file import FrameTimes, read_frame_times, read_imu_file, read_trigger_file
from unjello.drivers.files.video import VIDEO_SUFFIXES
from unjello.drivers.ros.bag_files import is_bag

_GEV_REAL_NAME = re.compile(r".+_(\d{1,7})_(\d{1,7})")  # exposure and readout, in microseconds
_GEV_REAL_PERIOD_US = int(1e6 / 20.79)
_MAX_TRIGGER_LEAD_US = 50_000


def open_recording(
    path: Path, frames: Path | None = None, stamps: Path | None = None, camera: str | None = None
) -> Source:
    """`frames` and `stamps` override the files found next to `path`; `camera` selects one of several cameras."""
    for given_path in (path, frames, stamps):
        if given_path is not None and not given_path.exists():
            raise UnjelloError(f"{given_path} does not exist.")
    if is_bag(path):
        from unjello.drivers.ros.bag_source import BagSource

        if frames or stamps:
            raise UnjelloError(f"{path} is a bag, so `frames` and `stamps` do not apply. Select topics with `camera`.")
        return BagSource(path, camera)
    try:
        return Recording(find_layout(path, frames, stamps, camera), camera, are_frames_explicit=frames is not None)
    except UnjelloError as error:
        if frames or stamps or camera or path.is_dir() or path.suffix.lower() in (*VIDEO_SUFFIXES, ".npz", ".aedat4"):
            raise
        # Unrelated files next to an event file, as in a download directory, must not keep its events from opening.
        recording = Recording(Layout(path, [path]))
        recording.notes.append(str(error))
        return recording


class Recording(Source):
    notes: list[str]

    def __init__(self, layout: Layout, camera: str | None = None, are_frames_explicit: bool = False) -> None:
        self.layout, self._camera, self.notes = layout, camera, []
        self.name, self.path, self.homography_path = layout.root.absolute().name, layout.root, layout.homography
        self.event_path = layout.events[0] if layout.events else None
        manifest = read_manifest(layout.root)
        self._manifest = manifest or Manifest()
        self._layout_rig: Rig | None = None
        self.dropped_frames = self._manifest.dropped_frames
        self._events, self._frames = self._open_event_file()
        self._check_camera()
        if layout.frames and not (are_frames_explicit or manifest) and next(self._frames.read_frames(), None):
            if not is_derived(layout.frames):
                raise UnjelloError(
                    f"There are several candidates for the frames: {self.event_path} and {layout.frames}. Open the "
                    "event file itself, or choose the other with `frames`."
                )
            layout.frames = layout.timestamps = None
        if layout.frames:
            self._frames = self._open_frames(layout.frames)
        elif layout.timestamps:
            raise UnjelloError(f"`stamps` applies to a video or a directory of images, and {self.name} has none.")
        elif isinstance(self._events, ColumnEventReader):
            self._events.resolve()
        first_frame = next(self.read_frames(), None)
        self.has_events, self.has_frames = self._events.size is not None, first_frame is not None
        if (size := self._events.size or (first_frame.size if first_frame else None)) is None:
            raise UnjelloError(f"{layout.root} has no events, and no frame that can be read.")
        self.event_size = size

    @property
    def rig(self) -> Rig | None:
        paths = [get_rig_path(path) for path in (*self.layout.events[:1], self.layout.root)]
        return next((load_rig(path) for path in paths if path.exists()), self._layout_rig)

    @property
    def is_damaged(self) -> bool:
        return self._events.is_damaged or self._frames.is_damaged

    @property
    def input_paths(self) -> list[Path]:
        layout = self.layout
        paths = *layout.events, layout.frames, layout.timestamps, layout.triggers, layout.homography, layout.imu
        return [path for path in (*paths, layout.root / MANIFEST_NAME) if path and path.exists()]

    @property
    def fingerprint(self) -> str:
        layout = self.layout
        paths = filter(None, (self.event_path, layout.frames, layout.timestamps, layout.triggers))
        return fingerprint(*paths) + re.sub(r"\W", "", self._camera or "")

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        return self._frames.read_frames(start_us)

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        return self._events.read_events(start_us)

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        if self._imu_table is None:
            yield from self._events.read_imu(start_us)
        elif len(samples := self._imu_table[self._imu_table["t"] >= start_us]):
            yield samples

    def read_trigger_edges(self) -> np.ndarray:
        edges = self._events.read_trigger_edges()
        return edges if len(edges) or self._trigger_table is None else self._trigger_table

    def read_timestamps_us(self) -> np.ndarray:
        return self._frames.read_timestamps_us()

    def get_frame_span_us(self) -> tuple[int, int] | None:
        return self._frames.get_span_us() or super().get_frame_span_us()

    def get_event_gaps_us(self) -> tuple[tuple[int, int], ...]:
        return self._manifest.event_gaps_us

    @cached_property
    def _imu_table(self) -> np.ndarray | None:
        if self.layout.imu is None:
            return None
        try:
            return read_imu_file(self.layout.imu, getattr(self._events, "unit", "us"))
        except UnjelloError as error:  # correction does not need the IMU
            self.notes.append(f"The IMU file is ignored: {error}")
            return None

    @cached_property
    def _trigger_table(self) -> np.ndarray | None:
        path = self.layout.triggers
        if path is None or path.suffix.lower() == ".dat" or (span_us := self._events.read_span_us()) is None:
            return None
        edges = read_trigger_file(path)
        # Metavision's tools count from the file's first time word, unless that is disabled.
        if edges["t"][0] < span_us[0] - _MAX_TRIGGER_LEAD_US:
            edges["t"] += self._events.read_origin_us()
        return edges

    def _open_event_file(self) -> tuple[EventReader, FrameReader]:
        if (path := self.event_path) is None:
            return EventReader(), FrameReader()
        match detect_event_format(path):
            case EventFormat.AEDAT4:
                events, frames, self.notes = open_aedat4(path, self._camera)
                return events, frames
            case EventFormat.RAW:
                events = RawEventReader(path)
            case EventFormat.DAT:
                triggers = self.layout.triggers
                events = DatEventReader(path, triggers if triggers and triggers.suffix.lower() == ".dat" else None)
            case EventFormat.HDF5:
                from unjello.drivers.files.hdf5 import Hdf5EventReader

                events = Hdf5EventReader(path)
            case EventFormat.NPZ:
                events = NpzEventReader(self.layout.events)
            case EventFormat.TEXT:
                events = TextEventReader(path)
        return events, FrameReader()

    def _check_camera(self) -> None:
        """`camera` must have selected a stream of an AEDAT 4 file, or a directory."""
        paths = filter(None, (self.event_path, self.layout.frames))
        if not self._camera or any(self._camera.lower() in path.parts for path in paths):
            return
        if self.event_path is None or detect_event_format(self.event_path) is not EventFormat.AEDAT4:
            raise UnjelloError(f"{self.name} has no camera {self._camera!r}. Leave out `camera`.")

    def _open_frames(self, path: Path) -> FrameReader:
        columns = self._events if isinstance(self._events, ColumnEventReader) else None
        times = None
        if self.layout.timestamps is not None:
            # Only these formats give their duration without a pass over the whole file.
            span_us = columns.conventional_span_us if columns else None
            times = read_frame_times(self.layout.timestamps, span_us[1] - span_us[0] if span_us else None)
        images = open_images(path, times.file_stems if times else None)
        self.video_path = None if path.is_dir() else path
        if times is None and isinstance(columns, NpzEventReader) and (match := _GEV_REAL_NAME.fullmatch(self.name)):
            self._layout_rig = Rig(Shutter(int(match[2])))
            times = FrameTimes(np.arange(images.count) * _GEV_REAL_PERIOD_US, np.full(images.count, int(match[1])))
        if columns is not None:
            starts_us = images.timestamps_us if times is None else times.starts_us
            frame_size = next((image.shape[1::-1] for _, image in images.read_images()), None)
            columns.resolve(frame_size, None if starts_us is None else (int(starts_us.min()), int(starts_us.max())))
        if times is None:
            times, rows = self._time_images(images)
        else:
            rows = pair_rows(images, times)
            if (paired_count := np.count_nonzero(rows >= 0)) < max(images.count, len(times.starts_us)):
                self.notes.append(
                    f"{path.name} has {images.count} frames for {len(times.starts_us)} timestamps; the {paired_count} "
                    "that pair up are used."
                )
        return TimedFrameReader(images, times, rows, self._manifest.bits)

    def _time_images(self, images: ImageSequence) -> tuple[FrameTimes, np.ndarray]:
        """Without a timestamp file: the file names' timestamps, else the trigger pulses, else the video's own."""
        has_named_timestamps = self.video_path is None and images.timestamps_us is not None
        if self._events.size is not None and not has_named_timestamps:
            input_paths = [*self.layout.events, *filter(None, [self.layout.triggers])]
            if match := time_images_by_pulses(images, self._events, self.read_trigger_edges(), input_paths):
                self.notes += match.notes
                return match.times, match.rows
        if images.timestamps_us is None:
            raise UnjelloError(
                f"The frames in {images.path} have no timestamps: there is no timestamp file next to them, and too few "
                "trigger pulses. Give a file with one time per frame with `stamps`."
            )
        if self.layout.events and self.video_path:
            self.notes.append(
                f"With no timestamp file and too few trigger pulses, the timestamps of {images.path.name} are used."
            )
        self.uses_video_timestamps = self.video_path is not None
        return FrameTimes(images.timestamps_us, np.zeros(images.count, np.int64)), np.arange(images.count)
