"""The channels of an initial motion, which is packed as (..., 6, h/4, w/4) and measured in working pixels."""

from typing import Any, NamedTuple


class EventMotion(NamedTuple):
    """The initial motion of a model that uses events."""

    flow: Any  # from the intensity estimate to the frame
    velocity: Any  # per frame period, from the frames alone
    residuals: Any  # of the flow and of the velocity, as a fraction of white


class FrameMotion(NamedTuple):
    """The initial motion of a frames-only model."""

    acceleration_flow: Any  # what acceleration adds to the flows of a constant velocity
    velocity: Any
    residuals: Any  # against the neighbors of the early and of the late rows


def split_channels(packed: Any) -> list[Any]:
    """Return the three pairs of channels of an array or tensor, as views."""
    return [packed[..., first : first + 2, :, :] for first in (0, 2, 4)]


def make_row_smoother(xp: Any, field: Any, sigma_rows: float) -> Any:
    """Return the (h, h) matrix that fits a local parabola down each column of a (..., h, w) `field`.

    Rows are instants, so it smooths the motion in time. `xp` is numpy or torch.
    """
    rows = xp.arange(field.shape[-2], dtype=field.dtype, device=field.device)
    distance = (rows - rows[:, None]) / sigma_rows
    window = xp.exp(-0.5 * (distance * distance).clip(max=80))  # no denormal numbers
    s0, s1, s2, s3, s4 = ((window * distance**power).sum(1, keepdims=True) for power in range(5))
    a, b, c = s2 * s4 - s3 * s3, s2 * s3 - s1 * s4, s1 * s3 - s2 * s2
    return window * (a + (b + c * distance) * distance) / (a * s0 + b * s1 + c * s2)
