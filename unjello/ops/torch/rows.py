"""Row times as tensors."""

from torch import Tensor

from unjello.core.row_timing import NormalizedTiming
from unjello.ops.torch import matching as m


def unpack_timing(timing: Tensor) -> NormalizedTiming:
    """Split (N, 5) into fields of (N, 1, 1, 1)."""
    return NormalizedTiming(*timing[:, :, None, None].split(1, 1))


class RowTimes:
    """The timing of each of `row_count` rows, (N, 1, row_count, 1), in frame periods from the target."""

    def __init__(self, timing: Tensor, row_count: int) -> None:
        fields = unpack_timing(timing)
        self.time, is_early, self.gap = fields.compute_rows((m.make_cell_centers(row_count, timing)[:, None] + 1) / 2)
        self.early = is_early.to(timing.dtype)
        self.inverse_gap = self.gap / (self.gap * self.gap + 1e-4)  # 0 without a neighbor
        self.exposure = fields.exposure.expand_as(self.time)

    def compute_flows(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flows into the frame and into the neighbor, for (N, 4, h, w) flow and velocity."""
        flow, velocity = motion.split(2, 1)
        return flow, flow + velocity * self.gap
