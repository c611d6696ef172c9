"""Trigger pulses, from the edges that an event camera's trigger input recorded."""

import numpy as np

EDGE_DTYPE = np.dtype([("t", "<i8"), ("level", "u1"), ("channel", "u1")])  # `level` is the one after the edge
EDGE_LEVELS = {"falling": 0, "rising": 1}
_DEBOUNCE_US = 20


def make_edges(t_us: object, level: object, channel: object = 0) -> np.ndarray:
    edges = np.zeros(np.size(t_us), EDGE_DTYPE)  # type: ignore[arg-type]
    edges["t"], edges["level"], edges["channel"] = t_us, level, channel
    return edges


def get_edge_times(edges: np.ndarray, edge: str) -> np.ndarray:
    """Return the sorted, debounced times of the "rising" or "falling" edges on the channel with the most edges."""
    if not len(edges):
        return np.empty(0, np.int64)
    is_selected = (edges["channel"] == np.bincount(edges["channel"]).argmax()) & (edges["level"] == EDGE_LEVELS[edge])
    times_us = np.sort(edges["t"][is_selected])
    return times_us[np.diff(times_us, prepend=times_us[:1] - _DEBOUNCE_US - 1) > _DEBOUNCE_US]


def remove_spurious_pulses(times_us: np.ndarray) -> np.ndarray:
    """Return a periodic pulse train without the pulses that are out of phase with their neighbors."""
    if len(times_us) < 5:
        return times_us
    period_us = np.median(np.diff(times_us))
    neighbors_us = np.stack([find_nearest(times_us, times_us + n * period_us) - n * period_us for n in (-2, -1, 1, 2)])
    is_in_phase = (np.abs(neighbors_us - times_us) < 0.03 * period_us).any(0)
    return times_us[is_in_phase] if is_in_phase.mean() > 0.7 else times_us  # frames on demand have no period


def find_nearest(sorted_us: np.ndarray, queries_us: np.ndarray) -> np.ndarray:
    """Return the element of `sorted_us` that is nearest to each query."""
    indices = np.searchsorted(sorted_us, queries_us)
    below_us, above_us = sorted_us[(indices - 1).clip(0)], sorted_us[indices.clip(max=len(sorted_us) - 1)]
    return np.where(queries_us - below_us < above_us - queries_us, below_us, above_us)
