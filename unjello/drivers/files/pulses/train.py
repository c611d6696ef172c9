"""Turns trigger edges into a train of slots, one per frame period, whether or not its pulse was recorded."""

from dataclasses import dataclass, replace

import numpy as np

from unjello.core.triggers import find_nearest, get_edge_times, make_edges, remove_spurious_pulses

_MAX_FILLED_SLOTS = 100_000
_PERIOD_TOLERANCE = 0.15  # of the intervals of a free-running camera, in periods
_MIN_REGULAR_FRACTION = 0.8


@dataclass(frozen=True)
class PulseTrain:
    starts_us: np.ndarray
    widths_us: np.ndarray  # 0 if the input reports only one edge
    is_observed: np.ndarray  # False where the slot is interpolated or extrapolated
    period_us: float
    is_regular: bool  # the camera is free-running, so a slot without a pulse is still a valid time
    spurious_count: int
    is_active_low: bool
    recorded_ends_us: np.ndarray  # every edge that ends a pulse

    @property
    def centers_us(self) -> np.ndarray:
        return self.starts_us + self.widths_us // 2

    def invert(self) -> PulseTrain:
        """Return the train of the line's other state, whose slots are half a period later."""
        ends_us = self.starts_us + self.widths_us
        nearest_us = find_nearest(self.recorded_ends_us, ends_us)
        is_observed = np.abs(nearest_us - ends_us) < _PERIOD_TOLERANCE * self.period_us
        ends_us = np.where(is_observed, nearest_us, ends_us)
        next_starts_us = np.append(self.starts_us[1:], self.starts_us[-1] + round(self.period_us))
        return replace(
            self,
            starts_us=ends_us,
            widths_us=(next_starts_us - ends_us).clip(0),
            is_observed=is_observed,
            is_active_low=not self.is_active_low,
        )

    def pad(self, count_before: int, count_after: int) -> PulseTrain:
        counts = count_before, count_after
        periods = np.r_[-count_before:0, np.zeros(len(self.starts_us)), 1 : count_after + 1]
        return replace(
            self,
            starts_us=np.pad(self.starts_us, counts, "edge") + (periods * self.period_us).round().astype(np.int64),
            widths_us=np.pad(self.widths_us, counts, "edge"),
            is_observed=np.pad(self.is_observed, counts),
        )


def build_pulse_train(edges: np.ndarray) -> PulseTrain | None:
    """The pulse is the line's shorter state; `invert` gives the other. Return None if there is no pulse."""
    rising_us, falling_us = get_edge_times(edges, "rising"), get_edge_times(edges, "falling")
    if 2 * min(len(rising_us), len(falling_us)) <= max(len(rising_us), len(falling_us)):
        starts_us = max(rising_us, falling_us, key=len)
        return _fill_slots(starts_us, np.zeros_like(starts_us), starts_us) if len(starts_us) else None
    high_us, low_us = _measure_widths(rising_us, falling_us), _measure_widths(falling_us, rising_us)
    is_active_low = 0 < np.median(low_us) < 0.98 * np.median(high_us) or not high_us.any()
    return (
        _fill_slots(falling_us, low_us, rising_us, True)
        if is_active_low
        else _fill_slots(rising_us, high_us, falling_us)
    )


def pair_edges(edges: np.ndarray) -> np.ndarray:
    """Return the more frequent kind of edge as alternating levels, for an input that sees two per frame."""
    times_us = max(get_edge_times(edges, "rising"), get_edge_times(edges, "falling"), key=len)
    intervals_us = np.diff(times_us)
    short_us, long_us = np.percentile(intervals_us, [25, 75])
    if long_us < 1.05 * short_us:
        return make_edges(times_us, np.arange(1, len(times_us) + 1) % 2)
    # Classifying by interval survives a lost edge, which would swap the levels of a plain alternation.
    is_start = intervals_us < (short_us + long_us) / 2
    return make_edges(times_us, np.append(is_start, not is_start[-1]))


def _measure_widths(starts_us: np.ndarray, ends_us: np.ndarray) -> np.ndarray:
    """A pulse whose end was not recorded gets the median width."""
    following_ends_us = np.append(ends_us, np.iinfo(np.int64).max)[np.searchsorted(ends_us, starts_us, "right")]
    has_end = following_ends_us < np.append(starts_us[1:], np.iinfo(np.int64).max)
    widths_us = following_ends_us - starts_us
    return np.where(has_end, widths_us, round(np.median(widths_us[has_end])) if has_end.any() else 0)


def _fill_slots(
    starts_us: np.ndarray, widths_us: np.ndarray, ends_us: np.ndarray, is_active_low: bool = False
) -> PulseTrain:
    if len(starts_us) < 3:
        period_us = max(np.ptp(starts_us), widths_us.max(), 1)
        return PulseTrain(
            starts_us, widths_us, np.ones(len(starts_us), bool), period_us, False, 0, is_active_low, ends_us
        )
    # Automatic exposure moves one of the two edges, and the other keeps the period.
    reference_us = min(starts_us, starts_us + widths_us, key=_measure_jitter_us)
    is_kept = np.isin(reference_us, remove_spurious_pulses(reference_us))
    starts_us, widths_us, intervals_us = starts_us[is_kept], widths_us[is_kept], np.diff(reference_us[is_kept])
    period_us = float(np.median(intervals_us))
    steps = (intervals_us / period_us).round().clip(1)
    is_regular = np.mean(np.abs(intervals_us / period_us - steps) < _PERIOD_TOLERANCE) >= _MIN_REGULAR_FRACTION
    is_regular &= steps.sum() - len(steps) < _MAX_FILLED_SLOTS
    slots = np.r_[0, np.cumsum(steps, dtype=int)] if is_regular else np.arange(len(starts_us))
    if is_regular:  # a frame that the camera skips lengthens the idle state by whole periods
        widths_us = np.where(widths_us > period_us, widths_us % round(period_us), widths_us)
    all_slots = np.arange(slots[-1] + 1)
    return PulseTrain(
        starts_us[0] + np.interp(all_slots, slots, starts_us - starts_us[0]).round().astype(np.int64),
        np.interp(all_slots, slots, widths_us).round().astype(np.int64),
        np.isin(all_slots, slots),
        period_us,
        bool(is_regular),
        int(np.count_nonzero(~is_kept)),
        is_active_low,
        ends_us,
    )


def _measure_jitter_us(times_us: np.ndarray) -> float:
    intervals_us = np.diff(times_us)
    return float(np.percentile(np.abs(intervals_us - np.median(intervals_us)), 70, method="lower"))
