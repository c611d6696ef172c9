"""Fits the alignment and the epipole jointly to correspondences at unknown depths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from unjello.calibration.estimate import CORNERS, GEOMETRY, pack_alignment, unpack_alignment
from unjello.calibration.parallax import Correspondences
from unjello.core.alignment import Alignment, get_corner_pixels
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.rig import Epipole, compute_epipolar_directions, normalize_positions
from unjello.estimation.epipolar import decompose_offsets, fit_epipole, has_parallax, orient_epipole

MIN_CORRESPONDENCE_COUNT = 40
_LENS = slice(CORNERS.stop, GEOMETRY.stop)
_LENS_SIGMAS = np.array([0.3, 0.01, 0.03, 0.03])  # priors on k1, k2 and the lens center
_ELEVATION_SIGMA = 0.5  # prior on the baseline's angle to the image plane, in radians
_INDEPENDENT_COUNT = 300  # neighboring correspondences have correlated errors, so more count as only this many
_ALONG_WEIGHT = 0.02
_MIN_OFF_PLANE_FRACTION = 0.05
_MAX_SLANT_PENALTY = 2.5
_DEVIATION_COUNT = 12


class StereoGeometry(NamedTuple):
    alignment: Alignment
    epipole: Epipole
    deviations: np.ndarray  # (N, 12): samples of the error in the alignment's parameters


def fit_stereo_geometry(
    matches: Correspondences,
    initial: Alignment,
    sizes: tuple[Size, Size],
    min_parallax_px: float,
    initial_epipole: Epipole | None = None,
) -> StereoGeometry | None:
    """Minimize the distances to the epipolar lines. Return None if one plane explains `matches`."""
    if len(matches.pixels) < MIN_CORRESPONDENCE_COUNT:
        return None
    problem, parameters, width = (
        _Problem(matches, *sizes, pack_alignment(initial)),
        pack_alignment(initial),
        sizes[0][0],
    )
    for noise_px in (min_parallax_px, min_parallax_px / 4):
        parameters = problem.fit_plane(parameters, noise_px).x
    offsets_px = problem.compute_offsets_px(parameters)
    is_off_plane = np.linalg.norm(problem.whiten(offsets_px, min_parallax_px / 3), axis=1) > 3
    if is_off_plane.mean() < _MIN_OFF_PLANE_FRACTION:
        return None

    ex, ey, ez = initial_epipole or fit_epipole(problem.positions, offsets_px / width, min_parallax_px / width)
    azimuths = np.arctan2(ey, ex) + np.pi / 4 * np.arange(1 if initial_epipole else 4)
    starts = (
        np.r_[pack_alignment(initial), azimuth, np.arctan(ez) * (index == 0)] for index, azimuth in enumerate(azimuths)
    )
    results = (
        problem.fit_epipolar(problem.fit_epipolar(start, 2 * min_parallax_px).x, min_parallax_px / 2)
        for start in starts
    )
    result = problem.fit_epipolar(min(results, key=lambda each: each.cost).x, min_parallax_px / 8)
    epipole = orient_epipole(_to_vector(result.x[-2:]))
    parameters = problem.choose_zero_disparity_plane(result.x[GEOMETRY], epipole)
    if not has_parallax(
        epipole, problem.positions, problem.compute_offsets_px(parameters) / width, min_parallax_px / width
    ):
        return None
    noise = np.random.default_rng(0).standard_normal((len(result.jac), _DEVIATION_COUNT))
    return StereoGeometry(unpack_alignment(parameters), epipole, np.linalg.lstsq(result.jac, noise)[0][GEOMETRY].T)


@dataclass
class _Problem:
    """Parameters are the alignment's, followed by the epipole's azimuth and elevation where it is fitted."""

    matches: Correspondences
    frame_size: Size
    event_size: Size
    prior_means: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        return normalize_positions(self.matches.positions, self.frame_size)

    def compute_offsets_px(self, parameters: np.ndarray) -> np.ndarray:
        try:
            aligned = unpack_alignment(parameters[GEOMETRY]).map_to_frame(self.matches.pixels, self.event_size)
        except UnjelloError:  # the optimizer has stepped to a degenerate alignment
            return np.random.default_rng(0).normal(0, self.frame_size[0], self.matches.positions.shape)
        return aligned - self.matches.positions

    def whiten(self, offsets_px: np.ndarray, noise_px: float) -> np.ndarray:
        factors = np.linalg.cholesky(self.matches.covariances + noise_px**2 * np.eye(2))
        x = offsets_px[:, 0] / factors[:, 0, 0]
        return np.column_stack([x, (offsets_px[:, 1] - factors[:, 1, 0] * x) / factors[:, 1, 1]])

    def fit_plane(self, initial: np.ndarray, noise_px: float) -> Any:
        def compute_residuals(parameters: np.ndarray) -> np.ndarray:
            return self._robustify(self.whiten(self.compute_offsets_px(parameters), noise_px).ravel())

        return self._minimize(compute_residuals, initial)

    def fit_epipolar(self, initial: np.ndarray, noise_px: float) -> Any:
        positions, vector = self.positions, _to_vector(initial[-2:])
        normals = np.column_stack([decompose_offsets(vector, positions, axis[None])[1] for axis in np.eye(2)])
        sigmas_px = np.sqrt(np.einsum("ni,nij,nj->n", normals, self.matches.covariances, normals) + noise_px**2)
        moments = np.column_stack([np.ones(len(positions)), positions]).T / len(positions)

        def compute_residuals(parameters: np.ndarray) -> np.ndarray:
            along, across = decompose_offsets(
                _to_vector(parameters[-2:]), positions, self.compute_offsets_px(parameters)
            )
            # The distances across the lines leave the zero-disparity plane free, so the disparities' affine part is
            # constrained to 0. Their weak penalty determines the lens if the epipole lies near its center.
            errors = np.r_[across / sigmas_px, _ALONG_WEIGHT * along]
            return np.r_[self._robustify(errors), 100 * moments @ along, parameters[-1] / _ELEVATION_SIGMA]

        return self._minimize(compute_residuals, initial)

    def choose_zero_disparity_plane(self, parameters: np.ndarray, epipole: Epipole) -> np.ndarray:
        """Return the alignment for a frontal plane at the median depth, which suits other scenes best.

        Non-square pixels mislead the estimate of the slant. That shows as a much wider range of disparities.
        """

        def compute_disparities_px(corners: np.ndarray) -> np.ndarray:
            offsets_px = self.compute_offsets_px(np.r_[corners.ravel(), parameters[_LENS]])
            return decompose_offsets(epipole, self.positions, offsets_px)[0]

        corners = parameters[CORNERS].reshape(4, 2)
        frontal = _remove_slant(corners, epipole, self.frame_size, self.event_size)
        ranges_px = [np.ptp(np.quantile(compute_disparities_px(each), [0.02, 0.98])) for each in (corners, frontal)]
        corners = frontal if ranges_px[1] < _MAX_SLANT_PENALTY * ranges_px[0] else corners
        for _ in range(2):
            corners = _move_plane(corners, epipole, self.frame_size, -np.median(compute_disparities_px(corners)))
        return np.r_[corners.ravel(), parameters[_LENS]]

    def _robustify(self, errors: np.ndarray) -> np.ndarray:
        """Return residuals whose squares are the Cauchy loss, so that the priors stay quadratic."""
        weight = min(_INDEPENDENT_COUNT / len(self.matches.pixels), 1)
        return np.sign(errors) * np.sqrt(weight * 4 * np.log1p(errors**2 / 4))

    def _minimize(self, compute_residuals: Callable[[np.ndarray], np.ndarray], initial: np.ndarray) -> Any:
        def add_priors(parameters: np.ndarray) -> np.ndarray:
            return np.r_[compute_residuals(parameters), (parameters[_LENS] - self.prior_means[_LENS]) / _LENS_SIGMAS]

        return scipy.optimize.least_squares(add_priors, initial, x_scale="jac", ftol=1e-4, max_nfev=20)


def _to_vector(angles: np.ndarray) -> np.ndarray:
    azimuth, elevation = angles
    return np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])


def _move_plane(corners: np.ndarray, epipole: Epipole, frame_size: Size, disparities_px: np.ndarray) -> np.ndarray:
    """Move the corners along their epipolar lines. `disparities_px` must be affine in their positions."""
    column = np.reshape(disparities_px, (-1, 1))
    steps_px = column / (1 + epipole[2] * column / frame_size[0])
    return corners + steps_px * compute_epipolar_directions(epipole, corners, frame_size)


def _remove_slant(corners: np.ndarray, epipole: Epipole, frame_size: Size, event_size: Size) -> np.ndarray:
    """Return the corners for the plane whose homography is closest to a similarity, as a frontal plane's is."""
    (top_x, top_y), (left_x, left_y) = corners[[1, 3]] - corners[0]
    x, y = (get_corner_pixels(event_size) * [np.sign(top_x * left_y - top_y * left_x), 1]).T
    similarity = [np.column_stack(pair).ravel() for pair in ((x, y), (-y, x))] + list(np.tile(np.eye(2), 4))
    positions = normalize_positions(corners, frame_size)
    directions = compute_epipolar_directions(epipole, corners, frame_size)
    slants = [-(positions[:, [axis]] * directions).ravel() for axis in (0, 1)]
    slant = np.linalg.lstsq(np.column_stack(slants + similarity), corners.ravel())[0][:2]
    return _move_plane(corners, epipole, frame_size, positions @ slant)
