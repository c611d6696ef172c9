"""The pixel work of `ops.motion_search` in numba and OpenCV. `ops.torch.patch_matching` is its twin."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import cv2
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from unjello.ops.motion_search import (
    DAMPING,
    DISTANCE_COST,
    MAX_STEP_PX,
    NOISE_VARIANCE,
    OUTSIDE_COST,
    PRIOR_OUTSIDE_COST,
    RELATIVE_DAMPING,
    SWITCH_COST,
    Matches,
)
from unjello.ops.patch_grid import MARGIN_PX, PATCH_PX, PatchGrid, make_search_geometry

_AREA = PATCH_PX * PATCH_PX
_FAST = ["reassoc", "contract", "nsz", "arcp"]  # NaN marks the outside of an image, so not "nnan"
_jit = numba.njit(nogil=True, cache=True, fastmath=set(_FAST), error_model="numpy")
_inline = numba.njit(inline="always", fastmath=set(_FAST), error_model="numpy")


class CpuPatchMatcher:
    def __init__(self, images: np.ndarray, grid: PatchGrid, target_indices: np.ndarray, scale: np.ndarray) -> None:
        level = _add_margin(images)
        self._statistics = _compute_statistics(level, grid.origins, len(scale))
        self._arguments = level, grid.origins, target_indices, scale, self._statistics
        self.variance = self._statistics[..., 0]

    def search_exhaustively(self) -> np.ndarray:
        return _search_exhaustively(*self._arguments)

    def compute_costs(self, candidates: np.ndarray) -> np.ndarray:
        return _compute_costs(*self._arguments, np.ascontiguousarray(candidates))

    def refine(self, candidates: np.ndarray, iteration_count: int) -> Matches:
        motion, cost, visibility = _refine(*self._arguments, np.ascontiguousarray(candidates), iteration_count)
        return Matches(motion, lambda: (cost, visibility))


class CpuMotionKernels:
    xp: Any = np
    get_geometry = staticmethod(make_search_geometry)
    make_matcher = CpuPatchMatcher

    def gather(self, field: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return field.take(indices, -1)

    def filter_median(self, field: np.ndarray, window: np.ndarray) -> np.ndarray:
        return _filter_median(field, window)

    def solve(self, matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        return np.linalg.solve(matrix, rhs)

    def warp(self, image: np.ndarray, flow: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
        return np.array([cv2.remap(plane, flow[0], flow[1], flags, borderMode=cv2.BORDER_REPLICATE) for plane in image])

    def upsample(self, field: np.ndarray) -> np.ndarray:
        return np.array([cv2.resize(plane, None, fx=2, fy=2) for plane in field])

    def downsample(self, image: np.ndarray, factor: int) -> np.ndarray:
        count, height, width = len(image), image.shape[1] // factor, image.shape[2] // factor
        rows = image[:, : height * factor, : width * factor].astype(np.float32, copy=False).reshape(-1, width * factor)
        return cv2.resize(rows, (width, count * height), interpolation=cv2.INTER_AREA).reshape(count, height, width)


def _add_margin(images: np.ndarray) -> np.ndarray:
    count, height, width = images.shape
    level = np.full((count, height + 2 * MARGIN_PX, width + 2 * MARGIN_PX), np.nan, np.float32)
    inner = level[:, MARGIN_PX - 1 : 1 - MARGIN_PX, MARGIN_PX - 1 : 1 - MARGIN_PX]
    inner[:, 1:-1, 1:-1] = images
    inner[:, 0], inner[:, -1] = inner[:, 1], inner[:, -2]
    inner[:, :, 0], inner[:, :, -1] = inner[:, :, 1], inner[:, :, -2]
    return level


class _PatchRows:
    """Emits LLVM code that treats each row of a patch as one vector. numba does not find this form by itself."""

    vector = ir.VectorType(ir.FloatType(), PATCH_PX)

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any) -> None:
        level = context.make_array(array_type)(context, builder, array)
        self._builder, self._data, self._stride = builder, level.data, builder.extract_value(level.shape, 2)
        self.add, self.subtract, self.multiply = map(self._with_flags, (builder.fadd, builder.fsub, builder.fmul))

    def _with_flags(self, operation: Any) -> Callable[[Any, Any], Any]:
        return lambda a, b: operation(a, b, flags=_FAST)

    def load(self, start: Any, row: int, column: int = 0) -> Any:
        builder, integer = self._builder, self._stride.type
        index = builder.add(builder.add(start, builder.mul(self._stride, integer(row))), integer(column))
        return builder.load(builder.bitcast(builder.gep(self._data, [index]), self.vector.as_pointer()), align=4)

    def load_differences(self, start: Any, row: int) -> tuple[Any, Any]:
        """Twice the x and y gradients."""
        return (
            self.subtract(self.load(start, row, 1), self.load(start, row, -1)),
            self.subtract(self.load(start, row + 1), self.load(start, row - 1)),
        )

    def interpolate(self, a: Any, b: Any, fraction: Any) -> Any:
        lanes = self._builder.insert_element(self.vector(None), fraction, ir.IntType(32)(0))
        lanes = self._builder.shuffle_vector(lanes, lanes, ir.VectorType(ir.IntType(32), PATCH_PX)(None))
        return self.add(a, self.multiply(self.subtract(b, a), lanes))

    def compute_means(self, rows: list[list[Any]]) -> list[Any]:
        """`rows` has the same terms for each row of the patch."""
        scalar = ir.FloatType()
        name, function_type = f"llvm.vector.reduce.fadd.v{PATCH_PX}f32", ir.FunctionType(scalar, [scalar, self.vector])
        function = cgutils.get_or_insert_function(self._builder.module, function_type, name)
        totals = (reduce(self.add, terms) for terms in zip(*rows, strict=True))
        sums = (self._builder.call(function, [scalar(0), total], fastmath=_FAST) for total in totals)
        return [self.multiply(total, scalar(1 / _AREA)) for total in sums]


@intrinsic
def _compute_template_moments(typing: Any, level: Any, start: Any) -> Any:
    """The means of v, v^2, x, y, x^2, xy and y^2, for the values v and the central differences x and y of a patch."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        p, rows = _PatchRows(context, builder, level, args[0]), []
        for row in range(PATCH_PX):
            value, (x, y) = p.subtract(p.load(args[1], row), p.vector(128.0)), p.load_differences(args[1], row)
            rows.append([value, p.multiply(value, value), x, y, p.multiply(x, x), p.multiply(x, y), p.multiply(y, y)])
        return context.make_tuple(builder, signature.return_type, p.compute_means(rows))

    return numba.types.UniTuple(numba.float32, 7)(level, start), build


@intrinsic
def _compute_residual_moments(typing: Any, level: Any, template: Any, target: Any, x_weight: Any, y_weight: Any) -> Any:
    """The means of r, r^2, the visibility, and r times the template's central differences. r is 0 outside the image."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        p, rows = _PatchRows(context, builder, level, args[0]), []
        lines = [p.interpolate(p.load(args[2], row), p.load(args[2], row, 1), args[3]) for row in range(PATCH_PX + 1)]
        for row in range(PATCH_PX):
            residual = p.subtract(p.interpolate(lines[row], lines[row + 1], args[4]), p.load(args[1], row))
            is_inside = builder.fcmp_ordered("ord", residual, residual)
            residual, visible = (builder.select(is_inside, value, p.vector(0.0)) for value in (residual, p.vector(1.0)))
            products = (p.multiply(residual, difference) for difference in p.load_differences(args[1], row))
            rows.append([residual, p.multiply(residual, residual), visible, *products])
        return context.make_tuple(builder, signature.return_type, p.compute_means(rows))

    return numba.types.UniTuple(numba.float32, 5)(level, template, target, x_weight, y_weight), build


@_inline
def _get_start(level: np.ndarray, image: int, x: int, y: int) -> int:
    return (image * level.shape[1] + y + MARGIN_PX) * level.shape[2] + x + MARGIN_PX


@_jit
def _compute_statistics(level: np.ndarray, origins: np.ndarray, pair_count: int) -> np.ndarray:
    """(B, N, 6): the variance, the mean central differences, and the xx, xy, yy of the Gauss-Newton step's matrix."""
    statistics = np.empty((pair_count, origins.shape[1], 6), np.float32)
    for pair in range(pair_count):
        for patch in range(origins.shape[1]):
            start = _get_start(level, pair, origins[0, patch], origins[1, patch])
            mean, square, x, y, xx, xy, yy = _compute_template_moments(level, start)  # type: ignore[call-arg, var-annotated]
            xx, xy, yy = (xx - x * x) / 4, (xy - x * y) / 4, (yy - y * y) / 4
            damping = DAMPING + RELATIVE_DAMPING * (xx + yy)
            inverse = 0.5 / ((xx + damping) * (yy + damping) - xy * xy)
            out = statistics[pair, patch]
            out[0], out[1], out[2] = max(square - mean * mean, 0), x, y
            out[3], out[4], out[5] = (yy + damping) * inverse, -xy * inverse, (xx + damping) * inverse
    return statistics


@_inline
def _compare(
    level: np.ndarray,
    template: int,
    image: int,
    x: np.float32,
    y: np.float32,
    variance: np.float32,
    outside_cost: float,
) -> tuple[np.float32, ...]:
    """The cost, visibility, mean residual and gradient products of the patch whose first pixel is at (`x`, `y`)."""
    f32 = np.float32
    low, right, bottom = (
        f32(-MARGIN_PX),
        f32(level.shape[2] - 2 * MARGIN_PX + 1),
        f32(level.shape[1] - 2 * MARGIN_PX + 1),
    )
    x, y = min(x, right) if x > low else low, min(y, bottom) if y > low else low  # NaN lands in the margin too
    left, top = np.floor(x), np.floor(y)
    target = _get_start(level, image, int(left), int(top))
    mean, square, visibility, along_x, along_y = _compute_residual_moments(level, template, target, x - left, y - top)  # type: ignore[call-arg, var-annotated]
    error = square - mean * mean + (f32(1) - visibility) * variance * f32(outside_cost)
    return error / (variance + f32(NOISE_VARIANCE)), visibility, mean, along_x, along_y


@_jit
def _compute_costs(
    level: np.ndarray,
    origins: np.ndarray,
    target_indices: np.ndarray,
    scales: np.ndarray,
    statistics: np.ndarray,
    candidates: np.ndarray,
) -> np.ndarray:
    pair_count, _, candidate_count, patch_count = candidates.shape
    costs = np.empty((pair_count, candidate_count, patch_count), np.float32)
    for pair in range(pair_count):
        for patch in range(patch_count):
            template = _get_start(level, pair, origins[0, patch], origins[1, patch])
            image, scale, variance = target_indices[pair, patch], scales[pair, patch], statistics[pair, patch, 0]
            for index in range(candidate_count):
                x = np.float32(origins[0, patch]) + candidates[pair, 0, index, patch] * scale
                y = np.float32(origins[1, patch]) + candidates[pair, 1, index, patch] * scale
                costs[pair, index, patch] = _compare(level, template, image, x, y, variance, OUTSIDE_COST)[0]
    return costs


@_jit
def _refine(
    level: np.ndarray,
    origins: np.ndarray,
    target_indices: np.ndarray,
    scales: np.ndarray,
    statistics: np.ndarray,
    candidates: np.ndarray,
    iteration_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Patches are the inner loop of each step, so that the processor overlaps their dependency chains."""
    f32, (pair_count, _, candidate_count, patch_count) = np.float32, candidates.shape
    motion = np.empty((pair_count, 2, patch_count), f32)
    costs, visibilities = np.empty((pair_count, patch_count), f32), np.empty((pair_count, patch_count), f32)
    for pair in range(pair_count):
        for index in range(candidate_count):
            for patch in range(patch_count):
                if index and costs[pair, patch] <= f32(SWITCH_COST):
                    continue
                u, v, scale = candidates[pair, 0, index, patch], candidates[pair, 1, index, patch], scales[pair, patch]
                cost = f32(0)
                if candidate_count > 1:
                    template = _get_start(level, pair, origins[0, patch], origins[1, patch])
                    x, y = f32(origins[0, patch]) + u * scale, f32(origins[1, patch]) + v * scale
                    image, outside_cost = target_indices[pair, patch], OUTSIDE_COST if index else PRIOR_OUTSIDE_COST
                    cost = _compare(level, template, image, x, y, statistics[pair, patch, 0], outside_cost)[0]
                cost += f32(SWITCH_COST if index else 0)
                if index == 0 or cost < costs[pair, patch]:
                    costs[pair, patch], motion[pair, 0, patch], motion[pair, 1, patch] = cost, u, v
        for _ in range(iteration_count):
            for patch in range(patch_count):
                scale, s = scales[pair, patch], statistics[pair, patch]
                template = _get_start(level, pair, origins[0, patch], origins[1, patch])
                x = f32(origins[0, patch]) + motion[pair, 0, patch] * scale
                y = f32(origins[1, patch]) + motion[pair, 1, patch] * scale
                costs[pair, patch], visibilities[pair, patch], mean, along_x, along_y = _compare(
                    level, template, target_indices[pair, patch], x, y, s[0], PRIOR_OUTSIDE_COST
                )
                along_x, along_y = along_x - mean * s[1], along_y - mean * s[2]
                limit, inverse_scale = f32(MAX_STEP_PX), f32(1) / scale if scale else f32(0)
                motion[pair, 0, patch] -= min(max(s[3] * along_x + s[4] * along_y, -limit), limit) * inverse_scale
                motion[pair, 1, patch] -= min(max(s[4] * along_x + s[5] * along_y, -limit), limit) * inverse_scale
    return motion, costs, visibilities


@_jit
def _search_exhaustively(
    level: np.ndarray, origins: np.ndarray, target_indices: np.ndarray, scales: np.ndarray, statistics: np.ndarray
) -> np.ndarray:
    f32, height, width = np.float32, level.shape[1] - 2 * MARGIN_PX, level.shape[2] - 2 * MARGIN_PX
    distance_cost = f32(DISTANCE_COST / (height * height + width * width))
    displacements = np.zeros((len(scales), 2, origins.shape[1]), f32)
    for pair in range(len(scales)):
        for patch in range(origins.shape[1]):
            left, top, lowest = origins[0, patch], origins[1, patch], f32(np.inf)
            template = _get_start(level, pair, left, top)
            weight = f32(1) / (statistics[pair, patch, 0] + f32(NOISE_VARIANCE))
            for y in range(height - PATCH_PX + 1):
                for x in range(width - PATCH_PX + 1):
                    cost = f32((x - left) ** 2 + (y - top) ** 2) * distance_cost
                    if cost < lowest:
                        target = _get_start(level, target_indices[pair, patch], x, y)
                        cost += _compute_difference_variance(level, template, target) * weight  # type: ignore[call-arg]
                        if cost < lowest:
                            lowest, displacements[pair, 0, patch], displacements[pair, 1, patch] = (
                                cost,
                                x - left,
                                y - top,
                            )
    return displacements


@intrinsic
def _compute_difference_variance(typing: Any, level: Any, template: Any, target: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        p = _PatchRows(context, builder, level, args[0])
        residuals = [p.subtract(p.load(args[2], row), p.load(args[1], row)) for row in range(PATCH_PX)]
        mean, square = p.compute_means([[residual, p.multiply(residual, residual)] for residual in residuals])
        return p.subtract(square, p.multiply(mean, mean))

    return numba.float32(level, template, target), build


@_inline
def _sort_three(a: np.float32, b: np.float32, c: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    return min(a, b, c), max(min(a, b), min(max(a, b), c)), max(a, b, c)


@numba.njit(nogil=True, cache=True, fastmath=True)
def _filter_median(field: np.ndarray, window: np.ndarray) -> np.ndarray:
    result = np.empty_like(field)
    for pair in range(len(field)):
        for axis in range(2):
            f, w = field[pair, axis], window
            for n in range(len(f)):
                a = _sort_three(f[w[0, n]], f[w[1, n]], f[w[2, n]])
                b = _sort_three(f[w[3, n]], f[w[4, n]], f[w[5, n]])
                c = _sort_three(f[w[6, n]], f[w[7, n]], f[w[8, n]])
                middle = _sort_three(a[1], b[1], c[1])[1]
                result[pair, axis, n] = _sort_three(max(a[0], b[0], c[0]), middle, min(a[2], b[2], c[2]))[1]
    return result
