"""The live network's convolutions. Features are (h, w, C) float32, where C is a multiple of VECTOR_LENGTH.

3x3 layers use Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which needs a quarter of the multiplications. ONNX Runtime
and torch convolve directly at these sizes.
"""

from math import prod
from typing import Any

import numba
import numpy as np

from unjello.ops.cpu.upsampling import find_sources
from unjello.ops.cpu.vectors import VECTOR_LENGTH, load, load_repeated, make_zeros, maximum, store

NEGATIVE_SLOPE = 0.1  # with a plain ReLU, many of so few channels stop firing in training
_BLOCK = 6  # vectors that are accumulated at once; with AVX2 they take 12 of the 16 registers
_TILE_PX, _PATCH_PX = 4, 6  # the output and the input of one Winograd tile
_POINT_COUNT = _PATCH_PX * _PATCH_PX
_ALIGNMENT_BYTES = 64
_KERNEL_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_jit = numba.njit(nogil=True, cache=True)
_inline = numba.njit(forceinline=True)


class InputProjection:
    """A 1x1 convolution, or a 4x4 one of stride 2, from (C, h, w) planes; then the activation."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self._stride = max(weight.shape[2] // 2, 1)
        self._taps = np.indices(weight.shape[1:]).reshape(3, -1)
        self._weight, self._bias = _pack_weight(weight.reshape(len(weight), -1)), bias

    def apply(self, planes: np.ndarray, addend: np.ndarray | None) -> np.ndarray:
        """For stride 2, `planes` include a border of one zero. `addend` is resized bilinearly, and added last."""
        (_, height, width), border = planes.shape, 2 * (self._stride - 1)
        output = _allocate_aligned(
            ((height - border) // self._stride, (width - border) // self._stride, len(self._bias))
        )
        offsets = np.array([height * width, width, 1]) @ self._taps
        _project(planes, offsets, self._stride, self._weight, self._bias, output)
        if addend is not None:
            _add_resized(addend, output)
        return output


class ResidualConvolution:
    """x + activation(convolution(x)), with a 3x3 kernel and a border of zeros."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray, dilation: int) -> None:
        points = np.einsum("iy,oayx,jx->ijoa", _KERNEL_TRANSFORM, weight, _KERNEL_TRANSFORM, optimize=True)
        self._weight, self._bias, self._dilation = _pack_weight(points), bias, dilation

    def apply(self, features: np.ndarray) -> np.ndarray:
        output = _allocate_aligned(features.shape)
        # One unused vector per point keeps the points from sharing cache sets.
        scratch = _allocate_aligned((2, _POINT_COUNT, _BLOCK * features.shape[2] + VECTOR_LENGTH))
        _convolve(features, self._weight, self._bias, self._dilation, scratch[0], scratch[1], output)
        return output


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """A vector that straddles two cache lines loads at half the speed."""
    return _allocate_flat(prod(shape)).reshape(shape)


@numba.njit(cache=True)
def _allocate_flat(count: int) -> np.ndarray:
    buffer = np.empty(count + _ALIGNMENT_BYTES // 4, np.float32)
    start = -np.int64(buffer.ctypes.data) % _ALIGNMENT_BYTES // 4
    return buffer[start : start + count]


def _pack_weight(weight: np.ndarray) -> np.ndarray:
    """From (..., outputs, inputs) to (..., outputs / VECTOR_LENGTH, inputs, VECTOR_LENGTH)."""
    blocks = weight.reshape(*weight.shape[:-2], -1, VECTOR_LENGTH, weight.shape[-1]).swapaxes(-1, -2)
    packed = _allocate_aligned(blocks.shape)
    packed[:] = blocks
    return packed


@_inline
def _activate(x: Any) -> Any:
    return maximum(x, x * NEGATIVE_SLOPE)


@_inline
def _accumulate_block(sums: Any, values: np.ndarray, index: int, step: int, weight: Any) -> Any:
    """Add `weight` times each of _BLOCK values, which are `step` apart."""
    return (
        sums[0] + load_repeated(values, index) * weight,
        sums[1] + load_repeated(values, index + step) * weight,
        sums[2] + load_repeated(values, index + 2 * step) * weight,
        sums[3] + load_repeated(values, index + 3 * step) * weight,
        sums[4] + load_repeated(values, index + 4 * step) * weight,
        sums[5] + load_repeated(values, index + 5 * step) * weight,
    )


@_inline
def _store_six(array: np.ndarray, index: int, step: int, vectors: Any) -> None:
    store(array, index, vectors[0])
    store(array, index + step, vectors[1])
    store(array, index + 2 * step, vectors[2])
    store(array, index + 3 * step, vectors[3])
    store(array, index + 4 * step, vectors[4])
    store(array, index + 5 * step, vectors[5])


@_inline
def _load_six(array: np.ndarray, index: int, step: int) -> Any:
    first = load(array, index), load(array, index + step), load(array, index + 2 * step)
    return (*first, load(array, index + 3 * step), load(array, index + 4 * step), load(array, index + 5 * step))


@_jit
def _project(
    planes: np.ndarray, offsets: np.ndarray, stride: int, weight: np.ndarray, bias: np.ndarray, output: np.ndarray
) -> None:
    """`offsets` are the flat indices of the first output pixel's inputs."""
    height, width, channels = output.shape
    for y in range(height):
        x = 0
        while x < width:
            count = _BLOCK if width >= _BLOCK else 1  # in a narrower image, the whole block is one pixel
            x, step = min(x, width - count), count // _BLOCK  # the last block of a row overlaps the one before
            start = (y * planes.shape[2] + x) * stride
            for first in range(0, channels, VECTOR_LENGTH):
                initial = load(bias, first)
                s = initial, initial, initial, initial, initial, initial
                for k in range(len(offsets)):
                    tap = load(weight, first * len(offsets) + k * VECTOR_LENGTH)
                    s = _accumulate_block(s, planes, start + offsets[k], step * stride, tap)
                s = _activate(s[0]), _activate(s[1]), _activate(s[2]), _activate(s[3]), _activate(s[4]), _activate(s[5])
                _store_six(output, (y * width + x) * channels + first, step * channels, s)
            x += count


@_jit
def _add_resized(source: np.ndarray, output: np.ndarray) -> None:
    (height, width, channels), (source_height, source_width, _) = output.shape, source.shape
    columns = [find_sources(x, width, source_width) for x in range(width)]
    row_length = source_width * channels
    row = np.empty(row_length, np.float32)
    for y in range(height):
        above, below, weight = find_sources(y, height, source_height)
        for index in range(0, row_length, VECTOR_LENGTH):
            upper = load(source, above * row_length + index)
            store(row, index, upper + (load(source, below * row_length + index) - upper) * weight)
        for x, (left, right, weight) in enumerate(columns):
            for first in range(0, channels, VECTOR_LENGTH):
                index, value = (y * width + x) * channels + first, load(row, left * channels + first)
                store(
                    output, index, load(output, index) + value + (load(row, right * channels + first) - value) * weight
                )


@_inline
def _transform_input(d: Any) -> Any:
    a, b, c, e = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], d[3] - d[1]
    return (d[0] - d[2]) * 4 + c, a + b, a - b, c + e * 2, c - e * 2, d[5] - d[3] - e * 4


@_inline
def _transform_output(m: Any) -> Any:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + a + c, b + d * 2, a + c * 4, b + d * 8 + m[5]


@_inline
def _load_column(features: np.ndarray, top: int, x: int, dilation: int, first: int) -> Any:
    """Return six vectors of one patch column, with zeros outside the image."""
    (height, width, channels), zeros = features.shape, make_zeros()
    index, step = (top * width + x) * channels + first, dilation * width * channels
    if not 0 <= x < width:
        return zeros, zeros, zeros, zeros, zeros, zeros
    return (
        load(features, index) if top >= 0 else zeros,
        load(features, index + step),
        load(features, index + 2 * step) if top + 2 * dilation < height else zeros,
        load(features, index + 3 * step) if top + 3 * dilation < height else zeros,
        load(features, index + 4 * step) if top + 4 * dilation < height else zeros,
        load(features, index + 5 * step) if top + 5 * dilation < height else zeros,
    )


@_jit
def _list_tile_origins(height: int, width: int, dilation: int) -> list[tuple[int, int]]:
    """A dilated convolution is an ordinary one on each of `dilation` squared interleaved grids."""
    period = _TILE_PX * dilation
    return [(y, x) for y in range(height) if y % period < dilation for x in range(width) if x % period < dilation]


@_jit
def _convolve(
    features: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    dilation: int,
    inputs: np.ndarray,
    products: np.ndarray,
    output: np.ndarray,
) -> None:
    """`inputs` and `products` hold, for each point of the transform, the channels of _BLOCK tiles."""
    (height, width, channels), point_step = features.shape, inputs.shape[1]
    tiles = _list_tile_origins(height, width, dilation)
    partial, row_step = _allocate_flat(_POINT_COUNT * VECTOR_LENGTH), _PATCH_PX * VECTOR_LENGTH
    inputs[:] = 0  # the last block may have fewer tiles, and denormal garbage is slow
    for first_tile in range(0, len(tiles), _BLOCK):
        tile_count = min(_BLOCK, len(tiles) - first_tile)
        for tile in range(tile_count):
            top, left = tiles[first_tile + tile]
            for first in range(0, channels, VECTOR_LENGTH):
                for j in range(_PATCH_PX):
                    column = _load_column(features, top - dilation, left + (j - 1) * dilation, dilation, first)
                    _store_six(partial, j * VECTOR_LENGTH, row_step, _transform_input(column))
                for i in range(_PATCH_PX):
                    row = _transform_input(_load_six(partial, i * row_step, VECTOR_LENGTH))
                    _store_six(inputs, i * _PATCH_PX * point_step + tile * channels + first, point_step, row)
        for point in range(_POINT_COUNT):
            for first in range(0, channels, VECTOR_LENGTH):
                zeros, weight_start = make_zeros(), (point * channels + first) * channels
                sums = zeros, zeros, zeros, zeros, zeros, zeros
                for k in range(channels):
                    tap = load(weight, weight_start + k * VECTOR_LENGTH)
                    sums = _accumulate_block(sums, inputs, point * point_step + k, channels, tap)
                _store_six(products, point * point_step + first, channels, sums)
        for tile in range(tile_count):
            top, left = tiles[first_tile + tile]
            for first in range(0, channels, VECTOR_LENGTH):
                for j in range(_PATCH_PX):
                    start = j * point_step + tile * channels + first
                    values = _transform_output(_load_six(products, start, _PATCH_PX * point_step))
                    for i in range(_TILE_PX):
                        store(partial, i * row_step + j * VECTOR_LENGTH, values[i])
                for i, y in enumerate(range(top, min(top + _TILE_PX * dilation, height), dilation)):
                    values = _transform_output(_load_six(partial, i * row_step, VECTOR_LENGTH))
                    for j in range(_TILE_PX):
                        if left + j * dilation < width:
                            index = (y * width + left + j * dilation) * channels + first
                            store(output, index, load(features, index) + _activate(values[j] + load(bias, first)))
