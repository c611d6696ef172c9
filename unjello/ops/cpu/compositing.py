"""Composites the full-size image from a network's fields, on the CPU. `ops.torch.compositing` is its twin.

The fields are small: a flow into the frame and a flow into the neighbor, in their own pixels; a mix; and optionally a
detail field. The mix has four planes: the weights of the two warped images, the weight of the residual from the blend's
luma to the intensity estimate, and an offset. The detail has five. Four weight the Laplacians of the blend's luma and
of the weighted residual, at distances of 1 and 2 pixels, which sharpens or denoises either. The fifth is how far a
change of luma scales the colors instead of adding gray.
"""

from collections.abc import Sequence
from functools import partial

import numba
import numpy as np

from unjello.core.row_timing import NormalizedTiming
from unjello.ops.cpu.bands import process_bands
from unjello.ops.cpu.bicubic import LANES, add_margin, sample_row
from unjello.ops.cpu.upsampling import make_row_upsampler, upsample_row

LUMA_WEIGHTS = (0.114, 0.587, 0.299)  # blue, green, red
DETAIL_CHANNELS, DETAIL_RADIUS_PX = 5, 2
SATURATION_OFFSET = 0.04  # of white; keeps the saturation of dark pixels finite
_LUMA, _RESIDUAL, _OFFSET, _COLORS = range(4)  # the planes of one blended row
_kernel = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")


def composite_image(
    images: Sequence[np.ndarray],
    intensity_estimate: np.ndarray,
    timing: NormalizedTiming,
    white_level: int,
    fields: Sequence[np.ndarray],
) -> np.ndarray:
    """`images` are the frame, and the neighbors of its early and late rows."""
    (height, width), output = intensity_estimate.shape, np.empty_like(images[0])
    flow, neighbor_flow, mix = fields[:3]
    detail = fields[3] if len(fields) > 3 else np.zeros((DETAIL_CHANNELS, 1, 1), np.float32)
    flows = np.concatenate([flow, neighbor_flow])
    flows.reshape(2, 2, -1)[:] *= np.array([[width / flow.shape[2]], [height / flow.shape[1]]], np.float32)
    luma = tuple(map(np.float32, LUMA_WEIGHTS if output.ndim == 3 else [1]))
    padded, is_early = tuple(map(add_margin, images)), timing.get_rows(height).is_early
    arguments = padded, is_early, flows, mix, detail, intensity_estimate, luma, np.float32(white_level)
    process_bands(partial(_composite_rows, *arguments, output.reshape(height, -1)), height)
    return output


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _composite_rows(
    images: tuple[np.ndarray, ...],
    is_early: np.ndarray,
    flows: np.ndarray,
    mixes: np.ndarray,
    details: np.ndarray,
    intensity_estimate: np.ndarray,
    luma: tuple[np.float32, ...],
    white_level: np.float32,
    output: np.ndarray,
    top: int,
    bottom: int,
) -> None:
    """Fill rows `top` to `bottom`. The output lags the blend by DETAIL_RADIUS_PX rows, which wait in a ring buffer."""
    f32, (height, width), radius = np.float32, intensity_estimate.shape, DETAIL_RADIUS_PX
    flow_rows, mix_rows = make_row_upsampler(flows, width), make_row_upsampler(mixes, width)
    detail_rows = make_row_upsampler(details, width)
    frame, neighbor = np.empty(LANES * width, f32), np.empty(LANES * width, f32)
    ring, change = np.empty((2 * radius + 1, _COLORS + len(luma), width + 2 * radius), f32), np.empty(width, f32)
    for y in range(max(top - radius, 0), bottom + radius):
        if y < height:
            flow, mix = upsample_row(flow_rows, y, height), upsample_row(mix_rows, y, height)
            sample_row(images[0], luma, y, flow[0], flow[1], frame)
            sample_row(images[1] if is_early[y] else images[2], luma, y, flow[2], flow[3], neighbor)
            _blend_row(frame, neighbor, mix, intensity_estimate[y], luma, white_level, ring[y % len(ring)])
        if y >= top + radius:
            detail = upsample_row(detail_rows, y - radius, height)
            _filter_row(ring, y - radius, height, detail, change)
            _write_row(ring[(y - radius) % len(ring)], change, detail[4], luma, white_level, output[y - radius])


@_kernel
def _blend_row(
    frame: np.ndarray,
    neighbor: np.ndarray,
    mix: np.ndarray,
    intensity_estimate: np.ndarray,
    luma: tuple[np.float32, ...],
    white_level: np.float32,
    out: np.ndarray,
) -> None:
    """Fill one row of the ring buffer. Its luma and residual repeat their first and last pixel."""
    f32, width, radius = np.float32, len(intensity_estimate), DETAIL_RADIUS_PX
    a, b, lumas, residuals, offsets = mix[0], mix[1], out[_LUMA, radius:], out[_RESIDUAL, radius:], out[_OFFSET]
    for x in range(width):
        for c in range(len(luma)):
            out[_COLORS + c, x] = a[x] * frame[LANES * x + c] + b[x] * neighbor[LANES * x + c]
    for x in range(width):
        total = f32(0)
        for c in range(len(luma)):
            total += luma[c] * out[_COLORS + c, x]
        lumas[x] = total
    for x in range(width):
        residuals[x] = mix[2, x] * (f32(intensity_estimate[x]) * (white_level / f32(255)) - lumas[x])
    for x in range(width):
        offsets[x] = mix[3, x] * white_level + residuals[x]
    for plane in (_LUMA, _RESIDUAL):
        for x in range(radius):
            out[plane, x], out[plane, radius + width + x] = out[plane, radius], out[plane, radius + width - 1]


@_kernel
def _filter_row(ring: np.ndarray, y: int, height: int, detail: np.ndarray, change: np.ndarray) -> None:
    """Fill `change` with the change of luma in row `y`."""
    radius, rows = DETAIL_RADIUS_PX, ring[y % len(ring)]
    for x in range(len(change)):
        change[x] = rows[_OFFSET, x]
    for distance in range(1, radius + 1):
        for plane in (_LUMA, _RESIDUAL):
            above = ring[max(y - distance, 0) % len(ring), plane, radius:]
            below = ring[min(y + distance, height - 1) % len(ring), plane, radius:]
            left, center, right = (
                rows[plane, radius - distance :],
                rows[plane, radius:],
                rows[plane, radius + distance :],
            )
            weights = detail[2 * (distance - 1) + plane]
            for x in range(len(change)):
                change[x] += weights[x] * (center[x] - (left[x] + right[x] + above[x] + below[x]) * np.float32(0.25))


@_kernel
def _write_row(
    rows: np.ndarray,
    change: np.ndarray,
    saturation_gain: np.ndarray,
    luma: tuple[np.float32, ...],
    white_level: np.float32,
    out: np.ndarray,
) -> None:
    f32, lumas = np.float32, rows[_LUMA, DETAIL_RADIUS_PX:]
    for x in range(len(change)):
        gain = change[x] * saturation_gain[x] / (abs(lumas[x]) + f32(SATURATION_OFFSET) * white_level)
        for c in range(len(luma)):
            value = rows[_COLORS + c, x] + (rows[_COLORS + c, x] - lumas[x]) * gain + (change[x] + f32(0.5))
            out[len(luma) * x + c] = np.int32(min(max(value, f32(0)), white_level))
