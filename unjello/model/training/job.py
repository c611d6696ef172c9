"""The training of one network: its schedule, validation and files."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unjello.core.errors import UnjelloError
from unjello.model.losses import compute_psnr
from unjello.model.network import BatchType, Network
from unjello.model.training.batches import TrainingSample, make_batch, make_blank_samples
from unjello.model.training.checkpoint import CHECKPOINT_NAME, History, load_checkpoint, save_checkpoint
from unjello.model.training.config import JobConfig, RunConfig
from unjello.model.training.curve import save_curve
from unjello.model.training.initialization import create_initial_network
from unjello.model.training.objective import Objective
from unjello.model.training.optimizer import Optimizer
from unjello.model.training.sample_source import SampleSource
from unjello.model.training.step import create_training_step
from unjello.model.weights import save_network

_WARM_UP_STEPS = 100
_CHECKPOINT_INTERVAL_STEPS = 1000  # of a run without a time limit
_CHECKPOINT_INTERVAL_S = 120  # of a run with one


class TrainingJob:
    def __init__(self, directory: Path, config: JobConfig, run: RunConfig, data_recipe: dict[str, Any]) -> None:
        """Load the checkpoint in `directory`, or create the network. The device is not used before `prepare`."""
        self.config, self._run, self._directory = config, run, directory
        start_from = config.network.start_from
        self._recipe = asdict(config.network) | {"start_from": start_from and start_from.name, "clips": run.clips}
        self._recipe |= data_recipe
        self.weights_path = directory / f"{config.network.network}.safetensors"
        self.name = config.name or config.network.network
        self._checkpoint = load_checkpoint(directory) if (directory / CHECKPOINT_NAME).exists() else None
        if self._checkpoint:
            self._check_recipe(self._checkpoint.recipe)
            self.network, self.history = self._checkpoint.network, self._checkpoint.history
        elif self.weights_path.exists():
            raise UnjelloError(f"{directory} has weights but no checkpoint to resume from. Choose another directory.")
        else:
            self.network, self.history = create_initial_network(config.network), History()
        self.step_count = self._saved_step_count = self.history.curve[-1][0] if self.history.curve else 0
        self._previous_elapsed_s, self._skipped_count = self.history.elapsed_s, 0
        self.error: str | None = None

    def prepare(self, source: SampleSource, device: torch.device, rank: int, log: Callable[[str], None]) -> None:
        """Move the network to `device`, and capture its steps."""
        config = self.config.network
        self._source, self._rank, self._log = source, rank, log
        objective = Objective(self.network.train(), config.perceptual, config.cycle, config.backbone).to(device)
        self._optimizer = Optimizer(self.network)
        self.step = create_training_step(objective, self._optimizer, device)
        for batch_type in dict.fromkeys(self.network.batch_types):
            self.step.prepare(make_blank_samples(batch_type, config.batch, device))
            if self.step.duration_s:
                log(f"{self.name}: {self.step.duration_s * 1e3:.1f} ms per step of {config.batch} {batch_type} samples")
        if self.step.capture_error:
            log(f"{self.name} runs without a CUDA graph: {self.step.capture_error}")
        self._optimizer.skipped_count.zero_()
        if self._checkpoint:
            self._checkpoint.restore_optimizer(self._optimizer)

    def get_progress(self, elapsed_s: float) -> float:
        """Return the fraction of the schedule that is done, `elapsed_s` into this call."""
        minutes = (self._previous_elapsed_s + elapsed_s) / 60
        return min(max(self.step_count / (self._run.steps or math.inf), minutes / (self._run.minutes or math.inf)), 1)

    def draw_samples(self) -> TrainingSample:
        """Return the next step's samples. They depend only on the step and the source, so a resumed run repeats."""
        batch_type = self.network.batch_types[(self.step_count + 1) % len(self.network.batch_types)]
        rng = np.random.default_rng([self.step_count + 1, self._rank])
        return self._source.draw_samples(batch_type, self.config.network.batch, rng)

    def run_step(self, samples: TrainingSample, elapsed_s: float) -> None:
        self.step_count += 1
        progress = self.get_progress(elapsed_s)
        rate_factor = min(self.step_count / _WARM_UP_STEPS, 1, 1.1 * (1 - progress) + 0.005)
        self.step.run(samples, progress, self.config.network.learning_rate * rate_factor)

    def is_checkpoint_due(self, elapsed_s: float) -> bool:
        if self._run.minutes is None:
            return self.step_count % _CHECKPOINT_INTERVAL_STEPS == 0
        return self._previous_elapsed_s + elapsed_s > self.history.elapsed_s + _CHECKPOINT_INTERVAL_S

    def validate_start(self) -> None:
        if not self.step_count:
            self.history.start_psnr_db = validate_network(self.network, self._source, self.network.batch_types[0])

    def save(self, elapsed_s: float, process_count: int) -> None:
        """Validate, and write the checkpoint, the weights and the curve, unless training has failed."""
        if self.step_count == self._saved_step_count:
            return
        self.step.synchronize()
        skipped_count, history = int(self._optimizer.skipped_count), self.history
        if skipped_count - self._skipped_count >= self.step_count - self._saved_step_count:
            raise UnjelloError(f"No gradient of {self.name} has been finite since step {self._saved_step_count}.")
        psnr_db = validate_network(self.network, self._source, self.network.batch_types[0])
        if not math.isfinite(psnr_db):
            raise UnjelloError(f"The output of {self.name} is not finite at step {self.step_count}.")
        self._saved_step_count, self._skipped_count = self.step_count, skipped_count
        history.curve.append((self.step_count, psnr_db))
        history.elapsed_s, history.clip_count = self._previous_elapsed_s + elapsed_s, self._source.clip_count
        if self._rank:
            return
        totals = {"steps": self.step_count, "minutes": round(history.elapsed_s / 60, 1), "processes": process_count}
        save_checkpoint(self._directory, self.network, self._optimizer, self._recipe, history)
        save_network(self.network, self.weights_path, self._recipe | totals | {"clips": history.clip_count})
        save_curve(self._directory, history.curve)
        start = "" if history.start_psnr_db is None else f" from {history.start_psnr_db:.2f}"
        self._log(
            f"{self.name}: {self.get_progress(elapsed_s):.0%}, step {self.step_count} ({skipped_count} skipped), "
            f"{history.clip_count} clips, {psnr_db:.2f} dB{start}"
        )

    def _check_recipe(self, stored: dict[str, Any]) -> None:
        changed = [
            f"{key} {value}" for key, value in stored.items() if key != "steps" and self._recipe.get(key) != value
        ]
        if changed:
            raise UnjelloError(
                f"The run in {self._directory} has {', '.join(changed)}. "
                "Resume it with those values, or choose another directory."
            )


@torch.no_grad()
def validate_network(network: Network, source: SampleSource, batch_type: BatchType) -> float:
    """Return the mean PSNR on the validation set."""
    batches = map(make_batch, source.iterate_validation_samples(batch_type))
    scores = [compute_psnr(network.predict_image(batch.inputs), batch.ground_truth) for batch in batches]
    return float(torch.cat(scores).mean())
