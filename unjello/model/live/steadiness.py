"""Smooths the live network's flows over time, for numpy arrays and torch tensors."""

from typing import Any

from unjello.ops.motion_fields import make_row_smoother

_MAX_RIPPLE_PX = 0.2  # of the composite fields; a larger departure from the smoothed flow is an independent object


def smooth_flows(xp: Any, flow: Any, neighbor_flow: Any, steadiness: float) -> tuple[Any, Any]:
    """Remove small ripples across the rows from both (..., 2, h, w) flows. `xp` is numpy or torch."""
    ripple = flow - make_row_smoother(xp, flow, steadiness * flow.shape[-2]) @ flow
    ripple = ripple / (1 + (ripple * ripple).sum(-3, keepdims=True) / _MAX_RIPPLE_PX**2)
    return flow - ripple, neighbor_flow - ripple
