"""Matches frames to trigger pulses by their content and the pulses' timing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.triggers import EDGE_LEVELS, get_edge_times
from unjello.drivers.files.pulses.assignment import ContentCosts, assign_slots
from unjello.drivers.files.pulses.changes import EventGrid, make_thumbnail
from unjello.drivers.files.pulses.content_fit import MIN_CORRELATION, TYPICAL_READOUT_PERIODS, ContentFit, ContentFitter
from unjello.drivers.files.pulses.train import PulseTrain, build_pulse_train, pair_edges
from unjello.drivers.files.readers import EventReader
from unjello.drivers.files.timestamp_file import FrameTimes

_MAX_PERIODS = 100_000  # matching holds about 20 kB per period
_MAX_STAGGER_SLOTS = 300  # how much earlier the camera that stops first may also have started
_MAX_LEAD_US = 5_000_000  # frames further ahead of the first pulse are skipped
_MIN_LATENCY_US, _TYPICAL_LATENCY_US, _MAX_LATENCY_US = -2000, 1000, 5000  # of the events, with the fit's error
# An active-high strobe over all lines, which Basler cameras emit, looks like an active-low pulse with late events.
_MAX_ACTIVE_LOW_LATENCY_US = 3200
_MAX_EARLY_PERIODS = 0.3  # a frame's exposure may be this far ahead of its pulse; otherwise it follows a pulse
_MIN_INVERTED_DUTY_CYCLE = 0.1  # a shorter pulse is more likely a trigger than the pause between two exposures
_SQUARE_WAVE_DUTY_CYCLES = (0.45, 0.55)


@dataclass(frozen=True)
class PulseMatch:
    times: FrameTimes  # of every slot
    rows: np.ndarray  # each frame's slot, or -1
    notes: list[str]
    cost: float = 0  # for choosing between interpretations of the edges


def match_pulses(
    read_frames: Callable[[], Iterable[tuple[int, Frame]]],
    period_indices: np.ndarray,
    events: EventReader,
    edges: np.ndarray,
) -> PulseMatch | None:
    """`read_frames` yields each readable frame with its index. Return None if there are too few pulses."""
    frame_count, train = len(period_indices), build_pulse_train(edges)
    if train is None or 2 * np.count_nonzero(train.is_observed) < frame_count:
        return None
    if (period_count := max(np.ptp(train.starts_us) / train.period_us, period_indices[-1])) > _MAX_PERIODS:
        raise UnjelloError(
            f"The recording spans {period_count:.0f} frame periods, and the limit for matching frames to trigger "
            f"pulses is {_MAX_PERIODS}. Give a timestamp file with `stamps`."
        )
    thumbnails: dict[int, np.ndarray] = {}
    for index, frame in read_frames():
        thumbnail = make_thumbnail(frame)
        if thumbnail.shape == next(iter(thumbnails.values()), thumbnail).shape:
            thumbnails[index] = thumbnail
    if not thumbnails:
        return None
    matches = []
    edge_count = max(len(get_edge_times(edges, edge)) for edge in EDGE_LEVELS)
    if frame_count > 4 and abs(edge_count - 2 * frame_count) <= max(2, frame_count // 50):
        match = _match_train(build_pulse_train(pair_edges(edges)) or train, thumbnails, period_indices, events)
        matches.append(replace(match, notes=["There are two trigger pulses per frame.", *match.notes]))
    matches.append(_match_train(train, thumbnails, period_indices, events))
    return min(matches, key=lambda match: match.cost)


def _match_train(
    train: PulseTrain, thumbnails: dict[int, np.ndarray], all_period_indices: np.ndarray, events: EventReader
) -> PulseMatch:
    assert events.size is not None
    indices, images = list(thumbnails), list(thumbnails.values())
    period_indices = all_period_indices[indices]
    period_count, slot_count = int(all_period_indices[-1]) + 1, len(train.starts_us)
    surplus, stagger = slot_count - period_count, min(period_count // 2 + 1, _MAX_STAGGER_SLOTS)
    first_slot = stagger + max(-surplus, 0)
    train, offsets = train.pad(first_slot, first_slot + 1), np.arange(abs(surplus) + 2 * stagger + 1)
    span_us = round(train.starts_us[0] - 2 * train.period_us), round(train.starts_us[-1] + 3 * train.period_us)
    grid = EventGrid(events.read_events(span_us[0]), events.size, span_us, train.period_us)
    fitter = ContentFitter(grid, train.centers_us, train.period_us, [first_slot, first_slot + surplus])
    fit = fitter.fit(images, period_indices, offsets)
    fit = fit if fit and fit.correlation >= MIN_CORRELATION else None
    train, lag_us = _interpret_pulses(train, fit)
    content = ContentCosts(fit, grid, images, train.centers_us + lag_us) if fit else None
    slots, cost = assign_slots(train, period_indices, len(offsets), content)
    if fit and not fit.is_registered:
        # An estimated view can be wrong by a period's motion, so exactly equal counts are the stronger evidence.
        observed = np.flatnonzero(train.is_observed)
        slots = observed if any(np.array_equal(slots + shift, observed) for shift in (-1, 1)) else slots
    is_usable = train.is_observed | train.is_regular
    is_usable &= train.starts_us >= train.starts_us[first_slot] - _MAX_LEAD_US
    rows = np.full(len(all_period_indices), -1)
    rows[indices] = np.where((slots >= 0) & is_usable[slots], slots, -1)
    notes = _describe_match(train, rows[indices], fit is not None)
    cost = cost if fit else len(indices)
    return PulseMatch(FrameTimes(train.starts_us, train.widths_us), rows, notes, cost)


def _interpret_pulses(train: PulseTrain, fit: ContentFit | None) -> tuple[PulseTrain, float]:
    """Return the exposures of the first-read line, and the time from their centers to that of the center line.

    A strobe may be active high or low at any duty cycle, and may span the first line's exposure or that of any line.
    Each case predicts another phase for the events. Without evidence, the pulse is the line's shorter state.
    """
    period_us, width_us = train.period_us, float(np.median(train.widths_us))
    is_square_wave = _SQUARE_WAVE_DUTY_CYCLES[0] < width_us / period_us < _SQUARE_WAVE_DUTY_CYCLES[1]
    # A square wave is usually a signal generator that triggers both cameras, and says nothing about the exposure.
    default = replace(train, widths_us=np.zeros_like(train.widths_us)) if is_square_wave else train
    if fit is None:
        return default, 0

    # With an estimated view, the center line's phase is much more accurate than the readout.
    readout_us = fit.readout_us if fit.is_registered else (fit.readout_us + TYPICAL_READOUT_PERIODS * period_us) / 2
    phase_us = fit.center_phase_us - readout_us / 2

    def compute_lag_us(exposures: PulseTrain) -> float:
        early_us = _MAX_EARLY_PERIODS * period_us
        return (phase_us - np.median(exposures.centers_us - train.centers_us) + early_us) % period_us - early_us

    states = [train, train.invert()] if width_us else [train]
    any_line_strobes = [
        replace(state, widths_us=(state.widths_us - round(readout_us)).clip(0))
        for state in states
        if np.median(state.widths_us) > readout_us + _MIN_LATENCY_US > 0
    ]
    if fit.is_registered:
        matching = [
            state for state in states + any_line_strobes if _MIN_LATENCY_US <= compute_lag_us(state) <= _MAX_LATENCY_US
        ]
        if matching:
            max_lag_us = _MAX_ACTIVE_LOW_LATENCY_US if matching[0].is_active_low else _MAX_LATENCY_US
            closest = min(matching, key=lambda state: abs(compute_lag_us(state) - _TYPICAL_LATENCY_US))
            exposures = matching[0] if compute_lag_us(matching[0]) <= max_lag_us else closest
            return exposures, compute_lag_us(exposures) + readout_us / 2
    is_inverted = abs(compute_lag_us(states[-1])) < 0.7 * abs(compute_lag_us(train))
    exposures = states[-1] if is_inverted and width_us > _MIN_INVERTED_DUTY_CYCLE * period_us else train
    if is_square_wave and fit.is_registered:  # neither state has the exposure's phase
        exposures = default
    return exposures, compute_lag_us(exposures) + readout_us / 2


def _describe_match(train: PulseTrain, rows: np.ndarray, is_verified: bool) -> list[str]:
    slots = rows[rows >= 0]
    matched_count = int(np.count_nonzero(train.is_observed[slots]))
    span_count = np.count_nonzero(
        train.is_observed[slots.min(initial=len(train.is_observed)) : slots.max(initial=0) + 1]
    )
    counts = {
        "Spurious trigger pulses, ignored": train.spurious_count,
        "Trigger pulses whose frame was dropped": span_count - matched_count,
        "Frames without a trigger pulse, timed by the frame period": len(slots) - matched_count,
        "Frames without a trigger pulse, skipped": len(rows) - len(slots),
    }
    notes = [f"{description}: {count}." for description, count in counts.items() if count]
    pulse_count = np.count_nonzero(train.is_observed)
    if not is_verified and pulse_count != len(rows):
        notes.append(
            f"{len(rows)} frames take {pulse_count} trigger pulses in order, because no motion is common to the frames "
            "and the events."
        )
    return notes
