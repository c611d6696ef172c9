"""The backend's interface to the pipeline: its callers' threads prepare requests and wait, and the worker queues."""

import copy
import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from unjello.core.disparity import Disparity
from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.estimation.observation import Observation
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.base import Backend
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.backends.device.encoding import EventInputs, Settings, encode_request, pack_parameters
from unjello.model.backends.device.measurement import pack_disparity, unpack_disparity
from unjello.model.backends.device.ring_buffers import DeviceFrame
from unjello.model.backends.device.streams import Recorded
from unjello.model.backends.device.worker import DeviceWorker, Measurement, Outputs
from unjello.model.backends.prediction import check_frame_size, predict_image
from unjello.model.encoding import COVERAGE, ENCODED_FIELDS, ESTIMATE
from unjello.model.header import CAPABILITIES
from unjello.model.network import Network
from unjello.model.result import CorrectionFields, CorrectionResult
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.rectification import get_rectification

_MAX_PINNED_IMAGE_COUNT = 32  # a caller that keeps more gets copies, because pinned memory is never swapped or freed
_worker_lock = threading.Lock()


@cache
def _get_worker(device: torch.device) -> DeviceWorker:
    """Backends on one device share its ring buffers and streams."""
    return DeviceWorker(device)


class DeviceObservation(Observation):
    """An observation whose measurement is queued on a device. The host downloads its disparity only if it asks."""

    def __init__(self, observation: Observation, worker: DeviceWorker, last: Observation | None = None) -> None:
        """`last` is the stream's last observation, for when a fit on another thread has already released it."""
        request, epipole = observation.request, observation.epipole
        previous = (observation.previous or last) if observation.has_disparity else None
        super().__init__(request, observation.sensor_model, epipole, None)
        self.has_disparity, self.worker = observation.has_disparity, worker
        start: Future[Recorded[Measurement]] | np.ndarray | None = None
        if previous is not None and previous.request.frame.size == request.frame.size:
            if isinstance(previous, DeviceObservation) and previous.worker is worker:
                start = previous.measured
            elif (disparity := previous.get_disparity()) is not None:
                start = pack_disparity(disparity)
        rectification = epipole and get_rectification(epipole, EventRegistration(request).static_map)
        self.measured: Future[Recorded[Measurement]] = worker.submit(
            worker.measure, request, self.sensor_model, rectification, start
        )

    def get_disparity(self) -> Disparity | None:
        try:
            disparity = self.measured.result().wait().disparity if self.has_disparity else None
            return None if disparity is None else unpack_disparity(disparity.cpu().numpy())
        except RuntimeError:  # the device has failed, so the host estimates it anew
            return super().get_disparity()


class DeviceBackend(Backend):
    """If the device runs out of memory or fails, it logs a warning and hands all further work to a CPU backend."""

    def __init__(
        self,
        network: Network,
        device: str,
        load_fallback: Callable[[], Backend] | None = None,
        uses_half_precision: bool | None = None,
    ) -> None:
        """By default the fallback runs `network` in torch, and convolutions are in half precision except on the CPU."""
        self.capabilities, self.device = CAPABILITIES[network.architecture], device
        self._architecture, self._load_fallback = (
            network.architecture,
            load_fallback or partial(TorchBackend, network, "cpu"),
        )
        self._fallback: Backend | None = None
        self.device_error: RuntimeError | None = None  # the cause of the fallback
        self._lock, self._pinned_images = threading.Lock(), weakref.WeakValueDictionary[int, np.ndarray]()
        self._fit_executor = None if device == "cpu" else ThreadPoolExecutor(1, "unjello-fit")
        try:
            resolved = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
            is_half = device != "cpu" if uses_half_precision is None else uses_half_precision
            self.model = DeviceModel(network, resolved, is_half)
            with _worker_lock:
                self.worker = _get_worker(resolved)
        except RuntimeError as error:
            self._start_fallback(error)

    def update_state(self, request: CorrectionRequest, state: StreamState) -> StreamState:
        """Also queue the request's upload and measurement, which need the stream's order."""
        if self._fallback is not None:
            return self._fallback.update_state(request, state)
        check_frame_size(self._architecture, request.frame.size)
        if state.fit_executor is None:
            state = replace(state, fit_executor=self._fit_executor)
        updated = super().update_state(request, state)
        if updated.observation is None or updated.observation is state.observation:
            return updated
        return replace(updated, observation=DeviceObservation(updated.observation, self.worker, state.observation))

    def warm_up(self, request: CorrectionRequest) -> None:
        """Also capture the graph on every stream."""
        state = self.update_state(request, StreamState())
        self.correct(request, state)
        if self._fallback is None and (request.has_events or not self.capabilities.uses_events):
            for stream_index in range(1, self.worker.stream_count):
                self._run_model(request, state, stream_index)

    def _run_model(
        self, request: CorrectionRequest, state: StreamState, stream_index: int | None = None
    ) -> CorrectionResult:
        if (fallback := self._fallback) is None:
            try:
                return self._run_on_device(request, state, stream_index)
            except RuntimeError as error:  # the base class of torch's errors for memory, CUDA, cuDNN, cuBLAS and MPS
                fallback = self._start_fallback(error)
        return fallback.correct(request, state)

    def _run_on_device(
        self, request: CorrectionRequest, state: StreamState, stream_index: int | None
    ) -> CorrectionResult:
        check_frame_size(self._architecture, request.frame.size)
        worker, frame, observation, voxels = self.worker, request.frame, None, None
        if self.capabilities.uses_events:
            observation = self._move_to_device(state.observe(request))
            if self.capabilities.uses_voxels:
                voxels = worker.submit(worker.make_voxels, request, observation.sensor_model)
        packed = pack_parameters(request, (observation or state).sensor_model, observation is not None)
        arguments = self.model, request, packed, observation and observation.measured, voxels, stream_index
        recorded = worker.submit(worker.correct, *arguments).result()
        outputs, host_image = recorded.wait()
        device_image = Recorded(outputs.image, recorded.event)

        def load_fields() -> CorrectionFields:
            try:
                flows, planes, agreement = (tensor.cpu().numpy() for tensor in outputs[1:])
            except RuntimeError as error:
                return self._start_fallback(error).correct(request, state).load_fields()
            disparity = None if observation is None else observation.get_disparity()
            return CorrectionFields(flows, planes[0], planes[1], agreement, disparity)

        def load_tensor() -> Tensor:
            image = device_image.acquire().view(frame.image.shape)
            return image.view(torch.uint16) if image.dtype == torch.int16 else image

        output = Frame(self._adopt_image(host_image, frame), round(request.target_us), 0, frame.bits)
        return CorrectionResult(
            output, request, observation is not None and request.has_events, load_fields, load_tensor
        )

    def _move_to_device(self, observation: Observation) -> DeviceObservation:
        if isinstance(observation, DeviceObservation) and observation.worker is self.worker:
            return observation
        return DeviceObservation(observation, self.worker)

    def _adopt_image(self, host_image: Tensor, frame: Frame) -> np.ndarray:
        pixels = host_image.numpy()
        with self._lock:
            if is_kept_pinned := len(self._pinned_images) < _MAX_PINNED_IMAGE_COUNT:
                self._pinned_images[id(pixels)] = pixels
        return (pixels if is_kept_pinned else pixels.copy()).view(frame.image.dtype).reshape(frame.image.shape)

    def _start_fallback(self, error: RuntimeError) -> Backend:
        with self._lock:
            if self._fallback is None:
                cause = "ran out of memory" if isinstance(error, torch.OutOfMemoryError) else "failed"
                detail = str(error).partition("\n")[0]
                logging.getLogger("unjello").warning(
                    "Device %s %s, so correction continues on the CPU: %s", self.device, cause, detail
                )
                self.device_error = error
                self._fallback, self.device = self._load_fallback(), "cpu"
            return self._fallback


class DeviceModel:
    """From a request's tensors to its image: the part of the work that is one CUDA graph."""

    def __init__(self, network: Network, device: torch.device, uses_half_precision: bool) -> None:
        self._network = copy.deepcopy(network).requires_grad_(False).eval().to(device)
        self._device_type, self._uses_half_precision = device.type, uses_half_precision
        # They were allocated on another stream than the one that converts them, so they must outlive the conversion.
        self._float32_weights = [weight.data for weight in self._network.parameters()]
        for module in self._network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.register_forward_pre_hook(_convert_weights_under_autocast)

    def __call__(
        self, settings: Settings, parameters: Tensor, frames: tuple[DeviceFrame, ...], events: EventInputs | None
    ) -> Outputs:
        encoded = encode_request(settings, parameters, frames, events)
        inputs = (getattr(encoded, name)[None] for name in ("images", "white_level", *ENCODED_FIELDS))
        with torch.autocast(self._device_type, torch.float16, self._uses_half_precision, cache_enabled=False):
            image, flows = predict_image(self._network, *inputs)
        image = image.transpose(0, 1).contiguous() if settings.is_column_wise else image
        planes = torch.stack([encoded.planes[ESTIMATE], encoded.planes[COVERAGE]]).to(torch.uint8)
        return Outputs(image if image.dtype == torch.uint8 else image.short(), flows.float(), planes, encoded.agreement)


def _convert_weights_under_autocast(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Convert a layer once, where autocast would cast its weights in every frame. Other layers stay in float32."""
    if module.weight.dtype == torch.float32 and torch.is_autocast_enabled(inputs[0].device.type):
        module.half().to(memory_format=torch.channels_last)
