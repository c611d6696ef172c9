"""Files that version 0.1.0 wrote, in weights format 1 and checkpoint format 1, with that version's outputs."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from unjello.model.header import read_header
from unjello.model.training.batches import TrainingSample, make_batch
from unjello.model.training.checkpoint import load_checkpoint
from unjello.model.training.optimizer import Optimizer
from unjello.model.weights import load_network, make_header, save_network, save_tensors

DIRECTORY = Path(__file__).with_name("data") / "weights_v1"
NAMES = ["live", "jamnet-narrow", "jamnet-published"]
NAMES += [f"tma-{form}" for form in ("guided", "plain", "no-tma", "no-dca", "one-stream")]


@pytest.mark.parametrize("name", NAMES)
def test_format_1_weights_give_released_output_before_and_after_resaving(tmp_path, name):
    reference = safetensors.torch.load_file(DIRECTORY / "reference.safetensors")
    inputs = make_batch(TrainingSample(*(reference[f"sample.{field}"] for field in TrainingSample._fields))).inputs
    network = load_network(DIRECTORY / f"{name}.safetensors")
    save_network(network, tmp_path / "resaved.safetensors", {})
    assert read_header(tmp_path / "resaved.safetensors")["version"] == 3
    for loaded in (network, load_network(tmp_path / "resaved.safetensors")):
        with torch.no_grad():
            single_pass = loaded.train().predict_image(inputs)
            torch.testing.assert_close(single_pass, reference[name].float(), atol=1e-3, rtol=1e-3)
    if name == "tma-guided":  # version 0.1.0 averaged every `tma` with its prediction for the rotated input
        rotated = loaded.predict_image(inputs.rotate_180()).flip(-2, -1)
        torch.testing.assert_close(loaded.eval().predict_image(inputs), (single_pass + rotated) / 2)


def test_format_2_live_weights_open_with_a_detail_head_that_changes_nothing(tmp_path):
    network = load_network(DIRECTORY / "live.safetensors")
    tensors = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("detail_head")}
    save_tensors(tmp_path / "v2.safetensors", tensors, {"unjello": json.dumps(make_header(network) | {"version": 2})})
    torch.testing.assert_close(load_network(tmp_path / "v2.safetensors").state_dict(), network.state_dict())
    assert not any(parameter.any() for parameter in network.detail_head.parameters())


def test_format_1_checkpoint_restores_optimizer_state_by_parameter_name():
    checkpoint = load_checkpoint(DIRECTORY / "run")
    optimizer = Optimizer(checkpoint.network)
    checkpoint.restore_optimizer(optimizer)
    state, stored = optimizer.get_state(), safetensors.torch.load_file(DIRECTORY / "run/checkpoint.safetensors")
    assert state["step_count"] == 2
    assert torch.equal(state["momentum.encoder.0.0.0.weight"], stored["muon.0.momentum_buffer"].flatten())
    assert torch.equal(state["variance.encoder.0.0.0.bias"], stored["adam.0.exp_avg_sq"])
    restored_count = sum(bool(value.any()) for name, value in state.items() if name.startswith("momentum."))
    stored_momenta = [value for name, value in stored.items() if name.endswith(("momentum_buffer", "exp_avg"))]
    assert restored_count == sum(bool(value.any()) for value in stored_momenta)


def test_train_resumes_format_1_checkpoint(run_cli, tmp_path):
    shutil.copytree(DIRECTORY / "run", tmp_path / "run")
    arguments = "train", "--network", "jamnet", "--clips", 1, "--batch", 1, "--out", tmp_path / "run"
    assert run_cli(*arguments, "--steps", 3)["steps"] == 3
    assert [step for step, _ in load_checkpoint(tmp_path / "run").history.curve] == [2, 3]
