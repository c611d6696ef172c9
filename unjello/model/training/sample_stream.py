"""An endless stream of new clips: worker processes render them into ring buffers on the training device.

Workers pass their samples through temporary files, which costs the training process less than a pipe does.
All copies run on the current CUDA stream, so a draw never sees a partly written sample.
"""

import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from itertools import count
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.random import Generator

from unjello.core.errors import UnjelloError
from unjello.model.network import BatchType
from unjello.model.training.batches import TrainingSample, select_samples, stack_samples
from unjello.model.training.sample_source import (
    MAX_VALIDATION_CLIP_COUNT,
    ClipRenderer,
    SampleSource,
    create_render_pool,
    render_clip,
)

_SAMPLES_PER_CLIP: dict[BatchType, int] = {"any": 8, "frames_only": 5, "single_frame": 2}
_VALIDATION_SAMPLES_PER_CLIP = 4
_CPU_VALIDATION_CLIP_COUNT = 12
_CPU_BUFFER_BYTES = 2 << 30
_CUDA_BUFFER_FRACTION = 0.45  # of the device's memory
_TASKS_PER_WORKER = 6
_MAX_CONSECUTIVE_FAILURES = 200

_ClipSamples = dict[BatchType, TrainingSample]


class RingBuffer:
    """Holds the latest `capacity` samples."""

    def __init__(self, example: TrainingSample, capacity: int) -> None:
        self._fields = [field.new_empty(capacity, *field.shape[1:]) for field in example]
        self._capacity, self._write_count = capacity, 0

    def append(self, samples: TrainingSample) -> None:
        """The number of `samples` must be the same on every call, and divide the capacity."""
        start = self._write_count % self._capacity
        for stored, field in zip(self._fields, samples, strict=True):
            stored[start : start + len(field)] = field
        self._write_count += len(samples.images)

    def draw(self, sample_count: int, rng: Generator) -> TrainingSample:
        indices = rng.integers(min(self._write_count, self._capacity), size=sample_count)
        device_indices = torch.from_numpy(indices).to(self._fields[0].device)
        return TrainingSample(*(field.index_select(0, device_indices) for field in self._fields))


class SampleStream(SampleSource):
    def __init__(
        self,
        renderer: ClipRenderer,
        batch_types: Collection[BatchType],
        first_clip_index: int,
        worker_count: int,
        temporary_directory: Path,
        device: torch.device,
        log: Callable[[str], None],
    ) -> None:
        """Start rendering. `first_clip_index` is the `clip_count` that a resumed run stopped at."""
        self._renderer, self._batch_types, self._worker_count = renderer, sorted(batch_types), worker_count
        self._directory, self._device, self._log = temporary_directory, device, log
        self.clip_count, self._seeds = first_clip_index, count(MAX_VALIDATION_CLIP_COUNT + first_clip_index)
        self._pool, self._failure_count = create_render_pool(renderer, worker_count), 0
        self._pending: dict[Future[Path], int] = {}
        self._buffers: dict[BatchType, RingBuffer] = {}
        self._validation_clips: dict[int, _ClipSamples] = {}
        for seed in range(MAX_VALIDATION_CLIP_COUNT if device.type == "cuda" else _CPU_VALIDATION_CLIP_COUNT):
            self._submit(seed)
        self._submit_training_clips(len(self._pending))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def draw_samples(self, batch_type: BatchType, count: int, rng: Generator) -> TrainingSample:
        self._collect_clips(is_blocking=False)
        while not self._buffers:
            self._collect_clips(is_blocking=True)
        return self._buffers[batch_type].draw(count, rng)

    def iterate_validation_samples(self, batch_type: BatchType) -> Iterator[TrainingSample]:
        while any(seed < MAX_VALIDATION_CLIP_COUNT for seed in self._pending.values()):
            self._collect_clips(is_blocking=True)
        clips = [samples[batch_type] for _, samples in sorted(self._validation_clips.items())]
        clips_per_batch = 12 if self._device.type == "cuda" else 1
        for start in range(0, len(clips), clips_per_batch):
            yield TrainingSample(*map(torch.cat, zip(*clips[start : start + clips_per_batch], strict=True)))

    def _submit(self, seed: int) -> None:
        arguments = seed, self._batch_types, self._directory
        try:
            future = self._pool.submit(_write_samples, *arguments)
        except BrokenExecutor:  # a worker crashed
            self._pool = create_render_pool(self._renderer, self._worker_count)
            future = self._pool.submit(_write_samples, *arguments)
        self._pending[future] = seed

    def _collect_clips(self, is_blocking: bool) -> None:
        if is_blocking:
            wait(self._pending, return_when=FIRST_COMPLETED)
        for future in [future for future in self._pending if future.done()]:
            seed = self._pending.pop(future)
            if (error := future.exception()) is None:
                self._failure_count = 0
                self._upload_clip(seed, future.result())
                continue
            self._failure_count += 1
            if isinstance(error, UnjelloError) or self._failure_count > _MAX_CONSECUTIVE_FAILURES:
                raise error
            if self._failure_count == 1:
                self._log(f"Skipped clip {seed}: {error!r}")
        self._submit_training_clips()

    def _submit_training_clips(self, extra_count: int = 0) -> None:
        while len(self._pending) < _TASKS_PER_WORKER * max(self._worker_count, 1) + extra_count:
            self._submit(next(self._seeds))

    def _upload_clip(self, seed: int, path: Path) -> None:
        tensors = safetensors.torch.load_file(path)
        clip: _ClipSamples = {
            batch_type: TrainingSample(
                *(tensors.pop(f"{batch_type}.{name}").to(self._device, copy=True) for name in TrainingSample._fields)
            )
            for batch_type in self._batch_types
        }
        path.unlink()
        if seed < MAX_VALIDATION_CLIP_COUNT:
            self._validation_clips[seed] = {
                batch_type: TrainingSample(*(field[:_VALIDATION_SAMPLES_PER_CLIP] for field in samples))
                for batch_type, samples in clip.items()
            }
            return
        if not self._buffers:
            self._allocate_buffers(clip)
        for batch_type, samples in clip.items():
            self._buffers[batch_type].append(samples)
        self.clip_count += 1

    def _allocate_buffers(self, clip: _ClipSamples) -> None:
        byte_count = _CPU_BUFFER_BYTES
        if self._device.type == "cuda":
            byte_count = int(torch.cuda.mem_get_info(self._device)[0] * _CUDA_BUFFER_FRACTION)
        clip_capacity = max(byte_count // sum(field.nbytes for samples in clip.values() for field in samples), 1)
        for batch_type, samples in clip.items():
            self._buffers[batch_type] = RingBuffer(samples, clip_capacity * len(samples.images))


def get_default_worker_count(device: torch.device) -> int:
    """Return all cores but one beside a GPU, and half of them if the CPU trains too."""
    core_count = os.cpu_count() or 1
    return max(core_count // 2 if device.type == "cpu" else core_count - 1, 1)


def _write_samples(seed: int, batch_types: list[BatchType], directory: Path) -> Path:
    clip, tensors = render_clip(seed), dict[str, torch.Tensor]()
    for batch_type in batch_types:
        # A generator per type makes the validation samples independent of which networks are trained.
        rng = np.random.default_rng([seed, list(_SAMPLES_PER_CLIP).index(batch_type)])
        samples = stack_samples(select_samples(clip, rng, batch_type, _SAMPLES_PER_CLIP[batch_type]))
        if not samples.initial_motion.isfinite().all():
            raise ValueError("initial_motion is not finite")
        tensors |= {f"{batch_type}.{name}": field for name, field in samples._asdict().items()}
    path = directory / f"{seed}.safetensors"
    safetensors.torch.save_file(tensors, path)
    return path
