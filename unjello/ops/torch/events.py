"""The operations on single events in torch: the twins of `ops.cpu.integration` and `ops.cpu.voxels`.

Their work grows with the number of events, so they run outside CUDA graphs and take their parameters as numbers.
An event is two int32: its pixel's index, and a stamp, which is twice its timestamp plus its polarity. Stamps wrap
around, so only their differences have a meaning.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from unjello.core.events import Size
from unjello.core.row_timing import RowTiming
from unjello.ops.cpu.integration import (
    BIN_UNIT,
    EXPOSURE_BINS,
    LOG_INTENSITY_UNIT,
    REVERSAL_RAMP_FRACTION,
    EventResponse,
)
from unjello.ops.cpu.voxels import BINS

_LONG_AGO_US = 100_000_000  # longer than any event window, and far from the stamps' wrap-around


class LinkedEvents(NamedTuple):
    """(n,) int32 each, in time order."""

    pixels: Tensor
    stamps: Tensor
    previous_stamps: Tensor  # of the same pixel's previous event


def make_stamp(timestamp_us: float) -> int:
    return (2 * int(timestamp_us) + 2**31) % 2**32 - 2**31


@numba.njit(nogil=True, cache=True)
def pack_events(words: np.ndarray, width: int, pixel_count: int, pixels: np.ndarray, stamps: np.ndarray) -> None:
    """Fill `pixels` and `stamps` from a packet viewed as int64. An index out of range would crash the device."""
    for i in range(len(pixels)):
        t, packed = words[np.uint64(2 * i)], words[np.uint64(2 * i + 1)]
        pixels[i] = min((packed >> 16 & 0xFFFF) * width + (packed & 0xFFFF), pixel_count - 1)
        stamps[i] = np.int32(2 * t + ((packed >> 32 & 0xFF) != 0))


def make_last_stamps(size: Size, first_us: float, device: torch.device) -> Tensor:
    """Return the state of `link_events` for a stream that starts at `first_us`."""
    return torch.full((size[0] * size[1] + 1,), make_stamp(first_us - _LONG_AGO_US), dtype=torch.int32, device=device)


def link_events(pixels: Tensor, stamps: Tensor, last_stamps: Tensor, previous_stamps: Tensor) -> None:
    """Fill `previous_stamps`, and update `last_stamps`, which has each pixel's latest stamp and one unused element."""
    sorted_pixels, order = pixels.sort(stable=True)
    sorted_stamps = stamps.index_select(0, order)
    is_same_pixel = sorted_pixels[1:] == sorted_pixels[:-1]
    previous = last_stamps.index_select(0, sorted_pixels)
    torch.where(is_same_pixel, sorted_stamps[:-1], previous[1:], out=previous[1:])
    previous_stamps.scatter_(0, order, previous)
    sorted_pixels[:-1].masked_fill_(is_same_pixel, len(last_stamps) - 1)
    last_stamps.scatter_(0, sorted_pixels.long(), sorted_stamps)


class EventTimes:
    """What integration and the exposure bias both need of each event. Times are microseconds from `target_us`."""

    def __init__(self, events: LinkedEvents, row_times_us: Tensor, target_us: float, timing: RowTiming) -> None:
        """`row_times_us` is the sensor's (H, W): the mid-exposure of each pixel's row."""
        self.events, self.timing, self.shape = events, timing, row_times_us.shape
        self.time = _compute_times_us(events.stamps, target_us)
        self.is_on = events.stamps & 1
        neighbor_us = row_times_us + torch.where(row_times_us < 0, timing.early_gap_us, timing.late_gap_us)
        self.rows = torch.stack([row_times_us, neighbor_us]).flatten(1).index_select(1, events.pixels)


def _compute_times_us(stamps: Tensor, origin_us: float) -> Tensor:
    return ((stamps - make_stamp(origin_us)) >> 1) - float(origin_us - int(origin_us))


def _select_steps(is_on: Tensor, on_step: float, off_step: float) -> Tensor:
    return (is_on * float(on_step + off_step)).sub_(off_step)


def integrate_events(times: EventTimes, response: EventResponse) -> Tensor:
    """Return (2, H, W) float32: the change up to the target FROM_FRAME and FROM_NEIGHBOR, in LOG_INTENSITY_UNIT.

    Every addend is a whole number, so the sums do not depend on the order of the additions.
    """
    events, timing, refractory_us = times.events, times.timing, response.refractory_period_us
    start_us = timing.get_event_window_us()[0]
    difference = events.stamps - events.previous_stamps
    interval = difference * 0.5
    # An event before the window counts as long ago, so that the result does not depend on what else was uploaded.
    elapsed = times.time - start_us
    interval = torch.where(interval > elapsed, elapsed + 3 * timing.ramp_us, interval)
    ramp = torch.addcmul(interval, interval, difference & 1, value=REVERSAL_RAMP_FRACTION - 1).clamp_(1, timing.ramp_us)
    center = torch.add(times.time, ramp, alpha=-0.5)
    step = _select_steps(
        times.is_on, *(threshold / LOG_INTENSITY_UNIT for threshold in (response.on_threshold, response.off_threshold))
    )
    if refractory_us:
        step.addcdiv_(step, (interval - refractory_us).clamp_(min=refractory_us + 1), value=refractory_us)
    after_target = (center / ramp).clamp_(-0.5, 0.5)
    inverse_width = ramp.square().add_(timing.exposure_us**2).rsqrt_()
    addends = (center - times.rows).mul_(inverse_width).clamp_(-0.5, 0.5).sub_(after_target).mul_(step).round_()
    return addends.new_zeros(2, times.shape.numel()).index_add_(1, events.pixels, addends).view(2, *times.shape)


def compute_exposure_bias(times: EventTimes, response: EventResponse, gamma_ratio: float) -> Tensor:
    """Return (2, H, W), to subtract from the result of `integrate_events`."""
    pixel_count, timing = times.shape.numel(), times.timing
    offsets = (times.time - times.rows).mul_(EXPOSURE_BINS / timing.exposure_us)
    is_inside = offsets.abs() < EXPOSURE_BINS / 2
    if timing.early_gap_us:  # overlapping exposures do not share an event
        is_frame = offsets[0].abs() <= offsets[1].abs()
        is_inside &= torch.stack([is_frame, ~is_frame])
    steps = _select_steps(
        times.is_on, *(round(threshold / BIN_UNIT) for threshold in (response.on_threshold, response.off_threshold))
    )
    indices = offsets.add_(EXPOSURE_BINS / 2).clamp_(0, EXPOSURE_BINS - 1).long().mul_(pixel_count)
    bins = steps.new_zeros(2, EXPOSURE_BINS * pixel_count)
    bins.scatter_add_(1, indices.add_(times.events.pixels), steps * is_inside)
    # Means are by the trapezoid rule, and the log intensity at the start of the exposure is 0.
    levels = bins.view(2, EXPOSURE_BINS, *times.shape).cumsum(1).mul_(BIN_UNIT * gamma_ratio)
    intensities = levels.exp()
    mean_level = torch.add(levels.sum(1), levels[:, -1], alpha=-0.5) * (1 / EXPOSURE_BINS)
    mean_intensity = (torch.add(intensities.sum(1), intensities[:, -1], alpha=-0.5) + 0.5) * (1 / EXPOSURE_BINS)
    return (mean_intensity.log() - mean_level) * (1 / gamma_ratio / LOG_INTENSITY_UNIT)


def make_voxel_grid(
    events: LinkedEvents, size: Size, start_us: float, end_us: float, thresholds: tuple[float, float]
) -> Tensor:
    """Return (BINS, H, W) float32, of `events` from `start_us` to `end_us`."""
    pixel_count = size[0] * size[1]
    positions = _compute_times_us(events.stamps, int(start_us)).mul_((BINS - 1) / (end_us - int(start_us)))
    below, steps = positions.floor().clamp_(0, BINS - 2), _select_steps(events.stamps & 1, *thresholds)
    indices, above_steps = below.long().mul_(pixel_count).add_(events.pixels), steps * (positions - below)
    grid = steps.new_zeros(BINS * pixel_count).index_add_(0, indices, steps - above_steps)
    return grid.index_add_(0, indices + pixel_count, above_steps).view(BINS, size[1], size[0])
