"""Gaps in the event stream, and what they leave of each row's intensity estimate."""

from typing import Any, NamedTuple

import numpy as np

from unjello.core.events import slice_events
from unjello.core.request import CorrectionRequest
from unjello.core.row_timing import Rows

_MIN_GAP_US = 1000
_STRIDE_EVENTS = 256
_MIN_RATE_DROP = 20  # motion stops gradually, and a lost stream at once

_MAX_R_SQUARED = 0.8  # beyond it, trusting only the far frame adds more noise than it removes


class RowSources(NamedTuple):
    """Where each row's intensity estimate comes from. All are (H,) float32 arrays or tensors."""

    neighbor_weight: Any  # of the neighbor's estimate; the rest is the frame's
    difference_weight: Any  # 1 without gaps; lost events would be taken for a contradiction
    time_error: Any  # in frame periods: the estimate shows the scene this long after the target
    coverage: Any  # 0 to 1


def find_event_gaps(request: CorrectionRequest, latency_us: float) -> np.ndarray:
    """Return (K, 2): the start and end of each gap, in frame periods from the target."""
    target_us = request.event_target_us + latency_us
    start_us, end_us = (target_us + time_us for time_us in request.timing.get_event_window_us())
    packets = slice_events(request.packets, start_us, end_us)
    samples = [part for packet in packets for part in (packet["t"][::_STRIDE_EVENTS], packet["t"][-1:])]
    times_us = np.concatenate([[start_us], *samples, [end_us]])
    intervals_us, gaps_us = np.diff(times_us), []
    mean_interval_us = (end_us - start_us) * _STRIDE_EVENTS / (sum(map(len, packets)) + 1)
    for index in np.flatnonzero(intervals_us > max(_MIN_GAP_US, 4 * mean_interval_us)):
        bounds_us = times_us[index : index + 2]
        inside_us = np.concatenate([bounds_us[:1], *(p["t"] for p in slice_events(packets, *bounds_us)), bounds_us[1:]])
        longest = np.diff(inside_us).argmax()
        length_us = inside_us[longest + 1] - inside_us[longest]
        around_us = np.r_[intervals_us[max(index - 2, 0) : index], intervals_us[index + 1 : index + 3]]
        if length_us > _MIN_GAP_US and len(around_us) and length_us > _MIN_RATE_DROP * around_us.mean() / 16:
            gaps_us.append(inside_us[longest : longest + 2])
    return (np.reshape(gaps_us, (-1, 2)) - target_us) / request.timing.period_us


def choose_row_sources(rows: Rows, gaps: np.ndarray, r_squared: float) -> RowSources:
    """Weight the frame and its neighbor by the inverse of their errors, which grow with time and with lost events.

    The better the sensor fits (`r_squared`), the more a lost interval costs beside an interval with events.
    """
    # A neighbor on the same side of the target as the frame gets no weight.
    weight = np.divide(-rows.time, rows.gap, out=np.zeros_like(rows.time), where=rows.gap != 0).clip(0, 1)
    if not len(gaps):
        return RowSources(weight, np.ones_like(weight), np.zeros_like(weight), np.ones_like(weight))
    times = np.stack([rows.time, rows.time + rows.gap])[..., None]
    missing = times.clip(*gaps.T) - np.clip(0, *gaps.T)  # (frame and neighbor, H, K), signed
    lost = np.abs(missing).sum(2)
    r_squared = min(r_squared, _MAX_R_SQUARED)
    penalties = (2 * lost * r_squared / (1.01 - r_squared)) ** 2
    weight = (weight + penalties[0]) / (1 + penalties.sum(0))
    weight = np.where(penalties.min(0) > 1, lost[1] < lost[0], weight)  # a blend of two instants would be a ghost
    # A gap that holds the target stops the estimate at the gap's edge. Any other leaves a ghost in it.
    at_target = (missing * ((gaps[:, 0] <= 0) & (gaps[:, 1] >= 0))).sum(2)
    time_error, lost_elsewhere = (x[0] + (x[1] - x[0]) * weight for x in (at_target, lost - np.abs(at_target)))
    coverage = (1 - 2.5 * np.abs(time_error) - 12 * r_squared**2 * lost_elsewhere).clip(0, 1)
    return RowSources(*(np.asarray(x, np.float32) for x in (weight, 1 / (1 + penalties.sum(0)), time_error, coverage)))
