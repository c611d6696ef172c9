"""One refinement of the motion. It proposes updates in closed form, and its convolutions weight them.

The constant factors bring features to about unit scale, and make an untrained stage a usable matcher.
`stage_cpu` is the numba twin of all but the convolutions.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.live.config import FEATURE_CHANNELS, MIN_GRADIENT_ENERGY, UNCOVERED_WEIGHT, StageConfig
from unjello.model.live.features import AuxiliaryFeatures, compress_residual
from unjello.model.live.trunk import Trunk
from unjello.ops.cpu.match import Match
from unjello.ops.torch import matching as m
from unjello.ops.torch.rows import RowTimes


class Motion(NamedTuple):
    """(N, 4, h, w) each, in working pixels: flow x and y, then velocity x and y."""

    local: Tensor
    camera: Tensor  # a parabola along each row


class _NormalEquations:
    """Each cell's Lucas-Kanade system. Tensors of two channels are for the flow and for the velocity."""

    def __init__(self, match: Match, motion: Motion, coverage: Tensor, timing: Tensor, config: StageConfig) -> None:
        self.rows = rows = RowTimes(timing, motion.local.shape[2])
        hessian, rhs_x, rhs_y, self.residuals, self.intensity = match.sums.split([3, 2, 2, 3, 1], 1)
        scale = torch.cat([coverage, rows.inverse_gap.expand_as(coverage)], 1) * config.pixel_px
        (self.xx, self.xy, self.yy), self.rhs_x, self.rhs_y = hessian.split(1, 1), rhs_x * scale, rhs_y * scale
        self.coverage, self.texture = coverage, self.xx + self.yy + MIN_GRADIENT_ENERGY
        self.margin = _compute_margin_cells(rows, motion.local, config.cell_px)
        self.deviation = motion.local - motion.camera
        self.deviation_x, self.deviation_y = self.deviation[:, 0::2], self.deviation[:, 1::2]

        # The local proposal. Eight channels convolve faster than the seven that are needed.
        smoothed = m.apply_binomial_filter(torch.cat([hessian, self.rhs_x, self.rhs_y, coverage], 1))
        xx, xy, yy, rhs_x, rhs_y, _ = smoothed.split([1, 1, 1, 2, 2, 1], 1)
        flow_x, velocity_x, flow_y, velocity_y = m.solve_lucas_kanade(
            xx, xy, yy, rhs_x, rhs_y, MIN_GRADIENT_ENERGY
        ).split(1, 1)
        self.step = torch.cat([flow_x, flow_y, velocity_x, velocity_y], 1)

        # Events overstate or understate change by a factor that is common to a row, which would bias the flow.
        self.change_x, self.change_y, change_residual, self.change_energy = match.changes.split(1, 1)
        self.contrast_error = F.softsign(change_residual.mean(3, True) / (self.change_energy.mean(3, True) + 2e-5))
        self.gains = F.avg_pool2d(match.gains, (config.cell_px // config.pixel_px, 1))


class Stage(nn.Module):
    def __init__(self, config: StageConfig, previous: StageConfig | None) -> None:
        super().__init__()
        self.config = config
        hidden = (previous.channels, previous.cell_px // config.cell_px) if previous else (0, 1)
        projection = nn.Conv2d(FEATURE_CHANNELS, config.channels, 1)
        self.trunk = Trunk(projection, *hidden, config.dilations, has_row_context=config.has_row_context)
        self.log_damping = nn.Parameter(torch.tensor(-2.0))

    def forward(
        self, match: Match, auxiliary: AuxiliaryFeatures, timing: Tensor, motion: Motion, hidden: Tensor | None
    ) -> tuple[Motion, Tensor, Tensor]:
        """Return the next motion, the next hidden state, and the logit of how far to apply the rows' gains."""
        equations = _NormalEquations(match, motion, auxiliary.coverage, timing, self.config)
        hidden, output = self.trunk(self._build_features(equations, auxiliary, motion.local), hidden)
        step_controls, row_controls, gates, gain_logit = output.split([6, 4, 5, 1], 1)
        camera = motion.camera + self._fit_camera_update(equations, row_controls)
        flow, velocity = self._apply_local_step(equations, motion.local, step_controls)

        # Both move toward the initial motion and the camera's, and the flow toward that of a constant velocity.
        flow_to_camera, velocity_to_camera, to_linear, flow_to_initial, velocity_to_initial = torch.sigmoid(
            gates * 3
        ).split(1, 1)
        (initial_flow, initial_velocity), (camera_flow, camera_velocity) = (
            auxiliary.initial_motion.split(2, 1),
            camera.split(2, 1),
        )
        flow = m.interpolate(flow, initial_flow, flow_to_initial * flow_to_initial * 0.8)
        velocity = m.interpolate(velocity, initial_velocity, velocity_to_initial * velocity_to_initial * 0.8)
        velocity = m.interpolate(velocity, camera_velocity, velocity_to_camera)
        flow = m.interpolate(flow, camera_flow, flow_to_camera)
        flow = m.interpolate(flow, velocity * equations.rows.time, to_linear * to_linear)
        return Motion(torch.cat([flow, velocity], 1), camera), hidden, gain_logit

    def _build_features(self, equations: _NormalEquations, auxiliary: AuxiliaryFeatures, local: Tensor) -> Tensor:
        rows, unit, (flow, velocity) = equations.rows, self.config.pixel_px, local.split(2, 1)
        signed = [
            equations.step * (2 / unit),
            equations.deviation * (1 / unit),
            torch.cat([equations.rhs_x, equations.rhs_y], 1) / (equations.texture * unit),
            equations.margin,
            (auxiliary.initial_motion - local) * (2 / (2 + unit)),
            (flow - velocity * rows.time) * (2 / (2 + unit)),
            velocity * (0.5 / (2 + unit)),
        ]
        magnitudes = [
            torch.cat([equations.texture, equations.change_energy], 1).sqrt(),
            equations.residuals,
            (equations.deviation_x.abs() + equations.deviation_y.abs()) * (0.05 / unit),
        ]
        per_row = [rows.time * 2, rows.time.abs() * 2, rows.gap, rows.time * rows.inverse_gap * 2, rows.exposure * 4]
        per_row += [(equations.gains - 1) * 8, equations.contrast_error * 5]
        features = [
            F.softsign(torch.cat(signed, 1)) * 2,
            torch.cat([equations.xx, equations.xy], 1) / (equations.texture * 0.5),
            compress_residual(torch.cat(magnitudes, 1)),
            auxiliary.residuals,
            auxiliary.coverage,
            torch.cat(per_row, 1).expand(-1, -1, -1, local.shape[3]),
            equations.intensity * 2 - 1,
        ]
        return torch.cat(features, 1)

    def _fit_camera_update(self, equations: _NormalEquations, controls: Tensor) -> Tensor:
        """The whole-row proposal: each cell's normal equations, rewritten for the camera's motion and weighted."""
        (update_gain, bias, weights), e, rows = controls.split([1, 1, 2], 1), equations, equations.rows
        has_data = [
            e.coverage * (1 - UNCOVERED_WEIGHT) + UNCOVERED_WEIGHT,
            (rows.gap * rows.inverse_gap).expand_as(bias),
        ]
        variance = e.residuals[:, ::2] * e.residuals[:, ::2] * 2 + (e.texture + 2e-4)
        weights = (
            torch.exp(torch.tanh(weights * 0.25) * 6) * (e.margin + 0.5).clamp(0, 1) * torch.cat(has_data, 1) / variance
        )
        error = (e.contrast_error * (update_gain * 2 + 0.5) + bias * 0.5) * e.coverage * self.config.pixel_px
        error = torch.cat([error, torch.zeros_like(error)], 1)  # the velocity does not depend on events
        rhs_x = e.rhs_x - error * e.change_x + e.xx * e.deviation_x + e.xy * e.deviation_y
        rhs_y = e.rhs_y - error * e.change_y + e.xy * e.deviation_x + e.yy * e.deviation_y
        terms = torch.stack([term * weights for term in (e.xx, e.xy, e.yy, rhs_x, rhs_y)], 2)
        with m.disable_autocast(terms):
            update = m.fit_rows(terms.flatten(0, 1), torch.exp(self.log_damping * 2), self.config.sigma_rows)
        return update.reshape(e.deviation.shape)

    def _apply_local_step(self, equations: _NormalEquations, local: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flow and the velocity after a fraction of the local proposal and a learned residual."""
        flow_residual, velocity_residual, flow_gain, velocity_gain = controls.split([2, 2, 1, 1], 1)
        unit, (flow, velocity) = self.config.pixel_px, local.split(2, 1)
        flow_step, velocity_step = (F.softsign(equations.step * (1 / (8 * unit))) * (8 * unit)).split(2, 1)
        velocity_change = velocity_step * (velocity_gain + 0.8) + velocity_residual * unit
        flow_change = flow_step * (flow_gain + 0.4) + flow_residual * unit
        return flow + flow_change + velocity_change * (equations.rows.time * 0.25), velocity + velocity_change


def _compute_margin_cells(rows: RowTimes, motion: Tensor, cell_px: int) -> Tensor:
    """Return how far inside the frame, and inside the neighbor, the motion points."""
    flows, margins = torch.cat(rows.compute_flows(motion), 1) * (1 / cell_px), []
    for axis, count in enumerate((motion.shape[3], motion.shape[2])):
        centers = torch.arange(count, dtype=motion.dtype, device=motion.device) + 0.5
        positions = flows[:, axis::2] + (centers[:, None] if axis else centers)
        margins.append(torch.minimum(positions, count - positions))
    return torch.minimum(*margins)
