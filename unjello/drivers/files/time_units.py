"""Resolves the time unit of data that does not state one."""

import re
from decimal import Decimal
from math import log10

import numpy as np

US_PER_UNIT = {"s": Decimal(10**6), "ms": Decimal(10**3), "us": Decimal(1), "ns": Decimal("0.001")}
_UNIT_PATTERNS = {
    "s": "s|sec|secs|seconds?",
    "ms": "ms|msec|millis|milliseconds?",
    "us": "us|µs|μs|usec|micros|microseconds?",
    "ns": "ns|nsec|nanos|nanoseconds?",
}
_TYPICAL_PERIOD_US = 31_000  # the geometric center of 1 to 1000 frames/s
_EPOCH_RANGE_US = (1.2e15, 2.5e15)  # the years 2008 to 2049
_MAX_DURATION_S = 10_000
# Conventional units win unless another fits this much better, since frames may cover only a part of the events.
_CONVENTION_WEIGHT = 30
_MIN_DURATION_RATIO = 0.2

Span = tuple[float, float]


def parse_unit(name: str) -> str | None:
    """Return the unit in a lower-case column name, such as `time_ms`."""
    units = (unit for unit, words in _UNIT_PATTERNS.items() if re.search(rf"(?<![a-zµμ])({words})(?![a-z])", name))
    return next(units, None)


def infer_period_unit(period: float, expected_period_us: float | None = None) -> str:
    """Return the unit that brings `period` closest to `expected_period_us`, or else to 1 to 1000 frames/s."""
    if expected_period_us is not None and 100 <= expected_period_us <= 1_000_000:
        target_us = float(np.clip(expected_period_us, 3000, 100_000))
    else:
        target_us = _TYPICAL_PERIOD_US
    return min(US_PER_UNIT, key=lambda unit: abs(log10(period * float(US_PER_UNIT[unit]) / target_us)))


def infer_exposure_unit(exposure: float, period_us: float) -> str | None:
    """Return the largest unit in which `exposure` fits in a frame period."""
    return next((unit for unit, scale in US_PER_UNIT.items() if exposure * float(scale) <= 1.01 * period_us), None)


def infer_conventional_unit(span: Span, has_fractions: bool) -> str:
    """Return the unit that makes `span` a recent Unix time; otherwise seconds for fractions, or microseconds."""
    for unit, scale in US_PER_UNIT.items():
        if _EPOCH_RANGE_US[0] <= span[0] * float(scale) <= _EPOCH_RANGE_US[1] and (has_fractions or unit != "s"):
            return unit
    return "s" if has_fractions and span[1] - span[0] < _MAX_DURATION_S else "us"


def infer_event_unit(span: Span, conventional_unit: str, frame_span_us: Span) -> str | None:
    """Return the unit in which the events' `span` best overlaps the frames or, on another clock, is as long."""
    frame_start_us, frame_end_us = frame_span_us
    if frame_end_us <= frame_start_us or span[1] <= span[0]:
        return conventional_unit
    overlap_scores, duration_scores = {}, {}
    for unit, scale in US_PER_UNIT.items():
        start_us, end_us = span[0] * float(scale), span[1] * float(scale)
        weight = _CONVENTION_WEIGHT if unit == conventional_unit else 1
        overlap_us = min(end_us, frame_end_us) - max(start_us, frame_start_us)
        overlap_scores[unit] = weight * overlap_us / (max(end_us, frame_end_us) - min(start_us, frame_start_us))
        shorter_us, longer_us = sorted([end_us - start_us, frame_end_us - frame_start_us])
        duration_scores[unit] = weight * shorter_us / longer_us
    for scores in (overlap_scores, duration_scores):
        if max(scores.values()) >= _MIN_DURATION_RATIO:
            return max(scores, key=scores.__getitem__)
    return None
