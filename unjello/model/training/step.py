"""One optimizer step: forward, backward and update. On CUDA it is one graph, replayed on a stream of its own."""

import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from unjello.model.network import Batch
from unjello.model.training.batches import TrainingSample, make_batch
from unjello.model.training.optimizer import Optimizer

LossFunction = Callable[[Batch, Tensor], Tensor]  # of a batch and the progress

_MAX_QUEUED_STEPS = 3
_TIMED_STEP_COUNT = 3


class TrainingStep:
    """Runs eagerly, on any device."""

    def __init__(self, compute_loss: LossFunction, optimizer: Optimizer, device: torch.device) -> None:
        self._compute_loss, self._optimizer = compute_loss, optimizer
        self._progress, self._learning_rate = torch.zeros((), device=device), torch.zeros((), device=device)
        self.duration_s = 0.0  # of the latest step, if it has the device to itself
        self.capture_error: str | None = None  # why a CUDA step runs eagerly

    def prepare(self, samples: TrainingSample) -> None:
        """Do the one-time work for batches of this shape. No weight changes."""

    def run(self, samples: TrainingSample, progress: float, learning_rate: float) -> None:
        start_time = time.perf_counter()
        self._progress.fill_(progress)
        self._learning_rate.fill_(learning_rate)
        self._update_weights(samples)
        self.duration_s = time.perf_counter() - start_time

    def synchronize(self) -> None:
        """Wait until the weights hold the result of every step that was run."""

    def _update_weights(self, samples: TrainingSample) -> None:
        self._optimizer.step(self._compute_loss(make_batch(samples), self._progress), self._learning_rate)


class _CapturedStep(NamedTuple):
    samples: TrainingSample  # the graph's static inputs
    replay: Callable[[], None]
    duration_s: float


class CudaTrainingStep(TrainingStep):
    """Keeps one graph per batch shape. `run` returns before the step has finished."""

    def __init__(self, compute_loss: LossFunction, optimizer: Optimizer, device: torch.device) -> None:
        super().__init__(compute_loss, optimizer, device)
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[tuple[tuple[torch.Size, torch.dtype], ...], _CapturedStep] = {}
        # Samples are allocated on the caller's stream, so they must be kept until this stream has copied them.
        self._queue = deque[tuple[torch.cuda.Event, TrainingSample]]()

    def prepare(self, samples: TrainingSample) -> None:
        self.duration_s = self._get_captured_step(samples).duration_s

    def run(self, samples: TrainingSample, progress: float, learning_rate: float) -> None:
        step = self._get_captured_step(samples)
        while len(self._queue) >= _MAX_QUEUED_STEPS:
            self._queue.popleft()[0].synchronize()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for static_field, field in zip(step.samples, samples, strict=True):
                static_field.copy_(field)
            self._progress.fill_(progress)
            self._learning_rate.fill_(learning_rate)
            step.replay()
        self._queue.append((self._stream.record_event(), samples))
        self.duration_s = step.duration_s

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._queue.clear()

    def _get_captured_step(self, samples: TrainingSample) -> _CapturedStep:
        shapes = tuple((field.shape, field.dtype) for field in samples)
        if shapes not in self._captured:
            torch.cuda.synchronize(self._stream.device)
            with torch.cuda.stream(self._stream):
                self._captured[shapes] = self._capture(TrainingSample(*(field.clone() for field in samples)))
        return self._captured[shapes]

    def _capture(self, samples: TrainingSample) -> _CapturedStep:
        self._learning_rate.zero_()
        replay: Callable[[], None] = partial(self._update_weights, samples)
        replay()  # creates constants, cuDNN plans and workspaces
        try:
            # A failed capture can leave the allocator unusable for the other networks, so find the usual cause first.
            _run_without_synchronization(replay)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                replay()
            replay = graph.replay
        except RuntimeError as error:
            self.capture_error = describe_error(error)
        replay()
        self._stream.synchronize()
        start_time = time.perf_counter()
        for _ in range(_TIMED_STEP_COUNT):
            replay()
        self._stream.synchronize()
        return _CapturedStep(samples, replay, (time.perf_counter() - start_time) / _TIMED_STEP_COUNT)


def create_training_step(compute_loss: LossFunction, optimizer: Optimizer, device: torch.device) -> TrainingStep:
    """Distributed training runs eagerly, because its step includes a collective operation."""
    uses_graphs = device.type == "cuda" and not torch.distributed.is_initialized()
    return (CudaTrainingStep if uses_graphs else TrainingStep)(compute_loss, optimizer, device)


def _run_without_synchronization(function: Callable[[], None]) -> None:
    """Call `function`, raising RuntimeError at its first operation that makes the host wait for the device."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def describe_error(error: BaseException) -> str:
    """Return the first line of the message, and where the error was raised."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    location = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line} ({location})"
