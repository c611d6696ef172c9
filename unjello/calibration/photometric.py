"""The photometric residual: the change in log intensity between two frames, minus the change that the events report."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from unjello.calibration.estimate import DARK_LATENCY, Estimate
from unjello.calibration.event_samples import EventPatches, EventSamples
from unjello.calibration.frame_samples import FrameSamples, compute_darkness, compute_intensity_weights

_MIN_SAMPLE_COUNT = 300
_MAX_EXTRAPOLATION_MS = 6  # from an event to the frame's time, however slow the motion
_OCCLUSION_SIGMA_PAIRS = 2.5
_NOMINAL_THRESHOLD = 0.35
_EXPOSURE_STEP_US, _MAX_EXPOSURE_STEPS = 2500, 6


class Parallax(NamedTuple):
    """Offsets that are added to the statically aligned positions. They are linear in each block's coefficients."""

    offsets_px: np.ndarray  # (K, M, 2)
    basis: np.ndarray  # (B, K, M): the derivative of each offset component by its B coefficients


class Linearization(NamedTuple):
    """Weighted Jacobian columns and residuals for N pooled samples and K - 1 frame pairs."""

    position_columns: np.ndarray  # (N, 2 B, K - 1): by x and y; B is 1 without parallax
    other_columns: np.ndarray  # (N, 4 + C, K - 1): by time and drift, the residual, by DARK_LATENCY and by C thresholds
    gain_columns: np.ndarray  # (N, 1, K - 1): the mean of the frames' and the events' change
    pixels: np.ndarray  # (N, 2): sensor positions
    block_indices: np.ndarray  # (N,)
    block_r_squared: np.ndarray | None  # only with parallax
    score: float
    thresholds: tuple[float, ...]


@dataclass
class PhotometricModel:
    """Interpolates the event counts to the frames' times, and averages them over the exposure."""

    events: EventSamples
    frames: FrameSamples
    derivative_step_us: float  # the time derivative is a central difference over twice this

    def linearize(self, estimate: Estimate, pool_radius: float, parallax: Parallax | None) -> Linearization | None:
        """Return None if too few samples are in both cameras' views."""
        events, frames = self.events, self.frames
        positions = estimate.map_to_frame(events.pixels)
        if parallax:
            positions = positions.astype(np.float32) + parallax.offsets_px
        log_intensities, gradients = frames.sample(positions), frames.sample_gradients(positions)
        times_us, darkness = (
            estimate.compute_event_times_us(positions, events.start_us),
            compute_darkness(log_intensities),
        )
        times_us += darkness * np.float32(estimate.parameters[DARK_LATENCY] * 1e3)
        counts, rates, confidence = self._sample_events(positions, times_us, gradients)
        validity = compute_intensity_weights(log_intensities) * (frames.is_inside(positions) & events.is_usable)
        validity *= (times_us > events.span_us[0]) & (times_us < events.span_us[1])
        pair_weights = np.minimum(validity[1:], validity[:-1]) * np.minimum(confidence[1:], confidence[:-1])
        weights = pooled_weights = events.pool(pair_weights, pool_radius)
        if np.count_nonzero(weights) < _MIN_SAMPLE_COUNT:
            return None

        def pool_changes(values: np.ndarray) -> np.ndarray:
            changes = events.pool(np.diff(values, axis=-2) * pair_weights, pool_radius)
            return changes / (pooled_weights + np.float32(1e-9))

        observed = _remove_means(pool_changes(log_intensities), weights)
        counts = _remove_means(pool_changes(counts), weights)
        errors = np.square(observed - np.tensordot(_fit_thresholds(observed, counts, weights), counts, 1))
        score = np.sqrt(max(1 - np.vdot(errors, weights) / (np.vdot(observed * weights, observed) + 1e-12), 0))
        block_indices = events.block_indices[:: len(events.pixels) // weights.shape[1]]
        variance, r_squared = np.average(errors, weights=weights) + 1e-9, None
        if parallax:
            # Samples at another depth attenuate the least-squares thresholds, which hides how well the others fit.
            thresholds = _fit_thresholds(observed, counts, weights) / np.float32(max(score, 0.3))
            errors = np.square(observed - np.tensordot(thresholds, counts, 1))
            weights, variance, r_squared = _weight_blocks(observed, errors, weights, block_indices)
        # Cauchy weights. Narrow ones let the blocks' many coefficients preserve the initial timing error.
        weights = weights / (variance + errors * np.float32(0.08 if parallax else 0.25))
        thresholds = _fit_unattenuated_thresholds(observed, counts, weights)

        rate = np.tensordot(thresholds[-len(rates) :], rates, 1)
        time_column = pool_changes(rate)
        pair_times_s = np.float32(estimate.centered_times_s[1:, None] + estimate.centered_times_s[:-1, None]) / 2
        residuals = observed - np.tensordot(thresholds, counts, 1)
        basis = parallax.basis if parallax else [1]
        position_columns, other_columns, gain_columns = (
            (np.stack(columns) * np.sqrt(weights, dtype=np.float32)).transpose(2, 0, 1)
            for columns in (
                [-pool_changes(gradient * term) for term in basis for gradient in gradients],
                [time_column, time_column * pair_times_s, residuals, pool_changes(rate * darkness), *counts],
                [observed - residuals / 2],
            )
        )
        pixels = events.pool(events.pixels.T.astype(np.float32), pool_radius).T
        return Linearization(
            position_columns,
            other_columns,
            gain_columns,
            pixels,
            block_indices,
            r_squared,
            float(score),
            (*thresholds[:2].tolist(),),
        )

    def _sample_events(
        self, positions: np.ndarray, times_us: np.ndarray, gradients: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (C, K, M) counts, the rates per ms of their last channels, and a (K, M) confidence."""
        counts = self._sample_exposure(times_us).mean(0)
        return counts, self._sample_rates(times_us), np.ones(times_us.shape, np.float32)

    def _sample_exposure(self, times_us: np.ndarray) -> np.ndarray:
        """Return (S, C, K, M) counts, at S times that span the exposure."""
        exposure_us = self.frames.clip.exposure_us
        step_count = int(np.clip(round(exposure_us / _EXPOSURE_STEP_US), 1, _MAX_EXPOSURE_STEPS))
        delays_us = ((np.arange(step_count) + 0.5) / step_count - 0.5) * exposure_us
        return np.stack([self.events.sample(times_us + delay_us) for delay_us in delays_us])

    def _sample_rates(self, times_us: np.ndarray) -> np.ndarray:
        sample, step_us = self.events.sample, max(self.derivative_step_us, self.frames.clip.exposure_us / 2)
        return (sample(times_us + step_us) - sample(times_us - step_us)) * np.float32(500 / step_us)


class InterpolatedPatchModel(PhotometricModel):
    """Weights a pixel most where one of its events is close to the frame's time."""

    events: EventPatches

    def _sample_events(
        self, positions: np.ndarray, times_us: np.ndarray, gradients: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        samples, rates = self._sample_exposure(times_us), self._sample_rates(times_us)
        counts = samples.mean(0)
        if (
            len(samples) > 2
        ):  # a frame averages the intensity, and not its logarithm; one more channel is the difference
            deviations = (_NOMINAL_THRESHOLD * (samples - counts).sum(1)).clip(-10, 10)
            counts = np.concatenate([counts, np.log(np.exp(deviations).mean(0))[None]])
            rates = np.concatenate([rates, np.zeros_like(rates[:1])])
        scale_ms = max(_MAX_EXTRAPOLATION_MS / 4, self.frames.clip.exposure_us / 2e3)
        return counts, rates, 1 / (1 + np.square(self.events.sample_nearest(times_us)[1] / np.float32(scale_ms)))


class ExtrapolatedPatchModel(PhotometricModel):
    """Extrapolates from a pixel's nearest event to the frame's time with the frames' optical flow.

    The log intensity is exact only at events. Any interpolation between them has a timing bias that depends on the
    signal.
    """

    events: EventPatches

    def _sample_events(
        self, positions: np.ndarray, times_us: np.ndarray, gradients: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        counts, elapsed_ms = self.events.sample_nearest(times_us)
        velocity_x, velocity_y = self.frames.sample_velocities(positions.mean(0) if positions.ndim == 3 else positions)
        rates = -(gradients[0] * velocity_x + gradients[1] * velocity_y)
        rates = self._correct_rates(rates, times_us, gradients)
        ranges_per_ms = np.hypot(velocity_x, velocity_y) / self.frames.linear_range_px
        distance = np.abs(elapsed_ms) * np.maximum(ranges_per_ms, 1 / _MAX_EXTRAPOLATION_MS)
        confidence = ((distance < 1) / (1 + np.square(2.5 * distance))).astype(np.float32)
        return np.concatenate([counts, (rates * elapsed_ms * (distance < 1))[None]]), rates[None], confidence

    def _correct_rates(self, flow_rates: np.ndarray, times_us: np.ndarray, gradients: list[np.ndarray]) -> np.ndarray:
        """Regress each frame's event rates on `flow_rates` and on the rates of a quadratic velocity field.

        The flow between frames misses the fast part of the motion, which is the part that tells time from depth.
        """
        event_rates, pixels = self._sample_rates(times_us).sum(0), self.events.pixels
        x, y = ((pixels - pixels.mean(0)) / (pixels.std(0) + 1)).astype(np.float32).T
        basis, rates = np.array([np.ones_like(x), x, y, x * x, y * y]), np.empty_like(flow_rates)
        for k, flow_rate in enumerate(flow_rates):
            columns = np.vstack([flow_rate, *(gradient[k] * basis for gradient in gradients)])
            rates[k] = np.linalg.lstsq(columns @ columns.T, columns @ event_rates[k])[0] @ columns
        return rates


def _remove_means(changes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Remove each pair's change of gain, and each sample's constant leak rate."""
    changes = changes - (changes * weights).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-6)
    if changes.shape[-2] > 8:
        changes -= (changes * weights).sum(-2, keepdims=True) / (weights.sum(-2, keepdims=True) + 1e-6)
    return changes


def _fit_thresholds(observed: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the least-squares thresholds, or zeros if one is negative: inverted contrast is not a match."""
    flat, weighted = counts.reshape(len(counts), -1), (counts * weights).reshape(len(counts), -1)
    thresholds = np.linalg.solve(weighted @ flat.T + 1e-6 * np.eye(len(counts)), weighted @ observed.ravel())
    return thresholds.astype(np.float32) * (thresholds[:2] > 0).all()


def _fit_unattenuated_thresholds(observed: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The noise is in the regressors, so least squares attenuates the thresholds.

    Uncorrected, that would pull the alignment toward textureless regions.
    """
    thresholds, weighted = _fit_thresholds(observed, counts, weights), observed * weights
    energy = np.vdot(weighted, observed)
    return thresholds * energy / max(np.vdot(weighted, np.tensordot(thresholds, counts, 1)), 0.3 * energy, 1e-9)


def _weight_blocks(
    observed: np.ndarray, squared_errors: np.ndarray, weights: np.ndarray, block_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Suppress the blocks, and each block's frame pairs, in which it is occluded or sees another depth.

    Return the new weights, each sample's expected squared error, and each block's explained fraction of the variance.
    """
    membership = scipy.sparse.csr_array(
        (np.ones(len(block_indices), np.float32), (block_indices, np.arange(len(block_indices))))
    )
    errors, energies, totals = (
        membership @ (values * weights).T for values in (squared_errors, np.square(observed), 1)
    )
    # A block sees one surface for several pairs in a row. Judging single pairs would select by their noise instead.
    local_errors, local_energies, local_totals = (
        scipy.ndimage.gaussian_filter1d(values, _OCCLUSION_SIGMA_PAIRS, axis=1) for values in (errors, energies, totals)
    )
    ratios = local_errors / (local_energies + np.float32(1e-9))
    is_measured = local_totals >= min(0.1, local_totals.max())
    max_ratio = 4 * np.quantile(ratios[is_measured], 0.4) + np.float32(1e-9)
    factors = 1 / (1 + (ratios / max_ratio).clip(0, 100) ** 4)
    block_errors, block_energies, block_totals = ((values * factors).sum(1) for values in (errors, energies, totals))
    r_squared = (block_energies - block_errors).clip(0) / (energies.sum(1) + np.float32(1e-9))
    contrast = np.sqrt(np.maximum(energies.sum(1) / (totals.sum(1) + 1e-6), 1e-4))  # errors grow with it
    expected = contrast * block_errors.sum() / (contrast @ block_totals + 1e-9) + np.float32(1e-9)
    reliability = (r_squared / (np.quantile(r_squared, 0.8) + np.float32(1e-6))).clip(0, 1)
    factors *= reliability[:, None]
    return weights * factors[block_indices].T, (expected + np.median(expected) / 2)[block_indices], r_squared
