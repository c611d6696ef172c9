"""Coarse optical flow between consecutive frames, and the measures of motion that calibration derives from it."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from unjello.core.frames import Frame

SUFFICIENT_TRAVEL = 0.12  # of `compute_varied_travel`
_THUMBNAIL_PX = 160
_MIN_GRADIENT = 2.0  # gray levels per thumbnail pixel, for a pixel to count as textured
_MIN_FLOW_PX = 0.08


class FrameMotion(NamedTuple):
    """The motion between two frames. Lengths are fractions of the frame's longer side."""

    mean_flow: np.ndarray  # [x, y], over the textured pixels
    travel: float  # their mean flow magnitude
    activity: float  # proportional to the expected event count
    textured_fraction: float
    flow: np.ndarray  # (h, w, 2), in fractions of the frame's width and height


def make_thumbnail(frame: Frame) -> np.ndarray:
    scale = _THUMBNAIL_PX / max(frame.size)
    return cv2.resize(frame.grey, [max(round(side * scale), 32) for side in frame.size], interpolation=cv2.INTER_AREA)


def measure_motion(first: np.ndarray, second: np.ndarray) -> FrameMotion:
    """Measure the motion between two thumbnails, after equalizing their gain."""
    second = cv2.convertScaleAbs(second, alpha=(first.mean() + 1) / (second.mean() + 1))
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)
    flow = estimator.calc(first, second, None)  # type: ignore[call-overload]
    gradients = np.dstack([np.gradient(first.astype(np.float32), axis=axis) for axis in (1, 0)])
    is_textured, magnitudes = np.linalg.norm(gradients, axis=2) > _MIN_GRADIENT, np.linalg.norm(flow, axis=2)
    activity = float((np.abs((flow * gradients).sum(2)) / (first + np.float32(40))).mean())
    normalized_flow = flow / np.array(first.shape[::-1], np.float32)
    if not is_textured.any():
        return FrameMotion(np.zeros(2), 0, activity, 0, normalized_flow)
    travel = float((magnitudes * (magnitudes > _MIN_FLOW_PX))[is_textured].mean()) / _THUMBNAIL_PX
    mean_flow = flow[is_textured].mean(0) / _THUMBNAIL_PX
    return FrameMotion(mean_flow, travel, activity, float(is_textured.mean()), normalized_flow)


def compute_varied_travel(motions: Sequence[FrameMotion]) -> float:
    """Sum the travel without its constant-velocity part, under which a time offset and a shift look the same."""
    if not motions:
        return 0
    constant_travel = np.linalg.norm(np.mean([motion.mean_flow for motion in motions], 0))
    return float(sum(abs(motion.travel - constant_travel) for motion in motions))
