"""`estimation.measurement`, `estimation.disparity` and `estimation.contradiction` on a device.

A disparity is one (5, h, w) tensor here, with the fields of `Disparity` as its channels.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.core.disparity import Disparity
from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import GAMMA, EventSensorModel
from unjello.estimation import contradiction
from unjello.estimation import disparity as parameters
from unjello.estimation.measurement import MAX_SMOOTHING_GAIN
from unjello.ops.cpu.integration import FROM_FRAME, FROM_NEIGHBOR, LOG_INTENSITY_UNIT, EventResponse, has_long_exposure
from unjello.ops.cpu.plane_sweep import MAX_PIXEL_COST
from unjello.ops.rectification import DISPARITY_CELL_PX, Rectification
from unjello.ops.resampling import get_working_size
from unjello.ops.torch import events as event_ops
from unjello.ops.torch import plane_sweep
from unjello.ops.torch import resampling as r
from unjello.ops.torch.registration import DeviceRegistration
from unjello.ops.torch.rows import RowTimes

OFFSET, DISPARITY, CONFIDENCE, OCCLUSION = slice(0, 2), 2, 3, 4


def pack_disparity(disparity: Disparity) -> np.ndarray:
    return np.dstack(disparity).transpose(2, 0, 1)


def unpack_disparity(packed: np.ndarray) -> Disparity:
    return Disparity(np.dstack([*packed[OFFSET]]), *packed[DISPARITY:])


def integrate_request(
    request: CorrectionRequest, model: EventSensorModel, events: event_ops.LinkedEvents, row_positions: Tensor
) -> Tensor:
    """Return (2, H, W) sums on the event sensor's grid. `row_positions` is from `compute_row_positions`."""
    timing, response = (
        request.timing,
        EventResponse(model.on_threshold, model.off_threshold, model.refractory_period_us),
    )
    first_us, last_us = request.rig.shutter.compute_row_delay_us(np.array([0.0, 1.0])).tolist()
    row_times_us = (row_positions * (last_us - first_us)).add_(first_us + timing.first_row_us)
    times = event_ops.EventTimes(events, row_times_us, request.event_target_us + model.latency_us, timing)
    sums = event_ops.integrate_events(times, response)
    if has_long_exposure(timing):
        sums -= event_ops.compute_exposure_bias(times, response, model.gamma_ratio)
    return sums


def clean_sums(sums: Tensor, model: EventSensorModel, hot_indices: Tensor) -> Tensor:
    """Zero the hot pixels, and smooth the sums of a noisy sensor."""
    sums.flatten(1).index_fill_(1, hot_indices, 0)
    return r.apply_gaussian_3x3(sums) if model.smoothing_gain > MAX_SMOOTHING_GAIN else sums


class Changes(NamedTuple):
    frames: Tensor  # (1, h, w)
    events: Tensor


def measure_changes(
    registration: DeviceRegistration, grays: Tensor, sums: Tensor, timing: Tensor, log_offset: Tensor
) -> Changes:
    """`grays` is (3, H, W) as captured: the frame, and the neighbors of its early and late rows."""
    size = get_working_size(registration.frame_size)
    frame, early, late = ((r.downsample_planes(grays, size) / 255).pow(GAMMA) + log_offset).log().split(1)
    is_early = RowTimes(timing[None], size[0 if registration.is_column_wise else 1]).early[0] > 0
    events = ((sums[FROM_FRAME] - sums[FROM_NEIGHBOR]) * LOG_INTENSITY_UNIT)[None]
    while events.numel() > 2.5 * frame.numel():
        events = r.resize_area(events, (events.shape[2] // 2, events.shape[1] // 2))
    return Changes(torch.where(registration.transpose_to_rows(is_early), early, late) - frame, events)


class DeviceRectification:
    """The maps of a `Rectification`, as (2, h, w) tensors."""

    def __init__(self, rectification: Rectification, device: torch.device) -> None:
        self.pixel_px, self.radius = rectification.pixel_px, rectification.radius
        self.working_positions = r.upload_channels_first(rectification.working_positions, device)
        self.sensor_positions = r.upload_channels_first(rectification.sensor_positions, device)
        self.cell_positions = r.upload_channels_first(rectification.cell_positions, device)
        self.field_positions = r.upload_channels_first(rectification.field_positions, device)
        self.directions = r.upload_channels_first(rectification.directions, device)


get_device_rectification = lru_cache(maxsize=4)(DeviceRectification)


def estimate_disparity(
    changes: Changes, rectification: DeviceRectification, event_size: tuple[int, int], previous: Tensor
) -> Tensor:
    """`previous` is all zeros where there is no earlier estimate."""
    p, maps = parameters, rectification
    reference = _prepare_image(changes.frames, maps.working_positions)
    target = _prepare_image(
        changes.events, r.rescale_positions(maps.sensor_positions, event_size, r.get_size(changes.events))
    )
    costs = plane_sweep.compute_costs(reference.round(), target.round(), _compute_discounts(target))

    prior, prior_confidence = r.remap(previous[DISPARITY:OCCLUSION], maps.field_positions, "border", "nearest")
    prior, slopes = prior / maps.pixel_px + maps.radius, (prior_confidence * p.PRIOR_SLOPE + 0.51).round_()
    total = plane_sweep.aggregate_costs(costs, prior + 0.5, slopes, p.MAX_PRIOR_PLANES, p.STEP_PENALTY, p.JUMP_PENALTY)
    planes, best_costs, margins = plane_sweep.select_planes(total, costs)
    occlusion = plane_sweep.find_occlusions(planes, best_costs, costs.shape[2])

    planes = r.extract_windows(planes[None], 1, "replicate")[0].median(2).values
    planes = torch.where((planes - prior).abs() < 1, prior, planes)
    for _ in range(p.REFINEMENT_STEPS):
        equations = plane_sweep.compute_normal_equations(reference, target, planes, p.REFINEMENT_NOISE)
        planes = plane_sweep.solve_within_surfaces(
            planes, equations, p.REFINEMENT_RADIUS, p.SURFACE_TOLERANCE, p.REFINEMENT_DAMPING
        )
    plane_costs = costs.gather(2, torch.stack([prior, planes], 2).round_().clamp_(0, costs.shape[2] - 1).long())
    margins, excess = r.apply_box_filter(torch.stack([margins, plane_costs[..., 0] - plane_costs[..., 1]]), 3)
    confidence = (margins / p.CONFIDENT_MARGIN).clamp_(0, 1)

    nearest = r.remap(torch.stack([planes, confidence, occlusion, excess]), maps.cell_positions, "border", "nearest")
    linear = r.remap(planes[None], maps.cell_positions, "border")
    disparity_px = (torch.where((linear - nearest[0]).abs() < 0.5, linear, nearest[:1]) - maps.radius) * maps.pixel_px
    confidence, excess = nearest[1], nearest[3]
    is_held = (excess < p.MAX_HELD_EXCESS) & (confidence < previous[CONFIDENCE].clamp(max=p.MAX_HELD_CONFIDENCE))
    held = torch.stack([previous[DISPARITY], previous[CONFIDENCE] * p.CONFIDENCE_DECAY, previous[OCCLUSION]])
    fields = torch.where(is_held, held, torch.cat([disparity_px, nearest[1:3]]))
    return torch.cat([maps.directions * fields[0], fields])


def _prepare_image(change: Tensor, positions: Tensor) -> Tensor:
    change = change - r.apply_box_filter(change, parameters.HIGH_PASS_PX)
    change = change * parameters.LEVELS_PER_LOG_UNIT / (1 + change.abs() / parameters.COMPRESSION_LOG_UNITS)
    return r.remap(change, positions)[0]


def _compute_discounts(target: Tensor) -> Tensor:
    magnitudes = target.abs().round_().clamp_(max=MAX_PIXEL_COST)[None]
    sums = F.avg_pool2d(magnitudes, DISPARITY_CELL_PX, (DISPARITY_CELL_PX, 1), divisor_override=1)[0]
    return (sums * parameters.TEXTURE_DISCOUNT).trunc_()


def compute_agreement(
    estimate: Tensor, difference: Tensor, frame: Tensor, neighbor: Tensor, view_mask: Tensor
) -> Tensor:
    """The planes are (h, w) gray levels. `view_mask` and the result are (1, h/4, w/4)."""
    c, residual, frame_change = contradiction, difference - 128, neighbor - frame
    signal = frame_change.square() + (frame_change - residual).square() + (estimate - frame).square() * c.MOTION_WEIGHT
    energies = r.resize_area(torch.stack([residual.square(), signal]), r.get_size(view_mask)) * view_mask
    residual, signal = r.apply_box_filter(energies, c.WINDOW_CELLS).split(1)
    return contradiction.convert_to_agreement(residual, signal)
