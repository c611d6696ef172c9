"""The closed-form parts of `Stage` in numba, for one sample. Names, order and factors follow `stage.py`.

Arrays are (C, h, w) float32, on the stage's cells.
"""

from functools import lru_cache
from typing import NamedTuple

import numba
import numpy as np

from unjello.core.row_timing import NormalizedTiming
from unjello.model.live.config import FEATURE_CHANNELS, MIN_GRADIENT_ENERGY, UNCOVERED_WEIGHT, StageConfig
from unjello.ops.cpu.fast_math import exp, interpolate, sigmoid, softsign, tanh
from unjello.ops.cpu.match import Match

_SIGNED, _MAGNITUDES = slice(0, 22), slice(24, 34)  # channels of the features
_kernel = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
f32 = np.float32


class NormalEquations(NamedTuple):
    system: np.ndarray  # xx, xy, yy; the right-hand sides in x for flow and velocity, then in y
    step: np.ndarray  # the local proposal
    margin: np.ndarray
    residuals: np.ndarray  # three residuals, and the intensity
    changes: np.ndarray
    rows: np.ndarray  # (4, h): time, gap, inverse gap, contrast error
    local: np.ndarray
    camera: np.ndarray
    auxiliary: np.ndarray  # the initial motion, three residuals, and the coverage
    unit: np.float32  # `StageConfig.pixel_px`


def build_equations(
    match: Match,
    local: np.ndarray,
    camera: np.ndarray,
    auxiliary: np.ndarray,
    timing: NormalizedTiming,
    config: StageConfig,
) -> NormalEquations:
    sums, changes, (time, _, gap) = match.sums[0], match.changes[0], timing.get_rows(local.shape[1])
    change_residual, change_energy = changes[2:].mean(2)
    contrast = change_residual / (change_energy + 2e-5)
    rows = np.array([time, gap, gap / (gap * gap + 1e-4), contrast / (1 + np.abs(contrast))], f32)
    outputs = sums[:7].copy(), np.empty_like(local), np.empty_like(local[:2])
    equations = NormalEquations(*outputs, sums[7:], changes, rows, local, camera, auxiliary, f32(config.pixel_px))
    _solve_cells(equations, f32(1 / config.cell_px))
    return equations


def build_features(equations: NormalEquations, gains: np.ndarray, timing: NormalizedTiming) -> np.ndarray:
    """`gains` is `Match.gains`."""
    features = np.empty((FEATURE_CHANNELS, *equations.local.shape[1:]), f32)
    _fill_features(equations, gains.reshape(2, features.shape[1], -1).mean(2), f32(timing.exposure), features)
    magnitudes = features[_MAGNITUDES]
    np.log(magnitudes, out=magnitudes)
    _compress_features(features[_SIGNED].reshape(-1), magnitudes.reshape(-1))
    return features


def update_motion(
    equations: NormalEquations, output: np.ndarray, damping: float, sigma_rows: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the next local and camera motion, given the trunk's `output`."""
    basis, pairs, window = _make_row_fit_matrices(*output.shape[1:], sigma_rows)
    moments = window @ (_weight_terms(equations, output) @ pairs)
    camera = equations.camera + _solve_rows(moments, damping) @ basis
    return _apply_local_step(equations, output, camera), camera


@lru_cache(maxsize=16)
def _make_row_fit_matrices(height: int, width: int, sigma_rows: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (3, w) basis along a row, its (w, 9) products, and the (h, h) window over rows."""
    x = (np.arange(width, dtype=f32) * 2 + 1) / width - 1
    basis = np.array([np.ones_like(x), x * 1.73, x * x * 3.35 - 1.12])
    rows = np.arange(height, dtype=f32)
    window = np.exp(-np.minimum(0.5 * ((rows[:, None] - rows) / sigma_rows) ** 2, 40))  # no denormal numbers
    return basis, ((basis[:, None] * basis).reshape(9, width) / width).T.copy(), window / window.sum(1, keepdims=True)


@_kernel
def _solve_cells(e: NormalEquations, cells_per_px: np.float32) -> None:
    """Scale the right-hand sides, and fill `e.step` and `e.margin`."""
    system, local, (_, height, width) = e.system, e.local, e.local.shape
    padded, smoothed = np.zeros((7, height + 2, width + 2), f32), np.empty((7, width), f32)
    for y in range(height):
        for channel in range(7):
            values, out, coverage = system[channel, y], padded[channel, y + 1, 1:], e.auxiliary[7, y]
            for x in range(width):
                if channel >= 3:
                    values[x] *= (coverage[x] if channel % 2 else e.rows[2, y]) * e.unit
                out[x] = values[x]
    for y in range(height):
        for channel in range(7):
            above, center, below, out = (
                padded[channel, y],
                padded[channel, y + 1],
                padded[channel, y + 2],
                smoothed[channel],
            )
            for x in range(width):
                left, right = (
                    above[x] + f32(2) * center[x] + below[x],
                    above[x + 2] + f32(2) * center[x + 2] + below[x + 2],
                )
                out[x] = (left + right + f32(2) * (above[x + 1] + f32(2) * center[x + 1] + below[x + 1])) * f32(1 / 16)
        for x in range(width):
            damping = (smoothed[0, x] + smoothed[2, x]) * f32(0.03) + f32(MIN_GRADIENT_ENERGY)
            xx, xy, yy = smoothed[0, x] + damping, smoothed[1, x], smoothed[2, x] + damping
            inverse = f32(1) / (xx * yy - xy * xy)
            for field in range(2):
                rhs_x, rhs_y = smoothed[3 + field, x], smoothed[5 + field, x]
                e.step[2 * field, y, x], e.step[2 * field + 1, y, x] = (
                    (yy * rhs_x - xy * rhs_y) * inverse,
                    (xx * rhs_y - xy * rhs_x) * inverse,
                )
                gap = e.rows[1, y] * f32(field)
                u = (local[0, y, x] + local[2, y, x] * gap) * cells_per_px + f32(x + 0.5)
                v = (local[1, y, x] + local[3, y, x] * gap) * cells_per_px + f32(y + 0.5)
                e.margin[field, y, x] = min(min(u, f32(width) - u), min(v, f32(height) - v))


@_kernel
def _fill_features(e: NormalEquations, gains: np.ndarray, exposure: np.float32, features: np.ndarray) -> None:
    """The signed features and the magnitudes are left for `_compress_features`, the latter with their floor added."""
    (_, height, width), floor = features.shape, f32(0.003)
    per_unit, motion_scale, texture = f32(1) / e.unit, f32(2) / (f32(2) + e.unit), np.empty(width, f32)
    for y in range(height):
        time, gap, inverse_gap, contrast_error = e.rows[0, y], e.rows[1, y], e.rows[2, y], e.rows[3, y]
        for x in range(width):
            texture[x] = e.system[0, y, x] + e.system[2, y, x] + f32(MIN_GRADIENT_ENERGY)
        for c in range(4):
            for x in range(width):
                features[c, y, x] = e.step[c, y, x] * (f32(2) * per_unit)
            for x in range(width):
                features[4 + c, y, x] = (e.local[c, y, x] - e.camera[c, y, x]) * per_unit
            for x in range(width):
                features[8 + c, y, x] = e.system[3 + c, y, x] * per_unit / texture[x]
            for x in range(width):
                features[14 + c, y, x] = (e.auxiliary[c, y, x] - e.local[c, y, x]) * motion_scale
        for c in range(2):
            for x in range(width):
                features[12 + c, y, x] = e.margin[c, y, x]
            for x in range(width):
                features[18 + c, y, x] = (e.local[c, y, x] - e.local[2 + c, y, x] * time) * motion_scale
            for x in range(width):
                features[20 + c, y, x] = e.local[2 + c, y, x] * (motion_scale * f32(0.25))
            for x in range(width):
                features[22 + c, y, x] = f32(2) * e.system[c, y, x] / texture[x]
            for x in range(width):
                features[24 + c, y, x] = np.sqrt(e.changes[3, y, x] if c else texture[x]) + floor
            for x in range(width):
                features[29 + c, y, x] = (abs(features[4 + 2 * c, y, x]) + abs(features[5 + 2 * c, y, x])) * f32(
                    0.05
                ) + floor
        for c in range(3):
            for x in range(width):
                features[26 + c, y, x] = e.residuals[c, y, x] + floor
            for x in range(width):
                features[31 + c, y, x] = e.auxiliary[4 + c, y, x] + floor
        for x in range(width):
            features[34, y, x], features[43, y, x] = e.auxiliary[7, y, x], e.residuals[3, y, x] * f32(2) - f32(1)
        per_row = time * 2, abs(time) * 2, gap * 1, time * inverse_gap * 2, exposure * 4
        for c, value in enumerate((*per_row, (gains[0, y] - 1) * 8, (gains[1, y] - 1) * 8, contrast_error * 5)):
            features[35 + c, y] = value


@_kernel
def _compress_features(signed: np.ndarray, log_magnitudes: np.ndarray) -> None:
    for i in range(len(signed)):
        signed[i] = softsign(signed[i]) * f32(2)
    for i in range(len(log_magnitudes)):
        log_magnitudes[i] = log_magnitudes[i] * f32(0.8) + f32(3)


@_kernel
def _weight_terms(e: NormalEquations, output: np.ndarray) -> np.ndarray:
    """Return (2, 5, h, w): the terms of `fit_rows`, for the flow and for the velocity."""
    _, height, width = output.shape
    terms, weights = np.empty((2, 5, height, width), f32), np.empty(width, f32)
    for field in range(2):
        for y in range(height):
            logits = output[8 + field, y]
            for x in range(width):
                weights[x] = exp(tanh(logits[x] * f32(0.25)) * f32(6))
            for x in range(width):
                xx, xy, yy, coverage = e.system[0, y, x], e.system[1, y, x], e.system[2, y, x], e.auxiliary[7, y, x]
                has_data = (
                    e.rows[1, y] * e.rows[2, y] if field else interpolate(f32(UNCOVERED_WEIGHT), f32(1), coverage)
                )
                variance = e.residuals[2 * field, y, x] ** 2 * f32(2) + xx + yy + f32(MIN_GRADIENT_ENERGY + 2e-4)
                weight = weights[x] * min(max(e.margin[field, y, x] + f32(0.5), f32(0)), f32(1)) * has_data / variance
                error = e.rows[3, y] * (output[6, y, x] * f32(2) + f32(0.5)) + output[7, y, x] * f32(0.5)
                error *= coverage * e.unit * f32(1 - field)
                dx = e.local[2 * field, y, x] - e.camera[2 * field, y, x]
                dy = e.local[2 * field + 1, y, x] - e.camera[2 * field + 1, y, x]
                rhs_x = e.system[3 + field, y, x] - error * e.changes[0, y, x] + xx * dx + xy * dy
                rhs_y = e.system[5 + field, y, x] - error * e.changes[1, y, x] + xy * dx + yy * dy
                for index, term in enumerate((xx, xy, yy, rhs_x, rhs_y)):
                    terms[field, index, y, x] = term * weight
    return terms


@_kernel
def _solve_rows(moments: np.ndarray, damping: float) -> np.ndarray:
    """From (2, 5, h, 9) moments, return (4, h, 3): each row's parabola for each channel of the motion."""
    coefficients, system = np.empty((4, moments.shape[2], 3), f32), np.empty((6, 7))
    for field in range(2):
        for y in range(moments.shape[2]):
            for i in range(6):
                for j in range(6):
                    system[i, j] = moments[field, i // 3 + j // 3, y, 3 * (i % 3) + j % 3]
                system[i, 6], system[i, i] = moments[field, 3 + i // 3, y, i % 3], system[i, i] * 1.002 + damping
            for i in range(6):  # Gauss-Jordan elimination
                for other in range(6):
                    factor = system[other, i] / system[i, i] * (other != i)
                    for j in range(7):
                        system[other, j] -= factor * system[i, j]
            for i in range(6):
                coefficients[2 * field + i // 3, y, i % 3] = system[i, 6] / system[i, i]
    return coefficients


@_kernel
def _apply_local_step(e: NormalEquations, output: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """Also move the result toward the initial motion, the camera's, and a constant velocity."""
    (_, height, width), max_step = output.shape, f32(8) * e.unit
    local, gates = np.empty_like(camera), np.empty((5, width), f32)
    flow_to_camera, velocity_to_camera, to_linear, flow_to_initial, velocity_to_initial = (
        gates[0],
        gates[1],
        gates[2],
        gates[3],
        gates[4],
    )
    for y in range(height):
        for index in range(5):
            for x in range(width):
                gates[index, x] = sigmoid(output[10 + index, y, x] * f32(3))
        time = e.rows[0, y]
        for f in range(2):  # the flow's channel; the velocity's is two further
            v = f + 2
            for x in range(width):
                flow_change = softsign(e.step[f, y, x] / max_step) * max_step * (output[4, y, x] + f32(0.4))
                velocity_change = softsign(e.step[v, y, x] / max_step) * max_step * (output[5, y, x] + f32(0.8))
                velocity_change += output[v, y, x] * e.unit
                flow = e.local[f, y, x] + flow_change + output[f, y, x] * e.unit + velocity_change * time * f32(0.25)
                flow = interpolate(flow, e.auxiliary[f, y, x], flow_to_initial[x] ** 2 * f32(0.8))
                velocity = interpolate(
                    e.local[v, y, x] + velocity_change, e.auxiliary[v, y, x], velocity_to_initial[x] ** 2 * f32(0.8)
                )
                local[v, y, x] = velocity = interpolate(velocity, camera[v, y, x], velocity_to_camera[x])
                local[f, y, x] = interpolate(
                    interpolate(flow, camera[f, y, x], flow_to_camera[x]), velocity * time, to_linear[x] ** 2
                )
    return local
