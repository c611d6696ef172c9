"""Records a live rig into a directory that can be opened wherever the recording is cut off.

The event camera's driver process writes the events (see `event_writer`). Frames are written here, from a queue.
"""

import queue
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2

from unjello.core.errors import UnjelloError
from unjello.core.files import find_unused_path
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.rig_file import get_rig_path, save_rig
from unjello.drivers.cameras.connection import CameraConnection
from unjello.drivers.cameras.event_gaps import Gap
from unjello.drivers.cameras.event_writer import MAX_QUEUED_BYTES, SLOW_DISK_ERROR, describe_write_error
from unjello.drivers.cameras.live_clock import LiveClock
from unjello.drivers.files.manifest import write_manifest

RESERVE_BYTES = 256 << 20  # left free, so that every file can be finished
_MAINTENANCE_INTERVAL_S = 0.2
_MAX_COMPRESSED_BACKLOG = 4  # with more frames queued, they are stored without compression
_UNCOMPRESSED_PNG = (cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)
_MAX_OFFSET_ERROR_US = 1000  # the rig file is rewritten when the live offset moves further
_WRAP_US = 1 << 24  # of EVT3 time; EVT2's is a multiple


class _Part:
    """One directory, with one continuous event clock. Frame timestamps are written on the event file's clock."""

    def __init__(self, directory: Path, connections: Sequence[CameraConnection]) -> None:
        self.directory, self.key, self.files = directory, str(directory.resolve()), ExitStack()
        self.manifest: dict[str, Any] = {
            "cameras": [connection.info.name for connection in connections],
            "settings": [connection.settings for connection in connections],
            "controls": [{n: c.value for n, c in connection.info.controls.items()} for connection in connections],
            "event_gaps_us": [],
            "dropped_frames": 0,
        }
        self.shift_us: int | None = None  # rig clock minus file clock
        self.offset_correction_us = 0  # already added to the frame timestamps
        self._has_native_frames = len(connections) == 1 and connections[0].info.has_native_recording
        self._frame_count = 0
        self._written_manifest = ""
        directory.mkdir(parents=True, exist_ok=True)
        self.save_manifest()

    def save_manifest(self) -> None:
        if (text := repr(self.manifest)) != self._written_manifest:
            write_manifest(self.directory, self.manifest)
            self._written_manifest = text

    def write_frame(self, frame: Frame, is_compressed: bool) -> None:
        assert self.shift_us is not None
        if self._has_native_frames:
            return
        if not self._frame_count:
            (self.directory / "frames").mkdir()
            self._timestamps = self.files.enter_context((self.directory / "timestamps.csv").open("x"))
            self._timestamps.write("frame_index,exposure_start_us,exposure_end_us\n")
        if frame.bits != self.manifest.get("bits", 0):
            self.manifest["bits"] = frame.bits
            self.save_manifest()
        png = cv2.imencode(".png", frame.image, () if is_compressed else _UNCOMPRESSED_PNG)[1]
        (self.directory / f"frames/{self._frame_count:06d}.png").write_bytes(png.data)
        start_us = frame.stamp_us + self.offset_correction_us - self.shift_us
        self._timestamps.write(f"{self._frame_count},{start_us},{start_us + frame.exposure_us}\n")
        self._timestamps.flush()
        self._frame_count += 1


class Recorder:
    def __init__(
        self, directory: Path, connections: Sequence[CameraConnection], clock: LiveClock, rig: Rig | None
    ) -> None:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise UnjelloError(f"{directory} already exists. Choose another name.")
        self._disk = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        self._free_bytes = self._initial_free_bytes = shutil.disk_usage(self._disk).free
        if self._free_bytes < RESERVE_BYTES:
            raise UnjelloError(f"The disk of {directory} is full.")
        self.directories, self.is_running = list[Path](), True
        self.error: str | None = None  # why it stopped by itself
        self.frame_count = self.dropped_frame_count = self.event_gap_count = self.event_gap_us = 0
        self._connections, self._clock, self._rig, self._start_s = connections, clock, rig, time.monotonic()
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._lock, self._queued_bytes, self._queued_frame_count = threading.Lock(), 0, 0
        self._matched_key, self._saved_correction_us = "", 0
        self._open_part(directory)
        self._thread = threading.Thread(target=self._run_tasks)
        self._thread.start()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start_s

    @property
    def remaining_s(self) -> float | None:
        """The time until the disk is full, at the rate so far."""
        used_bytes = self._initial_free_bytes - self._free_bytes
        return max(self._free_bytes - RESERVE_BYTES, 0) * self.elapsed_s / used_bytes if used_bytes > 0 else None

    @property
    def is_behind(self) -> bool:
        """Whether frames are waiting to be written, so that other work should yield."""
        return self.is_running and self._queued_frame_count > 2 * _MAX_COMPRESSED_BACKLOG

    def describe_losses(self) -> list[str]:
        """Return one sentence for each kind of data that is missing from the recording."""
        sentences = []
        if self.event_gap_count:
            gaps = _format_count(self.event_gap_count, "gap")
            sentences.append(f"The recording lacks {self.event_gap_us / 1e6:.3f} s of events, in {gaps}.")
        if self.dropped_frame_count:
            sentences.append(f"The recording lacks {_format_count(self.dropped_frame_count, 'frame')}.")
        return sentences

    def add_frame(self, frame: Frame, lost_count: int) -> None:
        """Queue a frame on the rig clock, before which `lost_count` frames are missing."""
        if self._queued_bytes > MAX_QUEUED_BYTES:
            self.abort(SLOW_DISK_ERROR)
        if self.is_running:
            self._count_queued(frame, 1)
            self._tasks.put(partial(self._write_frame, frame, lost_count))

    def add_event_gap(self, key: str, gap: Gap) -> None:
        """Queue a gap on the file clock of the part whose resolved directory is `key`."""
        if self._thread.is_alive():
            self._tasks.put(partial(self._store_event_gap, key, gap))

    def match_file_clock(self, key: str, file_us: int, camera_us: int) -> None:
        """Take a time on both clocks, to within seconds. A reader of the file cannot know of earlier wraps."""
        if key != self._matched_key and self.is_running and self._clock.event_shift_us is not None:
            self._matched_key = key
            shift_us = self._clock.event_shift_us + round((camera_us - file_us) / _WRAP_US) * _WRAP_US
            self._tasks.put(partial(self._set_shift, key, shift_us))

    def start_next_part(self, gap_us: int) -> None:
        """Continue in a new directory, because a file cannot hold a clock that restarts after `gap_us`."""
        if self.is_running:
            self._tasks.put(partial(self._replace_part, gap_us))

    def set_rig(self, rig: Rig) -> None:
        self._rig = rig
        if self.is_running:
            self._tasks.put(self._save_rig)

    def abort(self, error: str | None) -> None:
        self.is_running, self.error = False, self.error or error
        self._tasks.put(None)

    def stop(self) -> None:
        """Return once everything that was queued is written."""
        self.abort(None)
        self._thread.join()

    def _count_queued(self, frame: Frame, sign: int) -> None:
        with self._lock:
            self._queued_bytes += sign * frame.image.nbytes
            self._queued_frame_count += sign

    def _run_tasks(self) -> None:
        maintained_s = time.monotonic()
        try:
            try:
                while self._run_next_task(_MAINTENANCE_INTERVAL_S):
                    if time.monotonic() - maintained_s > _MAINTENANCE_INTERVAL_S:
                        maintained_s, self._free_bytes = time.monotonic(), shutil.disk_usage(self._disk).free
                        if self._free_bytes < RESERVE_BYTES:
                            self.abort("The disk is full.")
                        self._part.save_manifest()
            finally:
                self._connections[0].stop_recording()
            while not self._tasks.empty():  # the last gaps
                self._run_next_task(0)
            self._finish_part()
        except OSError as error:
            self.abort(describe_write_error(error))
            with suppress(OSError):
                self._part.files.close()

    def _run_next_task(self, timeout_s: float) -> bool:
        """Return False at the end of the recording."""
        try:
            task = self._tasks.get(timeout=timeout_s)
        except queue.Empty:
            return True
        if task is not None:
            task()
        return task is not None

    def _open_part(self, directory: Path) -> None:
        self._part = _Part(directory, self._connections)
        self._part.offset_correction_us = self._clock.offset_correction_us
        self.directories.append(directory)
        self._save_rig()
        self._connections[0].start_recording(self._part.key)

    def _finish_part(self) -> None:
        self._part.files.close()
        self._part.save_manifest()

    def _replace_part(self, gap_us: int) -> None:
        if self._part.shift_us is None and not any(self._part.directory.glob("events.*")):
            self._connections[0].start_recording(self._part.key)  # the camera was away when this part began
            return
        if self._part.shift_us is not None:
            self._count_event_gap(gap_us)
        self._finish_part()
        self._open_part(find_unused_path(self.directories[0]))

    def _save_rig(self) -> None:
        """Write the rig, with the part of the offset correction that the frame timestamps lack."""
        self._saved_correction_us = self._clock.offset_correction_us
        if (rig := self._rig) is not None:
            offset_us = rig.offset_us + self._saved_correction_us - self._part.offset_correction_us
            save_rig(replace(rig, offset_us=offset_us), get_rig_path(self._part.directory))

    def _set_shift(self, key: str, shift_us: int) -> None:
        if key == self._part.key:
            self._part.shift_us = shift_us

    def _store_event_gap(self, key: str, gap: Gap) -> None:
        self._count_event_gap(gap[1] - gap[0])
        if key == self._part.key:
            self._part.manifest["event_gaps_us"].append(list(gap))

    def _count_event_gap(self, duration_us: int) -> None:
        self.event_gap_count += 1
        self.event_gap_us += duration_us

    def _write_frame(self, frame: Frame, lost_count: int) -> None:
        """Frames from before the first event are not part of the recording."""
        if self._part.shift_us is not None:
            if abs(self._clock.offset_correction_us - self._saved_correction_us) > _MAX_OFFSET_ERROR_US:
                self._save_rig()
            self._part.write_frame(frame, self._queued_frame_count <= _MAX_COMPRESSED_BACKLOG)
            self._part.manifest["dropped_frames"] += lost_count
            self.dropped_frame_count += lost_count
            self.frame_count += 1
        self._count_queued(frame, -1)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
