"""Samples a clip's log intensity, gradients and motion at frame positions."""

from collections.abc import Sequence

import cv2
import numpy as np

from unjello.calibration.clip import CalibrationClip
from unjello.core.sensor_model import EventSensorModel, make_log_intensity_table

_MAP_WIDTH = 1000  # cv2.remap takes fewer than 32767 columns
_DISPLACEMENT_SIGMA = 0.1  # of the frame's width


class FrameSamples:
    """Positions are (M, 2), or (K, M, 2) where they differ between the K frames."""

    def __init__(self, clip: CalibrationClip, footprint_px: float) -> None:
        """`footprint_px` is the width of one event sample, in frame pixels."""
        self.clip, self._frame_size = clip, np.array(clip.frame_size)
        height, width = clip.frames[0].image.shape
        factor = max(footprint_px * width / self._frame_size[0] / 2, 1)
        size = max(round(width / factor), 4), max(round(height / factor), 4)
        self._scale = size / self._frame_size
        self.linear_range_px = 0.8 * max(footprint_px, 1 / float(self._scale[0]))  # of a first-order expansion
        sigma_px = max(0.25 * footprint_px * float(self._scale[0]), 0.4)
        table = make_log_intensity_table(EventSensorModel.log_offset)
        planes = (cv2.resize(cv2.LUT(frame.image, table), size, interpolation=cv2.INTER_AREA) for frame in clip.frames)
        self._planes = [cv2.GaussianBlur(plane, (0, 0), sigma_px) for plane in planes]

    def is_inside(self, positions: np.ndarray) -> np.ndarray:
        (left, top), (x, y) = 1 / self._scale, np.moveaxis(positions, -1, 0)
        right, bottom = self._frame_size - 1 - (left, top)
        return (x > left) & (y > top) & (x < right) & (y < bottom)

    def sample(self, positions: np.ndarray) -> np.ndarray:
        """Return (K, M) log intensities."""
        return self._sample_planes(self._planes, positions)

    def sample_gradients(self, positions: np.ndarray) -> list[np.ndarray]:
        """Return the (K, M) derivatives of the log intensity along x and y, per frame pixel."""
        steps = np.diag(0.7 / self._scale).astype(positions.dtype)
        return [(self.sample(positions + s) - self.sample(positions - s)) / np.float32(2 * s.sum()) for s in steps]

    def sample_velocities(self, positions: np.ndarray) -> np.ndarray:
        """Return the (2, K, M) optical flow at (M, 2) positions, in frame pixels per ms."""
        period_us = self.clip.period_us  # intervals are rounded to periods, because timestamps may jitter
        intervals_ms = np.maximum(np.round(np.diff(self.clip.timestamps_us) / period_us), 1) * period_us / 1e3
        flows = np.moveaxis(self._sample_planes([motion.flow for motion in self.clip.motions], positions), 2, 0)
        flows *= self._frame_size[:, None, None] / intervals_ms[:, None]
        return (np.hstack([flows[:, :1], flows]) + np.hstack([flows, flows[:, -1:]])) / 2

    def sample_displacements(self, positions: np.ndarray) -> np.ndarray:
        """Return (K, M, 2) for (M, 2) positions: how far the image has moved from its mean position over the clip."""
        flows = [cv2.resize(motion.flow, (32, 32), interpolation=cv2.INTER_AREA) for motion in self.clip.motions]
        flows = [cv2.GaussianBlur(flow, (0, 0), 32 * _DISPLACEMENT_SIGMA) for flow in flows]
        displacements = np.cumsum(self._sample_planes([0 * flows[0], *flows], positions), 0) * self._frame_size
        return displacements - displacements.mean(0)

    def _sample_planes(self, planes: Sequence[np.ndarray], positions: np.ndarray) -> np.ndarray:
        """Return (len(planes), M, ...) from planes of any size that cover the frame."""
        count, scale = positions.shape[-2], (planes[0].shape[1::-1] / self._frame_size).astype(np.float32)
        maps = np.zeros((*positions.shape[:-2], -(-count // _MAP_WIDTH) * _MAP_WIDTH, 2), np.float32)
        for axis in (0, 1):
            maps[..., :count, axis] = (positions[..., axis] + 0.5) * scale[axis] - 0.5
        maps = np.broadcast_to(maps, (len(planes), *maps.shape[-2:]))
        samples = (
            cv2.remap(plane, grid.reshape(-1, _MAP_WIDTH, 2), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            for plane, grid in zip(planes, maps, strict=True)
        )
        return np.stack([values.reshape(-1, *values.shape[2:])[:count] for values in samples])


def compute_darkness(log_intensities: np.ndarray) -> np.ndarray:
    """An event pixel's time constant is about inversely proportional to the light. Return it, minus 1 at mid-gray."""
    return np.float32(0.25) / (np.exp(log_intensities) + np.float32(0.075)) - 1


def compute_intensity_weights(log_intensities: np.ndarray) -> np.ndarray:
    """Shadows are noisy in log intensity, and highlights are clipped."""
    intensities = np.exp(log_intensities)
    return np.minimum(intensities * np.float32(8), 1) * (intensities < 0.97 + EventSensorModel.log_offset)
