"""The event dtype, and operations on sequences of event packets."""

from bisect import bisect_left
from collections.abc import Sequence

import numba
import numpy as np

# The layout of an AEDAT 4 event, so a decompressed packet is used without a copy.
EVENT_DTYPE = np.dtype({"names": ["t", "x", "y", "on"], "formats": ["<i8", "<u2", "<u2", "u1"], "itemsize": 16})

Size = tuple[int, int]  # width, height
Packets = Sequence[np.ndarray]  # non-empty EVENT_DTYPE arrays in time order


def make_events(t_us: np.ndarray, x: np.ndarray, y: np.ndarray, on: np.ndarray) -> np.ndarray:
    events = np.zeros(len(t_us), EVENT_DTYPE)
    events["t"], events["x"], events["y"], events["on"] = t_us, x, y, on
    return events


def slice_events(packets: Packets, start_us: float, end_us: float) -> list[np.ndarray]:
    """Return the events with start_us <= t < end_us, as views."""
    # numpy compares its integers with floats slowly, and np.searchsorted would copy the strided column first.
    first = bisect_left(packets, start_us, key=lambda packet: packet["t"].item(-1))
    last = bisect_left(packets, end_us, key=lambda packet: packet["t"].item(0))
    kept = list(packets[first:last])
    if kept:
        kept[0] = kept[0][bisect_left(kept[0]["t"], start_us, key=int) :]
        kept[-1] = kept[-1][: bisect_left(kept[-1]["t"], end_us, key=int)]
    return [packet for packet in kept if len(packet)]


def select_events(packets: Packets, size: Size, columns: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Return the events of some columns and rows, as those of a smaller sensor that has only these."""
    new_x, new_y = np.full(size[0], -1, np.int32), np.full(size[1], -1, np.int32)
    new_x[columns], new_y[rows] = np.arange(len(columns)), np.arange(len(rows))
    kept, count = np.empty(sum(map(len, packets)), EVENT_DTYPE), 0
    for packet in packets:
        count = _select_packet(packet, new_x, new_y, kept, count)
    return [kept[:count]] if count else []


@numba.njit(nogil=True, cache=True)
def _select_packet(packet: np.ndarray, new_x: np.ndarray, new_y: np.ndarray, kept: np.ndarray, count: int) -> int:
    for i in range(len(packet)):
        # Written always and kept sometimes: a branch here would be mispredicted.
        event, slot = packet[i], kept[np.uint64(count)]
        x, y = new_x[event["x"]], new_y[event["y"]]
        slot["t"], slot["x"], slot["y"], slot["on"] = event["t"], x, y, event["on"]
        count += (x | y) >= 0
    return count


@numba.njit(nogil=True, cache=True)
def accumulate_counts(counts: np.ndarray, packet: np.ndarray, off_weight: int) -> None:
    """Add 1 to a pixel of `counts` for each ON event and `off_weight` for each OFF event."""
    for event in packet:
        counts[event["y"], event["x"]] += 1 if event["on"] else off_weight


def get_subsampled_indices(size: Size, subsample_stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and rows that are left when one in `subsample_stride` is kept."""
    return np.arange(0, size[0], subsample_stride), np.arange(0, size[1], subsample_stride)
