"""Fine-tunes a copy of a network within a time limit, and keeps it only if it is better on the validation frames."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unjello.core.errors import UnjelloError
from unjello.core.request import CorrectionRequest
from unjello.model.adaptation.samples import AdaptationFrame, split_frames
from unjello.model.header import CAPABILITIES
from unjello.model.losses import compute_psnr
from unjello.model.network import Batch, Network
from unjello.model.registry import create_network
from unjello.model.training.batches import TrainingSample, make_batch, stack_samples
from unjello.model.training.objective import Objective
from unjello.model.training.optimizer import Optimizer
from unjello.model.training.step import create_training_step

# Predicting a frame resembles the true task, but longer tuning raises the score and harms the corrected image.
MAX_STEP_COUNT = 200
_TUNED_WEIGHT = 0.65  # the result is this far from the initial weights to the tuned ones
_LEARNING_RATE, _WARM_UP_STEPS = 4e-4, 10
_MIN_GAIN_DB, _MIN_GAIN_STANDARD_ERRORS = 0.03, 1.5
_STEADINESS_VALUES = (0.0, 0.05, 0.1, 0.16, 0.24)
_CURVE_POINT_COUNT, _CURVE_STRIDE = 8, 4  # intermediate scores use every fourth validation frame

AdaptationCallback = Callable[[float, float | None], None]  # the progress, and a new validation score if there is one


@dataclass(frozen=True)
class AdaptationOptions:
    """What adaptation uses. benchmarks/adaptation.py measures each term, and others as `compute_extra_loss`."""

    tunes_steadiness: bool = True
    uses_real_frames: bool = True
    compute_extra_loss: Callable[[Network, Sequence[AdaptationFrame]], Tensor] | None = None


class TuningResult(NamedTuple):
    network: Network  # equal to the given one, unless `is_better`
    is_better: bool
    before_db: float  # the validation score
    after_db: float
    step_count: int
    required_s: float  # the estimated time for all MAX_STEP_COUNT steps


def adapt_network(
    network: Network,
    requests: Sequence[CorrectionRequest],
    time_limit_s: float,
    device: str,
    callback: AdaptationCallback,
    options: AdaptationOptions | None = None,
) -> TuningResult:
    """`requests` are consecutive. `callback` may raise to cancel. `network` is not modified."""
    if not CAPABILITIES[network.architecture].uses_events:
        raise UnjelloError(f"{network.architecture} uses no events, so there is no sensor to adapt it to.")
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        tuner = _Tuner(copy.deepcopy(network), time_limit_s, torch.device(device), callback, pool)
        return tuner.run(requests, options or AdaptationOptions())
    finally:
        pool.shutdown(cancel_futures=True)


class _Tuner:
    def __init__(
        self, network: Network, time_limit_s: float, device: torch.device, callback: AdaptationCallback, pool: Executor
    ) -> None:
        self._start_time, self._time_limit_s = time.monotonic(), max(time_limit_s, 1e-3)
        self._initial, self._capabilities = network.to(device).train(), CAPABILITIES[network.architecture]
        self._device, self._callback, self._pool = device, callback, pool
        self._validation_batches: list[Batch] = []
        self._step_count, self._training_s = 0, 0.0

    def run(self, requests: Sequence[CorrectionRequest], options: AdaptationOptions) -> TuningResult:
        training_frames, validation_frames = split_frames(requests)
        samples = self._pool.map(self._make_sample, validation_frames, range(len(validation_frames)))
        self._validation_batches = [make_batch(stack_samples([sample], self._device)) for sample in samples]
        start_s = self._get_elapsed_s()
        initial_scores = self._validate(self._initial)
        validation_s = self._get_elapsed_s() - start_s
        self._report_progress(initial_scores)

        best, scores, config = self._initial, initial_scores, self._initial.config
        if options.tunes_steadiness and hasattr(config, "steadiness") and getattr(config, "has_base_model", True):
            best, scores = self._tune_steadiness(scores)
        if options.uses_real_frames or options.compute_extra_loss:
            tuned = self._train(best, scores, training_frames, options, self._time_limit_s - 1.5 * validation_s - 0.3)
            tuned_scores = self._validate(tuned) if self._step_count else scores
            if options.compute_extra_loss or _is_significant_gain(tuned_scores - scores):  # experiments are kept
                best, scores = tuned, tuned_scores
        self._callback(1, float(scores.mean()))

        # Without a step to time, take one to cost as much as four forward passes.
        step_s = self._training_s / self._step_count if self._step_count else 4 * validation_s / len(scores)
        required_s = self._get_elapsed_s() + step_s * (MAX_STEP_COUNT - self._step_count)
        before_db, after_db = float(initial_scores.mean()), float(scores.mean())
        return TuningResult(
            best.cpu().eval(), best is not self._initial, before_db, after_db, self._step_count, required_s
        )

    def _get_elapsed_s(self) -> float:
        return time.monotonic() - self._start_time

    def _report_progress(self, scores: np.ndarray | None = None) -> None:
        progress = min(max(self._get_elapsed_s() / self._time_limit_s, self._step_count / MAX_STEP_COUNT), 1)
        self._callback(progress, None if scores is None else float(scores.mean()))

    def _make_sample(self, frame: AdaptationFrame, index: int) -> TrainingSample:
        return frame.make_sample(self._capabilities, from_previous=index % 2 == 0)

    @torch.no_grad()
    def _validate(self, network: Network, stride: int = 1) -> np.ndarray:
        """Return each validation frame's PSNR, or 0 where the output is NaN."""
        scores = []
        for batch in self._validation_batches[::stride]:
            scores.append(float(compute_psnr(network.predict_image(batch.inputs), batch.ground_truth)))
            self._report_progress()
        return np.nan_to_num(scores, nan=0)

    def _tune_steadiness(self, scores: np.ndarray) -> tuple[Network, np.ndarray]:
        """Smooth the flow across more and more rows, until the score falls."""
        best, initial_steadiness = self._initial, self._initial.config.steadiness
        for steadiness in (value for value in _STEADINESS_VALUES if value != initial_steadiness):
            if self._get_elapsed_s() > self._time_limit_s / 2:
                break
            trial = create_network(replace(best.config, steadiness=steadiness)).to(self._device)
            trial.load_state_dict(best.state_dict())
            trial_scores = self._validate(trial)
            if _is_significant_gain(trial_scores - scores):
                best, scores = trial, trial_scores
                self._report_progress(scores)
            elif steadiness > initial_steadiness and trial_scores.mean() < scores.mean():
                break
        return best, scores

    def _train(
        self,
        initial: Network,
        scores: np.ndarray,
        frames: Sequence[AdaptationFrame],
        options: AdaptationOptions,
        deadline_s: float,
    ) -> Network:
        network, start_s = copy.deepcopy(initial), self._get_elapsed_s()
        if start_s >= deadline_s:
            return network
        objective = Objective(network)

        def compute_loss(batch: Batch, _: Tensor) -> Tensor:
            losses = [objective(batch, 1)] if options.uses_real_frames else []
            losses += [options.compute_extra_loss(network, frames)] if options.compute_extra_loss else []
            return torch.stack(losses).sum()

        step, point_count = create_training_step(compute_loss, Optimizer(network), self._device), 1
        # Each frame gives two samples, one from either neighbor. The pool encodes them in the order of first use.
        indices = np.random.default_rng(0).integers(2 * len(frames), size=MAX_STEP_COUNT).tolist()
        samples = {i: self._pool.submit(self._make_sample, frames[i // 2], i) for i in dict.fromkeys(indices)}
        for index in indices:
            progress = max((self._get_elapsed_s() - start_s) / (deadline_s - start_s), self._step_count / len(indices))
            if progress >= 1:
                break
            self._step_count += 1
            learning_rate = _LEARNING_RATE * min(self._step_count / _WARM_UP_STEPS, 1 - progress)
            step.run(stack_samples([samples[index].result()], self._device), 1, learning_rate)
            self._report_progress()
            if progress * _CURVE_POINT_COUNT >= point_count:
                step.synchronize()
                gains = self._validate(_interpolate_weights(initial, network), _CURVE_STRIDE) - scores[::_CURVE_STRIDE]
                self._report_progress(scores + gains.mean())
                point_count += 1
        step.synchronize()
        self._training_s = self._get_elapsed_s() - start_s
        return _interpolate_weights(initial, network)


def _is_significant_gain(gains_db: np.ndarray) -> bool:
    standard_error_db = gains_db.std() / math.sqrt(len(gains_db))
    return bool(gains_db.mean() > max(_MIN_GAIN_DB, _MIN_GAIN_STANDARD_ERRORS * standard_error_db))


def _interpolate_weights(initial: Network, tuned: Network) -> Network:
    result, tuned_tensors = copy.deepcopy(initial), tuned.state_dict()
    for name, tensor in result.state_dict().items():
        tensor.lerp_(tuned_tensors[name], _TUNED_WEIGHT)
    return result
