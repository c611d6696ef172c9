"""`model.encoding` on a device. Its shapes and branches depend only on its settings, so it can be a CUDA graph."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unjello.core.request import CorrectionRequest
from unjello.core.row_timing import NormalizedTiming
from unjello.core.sensor_model import EventSensorModel
from unjello.estimation.measurement import choose_request_sources
from unjello.model.backends.device.measurement import CONFIDENCE, OCCLUSION, OFFSET, compute_agreement
from unjello.model.backends.device.ring_buffers import DeviceFrame
from unjello.model.encoding import OCCLUDED_COVERAGE
from unjello.ops.cpu.intensity import make_tone_tables
from unjello.ops.cpu.voxels import BINS, VOXEL_UNIT, compute_voxel_span
from unjello.ops.event_gaps import RowSources
from unjello.ops.initial_motion import compute_event_motion, compute_frame_motion
from unjello.ops.motion_fields import EventMotion, split_channels
from unjello.ops.patch_grid import CELL_PX
from unjello.ops.resampling import get_working_size
from unjello.ops.torch import matching as m
from unjello.ops.torch import resampling as r
from unjello.ops.torch.intensity import ToneTables, estimate_intensity
from unjello.ops.torch.patch_matching import TorchMotionKernels
from unjello.ops.torch.registration import DeviceRegistration, remap_to_frame


class Settings(NamedTuple):
    """What selects the operations. Each combination is captured as a graph of its own."""

    is_column_wise: bool
    scale: int  # of the working size
    has_time_error: bool  # a gap in the events holds the target
    parameter_lengths: tuple[int, ...]  # of the parts of the packed parameters


class EventInputs(NamedTuple):
    registration: DeviceRegistration
    sums: Tensor
    disparity: Tensor | None
    voxels: Tensor | None  # on the event sensor's grid


class EncodedTensors(NamedTuple):
    """The fields of `EncodedRequest`. `planes` and `intensity_estimate` are float32."""

    images: Tensor  # (3, H, W, C)
    white_level: Tensor
    planes: Tensor
    initial_motion: Tensor
    timing: Tensor
    span: Tensor
    voxels: Tensor
    intensity_estimate: Tensor
    agreement: Tensor


def pack_parameters(
    request: CorrectionRequest, model: EventSensorModel, uses_events: bool
) -> tuple[Settings, np.ndarray]:
    """Return everything that the host computes of a request, with all the numbers in one array for one upload."""
    is_column_wise, is_usable = request.rig.shutter.is_column_wise, request.has_events and model.on_threshold > 0
    parts: list[Any] = [request.normalized_timing, compute_voxel_span(request.timing), [request.frame.white_level]]
    has_time_error = False
    if uses_events:
        rows = request.normalized_timing.get_rows(request.frame.size[0 if is_column_wise else 1])
        sources = choose_request_sources(request, rows, model)
        sources = sources._replace(coverage=sources.coverage * is_usable)
        parts += [[request.timing.period_us], *make_tone_tables(model.log_offset), *sources]
        has_time_error = bool(sources.time_error.any())
    settings = Settings(is_column_wise, 2 if request.is_single_frame else 1, has_time_error, tuple(map(len, parts)))
    return settings, np.concatenate(parts, dtype=np.float32)


def encode_request(
    settings: Settings, parameters: Tensor, frames: tuple[DeviceFrame, ...], events: EventInputs | None
) -> EncodedTensors:
    """`frames` are the frame and the neighbors of its early and late rows. Without `events`, encode frames only."""
    images, grays = (
        torch.stack([part.transpose(0, 1) if settings.is_column_wise else part for part in parts])
        for parts in zip(*frames, strict=True)
    )
    timing, span, white_level, *event_parameters = parameters.split(settings.parameter_lengths)
    grays, voxels = grays.float(), images.new_zeros(BINS, 1, 1, dtype=torch.int8)
    small = r.downsample_planes(grays, get_working_size(r.get_size(grays), settings.scale))
    if events is None:
        initial_motion = compute_frame_motion(TorchMotionKernels(grays.device), small, NormalizedTiming(*timing))
        planes = torch.cat([small[:1], torch.full_like(small[:1], 128), torch.zeros_like(small[:1]), small])
        estimate, agreement = grays[0], torch.ones_like(initial_motion[0])
    else:
        encoder = _EventEncoder(events, NormalizedTiming(*timing), event_parameters)
        estimate, planes, initial_motion, agreement = encoder.encode_planes(grays, small, settings.has_time_error)
        voxels = voxels if events.voxels is None else encoder.encode_voxels(events.voxels)
    return EncodedTensors(images, white_level, planes, initial_motion, timing, span, voxels, estimate, agreement)


class _EventEncoder:
    def __init__(self, events: EventInputs, timing: NormalizedTiming, parameters: list[Tensor]) -> None:
        self._registration, self._sums, self._disparity = events[:3]
        self._timing, self._period_us = timing, parameters[0]
        self._tables, self._sources = ToneTables(*parameters[1:4]), RowSources(*parameters[4:])
        offset_px = None if events.disparity is None else events.disparity[OFFSET]
        self._sensor_positions = events.registration.compute_sensor_positions(offset_px)

    def encode_planes(
        self, grays: Tensor, small: Tensor, has_time_error: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the full-size intensity estimate, the planes, the initial motion and the agreement."""
        size, to_rows = r.get_size(small), self._registration.transpose_to_rows
        rows = self._timing.compute_rows(_get_row_positions(grays))
        pair = torch.stack([grays[0], torch.where(rows.is_early[:, None], grays[1], grays[2])])
        sums = to_rows(remap_to_frame(self._sums, self._sensor_positions, "bicubic"))
        estimates = estimate_intensity(sums, pair, rows, self._period_us, self._sources, self._tables)
        estimate, (small_estimate, difference) = estimates[:1], r.downsample_planes(estimates, size).split(1)
        kernels = TorchMotionKernels(grays.device)
        initial_motion = compute_event_motion(kernels, torch.cat([small_estimate, small]), self._timing)
        if has_time_error:
            motion = EventMotion(*split_channels(initial_motion))
            shift = motion.velocity * _resize_rows(self._sources.time_error, initial_motion)
            motion.flow.add_(shift)
            scale = r.get_vector(grays.shape[2] / size[0], grays.shape[1] / size[1], shift)
            estimate = r.round_half_up(kernels.warp(estimate, r.resize_linear(shift * scale, r.get_size(grays))))
            small_estimate = r.downsample_planes(estimate, size)

        cells = size[0] // CELL_PX, size[1] // CELL_PX
        captured_cells = cells[::-1] if self._registration.is_column_wise else cells
        coverage = to_rows(self._registration.compute_view_mask(self._sensor_positions, captured_cells))
        is_early = self._timing.compute_rows(_get_row_positions(small)).is_early[:, None]
        neighbor = torch.where(is_early, small[1], small[2])
        agreement = compute_agreement(small_estimate[0], difference[0], small[0], neighbor, coverage)
        coverage = coverage * agreement * _resize_rows(self._sources.coverage, coverage)
        if self._disparity is not None:
            occlusion = r.resize_linear(to_rows(self._disparity[OCCLUSION] * self._disparity[CONFIDENCE])[None], cells)
            coverage = coverage * (1 - occlusion * (1 - OCCLUDED_COVERAGE))
        coverage = r.round_half_up(r.resize_linear((coverage * 255).round_(), size))
        return estimate[0], torch.cat([small_estimate, difference, coverage, small]), initial_motion, agreement[0]

    def encode_voxels(self, grid: Tensor) -> Tensor:
        width, height = self._registration.frame_size
        half_size = (width + 1) // 2, (height + 1) // 2
        grid = r.downsample_planes(remap_to_frame(grid, self._sensor_positions), half_size, is_integer=False)
        grid = (self._registration.transpose_to_rows(grid) / VOXEL_UNIT).round_().clamp_(-127, 127)
        return grid.to(torch.int8, memory_format=torch.contiguous_format)


def _get_row_positions(planes: Tensor) -> Tensor:
    return m.get_constant(tuple((row + 0.5) / planes.shape[1] for row in range(planes.shape[1])), planes.device)


def _resize_rows(values: Tensor, like: Tensor) -> Tensor:
    """From one value per frame row to (1, h, 1), for the h rows of `like`."""
    return r.resize_linear(values[None, :, None], (1, like.shape[1]))
