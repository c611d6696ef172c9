"""The camera's path within one readout, from frames alone, for numpy arrays and torch tensors.

A row's velocity to a neighbor frame is the path's mean slope over one frame period, starting at that row's time. So the
rows sample the path far more densely than the frames do. Gaussian process regression on them recovers what a parabola
through three frames, or a line through two, leaves out.

Parallax also makes the velocity vary across rows, but alike for both neighbors. With one neighbor, it is told from
acceleration only by the variation along the rows that usually comes with it.
"""

from typing import Any

from unjello.core.row_timing import NormalizedTiming
from unjello.ops.motion_search import MotionKernels, invert_gap
from unjello.ops.patch_grid import SearchGeometry

# The path is a sum of sinusoids. Frequencies are in radians per frame period, and lengths in working pixels.
_FREQUENCY_COUNT, _FREQUENCY_STEP = 14, 0.115  # the frequencies are this step times the squares of 1 to the count
_AMPLITUDE, _CUTOFF_FREQUENCY, _FALLOFF = 0.13, 0.66, 2.66  # of the prior, per unit of speed
_MIN_SPEED = 0.6
_ROLL_AMPLITUDE = 0.07  # of roll and zoom at the image's edge, relative to the translation
_INLIER_PX, _FIT_ITERATIONS, _MAX_DEVIATION_PX = 0.4, 3, 8.0
_NOISE_PX, _NOISE_PER_DEVIATION = 0.032, 0.15  # of one row's velocity
_PARALLAX_PER_SPEED, _PARALLAX_PER_DEVIATION = 0.03, 4.0


def estimate_path_flow(
    kernels: MotionKernels, geometry: SearchGeometry, motion: Any, confidence: Any, timing: NormalizedTiming
) -> Any:
    """Return (2, h/4, w/4): the flow that the path adds to each point's parabola or line.

    `motion` is the (2, 2, N) velocity to both neighbors on the finest grid, and `confidence` is (2, 1, N).
    """
    xp, grid = kernels.xp, geometry.grids[-1]
    (row_count, column_count), gaps = grid.shape, (timing.early_gap, timing.late_gap)
    x, y = grid.basis[:column_count, 2], grid.basis[: row_count * column_count : column_count, 3]
    shapes = (2, 2, *grid.shape), (2, *grid.shape)
    (centers, slopes, curvatures), inlier_fractions, deviations = _fit_rows(
        kernels, x, motion.reshape(shapes[0]), confidence.reshape(shapes[1]) + 1e-4
    )
    # A pan's perspective adds the same multiple of x * x to the horizontal velocity as of x * y to the vertical one.
    perspective = (curvatures[:, 0] * inlier_fractions**2).sum() / (inlier_fractions**2).sum()
    slopes = slopes - xp.stack([y * 0, y * perspective])
    translations = centers - xp.stack([-slopes[:, 1], slopes[:, 0]], 1) * y  # without roll and zoom
    observations = xp.moveaxis(xp.concatenate([translations, slopes], 1), 1, 2).reshape(-1, 4)
    weights = (inlier_fractions**2 / (_NOISE_PX**2 + (deviations * _NOISE_PER_DEVIATION) ** 2)).reshape(-1, 1)
    speed = (((translations**2).sum(1) * inlier_fractions).sum() / inlier_fractions.sum() + _MIN_SPEED**2) ** 0.5
    parallax = speed * _PARALLAX_PER_SPEED + deviations.mean() * _PARALLAX_PER_DEVIATION

    order = xp.arange(1, _FREQUENCY_COUNT + 1, dtype=x.dtype, device=x.device)
    frequencies = order * order * _FREQUENCY_STEP
    amplitudes = (order * 2 * _FREQUENCY_STEP / (1 + (frequencies / _CUTOFF_FREQUENCY) ** _FALLOFF)) ** 0.5
    amplitudes = amplitudes / frequencies * (speed * _AMPLITUDE)

    def compute_changes(times: Any, duration: Any) -> Any:
        """Return (rows, P): how each sinusoid changes over `duration` from the (rows, 1) `times`."""
        middle, chord = (times + duration / 2) * frequencies, xp.sin(duration / 2 * frequencies) * amplitudes * 2
        return xp.concatenate([xp.cos(middle) * chord, xp.sin(middle) * chord], 1)

    times = timing.compute_rows(grid.row_positions[::column_count, None]).time
    nuisance = xp.stack([y, y * y], 1) * parallax
    design = xp.concatenate([xp.concatenate([compute_changes(times, g) * invert_gap(g), nuisance], 1) for g in gaps])
    design = design - (design * weights).sum(0) / weights.sum()  # a constant velocity is free
    observations = observations - (observations * weights).sum(0) / weights.sum()
    weighted, identity = (design * weights).T, xp.eye(design.shape[1], dtype=x.dtype, device=x.device)
    normal, rhs = weighted @ design, weighted @ observations
    systems = xp.stack([normal + identity, normal + identity * _ROLL_AMPLITUDE**-2])
    coefficients = kernels.solve(systems, xp.stack([rhs[:, :2], rhs[:, 2:]]))[:, :-2]

    time, is_early, gap = timing.compute_rows(geometry.cell_positions)
    early, late = (compute_changes(time, g) * invert_gap(g) for g in gaps)
    parabola = xp.where(is_early, early, late) * time - (early - late) * (
        invert_gap(gaps[0] - gaps[1]) * time * (time + gap)
    )
    translation, slope = (((-compute_changes(time, -time) - parabola) @ part).T[:, :, None] for part in coefficients)
    cell_x, cell_y = x @ geometry.to_cells.horizontal, (geometry.to_cells.vertical @ y)[:, None]
    return translation + slope * cell_x + xp.stack([-slope[1], slope[0]]) * cell_y


def _fit_rows(kernels: MotionKernels, x: Any, motion: Any, confidence: Any) -> tuple[Any, Any, Any]:
    """Fit a parabola to each row of (2, 2, rows, columns) `motion`, by iteratively reweighted least squares.

    Return its (3, 2, 2, rows) mean, slope and curvature, and the (2, rows) fraction of inliers and mean deviation.
    """
    xp, weights = kernels.xp, confidence
    basis, values = xp.stack([xp.ones_like(x), x, x * x - (x * x).mean()], 1), xp.moveaxis(motion, 1, 3)
    ridge = xp.eye(3, dtype=x.dtype, device=x.device) * 1e-3
    for _ in range(_FIT_ITERATIONS):
        weighted = basis.T * (weights / weights.mean(2)[:, :, None])[:, :, None]
        systems, rhs = (weighted @ basis + ridge).reshape(-1, 3, 3), (weighted @ values).reshape(-1, 3, 2)
        coefficients = kernels.solve(systems, rhs).reshape(2, -1, 3, 2)
        squared_errors = ((values - basis @ coefficients) ** 2).sum(3)
        weights = confidence / (1 + squared_errors * _INLIER_PX**-2)
    deviations = ((squared_errors**0.5).clip(0, _MAX_DEVIATION_PX) * confidence).sum(2) / confidence.sum(2)
    return xp.moveaxis(coefficients, 2, 0).swapaxes(2, 3), weights.mean(2), deviations
