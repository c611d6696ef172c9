"""The device backend as a whole: on CUDA where there is a GPU, and else on torch's CPU device."""

import ctypes
import logging
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from gpu_input import simulate_loop
from test_torch_ops import DEVICE, change_shutter, get_side_by_side_requests
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from unjello.core.events import slice_events
from unjello.core.frames import Frame
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.backends.device.backend import DeviceBackend
from unjello.model.backends.device.streams import CudaStream, create_stream
from unjello.model.backends.device.worker import DeviceWorker
from unjello.model.backends.loading import resolve_device
from unjello.model.header import SHIPPED_WEIGHTS
from unjello.model.weights import load_network

aten = torch.ops.aten


@cache
def get_loop():
    return simulate_loop((160, 96), frame_count=4)


@cache
def get_network(name):
    return load_network(SHIPPED_WEIGHTS[name])


def make_backend(name="live", **options):
    return DeviceBackend(get_network(name), str(DEVICE), lambda: pytest.fail("The device backend failed."), **options)


def correct_all(backend, requests):
    state = StreamState()
    return [backend.correct(request, state := backend.update_state(request, state)) for request in requests]


def convert_frames(request, convert):
    names = "previous_frame", "frame", "next_frame"
    return replace(request, **{name: convert(getattr(request, name)) for name in names})


def remove_events(request, start_us, end_us):
    before = slice_events(request.packets, -np.inf, request.target_us + start_us)
    return replace(request, packets=before + slice_events(request.packets, request.target_us + end_us, np.inf))


@pytest.mark.parametrize(
    ("name", "uses_half_precision"), [("live", False), ("live", True), ("tma", None), ("jamnet", None)]
)
def test_psnr_is_within_a_tenth_of_a_db_of_the_cpu(name, uses_half_precision):
    requests, ground_truth = get_loop().make_requests(1), get_loop().ground_truths[0]
    backends = make_backend(name, uses_half_precision=uses_half_precision), TorchBackend(get_network(name), "cpu")
    actual_db, expected_db = (
        cv2.PSNR(correct_all(backend, requests)[0].output.image, ground_truth) for backend in backends
    )
    assert actual_db == pytest.approx(expected_db, abs=0.1)
    assert actual_db > cv2.PSNR(requests[0].frame.image, ground_truth) + 2


REQUEST_VARIANTS = {
    "column-wise": lambda request: change_shutter(request, "left"),
    "gray 12-bit": lambda request: convert_frames(
        request, lambda frame: Frame(frame.grey.astype(np.uint16) * 16, frame.stamp_us, frame.exposure_us, 12)
    ),
    "single frame": lambda request: replace(request, previous_frame=None, next_frame=None),
    "single frame without events": lambda request: replace(request, previous_frame=None, next_frame=None, packets=()),
    "event gap at the target": lambda request: remove_events(request, -5000, 3000),
}


@pytest.mark.parametrize("variant", REQUEST_VARIANTS)
def test_image_and_fields_match_the_cpu(variant):
    request = REQUEST_VARIANTS[variant](get_loop().make_requests(1)[0])
    actual, expected = (
        backend.correct(request, StreamState())
        for backend in (make_backend(), TorchBackend(get_network("live"), "cpu"))
    )
    assert actual.output.image.dtype == expected.output.image.dtype
    assert actual.used_events == expected.used_events
    assert cv2.PSNR(actual.output.image, expected.output.image, request.frame.white_level) > 42
    assert np.median(np.abs(actual.get_flow() - expected.get_flow())) < 0.05
    assert np.mean(actual.get_trusted_mask() == expected.get_trusted_mask()) > 0.98
    assert actual.get_tensor().device == DEVICE
    np.testing.assert_array_equal(actual.get_tensor().cpu().numpy(), actual.output.image)


def test_side_by_side_stream_matches_the_cpu_and_either_backend_continues_it():
    device, cpu, requests = make_backend(), TorchBackend(get_network("live"), "cpu"), get_side_by_side_requests()
    requests = [*requests, replace(requests[-1], target_us=requests[-1].target_us + 5000)]
    state = StreamState()
    for backend, request, expected in zip(
        (device, device, cpu, device, device), requests, correct_all(cpu, requests), strict=True
    ):
        actual = backend.correct(request, state := backend.update_state(request, state))
        assert cv2.PSNR(actual.output.image, expected.output.image) > 40
        assert np.median(np.abs(actual.get_disparity().disparity_px - expected.get_disparity().disparity_px)) < 0.05


@pytest.mark.parametrize("method", ["measure", "correct"])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory.\nMore"), RuntimeError("CUDA error: lost")]
)
def test_device_failure_continues_on_the_cpu_with_one_warning(method, error, monkeypatch, caplog):
    def fail(*_):
        raise error

    backend, requests = DeviceBackend(get_network("live"), str(DEVICE)), get_side_by_side_requests()[:3]
    backend.correct(requests[0], state := backend.update_state(requests[0], StreamState()))
    monkeypatch.setattr(DeviceWorker, method, fail)
    with caplog.at_level(logging.WARNING, "unjello"):
        results = [backend.correct(request, state := backend.update_state(request, state)) for request in requests[1:]]
    (message,) = caplog.messages
    assert "continues on the CPU" in message and str(error).splitlines()[0] in message
    assert backend.device == "cpu"
    assert all(result.used_events and result.get_disparity() is not None for result in results)


class HostAccessRecorder(TorchDispatchMode):
    """Records the operations that would make the host wait for a GPU, or copy to it from pageable memory.

    With "meta" as the default device, it also records any tensor that is created without a device.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.count = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        is_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            is_dependent = any(index.dtype == torch.bool for index in tree_leaves(args[1]) if index is not None)
        has_default_device = (kwargs or {}).get("device") == torch.device("meta")
        if (
            is_dependent
            or has_default_device
            or operation.overloadpacket in (aten.lift_fresh, aten._linalg_check_errors)
        ):
            self.operations.append(operation)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", SHIPPED_WEIGHTS)
def test_per_frame_path_never_synchronizes_with_the_host(name, monkeypatch):
    backend, recorder = make_backend(name), HostAccessRecorder()
    requests = [
        remove_events(change_shutter(request, "down", 12_000), -5000, 3000) for request in get_side_by_side_requests()
    ]
    backend.correct(requests[0], state := backend.update_state(requests[0], StreamState()))
    backend.correct(requests[1], state := backend.update_state(requests[1], state))

    stream_type, staging_pointers = type(create_stream(DEVICE)), set()
    allocate_staging, to_numpy = stream_type.allocate_staging, torch.Tensor.numpy

    def record_staging(*arguments):
        staging_pointers.add((tensor := allocate_staging(*arguments)).data_ptr())
        return tensor

    def convert_staging(tensor):
        assert tensor.data_ptr() in staging_pointers
        return to_numpy(tensor)

    submit = backend.worker.submit

    def run_recorded(function, *arguments):
        with recorder, torch.device("meta"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "numpy", convert_staging)
            patch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("tolist synchronizes."))
            return function(*arguments)

    monkeypatch.setattr(stream_type, "allocate_staging", record_staging)
    monkeypatch.setattr(backend.worker, "submit", lambda *arguments: submit(run_recorded, *arguments))
    backend.correct(requests[2], backend.update_state(requests[2], state))
    assert recorder.count > 100
    assert recorder.operations == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor([1.0], device="cpu"),
        lambda _: torch.ones(1),
    ],
)
def test_host_access_recorder_finds_synchronization(function):
    values = torch.ones(3)
    with HostAccessRecorder() as recorder, torch.device("meta"):
        function(values)
    assert recorder.operations


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays the captured operations on the captured tensors, with the captured numbers."""

    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation, args, kwargs or {}, result := operation(*args, **kwargs or {})))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def replay(self):
        for operation, args, kwargs, captured in self.calls:
            for destination, source in zip(tree_leaves(captured), tree_leaves(operation(*args, **kwargs)), strict=True):
                if destination.data_ptr() != source.data_ptr():
                    destination.copy_(source)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests replay real graphs")
def test_replayed_graphs_follow_each_requests_frames_events_and_timing(monkeypatch):
    requests = [
        replace(request, target_us=request.target_us + 3000 * n)
        for n, request in enumerate(get_side_by_side_requests()[:3])
    ]
    expected, graphs = correct_all(make_backend(), requests), []
    for name in ("Stream", "Event", "current_stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.Event.return_value.device = DEVICE
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(FakeGraph()) or graphs[-1])
    monkeypatch.setattr(CudaStream, "allocate_staging", lambda _, shape, dtype: torch.empty(shape, dtype=dtype))
    monkeypatch.setattr("unjello.model.backends.device.worker.create_stream", CudaStream)
    backend = make_backend()
    backend.worker = DeviceWorker(DEVICE)
    for actual, reference in zip(correct_all(backend, requests), expected, strict=True):
        np.testing.assert_array_equal(actual.get_tensor().numpy(), reference.output.image)
        np.testing.assert_array_equal(actual.get_disparity().offset_px, reference.get_disparity().offset_px)
    assert len(graphs) == 2  # the disparity, and the correction


def test_auto_is_the_cpu_without_importing_torch_where_there_is_no_nvidia_driver(monkeypatch):
    def load_library(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it now raises
    assert resolve_device("auto") == "cpu"
