"""A grid whose rows are the rig's epipolar lines, so that disparity is a shift along a row."""

from functools import lru_cache

import numpy as np

from unjello.core.alignment import make_pixel_grid
from unjello.core.events import Size
from unjello.core.rig import Epipole
from unjello.ops.cpu.registration import StaticMap, make_cell_centers
from unjello.ops.resampling import get_working_size

MAX_DISPARITY = 0.15  # of the frame's width, on either side of the alignment's zero
DISPARITY_CELL_PX = 4  # rectified pixels a side, for one disparity
_MAX_CONVERGENCE = 1.0  # keeps the epipole outside the frame, where this rectification holds


class Rectification:
    """Rectified pixels are about the size of working pixels. All maps are (h, w, 2) float32 [x, y] positions.

    With `a` along the baseline and `b` across it, from the frame's center, a rectified row has a constant
    b / (1 - ez * a), and a column has a constant `a`.
    """

    def __init__(self, epipole: Epipole, static_map: StaticMap) -> None:
        self._frame_size = frame_size = static_map.frame_size
        working_size = get_working_size(frame_size)
        self.pixel_px = frame_size[0] / working_size[0]  # frame pixels per rectified pixel
        self.radius = -(-round(MAX_DISPARITY * working_size[0]) // 8) * 8  # disparities run from -radius to radius - 1
        self._axes = np.array([[epipole[0], epipole[1]], [-epipole[1], epipole[0]]]) / np.hypot(*epipole[:2])
        self._convergence = np.clip(epipole[2] / frame_size[0], *np.array([-1, 1]) * _MAX_CONVERGENCE / max(frame_size))

        self.field_size: Size = working_size[0] // DISPARITY_CELL_PX, working_size[1] // DISPARITY_CELL_PX
        centers = self._rectify(make_cell_centers(self.field_size, frame_size))
        self._origin = centers.min((0, 1)) - (DISPARITY_CELL_PX - 1) / 2
        width, height = (np.ceil(np.ptp(centers, (0, 1)) / DISPARITY_CELL_PX - 0.01).astype(int) + 1).tolist()
        grid = make_pixel_grid((width * DISPARITY_CELL_PX + 2 * self.radius, height * DISPARITY_CELL_PX))
        positions = self._unrectify(grid - (self.radius, 0)).astype(np.float32)

        # Of each rectified pixel in the working image, and on the event sensor with `radius` more columns on each side.
        inner = positions[:, self.radius : -self.radius]
        self.working_positions = (inner + 0.5) * np.divide(working_size, frame_size, dtype=np.float32) - 0.5
        self.sensor_positions = static_map.map_to_sensor(positions)
        # Of each cell of the disparity field among the rectified cells, and the reverse.
        self.cell_positions = ((centers - self._origin + 0.5) / DISPARITY_CELL_PX - 0.5).astype(np.float32)
        cell_centers = self._unrectify((make_pixel_grid((width, height)) + 0.5) * DISPARITY_CELL_PX - 0.5)
        self.field_positions = ((cell_centers + 0.5) * np.divide(self.field_size, frame_size) - 0.5).astype(np.float32)
        # The offset in the frame, for each cell of the field, of one frame pixel of disparity.
        slope = -self._convergence * centers[..., 1:] * self.pixel_px
        self.directions = (self._axes[0] + slope * self._axes[1]).astype(np.float32)

    def _rectify(self, positions: np.ndarray) -> np.ndarray:
        along, across = np.moveaxis((positions - (np.array(self._frame_size) - 1) / 2) @ self._axes.T, -1, 0)
        return np.stack([along, across / (1 - self._convergence * along)], -1) / self.pixel_px

    def _unrectify(self, pixels: np.ndarray) -> np.ndarray:
        along, row = np.moveaxis((pixels + self._origin) * self.pixel_px, -1, 0)
        across = row * (1 - self._convergence * along)
        return np.stack([along, across], -1) @ self._axes + (np.array(self._frame_size) - 1) / 2


@lru_cache(maxsize=4)
def get_rectification(epipole: Epipole, static_map: StaticMap) -> Rectification:
    return Rectification(epipole, static_map)
