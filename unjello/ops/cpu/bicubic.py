"""Bicubic sampling of one row of positions. It equals `cv2.remap`, without rounding and in a quarter of the time."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import cv2
import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from unjello.ops.cpu.bands import process_bands

LANES = 4  # floats stored per sample; the first ones are its channels
_MARGIN = 3
_CUBIC_COEFFICIENT = -0.75  # as in OpenCV and torch
_WEIGHT_SUM = 32_760  # of the taps along x, which are int16
_BLOCK_PX = 128  # samples whose weights are computed together


def add_margin(image: np.ndarray, border_type: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    """Return (H, W * channels), with a border so wide that no tap and no vector load leaves it."""
    padded = cv2.copyMakeBorder(image, _MARGIN, _MARGIN + 1, _MARGIN, _MARGIN, border_type)
    return padded.reshape(len(padded), -1)


def remap_pairs(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sample (h, w, 2) int16 at (H, W, 2) float32 [x, y] `positions`. It is zero outside."""
    padded, output = add_margin(image, cv2.BORDER_CONSTANT), np.empty(positions.shape, np.int16)
    process_bands(lambda top, bottom: _remap_rows(padded, positions[top:bottom], output[top:bottom]), len(output))
    return output


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _remap_rows(padded: np.ndarray, positions: np.ndarray, output: np.ndarray) -> None:
    f32, width = np.float32, positions.shape[1]
    dx, dy, samples = np.empty(width, f32), np.empty(width, f32), np.empty(LANES * width, f32)
    for y in range(len(output)):
        points, out = positions[y].reshape(-1), output[y].reshape(-1)
        for x in range(width):
            dx[x], dy[x] = points[2 * x] - f32(np.int32(x)), points[2 * x + 1]
        sample_row(padded, (f32(0), f32(0)), 0, dx, dy, samples)
        for x in range(width):
            for c in range(2):
                out[2 * x + c] = np.int32(min(max(np.rint(samples[LANES * x + c]), f32(-32768)), f32(32767)))


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def sample_row(
    padded: np.ndarray, channels: tuple[np.float32, ...], y: int, dx: np.ndarray, dy: np.ndarray, out: np.ndarray
) -> None:
    """Sample row `y`, moved by `dx` and `dy`, into `out`. `channels` has one entry per channel."""
    f32, i32 = np.float32, np.int32
    width, height = padded.shape[1] // len(channels) - 2 * _MARGIN, len(padded) - 2 * _MARGIN - 1
    starts, x_weights, y_weights = np.empty(_BLOCK_PX, i32), np.empty(2 * _BLOCK_PX, i32), np.empty(4 * _BLOCK_PX, f32)
    for first in range(0, len(dx), _BLOCK_PX):
        block_dx, block_dy, block_out = dx[first : first + _BLOCK_PX], dy[first:], out[LANES * first :]
        for x in range(len(block_dx)):
            u, v = f32(i32(first + x)) + block_dx[x], f32(y) + block_dy[x]
            u, v = min(u, f32(width)) if u > -1 else f32(-1), min(v, f32(height)) if v > -1 else f32(-1)  # also NaN
            left, top = np.floor(u), np.floor(v)
            starts[x] = (i32(top) + _MARGIN - 1) * padded.shape[1] + (i32(left) + _MARGIN - 1) * len(channels)
            a, b, _, d = _compute_weights(u - left, f32(_WEIGHT_SUM))
            first_tap, second_tap, last_tap = i32(np.rint(a)), i32(np.rint(b)), i32(np.rint(d))
            x_weights[x] = first_tap & 0xFFFF | second_tap << 16
            x_weights[x + _BLOCK_PX] = _WEIGHT_SUM - first_tap - second_tap - last_tap & 0xFFFF | last_tap << 16
            for tap, weight in enumerate(_compute_weights(v - top, f32(1 / _WEIGHT_SUM))):
                y_weights[x + tap * _BLOCK_PX] = weight
        for x in range(len(block_dx)):
            _interpolate_sample(padded, channels, np.int64(starts[x]), x_weights, y_weights, block_out, x)  # type: ignore[call-arg]


@numba.njit(inline="always")
def _compute_weights(t: np.float32, total: np.float32) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    a, s = np.float32(_CUBIC_COEFFICIENT) * total, np.float32(1) - t
    near = ((a + total + total) * t - (a + np.float32(3) * total)) * t * t + total
    return a * t * s * s, near, total - near - a * t * s, a * t * t * s


@intrinsic
def _interpolate_sample(
    typing: Any, padded: Any, channels: Any, start: Any, x_weights: Any, y_weights: Any, out: Any, x: Any
) -> Any:
    """One sample, with each row of four pixels as one vector of int16. numba does not find this form by itself.

    Each channel's two left taps are adjacent, and so are its right ones, so that one instruction sums their products.
    """
    bit_count, channel_count = padded.dtype.bitwidth, channels.count
    taps = [
        (2 * pair + tap) * channel_count + lane % channel_count
        for pair in (0, 1)
        for lane in range(LANES)
        for tap in (0, 1)
    ]
    bias = 1 << 15 if padded.dtype == numba.uint16 else 0  # makes uint16 signed
    int16s, int32s = (ir.VectorType(ir.IntType(bits), len(taps)) for bits in (16, 32))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        image, across, down, result = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 3, 4, 5)
        )
        stride, index = builder.extract_value(image.shape, 1), args[6]

        def get_vector_pointer(array: Any, offset: Any, count: int) -> Any:
            pointer = builder.gep(array.data, [offset])
            return builder.bitcast(pointer, ir.VectorType(array.data.type.pointee, count).as_pointer())

        def shuffle(vector: Any, lanes: Sequence[int], other: Any = None) -> Any:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
            return builder.shuffle_vector(vector, vector if other is None else other, mask)

        def load_weight(array: Any, tap: int) -> Any:
            return builder.load(get_vector_pointer(array, builder.add(index, index.type(tap * _BLOCK_PX)), 1), align=4)

        pairs = shuffle(load_weight(across, 0), [0] * LANES + [1] * LANES, load_weight(across, 1))
        weights, terms = builder.sext(builder.bitcast(pairs, int16s), int32s), []
        for row in range(4):
            offset = builder.add(args[2], builder.mul(stride, stride.type(row)))
            pixels = builder.load(
                get_vector_pointer(image, offset, LANES if channel_count == 1 else 4 * LANES), align=1
            )
            if bit_count == 16:
                pixels = builder.xor(shuffle(pixels, taps), int16s(bias))
            else:  # a zero after each byte extends it within the same instruction
                lanes = [lane for tap in taps for lane in (tap, pixels.type.count)]
                pixels = builder.bitcast(shuffle(pixels, lanes, pixels.type(None)), int16s)
            products = builder.mul(builder.sext(pixels, int32s), weights)
            sums = builder.add(*(shuffle(products, range(first, len(taps), 2)) for first in (0, 1)))
            weight = shuffle(load_weight(down, row), [0] * 2 * LANES)
            terms.append(builder.fmul(builder.sitofp(sums, weight.type), weight, flags=["fast"]))
        total = reduce(lambda a, b: builder.fadd(a, b, flags=["fast"]), terms)
        sample = builder.fadd(*(shuffle(total, range(first, first + LANES)) for first in (0, LANES)))
        sample = builder.fadd(sample, sample.type(float(bias))) if bias else sample
        builder.store(sample, get_vector_pointer(result, builder.mul(index, index.type(LANES)), LANES), align=4)

    return numba.void(padded, channels, start, x_weights, y_weights, out, x), build
