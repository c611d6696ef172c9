"""Gauss-Newton minimization of the photometric residual, with jackknife uncertainties."""

from dataclasses import replace

import numpy as np

from unjello.calibration.estimate import (
    DARK_LATENCY,
    DRIFT,
    GEOMETRY,
    LENS,
    LENS_CENTER,
    OFFSET,
    PARAMETER_COUNT,
    READOUTS,
    Estimate,
)
from unjello.calibration.event_samples import CumulativeEventGrid
from unjello.calibration.parallax import BlockDisparities
from unjello.calibration.photometric import PhotometricModel

_JACKKNIFE_GROUP_COUNT = 6  # of frame pairs, and again of image tiles
_PRIOR_WEIGHTS = np.zeros(PARAMETER_COUNT)  # toward zero, relative to the total squared residual
_PRIOR_WEIGHTS[LENS], _PRIOR_WEIGHTS[LENS_CENTER] = (0.003, 10), 0.5
_PRIOR_SCALE = 0.01  # the priors are Cauchy: they weaken beyond this value
_ANDERSON_DEPTH = 3
_STEP_ATTENUATION = 2  # noise in the Jacobian shortens each step by about this factor


def refine_estimate(
    model: PhotometricModel,
    estimate: Estimate,
    is_free: np.ndarray,
    pool_radius: float,
    max_iterations: int,
    disparities: BlockDisparities | None = None,
) -> Estimate:
    """Optimize the parameters that `is_free` marks. The score is 0 if the optimization diverges.

    `disparities` are updated in place, jointly with the timing. They absorb the geometry, which is then held.
    """
    is_free = is_free.copy()
    is_free[GEOMETRY] &= disparities is None
    iterates, steps = list[np.ndarray](), list[np.ndarray]()
    for _ in range(max_iterations):
        linearization = model.linearize(estimate, pool_radius, disparities.get_parallax() if disparities else None)
        if linearization is None:
            return replace(estimate, score=0)
        if disparities:
            linearization = disparities.eliminate(linearization)
        columns = np.concatenate([linearization.position_columns, linearization.other_columns], 1)
        partitions = _compute_group_normals(estimate, columns, linearization.pixels)
        normal = partitions[0].sum(0)
        iterates.append(estimate.parameters)
        steps.append(_solve_step(normal, estimate.parameters, is_free))
        deviations = np.concatenate([_jackknife(groups, estimate.parameters, is_free) for groups in partitions])
        history = slice(-1 - _ANDERSON_DEPTH, None)
        step = _accelerate_step(np.array(iterates[history]), np.array(steps[history]), normal[:-1, :-1])
        estimate = replace(
            estimate,
            parameters=estimate.parameters + step,
            score=linearization.score,
            thresholds=linearization.thresholds,
            deviations=deviations,
        )
        if not estimate.is_valid:
            return replace(estimate, parameters=iterates[-1], score=0)
        if len(steps) > (5 if disparities else 1) and (np.abs(step) <= 0.5 * deviations.std(0) + 1e-9).all():
            break
    return estimate


def match_and_refine(
    model: PhotometricModel,
    grid: CumulativeEventGrid,
    estimate: Estimate,
    is_free: np.ndarray,
    disparities: BlockDisparities,
) -> Estimate:
    """Alternate between block matching on `grid`, which are the events of `model`, and `refine_estimate`."""
    for max_iterations in (2, 6):
        disparities.initialize_by_matching(model, grid, estimate)
        estimate = refine_estimate(model, estimate, is_free, 0, max_iterations, disparities)
    return estimate


def _compute_group_normals(estimate: Estimate, columns: np.ndarray, pixels: np.ndarray) -> list[np.ndarray]:
    """Return [J r]'[J r] for each jackknife group, in a partition by time and in a partition by image tile."""
    chain = _compute_chain_rule(estimate, pixels, columns.shape[1] - 6)

    def accumulate(products: np.ndarray, selection: slice | np.ndarray) -> np.ndarray:
        flat = chain[selection].reshape(-1, chain.shape[2])
        return flat.T @ (products[selection] @ chain[selection]).reshape(flat.shape)

    count = _JACKKNIFE_GROUP_COUNT
    products = [group @ group.mT for group in np.array_split(columns, min(count, columns.shape[2]), 2)]
    tiles, total = (pixels / estimate.event_size * count).astype(int) @ [1, 2] % count, np.sum(products, 0)
    by_time = [accumulate(group, slice(None)) for group in products]
    by_tile = [accumulate(total, tiles == tile) for tile in range(count)]
    return [_eliminate_thresholds(np.array(normals, float)) for normals in (by_time, by_tile)]


def _compute_chain_rule(estimate: Estimate, pixels: np.ndarray, threshold_count: int) -> np.ndarray:
    """Return (N, 6 + C, PARAMETER_COUNT + 1 + C), which maps each sample's columns to the parameters' columns."""
    positions, delta = estimate.map_to_frame(pixels), 1e-4
    chain = np.zeros((len(pixels), 6 + threshold_count, PARAMETER_COUNT + 1 + threshold_count), np.float32)
    for index in range(GEOMETRY.stop):
        perturbed = estimate.with_parameters(index, estimate.parameters[index] + delta)
        chain[:, :2, index] = (perturbed.map_to_frame(pixels) - positions) / delta if perturbed.is_valid else 0
    chain[:, 2, OFFSET], chain[:, 2, READOUTS] = 1, estimate.compute_readout_fractions(positions)
    chain[:, 3, DRIFT] = chain[:, 4, PARAMETER_COUNT] = chain[:, 5, DARK_LATENCY] = 1
    chain[:, 6:, PARAMETER_COUNT + 1 :] = np.eye(threshold_count)
    return chain


def _eliminate_thresholds(normals: np.ndarray) -> np.ndarray:
    """Take the Schur complement: the thresholds are refitted for any parameters."""
    count = PARAMETER_COUNT
    rows = normals.sum(0)[count + 1 :]
    coupling = np.linalg.solve(rows[:, count + 1 :] + 1e-6 * np.eye(len(rows)), rows[:, :count])
    projection = np.vstack([np.eye(count + 1, count), -coupling])
    reduced = normals[:, : count + 1, : count + 1].copy()
    reduced[:, :count, :count] = projection.T @ normals @ projection
    return reduced


def _jackknife(groups: np.ndarray, parameters: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    steps = np.array([_solve_step(groups.sum(0) - group, parameters, is_free) for group in groups])
    return (steps - steps.mean(0)) * _STEP_ATTENUATION * np.sqrt(len(steps) - 1)


def _accelerate_step(iterates: np.ndarray, steps: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Anderson acceleration: extrapolate from the recent iterates to where the step would vanish."""
    if len(steps) == 1:
        return steps[0]
    iterate_changes, step_changes, step = np.diff(iterates, axis=0), np.diff(steps, axis=0), steps[-1]
    gram = step_changes @ normal @ step_changes.T
    weights = np.linalg.solve(gram + (1e-3 * np.trace(gram) + 1e-12) * np.eye(len(gram)), step_changes @ normal @ step)
    accelerated = step - weights @ (iterate_changes + step_changes)
    is_safe = accelerated @ normal @ step > 0 and accelerated @ normal @ accelerated < 36 * (step @ normal @ step)
    return accelerated if is_safe else step * _STEP_ATTENUATION


def _solve_step(normal: np.ndarray, parameters: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    priors, step = _PRIOR_WEIGHTS * normal[-1, -1] / (1 + (parameters / _PRIOR_SCALE) ** 2), np.zeros(PARAMETER_COUNT)
    matrix = normal[:-1, :-1] + np.diag(priors + 1e-6 * np.diag(normal)[:-1] + 1e-9)
    step[is_free] = np.linalg.solve(matrix[np.ix_(is_free, is_free)], (normal[:-1, -1] - priors * parameters)[is_free])
    return step
