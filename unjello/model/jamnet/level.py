"""One decoder level of the shipped network. The constant factors bring features and outputs to about unit scale."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.jamnet.proposals import Warp, compute_lucas_kanade_step, gather_candidates, search_cost_volume
from unjello.model.layers import (
    ResidualBlock,
    make_convolution,
    make_near_zero_head,
    project_to_contiguous,
    to_channels_last,
)
from unjello.model.live.features import compress_residual
from unjello.ops.motion_fields import FrameMotion, split_channels
from unjello.ops.torch import matching as m
from unjello.ops.torch.compositing import compute_luma
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes

_AUXILIARY_CHANNELS = 22
_OUTPUT_CHANNELS = (4, 1, 1, 1, 1, 3)
_SEARCH_CHANNELS = 16  # the leading feature channels, which the cost volume compares


class LevelConfig(NamedTuple):
    cell_px: int  # in pixels of twice the working size
    channels: int
    dilations: tuple[int, ...]  # one residual block each
    search_radius: int = 0  # of the cost volume, in cells; 0 for none
    propagation_distances: tuple[int, ...] = ()  # in cells: where velocities may be copied from


class State(NamedTuple):
    """What one level passes to the next. Motion is in working pixels."""

    velocities: Tensor  # (N, 4, h, w) per period: for the frame and for the neighbor
    acceleration_flow: Tensor  # see `FrameMotion`
    neighbor_logit: Tensor  # of the neighbor's weight in the image
    color_residual: Tensor  # added to the blend of the warped frames
    hidden: Tensor

    def compute_flows(self, timing: Tensor) -> Tensor:
        """Return the two undistortion fields: each frame's velocity, times its row's time from the target."""
        return _compute_flows(self.velocities, self.acceleration_flow, timing)

    def make_warp(self, inputs: NetworkInputs) -> Warp:
        return Warp(self.compute_flows(inputs.timing), inputs.timing, _get_working_size(inputs))

    def blend(self, frame: Tensor, neighbor: Tensor) -> Tensor:
        return frame + (neighbor - frame) * self.neighbor_logit.sigmoid() + self.color_residual


class DecoderLevel(nn.Module):
    """D of the supplement's Eq. 1."""

    def __init__(self, config: LevelConfig, feature_channels: int, hidden_channels: int, is_guided: bool) -> None:
        super().__init__()
        self.config, self.is_guided = config, is_guided
        in_channels, out_channels = 2 * feature_channels + _AUXILIARY_CHANNELS + hidden_channels, sum(_OUTPUT_CHANNELS)
        if config.search_radius:
            in_channels, out_channels = in_channels + 5, out_channels + 1
        if other_count := 4 * len(config.propagation_distances):
            in_channels, out_channels = in_channels + 3 * other_count + 1, out_channels + other_count
        self.trunk = nn.Sequential(
            make_convolution(in_channels, config.channels),
            *(ResidualBlock(config.channels, dilation) for dilation in config.dilations),
        )
        self.head = make_near_zero_head(config.channels, out_channels)
        self.hidden_projection = nn.Conv2d(config.channels, hidden_channels, 1)

    def forward(self, state: State, features: Tensor, images: Tensor, inputs: NetworkInputs, is_last: bool) -> State:
        """`features` and `images` are (N, C, 3, h, w), at this level's size."""
        warp, config = state.make_warp(inputs), self.config
        cell_px = config.cell_px / 2  # in working pixels
        to_velocity = cell_px * warp.rows.inverse_gap
        frame, neighbor = warp.apply(features.float())
        step, auxiliary = self._make_auxiliary_features(state, warp, images, inputs)
        parts = [frame, neighbor, *auxiliary, state.hidden]
        if config.search_radius:
            displacement, confidence = search_cost_volume(
                frame[:, :_SEARCH_CHANNELS], neighbor[:, :_SEARCH_CHANNELS], config.search_radius
            )
            parts += [F.softsign(displacement.detach() * warp.rows.gap.sign()) * 2, confidence]
        if config.propagation_distances:
            changes, relative_costs, candidate_features = self._compare_candidates(state, images, inputs)
            parts += candidate_features

        x = self.trunk[1:](to_channels_last(self.trunk[0](torch.cat(parts, 1))))
        outputs = project_to_contiguous(self.head, x)
        *common, gates = outputs.split([*_OUTPUT_CHANNELS, outputs.shape[1] - sum(_OUTPUT_CHANNELS)], 1)
        learned_residual, update_gain, acceleration_gain, row_mean_weight, neighbor_logit, color = common
        change = step * (update_gain * 2 + 0.5) * self.is_guided
        if config.search_radius:
            change = change + (displacement - change) * torch.sigmoid(gates[:, :1] * 4 - 2)
        change = (change * to_velocity).repeat(1, 2, 1, 1)
        if config.propagation_distances:
            # A softmax chooses between the local update, whose logit is 0, and the velocities of nearby cells.
            logits = F.pad(gates[:, -relative_costs.shape[1] :] * 4 - relative_costs * 2 - 3, (0, 0, 0, 0, 1, 0))
            weights = logits.softmax(1)
            change = change * weights[:, :1] + (changes * weights[:, None, 1:]).sum(2)
        acceleration = state.acceleration_flow
        to_row_mean = (acceleration.mean(3, keepdim=True) - acceleration) * row_mean_weight * 2
        return State(
            state.velocities + change + learned_residual * (2 * cell_px),
            acceleration * (1 + acceleration_gain) + to_row_mean,
            state.neighbor_logit + neighbor_logit * 4,
            state.color_residual + color * 0.1,
            state.hidden if is_last else project_to_contiguous(self.hidden_projection, x),
        )

    @torch.no_grad()
    def _make_auxiliary_features(
        self, state: State, warp: Warp, images: Tensor, inputs: NetworkInputs
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the Lucas-Kanade step, and the features that are computed in closed form."""
        (frame, neighbor), rows, acceleration = warp.apply(images), warp.rows, state.acceleration_flow
        frame_gray, neighbor_gray = compute_luma(frame), compute_luma(neighbor)
        step = compute_lucas_kanade_step(frame_gray, neighbor_gray)
        border_distances = (1 - torch.cat([warp.frame_grid, warp.neighbor_grid], 1).abs()) * (frame.shape[3] / 2)
        initial_residuals = FrameMotion(*split_channels(inputs.initial_motion)).residuals
        signed_features = [
            step * (2 * self.is_guided),
            state.velocities / 8,
            torch.minimum(border_distances[:, 0::2], border_distances[:, 1::2]),
            (frame_gray - neighbor_gray) * 12,
            state.neighbor_logit,
            acceleration,
            m.resize_like(initial_residuals * (12 * self.is_guided), frame),
            acceleration - acceleration.mean(3, keepdim=True),
        ]
        timing = torch.cat([rows.time * 2, rows.gap, rows.time.abs() * 2], 1).expand(-1, -1, -1, frame.shape[3])
        return step, [F.softsign(torch.cat(signed_features, 1)) * 2, timing, state.blend(frame, neighbor) * 3 - 1.5]

    @torch.no_grad()
    def _compare_candidates(
        self, state: State, images: Tensor, inputs: NetworkInputs
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return each candidate's (N, 4, K, h, w) velocity change, its log cost over the current one, and features."""
        candidates = gather_candidates(state.velocities, self.config.propagation_distances)
        count = candidates.shape[3]
        flows = _compute_flows(candidates.flatten(3), state.acceleration_flow.repeat(1, 1, 1, count), inputs.timing)
        frame, neighbor = Warp(flows, inputs.timing, _get_working_size(inputs), count).apply(images)
        residuals = (frame - neighbor).abs().mean(1).unflatten(2, (count, -1)).transpose(1, 2)
        costs = compress_residual(F.avg_pool2d(residuals.contiguous(), 3, 1, 1))
        relative_costs = costs[:, 1:] - costs[:, :1]
        changes = candidates.transpose(2, 3)[:, :, 1:] - state.velocities[:, :, None]
        directions = F.softsign(changes[:, 2:].flatten(1, 2) * (2 / self.config.cell_px)) * 2
        return changes, relative_costs, [costs[:, :1], relative_costs * 2, directions]


def _compute_flows(velocities: Tensor, acceleration_flow: Tensor, timing: Tensor) -> Tensor:
    rows, (frame, neighbor) = RowTimes(timing, velocities.shape[2]), velocities.split(2, 1)
    return torch.cat([frame * rows.time + acceleration_flow, neighbor * (rows.time + rows.gap) + acceleration_flow], 1)


def _get_working_size(inputs: NetworkInputs) -> tuple[int, int]:
    return inputs.planes.shape[3], inputs.planes.shape[2]
