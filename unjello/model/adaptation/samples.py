"""Adaptation's training and validation sets, in which real frames are the targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import GOOD_FIT_R_SQUARED
from unjello.estimation.observation import Observation
from unjello.estimation.stream_state import StreamState, update_stream_state
from unjello.model.adaptation.score import can_score, compute_input_psnr
from unjello.model.encoding import ENCODED_FIELDS, encode_request
from unjello.model.header import ModelCapabilities
from unjello.model.training.batches import TrainingSample
from unjello.ops.cpu.time_reference import hold_out_frame
from unjello.ops.resampling import WORKING_PIXELS

_MIN_FRAME_COUNT, _MAX_FRAME_COUNT, _MAX_VALIDATION_COUNT = 3, 48, 8
_MIN_FRAME_COUNT_FOR_MARGIN = 17  # from which the validation frames' neighbors are not trained on either
_STILL_PSNR_DB = 40  # consecutive frames that are this alike have no motion to learn from


class AdaptationFrame(NamedTuple):
    request: CorrectionRequest
    state: StreamState  # with this frame's disparity

    def make_sample(self, capabilities: ModelCapabilities, from_previous: bool) -> TrainingSample:
        """Return the sample that predicts the request's frame from its neighbors and the events."""
        disparity = self.state.observe(self.request).get_disparity()
        observation = self.state.observe(hold_out_frame(self.request, from_previous, disparity))
        ground_truth = self.request.rig.shutter.transpose_to_rows(self.request.frame.image)
        return encode_sample(observation, capabilities)._replace(ground_truth=ground_truth)


def split_frames(requests: Sequence[CorrectionRequest]) -> tuple[list[AdaptationFrame], list[AdaptationFrame]]:
    """Return the training and the validation frames of consecutive `requests`, or raise with advice."""
    usable = [request for request in requests if can_score(request)]
    if len(usable) < _MIN_FRAME_COUNT:
        raise UnjelloError(f"Adaptation needs at least {_MIN_FRAME_COUNT + 2} consecutive frames with events.")
    moving = [request for request in usable if compute_input_psnr(request) < _STILL_PSNR_DB][-_MAX_FRAME_COUNT:]
    if len(moving) < _MIN_FRAME_COUNT:
        raise UnjelloError("There is too little motion to adapt to. Move the rig or the scene as you would in use.")
    state, frames = StreamState(), []
    for request in map(_limit_size, moving):
        state = update_stream_state(request, state)
        frames.append(AdaptationFrame(request, state))
    if state.sensor_model.r_squared < GOOD_FIT_R_SQUARED / 3:
        raise UnjelloError("The events do not match the motion in the frames. Calibrate the rig first.")
    frames = [frame._replace(state=replace(frame.state, fit=state.fit)) for frame in frames]

    # Half of the validation frames are from the end, and half from a third of the way.
    frame_count = len(frames)
    middle_count, remainder = divmod(min(max(frame_count // 4, 1), _MAX_VALIDATION_COUNT), 2)
    validation_indices = {*range(frame_count - middle_count - remainder, frame_count)}
    validation_indices |= {*range(frame_count // 3, frame_count // 3 + middle_count)}
    margin = int(frame_count >= _MIN_FRAME_COUNT_FOR_MARGIN)
    excluded_indices = {index + offset for index in validation_indices for offset in (-margin, 0, margin)}
    training_frames = [frame for index, frame in enumerate(frames) if index not in excluded_indices]
    return training_frames, [frames[index] for index in sorted(validation_indices)]


def encode_sample(observation: Observation, capabilities: ModelCapabilities) -> TrainingSample:
    """The sample's flows are unknown, and its ground truth is its own frame."""
    encoded = encode_request(observation, capabilities=capabilities)
    fields = {name: getattr(encoded, name) for name in ENCODED_FIELDS}
    unknown_flows = np.full((4, *encoded.planes.shape[1:]), np.nan, np.float32)
    return TrainingSample(np.stack(encoded.images), **fields, ground_truth=encoded.images[0], flows=unknown_flows)


def _limit_size(request: CorrectionRequest) -> CorrectionRequest:
    """Return `request` in 8-bit color, at no more than twice the working size."""
    width, height = request.frame.size
    scale = min((4 * WORKING_PIXELS / (width * height)) ** 0.5, 1)
    resized_frames = {
        frame: replace(frame, image=frame.to_bgr8(), bits=0).resize((round(width * scale), round(height * scale)))
        for frame in (request.frame, *request.neighbor_frames)
    }
    resized = request.downsample(resized_frames)
    return replace(resized, rig=request.rig) if scale == 1 else resized
