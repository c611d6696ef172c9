"""`ops.cpu.intensity` in torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unjello.core.row_timing import Rows
from unjello.ops.cpu.integration import LOG_INTENSITY_UNIT
from unjello.ops.cpu.intensity import FLICKER_FREQUENCIES_HZ, MIN_FLICKER_R_SQUARED, ROW_MEAN_STRIDE
from unjello.ops.event_gaps import RowSources
from unjello.ops.torch import matching as m
from unjello.ops.torch.resampling import round_half_up


class ToneTables(NamedTuple):
    """The result of `make_tone_tables`, as float32."""

    log_intensities: Tensor
    grays: Tensor
    slopes: Tensor


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.int().flatten()).view(indices.shape)


def estimate_intensity(
    sums: Tensor, grays: Tensor, rows: Rows, period_us: Tensor, sources: RowSources, tables: ToneTables
) -> Tensor:
    """Return (2, H, W) whole gray levels: the estimate, and the neighbor's estimate minus the frame's, plus 128.

    `sums` and `grays` are (2, H, W), for the frame and for its neighbor. `rows` and `sources` have (H,) tensors.
    """
    estimates = torch.add(look_up(tables.log_intensities, grays), sums, alpha=LOG_INTENSITY_UNIT)
    row_means = estimates[:, :, ::ROW_MEAN_STRIDE].mean(2)
    estimates += fit_row_offsets(row_means[1] - row_means[0], rows, period_us)[:, :, None]
    difference, (lowest, highest) = estimates[1] - estimates[0], (tables.log_intensities[n] for n in (0, -1))
    last = len(tables.grays) - 1
    entries_per_unit = last / (highest - lowest)
    log_intensity = torch.addcmul(estimates[0], sources.neighbor_weight[:, None], difference)
    indices = torch.addcmul(0.5 - lowest * entries_per_unit, log_intensity, entries_per_unit).clamp_(0, last).int()
    difference = round_half_up(difference * look_up(tables.slopes, indices) * sources.difference_weight[:, None] + 128)
    return torch.stack([look_up(tables.grays, indices), difference.clamp_(0, 255)])


def fit_row_offsets(residuals: Tensor, rows: Rows, period_us: Tensor) -> Tensor:
    """Both flicker frequencies and both sides of the target are computed, and then selected by masks."""
    sides = torch.stack([rows.is_early, ~rows.is_early])
    side_weights = sides.float()
    side_counts = side_weights.sum(1, keepdim=True)
    to_side_means = (side_weights / side_counts.clamp(min=1)).T

    def subtract_side_means(values: Tensor) -> Tensor:
        return values - (values @ to_side_means) @ side_weights

    times_s = torch.stack([rows.time, rows.time + rows.gap]) * (period_us * 1e-6)
    frequencies = m.get_constant(tuple(2 * np.pi * hz for hz in FLICKER_FREQUENCIES_HZ), residuals.device)
    angles = frequencies[:, None, None] * times_s
    to_target = torch.stack([-angles.sin(), 1 - angles.cos()], 1)  # (frequency, basis function, source, H)
    x, y = subtract_side_means(to_target[:, :, 0] - to_target[:, :, 1]), subtract_side_means(residuals[None])
    gram, rhs = x @ x.mT, (x * y).sum(2)
    diagonal, off_diagonal = gram.diagonal(0, 1, 2) + 0.02 * len(residuals), gram[:, 0, 1:]
    determinant = diagonal[:, :1] * diagonal[:, 1:] - off_diagonal * off_diagonal
    amplitudes = (diagonal.flip(1) * rhs - off_diagonal * rhs.flip(1)) / determinant
    r_squared = (amplitudes * rhs).sum(1) / ((y * y).sum() + 1e-9)
    spans_period = (times_s[0, -1] - times_s[0, 0]).abs() > 1 / min(FLICKER_FREQUENCIES_HZ)
    weights = (4 * (r_squared - MIN_FLICKER_R_SQUARED)).clamp(0, 1) * ((r_squared == r_squared.max()) & spans_period)
    offsets = ((amplitudes * weights[:, None])[:, :, None, None] * to_target).sum((0, 1))

    remainders = torch.where(sides, residuals - offsets[0] + offsets[1], torch.nan)
    gain_changes = remainders.nanmedian(1).values.nan_to_num()
    fractions = -(rows.time[0] + rows.time[-1]) / 2 / (rows.gap[None] @ to_side_means)[0]
    fractions = fractions.nan_to_num(0, 0, 0).clamp(0, 1)  # 0 unless that neighbor is on the target's side of the frame
    gain_at_target = torch.where(fractions[1] > 0, gain_changes[1] * fractions[1], gain_changes[0] * fractions[0])
    return torch.stack([offsets[0], offsets[1] - (gain_changes[None] @ side_weights)[0]]) + gain_at_target
