"""Searches for the initial clock offset and readout."""

from dataclasses import replace
from itertools import pairwise, takewhile

import numpy as np

from unjello.calibration.estimate import OFFSET, READOUT_X, READOUT_Y, Estimate
from unjello.calibration.event_samples import BIN_US, CumulativeEventGrid, read_packets
from unjello.calibration.frame_samples import FrameSamples
from unjello.calibration.motion import make_thumbnail, measure_motion
from unjello.core.source import Source

MAX_START_DIFFERENCE_US = 60_000_000
_COMPARED_DURATION_US = MAX_START_DIFFERENCE_US + 8_000_000
_MIN_OVERLAP_US = 1_200_000
_MIN_RATE_CORRELATION = 0.5
_STEPS_PER_PERIOD = 12

ScoreCurves = dict[str, tuple[list[float], list[float]]]  # by parameter name: its changes in ms, and the scores


def correlate_event_rate(
    activity: np.ndarray, times_us: np.ndarray, cumulative_counts: np.ndarray, shifts_us: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Correlate the frame pairs' `activity` with the event counts between `times_us` + each of `shifts_us`.

    `cumulative_counts` has one value per BIN_US. Return the correlations, and the fractions of the pairs with events.
    """
    first_us, last_us = np.searchsorted(cumulative_counts, [0.5, cumulative_counts[-1]]) * BIN_US - [BIN_US, 0]
    edges_us = shifts_us[:, None] + times_us
    counts = np.diff(np.interp(edges_us, np.arange(len(cumulative_counts)) * BIN_US, cumulative_counts))
    is_covered = (edges_us[:, :-1] >= first_us) & (edges_us[:, 1:] <= last_us)
    pair_counts = is_covered.sum(1, keepdims=True).clip(1)
    expected, actual = (
        (values - (values * is_covered).sum(1, keepdims=True) / pair_counts) * is_covered
        for values in (np.sqrt(activity), np.sqrt(counts))
    )
    norms = np.sqrt(np.square(expected).sum(1) * np.square(actual).sum(1) + 1e-12)
    return (expected * actual).sum(1) / norms, is_covered.mean(1)


def find_peaks(positions: np.ndarray, scores: np.ndarray, min_distance: float, count: int) -> list[int]:
    """Return the positions of up to `count` positive maxima, best first, by non-maximum suppression."""
    peaks, scores = list[int](), scores.copy()
    while len(peaks) < count and scores.max(initial=0) > 0:
        peaks.append(round(positions[scores.argmax()]))
        scores[np.abs(positions - peaks[-1]) < min_distance] = 0
    return peaks


def search_clip_starts_us(frames_activity: np.ndarray, times_us: np.ndarray, grid: CumulativeEventGrid) -> list[int]:
    """Return event-clock times for a clip's first frame, at which the event rate follows the image motion."""
    shifts_us = np.arange(-0.4 * times_us[-1], len(grid.cumulative_counts) * BIN_US - 0.6 * times_us[-1], BIN_US)
    correlations, coverage = correlate_event_rate(frames_activity, times_us, grid.cumulative_counts, shifts_us)
    peaks_us = find_peaks(shifts_us, correlations * np.sqrt(coverage), 1.2 * np.median(np.diff(times_us)), 4)
    return [grid.start_us + shift_us for shift_us in peaks_us]


def search_distant_offsets_us(source: Source, first_frame_us: int, first_event_us: int) -> list[int]:
    """Return likely clock offsets of streams that started up to MAX_START_DIFFERENCE_US apart, best first."""
    frames = takewhile(lambda frame: 0 <= frame.stamp_us - first_frame_us < _COMPARED_DURATION_US, source.read_frames())
    thumbnails = {frame.stamp_us - first_frame_us: make_thumbnail(frame) for frame in frames}
    if len(thumbnails) < 2:
        return []
    times_us = np.array(list(thumbnails))
    activity = np.array([measure_motion(*pair).activity for pair in pairwise(thumbnails.values())])
    counts = np.zeros(_COMPARED_DURATION_US // BIN_US + 2)
    for packet in read_packets(source, first_event_us, first_event_us + _COMPARED_DURATION_US):
        stride = len(packet) // 2000 + 1
        np.add.at(counts, (packet["t"][::stride] - first_event_us).clip(0, _COMPARED_DURATION_US) // BIN_US + 1, stride)
    max_shift_us, cumulative_counts = MAX_START_DIFFERENCE_US + 1_000_000, np.cumsum(counts)
    shifts_us = np.arange(-min(max_shift_us, times_us[-1]), max_shift_us, 5 * BIN_US)
    chunks = [correlate_event_rate(activity, times_us, cumulative_counts, c) for c in np.array_split(shifts_us, 40)]
    correlations, coverage = np.concatenate(chunks, 1)
    # Fisher's z score: a longer overlap makes the same correlation less likely to be chance.
    scores = np.arctanh(correlations.clip(0, 0.99)) * np.sqrt(coverage)
    scores *= (correlations > _MIN_RATE_CORRELATION) & (coverage * times_us[-1] > _MIN_OVERLAP_US)
    return [first_event_us - first_frame_us + shift_us for shift_us in find_peaks(shifts_us, scores, 500_000, 3)]


class TimingScores:
    """The correlation between frame and event changes for any offset and readout, with the alignment held."""

    def __init__(self, estimate: Estimate, frames: FrameSamples, grid: CumulativeEventGrid) -> None:
        positions = estimate.map_to_frame(grid.pixels)
        is_inside, self._step_ms = frames.is_inside(positions), frames.clip.period_us / 1e3 / _STEPS_PER_PERIOD
        self._estimate, self._fractions = estimate, estimate.compute_readout_fractions(positions)[is_inside]

        def filter_changes(log_intensities: np.ndarray) -> np.ndarray:
            changes = np.diff(log_intensities, axis=0) * is_inside
            return (grid.pool(changes, 0.8) - grid.pool(changes, 5))[:, is_inside]

        observed = filter_changes(frames.sample(positions))
        times_us = estimate.times_us[:, None] + (estimate.base_us - grid.start_us)
        self._delays_ms = estimate.parameters[OFFSET] + np.arange(-18, 19) * self._step_ms
        predictions = (filter_changes(grid.sample(times_us + delay_ms * 1e3)[0]) for delay_ms in self._delays_ms)
        self._products = np.array([[(each * observed).sum(0), (each * each).sum(0)] for each in predictions])
        self._observed_energy = float(np.square(observed).sum())

    def compute_score(self, offset_ms: float, readout_x_ms: float, readout_y_ms: float) -> float:
        delays_ms = offset_ms + self._fractions @ [readout_x_ms, readout_y_ms]
        rows = ((delays_ms - self._delays_ms[0]) / self._step_ms).round().astype(int).clip(0, len(self._products) - 1)
        product, energy = self._products[rows, :, np.arange(len(rows))].sum(0)
        return float(product / np.sqrt(energy * self._observed_energy + 1e-12))

    def find_best_estimate(self, known_readouts_ms: tuple[float, float] | None = None) -> Estimate:
        lengths_ms = np.arange(-_STEPS_PER_PERIOD, _STEPS_PER_PERIOD + 1, 2) * self._step_ms
        readouts_ms = [(ms, 0) for ms in lengths_ms] + [(0, ms) for ms in lengths_ms]
        readouts_ms = [known_readouts_ms] if known_readouts_ms else readouts_ms
        candidates = ((offset_ms, *pair) for offset_ms in self._delays_ms[4:-4] for pair in readouts_ms)
        best = max(candidates, key=lambda timing: self.compute_score(*timing))
        estimate = self._estimate.with_parameters(slice(OFFSET, READOUT_Y + 1), best)
        return replace(estimate, score=self.compute_score(*best))

    def compute_curves(self) -> ScoreCurves:
        """Return the score as the offset, and as the readout, departs from the estimate."""
        timing = self._estimate.parameters[OFFSET : READOUT_Y + 1]
        changes_ms = np.arange(-_STEPS_PER_PERIOD, _STEPS_PER_PERIOD + 1) * self._step_ms
        axis = (READOUT_X if abs(timing[1]) > abs(timing[2]) else READOUT_Y) - OFFSET
        directions = {"offset": np.eye(3)[0], "readout": np.eye(3)[axis] * (np.sign(timing[axis]) or 1)}
        return {
            name: (changes_ms.tolist(), [self.compute_score(*timing + direction * ms) for ms in changes_ms])
            for name, direction in directions.items()
        }
