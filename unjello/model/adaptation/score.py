"""A score that needs no ground truth: how well a real frame is predicted from its neighbors and the events.

The frame is held out, so returning the input scores as badly as the motion is large, and blur costs as in true PSNR.
"""

import cv2

from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.base import Backend
from unjello.ops.cpu.time_reference import hold_out_frame

_MAX_PSNR_DB = 99


def can_score(request: CorrectionRequest) -> bool:
    return request.previous_frame is not None and request.next_frame is not None and request.has_events


def compute_holdout_psnr(backend: Backend, request: CorrectionRequest, state: StreamState) -> float:
    return _compute_psnr(backend.correct(hold_out_frame(request), state).output, request.frame)


def compute_input_psnr(request: CorrectionRequest) -> float:
    """Return the score of a model that returns its input."""
    assert request.previous_frame is not None
    return _compute_psnr(request.previous_frame, request.frame)


def _compute_psnr(prediction: Frame, frame: Frame) -> float:
    return min(cv2.PSNR(prediction.image, frame.image, frame.white_level), _MAX_PSNR_DB)
