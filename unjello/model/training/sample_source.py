"""The interface between the trainer and its data, and the processes that render clips."""

import multiprocessing
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import cv2
import torch
from numpy.random import Generator
from threadpoolctl import threadpool_limits

from unjello.model.network import BatchType
from unjello.model.training.batches import ClipArrays, TrainingSample

ClipRenderer = Callable[[int], ClipArrays]  # from a seed; it must be picklable
MAX_VALIDATION_CLIP_COUNT = 96  # the first seeds are for validation

_worker_renderer: ClipRenderer


class SampleSource(ABC):
    """Its samples are stacked, and on the training device."""

    clip_count: int  # the training clips so far

    @abstractmethod
    def draw_samples(self, batch_type: BatchType, count: int, rng: Generator) -> TrainingSample: ...

    @abstractmethod
    def iterate_validation_samples(self, batch_type: BatchType) -> Iterator[TrainingSample]:
        """Yield the same samples on every call, from clips that training never draws."""


def create_render_pool(renderer: ClipRenderer, worker_count: int) -> Executor:
    """Return an executor whose tasks may call `render_clip`. With 0 workers, it is a thread of this process."""
    if not worker_count:
        return ThreadPoolExecutor(1, initializer=_set_renderer, initargs=(renderer,))
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_process, (renderer,))


def render_clip(seed: int) -> ClipArrays:
    return _worker_renderer(seed)


def _set_renderer(renderer: ClipRenderer) -> None:
    global _worker_renderer
    _worker_renderer = renderer


def _initialize_process(renderer: ClipRenderer) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent shuts the pool down
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    threadpool_limits(1)
    _set_renderer(renderer)
