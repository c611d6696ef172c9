import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unjello.calibration.trigger_timing import find_trigger_sync
from unjello.core.triggers import EDGE_LEVELS, make_edges

PERIOD_US, OFFSET_US = 33_333, -123_456_789
edge_names = st.sampled_from(list(EDGE_LEVELS))


def simulate_trigger(edge, width_us=700, drift_ppm=0, count=100):
    """Return timestamps, their true offsets, and edges with one spurious pulse and one missing pulse."""
    timestamps_us = 10**9 + PERIOD_US * np.arange(count)
    offsets_us = OFFSET_US + np.round((timestamps_us - timestamps_us[0]) * drift_ppm / 1e6).astype(int)
    starts_us = np.delete(timestamps_us + offsets_us, 80)
    starts_us = np.sort(np.r_[starts_us, starts_us[50] + 11_000])
    levels = np.tile([EDGE_LEVELS[edge], 1 - EDGE_LEVELS[edge]], len(starts_us))
    return timestamps_us, offsets_us, make_edges(np.add.outer(starts_us, [0, width_us]).ravel(), levels)


@given(edge_names, st.integers(-300, 300))
def test_pulses_are_tracked_through_more_than_a_period_of_drift(edge, drift_ppm):
    timestamps_us, offsets_us, edges = simulate_trigger(edge, drift_ppm=drift_ppm, count=9000)
    sync = find_trigger_sync(edges, timestamps_us[2:], int(timestamps_us[4000]), int(offsets_us[4000]) + 200)
    assert (sync.edge, sync.lag_us) == (edge, 0)
    assert (sync.offset_us, sync.drift_ppm) == (pytest.approx(offsets_us[2], abs=2), pytest.approx(drift_ppm, abs=0.1))


@given(edge_names, st.integers(500, 32_000), st.integers(0, 400), st.booleans())
def test_edge_is_decided_by_the_images_at_any_duty_cycle(edge, width_us, latency_us, width_is_exposure):
    timestamps_us, _, edges = simulate_trigger(edge, width_us)
    sync = find_trigger_sync(
        edges, timestamps_us, int(timestamps_us[9]), OFFSET_US + latency_us, width_us * width_is_exposure
    )
    assert (sync.edge, sync.offset_us, sync.lag_us) == (edge, OFFSET_US, 0)


def test_ambiguous_edge_is_resolved_by_the_exposure_or_else_widens_the_error():
    timestamps_us, _, edges = simulate_trigger("rising", 700)
    arguments = edges, timestamps_us, int(timestamps_us[9]), OFFSET_US + 1000
    assert find_trigger_sync(*arguments, exposure_us=700) == ("rising", OFFSET_US, pytest.approx(0, abs=1e-3), 0, 1)
    assert find_trigger_sync(*arguments).error_us == pytest.approx(350)


def test_pulse_far_from_the_exposure_start_leaves_the_offset_to_the_images():
    timestamps_us, _, edges = simulate_trigger("rising")
    sync = find_trigger_sync(edges, timestamps_us, int(timestamps_us[9]), OFFSET_US - 11_000)
    assert (sync.offset_us, round(sync.lag_us)) == (OFFSET_US - 11_000, 11_000)
    assert find_trigger_sync(edges[:0], timestamps_us, int(timestamps_us[9]), OFFSET_US) is None
