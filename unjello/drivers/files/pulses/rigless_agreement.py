"""Measures how well the events agree with the frames when the rig, and so the view and clock offset, is unknown."""

from collections.abc import Sequence
from itertools import islice, takewhile

import numpy as np

from unjello.core.source import Source
from unjello.drivers.files.pulses.changes import EventGrid, make_thumbnail
from unjello.drivers.files.pulses.content_fit import ContentFitter

_CLIP_FRAMES = 60
_MAX_OFFSET_US, _MAX_OFFSET_PERIODS = 5_000_000, 300


def measure_best_agreement(source: Source, event_span_us: Sequence[int]) -> float | None:
    """Return the best correlation of a clip from the middle of the recording, or None if nothing moves in it."""
    if (frame_span_us := source.get_frame_span_us()) is None:
        return None
    # Streams that do not overlap are on different clocks, and are assumed to be concurrent.
    has_overlap = max(frame_span_us[0], event_span_us[0]) < min(frame_span_us[1], event_span_us[1])
    offset_us = 0 if has_overlap else (sum(event_span_us) - sum(frame_span_us)) // 2
    all_timestamps_us = source.read_timestamps_us() + offset_us
    covered_us = all_timestamps_us[(all_timestamps_us >= event_span_us[0]) & (all_timestamps_us <= event_span_us[1])]
    if len(covered_us) < 3 or (period_us := float(np.median(np.diff(covered_us)))) <= 0:
        return None
    frames = islice(
        source.read_frames(covered_us[max(len(covered_us) - _CLIP_FRAMES, 0) // 2] - offset_us), _CLIP_FRAMES
    )
    clip = [(frame.stamp_us + frame.exposure_us // 2 + offset_us, make_thumbnail(frame)) for frame in frames]
    first_us, shape = clip[0][0], clip[0][1].shape
    clip = list(
        takewhile(lambda item: 0 <= item[0] - first_us < 2 * _CLIP_FRAMES * period_us and item[1].shape == shape, clip)
    )
    period_indices = np.array([round((time_us - first_us) / period_us) for time_us, _ in clip])
    margin = min(round(_MAX_OFFSET_US / period_us) + 1, _MAX_OFFSET_PERIODS)
    centers_us = first_us + (np.arange(-margin, period_indices.max() + margin + 3) * period_us).astype(np.int64)
    span_us = round(centers_us[0] - 2 * period_us), round(centers_us[-1] + 2 * period_us)
    grid = EventGrid(source.read_events(span_us[0]), source.event_size, span_us, period_us)
    thumbnails = [thumbnail for _, thumbnail in clip]
    fitter = ContentFitter(grid, centers_us, period_us, [margin])
    fit = fitter.fit(thumbnails, period_indices, np.arange(2 * margin + 1))
    return fit.correlation if fit else None
