"""The result type of the Python API."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from unjello.core.depth import compute_depth_m
from unjello.core.disparity import Disparity
from unjello.core.errors import UnjelloError
from unjello.core.events import EVENT_DTYPE, slice_events
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.model.result import CorrectionResult
from unjello.ops.cpu.registration import register_events

if TYPE_CHECKING:
    import torch

_INVERSION_ITERATIONS = 20


@dataclass(frozen=True, eq=False, kw_only=True)
class CorrectedFrame(Frame):
    """A global-shutter image. It refers to its input frames and events, which the `get_*` methods use on demand."""

    source_frame: Frame  # the rolling-shutter input, on the same clock as `stamp_us`
    index: int  # of `source_frame` among the input frames
    _result: CorrectionResult = field(repr=False)

    @classmethod
    def from_result(
        cls, result: CorrectionResult, has_mask: bool, clock_shift_us: int = 0, index: int | None = None
    ) -> CorrectedFrame:
        """`clock_shift_us` converts the result's timestamps to the caller's clock."""
        output, source_frame = result.output, result.request.frame
        return cls(
            output.image,
            output.stamp_us + clock_shift_us,
            output.exposure_us,
            output.bits,
            result.get_trusted_mask() if has_mask else None,
            source_frame=replace(source_frame, stamp_us=source_frame.stamp_us + clock_shift_us),
            index=result.request.frame_index if index is None else index,
            _result=result,
        )

    @property
    def rig(self) -> Rig:
        return self._result.request.rig

    def get_trusted_mask(self) -> np.ndarray:
        """Return (H, W) bool: the pixels that a frame saw and that the events do not contradict."""
        return self._result.get_trusted_mask() if self.trusted is None else self.trusted

    def get_tensor(self) -> torch.Tensor:
        """Return `image` as a tensor on the backend's device, without a transfer."""
        return self._result.get_tensor()

    def get_flow(self) -> np.ndarray:
        """Return (H, W, 2) float32 [x, y] offsets from each pixel of `image` to its position in `source_frame`."""
        return self._result.get_flow()

    def get_disparity(self) -> Disparity | None:
        """Return per-pixel maps, or None if the cameras share a viewpoint or no events were used."""
        return self._result.get_disparity()

    def get_depth_m(self) -> np.ndarray | None:
        """Return (H, W) float32 depth, or None without a disparity or without a stereo calibration in the rig."""
        disparity = self.get_disparity()
        return None if disparity is None else compute_depth_m(self.rig, disparity)

    def get_registered_events(self, start_us: float | None = None, end_us: float | None = None) -> np.ndarray:
        """Return events in the pixel coordinates of the frames and on the clock of `stamp_us`.

        The default interval is the exposure of `source_frame`, from its first row to its last. Events are available
        from the previous frame to the next.
        """
        request, frame = self._result.request, self.source_frame
        start_us = frame.stamp_us if start_us is None else start_us
        end_us = frame.stamp_us + frame.exposure_us + self.rig.shutter.readout_us if end_us is None else end_us
        event_offset_us = request.frame.stamp_us + self.rig.offset_us - frame.stamp_us
        packets = slice_events(request.packets, start_us + event_offset_us, end_us + event_offset_us)
        packets = register_events(packets, request, self.get_disparity())
        events = np.concatenate([np.empty(0, EVENT_DTYPE), *packets], dtype=EVENT_DTYPE)
        events["t"] -= event_offset_us
        return events

    def correct_points(self, points: ArrayLike) -> np.ndarray:
        """Map (..., 2) [x, y] positions in `source_frame` to float32 positions in `image`, which may lie outside it."""
        from scipy.ndimage import map_coordinates

        source_points = np.asarray(points, np.float32)
        if source_points.size and source_points.shape[-1:] != (2,):
            raise UnjelloError(f"`points` must have the shape (..., 2); got {source_points.shape}.")
        if not np.isfinite(source_points).all():
            raise UnjelloError("`points` must be finite.")
        targets, flow = source_points.reshape(-1, 2).T, self.get_flow()
        flow_planes, positions = np.ascontiguousarray(flow.transpose(2, 0, 1)), targets
        for _ in range(_INVERSION_ITERATIONS):  # the fixed point of: position + flow(position) = target
            positions = targets - [map_coordinates(p, positions[::-1], order=1, mode="nearest") for p in flow_planes]
        return positions.T.reshape(source_points.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain Frame, for `multiprocessing`: the backend's state cannot leave the process."""
        return Frame, (self.image, self.stamp_us, self.exposure_us, self.bits, self.trusted)
