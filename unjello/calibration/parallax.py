"""A free two-dimensional offset per block of event samples, which makes the timing fit independent of depth.

As the rig turns, the scene moves across a block, so the depth that the block sees changes. Each block's offset is
therefore affine in scene coordinates: the frame position minus the image's displacement in that frame. That is exact
for a planar surface at any slant. Under circular motion, such an offset can also imitate a timing error, so it may
change only along the epipolar lines once they are known.
"""

from typing import NamedTuple

import numpy as np
import scipy

from unjello.calibration.estimate import Estimate
from unjello.calibration.event_samples import PATCH_SIDE, CumulativeEventGrid
from unjello.calibration.frame_samples import FrameSamples
from unjello.calibration.photometric import InterpolatedPatchModel, Linearization, Parallax, PhotometricModel
from unjello.core.rig import Epipole, compute_epipolar_directions
from unjello.estimation.change_matching import match_changes
from unjello.ops.rectification import MAX_DISPARITY

_SWEEP_TOLERANCE = 1.1  # the current model has six fitted coefficients, and a swept plane only one
_SLOPE_SIGMA = 0.1  # prior on the offset's gradient, in pixels per pixel
_GAIN_SIGMA = 1.0
_ACROSS_OFFSET_SIGMA, _ACROSS_SLOPE_SIGMA = 0.0002, 0.0007  # across epipolar lines: frame widths, and pixels per pixel
_OVERRELAXATION = 1.4  # noise in the Jacobian shortens each step
_MIN_MATCH_CORRELATION = 0.4
_MIN_RELATIVE_R_SQUARED, _STRICT_RELATIVE_R_SQUARED, _MIN_R_SQUARED = 0.5, 0.75, 0.15


class Correspondences(NamedTuple):
    pixels: np.ndarray  # (N, 2): sensor positions
    positions: np.ndarray  # (N, 2): the frame positions of the same scene points
    covariances: np.ndarray  # (N, 2, 2): of `positions`


class BlockDisparities:
    """Offsets are relative to the alignment of `estimate`, which must stay fixed."""

    def __init__(
        self, model: PhotometricModel, estimate: Estimate, epipole: Epipole | None, is_alignment_known: bool
    ) -> None:
        """An `epipole` constrains the offsets' changes to its lines, and with a known alignment the offsets too."""
        pixels, self._block_indices = model.events.pixels, model.events.block_indices
        self._block_count = self._block_indices.max(initial=-1) + 1
        self._pixels = self._sum_blocks(pixels, self._block_indices) / np.bincount(self._block_indices)[:, None]
        self._estimate, self._positions = estimate, estimate.map_to_frame(self._pixels)
        scene_origins = self._positions + model.frames.sample_displacements(self._positions)
        x, y = np.moveaxis(estimate.map_to_frame(pixels) - scene_origins[:, self._block_indices], 2, 0)
        self._basis = np.array([np.ones_like(x), x, y], np.float32)
        self._coefficients = np.zeros((self._block_count, 3, 2))  # the offset, and its gradient along x and y
        self._covariances = np.zeros((self._block_count, 2, 2))
        self._r_squared = np.zeros(self._block_count)
        self._max_step_px, width = model.frames.linear_range_px, estimate.frame_size[0]
        sigmas = np.repeat([MAX_DISPARITY * width, _SLOPE_SIGMA, _SLOPE_SIGMA], 2)
        self._prior = np.tile(np.diag(sigmas**-2), (self._block_count, 1, 1))
        if epipole:
            normals = compute_epipolar_directions(epipole, self._positions, estimate.frame_size)[:, ::-1] * [1, -1]
            weights = np.diag(
                [is_alignment_known * (_ACROSS_OFFSET_SIGMA * width) ** -2, *[_ACROSS_SLOPE_SIGMA**-2] * 2]
            )
            self._prior += np.einsum("ab,ni,nj->naibj", weights, normals, normals).reshape(-1, 6, 6)

    def initialize_by_matching(self, model: PhotometricModel, grid: CumulativeEventGrid, estimate: Estimate) -> None:
        """Search each block's offset exhaustively. Repeating it helps, because a block's row time depends on it."""
        positions = estimate.map_to_frame(grid.pixels)
        offsets_px = self._coefficients[self._block_indices, 0]
        counts = grid.sample(estimate.compute_event_times_us(positions + offsets_px, grid.start_us))[0]
        event_changes, frame_changes = (
            np.diff(values, axis=0).reshape(-1, *grid.shape)
            for values in (counts, model.frames.sample(positions) * model.frames.is_inside(positions))
        )
        max_offset = MAX_DISPARITY * estimate.frame_size[0] / (grid.cell_px * estimate.scale)
        matches = match_changes(event_changes - event_changes.mean(0), frame_changes, max_offset, 2)
        offsets_px = estimate.map_to_frame(self._pixels + matches.offsets * grid.cell_px) - self._positions
        self._coefficients[:] = 0
        self._coefficients[:, 0] = offsets_px * (matches.correlations > _MIN_MATCH_CORRELATION)[:, None]

    def initialize_from(self, coarse: BlockDisparities) -> None:
        """Evaluate the model of the nearest reliable block of `coarse` at each block."""
        reliable = np.flatnonzero(coarse._is_reliable)
        positions = coarse._estimate.map_to_frame(self._pixels)
        nearest = reliable[scipy.spatial.KDTree(coarse._positions[reliable]).query(positions)[1]]
        self._coefficients = coarse._coefficients[nearest]
        distances = positions - coarse._positions[nearest]
        self._coefficients[:, 0] += np.einsum("na,nai->ni", distances, self._coefficients[:, 1:])
        self._coefficients[:, 0] += positions - self._positions

    def reinitialize_by_sweep(self, model: InterpolatedPatchModel, estimate: Estimate, epipole: Epipole) -> None:
        """Move each patch to the best frontal plane along its epipolar line, if that fits better than its model.

        A patch that a depth edge crosses otherwise settles between the two depths.
        """
        if not self._is_reliable.any() or len(estimate.thresholds) != 2:
            return
        events, offsets_px = model.events, self.get_parallax().offsets_px
        times_us = estimate.compute_event_times_us(estimate.map_to_frame(events.pixels) + offsets_px, events.start_us)
        counts = events.pool(np.diff(events.sample(times_us), axis=1), PATCH_SIDE)
        predicted = np.tensordot(np.array(estimate.thresholds, np.float32), counts, 1)
        frames = FrameSamples(model.frames.clip, events.side_px * estimate.scale)

        def compute_errors(positions: np.ndarray) -> np.ndarray:
            return np.square(np.diff(frames.sample(positions), axis=0) - predicted)

        center_offsets_px = np.moveaxis(events.pool(np.moveaxis(offsets_px, 2, 0), PATCH_SIDE), 0, 2)
        errors = compute_errors(self._positions + center_offsets_px)
        variances = np.quantile(errors, 0.4, axis=0).astype(np.float32) + np.float32(1e-5)
        directions = compute_epipolar_directions(epipole, self._positions, estimate.frame_size)
        current_px = (self._coefficients[:, 0] * directions).sum(1)
        current_px = current_px[self._is_reliable] / np.square(directions[self._is_reliable]).sum(1)
        (low_px, high_px), step_px = np.quantile(current_px, [0.01, 0.99]), frames.linear_range_px / 3
        best_costs = np.log1p(errors / variances).sum(0) * _SWEEP_TOLERANCE
        for disparity_px in np.arange(low_px - 3 * step_px, high_px + 3 * step_px, step_px):
            positions = self._positions + disparity_px * directions
            costs = np.log1p(compute_errors(positions) / variances).sum(0)
            is_better, best_costs = costs < best_costs, np.minimum(costs, best_costs)
            self._coefficients[is_better] = 0
            self._coefficients[is_better, 0] = (positions - self._positions)[is_better]

    def get_parallax(self) -> Parallax:
        coefficients = self._coefficients[self._block_indices].astype(np.float32)
        offsets = [sum(term * coefficients[:, b, axis] for b, term in enumerate(self._basis)) for axis in (0, 1)]
        return Parallax(np.stack(offsets, -1), self._basis)

    def eliminate(self, linearization: Linearization) -> Linearization:
        """Update each block by one Gauss-Newton step, and project its columns out of the other columns."""
        # A free gain per block keeps the sensor's uneven response out of the timing: events sample an edge late, so
        # a gain error looks like a delay.
        local = np.concatenate([linearization.position_columns, linearization.gain_columns], 1)
        other, indices = linearization.other_columns, linearization.block_indices
        normals, products = (self._sum_blocks(local @ columns.mT, indices) for columns in (local, other))
        normals[:, :-1, :-1] += self._prior
        normals[:, -1, -1] += _GAIN_SIGMA**-2
        products[:, :-1, 2:3] -= self._prior @ self._coefficients.reshape(-1, 6, 1)
        covariances = np.linalg.inv(normals)
        solutions = covariances @ products
        steps = _OVERRELAXATION * solutions[:, :-1, 2].reshape(-1, 3, 2)
        lengths_px = np.linalg.norm(steps[:, :1], axis=2, keepdims=True)
        self._coefficients += steps * self._max_step_px / np.maximum(lengths_px, self._max_step_px)
        assert linearization.block_r_squared is not None
        self._covariances, self._r_squared = covariances[:, :2, :2], linearization.block_r_squared
        projected = other - solutions.astype(np.float32).mT[indices] @ local
        return linearization._replace(position_columns=np.zeros_like(local[:, :2]), other_columns=projected)

    def get_correspondences(self, is_strict: bool = False) -> Correspondences:
        """Return the reliable blocks' correspondences, at the image's mean position over the clip."""
        values = self._pixels, self._positions + self._coefficients[:, 0], self._covariances
        return Correspondences(*(array[self._select_reliable(is_strict)] for array in values))

    def has_offsets(self, min_offset_px: float) -> bool:
        """Whether more than a tenth of the reliable blocks have an offset above `min_offset_px`."""
        return bool((np.linalg.norm(self._coefficients[self._is_reliable, 0], axis=1) > min_offset_px).mean() > 0.1)

    @property
    def high_r_squared(self) -> float:
        """The explained fraction of the variance in the blocks that no depth edge crosses."""
        return float(np.quantile(self._r_squared, 0.85))

    @property
    def _is_reliable(self) -> np.ndarray:
        return self._select_reliable(is_strict=False)

    def _select_reliable(self, is_strict: bool) -> np.ndarray:
        fraction = _STRICT_RELATIVE_R_SQUARED if is_strict else _MIN_RELATIVE_R_SQUARED
        return self._r_squared > max(fraction * np.quantile(self._r_squared, 0.9), _MIN_R_SQUARED)

    def _sum_blocks(self, values: np.ndarray, block_indices: np.ndarray) -> np.ndarray:
        sums = np.zeros((self._block_count, *values.shape[1:]))
        np.add.at(sums, block_indices, values.astype(float))
        return sums
