"""The one thread per device that queues all of its work. It never waits for the device, except to capture a graph.

upload stream        frames and events into the ring buffers; the sort that links each pixel's events
measurement stream   integration, voxels and the disparity, in stream order
correction streams   encoding, the network, compositing and the download; one frame each, side by side
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unjello.core.events import Size
from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import EventSensorModel
from unjello.model.backends.device import measurement
from unjello.model.backends.device.encoding import EventInputs, Settings
from unjello.model.backends.device.ring_buffers import PACKING_THREAD_COUNT, DeviceFrame, EventRing, FrameRing
from unjello.model.backends.device.streams import Recorded, Stream, create_stream
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.cpu.voxels import compute_voxel_span
from unjello.ops.rectification import Rectification
from unjello.ops.torch.events import make_voxel_grid
from unjello.ops.torch.registration import DeviceRegistration, get_device_registration

_MAX_CORRECTION_STREAM_COUNT = 6  # with the other two, as many as CUDA has hardware queues by default
_BYTES_PER_CORRECTION_STREAM = 4 << 30  # each holds its own graphs' memory


class Measurement(NamedTuple):
    registration: DeviceRegistration
    sums: Tensor
    disparity: Tensor | None
    row_positions: Tensor | None  # by `disparity`, for the next frame's integration


class Outputs(NamedTuple):
    image: Tensor  # (H, W, C) as captured: uint8, or int16 that holds uint16's bits
    flows: Tensor
    planes: Tensor  # the intensity estimate and the coverage
    agreement: Tensor


Correct = Callable[[Settings, Tensor, tuple[DeviceFrame, ...], EventInputs | None], Outputs]


class DeviceWorker:
    """`submit` is thread-safe. The other methods are for the functions that it runs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._executor = device, ThreadPoolExecutor(1, "unjello-device")
        upload_stream, self._measurement_stream = create_stream(device), create_stream(device)
        self.frames = FrameRing(upload_stream)
        self.events = EventRing(upload_stream, ThreadPoolExecutor(PACKING_THREAD_COUNT - 1, "unjello-packing"))
        memory_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        self.stream_count = min(max(memory_bytes // _BYTES_PER_CORRECTION_STREAM, 1), _MAX_CORRECTION_STREAM_COUNT)
        self._streams, self._next_stream_index = [create_stream(device) for _ in range(self.stream_count)], 0
        self._get_hot_indices = lru_cache(maxsize=4)(self._upload_hot_indices)

    def submit[Result](self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Calls run in the order of their submission."""
        return self._executor.submit(function, *arguments)

    def measure(
        self,
        request: CorrectionRequest,
        model: EventSensorModel,
        rectification: Rectification | None,
        previous: Future[Recorded[Measurement]] | np.ndarray | None,
    ) -> Recorded[Measurement]:
        """The twin of `Observation`. `previous` is an earlier result of this method, or a packed disparity."""
        stream, rig = self._measurement_stream, request.rig
        with stream.activate():
            static_map, is_aligned = EventRegistration(request).static_map, rig.alignment is not None
            registration = get_device_registration(static_map, is_aligned, rig.shutter.is_column_wise, self.device)
            disparity, row_positions = None, None
            if isinstance(previous, Future):
                earlier = previous.result().value
                disparity = earlier.disparity
                row_positions = earlier.row_positions if earlier.registration is registration else None
            elif previous is not None:
                disparity = _upload_array(stream, previous)
            if row_positions is None:
                offset_px = None if disparity is None else disparity[measurement.OFFSET]
                row_positions = registration.compute_row_positions(offset_px)

            target_us = request.event_target_us + model.latency_us
            window_us = (target_us + time_us for time_us in request.timing.get_event_window_us())
            events = self.events.get_events(request.packets, request.event_size, *window_us)
            sums = measurement.integrate_request(request, model, events, row_positions)
            sums = measurement.clean_sums(sums, model, self._get_hot_indices(model, request.event_size))
            if rectification is not None:
                maps = measurement.get_device_rectification(rectification, self.device)
                grays = tuple(frame.gray for frame in self._acquire_frames(request))
                parameters = _upload_array(stream, np.array([*request.normalized_timing, model.log_offset]))
                previous_disparity = sums.new_zeros(5, *maps.directions.shape[1:]) if disparity is None else disparity
                disparity, row_positions = stream.run_static(
                    _update_disparity, registration, maps, grays, sums, parameters, previous_disparity
                )
            return stream.record(Measurement(registration, sums, disparity, row_positions))

    def make_voxels(self, request: CorrectionRequest, model: EventSensorModel) -> Recorded[Tensor]:
        span_us = compute_voxel_span(request.timing).astype(float) * request.timing.period_us
        start_us, end_us = (request.event_target_us + model.latency_us + span_us).tolist()
        with self._measurement_stream.activate():
            events = self.events.get_events(request.packets, request.event_size, start_us, end_us)
            thresholds = model.on_threshold, model.off_threshold
            grid = make_voxel_grid(events, request.event_size, start_us, end_us, thresholds)
            grid.flatten(1).index_fill_(1, self._get_hot_indices(model, request.event_size), 0)
            return self._measurement_stream.record(grid)

    def correct(
        self,
        function: Correct,
        request: CorrectionRequest,
        packed: tuple[Settings, np.ndarray],
        measured: Future[Recorded[Measurement]] | None,
        voxels: Future[Recorded[Tensor]] | None,
        stream_index: int | None,
    ) -> Recorded[tuple[Outputs, Tensor]]:
        """Return the outputs of `function` and the host's copy of the image. By default the stream is a free one."""
        stream = self._streams[self._choose_stream_index() if stream_index is None else stream_index]
        with stream.activate():
            frames, events = self._acquire_frames(request), None
            if measured is not None:
                grid = None if voxels is None else voxels.result().acquire()
                events = EventInputs(*measured.result().acquire()[:3], grid)
            outputs = stream.run_static(function, packed[0], _upload_array(stream, packed[1]), frames, events)
            return stream.record((outputs, stream.download(outputs.image)))

    def _choose_stream_index(self) -> int:
        """Prefer the first streams, so that a light load captures no graphs on the others."""
        index = next((n for n, stream in enumerate(self._streams) if stream.is_idle()), self._next_stream_index)
        self._next_stream_index = (index + 1) % self.stream_count
        return index

    def _acquire_frames(self, request: CorrectionRequest) -> tuple[DeviceFrame, ...]:
        return tuple(self.frames.get_frame(frame).acquire() for frame in (request.frame, *request.neighbor_frames))

    def _upload_hot_indices(self, model: EventSensorModel, event_size: Size) -> Tensor:
        hot = model.hot[(model.hot < event_size[::-1]).all(1)]  # an index out of range would crash the device
        indices = hot[:, 0] * event_size[0] + hot[:, 1]
        return _upload_array(self._measurement_stream, indices, torch.int64)


def _upload_array(stream: Stream, array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    staging = stream.allocate_staging(array.shape, dtype)
    staging.numpy()[:] = array
    return stream.upload(staging)


def _update_disparity(
    registration: DeviceRegistration,
    rectification: measurement.DeviceRectification,
    grays: tuple[Tensor, ...],
    sums: Tensor,
    parameters: Tensor,
    previous: Tensor,
) -> tuple[Tensor, Tensor]:
    """`parameters` is the packed timing followed by the sensor's `log_offset`."""
    changes = measurement.measure_changes(
        registration, torch.stack(grays).float(), sums, parameters[:-1], parameters[-1]
    )
    disparity = measurement.estimate_disparity(changes, rectification, registration.event_size, previous)
    return disparity, registration.compute_row_positions(disparity[measurement.OFFSET])
