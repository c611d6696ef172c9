"""Stereo matching of two rectified images: a cost volume, semi-global aggregation, and sub-pixel refinement."""

import numba
import numpy as np

from unjello.ops.rectification import DISPARITY_CELL_PX

MAX_PIXEL_COST = 15  # so that a cell's cost fits in uint8


@numba.njit(nogil=True, cache=True)
def compute_costs(reference: np.ndarray, target: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Return (h, w, D) int16: each cell's sum of truncated absolute differences, for each shift of `target`.

    Both images are uint8, and `target` has D more columns. `discounts` is int16, with a row for each row of cells and
    a column for each column of `target`; it is subtracted where the shifted cell starts.
    """
    plane_count, side = target.shape[1] - reference.shape[1], DISPARITY_CELL_PX
    costs = np.empty((len(reference) // side, reference.shape[1] // side, plane_count), np.int16)
    sums = np.empty(plane_count, np.uint8)
    for cell_y in range(costs.shape[0]):
        for cell_x in range(costs.shape[1]):
            sums[:] = 0
            for y in range(cell_y * side, (cell_y + 1) * side):
                values, row = reference[y, cell_x * side :], target[y, cell_x * side :]
                a, b, c, d = values[0], values[1], values[2], values[3]
                for i in range(plane_count):
                    pair = np.uint8(_compare(a, row[i]) + _compare(b, row[i + 1]))
                    sums[i] += np.uint8(pair + _compare(c, row[i + 2]) + _compare(d, row[i + 3]))
            cell, discount = costs[cell_y, cell_x], discounts[cell_y, cell_x * side :]
            for i in range(plane_count):
                cell[i] = np.int16(sums[i]) - discount[i]
    return costs


@numba.njit(inline="always")
def _compare(first: np.uint8, second: np.uint8) -> np.uint8:
    return min(np.uint8(max(first, second) - min(first, second)), np.uint8(MAX_PIXEL_COST))


@numba.njit(nogil=True, cache=True)
def aggregate_costs(
    costs: np.ndarray,
    prior: np.ndarray,
    prior_slopes: np.ndarray,
    max_prior_cost: int,
    step_penalty: int,
    jump_penalty: int,
) -> np.ndarray:
    """Return (h, w, D) int16: the sum of the best paths' costs from the four sides (Hirschmueller, 2008).

    Each cell first gains `prior_slopes` per plane of distance from its `prior` plane, up to `max_prior_cost` planes.
    """
    i16, (height, width, plane_count) = np.int16, costs.shape
    unary, total = np.empty(costs.shape, i16), np.zeros(costs.shape, i16)
    for y in range(height):
        for x in range(width):
            cost, out, plane, slope = costs[y, x], unary[y, x], i16(prior[y, x]), i16(prior_slopes[y, x])
            for i in range(plane_count):
                out[i] = i16(cost[i]) + i16(min(i16(abs(i16(i16(i) - plane))), i16(max_prior_cost)) * slope)
    for is_reversed in (False, True):
        # The last path is the row's. Each has a sentinel at both ends, and two buffers that alternate.
        paths, minima = np.zeros((2, width + 1, plane_count + 2), i16), np.zeros(width + 1, i16)
        paths[:, :, 0] = paths[:, :, -1] = 8000
        for j in range(height):
            y = height - 1 - j if is_reversed else j
            paths[0, width, 1:-1] = minima[width] = 0
            for k in range(width):
                x = width - 1 - k if is_reversed else k
                for path, parity in ((x, j & 1), (width, k & 1)):
                    minima[path] = _extend_path(
                        paths[parity, path],
                        paths[1 - parity, path],
                        minima[path],
                        unary[y, x],
                        total[y, x],
                        i16(step_penalty),
                        i16(jump_penalty),
                    )
    return total


@numba.njit(inline="always")
def _extend_path(
    old: np.ndarray,
    new: np.ndarray,
    minimum: np.int16,
    cost: np.ndarray,
    total: np.ndarray,
    step: np.int16,
    jump: np.int16,
) -> np.int16:
    i16 = np.int16
    limit, lowest = i16(minimum + jump), i16(8000)
    for i in range(len(cost)):
        value = i16(cost[i] + min(min(old[i + 1], limit), i16(min(old[i], old[i + 2]) + step)) - minimum)
        new[i + 1], lowest = value, min(lowest, value)
        total[i] += value
    return lowest


@numba.njit(nogil=True, cache=True)
def select_planes(total: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return (3, h, w) float32: each cell's best plane, its aggregated cost, and its cost's margin under the mean."""
    height, width, plane_count = total.shape
    result = np.empty((3, height, width), np.float32)
    for y in range(height):
        for x in range(width):
            aggregated, cost, best, cost_sum = total[y, x], costs[y, x], np.int32(2**30), np.int32(0)
            for i in range(plane_count):
                best = min(best, np.int32(np.int32(aggregated[i]) * np.int32(1024) + np.int32(i)))
                cost_sum = np.int32(cost_sum + cost[i])
            result[0, y, x], result[1, y, x] = best & 1023, best >> 10
            result[2, y, x] = cost_sum / plane_count - cost[best & 1023]
    return result


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def compute_normal_equations(reference: np.ndarray, target: np.ndarray, planes: np.ndarray, noise: float) -> np.ndarray:
    """Return (2, h, w): each cell's robustly weighted Lucas-Kanade sums for a shift along the row; Hessian first.

    The images are float32, and `target` is sampled `planes` columns to the right.
    """
    f32, (height, width) = np.float32, planes.shape
    result, last = np.zeros((2, height, width), f32), f32(target.shape[1] - DISPARITY_CELL_PX - 2)
    for row in range(height):
        for column in range(width):
            left = column * DISPARITY_CELL_PX
            position = min(max(f32(left) + planes[row, column], f32(1)), last)
            start = np.uint64(position)
            fraction, hessian, rhs, energy = position - f32(start), f32(0), f32(0), f32(0)
            for y in range(row * DISPARITY_CELL_PX, (row + 1) * DISPARITY_CELL_PX):
                for i in range(DISPARITY_CELL_PX):
                    x = np.uint64(start + np.uint64(i))
                    a, b, c, d = (
                        target[y, x - np.uint64(1)],
                        target[y, x],
                        target[y, x + np.uint64(1)],
                        target[y, x + np.uint64(2)],
                    )
                    residual = reference[y, np.uint64(left + i)] - b - (c - b) * fraction
                    slope = (c - a + (d - b - c + a) * fraction) * f32(0.5)
                    hessian, rhs, energy = hessian + slope * slope, rhs + slope * residual, energy + residual * residual
            weight = f32(1) / (f32(noise) + energy)
            result[0, row, column], result[1, row, column] = hessian * weight, rhs * weight
    return result


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def solve_within_surfaces(
    planes: np.ndarray, equations: np.ndarray, radius: int, tolerance: float, damping: float
) -> np.ndarray:
    """Return each cell's plane from the normal equations of the cells within `radius` that lie on the same surface.

    A cell's weight falls to zero as its plane differs by `tolerance`, so depth edges stay sharp.
    """
    f32, (height, width) = np.float32, planes.shape
    weights = equations[0] + f32(damping)
    moments = weights * planes + equations[1]
    numerator, denominator = np.zeros((height, width), f32), np.zeros((height, width), f32)
    for y in range(height):
        for other in range(max(y - radius, 0), min(y + radius + 1, height)):
            for dx in range(-radius, radius + 1):
                start, end = max(-dx, 0), min(width - dx, width)
                own, theirs = planes[y, start:end], planes[other, start + dx : end + dx]
                weight, moment = weights[other, start + dx : end + dx], moments[other, start + dx : end + dx]
                top, bottom = numerator[y, start:end], denominator[y, start:end]
                for x in range(end - start):
                    similarity = max(f32(1) - ((own[x] - theirs[x]) * f32(1 / tolerance)) ** 2, f32(0))
                    top[x] += similarity * moment[x]
                    bottom[x] += similarity * weight[x]
    return numerator / denominator


@numba.njit(nogil=True, cache=True)
def find_occlusions(planes: np.ndarray, costs: np.ndarray, plane_count: int) -> np.ndarray:
    """Return (h, w) float32: 1 where a cell of another surface matches the same part of the target at a lower cost."""
    height, width = planes.shape
    result = np.zeros((height, width), np.float32)
    for y in range(height):
        owners = np.full(width + plane_count // DISPARITY_CELL_PX + 2, -1)
        targets = np.arange(width) + (planes[y] / DISPARITY_CELL_PX + 0.5).astype(np.int64)
        for x in range(width):
            if owners[targets[x]] < 0 or costs[y, x] < costs[y, owners[targets[x]]]:
                owners[targets[x]] = x
        for x in range(width):
            result[y, x] = abs(owners[targets[x]] - x) > 1
    return result
