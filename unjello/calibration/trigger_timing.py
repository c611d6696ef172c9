"""Refines the clock offset that the images gave with the pulses on a trigger line, and decides their edge."""

from typing import NamedTuple

import numpy as np

from unjello.core.triggers import EDGE_LEVELS, find_nearest, get_edge_times

TYPICAL_LATENCY_US = 130.0  # of an event sensor; only a trigger line separates the latency from the clock offset
_LATENCY_RANGE_US = (-700, 4000)  # outside it, the edge does not mark the start of the exposure
_LATENCY_SCALE_US = 300
_MIN_MATCHED_FRACTION = 0.6
_MAX_RESIDUAL_US = 700
# Negative log-likelihoods.
_SHORT_PULSE_COST, _EXPOSURE_WIDTH_COST, _DECISIVE_COST = -1.6, -3.0, 1.0


class TriggerSync(NamedTuple):
    edge: str
    offset_us: int  # at the first timestamp
    drift_ppm: float
    lag_us: float  # from the timestamp to the edge; 0 if the edge marks the start of the exposure
    error_us: float

    def compute_latency_us(self, image_offset_us: float, elapsed_us: float) -> float:
        """Return how far the offset that the images give, `elapsed_us` after the first timestamp, exceeds this one."""
        return image_offset_us - self.offset_us - self.drift_ppm * elapsed_us / 1e6


def find_trigger_sync(
    edges: np.ndarray, timestamps_us: np.ndarray, reference_timestamp_us: int, offset_us: int, exposure_us: float = 0
) -> TriggerSync | None:
    """Return None unless pulses follow the frames.

    `offset_us` is what the images give at `reference_timestamp_us`, including the sensor's latency. It assigns pulses
    to frames, and decides which edge starts the exposure: the one that implies the most plausible latency.
    """
    syncs = [
        sync
        for edge in EDGE_LEVELS
        if (sync := _track_pulses(get_edge_times(edges, edge), edge, timestamps_us, reference_timestamp_us, offset_us))
    ]
    if not syncs:
        return None
    latencies_us = np.array([s.compute_latency_us(offset_us, reference_timestamp_us - timestamps_us[0]) for s in syncs])
    excess = (latencies_us - TYPICAL_LATENCY_US) / _LATENCY_SCALE_US
    costs = np.where(excess < 0, np.square(excess), 2 * np.log1p(np.abs(excess)))
    is_start = (latencies_us >= _LATENCY_RANGE_US[0]) & (latencies_us <= _LATENCY_RANGE_US[1])
    costs = np.where(is_start, costs, 100)
    if len(syncs) == 2:
        period_us = np.median(np.diff(timestamps_us))
        widths_us = (latencies_us - latencies_us[::-1]) % period_us  # of the state that each edge starts
        costs += _SHORT_PULSE_COST * (widths_us < period_us / 2)
        costs += _EXPOSURE_WIDTH_COST * (np.abs(widths_us - exposure_us) < 0.05 * exposure_us)
    best = costs.argmin()
    sync, latency_us = syncs[best], float(latencies_us[best])
    if not is_start[best]:
        return sync._replace(offset_us=sync.offset_us + round(latency_us), lag_us=-latency_us)
    if len(syncs) == 2 and np.ptp(costs) < _DECISIVE_COST:
        return sync._replace(error_us=max(sync.error_us, float(np.ptp(latencies_us)) / 2))
    return sync


def _track_pulses(
    pulses_us: np.ndarray, edge: str, timestamps_us: np.ndarray, reference_timestamp_us: int, offset_us: int
) -> TriggerSync | None:
    """Fit a line to frames in a growing window around the reference, so that drift never skips a pulse."""
    if len(pulses_us) < 3 or len(timestamps_us) < 3:
        return None
    times_s, line, radius_s = (timestamps_us - reference_timestamp_us) / 1e6, np.zeros(2), 2.0
    while True:
        is_in_window = np.abs(times_s) <= radius_s
        window_s = times_s[is_in_window]
        expected_us = timestamps_us[is_in_window] + offset_us + np.polyval(line, window_s).round().astype(np.int64)
        residuals_us = find_nearest(pulses_us, expected_us) - expected_us
        # Frames from before the event camera started, or after it stopped, are not mismatches.
        covered_us = residuals_us[(expected_us >= pulses_us[0]) & (expected_us <= pulses_us[-1])]
        if not len(covered_us):
            return None
        is_matched = np.abs(residuals_us - np.sort(covered_us)[len(covered_us) // 2]) < _MAX_RESIDUAL_US
        if is_matched.sum() < max(3, _MIN_MATCHED_FRACTION * len(covered_us)):
            return None
        line = line + np.polyfit(window_s[is_matched], residuals_us[is_matched], 1)
        if is_in_window.all():
            error_us = max(float(residuals_us[is_matched].std() / np.sqrt(is_matched.sum())) * 2, 1)
            return TriggerSync(
                edge, offset_us + round(float(np.polyval(line, times_s[0]))), float(line[0]), 0, error_us
            )
        radius_s *= 4
