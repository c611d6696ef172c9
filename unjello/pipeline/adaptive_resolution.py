"""Load control: holds the camera's frame rate on a slow machine by subsampling events and downscaling frames."""

from collections import deque
from dataclasses import dataclass, replace
from math import prod
from statistics import median

import cv2
import numpy as np

from unjello.core.events import Packets, Size, get_subsampled_indices, select_events, slice_events
from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest

_EVENTS_PER_PIXEL_COST = 12  # a frame pixel takes about as long as this many events
_DOWNSCALE_FACTORS = (1, 1.5, 2, 3, 4, 6, 8, 12)
_MIN_DOWNSCALED_SIDE_PX = 270  # a frame with a shorter side is not downscaled further
_MAX_SUBSAMPLE_STRIDE = 8
_MIN_EVENT_PIXELS_PER_FRAME_PIXEL = 0.19  # with fewer, events are too coarse to locate an edge
_LOAD_SAMPLE_COUNT, _OVERLOAD_SAMPLE_COUNT = 9, 5
# Load is the fraction of the workers' time that every frame would need. Above 1, frames are dropped.
_MAX_LOAD, _SEVERE_LOAD = 0.92, 1.6
_RECOVERY_MARGIN = 0.8
_PREFERRED_SIDE_PX = 540  # a larger frame is downscaled below this only under a severe load
_STEP_RATIO_RANGE = (1.05, 2.25)


@dataclass
class _Level:
    factor_index: int = 0
    subsample_stride: int = 1
    max_load: float = _MAX_LOAD  # above it, the next level was entered
    exit_load: float = 0.0  # the load that it was left with
    step_ratio: float | None = None  # the previous level's load over this one's, as measured on entering


class AdaptiveResolutionController:
    """Keeps a stack of levels, each cheaper than the one before, and returns to one when it would fit again."""

    def __init__(self, worker_count: int, can_downscale: bool = True) -> None:
        self._worker_count = worker_count
        self._factors = _DOWNSCALE_FACTORS if can_downscale else _DOWNSCALE_FACTORS[:1]
        self._levels = [_Level()]
        self._loads = deque[float](maxlen=_LOAD_SAMPLE_COUNT)
        self._downscaled_frames: dict[Frame, Frame] = {}
        self._subsampler = _EventSubsampler((0, 0), 1)

    def reduce_request(self, request: CorrectionRequest) -> tuple[CorrectionRequest, int]:
        """Return `request` at the current resolution, and its event subsample stride. Calls must not overlap."""
        level = self._levels[-1]
        factor, stride = self._factors[level.factor_index], level.subsample_stride
        if (self._subsampler.event_size, self._subsampler.stride) != (request.event_size, stride):
            self._subsampler = _EventSubsampler(request.event_size, stride)
        if factor == stride == 1:
            self._downscaled_frames = {}
            return request, 1
        size = round(request.frame.size[0] / factor), round(request.frame.size[1] / factor)
        # Each frame and each event belongs to three requests, and is reduced once.
        cached = {frame: small for frame, small in self._downscaled_frames.items() if small.size == size}
        self._downscaled_frames = {
            frame: cached.get(frame) or _downscale_frame(frame, size)
            for frame in {request.frame, *request.neighbor_frames}
        }
        reduced = replace(request, packets=()).downsample(self._downscaled_frames, stride)
        packets = request.packets if stride == 1 else self._subsampler.subsample_packets(request.packets)
        return replace(reduced, packets=packets), stride

    def record_load(self, reduced: CorrectionRequest, duration_periods: float) -> None:
        """Record how many frame periods a reduced request took, and change the level if need be."""
        if reduced.is_single_frame:  # it has no real period
            return
        self._loads.append(duration_periods / self._worker_count)
        is_severe = len(self._loads) >= _OVERLOAD_SAMPLE_COUNT and min(self._loads) > _SEVERE_LOAD
        if len(self._loads) < _LOAD_SAMPLE_COUNT and not is_severe:
            return
        load, level, previous = median(self._loads), self._levels[-1], self._levels[-2:][0]
        if level.step_ratio is None:
            level.step_ratio = float(np.clip(previous.exit_load / max(load, 1e-6), *_STEP_RATIO_RANGE))
        if load > _MAX_LOAD and (next_level := self._choose_next_level(reduced, level)) and load > level.max_load:
            level.exit_load = load
            self._levels.append(next_level)
        elif (index := self._find_affordable_level(load)) is not None:
            del self._levels[index + 1 :]
        else:
            return
        self._loads.clear()

    def _find_affordable_level(self, load: float) -> int | None:
        """Return the index of the first earlier level whose predicted load is safely within its limit."""
        for index, level in enumerate(self._levels[:-1]):
            predicted_load = load * prod(later.step_ratio or 1 for later in self._levels[index + 1 :])
            if predicted_load < _RECOVERY_MARGIN * level.max_load:
                return index
        return None

    def _choose_next_level(self, reduced: CorrectionRequest, level: _Level) -> _Level | None:
        """Events are subsampled first, while they are a significant cost. It also sets `level.max_load`."""
        (width, height), index, stride = reduced.frame.size, level.factor_index, level.subsample_stride
        can_downscale = min(width, height) >= _MIN_DOWNSCALED_SIDE_PX and index + 1 < len(self._factors)
        next_side_px = min(width, height) * self._factors[index] / self._factors[index + can_downscale]
        is_preferred_size = index > 0 and round(next_side_px) < _PREFERRED_SIDE_PX <= min(width, height)
        event_cost_ratio = sum(map(len, reduced.packets)) / (width * height * _EVENTS_PER_PIXEL_COST)
        next_event_pixels = reduced.event_size[0] * reduced.event_size[1] * (stride / (stride + 1)) ** 2
        if (
            stride < _MAX_SUBSAMPLE_STRIDE
            and next_event_pixels >= _MIN_EVENT_PIXELS_PER_FRAME_PIXEL * width * height
            and event_cost_ratio > (0.25 if can_downscale and not is_preferred_size else 0.1)
        ):
            level.max_load = _MAX_LOAD
            return _Level(index, stride + 1)
        level.max_load = _SEVERE_LOAD if is_preferred_size else _MAX_LOAD
        return _Level(index + 1, stride) if can_downscale else None


def _downscale_frame(frame: Frame, size: Size) -> Frame:
    """Halve, then resize linearly: OpenCV's area filter is slow at any other ratio."""
    image = frame.image
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_AREA)
    return replace(frame, image=image if image.shape[1::-1] == size else cv2.resize(image, size))


class _EventSubsampler:
    """Subsamples a window of packets that slides forward, touching only the new ones."""

    def __init__(self, event_size: Size, stride: int) -> None:
        self.event_size, self.stride = event_size, stride
        self._previous_packets: Packets = ()
        self._subsampled: list[np.ndarray] = []

    def subsample_packets(self, packets: Packets) -> list[np.ndarray]:
        previous_ids, ids = [*map(id, self._previous_packets)], [*map(id, packets)]
        overlap = previous_ids[previous_ids.index(ids[0]) :] if ids and ids[0] in previous_ids else []
        overlap_count = len(overlap) if overlap == ids[: len(overlap)] else 0
        retained = slice_events(self._subsampled, packets[0]["t"][0], np.inf) if overlap_count else []
        indices = get_subsampled_indices(self.event_size, self.stride)
        self._subsampled = retained + select_events(packets[overlap_count:], self.event_size, *indices)
        self._previous_packets = packets
        return self._subsampled
