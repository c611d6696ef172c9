"""In-order streams of device work: CUDA streams with graphs, or plain calls on other devices."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_MAX_GRAPH_COUNT = 8  # per stream


class Recorded[Value](NamedTuple):
    """Tensors whose computation is queued on some stream, and the event that follows it."""

    value: Value
    event: torch.cuda.Event | None = None

    def acquire(self) -> Value:
        """Return the value for use on the current stream, without blocking the host."""
        if self.event is not None:
            stream = torch.cuda.current_stream(self.event.device)
            stream.wait_event(self.event)
            for leaf in tree_leaves(self.value):
                if isinstance(leaf, Tensor) and leaf.is_cuda:
                    leaf.record_stream(stream)  # or the allocator could reuse it while this stream still reads it
        return self.value

    def wait(self) -> Value:
        """Block the calling thread until the value is computed."""
        if self.event is not None:
            self.event.synchronize()
        return self.value


class Stream:
    """Runs work in the order of the calls. Everything but `allocate_staging` is called with the stream active."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_idle(self) -> bool:
        return True

    def allocate_staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return host memory for `upload`."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def upload(self, staging: Tensor, destination: Tensor | None = None) -> Tensor:
        return staging.to(self.device) if destination is None else destination.copy_(staging)

    def download(self, tensor: Tensor) -> Tensor:
        """The result is valid after `Recorded.wait`."""
        return tensor.cpu()

    def record[Value](self, value: Value) -> Recorded[Value]:
        return Recorded(value)

    def run_static[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, for a function whose operations depend on no tensor's values.

        `arguments` and the result are nested tuples. Arguments other than tensors must be hashable.
        """
        return function(*arguments)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class CudaStream(Stream):
    """Copies go through torch's cache of pinned memory, which reuses a block only after its copy has finished."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        # Any thread that frees a downloaded image records an event on `_stream`, which must not be captured. Each
        # capture stream has its own cuBLAS workspace; torch takes streams of this priority from a separate pool.
        self._capture_stream = torch.cuda.Stream(device, priority=-1)
        self._graphs = dict[Hashable, _Graph]()

    def activate(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def is_idle(self) -> bool:
        return self._stream.query()

    def allocate_staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def upload(self, staging: Tensor, destination: Tensor | None = None) -> Tensor:
        if destination is None:
            return staging.to(self.device, non_blocking=True)
        return destination.copy_(staging, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return self.allocate_staging(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def record[Value](self, value: Value) -> Recorded[Value]:
        event = torch.cuda.Event(blocking=True)  # a waiting thread sleeps instead of spinning
        event.record(self._stream)
        return Recorded(value, event)

    def run_static[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        leaves, structure = tree_flatten(arguments)
        # The key keeps alive the objects whose tensors the graph reads.
        key = function, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in self._graphs:
            static = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            graph, outputs = self._capture(lambda: function(*tree_unflatten(static, structure)))
            self._graphs[key] = _Graph(graph, [leaf for leaf in static if isinstance(leaf, Tensor)], outputs)
        graph, inputs, outputs = self._graphs[key]
        for static_input, tensor in zip(inputs, (leaf for leaf in leaves if isinstance(leaf, Tensor)), strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return tree_map_only(Tensor, torch.clone, outputs)  # the next replay overwrites them

    def _capture(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """The graphs of one stream never overlap, so they share one memory pool, which is freed only as a whole."""
        self._stream.synchronize()
        if len(self._graphs) >= _MAX_GRAPH_COUNT:
            self._graphs.clear()
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        with torch.cuda.stream(self._capture_stream):
            call()  # creates constants, cuDNN plans and the cuBLAS workspace
            self._capture_stream.synchronize()
            torch.cuda.empty_cache()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads keep waiting for events
            try:
                return graph, call()
            finally:
                graph.capture_end()


def create_stream(device: torch.device) -> Stream:
    return CudaStream(device) if device.type == "cuda" else Stream(device)
