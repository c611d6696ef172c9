"""Finds the regions where the events contradict the frames."""

from typing import Any

import cv2
import numpy as np

WINDOW_CELLS = 7
NOISE_GRAY_LEVELS = 7.0
_GLOBAL_NOISE_GRAY_LEVELS = 15.0  # in a mostly still frame, event noise must not reject the part that moves
MOTION_WEIGHT = 0.15  # of the estimate's departure from the frame, which stays large when a vibration aliases
# The residual's energy as a fraction of the signals': 0 for perfect events, and 1 for unrelated ones.
# These are the ratios of full agreement and of none.
_LOCAL_RATIOS, _GLOBAL_RATIOS = (0.5, 0.8), (0.38, 0.5)


def compute_agreement(
    estimate: np.ndarray, difference: np.ndarray, frame: np.ndarray, neighbor: np.ndarray, view_mask: np.ndarray
) -> np.ndarray:
    """Return float32 on the grid of `view_mask`: 1 where events and frames agree, falling to 0 where they contradict.

    The first four are uint8 planes at the working size; `estimate` and `difference` are from `estimate_intensity`.
    """
    residual, frame_change = (
        np.subtract(difference, 128, dtype=np.float32),
        np.subtract(neighbor, frame, dtype=np.float32),
    )
    event_change, motion = frame_change - residual, cv2.absdiff(estimate, frame).astype(np.float32)
    signal = frame_change * frame_change + event_change * event_change + motion * motion * np.float32(MOTION_WEIGHT)
    residual, signal = (
        cv2.blur(
            cv2.resize(energy, view_mask.shape[::-1], interpolation=cv2.INTER_AREA) * view_mask, (WINDOW_CELLS,) * 2
        )
        for energy in (residual * residual, signal)
    )
    return convert_to_agreement(residual, signal)


def convert_to_agreement(residual: Any, signal: Any) -> Any:
    """Convert the energies in each cell's window, as arrays or tensors.

    A frame that disagrees as a whole gets 0 everywhere, because events on a wrong clock match some regions by chance.
    """
    agreement = 1
    for ratio, (full, none) in (
        (residual / (signal + NOISE_GRAY_LEVELS**2), _LOCAL_RATIOS),
        (residual.mean() / (signal.mean() + _GLOBAL_NOISE_GRAY_LEVELS**2), _GLOBAL_RATIOS),
    ):
        agreement = agreement * ((none - ratio) / (none - full)).clip(0, 1)
    return agreement
