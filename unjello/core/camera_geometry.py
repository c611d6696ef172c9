"""Camera intrinsics for each of Kalibr's camera models, and rigid transforms between sensors.

Pixel centers are at integer coordinates. Camera axes are x right, y down and z forward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from unjello.core.alignment import Point, make_pixel_grid
from unjello.core.errors import UnjelloError
from unjello.core.events import Size

Transform = tuple[tuple[float, ...], ...]  # a 4x4 rigid transform, row by row; the translation is in meters

# The parameters that precede fx, fy, cx, cy in Kalibr's `intrinsics`.
PROJECTION_PARAMETERS = {"pinhole": (), "omni": ("xi",), "ds": ("xi", "alpha"), "eucm": ("alpha", "beta")}
# "radtan" takes OpenCV's coefficient vectors: k1, k2, p1, p2[, k3[, k4, k5, k6]].
_COEFFICIENT_COUNTS = {"none": (0,), "radtan": (4, 5, 8), "equidistant": (4,), "fov": (1,)}
_ROS_DISTORTION_MODELS = {"plumb_bob": "radtan", "rational_polynomial": "radtan", "equidistant": "equidistant"}
_NEWTON_ITERATIONS = 20
_MAX_REPROJECTION_ERROR_PX = 0.01


@dataclass(frozen=True)
class CameraIntrinsics:
    size: Size
    focal_length_px: Point
    principal_point_px: Point
    distortion_model: str = "none"
    distortion_coefficients: tuple[float, ...] = ()
    camera_model: str = "pinhole"
    projection_parameters: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("camera_model", self.camera_model, PROJECTION_PARAMETERS),
            ("distortion_model", self.distortion_model, _COEFFICIENT_COUNTS),
        ):
            if value not in choices:
                raise UnjelloError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
        for model, values, counts in (
            (self.distortion_model, self.distortion_coefficients, _COEFFICIENT_COUNTS[self.distortion_model]),
            (self.camera_model, self.projection_parameters, [len(PROJECTION_PARAMETERS[self.camera_model])]),
        ):
            if len(values) not in counts:
                expected = " or ".join(map(str, counts))
                raise UnjelloError(f"The {model} model takes {expected} coefficients; got {len(values)}.")
        coefficients = *self.principal_point_px, *self.distortion_coefficients, *self.projection_parameters
        if not (
            np.isfinite([*self.focal_length_px, *coefficients]).all() and min(*self.focal_length_px, *self.size) > 0
        ):
            raise UnjelloError(f"Intrinsics must be finite, with a positive size and focal length; got {self}.")

    @classmethod
    def from_matrix(
        cls, size: Sequence[int], matrix: object, distortion_model: str, coefficients: object
    ) -> "CameraIntrinsics":
        """Build a pinhole camera from a 3x3 camera matrix, which may be flattened."""
        fx, _, cx, _, fy, cy, *_ = np.reshape(np.array(matrix, float), 9).tolist()
        values = tuple(np.ravel(np.array(coefficients, float)).tolist())
        if distortion_model == "radtan" and not any(values):
            distortion_model, values = "none", ()
        return cls((int(size[0]), int(size[1])), (fx, fy), (cx, cy), distortion_model, values)

    @classmethod
    def from_camera_info(
        cls, width: int, height: int, distortion_model: str, d: Sequence[float], k: Sequence[float]
    ) -> "CameraIntrinsics | None":
        """Convert the fields of a `sensor_msgs/CameraInfo`. Return None for an uncalibrated camera, whose k[0] is 0."""
        if not k[0]:
            return None
        if any(d) and distortion_model not in _ROS_DISTORTION_MODELS:
            choices = ", ".join(_ROS_DISTORTION_MODELS)
            raise UnjelloError(f"distortion_model must be one of {choices}; got {distortion_model!r}.")
        return cls.from_matrix((width, height), k, _ROS_DISTORTION_MODELS.get(distortion_model, "radtan"), d)

    def to_camera_info(self) -> dict[str, Any]:
        """Return the `sensor_msgs/CameraInfo` fields width, height, distortion_model, d, k, r and p."""
        if self.camera_model != "pinhole" or self.distortion_model == "fov":
            model = "fov" if self.camera_model == "pinhole" else self.camera_model
            raise UnjelloError(f"ROS's CameraInfo cannot describe the {model} model. Undistort the images.")
        model, coefficients = "equidistant", list(self.distortion_coefficients)
        if self.distortion_model != "equidistant":
            coefficients += [0.0] * (5 - len(coefficients))
            model = "plumb_bob" if len(coefficients) == 5 else "rational_polynomial"
        return {
            "width": self.size[0],
            "height": self.size[1],
            "distortion_model": model,
            "d": coefficients,
            "k": self.matrix.ravel().tolist(),
            "r": np.eye(3).ravel().tolist(),
            "p": (self.matrix @ np.eye(3, 4)).ravel().tolist(),
        }

    @property
    def matrix(self) -> np.ndarray:
        (fx, fy), (cx, cy) = self.focal_length_px, self.principal_point_px
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float)

    def get_pinhole(self) -> "CameraIntrinsics":
        """Return the intrinsics of `undistort`'s output, which keeps the size and the scale at the principal point."""
        scale = 1 / (1 + self.projection_parameters[0]) if self.camera_model in ("omni", "ds") else 1.0
        if self.distortion_model == "fov":
            scale *= float(self._distort(np.array([1e-6, 0]))[0]) / 1e-6
        fx, fy = self.focal_length_px
        return CameraIntrinsics(self.size, (fx * scale, fy * scale), self.principal_point_px)

    def resize(self, size: Size) -> "CameraIntrinsics":
        """Return the intrinsics of the same image resampled to `size`."""
        if size == self.size:
            return self
        scale = np.divide(size, self.size)
        return self._rescale(size, scale, (scale - 1) / 2)

    def subsample(self, stride: int) -> "CameraIntrinsics":
        """Return the intrinsics of every `stride`-th column and row, starting at the first."""
        return self._rescale((-(-self.size[0] // stride), -(-self.size[1] // stride)), 1 / stride, 0)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 3) points in the camera's coordinates to (..., 2) pixels."""
        normalized = points[..., :2] / self._compute_projection_denominator(points)
        return self._distort(normalized) * self.focal_length_px + self.principal_point_px

    def unproject(self, pixels: np.ndarray) -> np.ndarray:
        """Map (..., 2) pixels to (..., 3) unit rays; NaN where the model has no inverse."""

        def to_rays(angles: np.ndarray) -> np.ndarray:  # azimuthal equidistant coordinates stay finite past 90 degrees
            angle = np.linalg.norm(angles, axis=-1, keepdims=True)
            return np.concatenate([angles * np.sinc(angle / np.pi), np.cos(angle)], -1)

        normalized = np.subtract(pixels, self.principal_point_px) / self.get_pinhole().focal_length_px
        radius, delta = np.linalg.norm(normalized, axis=-1, keepdims=True) + 1e-12, 1e-6
        angles = normalized * np.arctan(radius) / radius
        with np.errstate(all="ignore"):
            for _ in range(_NEWTON_ITERATIONS):
                projected = self.project(to_rays(angles))
                error = pixels - projected
                if not (np.abs(error) > 1e-6).any():
                    break
                dx, dy = ((self.project(to_rays(angles + step)) - projected) / delta for step in np.eye(2) * delta)
                angles = angles + np.stack([_cross(error, dy), _cross(dx, error)], -1) / _cross(dx, dy)[..., None]
            is_converged = np.linalg.norm(error, axis=-1, keepdims=True) < _MAX_REPROJECTION_ERROR_PX
            return np.where(is_converged, to_rays(angles), np.nan)

    def undistort(self, image: np.ndarray, interpolation: int = cv2.INTER_CUBIC) -> np.ndarray:
        """Resample `image` to `get_pinhole()`, at the image's own size. Pixels without a source are 0."""
        if self == self.get_pinhole():
            return image
        return cv2.remap(image, _compute_undistortion_map(self.resize(image.shape[1::-1])), None, interpolation)

    def undistort_points(self, pixels: np.ndarray) -> np.ndarray:
        """Map (..., 2) pixels of the distorted image to those of `undistort`'s output."""
        return self.get_pinhole().project(self.unproject(pixels))

    def _rescale(self, size: Size, scale: np.ndarray | float, shift: np.ndarray | float) -> "CameraIntrinsics":
        fx, fy = np.multiply(self.focal_length_px, scale).tolist()
        cx, cy = (np.multiply(self.principal_point_px, scale) + shift).tolist()
        return replace(self, size=size, focal_length_px=(fx, fy), principal_point_px=(cx, cy))

    def _compute_projection_denominator(self, points: np.ndarray) -> np.ndarray:
        radius_squared, z = np.square(points[..., :2]).sum(-1, keepdims=True), points[..., 2:]
        if self.camera_model == "pinhole":
            return z
        if self.camera_model == "eucm":
            alpha, beta = self.projection_parameters
            return alpha * np.sqrt(beta * radius_squared + z**2) + (1 - alpha) * z
        shifted_z = z + self.projection_parameters[0] * np.sqrt(radius_squared + z**2)
        alpha = self.projection_parameters[1] if self.camera_model == "ds" else 0
        return alpha * np.sqrt(radius_squared + shifted_z**2) + (1 - alpha) * shifted_z

    def _distort(self, points: np.ndarray) -> np.ndarray:
        radius = np.linalg.norm(points, axis=-1, keepdims=True) + 1e-12
        coefficients, polyval = self.distortion_coefficients, np.polynomial.polynomial.polyval
        if self.distortion_model == "equidistant":
            angle = np.arctan(radius)
            return points * angle * polyval(angle**2, (1, *coefficients)) / radius
        if not any(coefficients):
            return points
        if self.distortion_model == "fov":
            return points * np.arctan(2 * radius * np.tan(coefficients[0] / 2)) / (coefficients[0] * radius)
        k1, k2, p1, p2, k3, *rational = *coefficients, 0
        radial = polyval(radius**2, (1, k1, k2, k3)) / polyval(radius**2, (1, *rational))
        return points * (radial + 2 * (points @ [p2, p1])[..., None]) + radius**2 * [p2, p1]


def to_transform(matrix: object, name: str) -> Transform:
    """Validate a 4x4 rigid transform, which may be flattened. `name` is used in the error message."""
    array = np.array(matrix, float)
    if array.size == 16 and np.isfinite(array := array.reshape(4, 4)).all():
        rotation = array[:3, :3]
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2) and np.linalg.det(rotation) > 0
        if is_rotation and np.allclose(array[3], [0, 0, 0, 1]):
            return tuple(map(tuple, array.tolist()))
    raise UnjelloError(f"{name} must be a 4x4 rigid transform; got {array.tolist()}.")


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


@lru_cache(maxsize=2)
def _compute_undistortion_map(intrinsics: CameraIntrinsics) -> np.ndarray:
    pinhole = intrinsics.get_pinhole()
    normalized = (make_pixel_grid(pinhole.size) - pinhole.principal_point_px) / pinhole.focal_length_px
    return intrinsics.project(np.dstack([normalized, np.ones(pinhole.size[::-1])])).astype(np.float32)
