"""When each row of a frame was exposed, relative to the target instant.

With H rows, row y is read a fraction y / (H - 1) of the way through the readout. Rows that were exposed before the
target ("early" rows) are paired with the same row of one neighbor frame, and the other ("late") rows with another.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from unjello.core.shutter import Shutter

MAX_RAMP_US = 10_000
_RAMP_FRACTION = 1 / 8  # of the frame period


class Rows(NamedTuple):
    """One value per row, as arrays or tensors."""

    time: Any  # mid-exposure, from the target
    is_early: Any
    gap: Any  # from the row to the same row of its neighbor frame; 0 without a neighbor


class NormalizedTiming(NamedTuple):
    """`RowTiming` as networks take it: in frame periods, and valid for the image at any resolution.

    Fields are floats, or tensors that broadcast. `np.array` packs it, and `NormalizedTiming(*array)` unpacks it.
    """

    top: Any  # the time of the image's top edge, half a pixel above its first row
    bottom: Any
    early_gap: Any
    late_gap: Any
    exposure: Any

    def compute_rows(self, positions: Any) -> Rows:
        """`positions` run from 0 at the top edge to 1 at the bottom edge."""
        time = self.top + (self.bottom - self.top) * positions
        is_early = time < 0
        return Rows(time, is_early, self.late_gap + (self.early_gap - self.late_gap) * is_early)

    def get_rows(self, row_count: int) -> Rows:
        """Return (row_count,) arrays for the image resampled to `row_count` rows. They must not be modified."""
        return _compute_even_rows(row_count, *self)

    def flip_vertically(self) -> "NormalizedTiming":
        return self._replace(top=self.bottom, bottom=self.top)

    def reverse_time(self) -> "NormalizedTiming":
        """Early and late rows swap, so the caller must swap the neighbor frames too."""
        return NormalizedTiming(-self.top, -self.bottom, -self.late_gap, -self.early_gap, self.exposure)


@lru_cache(maxsize=128, typed=True)
def _compute_even_rows(row_count: int, *timing: float) -> Rows:
    return NormalizedTiming(*timing).compute_rows((np.arange(row_count, dtype=np.float32) + 0.5) / row_count)


class RowTiming(NamedTuple):
    """Microseconds from the target instant. Gaps are signed, and 0 without a neighbor frame."""

    first_row_us: float  # mid-exposure of the first-read row
    readout_us: float
    exposure_us: float
    early_gap_us: float
    late_gap_us: float
    period_us: float

    @property
    def ramp_us(self) -> float:
        """The longest time that event integration spreads one event over."""
        return min(self.period_us * _RAMP_FRACTION, MAX_RAMP_US)

    def get_event_window_us(self) -> tuple[float, float]:
        """Return the interval whose events affect the result."""
        first, last = self.first_row_us, self.first_row_us + self.readout_us
        times = [first, last]
        if first < 0:
            times += [first + self.early_gap_us, min(last, 0) + self.early_gap_us]
        if last >= 0:
            times += [max(first, 0) + self.late_gap_us, last + self.late_gap_us]
        ramp_us, half_us = self.ramp_us, self.exposure_us / 2
        return min(min(times) - half_us, 0) - ramp_us, max(max(times) + half_us, 0) + ramp_us

    def normalize(self, shutter: Shutter, row_count: int) -> NormalizedTiming:
        """`row_count` is the number of the shutter's lines in the frame as captured."""
        edges = np.array([-0.5, row_count - 0.5]) / max(row_count - 1, 1)
        top_us, bottom_us = self.first_row_us + shutter.compute_row_delay_us(edges)
        times_us = top_us, bottom_us, self.early_gap_us, self.late_gap_us, self.exposure_us
        return NormalizedTiming(*(np.float32(time_us / self.period_us) for time_us in times_us))
