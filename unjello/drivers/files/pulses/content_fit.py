"""Finds where and when the events see a few frame changes, without a rig and without knowing the frames' pulses."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unjello.core.events import Size
from unjello.drivers.files.pulses.changes import EventGrid, View, apply_band_pass, compute_frame_change

_PROBE_COUNT, _SEARCH_PROBE_COUNT = 16, 6
_MIN_CHANGE_RMS = 0.004  # in log intensity
MIN_CORRELATION, _GOOD_CORRELATION = 0.4, 0.65
_SCALES = np.geomspace(0.45, 2.2, 21)  # of the frame's field of view, relative to the sensor's
_MAX_SHIFT_CELLS = 6
_NEAR_SLOTS = 2  # around the likely offsets, always searched
_SHORTLIST_SIZE, _PROFILE_RADIUS = 24, 10
# Under steady motion, a shift of the view looks like a shift in time. Another offset than the likely ones, or the
# trigger line's other state, must improve the correlation by this much.
_MIN_IMPROVEMENT = 0.04
_SEARCHED_PHASES = (0.35, 0.85)  # of a typical readout's center line, in periods after either state of the trigger line
TYPICAL_READOUT_PERIODS = 0.7
_LAG_STEPS = 48  # per period
_BAND_COUNT = 16


@dataclass(frozen=True)
class ContentFit:
    view: View
    is_registered: bool  # the view needed no scale or shift; otherwise its error limits the timing to about 5 ms
    correlation: float
    gain: float  # log intensity per unit of an event change
    energy: float  # the typical squared norm of a moving frame's change
    center_phase_us: float  # of the center line's mid-exposure after a pulse's center, modulo the period
    readout_us: float
    delays_us: np.ndarray  # of each cell after the center line
    mask: np.ndarray  # the cells inside the frame


@dataclass(frozen=True)
class _Probe:
    change: np.ndarray  # between two consecutive frames
    period_index: int
    profile_indices: np.ndarray  # the period indices of the frame changes around it
    profile: np.ndarray  # their magnitudes
    position: float = 0  # in slots, at which the events match it best


class ContentFitter:
    def __init__(self, grid: EventGrid, centers_us: np.ndarray, period_us: float, likely_offsets: list[int]) -> None:
        """`likely_offsets` are those at which the first or the last frame takes the first or the last pulse."""
        self._likely_offsets = likely_offsets
        self._grid, self._centers_us, self._period_us = grid, centers_us, period_us
        self._templates: dict[tuple[float, bool], tuple[np.ndarray, float]] = {}

    def fit(self, thumbnails: list[np.ndarray], period_indices: np.ndarray, offsets: np.ndarray) -> ContentFit | None:
        """A frame's slot is its period index plus one of `offsets`. Return None if nothing moves."""
        if not (probes := _select_probes(thumbnails, period_indices)):
            return None
        grid_size, frame_size = self._grid.size, thumbnails[0].shape[::-1]
        same_views = [View(orientation, grid_size) for orientation in range(8)]
        all_views = [_scale_view(*values, frame_size, grid_size) for values in product(range(8), _SCALES)]

        def fit_positions(views: list[View], max_shift: int, positions: list[np.ndarray]) -> ContentFit:
            templates = [self._get_templates(p.period_index + n) for p, n in zip(search_probes, positions, strict=True)]
            view = self._search_view(search_probes, templates, views, max_shift)
            return self._fit_timing(view, [self._locate(probe, view, all_positions) for probe in probes])

        search_probes = probes[:: -(-len(probes) // _SEARCH_PROBE_COUNT)]
        all_positions = np.add.outer(offsets, _SEARCHED_PHASES).ravel()
        same = fit_positions(same_views, 0, [all_positions] * len(search_probes))
        if same.correlation < _GOOD_CORRELATION:  # vibration within a frame only matches with row delays
            upright = [self._locate(probe, same_views[0], all_positions, has_row_delays=True) for probe in probes]
            same = max(same, self._fit_timing(same_views[0], upright), key=lambda fit: fit.correlation)
        if same.correlation >= _GOOD_CORRELATION:
            return same
        likely_positions = np.unique(self._likely_offsets) + _SEARCHED_PHASES[0]
        likely = fit_positions(all_views, _MAX_SHIFT_CELLS, [likely_positions] * len(search_probes))
        best = max(same, likely, key=lambda fit: fit.correlation)
        other = fit_positions(all_views, _MAX_SHIFT_CELLS, [self._shortlist(p, all_positions) for p in search_probes])
        return other if other.correlation > best.correlation + _MIN_IMPROVEMENT else best

    def _shortlist(self, probe: _Probe, positions: np.ndarray) -> np.ndarray:
        """Return the likely positions, and those around which the amount of change varies as it does in the frames."""
        norms = np.array([self._get_norms(index + positions) for index in probe.profile_indices])
        norms -= norms.mean(0)
        scores = (probe.profile - probe.profile.mean()) @ norms / np.sqrt((norms**2).sum(0) + 1e-9)
        is_near = np.abs(positions[:, None] - self._likely_offsets).min(1) <= _NEAR_SLOTS
        return np.union1d(positions[is_near], positions[np.argsort(-scores)[:_SHORTLIST_SIZE]])

    def _search_view(
        self, probes: list[_Probe], templates: list[np.ndarray], views: list[View], max_shift: int
    ) -> View:
        """Return the view and shift under which each probe correlates best with one of its `templates`."""
        best_score, best_view = -np.inf, views[0]
        for view in views:
            scores = np.zeros((2 * max_shift + 1) ** 2)
            for probe, event_changes in zip(probes, templates, strict=True):
                canvas = view.project(probe.change, self._grid.size, max_shift)
                windows = sliding_window_view(canvas, self._grid.size[::-1]).reshape(len(scores), -1)
                scores += (windows @ event_changes.T).max(1) / np.sqrt(np.vecdot(windows, windows) + 1e-9)
            if scores.max() > best_score:
                row, column = divmod(int(scores.argmax()), 2 * max_shift + 1)
                best_score, best_view = scores.max(), replace(view, shift=(column - max_shift, row - max_shift))
        return best_view

    def _locate(self, probe: _Probe, view: View, positions: np.ndarray, has_row_delays: bool = False) -> _Probe:
        positions = probe.period_index + positions
        scores = self._get_templates(positions, has_row_delays) @ view.project(probe.change, self._grid.size).ravel()
        return replace(probe, position=positions[scores.argmax()])

    def _get_templates(self, positions: np.ndarray, has_row_delays: bool = False) -> np.ndarray:
        """Return the normalized event change after each fractional slot index."""
        return np.array([self._get_template(position, has_row_delays)[0] for position in positions.round(2).tolist()])

    def _get_norms(self, positions: np.ndarray) -> list[float]:
        return [self._get_template(position)[1] for position in positions.round(2).tolist()]

    def _get_template(self, position: float, has_row_delays: bool = False) -> tuple[np.ndarray, float]:
        """The row delays are those of a typical downward readout."""
        if (key := (position, has_row_delays)) not in self._templates:
            delays_us = np.linspace([-0.5], [0.5], self._grid.size[1]) * TYPICAL_READOUT_PERIODS * self._period_us
            change = self._compute_change(position, delays_us if has_row_delays else 0).ravel()
            norm = float(np.sqrt(change @ change + 1e-9))
            self._templates[key] = change / norm, norm
        return self._templates[key]

    def _compute_change(self, position: float, lag_us: float | np.ndarray) -> np.ndarray:
        """Return the event change over one slot, from a fractional slot index."""
        slots = np.arange(int(position), min(int(position) + 3, len(self._centers_us)))
        start_us, end_us = np.interp([position, position + 1], slots, self._centers_us[slots])
        return self._grid.compute_change(start_us + lag_us, end_us + lag_us)

    def _fit_timing(self, view: View, probes: list[_Probe]) -> ContentFit:
        """Grid-search the center line's phase and the signed readout along each axis of the frame."""
        size, step_us = self._grid.size, self._period_us / _LAG_STEPS
        rows, columns = np.indices(probes[0].change.shape, np.float32)
        ramps = np.stack([rows / max(rows.max(), 1) - 0.5, columns / max(columns.max(), 1) - 0.5, np.ones_like(rows)])
        *axes, mask = (view.project(ramp, size, is_filtered=False) for ramp in ramps)
        band_positions = (np.arange(_BAND_COUNT) + 0.5) / _BAND_COUNT - 0.5
        band_indices = ((np.reshape(axes, (2, -1, 1)) + 0.5) * _BAND_COUNT).astype(int).clip(0, _BAND_COUNT - 1)
        bands = (band_indices == np.arange(_BAND_COUNT)) * mask.reshape(-1, 1)  # axis, cell, band
        readouts = np.arange(-_LAG_STEPS, _LAG_STEPS + 1)
        lags, max_lag = readouts[:-1], _LAG_STEPS * 3 // 2
        lag_indices = (lags[:, None, None] + readouts[:, None] * band_positions).round().astype(int) + max_lag
        scores, energies = np.zeros((2, _LAG_STEPS, len(readouts))), []
        for probe in probes:
            frame_change = view.project(probe.change, size).ravel()
            event_changes = np.array(
                [self._compute_change(probe.position, n * step_us).ravel() for n in range(-max_lag, max_lag + 1)]
            )
            dots, norms = (
                (values @ bands)[:, lag_indices, np.arange(_BAND_COUNT)].sum(-1)
                for values in (event_changes * frame_change, event_changes**2)
            )
            correlations = dots / np.sqrt(norms * (frame_change @ frame_change) + 1e-9)  # axis, lag, readout
            by_phase = correlations.reshape(2, 2, _LAG_STEPS, -1).max(1)
            scores += np.roll(by_phase, round(probe.position % 1 * _LAG_STEPS), axis=1) / len(probes)
            energies.append((frame_change @ frame_change, norms.flat[correlations.argmax()]))
        axis, phase, readout_index = np.unravel_index(scores.argmax(), scores.shape)
        signed_readout_us = float(readouts[readout_index] * step_us)
        frame_energies, event_energies = np.transpose(energies)
        return ContentFit(
            view,
            is_registered=view == View(view.orientation, size),
            correlation=float(scores.max()),
            gain=float(np.sqrt(np.median(frame_energies / (event_energies + 1e-9)))),
            energy=float(np.median(frame_energies)),
            center_phase_us=float(phase * step_us),
            readout_us=abs(signed_readout_us),
            delays_us=axes[axis].astype(float) * signed_readout_us,
            mask=mask,
        )


def _select_probes(thumbnails: list[np.ndarray], period_indices: np.ndarray) -> list[_Probe]:
    """Return changes between consecutive frames, spread over the parts of the recording that move."""
    indices = np.flatnonzero(np.diff(period_indices) == 1)
    rms = np.array([apply_band_pass(compute_frame_change(*thumbnails[n : n + 2])).std() for n in indices])
    moving = np.flatnonzero(rms > max(_MIN_CHANGE_RMS, 0.4 * np.percentile(rms, 98) if len(rms) else 0))
    probes = []
    for n in moving[np.linspace(0, len(moving) - 1, min(len(moving), _PROBE_COUNT)).astype(int)]:
        index, nearby = indices[n], slice(max(n - _PROFILE_RADIUS, 0), n + _PROFILE_RADIUS + 1)
        change = compute_frame_change(*thumbnails[index : index + 2])
        probes.append(_Probe(change, int(period_indices[index]), period_indices[indices[nearby]], rms[nearby]))
    return probes


def _scale_view(orientation: int, scale: float, frame_size: tuple[int, ...], grid_size: Size) -> View:
    size = np.array(frame_size[:: -1 if orientation & 4 else 1])
    width, height = (size * scale * np.sqrt(np.prod(grid_size) / size.prod())).round().clip(1).astype(int).tolist()
    return View(orientation, (width, height))
