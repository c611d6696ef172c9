"""Adapts to random simulated scenes and sensors, and scores later frames that adaptation never saw.

python benchmarks/adaptation.py DIRECTORY              the gain of the default method
python benchmarks/adaptation.py DIRECTORY --terms ...  each term's gain; the cycle loss and the twin skip validation
python benchmarks/adaptation.py DIRECTORY --ranking    whether the score ranks models as true PSNR does
The scenes are rendered into DIRECTORY once.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.stats import spearmanr
from twin import TwinRig

from unjello.core.errors import UnjelloError
from unjello.core.request import CorrectionRequest
from unjello.core.shutter import Shutter
from unjello.drivers.files.recording import open_recording
from unjello.estimation.stream_state import StreamState
from unjello.model.adaptation.samples import AdaptationFrame, encode_sample
from unjello.model.adaptation.score import compute_holdout_psnr
from unjello.model.adaptation.tuning import AdaptationOptions, adapt_network
from unjello.model.backends.base import Backend
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.backends.host import HostBackend
from unjello.model.backends.loading import load_backend
from unjello.model.encoding import EncodedRequest, encode_request
from unjello.model.header import CAPABILITIES, SHIPPED_WEIGHTS
from unjello.model.network import Network
from unjello.model.training.batches import make_batch, select_samples, stack_samples
from unjello.model.training.cycle import compute_cycle_loss
from unjello.model.weights import load_network
from unjello.ops.motion_fields import EventMotion, split_channels
from unjello.pipeline.simulation import write_simulation
from unjello.pipeline.synchronizer import synchronize

FRAME_COUNT, TEST_FRAME_COUNT = 36, 8
TWIN_INTERVAL_STEPS = 12  # between new clips
STILL_PSNR_DB = 38

ExtraLoss = Callable[[Network, Sequence[AdaptationFrame]], torch.Tensor]


class ScoredFrame(NamedTuple):
    request: CorrectionRequest
    state: StreamState
    ground_truth: np.ndarray


class DegradedBackend(HostBackend):
    """Blurs another backend's output by `sigma_px`, and blends it with the input."""

    def __init__(self, backend: HostBackend, sigma_px: float = 0, input_weight: float = 0) -> None:
        self.capabilities, self.device = backend.capabilities, backend.device
        self._backend, self._sigma_px, self._input_weight = backend, sigma_px, input_weight

    def run_network(self, encoded: EncodedRequest) -> tuple[np.ndarray, np.ndarray]:
        image, flows = self._backend.run_network(encoded)
        image = cv2.GaussianBlur(image, None, self._sigma_px) if self._sigma_px else image
        return cv2.addWeighted(image, 1 - self._input_weight, encoded.images[0], self._input_weight, 0), flows


def make_cycle_loss(weight: float) -> ExtraLoss:
    rng = np.random.default_rng(0)

    def compute_loss(network: Network, frames: Sequence[AdaptationFrame]) -> torch.Tensor:
        request, state = frames[rng.integers(len(frames))]
        batch = make_batch(stack_samples([encode_sample(state.observe(request), CAPABILITIES["live"])]))
        return weight * compute_cycle_loss(network, batch.inputs).log()

    return compute_loss


def make_twin_loss() -> ExtraLoss:
    rng, clips, steps = np.random.default_rng(0), [], count()

    def compute_loss(network: Network, frames: Sequence[AdaptationFrame]) -> torch.Tensor:
        if next(steps) % TWIN_INTERVAL_STEPS == 0:
            request, state = frames[len(clips) % len(frames)]
            velocity = EventMotion(*split_channels(encode_request(state.observe(request)).initial_motion)).velocity
            speed_px = 2 * np.percentile(np.hypot(*velocity), 75)
            twin = TwinRig([frame.request for frame in frames], state.sensor_model, speed_px)
            clips.append(twin.render_clip(len(clips)))
        samples = [select_samples(clips[index], rng, "any", 1)[0] for index in rng.integers(len(clips), size=2)]
        return network.loss(make_batch(stack_samples(samples)), 1)

    return compute_loss


TERMS = {
    "default": AdaptationOptions,
    "steadiness": lambda: AdaptationOptions(uses_real_frames=False),
    "real": lambda: AdaptationOptions(tunes_steadiness=False),
    "cycle": lambda: AdaptationOptions(False, False, make_cycle_loss(1)),
    "twin": lambda: AdaptationOptions(False, False, make_twin_loss()),
    "real+cycle": lambda: AdaptationOptions(False, True, make_cycle_loss(0.2)),
    "real+twin": lambda: AdaptationOptions(False, True, make_twin_loss()),
}


def load_scored_frames(recording: Path, ground_truth_directory: Path, backend: Backend) -> list[ScoredFrame]:
    source, state, frames = open_recording(recording), StreamState(), []
    paths = sorted(ground_truth_directory.glob("*.png"))
    for request, path in zip(synchronize(source, source.rig), paths, strict=True):
        state = backend.update_state(request, state)
        frames.append(ScoredFrame(request, state, cv2.imread(str(path))))
    return frames


def compute_true_psnr(backend: Backend, frames: Sequence[ScoredFrame]) -> float:
    outputs = (backend.correct(frame.request, frame.state).output.image for frame in frames)
    return float(np.mean([cv2.PSNR(output, frame.ground_truth) for output, frame in zip(outputs, frames, strict=True)]))


def compute_score(backend: Backend, frames: Sequence[ScoredFrame]) -> float:
    return float(np.mean([compute_holdout_psnr(backend, frame.request, frame.state) for frame in frames]))


def iterate_moving_scenes(args: argparse.Namespace, live: Backend) -> Iterator[tuple[int, list[ScoredFrame]]]:
    for seed in count(args.first_seed):
        path = args.directory / f"{seed}.aedat4"
        if not path.exists():
            write_simulation(path, (384, 224), Shutter(26_000), FRAME_COUNT, seed, args.photos)
        frames = load_scored_frames(path, args.directory / f"{seed}-truth", live)[:-1]
        psnrs_db = [cv2.PSNR(frame.request.frame.image, frame.ground_truth) for frame in frames[-TEST_FRAME_COUNT:]]
        if np.mean(psnrs_db) < STILL_PSNR_DB:
            yield seed, frames


def measure_ranking(live: HostBackend, frames: Sequence[ScoredFrame]) -> dict[str, float]:
    models = [live, load_backend("tma", "cpu"), load_backend("jamnet", "cpu")]
    degraded = [DegradedBackend(live, *parameters) for parameters in ((0, 1), (0, 0.3), (0.6, 0), (1.5, 0))]
    scores = [compute_score(backend, frames) for backend in models + degraded]
    true_psnrs_db = [compute_true_psnr(backend, frames) for backend in models + degraded]
    return {
        "rank correlation": spearmanr(scores, true_psnrs_db).statistic,
        "a degraded model won": max(scores[len(models) :]) > max(scores[:2]),
    }


def measure_gain(term: str, seconds: float, live: Backend, frames: Sequence[ScoredFrame]) -> float:
    requests, test_frames = [frame.request for frame in frames[: -TEST_FRAME_COUNT - 1]], frames[-TEST_FRAME_COUNT:]
    network = load_network(SHIPPED_WEIGHTS["live"])
    try:
        result = adapt_network(network, requests, seconds, "cpu", lambda *_: None, TERMS[term]())
    except UnjelloError as error:
        print(error)
        return 0
    if not result.is_better:
        return 0
    return compute_true_psnr(TorchBackend(result.network, "cpu"), test_frames) - compute_true_psnr(live, test_frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--scenes", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=5001)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--terms", nargs="*", choices=TERMS, default=["default"])
    parser.add_argument("--ranking", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    live, rows = load_backend("live", "cpu"), []
    for seed, frames in islice(iterate_moving_scenes(args, live), args.scenes):
        if args.ranking:
            rows.append(measure_ranking(live, frames[-TEST_FRAME_COUNT:]))
        else:
            rows.append({term: measure_gain(term, args.seconds, live, frames) for term in args.terms})
        print(seed, np.round(list(rows[-1].values()), 2), flush=True)
    for name in rows[0]:
        values = np.array([row[name] for row in rows], float)
        print(f"{name}: mean {values.mean():.2f}; min, median, max", np.percentile(values, [0, 50, 100]).round(2))


if __name__ == "__main__":
    main()
