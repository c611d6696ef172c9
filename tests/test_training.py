"""The trainer: samples, the optimizer, schedules, resuming, and several networks in one run."""

import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache
from unittest.mock import MagicMock, call

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from unjello.core.errors import UnjelloError
from unjello.model.header import SHIPPED_WEIGHTS, read_header
from unjello.model.jamnet.network import Jamnet
from unjello.model.losses import compute_psnr
from unjello.model.registry import ABLATIONS, FORMS, create_network, get_form
from unjello.model.training.batches import (
    TrainingSample,
    make_batch,
    make_blank_samples,
    mirror_sample,
    select_samples,
    stack_samples,
)
from unjello.model.training.checkpoint import load_checkpoint
from unjello.model.training.config import JobConfig, NetworkConfig, RunConfig, parse_networks
from unjello.model.training.initialization import copy_into_larger_network
from unjello.model.training.job import TrainingJob
from unjello.model.training.objective import Objective
from unjello.model.training.optimizer import Optimizer
from unjello.model.training.sample_stream import RingBuffer
from unjello.model.training.samples import CLIP_SIZE, make_samples
from unjello.model.training.step import CudaTrainingStep
from unjello.model.training.trainer import TrainingData, train_networks
from unjello.model.weights import load_network, save_network
from unjello.ops.torch import matching as m
from unjello.ops.torch.rows import RowTimes
from unjello.simulator.clips import make_random_clip

SMALL_SIZE = 96, 64
ALL_FORMS = [(architecture, form) for architecture, forms in FORMS.items() for form in forms]
BATCH_TYPES = ["any", "single_frame", "frames_only"]


@cache
def render_small_clip(seed):
    return make_samples(make_random_clip(seed, SMALL_SIZE), seed)


@cache
def get_moving_clip():
    """Return the first small clip whose frames are far from its ground truth, and whose true flow is mostly known."""
    for seed in range(100):
        clip = render_small_clip(seed)
        flows = np.abs(clip["flows"][:, 1].astype(np.float32))
        if np.isfinite(clip["flows"]).mean() > 0.99 and 1.5 < np.nanmean(flows) < 5 and clip["images"].std() > 30:
            return clip
    raise AssertionError("No seed below 100 has a moving clip.")


def render_moving_clip(seed):
    return get_moving_clip()


DATA = TrainingData(render_moving_clip, {})


def draw_batch(batch_type, count=2):
    return make_batch(stack_samples(select_samples(get_moving_clip(), np.random.default_rng(0), batch_type, count)))


@pytest.mark.parametrize("batch_type", BATCH_TYPES)
def test_augmented_flows_warp_both_frames_onto_ground_truth(batch_type):
    inputs, ground_truth, flows = draw_batch(batch_type, 12)
    flows = m.resize_like(flows.nan_to_num(0), ground_truth) * m.get_grid_scale(flows.shape[:1:-1], flows).repeat(
        2, 1, 1
    )
    frame_grid, neighbor_grid = (m.make_identity_grid(flows) + flow for flow in flows.split(2, 1))
    is_early = RowTimes(inputs.timing, flows.shape[2]).early
    frame = m.sample_grid(inputs.images[:, :, 0], frame_grid)
    neighbor = m.sample_neighbors(inputs.images[:, :, 1:].flatten(2, 3), neighbor_grid, is_early)
    input_error = (inputs.images[:, :, 0] - ground_truth).abs().mean()
    for warped, grid in ((frame, frame_grid), (neighbor, neighbor_grid)):
        is_inside = (grid.abs() < 0.95).all(1)
        assert (warped - ground_truth).abs().mean(1)[is_inside].mean() < input_error * 0.7


@pytest.mark.parametrize("axis", [0, 1])
def test_shipped_model_scores_alike_on_mirrored_sample(axis):
    samples = select_samples(get_moving_clip(), np.random.default_rng(0), "any", 6)
    network, psnrs_db = load_network(SHIPPED_WEIGHTS["live"]), []
    for variants in (samples, [mirror_sample(sample, axis) for sample in samples]):
        batch = make_batch(stack_samples(variants))
        psnrs_db.append(compute_psnr(network.predict_image(batch.inputs), batch.ground_truth).mean().item())
    assert psnrs_db[1] == pytest.approx(psnrs_db[0], abs=0.7)
    np.testing.assert_equal(mirror_sample(mirror_sample(samples[0], axis), axis), samples[0])


def test_blank_samples_have_shapes_and_types_of_real_samples():
    clip = make_samples(make_random_clip(0, CLIP_SIZE), 0)
    for batch_type in BATCH_TYPES:
        samples = stack_samples(select_samples(clip, np.random.default_rng(0), batch_type, 2))
        blank_samples = make_blank_samples(batch_type, 2, torch.device("cpu"))
        assert [(field.shape, field.dtype) for field in blank_samples] == [(f.shape, f.dtype) for f in samples]


def test_ring_buffer_draws_only_latest_samples_with_their_fields_together():
    def make_pair(first):
        return TrainingSample(*(torch.tensor([first, first + 1]) + 100 * index for index in range(9)))

    buffer, rng = RingBuffer(make_pair(0), 6), np.random.default_rng(0)
    for first in range(0, 10, 2):
        buffer.append(make_pair(first))
        drawn = buffer.draw(200, rng)
        assert set(drawn.images.tolist()) == set(range(max(first - 4, 0), first + 2))
        assert torch.equal(drawn.flows, drawn.images + 800)


def test_optimizer_matches_torch_muon_and_adam():
    torch.manual_seed(0)
    networks = [torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in ((6, 9), (9, 9), (9, 9)))) for _ in range(2)]
    networks[1].load_state_dict(networks[0].state_dict())
    initial = {name: tensor.clone() for name, tensor in networks[0].state_dict().items()}
    optimizer, layers = Optimizer(networks[0]), networks[1]
    references = [
        torch.optim.Muon([layer.weight for layer in layers], 0.01, 0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([layer.bias for layer in layers], 0.005, (0.9, 0.98)),
    ]
    for x, y in zip(torch.randn(5, 64, 6), torch.randn(5, 64, 9), strict=True):
        optimizer.step(F.mse_loss(networks[0](x), y), 0.01)
        layers.zero_grad()
        F.mse_loss(layers(x), y).backward()
        for reference in references:
            reference.step()
    for name, start in initial.items():
        actual, expected = (network.state_dict()[name] - start for network in networks)
        assert (actual - expected).norm() < 0.1 * expected.norm()  # torch orthogonalizes in bfloat16


def test_optimizer_skips_step_with_non_finite_gradient():
    network = torch.nn.Linear(3, 3)
    optimizer = Optimizer(network)
    optimizer.step(network(torch.ones(3)).sum(), 0.01)
    expected = network.weight.clone()
    optimizer.step(network(torch.ones(3)).sum() * torch.nan, 0.01)
    assert torch.equal(network.weight, expected)
    assert optimizer.skipped_count == 1
    assert all(state.isfinite().all() for state in optimizer.get_state().values())


@pytest.mark.parametrize("synchronizes", [False, True])
def test_cuda_step_captures_once_per_shape_or_falls_back_to_eager_with_mocked_cuda(monkeypatch, synchronizes):
    cuda, network, seen_values = MagicMock(), torch.nn.Linear(1, 1), []
    for name in ("Stream", "stream", "current_stream", "synchronize", "CUDAGraph", "graph", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))

    def compute_loss(batch, progress):
        if synchronizes and cuda.set_sync_debug_mode.call_args == call("error"):
            raise RuntimeError("called a synchronizing CUDA operation")
        seen_values.append((batch.flows.max().item(), progress.item()))
        return network(torch.ones(1)).sum()

    step, initial_weight = (
        CudaTrainingStep(compute_loss, Optimizer(network), torch.device("cpu")),
        network.weight.item(),
    )
    samples = make_blank_samples("any", 1, torch.device("cpu"))
    step.prepare(samples)
    assert network.weight.item() == initial_weight
    cuda.CUDAGraph.return_value.replay.reset_mock()
    for _ in range(5):
        step.run(samples._replace(flows=samples.flows + 7), 0.5, 0.01)
    if synchronizes:
        assert "synchronizing" in step.capture_error
        assert (cuda.graph.call_count, seen_values[-5:]) == (0, [(7, 0.5)] * 5)
        assert network.weight.item() < initial_weight
    else:
        assert (step.capture_error, cuda.graph.call_count, cuda.CUDAGraph.return_value.replay.call_count) == (
            None,
            1,
            5,
        )


class HostAccessRecorder(TorchDispatchMode):
    """Records the operations that would make the host wait for a GPU, or copy host data to it."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if re.search("_local_scalar_dense|lift_fresh|nonzero|masked_select|equal", str(function)):
            self.operations.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("architecture", "form"), ALL_FORMS)
def test_every_form_learns_without_host_access_and_survives_saving(tmp_path, architecture, form):
    torch.manual_seed(0)
    network = create_network(get_form(architecture, form))
    batch = draw_batch(network.batch_types[0], 1)
    objective, optimizer = Objective(network), Optimizer(network)
    progress, learning_rate = torch.tensor(0.5), torch.tensor(2e-4)
    initial_loss = objective(batch, progress)
    optimizer.step(initial_loss, learning_rate)
    with HostAccessRecorder() as recorder:
        optimizer.step(objective(batch, progress), learning_rate)
    assert recorder.operations == []
    assert objective(batch, progress) < initial_loss

    momenta = {name: state for name, state in optimizer.get_state().items() if name.startswith("momentum.")}
    idle_names = [name for name, momentum in momenta.items() if not momentum.any()]
    assert all("hidden_projection" in name for name in idle_names)  # nothing reads the last level's hidden state
    save_network(network, tmp_path / "weights.safetensors", {})
    loaded = load_network(tmp_path / "weights.safetensors")
    torch.testing.assert_close(loaded.predict(batch.inputs), network.predict(batch.inputs))


@pytest.mark.parametrize("architecture", ["tma", "jamnet"])
def test_enlarged_network_starts_with_output_of_smaller_one(architecture):
    smaller = load_network(SHIPPED_WEIGHTS[architecture]).train()
    config = smaller.config
    if architecture == "tma":
        config = replace(config, encoder_layer_count=config.encoder_layer_count + 1)
    else:
        levels = [(cell, width + 8, (*dilations, 3), *rest) for cell, width, dilations, *rest in config.levels]
        config = replace(config, levels=tuple(levels))
    larger, inputs = create_network(config), draw_batch(smaller.batch_types[0]).inputs
    copy_into_larger_network(smaller, larger)
    torch.testing.assert_close(larger.predict_image(inputs), smaller.predict_image(inputs), atol=1e-4, rtol=0)


def test_perceptual_term_is_zero_for_ground_truth_and_is_added_with_its_weight(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 8], depths=[1, 1, 1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    network, batch = create_network(get_form("live")), draw_batch("any")
    objective = Objective(network, 3, 0, str(tmp_path))
    term = objective.perceptual_loss(network.predict_image(batch.inputs), batch.ground_truth)
    assert objective.perceptual_loss(batch.ground_truth, batch.ground_truth) == 0 < term
    torch.testing.assert_close(objective(batch, 0), network.loss(batch, 0) + 3 * term)


def test_training_improves_validation_and_interrupted_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("unjello.model.training.job._CHECKPOINT_INTERVAL_STEPS", 5)
    monkeypatch.setattr("unjello.model.training.job._WARM_UP_STEPS", 3)
    run, run_step = RunConfig(steps=15, clips=3), TrainingJob.run_step

    def train(name, batch=1):
        return train_networks(tmp_path / name, [JobConfig("", NetworkConfig(batch=batch))], run, DATA, "cpu")["live"]

    def interrupt_at_step_8(job, *args):
        if job.step_count == 8:
            raise KeyboardInterrupt
        run_step(job, *args)

    whole = train("whole")
    assert np.loadtxt(tmp_path / "whole/validation.csv", delimiter=",", skiprows=1)[:, 0].tolist() == [5, 10, 15]
    assert whole.validation_db > whole.start_db
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingJob, "run_step", interrupt_at_step_8)
        train("parts")
    with pytest.raises(UnjelloError, match="batch 1"):
        train("parts", batch=2)
    resumed = train("parts")
    assert resumed[1:] == whole[1:]
    torch.testing.assert_close(load_network(resumed.weights).state_dict(), load_network(whole.weights).state_dict())


@pytest.fixture
def step_clock(monkeypatch):
    """Make every training step take one second of the trainer's clock, and nothing else take any time."""
    run_step, times_s = TrainingJob.run_step, [0.0]

    def run_timed_step(job, *args):
        run_step(job, *args)
        job.step.duration_s = 1
        times_s[0] += 1

    monkeypatch.setattr(TrainingJob, "run_step", run_timed_step)
    monkeypatch.setattr("unjello.model.training.trainer._Trainer._get_elapsed_s", lambda _: times_s[0])
    monkeypatch.setattr("unjello.model.training.sample_stream._CPU_VALIDATION_CLIP_COUNT", 1)
    monkeypatch.setattr("unjello.model.training.sample_stream._CPU_BUFFER_BYTES", 10 << 20)
    return times_s


def test_networks_share_time_by_weight_across_a_pause_and_tma_follows_live(tmp_path, step_clock):
    jobs = parse_networks(["live=3", "tma=1"], is_cpu=True)
    run = RunConfig(minutes=12 / 60, pause_after_minutes=8 / 60, worker_count=0)
    for expected_steps in ({"live": 6, "tma": 2}, {"live": 9, "tma": 3}):
        step_clock[0] = 0
        results = train_networks(tmp_path, jobs, run, DATA, "cpu")
        assert {name: result.steps for name, result in results.items()} == expected_steps
    live, tma = (load_network(results[name].weights) for name in ("live", "tma"))
    torch.testing.assert_close(tma.base_model.state_dict(), live.state_dict())
    assert not torch.equal(live.mixer.head.weight, load_network(SHIPPED_WEIGHTS["live"]).mixer.head.weight)
    assert results["live"].start_db == results["live"].shipped_db
    assert load_checkpoint(tmp_path / "tma").history.elapsed_s == 12


@pytest.mark.parametrize(("fault", "message"), [("exception", "ZeroDivisionError"), ("nan", "finite")])
def test_failure_of_one_network_does_not_stop_the_others(tmp_path, step_clock, monkeypatch, fault, message):
    def compute_faulty_loss(network, batch, progress):
        return network.head.weight.sum() * (torch.nan if fault == "nan" else 1 / 0)

    monkeypatch.setattr(Jamnet, "loss", compute_faulty_loss)
    run = RunConfig(steps=2, worker_count=0)
    train_networks(tmp_path, parse_networks(["jamnet", "plain"], is_cpu=True), run, DATA, "cpu")
    with (tmp_path / "results.csv").open() as file:
        failed, healthy = csv.DictReader(file)
    assert message in failed["error"]
    assert not (tmp_path / "jamnet/jamnet.safetensors").exists()
    assert (healthy["network"], healthy["steps"], healthy["error"]) == ("plain", "2", "")


def test_network_groups_divide_their_weight():
    weights = {job.name: job.time_weight for job in parse_networks(["all", "ablations=2", "live=0.5"], is_cpu=False)}
    assert weights == pytest.approx({"live": 0.5, "tma": 4, "jamnet": 6} | dict.fromkeys(ABLATIONS, 0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--networks", "fast"], "--networks takes all"),
        (["--networks", "live=0"], "positive number"),
        (["--networks", "live=nan"], "positive number"),
        (["--network", "tma", "--form", "narrow"], "--form must be one of guided"),
        (["--start-from", "tma", "--form", "plain"], "--form applies only to --network"),
        (["--backbone", "resnet"], "without --perceptual"),
        (["--minutes", 0], "must be positive"),
    ],
)
def test_train_rejects_invalid_arguments_before_writing(run_cli, tmp_path, arguments, message):
    assert message in run_cli("train", "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


def test_two_processes_train_one_network_under_torchrun(tmp_path):
    (tmp_path / "samples").mkdir()
    for seed in range(2):
        safetensors.numpy.save_file(get_moving_clip(), tmp_path / f"samples/{seed:07d}.safetensors")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    arguments = "train", "--steps", "3", "--clips", "1", "--batch", "1", "--device", "cpu", "--json", "--out", tmp_path
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", "-m", "unjello", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert process.returncode == 0, process.stderr
    first, second = map(json.loads, re.findall("{.*?}", process.stdout))
    assert first == second  # the processes drew different batches, and agree on the validation score
    assert read_header(tmp_path / "live.safetensors")["recipe"]["processes"] == 2
