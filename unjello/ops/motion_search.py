"""Coarse-to-fine patch search, written once for numpy arrays and torch tensors. `MotionKernels` does the pixel work.

The coarsest level matches every patch against the whole image, and the affine hypothesis with the lowest residual
starts a global motion model. On each level, a patch takes the best of several candidates and refines it by
Gauss-Newton steps. Patches without a reliable match are filled from the model and their neighbors. No shape and no
branch depends on the data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from unjello.ops.patch_grid import PatchGrid, SearchGeometry

# A patch's cost is its residual's variance over the sum of its own variance and NOISE_VARIANCE.
NOISE_VARIANCE = 12.0  # in squared gray levels
OUTSIDE_COST = 0.5  # of the part of a patch that leaves the image
PRIOR_OUTSIDE_COST = 0.1  # the same for the first candidate, which a false match inside the image must not replace
SWITCH_COST = 0.03  # what a candidate must gain over the first one
DISTANCE_COST = 0.3  # in the exhaustive search, per squared image diagonal of displacement
DAMPING = 2.0  # of the Gauss-Newton steps, in squared gray levels per squared pixel
RELATIVE_DAMPING = 0.01  # as a fraction of the patch's squared gradient
MAX_STEP_PX = 1.5
# A repeated structure matches equally well one period away, so an exhaustive match must be far better than the match
# that the global model converges to.
_LOCAL_COST_RATIO, _LOCAL_COST_MARGIN = 2.0, 0.15
_CONFIDENT_COST = 0.35  # the cost at which a match's confidence is halved
_CONFIDENT_VARIANCE = 20.0  # likewise for a patch's variance
_MIN_CONFIDENCE = 0.01
_OUTLIER_PX = 2.0  # the distance from the global model at which a match's weight is halved


class Matches(NamedTuple):
    motion: Any  # (B, 2, N)
    load_quality: Callable[[], tuple[Any, Any]]  # the (B, N) cost, and the fraction of each patch inside the image


class PatchMatcher(Protocol):
    """Compares the patches of B template images with their target images, on one level.

    A motion times the patch's `scale` is its displacement, in pixels of the level.
    """

    variance: Any  # (B, N), of the template patches

    def search_exhaustively(self) -> Any:
        """Return the (B, 2, N) whole-pixel displacement with the lowest cost."""

    def compute_costs(self, candidates: Any) -> Any:
        """Return (B, K, N) for (B, 2, K, N) motions."""

    def refine(self, candidates: Any, iteration_count: int) -> Matches:
        """Take Gauss-Newton steps from the best of the (B, 2, K, N) motions. The cost is that before the last step."""


class MotionKernels(Protocol):
    xp: Any  # numpy or torch

    def get_geometry(self, height: int, width: int, finest_pixel_px: int) -> SearchGeometry: ...

    def make_matcher(self, images: Any, grid: PatchGrid, target_indices: Any, scale: Any) -> PatchMatcher:
        """Template b is image b of the level's (I, h, w) `images`. `target_indices` and `scale` are (B, N)."""

    def gather(self, field: Any, indices: Any) -> Any:
        """Return `field[..., indices]`."""

    def filter_median(self, field: Any, window: Any) -> Any:
        """Return the median of `field[..., window]` over the 9 rows of `window`."""

    def solve(self, matrix: Any, rhs: Any) -> Any:
        """Solve positive definite (B, P, P) systems for (B, P, K)."""

    def warp(self, image: Any, flow: Any) -> Any:
        """Sample (C, h, w) bilinearly at each pixel plus the (2, h, w) `flow`, with a replicated border."""

    def upsample(self, field: Any) -> Any:
        """Return (C, h, w) at twice the size, bilinearly."""

    def downsample(self, image: Any, factor: int) -> Any:
        """Return the float32 means of (C, h, w) over blocks of `factor` x `factor`."""


class Pairing(Protocol):
    def __call__(self, row_positions: Any) -> tuple[Any, Any]:
        """Return the (B, N) target image index and the (B, N) displacement per unit of motion."""


def invert_gap(gap: Any) -> Any:
    """Return 1 / `gap`, or 0 where `gap` is 0."""
    return gap / (gap * gap + 1e-12)


def search_motion(
    kernels: MotionKernels, images: Any, geometry: SearchGeometry, pairing: Pairing, *, is_thorough: bool
) -> tuple[Any, Any]:
    """Return the (B, 2, N) motion on the finest grid, in input pixels, and if `is_thorough` its (B, 1, N) confidence.

    `images` is (I, h, w) float32, of the finest level's size. With `is_thorough`, that level is filled and
    median-filtered like the others, and unfiltered matches are candidates too, which keeps smaller objects.
    """
    xp, levels = kernels.xp, [images]
    for _ in geometry.grids[1:]:
        levels.insert(0, kernels.downsample(levels[0], 2))
    motion = parameters = residual = unfiltered = None
    for grid, level in zip(geometry.grids, levels, strict=True):
        target_indices, scale = pairing(grid.row_positions)
        matcher = kernels.make_matcher(level, grid, target_indices, scale / grid.pixel_px)
        if motion is None:
            nearest = matcher.search_exhaustively() * (invert_gap(scale) * grid.pixel_px)[:, None]
            local = matcher.refine(nearest[:, :, None], 2)
            model = _choose_hypothesis(kernels, geometry, matcher, local.motion)
            near_model = matcher.refine(model[:, :, None], 5)
            is_local = local.load_quality()[0] * _LOCAL_COST_RATIO + _LOCAL_COST_MARGIN < near_model.load_quality()[0]
            motion = xp.where(is_local[:, None], local.motion, near_model.motion)
        else:
            model = _evaluate_model(grid, parameters)
            prior = model + grid.upsample.apply(residual)
            candidates = [prior[:, :, None], model[:, :, None], kernels.gather(motion, grid.parents)]
            if is_thorough:
                candidates.append(kernels.gather(unfiltered, grid.nearest_parent))
            motion = matcher.refine(xp.concatenate(candidates, 2), 2).motion
        matches = matcher.refine(kernels.gather(motion, grid.neighbors), 2)
        motion = unfiltered = matches.motion
        if grid is geometry.grids[-1] and not is_thorough:
            return motion, None
        confidence = _compute_confidence(matches, matcher.variance)
        if grid is not geometry.grids[-1]:
            parameters = _fit_model(kernels, geometry, grid, motion, confidence, model)
            model = _evaluate_model(grid, parameters)
        residual = kernels.filter_median(fill_unreliable(xp, grid, motion - model, confidence), grid.window)
        motion = model + residual
    return motion, confidence


def fill_unreliable(xp: Any, grid: PatchGrid, field: Any, confidence: Any) -> Any:
    """Where `confidence` is near 0, replace (B, 2, N) `field` by its weighted mean nearby, or by 0 far from matches."""
    sums = grid.blur.apply(xp.concatenate([field * confidence, confidence], 1))
    mean = sums[:, :2] / (sums[:, 2:] + _MIN_CONFIDENCE)
    return mean + (field - mean) * (confidence / (confidence + 2 * _MIN_CONFIDENCE))


def _choose_hypothesis(kernels: MotionKernels, geometry: SearchGeometry, matcher: PatchMatcher, motion: Any) -> Any:
    """Return the hypothesis with the lowest cost, where a mismatch costs no more than leaving the image."""
    samples = kernels.gather(motion.reshape(len(motion), -1), geometry.hypothesis_indices)
    fields = (samples.swapaxes(0, 1) @ geometry.hypothesis_weights).reshape(-1, *motion.shape)
    fields = kernels.xp.moveaxis(fields, 0, 2)
    best = matcher.compute_costs(fields).clip(0, OUTSIDE_COST).sum(2).argmin(1)
    # A slice of `best` stays on the device, where indexing with an element would read it.
    return kernels.xp.stack([field[:, best[index : index + 1]][:, 0] for index, field in enumerate(fields)])


def _compute_confidence(matches: Matches, variance: Any) -> Any:
    cost, visibility = matches.load_quality()
    squared_ratio = cost * cost * _CONFIDENT_COST**-2
    texture = variance / (variance + _CONFIDENT_VARIANCE)
    return (visibility * texture / (1 + squared_ratio * squared_ratio))[:, None]


def _evaluate_model(grid: PatchGrid, parameters: Any) -> Any:
    return (parameters[:, :, 0] @ grid.basis.T).reshape(len(parameters), 2, -1)


def _fit_model(
    kernels: MotionKernels, geometry: SearchGeometry, grid: PatchGrid, motion: Any, confidence: Any, model: Any
) -> Any:
    """One step of iteratively reweighted least squares from `model`. Returns (B, P, 1) parameters."""
    error = (motion - model) * (1 / (_OUTLIER_PX * grid.pixel_px))
    weights = confidence / ((1 + (error * error).sum(1)[:, None]) * motion.shape[2])
    weighted = grid.basis.T * kernels.xp.concatenate([weights, weights], 2)
    return kernels.solve(weighted @ grid.basis + geometry.ridge, weighted @ motion.reshape(len(motion), -1, 1))
