import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig
from unjello.core.shutter import DIRECTIONS, Shutter
from unjello.ops.cpu.registration import EventRegistration

EPOCH_US = 1_798_000_000_000_000


@given(st.sampled_from(DIRECTIONS), st.integers(1, 40), st.integers(0, 30_000), st.floats(0, 1))
def test_row_times_follow_the_documented_convention_at_every_resolution(direction, half_count, readout_us, at):
    shutter, row_count = Shutter(readout_us, direction), 2 * half_count
    image = np.zeros((5, row_count) if shutter.is_column_wise else (row_count, 5), np.uint8)
    frames = [Frame(image, EPOCH_US + index * 33_000, 4000) for index in (-1, 0, 1)]
    target_us = shutter.compute_target_time_us(frames[1], at)
    request = CorrectionRequest(Rig(shutter), frames[1], frames[0], frames[2], target_us, frames[1].size)
    delays_us = readout_us * np.arange(row_count)[:: -1 if direction in ("up", "left") else 1] / (row_count - 1)
    expected_us = delays_us - at * readout_us

    rows, half_rows = (request.normalized_timing.get_rows(count) for count in (row_count, half_count))
    assert rows.time * 33_000 == pytest.approx(expected_us, abs=0.5)
    assert half_rows.time * 33_000 == pytest.approx(expected_us.reshape(-1, 2).mean(1), abs=0.5)
    assert EventRegistration(request).row_delay_us.ravel() == pytest.approx(delays_us, abs=0.5)
    assert rows.gap == pytest.approx(np.where(rows.time < 0, 1, -1), abs=1e-4)
