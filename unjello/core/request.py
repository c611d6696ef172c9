"""One image to produce: a target instant, with the frames and events around it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from unjello.core.events import Packets, Size, get_subsampled_indices, select_events, slice_events
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.row_timing import NormalizedTiming, RowTiming

_MIN_PERIOD_US = 1000


@dataclass(frozen=True, eq=False)
class CorrectionRequest:
    rig: Rig
    frame: Frame
    previous_frame: Frame | None
    next_frame: Frame | None
    target_us: float  # on the frame clock
    event_size: Size
    packets: Packets = ()
    frame_index: int = 0  # of `frame` in its source

    @property
    def neighbor_frames(self) -> tuple[Frame, Frame]:
        """For the early and the late rows: the frame on the other side of the target, if there is one."""
        return (
            self.next_frame or self.previous_frame or self.frame,
            self.previous_frame or self.next_frame or self.frame,
        )

    @property
    def is_single_frame(self) -> bool:
        return self.previous_frame is None and self.next_frame is None

    @property
    def event_target_us(self) -> float:
        return self.target_us + self.rig.offset_us

    @cached_property
    def has_events(self) -> bool:
        start_us, end_us = self.timing.get_event_window_us()
        return bool(slice_events(self.packets, self.event_target_us + start_us, self.event_target_us + end_us))

    @cached_property
    def timing(self) -> RowTiming:
        shutter, frame = self.rig.shutter, self.frame
        center_us = shutter.compute_target_time_us(frame)
        first_us = shutter.compute_target_time_us(frame, 0) - self.target_us
        early_us, late_us = (shutter.compute_target_time_us(other) - center_us for other in self.neighbor_frames)
        # A single frame has no period. The substitute only sets the scale of time.
        radius_us = max(abs(first_us), abs(first_us + shutter.readout_us), frame.exposure_us)
        period_us = min(abs(early_us), abs(late_us)) or max(1.15 * shutter.readout_us, 1.3 * radius_us)
        period_us = max(period_us, radius_us, _MIN_PERIOD_US)
        return RowTiming(first_us, shutter.readout_us, frame.exposure_us, early_us, late_us, period_us)

    @cached_property
    def normalized_timing(self) -> NormalizedTiming:
        return self.timing.normalize(self.rig.shutter, self.frame.size[0 if self.rig.shutter.is_column_wise else 1])

    def downsample(self, resized_frames: Mapping[Frame, Frame], subsample_stride: int = 1) -> "CorrectionRequest":
        """Return the request with `resized_frames`, and with one event row and column in `subsample_stride`."""
        columns, rows = get_subsampled_indices(self.event_size, subsample_stride)
        frame, packets = resized_frames[self.frame], self.packets
        return replace(
            self,
            rig=self.rig.downsample(self.frame.size, self.event_size, frame.size, subsample_stride),
            frame=frame,
            previous_frame=self.previous_frame and resized_frames[self.previous_frame],
            next_frame=self.next_frame and resized_frames[self.next_frame],
            event_size=(len(columns), len(rows)),
            packets=packets if subsample_stride == 1 else select_events(packets, self.event_size, columns, rows),
        )
