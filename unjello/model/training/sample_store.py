"""A fixed set of clips on disk. Rendering a clip costs as much as twenty training passes over it on a CPU."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from numpy.random import Generator
from tqdm import tqdm

from unjello.core.files import write_atomically
from unjello.model.network import BatchType
from unjello.model.training.batches import TrainingSample, select_samples, stack_samples
from unjello.model.training.sample_source import (
    MAX_VALIDATION_CLIP_COUNT,
    ClipRenderer,
    SampleSource,
    create_render_pool,
    render_clip,
)


def get_validation_clip_count(clip_count: int | None) -> int:
    """`clip_count` is the size of the training set, or None for an endless stream."""
    return MAX_VALIDATION_CLIP_COUNT if clip_count is None else min(MAX_VALIDATION_CLIP_COUNT, clip_count // 8 + 1)


class SampleStore(SampleSource):
    def __init__(self, directory: Path, clip_count: int, device: torch.device) -> None:
        self._directory, self.clip_count, self._device = directory, clip_count, device
        self._validation_count = get_validation_clip_count(clip_count)

    def render_missing(self, renderer: ClipRenderer, worker_count: int, rank: int = 0, process_count: int = 1) -> None:
        """Render this process's part of the clips that are not on disk yet."""
        seeds = range(rank, self._validation_count + self.clip_count, process_count)
        missing_seeds = [seed for seed in seeds if not self._get_path(seed).exists()]
        pool = create_render_pool(renderer, min(worker_count, len(missing_seeds) // 8))  # a process starts slowly
        try:
            results = pool.map(_write_clip, missing_seeds, map(self._get_path, missing_seeds))
            list(tqdm(results, "Rendering", len(missing_seeds), leave=False, disable=rank > 0 or None))
        finally:
            pool.shutdown(cancel_futures=True)

    def draw_samples(self, batch_type: BatchType, count: int, rng: Generator) -> TrainingSample:
        seeds = self._validation_count + rng.integers(self.clip_count, size=count)
        return self._read_samples(seeds.tolist(), batch_type, 1, rng)

    def iterate_validation_samples(self, batch_type: BatchType) -> Iterator[TrainingSample]:
        rng = np.random.default_rng(0)
        return (self._read_samples([seed], batch_type, 2, rng) for seed in range(self._validation_count))

    def _read_samples(self, seeds: Sequence[int], batch_type: BatchType, count: int, rng: Generator) -> TrainingSample:
        samples = []
        for seed in seeds:
            with safetensors.safe_open(self._get_path(seed), "np") as file:
                clip = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                samples += select_samples(clip, rng, batch_type, count)
        return stack_samples(samples, self._device)

    def _get_path(self, seed: int) -> Path:
        return self._directory / f"{seed:07d}.safetensors"


def _write_clip(seed: int, path: Path) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in render_clip(seed).items()}
    with write_atomically(path) as temporary_path:
        safetensors.numpy.save_file(arrays, temporary_path)
