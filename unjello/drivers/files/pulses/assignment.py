"""Assigns frames to slots with the Viterbi algorithm. The state is a frame's slot minus its period index."""

import numpy as np

from unjello.drivers.files.pulses.changes import EventGrid, compute_frame_change
from unjello.drivers.files.pulses.content_fit import ContentFit
from unjello.drivers.files.pulses.train import PulseTrain

_MAX_COMPARED_STEP = 5  # frames more slots apart are not compared with the events
# Penalties. A frame change that does not correlate with the events costs 1.
_DROPPED_FRAME_COST, _LONG_DROP_COST, _EXTRA_FRAME_COST = 0.3, 0.7, 0.8
_LOST_PULSE_COST, _EXTRAPOLATED_SLOT_COST, _LATE_START_COST = 0.01, 0.02, 0.001
_NOISE_FRACTION = 0.1  # of a moving frame's energy
_UNKNOWN_CORRELATION = 0.7  # relative to the typical one; assumed where there are no events to compare with


class ContentCosts:
    """Compares the change between two frames with the events between two slots."""

    def __init__(self, fit: ContentFit, grid: EventGrid, thumbnails: list[np.ndarray], times_us: np.ndarray) -> None:
        """`times_us` is the center line's mid-exposure in each slot."""
        # The better the events explain the frames, the less evidence a dropped frame needs.
        self.dropped_frame_cost = _DROPPED_FRAME_COST * max(2 * (1 - fit.correlation), 0.25)
        self._fit, self._grid_size, self._thumbnails = fit, grid.size, thumbnails
        self._changes = np.zeros((len(times_us) + _MAX_COMPARED_STEP, fit.mask.size), np.float32)
        self._energies = np.full((_MAX_COMPARED_STEP, len(self._changes)), np.nan)
        for slot in np.flatnonzero((times_us[:-1] >= grid.span_us[0]) & (times_us[1:] <= grid.span_us[1])):
            change = grid.compute_change(times_us[slot] + fit.delays_us, times_us[slot + 1] + fit.delays_us)
            self._changes[slot] = (fit.gain * fit.mask * change).ravel()
            for step in range(1, _MAX_COMPARED_STEP + 1):
                if step == 1 or (slot + 1 >= step and self._energies[step - 2, slot + 1 - step] >= 0):
                    total = self._changes[slot + 1 - step : slot + 1].sum(0)
                    self._energies[step - 1, slot + 1 - step] = total @ total

    def compute_costs(self, frame_index: int, slots: slice) -> tuple[np.ndarray, float]:
        """Return the costs of each compared step size from each of `slots`, and the cost of an unknown step."""
        change = compute_frame_change(*self._thumbnails[frame_index : frame_index + 2])
        change = self._fit.view.project(change, self._grid_size).ravel()
        energy, noise = change @ change, _NOISE_FRACTION * self._fit.energy
        dots = self._changes[slots.start : slots.stop + _MAX_COMPARED_STEP - 1] @ change
        step_dots = np.lib.stride_tricks.sliding_window_view(dots, slots.stop - slots.start).cumsum(0)
        total_energies = energy + self._energies[:, slots]
        costs = ((total_energies - 2 * step_dots) / (total_energies + noise)).clip(0, 1)
        unknown_cost = (1 - _UNKNOWN_CORRELATION * self._fit.correlation) * 2 * energy / (2 * energy + noise)
        return np.nan_to_num(costs, nan=unknown_cost), float(unknown_cost)


def assign_slots(
    train: PulseTrain, period_indices: np.ndarray, offset_count: int, content: ContentCosts | None
) -> tuple[np.ndarray, float]:
    """Return each frame's slot (-1 for an extra frame, such as a duplicate) and the total cost.

    The first frame takes one of the first `offset_count` slots. Without `content`, only the pulses' pattern decides.
    """
    offsets, observed = np.arange(offset_count), np.flatnonzero(train.is_observed)
    observed_counts = np.cumsum(train.is_observed)
    drop_cost = content.dropped_frame_cost if content else _DROPPED_FRAME_COST
    slot_costs = np.full(len(train.is_observed), _EXTRAPOLATED_SLOT_COST)
    slot_costs[observed[0] : observed[-1]], slot_costs[observed] = _LOST_PULSE_COST, 0
    costs = slot_costs[:offset_count] + _LATE_START_COST * (offsets != observed[0])
    predecessors = np.empty((len(period_indices) - 1, offset_count), np.int32)
    for index, step in enumerate(np.diff(period_indices)):
        slots = slice(period_indices[index], period_indices[index] + offset_count)
        next_slots = slice(slots.start + step, slots.stop + step)
        step_costs, unknown_cost = content.compute_costs(index, slots) if content else (np.empty((0, 0)), 0.0)
        # Differences of this are the penalties for the recorded pulses that a transition skips.
        skip_costs = drop_cost * observed_counts[next_slots.start - 1 : next_slots.stop - 1]
        candidates = []  # the cost and the predecessor of each next state
        for jump in range(_MAX_COMPARED_STEP):
            sources = (offsets - jump).clip(0)
            content_costs = step_costs[step + jump - 1][sources] if step + jump <= len(step_costs) else unknown_cost
            # Drops come in bursts, so two frames in a row cost no more than one.
            drop_costs = np.minimum(skip_costs - skip_costs[sources], drop_cost) + jump * _LATE_START_COST
            jump_costs = costs[sources] + content_costs + drop_costs
            candidates.append((np.where(offsets >= jump, jump_costs, np.inf), sources))
        for potential, penalty in ((skip_costs, _LOST_PULSE_COST), (0, _LONG_DROP_COST)):
            minima, sources = _find_earlier_minima(costs - potential, _MAX_COMPARED_STEP)
            candidates.append((minima + potential + unknown_cost + penalty, sources))
        candidates.append((np.append(costs[1:], np.inf) + unknown_cost + _EXTRA_FRAME_COST, offsets + 1))
        candidate_costs, candidate_sources = map(np.array, zip(*candidates, strict=True))
        best = candidate_costs.argmin(0)
        costs, predecessors[index] = (
            candidate_costs[best, offsets] + slot_costs[next_slots],
            candidate_sources[best, offsets],
        )
    path = [int(costs.argmin())]
    for row in predecessors[::-1]:
        path.append(int(row[path[-1]]))
    assigned = period_indices + path[::-1]
    return np.where(np.diff(assigned, prepend=-1) > 0, assigned, -1), float(costs.min())


def _find_earlier_minima(values: np.ndarray, distance: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum of `values[: n - distance + 1]` for each n, and its index."""
    delayed = np.r_[np.full(distance, np.inf), values][: len(values)]
    minima = np.minimum.accumulate(delayed)
    return minima, np.maximum.accumulate(np.where(delayed == minima, np.arange(len(values)), 0)) - distance
