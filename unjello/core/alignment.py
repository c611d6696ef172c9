"""The static mapping between event sensor pixels and frame pixels: a homography and radial distortion."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import Size

Point = tuple[float, float]

_OUTSIDE_PX = -1e4


@dataclass(frozen=True)
class Alignment:
    """`corners` are the frame positions of the sensor's top-left, top-right, bottom-right and bottom-left pixels.

    `lens` is the radial distortion (k1, k2) of one camera relative to the other: a pixel r half-diagonals from
    `lens_center` is undistorted to the radius r * (1 + k1 r^2 + k2 r^4).
    """

    corners: tuple[Point, ...]
    lens: tuple[float, float] = (0.0, 0.0)
    lens_center: Point = (0.0, 0.0)  # from the sensor's center, in half-diagonals

    def __post_init__(self) -> None:
        points = np.array(self.corners, np.float32)
        if points.shape != (4, 2) or not np.isfinite(points).all() or not cv2.isContourConvex(points):
            raise UnjelloError("event_corners must be four [x, y] points that form a convex quadrilateral.")
        if not (np.abs(self.lens_center).max() < 1 and (np.diff(self._tabulate_radii()[1]) > 0).all()):
            raise UnjelloError(f"lens {self.lens} with lens_centre {self.lens_center} is not invertible on the sensor.")

    @classmethod
    def from_equal_field_of_view(cls, frame_size: Size, event_size: Size) -> "Alignment":
        inset = (np.divide(frame_size, event_size) - 1) / 2
        return cls(to_points(inset + get_corner_pixels(frame_size) - 2 * inset * (get_corner_pixels(frame_size) > 0)))

    def map_to_frame(self, pixels: np.ndarray, event_size: Size) -> np.ndarray:
        """Return the frame positions of (..., 2) sensor positions."""
        return apply_homography(self._compute_homography(event_size), self._undistort(pixels, event_size))

    def map_to_sensor(self, positions: np.ndarray, event_size: Size) -> np.ndarray:
        """Invert `map_to_frame`. Positions outside the sensor's field of view map to outside the sensor."""
        normalized = apply_homography(np.linalg.inv(self._compute_homography(event_size)), positions)
        distorted, undistorted = (radii[1:] for radii in self._tabulate_radii())
        scale = np.interp(np.linalg.norm(normalized, axis=-1, keepdims=True), undistorted, distorted / undistorted)
        center = (np.array(event_size) - 1) / 2
        pixels = (normalized * scale + self.lens_center) * np.linalg.norm(center) + center
        return np.nan_to_num(pixels, nan=_OUTSIDE_PX).clip(_OUTSIDE_PX, -2 * _OUTSIDE_PX)

    def _undistort(self, pixels: np.ndarray, event_size: Size) -> np.ndarray:
        center = (np.array(event_size) - 1) / 2
        normalized = (pixels - center) / np.linalg.norm(center) - self.lens_center
        return normalized * self._compute_radial_scale(np.square(normalized).sum(-1, keepdims=True))

    def _compute_radial_scale(self, radius_squared: np.ndarray) -> np.ndarray:
        return 1 + radius_squared * (self.lens[0] + radius_squared * self.lens[1])

    def _tabulate_radii(self) -> tuple[np.ndarray, np.ndarray]:
        """Return distorted radii up to the farthest corner, and their undistorted values."""
        distorted = np.linspace(0, 1.02 + np.hypot(*self.lens_center), 256)
        return distorted, distorted * self._compute_radial_scale(distorted**2)

    def _compute_homography(self, event_size: Size) -> np.ndarray:
        """cv2.getPerspectiveTransform takes float32, which is too coarse for calibration's finite differences."""
        source, target = self._undistort(get_corner_pixels(event_size), event_size), np.array(self.corners)
        equations = np.zeros((4, 2, 8))
        equations[:, 0, :3] = equations[:, 1, 3:6] = np.column_stack([source, np.ones(4)])
        equations[..., 6:] = -target[:, :, None] * source[:, None]
        return np.append(np.linalg.solve(equations.reshape(8, 8), target.ravel()), 1).reshape(3, 3)


def to_points(array: np.ndarray) -> tuple[Point, ...]:
    return tuple((x, y) for x, y in np.asarray(array, float).tolist())


def get_corner_pixels(size: Size) -> np.ndarray:
    return np.array([(0.0, 0), (1, 0), (1, 1), (0, 1)]) * (np.array(size) - 1)


def make_pixel_grid(size: Size) -> np.ndarray:
    """Return (H, W, 2): every pixel's [x, y]."""
    return np.stack(np.meshgrid(*(np.arange(n, dtype=np.float32) for n in size)), -1)


def apply_homography(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(np.asarray(points, float).reshape(1, -1, 2), homography).reshape(points.shape)


@lru_cache(maxsize=4)
def compute_frame_positions(alignment: Alignment, event_size: Size) -> np.ndarray:
    """Return (H, W, 2) float32: the frame position of every sensor pixel."""
    return _upsample_map(alignment.map_to_frame(_make_sparse_grid(event_size), event_size), event_size)


def _get_grid_stride_px(size: Size) -> int:
    """The maps are smooth, so they are evaluated at this stride and interpolated."""
    return max(max(size) // 120, 1)


def _make_sparse_grid(size: Size) -> np.ndarray:
    """Return the centers of cells that cover the image, with a margin of one cell."""
    stride = _get_grid_stride_px(size)
    return (make_pixel_grid((size[0] // stride + 3, size[1] // stride + 3)) - 0.5) * stride - 0.5


def _upsample_map(sparse: np.ndarray, size: Size) -> np.ndarray:
    stride = _get_grid_stride_px(size)
    dense = cv2.resize(sparse.astype(np.float32), None, fx=stride, fy=stride)
    return np.ascontiguousarray(dense[stride:, stride:][: size[1], : size[0]])
