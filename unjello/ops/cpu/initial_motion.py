"""The initial motion of `ops.initial_motion`, on the CPU. Images are uint8 at the working size."""

import cv2
import numpy as np

from unjello.core.row_timing import NormalizedTiming
from unjello.ops.cpu.patch_matching import CpuMotionKernels
from unjello.ops.initial_motion import compute_event_motion, compute_frame_motion

_KERNELS = CpuMotionKernels()
_MIN_DIS_SIDE_PX = 32


def estimate_initial_motion(intensity_estimate: np.ndarray, frames: np.ndarray, timing: np.ndarray) -> np.ndarray:
    """Return a packed `EventMotion`, for the frame and its two neighbors and a packed `NormalizedTiming`."""
    images = np.concatenate([intensity_estimate[None], frames])
    return compute_event_motion(_KERNELS, images, NormalizedTiming(*np.asarray(timing, np.float32)))


def estimate_frame_motion(frames: np.ndarray, timing: np.ndarray) -> np.ndarray:
    """Return a packed `FrameMotion`, for the frame and its two neighbors and a packed `NormalizedTiming`."""
    return compute_frame_motion(_KERNELS, frames, NormalizedTiming(*np.asarray(timing, np.float32)))


def warp_onto(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return `image` warped onto `reference` by OpenCV's DIS flow, which has less reach but resolves single pixels."""
    if min(image.shape) < _MIN_DIS_SIDE_PX:
        return image
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(reference, image, None)  # type: ignore[call-overload]
    return cv2.remap(image, flow, None, cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP, borderMode=cv2.BORDER_REPLICATE)
