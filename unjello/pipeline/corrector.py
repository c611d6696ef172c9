"""The push interface, for programs that own their cameras. docs/python.md describes it."""

import atexit
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple, Self

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.event_validation import sanitize_events
from unjello.core.events import Size, make_events
from unjello.core.frames import Frame, infer_bit_depth
from unjello.core.rig import Rig
from unjello.core.source import validate_size
from unjello.core.triggers import EDGE_DTYPE
from unjello.model.backends.loading import load_backend
from unjello.pipeline.corrected_frame import CorrectedFrame
from unjello.pipeline.correction import OutputSchedule, start_correction
from unjello.pipeline.push_source import PushSource
from unjello.pipeline.rig_resolution import RigChoice, resolve_rig
from unjello.pipeline.runtime import configure_runtime
from unjello.pipeline.scheduler import FrameCounts, Scheduler

_POLARITY_FIELDS = "on", "p", "polarity"  # Unjello, Metavision and dv-processing
_TIME_FIELDS = "t", "timestamp"
_MAX_QUEUE_SIZE = 1000


class CorrectorCounts(NamedTuple):
    """Each pushed frame ends up in exactly one of `delivered` and the four causes of a drop."""

    pushed: int
    delivered: int
    uncalibrated: int  # pushed before the rig was known
    overloaded: int  # correction was slower than the camera
    unread: int  # the output queue was full
    stale: int  # over a second old
    invalid_events: int  # outside the sensor, or far out of time order

    @property
    def dropped(self) -> int:
        return self.uncalibrated + self.overloaded + self.unread + self.stale


class Corrector:
    """Corrects pushed frames in real time on background threads. No push blocks, and each copies its data.

    Frames may be pushed from one thread, events and triggers from a second, and results read from a third.
    """

    def __init__(
        self,
        event_size: Size,
        *,
        readout_ms: float | None = None,
        rig: RigChoice = None,
        two_clocks: bool = False,
        at: float = 0.5,
        use_next_frame: bool = True,
        model: str | Path = "live",
        device: str = "auto",
        trusted: bool = False,
        queue_size: int = 4,
    ) -> None:
        if np.shape(event_size) != (2,) or np.asarray(event_size).dtype.kind not in "iu":
            raise UnjelloError(f"`event_size` must be (width, height); got {event_size!r}.")
        if not (isinstance(queue_size, int | np.integer) and 1 <= queue_size <= _MAX_QUEUE_SIZE):
            raise UnjelloError(f"`queue_size` must be an integer from 1 to {_MAX_QUEUE_SIZE}; got {queue_size!r}.")
        size = validate_size((int(event_size[0]), int(event_size[1])), "`event_size`")
        self._source = source = PushSource("The pushed stream", size, two_clocks)
        self._start_scheduler = partial(
            start_correction,
            source,
            schedule=OutputSchedule(at, use_next_frame=use_next_frame),
            backend=load_backend(model, device),
            postprocess=partial(source.convert_result, has_mask=trusted),
            queue_size=queue_size,
        )
        self.rig: Rig | None = None  # None until calibration has succeeded
        self.status = "Starting"
        self._scheduler: Scheduler[CorrectedFrame] | None = None
        self._error: Exception | None = None
        self._bits = self._invalid_event_count = 0
        self._is_finished = False
        self._thread = threading.Thread(target=self._start, args=(rig, readout_ms), name="unjello-rig", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        source.has_reader.wait()  # with a known rig, the first frame is then not missed
        if self._error is not None:
            self.close()
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[CorrectedFrame]:
        """Yield results until `finish` or `close` is called."""
        return iter(self.get_frame, None)

    @property
    def counts(self) -> CorrectorCounts:
        source, counts = self._source, self._scheduler.counts if self._scheduler else FrameCounts()
        return CorrectorCounts(
            source.pushed_frame_count,
            counts.delivered,
            source.uncalibrated_frame_count if self._scheduler else source.pushed_frame_count,
            counts.overloaded + source.skipped_frames,
            counts.unread,
            counts.stale,
            self._invalid_event_count,
        )

    def push_events(self, events: np.ndarray, end_us: int | None = None) -> None:
        """Add a structured array of events. `end_us` states that there are no others up to that time."""
        self._check_open()
        names = getattr(getattr(events, "dtype", None), "names", None) or ()
        fields = [
            next((n for n in choices if n in names), "") for choices in (_TIME_FIELDS, "x", "y", _POLARITY_FIELDS)
        ]
        if not all(fields) or events.ndim != 1:
            raise UnjelloError(
                "`events` must be a one-dimensional structured array with the fields t, x, y and on, as "
                f"unjello.make_events returns; got {names or type(events).__name__}."
            )
        t_us, x, y, polarity = (events[name] for name in fields)
        if t_us.dtype.kind not in "iu":
            raise UnjelloError(f"The timestamps of `events` must be integer microseconds; got {t_us.dtype}.")
        valid_events = sanitize_events(make_events(t_us, x, y, polarity > 0), self._source.event_size)
        self._invalid_event_count += len(events) - len(valid_events)
        if end_us is not None and len(valid_events):
            end_us = max(end_us, valid_events["t"][-1])
        self._source.add_events(valid_events, None if end_us is None else int(end_us))

    def push_frame(self, image: np.ndarray | Frame, stamp_us: int | None = None, exposure_us: int = 0) -> None:
        """Add a gray or BGR image with the start of its first row's exposure, or a Frame."""
        self._check_open()
        bits = 0
        if isinstance(image, Frame):
            stamp_us, exposure_us, bits = image.stamp_us, image.exposure_us, image.bits
            image = image.image
        image = np.array(image, order="C")
        if image.dtype not in (np.uint8, np.uint16) or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
            raise UnjelloError(
                f"`image` must be (H, W) or (H, W, 3), uint8 or uint16; got {image.shape} {image.dtype}."
            )
        validate_size((image.shape[1], image.shape[0]), "`image`")
        if not isinstance(stamp_us, int | float | np.integer | np.floating) or not abs(stamp_us) < 1 << 62:
            raise UnjelloError(f"`stamp_us` must be a time in microseconds; got {stamp_us!r}.")
        if not 0 <= exposure_us < 60e6:
            raise UnjelloError(f"`exposure_us` must be from 0 to 60 s, in microseconds; got {exposure_us!r}.")
        self._bits = bits or infer_bit_depth(image, self._bits)
        self._source.add_frame(Frame(image, round(stamp_us), round(exposure_us), self._bits))

    def push_triggers(self, edges: np.ndarray) -> None:
        """Add the edges on the event camera's trigger input, as `unjello.make_edges` returns them."""
        self._check_open()
        if getattr(edges, "dtype", None) != EDGE_DTYPE:
            raise UnjelloError("`edges` must be an array from unjello.make_edges(t_us, level).")
        self._source.push_triggers(edges.flatten())

    def get_frame(self, timeout_s: float | None = None) -> CorrectedFrame | None:
        """Return the oldest queued result, or None after `timeout_s` or at the end. `timeout_s=0` does not block."""
        start_s = monotonic()
        self._thread.join(timeout_s)
        if self._error is not None:
            raise self._error
        if self._scheduler is None:
            return None
        return self._scheduler.get_output(None if timeout_s is None else max(start_s + timeout_s - monotonic(), 0))

    def finish(self) -> None:
        """End the input. The frames that were waiting for later data are corrected, and iteration then stops."""
        self._is_finished = True
        self._source.finish()

    def close(self) -> None:
        """Stop at once, and discard the queued frames."""
        self._is_finished = True
        self._source.close()
        self._thread.join()
        if self._scheduler is not None:
            self._scheduler.close()
        atexit.unregister(self.close)

    def _start(self, rig: RigChoice, readout_ms: float | None) -> None:
        try:
            with configure_runtime():
                self.rig = resolve_rig(self._source, rig, readout_ms, self._report_progress)
                if self._source.expected_offset_us is not None:
                    self._source.expected_offset_us = self.rig.offset_us
                self._scheduler, self.status = self._start_scheduler(rig=self.rig), "Correcting"
        except Exception as error:
            self._error, self.status = None if self._source.is_closed else error, str(error)
        if self._scheduler is None:
            self._source.has_reader.set()

    def _report_progress(self, stage: str, fraction: float) -> None:
        self.status = stage
        self._source.has_reader.set()
        if self._is_finished:
            raise UnjelloError("The input ended before the rig was calibrated. Push more motion, or give `rig`.")

    def _check_open(self) -> None:
        if self._error is not None:
            raise self._error
        if self._is_finished:
            raise UnjelloError("The Corrector is finished or closed, and takes no more data.")
