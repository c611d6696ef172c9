"""Trains one network or several, which share a device and a sample source. A stopped run resumes from its directory.

One host thread queues every network's steps. On CUDA they run concurrently, each network on its own stream.
"""

import csv
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed

from unjello.core.errors import UnjelloError
from unjello.model.header import SHIPPED_WEIGHTS
from unjello.model.registry import ABLATIONS
from unjello.model.tma.network import TmaNet
from unjello.model.training.config import JobConfig, RunConfig
from unjello.model.training.job import TrainingJob, validate_network
from unjello.model.training.sample_source import ClipRenderer, SampleSource
from unjello.model.training.sample_store import SampleStore
from unjello.model.training.sample_stream import SampleStream, get_default_worker_count
from unjello.model.training.step import describe_error
from unjello.model.weights import load_network

TABLE_NAME = "results.csv"
_BASE_MODEL_INTERVAL_STEPS = 50  # how often `tma` takes the weights of a `live` that trains next to it


class TrainingData(NamedTuple):
    renderer: ClipRenderer
    recipe: dict[str, Any]  # describes the data in weights files and checkpoints


class TrainingResult(NamedTuple):
    weights: str | None  # the path, once the file exists
    steps: int
    validation_db: float | None
    start_db: float | None  # of the weights that the run started from
    shipped_db: float | None  # of the shipped model of the same name
    error: str | None


def train_networks(
    directory: Path,
    configs: Sequence[JobConfig],
    run: RunConfig,
    data: TrainingData,
    device_name: str,
    log: Callable[[str], None] = lambda _: None,
) -> dict[str, TrainingResult]:
    """Return each network's result by its name. If there are several, one's failure does not stop the others."""
    start_time = time.monotonic()
    if distributed.is_torchelastic_launched() and (len(configs) > 1 or run.minutes or run.pause_after_minutes):
        raise UnjelloError("`networks`, `minutes` and `pause_after_minutes` cannot be used under torchrun.")
    jobs = [TrainingJob(directory / config.name, config, run, data.recipe) for config in configs]
    with (
        _join_process_group(device_name) as (rank, process_count, device),
        _open_source(directory, jobs, run, data.renderer, rank, process_count, device, log) as source,
    ):
        trainer = _Trainer(jobs, source, time.monotonic() if run.clips else start_time, process_count, log)
        trainer.prepare(device, rank)
        trainer.train(run.pause_after_minutes)
    results = {job.name: _make_result(job, trainer.shipped_psnrs_db.get(job.name)) for job in jobs}
    if all(job.error for job in jobs):
        raise UnjelloError("Every network failed: " + "; ".join(f"{job.name}: {job.error}" for job in jobs))
    if configs[0].name:
        _write_table(directory / TABLE_NAME, results)
    return results


class _Trainer:
    def __init__(
        self,
        jobs: Sequence[TrainingJob],
        source: SampleSource,
        start_time: float,
        process_count: int,
        log: Callable[[str], None],
    ) -> None:
        self._jobs, self._source, self._start_time = jobs, source, start_time
        self._process_count, self._log = process_count, log
        self.shipped_psnrs_db: dict[str, float] = {}

    def prepare(self, device: torch.device, rank: int) -> None:
        for job in self._jobs:
            with self._isolate_failure(job):
                job.prepare(self._source, device, rank, self._log)
        for job in self._get_healthy_jobs():
            with self._isolate_failure(job):
                job.validate_start()
                if job.config.name in SHIPPED_WEIGHTS:
                    shipped = load_network(SHIPPED_WEIGHTS[job.name]).to(device)
                    self.shipped_psnrs_db[job.name] = validate_network(shipped, self._source, shipped.batch_types[0])
                    self._log(f"The shipped {job.name} has {self.shipped_psnrs_db[job.name]:.2f} dB")
        self._log(f"Set-up took {self._get_elapsed_s():.0f} s")

    def train(self, pause_after_minutes: float | None) -> None:
        weighted_times_s = defaultdict[TrainingJob, float](float)
        while not pause_after_minutes or self._get_elapsed_s() < pause_after_minutes * 60:
            elapsed_s = self._get_elapsed_s()
            unfinished = [job for job in self._get_healthy_jobs() if job.get_progress(elapsed_s) < 1]
            if not unfinished:
                break
            job = min(unfinished, key=weighted_times_s.__getitem__)
            samples = job.draw_samples()
            with self._isolate_failure(job):
                job.run_step(samples, elapsed_s)
                weighted_times_s[job] += self._get_step_cost_s(job) / job.config.time_weight
                if job.step_count % _BASE_MODEL_INTERVAL_STEPS == 1:
                    self._update_base_model(job)
                if job.is_checkpoint_due(elapsed_s):
                    job.save(elapsed_s, self._process_count)
        elapsed_s = self._get_elapsed_s()
        for job in self._get_healthy_jobs():
            job.step.synchronize()
        for job in self._get_healthy_jobs():
            with self._isolate_failure(job):
                self._update_base_model(job)
                job.save(elapsed_s, self._process_count)

    def _get_elapsed_s(self) -> float:
        return time.monotonic() - self._start_time

    def _get_healthy_jobs(self) -> list[TrainingJob]:
        return [job for job in self._jobs if job.error is None]

    def _get_step_cost_s(self, job: TrainingJob) -> float:
        """The ablations are charged alike, so that they are compared after equal numbers of steps."""
        if job.name not in ABLATIONS:
            return job.step.duration_s
        return fmean(other.step.duration_s for other in self._get_healthy_jobs() if other.name in ABLATIONS)

    def _update_base_model(self, job: TrainingJob) -> None:
        live = next((other for other in self._get_healthy_jobs() if other.name == "live"), None)
        if live and isinstance(job.network, TmaNet) and job.network.base_model is not None:
            # Queued steps may read or write either network meanwhile, which only mixes the weights of nearby steps.
            job.network.base_model.load_state_dict(live.network.state_dict())

    @contextmanager
    def _isolate_failure(self, job: TrainingJob) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if len(self._jobs) == 1:
                raise
            job.error = str(error) if isinstance(error, UnjelloError) else describe_error(error)
            self._log(f"{job.name} failed: {job.error}")


@contextmanager
def _open_source(
    directory: Path,
    jobs: Sequence[TrainingJob],
    run: RunConfig,
    renderer: ClipRenderer,
    rank: int,
    process_count: int,
    device: torch.device,
    log: Callable[[str], None],
) -> Iterator[SampleSource]:
    worker_count = get_default_worker_count(device) // process_count if run.worker_count is None else run.worker_count
    if run.clips is not None:
        store = SampleStore(directory / "samples", run.clips, device)
        store.render_missing(renderer, worker_count, rank, process_count)
        if process_count > 1:
            distributed.barrier()
        yield store
        return
    batch_types = {batch_type for job in jobs for batch_type in job.network.batch_types}
    clip_count = max(job.history.clip_count for job in jobs)
    with (
        tempfile.TemporaryDirectory(prefix="unjello-") as temporary,
        closing(SampleStream(renderer, batch_types, clip_count, worker_count, Path(temporary), device, log)) as stream,
    ):
        yield stream


@contextmanager
def _join_process_group(device_name: str) -> Iterator[tuple[int, int, torch.device]]:
    """Yield this process's rank, the number of processes, and its device. Under torchrun, each GPU gets one."""
    device = torch.device(device_name)
    if not distributed.is_torchelastic_launched():
        yield 0, 1, device
        return
    if device_name == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield distributed.get_rank(), distributed.get_world_size(), device
    finally:
        distributed.destroy_process_group()


def _make_result(job: TrainingJob, shipped_psnr_db: float | None) -> TrainingResult:
    step_count, psnr_db = job.history.curve[-1] if job.history.curve else (0, None)
    psnr_db, start_db, shipped_db = (
        None if value is None else round(value, 2) for value in (psnr_db, job.history.start_psnr_db, shipped_psnr_db)
    )
    weights = str(job.weights_path) if step_count else None
    return TrainingResult(weights, step_count, psnr_db, start_db, shipped_db, job.error)


def _write_table(path: Path, results: dict[str, TrainingResult]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(name, *result[1:]) for name, result in results.items()]
        csv.writer(file, lineterminator="\n").writerows([("network", *TrainingResult._fields[1:]), *rows])
