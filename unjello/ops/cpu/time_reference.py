"""The change of time reference on real events (Eq. 9 and 10 of the time-aware paper).

With each row's clock set back by that row's delay, every rolling-shutter frame shows one instant. A frame can then be
held out and predicted from its neighbors, which gives a ground truth without a global-shutter camera.
"""

from dataclasses import replace

import numba
import numpy as np

from unjello.core.disparity import Disparity
from unjello.core.events import EVENT_DTYPE, Packets, Size
from unjello.core.request import CorrectionRequest
from unjello.core.shutter import Shutter
from unjello.ops.cpu.registration import EventRegistration


def hold_out_frame(
    request: CorrectionRequest, from_previous: bool = True, disparity: Disparity | None = None
) -> CorrectionRequest:
    """Return a request whose target is `request.frame`, which it lacks. `request` must have both neighbors."""
    assert request.previous_frame is not None and request.next_frame is not None
    row_delay_us, shutter = (
        EventRegistration(request, disparity).row_delay_us,
        Shutter(0, request.rig.shutter.direction),
    )
    return replace(
        request,
        rig=replace(request.rig, shutter=shutter),
        frame=request.previous_frame if from_previous else request.next_frame,
        previous_frame=None if from_previous else request.previous_frame,
        next_frame=request.next_frame if from_previous else None,
        target_us=shutter.compute_target_time_us(request.frame),
        packets=shift_event_timestamps(request.packets, request.event_size, row_delay_us),
    )


def shift_event_timestamps(packets: Packets, size: Size, delay_us: np.ndarray) -> Packets:
    """Eq. 10: return the same events, each earlier by its pixel's `delay_us`, in time order (by a counting sort)."""
    if not packets:
        return packets
    delays_us = np.ascontiguousarray(np.broadcast_to(np.rint(delay_us), size[::-1]), np.int32)
    first_us = min(int(packet["t"][0]) for packet in packets) - int(delays_us.max())
    offsets = np.zeros(max(int(packet["t"][-1]) for packet in packets) - first_us + 2, np.int64)
    result = np.zeros(sum(map(len, packets)), EVENT_DTYPE)
    for packet in packets:
        _count_timestamps(packet, delays_us, first_us, offsets[1:])
    offsets = offsets.cumsum()
    for packet in packets:
        _scatter_events(packet, delays_us, first_us, offsets, result)
    return [result]


@numba.njit(nogil=True, cache=True)
def _count_timestamps(packet: np.ndarray, delays_us: np.ndarray, first_us: int, counts: np.ndarray) -> None:
    for event in packet:
        counts[event["t"] - delays_us[event["y"], event["x"]] - first_us] += 1


@numba.njit(nogil=True, cache=True)
def _scatter_events(
    packet: np.ndarray, delays_us: np.ndarray, first_us: int, offsets: np.ndarray, result: np.ndarray
) -> None:
    for event in packet:
        t_us = event["t"] - delays_us[event["y"], event["x"]]
        slot = result[offsets[t_us - first_us]]
        slot["t"], slot["x"], slot["y"], slot["on"] = t_us, event["x"], event["y"], event["on"]
        offsets[t_us - first_us] += 1
