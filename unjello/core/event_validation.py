"""Makes events from a file or a camera safe for the kernels, which do no bounds checks."""

import numba
import numpy as np

from unjello.core.events import Size

_MAX_PACKET_DURATION_US = 60_000_000
_MIN_OUTLIER_US = 10_000


def is_valid_packet(events: np.ndarray, sensor_size: Size) -> bool:
    """Return whether the events of a non-empty packet are within `sensor_size` and in time order."""
    return bool(_check_words(events.view(np.int64), *sensor_size))


def sanitize_events(events: np.ndarray, sensor_size: Size) -> np.ndarray:
    """Return `events` sorted by timestamp, without timestamp outliers or coordinates outside `sensor_size`."""
    if not len(events) or is_valid_packet(events, sensor_size):
        return events
    t = events["t"]
    low_us, high_us = np.sort(t)[[len(t) // 10, -1 - len(t) // 10]].tolist()
    margin_us = max(high_us - low_us, _MIN_OUTLIER_US)
    is_inside = (events["x"] < sensor_size[0]) & (events["y"] < sensor_size[1])
    kept = np.flatnonzero(is_inside & (t >= low_us - margin_us) & (t <= high_us + margin_us))
    return events.take(kept[np.argsort(t[kept], kind="stable")])


@numba.njit(nogil=True, cache=True)
def _check_words(words: np.ndarray, width: int, height: int) -> bool:
    # The bitwise OR of the margins is negative once any margin is. This form vectorizes.
    margins, next_words = _compute_margin(words[-1], width, height), words[2:]
    for i in range(len(next_words)):
        margins |= _compute_margin(words[i], width, height) if i & 1 else next_words[i] - words[i]
    return margins >= 0 and 0 <= words[-2] - words[0] < _MAX_PACKET_DURATION_US


@numba.njit(inline="always")
def _compute_margin(packed: int, width: int, height: int) -> int:
    return (width - 1 - (packed & 0xFFFF)) | (height - 1 - (packed >> 16 & 0xFFFF))
