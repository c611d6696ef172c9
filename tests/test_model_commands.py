"""The shipped `tma` and `jamnet`, and the commands that simulate, train on files and evaluate."""

import pickle
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest
import torch
from helpers import compute_mean_psnr, make_memory_source

import unjello
from unjello.core.frames import Frame
from unjello.core.shutter import Shutter
from unjello.drivers.files.recording import open_recording
from unjello.estimation.stream_state import StreamState
from unjello.model.adaptation.samples import encode_sample
from unjello.model.backends.cpu_jamnet import JamnetCpuBackend
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.header import CAPABILITIES, SHIPPED_WEIGHTS, read_header
from unjello.model.training.batches import make_batch, stack_samples
from unjello.model.weights import load_network
from unjello.ops.torch.compositing import CompositeFields, warp_layers
from unjello.pipeline import sinks
from unjello.pipeline.simulation import write_simulation
from unjello.pipeline.synchronizer import synchronize
from unjello.pipeline.training_data import load_training_data


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory, recording, ground_truths):
    """One small sequence in each layout. Gev-RS has a frame every 20 ms, so its event clock is scaled."""
    root, source = tmp_path_factory.mktemp("benchmarks"), open_recording(recording)
    frames, events = list(source.read_frames()), np.concatenate(list(source.read_events()))
    layouts = {
        "gev/Gev-RS/test/city_78_2": ("rs_blur/{:05d}.png", "gt/{:05d}.png"),
        "fastec/seq_00": ("{:03d}_rolling.png", "{:03d}_global_middle.png"),
        "bs/=video01": ("RS/{:05d}.png", "GS/{:05d}.png"),
    }
    for directory, patterns in layouts.items():
        for index, (frame, ground_truth) in enumerate(zip(frames, ground_truths, strict=True)):
            for pattern, image in zip(patterns, (frame.image, ground_truth), strict=True):
                (root / directory / pattern).parent.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(root / directory / pattern.format(index)), image)
    times_us = (events["t"] - frames[0].stamp_us) * 0.6
    table = np.column_stack([times_us, events["x"], events["y"], events["on"]])[times_us >= 0].astype(np.uint32)
    (root / "gev/Gev-RS-DVS/test/city").mkdir(parents=True)
    with h5py.File(root / "gev/Gev-RS-DVS/test/city/city.h5", "w") as file:
        file["events"], file["img_to_idx"] = table, np.searchsorted(table[:, 0], np.arange(0, 100_000, 200))
    return root


@pytest.mark.parametrize(("model", "min_gain_db"), [("tma", 9), ("jamnet", 1)])
def test_shipped_network_corrects_recording(recording, ground_truths, model, min_gain_db):
    inputs = [frame.image for frame in open_recording(recording).read_frames()]
    outputs = [frame.image for frame in unjello.correct(recording, model=model)]
    assert compute_mean_psnr(outputs, ground_truths) > compute_mean_psnr(inputs, ground_truths) + min_gain_db
    assert SHIPPED_WEIGHTS[model].stat().st_size < 15e6
    assert read_header(SHIPPED_WEIGHTS[model])["recipe"]["steps"] > 0


def test_shipped_networks_correct_odd_size_with_column_readout(tmp_path):
    path, _, directory = write_simulation(tmp_path / "a.aedat4", (97, 65), Shutter(26_000, "left"), 3)
    ground_truths = [cv2.imread(str(image_path)) for image_path in sorted(directory.iterdir())]
    input_db = compute_mean_psnr([frame.image for frame in open_recording(path).read_frames()], ground_truths)
    for model in ("tma", "jamnet"):
        outputs = [frame.image for frame in unjello.correct(path, model=model)]
        assert compute_mean_psnr(outputs, ground_truths) > input_db


@pytest.mark.parametrize(("is_gray", "bits"), [(False, 8), (True, 8), (False, 12)])
def test_jamnet_cpu_backend_matches_torch_backend_over_consecutive_frames(recording, is_gray, bits):
    def convert_frame(frame):
        image = frame.grey if is_gray else frame.image
        return (
            replace(frame, image=image.astype(np.uint16) << 4, bits=12) if bits == 12 else replace(frame, image=image)
        )

    source = open_recording(recording)
    source = make_memory_source(list(map(convert_frame, source.read_frames()))[:3], (), source.event_size, source.rig)
    network = load_network(SHIPPED_WEIGHTS["jamnet"])
    backends = JamnetCpuBackend(network), TorchBackend(network, "cpu")
    for request in synchronize(source, source.rig):
        actual, expected = (backend.correct(request, StreamState()) for backend in backends)
        assert cv2.PSNR(actual.output.image, expected.output.image, 2**bits - 1) > 48
        assert actual.output.image.max() < 2**bits
        np.testing.assert_allclose(actual.get_flow(), expected.get_flow(), atol=0.01)


@pytest.mark.parametrize("model", ["tma", "jamnet"])
def test_predicted_flows_match_frame_and_neighbor_to_output_better_than_scaled_flows(recording, model):
    source = open_recording(recording)
    observation = StreamState().observe(list(synchronize(source, source.rig))[2])
    inputs = make_batch(stack_samples([encode_sample(observation, CAPABILITIES[model])])).inputs
    with torch.no_grad():
        image, flows = load_network(SHIPPED_WEIGHTS[model]).predict(inputs)
    errors = []
    for scale in (0.8, 1, 1.2):
        warped = warp_layers(inputs, CompositeFields(flows[:, :2] * scale, flows[:, 2:] * scale, flows))[3:5]
        errors.append([(layer - image).abs().mean() for layer in warped])
    assert np.argmin(errors, 0).tolist() == [1, 1]


def test_simulate_writes_recording_that_opens_without_options(run_cli, tmp_path):
    arguments = "simulate", "--seed", 4, "--frames", 2, "--size", "97x65", "--direction", "up", "--out"
    run_cli(*arguments, tmp_path / "a.aedat4")
    source = open_recording(tmp_path / "a.aedat4")
    assert source.rig.shutter == Shutter(26_000, "up")
    assert [frame.size for frame in source.read_frames()] == [(97, 65)] * 2
    assert "already exists" in run_cli(*arguments, tmp_path / "a.aedat4")
    assert "must end in .aedat4" in run_cli(*arguments, tmp_path / "a.raw")
    assert "needs --seed" in run_cli("simulate", "--photos", tmp_path, "--out", tmp_path / "b.aedat4")


@pytest.mark.parametrize("data", ["video", "gev", "fastec"])
def test_train_reads_high_speed_video_and_benchmarks(run_cli, benchmarks, ground_truths, tmp_path, data):
    source = "--benchmark", benchmarks / data
    if data == "video":
        frames = (Frame(np.roll(ground_truths[0], index // 2, 1), 0) for index in range(64))
        sinks.write_video(tmp_path / "fast.mp4", frames, 30)
        source = "--video", tmp_path / "fast.mp4"
    arguments = "train", "--steps", 1, "--clips", 1, "--batch", 1, "--out", tmp_path / "run", *source, "--start-from"
    if data == "fastec":
        assert "only jamnet" in run_cli(*arguments, "live")
    assert run_cli(*arguments, "jamnet" if data == "fastec" else "live")["validation_db"] > 17


@pytest.mark.parametrize("data", ["video", "gev"])
def test_file_renderers_can_be_sent_to_worker_processes(benchmarks, data):
    video, benchmark = (benchmarks / "bs/=video01/RS", None) if data == "video" else (None, benchmarks / data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unjello.pipeline.training_footage._MIN_VIDEO_FRAMES", 5)
        renderer = load_training_data(None, video, benchmark, 1, True).renderer
        assert type(pickle.loads(pickle.dumps(renderer))) is type(renderer)


def test_evaluate_scores_each_layout_with_applicable_models(run_cli, benchmarks, tmp_path):
    scores = run_cli("evaluate", benchmarks / "gev", "--out", tmp_path / "gev")["scores"]
    assert list(scores) == ["input", "live", "tma", "jamnet"]
    assert scores["live"]["psnr_db"] > scores["input"]["psnr_db"] + 7
    assert 1 > scores["live"]["ssim"] > scores["input"]["ssim"]
    assert cv2.imread(str(tmp_path / "gev/sheet.png")).shape[1] == 5 * 404
    for name in ("fastec", "bs"):
        assert list(run_cli("evaluate", benchmarks / name, "--out", tmp_path / name)["scores"]) == ["input", "jamnet"]
    table = (tmp_path / "bs/scores.csv").read_text()
    assert "\n1 =video01,jamnet,5," in table
    assert "\nall,jamnet,5," in table
    assert "already exists" in run_cli("evaluate", benchmarks / "bs", "--out", tmp_path / "bs")
    assert "jamnet only" in run_cli("evaluate", benchmarks / "bs", "--model", "live", "--out", tmp_path / "x")
    assert "no sequence" in run_cli("evaluate", tmp_path, "--out", tmp_path / "x")
