"""The interface that the pipeline reads from: recordings, bags, live cameras and simulations all implement it."""

from collections import deque
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.triggers import EDGE_DTYPE

MAX_SIDE_PX = 8192


class Source:
    """Streams of events, frames and IMU samples, each in time order and on its own camera's clock.

    Every `read_*` call starts a new stream: a recording's at or shortly before `start_us`, and a live source's at the
    current time. Every member has a default, so callers never need the concrete type.
    """

    name: str
    event_size: Size
    is_live = False  # data arrives in real time and cannot be read again
    is_endless = False
    has_events = has_frames = True
    notes: Sequence[str] = ()  # warnings for the user about inconsistent data

    # Sources on disk.
    path: Path | None = None  # the file or directory that names the recording; its rig file is derived from it
    event_path: Path | None = None  # a separate event file, which can be reopened with other frames
    homography_path: Path | None = None
    video_path: Path | None = None  # the video that the frames are decoded from
    uses_video_timestamps = False  # the frame timestamps are the video's own, so its audio is synchronous with them
    dropped_frames = 0  # frames that the recorder reports as lost
    frame_intrinsics: CameraIntrinsics | None = None  # where the source states them without a rig, as a bag does

    # Live sources.
    skipped_frames = 0  # frames that a slow reader has skipped
    can_record = False
    connections: Sequence[Any] = ()  # one `CameraConnection` per camera
    recorder: Any = None  # the latest `Recorder`

    @property
    def rig(self) -> Rig | None:
        """The rig that is stored with the source."""
        return None

    @property
    def is_damaged(self) -> bool:
        """Whether any read so far has skipped corrupt data."""
        return False

    @property
    def input_paths(self) -> Sequence[Path]:
        """Every file and image directory that the source reads. No output may replace one of them."""
        return ()

    @property
    def fingerprint(self) -> str | None:
        """A cache key that changes with the data, or None if results about this source cannot be cached."""
        return None

    @property
    def has_two_clocks(self) -> bool:
        """Whether events and frames are joined by arrival time, so that their offset must always be measured."""
        return False

    @property
    def is_closed(self) -> bool:
        """Whether a live source has stopped."""
        return False

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        raise NotImplementedError

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        """Yield non-empty EVENT_DTYPE arrays with all coordinates inside `event_size`; kernels do not check again."""
        raise NotImplementedError

    def read_event_feed(self, start_us: float = -inf) -> Iterator[np.ndarray | int]:
        """Like `read_events`, but an idle live source also yields the time up to which there are no events."""
        return self.read_events(start_us)

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        """Yield non-empty IMU_DTYPE arrays on the event clock. A live source yields its buffered samples and stops."""
        return iter(())

    def read_trigger_edges(self) -> np.ndarray:
        """Return the trigger input's edges as an EDGE_DTYPE array; a live source returns the last few seconds."""
        return np.empty(0, EDGE_DTYPE)

    def read_timestamps_us(self) -> np.ndarray:
        """Return the timestamps of all frames of a finite source."""
        return np.array([frame.stamp_us for frame in self.read_frames()], np.int64)

    def get_frame_span_us(self) -> tuple[int, int] | None:
        """Return the first and last frame timestamps of a finite source."""
        first, last = next(self.read_frames(), None), deque(self.read_frames(inf), 1)
        return (first.stamp_us, last[0].stamp_us) if first and last else None

    def get_event_gaps_us(self) -> Sequence[tuple[int, int]]:
        """Return the (start, end) intervals on the event clock in which events are known to have been lost."""
        return ()

    def get_time_us(self) -> int:
        """Return the current time on a live source's clock."""
        raise NotImplementedError

    def get_recent_clip(self) -> "Source":
        """Return a finite source with a live source's last few seconds."""
        raise NotImplementedError

    def store_rig(self, rig: Rig) -> None:
        """Remember `rig` for the same live cameras. Other sources ignore it."""

    def record(self, directory: Path, rig: Rig | None = None) -> Any:
        """Start recording into `directory` and return the `Recorder`. Requires `can_record`."""
        raise NotImplementedError

    def close(self) -> None:
        pass


def validate_size(size: Size, description: str) -> Size:
    if not 2 <= min(size) <= max(size) <= MAX_SIDE_PX:
        raise UnjelloError(f"{description} is {size[0]}x{size[1]}; the limit is 2 to {MAX_SIDE_PX} px a side.")
    return size
