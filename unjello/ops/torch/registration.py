"""`ops.cpu.registration` in torch. A disparity is its (2, h, w) `offset_px`, and None where there is none."""

from functools import lru_cache

import torch
from torch import Tensor

from unjello.core.events import Size
from unjello.ops.cpu.registration import StaticMap, make_cell_centers
from unjello.ops.rectification import DISPARITY_CELL_PX
from unjello.ops.resampling import get_working_size
from unjello.ops.torch import resampling as r

_INVERSION_STEPS = 3


class DeviceRegistration:
    """The tables of a `StaticMap` on a device, for one readout axis."""

    def __init__(self, static_map: StaticMap, is_aligned: bool, is_column_wise: bool, device: torch.device) -> None:
        self.frame_size, self.event_size = static_map.frame_size, static_map.event_size
        self.is_column_wise, self._is_aligned, self._static_map = is_column_wise, is_aligned, static_map
        width, height = get_working_size(self.frame_size)
        field_size = width // DISPARITY_CELL_PX, height // DISPARITY_CELL_PX
        centers = make_cell_centers(field_size, self.frame_size)
        tables = static_map.table, static_map.sensor_positions, static_map.frame_positions
        self._table, self._sensor_positions, self._frame_positions, self._centers, self._sensor_centers = (
            r.upload_channels_first(table, device) for table in (*tables, centers, static_map.map_to_sensor(centers))
        )

    def compute_row_positions(self, offset_px: Tensor | None) -> Tensor:
        """Return the sensor's (H, W): each event pixel's frame line, from 0 at the first line to 1 at the last."""
        axis = 0 if self.is_column_wise else 1
        rows = self._frame_positions[axis]
        if offset_px is not None:
            positions, inverse = (
                r.resize_linear(self._frame_positions, r.get_size(offset_px)),
                torch.zeros_like(offset_px),
            )
            for _ in range(_INVERSION_STEPS):
                cells = r.rescale_positions(positions - inverse, self.frame_size, r.get_size(offset_px))
                inverse = r.remap(offset_px, cells, "border")
            rows = rows - r.resize_linear(inverse[axis : axis + 1], self.event_size)[0]
        return (rows * (1 / max(self.frame_size[axis] - 1, 1))).clamp_(0, 1)

    def compute_sensor_positions(self, offset_px: Tensor | None) -> Tensor | None:
        """Return the event sensor position of every frame pixel, or None if events and frames share one grid."""
        if offset_px is None:
            return self._sensor_positions if self._is_aligned else None
        entries = (self._centers + offset_px + self._static_map.table_margin_px) * (1 / self._static_map.table_step_px)
        shift = r.remap(self._table, entries, "border") - self._sensor_centers
        return r.resize_linear(shift, self.frame_size) + self._sensor_positions

    def compute_view_mask(self, sensor_positions: Tensor | None, size: Size) -> Tensor:
        """Return (1, h, w): the fraction of each cell of a grid over the frame that the event sensor sees."""
        if sensor_positions is None:
            return self._table.new_ones(1, size[1], size[0])
        positions = r.resize_linear(sensor_positions, size)
        last = r.get_vector(self.event_size[0] - 1, self.event_size[1] - 1, positions)
        return (torch.minimum(positions, last - positions).amin(0, keepdim=True) * 0.5 + 0.75).clamp_(0, 1)

    def transpose_to_rows(self, planes: Tensor) -> Tensor:
        """Return (..., H, W) `planes` with the shutter's lines as rows."""
        return planes.mT if self.is_column_wise else planes


get_device_registration = lru_cache(maxsize=4)(DeviceRegistration)


def remap_to_frame(planes: Tensor, sensor_positions: Tensor | None, mode: str = "bilinear") -> Tensor:
    return planes if sensor_positions is None else r.remap(planes, sensor_positions, mode=mode)
