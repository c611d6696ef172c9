import multiprocessing
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from adaptation import DegradedBackend, compute_score, compute_true_psnr, load_scored_frames
from helpers import make_blank_frames, make_random_events, simulate_source
from rigs import make_waved_scene

from unjello.app.cli.main import main
from unjello.core.errors import UnjelloError
from unjello.core.progress import CancelledError
from unjello.core.shutter import Shutter
from unjello.drivers.files.aedat4_writer import write_aedat4
from unjello.drivers.files.recording import open_recording
from unjello.model.adaptation.samples import split_frames
from unjello.model.adaptation.tuning import adapt_network
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.backends.loading import make_profile_path
from unjello.model.header import CAPABILITIES, SHIPPED_WEIGHTS
from unjello.model.training.optimizer import Optimizer
from unjello.model.weights import load_network
from unjello.pipeline.adaptation import adapt_in_background, select_adaptation_clip
from unjello.pipeline.synchronizer import synchronize
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera


@pytest.fixture(scope="module")
def frames(odd_sensor_recording, backend):
    return load_scored_frames(odd_sensor_recording / "recording", odd_sensor_recording / "truth", backend)


def test_adaptation_gains_on_later_frames_and_leaves_given_network_unchanged(frames, backend, monkeypatch):
    monkeypatch.setattr("unjello.model.adaptation.tuning.MAX_STEP_COUNT", 80)
    network, scores = load_network(SHIPPED_WEIGHTS["live"]), []
    requests = [frame.request for frame in frames[:-6]]
    result = adapt_network(network, requests, 600, "cpu", lambda _, score: scores.append(score))
    assert result.after_db > result.before_db == next(filter(None, scores))
    adapted_db = compute_true_psnr(TorchBackend(result.network, "cpu"), frames[-6:])
    assert adapted_db > compute_true_psnr(backend, frames[-6:]) + 0.1
    torch.testing.assert_close(network.state_dict(), load_network(SHIPPED_WEIGHTS["live"]).state_dict())


def test_validation_frames_and_their_neighbors_are_not_trained_on(frames):
    training, validation = split_frames([frame.request for frame in frames])
    inputs = {other.stamp_us for frame in training for other in (frame.request.frame, *frame.request.neighbor_frames)}
    assert len(training) > len(validation) > 3
    assert inputs.isdisjoint(frame.request.frame.stamp_us for frame in validation)


def test_samples_of_side_by_side_rig_are_registered_by_disparity():
    size = 160, 96
    scene = make_waved_scene(np.random.default_rng(5), size)
    scene.layers[0].inverse_depth = 1.0, 0.0, 0.0
    source, _ = simulate_source(scene, FrameCamera(Shutter(20_000)), EventCamera(size, baseline_px=(4, 0, 0)), 6)
    training, _ = split_frames(list(synchronize(source, replace(source.rig, epipole=(1.0, 0.0, 0.0)))))
    frame = training[-1]
    unregistered = frame._replace(state=replace(frame.state, observation=None))
    errors = []
    for sample in (one.make_sample(CAPABILITIES["live"], True) for one in (frame, unregistered)):
        errors.append(cv2.absdiff(sample.intensity_estimate, frame.request.frame.grey).mean())
    assert errors[0] < errors[1] * 0.75


def test_score_ranks_models_as_true_psnr_does(frames, backend):
    backends = [backend, DegradedBackend(backend, sigma_px=1.5), DegradedBackend(backend, input_weight=1)]
    for compute_metric in (compute_score, compute_true_psnr):
        values = [compute_metric(one, frames[4:10]) for one in backends]
        assert values == sorted(values, reverse=True)


@pytest.mark.parametrize("weight_error", [float("nan"), 0.3])
def test_diverged_training_returns_initial_weights(frames, monkeypatch, weight_error):
    def corrupt_weights(optimizer, loss, learning_rate):
        for parameter in optimizer._parameters:
            parameter.data += weight_error

    monkeypatch.setattr(Optimizer, "step", corrupt_weights)
    monkeypatch.setattr("unjello.model.adaptation.tuning._STEADINESS_VALUES", ())
    monkeypatch.setattr("unjello.model.adaptation.tuning.MAX_STEP_COUNT", 2)
    network = load_network(SHIPPED_WEIGHTS["live"])
    result = adapt_network(network, [frame.request for frame in frames[:8]], 600, "cpu", lambda *_: None)
    assert (result.is_better, result.after_db) == (False, result.before_db)
    torch.testing.assert_close(result.network.state_dict(), network.state_dict())


@pytest.mark.parametrize("model", ["live", "tma"])
def test_adapt_writes_weights_and_protects_existing_files(run_cli, recording, tmp_path, monkeypatch, model):
    monkeypatch.setattr("unjello.model.adaptation.tuning.MAX_STEP_COUNT", 2)
    arguments, path = ("adapt", recording, "--seconds", 600, "--model", model, "--out"), tmp_path / "a.safetensors"
    result = run_cli(*arguments, path)
    assert result["after_db"] >= result["before_db"] > 15
    assert (result["steps"], "suggested_seconds" in result) == (2, False)
    assert load_network(path).architecture == model
    assert "already exists" in run_cli(*arguments, path)
    assert "must end in .safetensors" in run_cli(*arguments, tmp_path / "a.pt")
    assert "an input" in run_cli(*arguments, SHIPPED_WEIGHTS[model], "--overwrite")
    assert "shipped model" in run_cli(*arguments, SHIPPED_WEIGHTS["jamnet"], "--overwrite")


def test_adapt_reports_time_limit_that_was_too_short(recording, tmp_path, capsys):
    assert main(["adapt", str(recording), "--seconds", "0", "--out", str(tmp_path / "a.safetensors")]) == 0
    message = capsys.readouterr().err
    assert re.search(r"too short: it allowed 0 training steps.* again with --seconds [1-9]\d*0\.", message)
    assert "Nothing clearly beat" not in message


def test_adapt_gives_advice_for_unusable_input(run_cli, recording, tmp_path, monkeypatch):
    events = make_random_events(np.random.default_rng(0), 900, (64, 48), 0, 300_000)
    write_aedat4(tmp_path / "still.aedat4", (64, 48), (64, 48), [events, *make_blank_frames(range(0, 300_000, 30_000))])
    output = "--out", tmp_path / "a.safetensors"
    assert "too little motion" in run_cli("adapt", tmp_path / "still.aedat4", "--readout-ms", 9, *output)
    assert "uses no events" in run_cli("adapt", recording, "--model", "jamnet", *output)
    monkeypatch.setattr(Optimizer, "__init__", lambda *_: bytearray(1 << 62))
    assert "out of memory" in run_cli("adapt", recording, "--seconds", 600, *output)
    assert not output[1].exists()


@pytest.mark.parametrize("expected_error", [CancelledError, UnjelloError])
def test_cancelled_or_killed_background_run_leaves_no_process_or_file(recording, tmp_path, expected_error):
    earlier_children = set(multiprocessing.active_children())

    def stop_at_first_score(progress, score):
        if score is None:
            return
        if expected_error is CancelledError:
            raise CancelledError
        for child in set(multiprocessing.active_children()) - earlier_children:
            child.kill()

    source = open_recording(recording)
    clip = select_adaptation_clip(source, source.rig)
    with pytest.raises(expected_error):
        adapt_in_background(clip, "live", "cpu", 600, tmp_path / "a.safetensors", stop_at_first_score)
    assert set(multiprocessing.active_children()) <= earlier_children
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "expected"), [("../../x", "x"), ("live", "live-adapted"), ("", "scene"), ("Büro 2", "Büro 2")]
)
def test_profile_name_cannot_leave_profile_directory_or_shadow_shipped_model(private_data, name, expected):
    assert make_profile_path(name) == private_data / f"profiles/{expected}.safetensors"
