"""What a backend returns: the corrected frame, and on demand its flow, confidence mask and disparity."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from unjello.core.alignment import make_pixel_grid
from unjello.core.disparity import Disparity
from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest

if TYPE_CHECKING:
    from torch import Tensor

_MAX_DISAGREEMENT = 24  # gray levels between the output and the intensity estimate


class CorrectionFields(NamedTuple):
    """Intermediate results. All but `disparity` have the shutter's lines as rows."""

    flows: np.ndarray  # (4, h, w): the network's flow into the frame and into the neighbor, in pixels of this grid
    intensity_estimate: np.ndarray  # uint8, at the working size
    coverage_mask: np.ndarray  # uint8, at the working size: 255 where events were available
    agreement: np.ndarray  # float32, on any grid: under 0.5 where the events contradict the frames
    disparity: Disparity | None = None


@dataclass(frozen=True, eq=False)
class CorrectionResult:
    output: Frame  # the global-shutter image; its timestamp is the instant that it shows
    request: CorrectionRequest
    used_events: bool
    load_fields: Callable[[], CorrectionFields]  # a GPU backend downloads them only when asked
    load_tensor: Callable[[], "Tensor"] | None = None  # the image, where a backend keeps it on its device

    @cached_property
    def _fields(self) -> CorrectionFields:
        return self.load_fields()

    def get_tensor(self) -> "Tensor":
        """Return `output.image` as a torch tensor on the backend's device, without copying it."""
        import torch

        return self.load_tensor() if self.load_tensor else torch.from_numpy(self.output.image)

    def get_flow(self) -> np.ndarray:
        """Return (H, W, 2) float32 [x, y] offsets from each output pixel to its position in the source frame."""
        flow = self._fields.flows[:2].transpose(1, 2, 0)
        if self.request.rig.shutter.is_column_wise:
            flow = flow.transpose(1, 0, 2)[..., ::-1]
        scale = np.divide(self.output.size, flow.shape[1::-1], dtype=np.float32)
        return cv2.resize(np.ascontiguousarray(flow * scale), self.output.size)

    def get_disparity(self) -> Disparity | None:
        """Return maps of the frame's size, or None if the cameras share a viewpoint or no events were used."""
        disparity = self._fields.disparity
        return None if disparity is None else disparity.resize(self.output.size)

    def get_trusted_mask(self) -> np.ndarray:
        """Return (H, W) bool: the pixels that a frame saw, and that the events do not contradict."""
        fields, is_column_wise = self._fields, self.request.rig.shutter.is_column_wise
        size = fields.coverage_mask.shape[1], fields.coverage_mask.shape[0]
        grid_size = fields.flows.shape[2], fields.flows.shape[1]
        mask = np.zeros(size[::-1], bool)
        for flow in np.split(fields.flows, 2):
            positions = cv2.resize((make_pixel_grid(grid_size) + flow.transpose(1, 2, 0) + 0.5) / grid_size, size)
            mask |= ((positions > 0) & (positions < 1)).all(2)
        if self.used_events:
            gray = self.output.grey.T if is_column_wise else self.output.grey
            residual = cv2.absdiff(cv2.resize(gray, size, interpolation=cv2.INTER_AREA), fields.intensity_estimate)
            mask &= (cv2.blur(residual, (5, 5)) < _MAX_DISAGREEMENT) | (fields.coverage_mask < 128)
            mask &= cv2.resize(fields.agreement, size) > 0.5
        mask = (mask.T if is_column_wise else mask).astype(np.uint8)
        return cv2.resize(mask, self.output.size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
