"""Frame timestamps: removal of the jitter that a busy host adds, and counts of missing frames."""

import numpy as np

_RADIUS_FRAMES = 60  # each timestamp is fitted to this many on either side
_WARM_UP_FRAMES = 24


def count_missing_frames(interval_us: float, period_us: float) -> int:
    """Return how many frames are missing between two that are `interval_us` apart."""
    return max(round(interval_us / period_us - 0.1) - 1, 0)


def smooth_timestamps(timestamps_us: np.ndarray) -> np.ndarray:
    """Return a locally linear fit to the timestamps of a constant-rate camera. Lost frames leave whole periods."""
    if len(timestamps_us) < 4 or np.median(np.diff(timestamps_us)) <= 0:
        return timestamps_us
    times_us = (timestamps_us - timestamps_us[0]).astype(float)
    frame_numbers, smoothed_us = _infer_frame_numbers(times_us), np.empty(len(times_us))
    for start in range(0, len(times_us), _RADIUS_FRAMES // 4):
        block = slice(start, start + _RADIUS_FRAMES // 4)
        window = slice(max(start - _RADIUS_FRAMES, 0), block.stop + _RADIUS_FRAMES)
        smoothed_us[block] = np.polyval(_fit_robust_line(frame_numbers[window], times_us[window]), frame_numbers[block])
    return timestamps_us[0] + np.maximum.accumulate(smoothed_us).round().astype(np.int64)


def _fit_robust_line(frame_numbers: np.ndarray, times_us: np.ndarray) -> np.ndarray:
    """Fit twice, the second time with small weights for outliers such as a stall of the host."""
    residuals_us = np.abs(times_us - np.polyval(np.polyfit(frame_numbers, times_us, 1), frame_numbers))
    return np.polyfit(frame_numbers, times_us, 1, w=1 / np.maximum(residuals_us / (4 * np.median(residuals_us) + 1), 1))


def _infer_frame_numbers(times_us: np.ndarray) -> np.ndarray:
    """Number the frames, lost ones included. The following timestamps distinguish a late frame from a lost one."""
    lag = min(8, len(times_us) // 2)
    period_us = float(np.percentile((times_us[lag:] - times_us[:-lag]) / lag, 35))
    if period_us <= 0:
        return np.arange(len(times_us), dtype=float)
    times, numbers = times_us.tolist(), [0.0]
    for index in range(1, len(times)):
        if index >= _WARM_UP_FRAMES and index % 8 == 0:
            start = max(index - 2 * _RADIUS_FRAMES, 0)
            period_us = float(np.polyfit(numbers[start:], times[start:index], 1)[0])
        recent = slice(max(index - 8, 0), index)
        origin_us = (sum(times[recent]) - period_us * sum(numbers[recent])) / len(numbers[recent])
        positions = [(time - origin_us) / period_us - ahead for ahead, time in enumerate(times[index : index + 3])]
        # Never beyond its own nearest number: the frames after a gap would pull a late frame across it.
        numbers.append(max(numbers[-1] + 1, min((min(positions) + 0.6) // 1, round(positions[0]))))
    if len(times) >= _WARM_UP_FRAMES:  # the first frames had too few before them, so they are numbered again backward
        slope_us, origin_us = np.polyfit(numbers[lag:_RADIUS_FRAMES], times[lag:_RADIUS_FRAMES], 1)
        for index in reversed(range(lag)):
            numbers[index] = min(round((times[index] - origin_us) / slope_us), numbers[index + 1] - 1)
    return np.array(numbers)
