"""The correspondence between event pixels and frame pixels: the rig's static alignment, plus a disparity field."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from unjello.core.alignment import Alignment, compute_frame_positions, make_pixel_grid
from unjello.core.disparity import Disparity
from unjello.core.events import Packets, Size
from unjello.core.request import CorrectionRequest
from unjello.ops.cpu.bicubic import remap_pairs

_TABLE_CELLS = 160  # across the frame's longer side; the alignment is smooth, so it is tabulated and interpolated
_TABLE_MARGIN = 0.35  # of that side, around the frame: disparity reaches event pixels that the alignment puts outside


@dataclass(frozen=True, eq=False)
class EventRegistration:
    """Integration, voxels, coverage and the sensor fit all take their geometry from this."""

    request: CorrectionRequest
    disparity: Disparity | None = None

    @property
    def is_identity(self) -> bool:
        return self.request.rig.alignment is None and self.disparity is None

    @property
    def static_map(self) -> "StaticMap":
        return get_static_map(self.request.rig.alignment, self.request.frame.size, self.request.event_size)

    @cached_property
    def frame_positions(self) -> np.ndarray:
        """(sensor H, sensor W, 2) float32: the frame position of every event pixel."""
        positions = self.static_map.frame_positions
        return positions if self.disparity is None else positions - self._resize_to_sensor(self._inverse_offset_px)

    @cached_property
    def row_delay_us(self) -> np.ndarray:
        """How long after the first row each event pixel's row is read. It broadcasts to the sensor's (H, W)."""
        shutter = self.request.rig.shutter
        axis = 0 if shutter.is_column_wise else 1
        row_count = self.request.frame.size[axis]
        if self.is_identity:
            rows = np.expand_dims(np.arange(row_count, dtype=np.float32), axis)
        elif self.disparity is None:
            rows = self.static_map.frame_positions[..., axis]
        else:
            rows = self.static_map.frame_positions[..., axis] - self._resize_to_sensor(
                self._inverse_offset_px[..., axis]
            )
        return shutter.compute_row_delay_us((rows * np.float32(1 / max(row_count - 1, 1))).clip(0, 1))

    @cached_property
    def sensor_positions(self) -> np.ndarray:
        """(H, W, 2) float32: the event sensor position of every frame pixel."""
        static = self.static_map
        if self.disparity is None:
            return static.sensor_positions
        centers = make_cell_centers(self.disparity.confidence.shape[::-1], static.frame_size)
        shift = static.map_to_sensor(centers + self.disparity.offset_px) - static.map_to_sensor(centers)
        return cv2.add(cv2.resize(shift, static.frame_size), static.sensor_positions)

    def remap_to_frame(self, plane: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
        """Resample an image of the event sensor's grid on the frame's grid. It is zero outside the sensor's view."""
        return plane if self.is_identity else cv2.remap(plane, self.sensor_positions, None, interpolation)

    def remap_sums(self, sums: np.ndarray) -> np.ndarray:
        """As `remap_to_frame` for the result of `integrate_events`, bicubically: the sums carry the image's detail."""
        return sums if self.is_identity else remap_pairs(sums, self.sensor_positions)

    def compute_view_mask(self, size: Size) -> np.ndarray:
        """Return (h, w) float32: the fraction of each cell of a grid over the frame that the event sensor sees."""
        if self.is_identity:
            return np.ones(size[::-1], np.float32)
        positions, last = cv2.resize(self.sensor_positions, size), np.array(self.request.event_size, np.float32) - 1
        margin = np.minimum(positions, last - positions)
        return (np.minimum(margin[..., 0], margin[..., 1]) * np.float32(0.5) + np.float32(0.75)).clip(0, 1)

    @cached_property
    def _inverse_offset_px(self) -> np.ndarray:
        """The disparity on a coarse grid over the event sensor, by fixed-point iteration."""
        assert self.disparity is not None
        field, static = self.disparity.offset_px, self.static_map
        positions = cv2.resize(static.frame_positions, field.shape[1::-1])
        scale, offset = np.divide(field.shape[1::-1], static.frame_size, dtype=np.float32), np.zeros_like(field)
        for _ in range(3):
            cells = (positions - offset + 0.5) * scale - 0.5
            offset = cv2.remap(field, cells, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return offset

    def _resize_to_sensor(self, field: np.ndarray) -> np.ndarray:
        return cv2.resize(field, self.request.event_size)


class StaticMap:
    """The rig's alignment as lookup tables."""

    def __init__(self, alignment: Alignment, frame_size: Size, event_size: Size) -> None:
        self.alignment, self.frame_size, self.event_size = alignment, frame_size, event_size
        self.table_step_px = max(frame_size) / _TABLE_CELLS
        self.table_margin_px = max(frame_size) * _TABLE_MARGIN

    @cached_property
    def table(self) -> np.ndarray:
        """Entry (j, i) is the sensor position of frame position (i, j) * table_step_px - table_margin_px."""
        width, height = (int((side + 2 * self.table_margin_px) / self.table_step_px) + 2 for side in self.frame_size)
        positions = make_pixel_grid((width, height)) * self.table_step_px - self.table_margin_px
        return self.alignment.map_to_sensor(positions, self.event_size).astype(np.float32)

    @cached_property
    def sensor_positions(self) -> np.ndarray:
        return self.map_to_sensor(make_pixel_grid(self.frame_size))

    @cached_property
    def frame_positions(self) -> np.ndarray:
        return compute_frame_positions(self.alignment, self.event_size)

    def map_to_sensor(self, frame_positions: np.ndarray) -> np.ndarray:
        """Both are (h, w, 2) float32."""
        entries = (frame_positions + np.float32(self.table_margin_px)) * np.float32(1 / self.table_step_px)
        return cv2.remap(self.table, entries, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(maxsize=4)
def get_static_map(alignment: Alignment | None, frame_size: Size, event_size: Size) -> StaticMap:
    return StaticMap(alignment or Alignment.from_equal_field_of_view(frame_size, event_size), frame_size, event_size)


@lru_cache(maxsize=8)
def make_cell_centers(grid_size: Size, frame_size: Size) -> np.ndarray:
    """Return (h, w, 2) float32: the frame position of the center of each cell of a grid over the frame."""
    return (make_pixel_grid(grid_size) + 0.5) * np.divide(frame_size, grid_size, dtype=np.float32) - 0.5


def register_events(packets: Packets, request: CorrectionRequest, disparity: Disparity | None) -> list[np.ndarray]:
    """Return the events at their nearest frame pixels, without those outside the frame. Timestamps are unchanged."""
    registration = EventRegistration(request, disparity)
    if registration.is_identity:
        return list(packets)
    pixels = np.rint(registration.frame_positions).astype(np.int32)
    is_inside = ((pixels >= 0) & (pixels < request.frame.size)).all(2)
    registered = [packet[is_inside[packet["y"], packet["x"]]] for packet in packets]
    for packet in registered:
        packet["x"], packet["y"] = pixels[packet["y"], packet["x"]].T
    return [packet for packet in registered if len(packet)]
