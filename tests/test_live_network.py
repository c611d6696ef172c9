"""The live network's CPU path against its torch definition."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.errors import UnjelloError
from unjello.core.row_timing import NormalizedTiming
from unjello.model.backends.loading import SHIPPED_WEIGHTS, load_backend
from unjello.model.encoding import EncodedRequest
from unjello.model.live.config import LiveConfig
from unjello.model.live.network import LiveNet
from unjello.model.weights import load_network, save_network
from unjello.ops.cpu.bands import use_idle_cores
from unjello.ops.cpu.bicubic import LANES, add_margin, remap_pairs, sample_row
from unjello.ops.torch import matching
from unjello.ops.torch.compositing import compute_luma
from unjello.ops.torch.inputs import make_network_inputs
from unjello.ops.torch.resampling import remap


@given(st.integers(0, 2**32), st.sampled_from([1, 3]), st.sampled_from([np.uint8, np.uint16]), st.sampled_from([1, 50]))
def test_bicubic_sampling_matches_torch_inside_and_outside_the_image(seed, channels, dtype, sigma_px):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(7, 19, channels), dtype=dtype)
    flow = rng.normal(0, sigma_px, (2, 7, 19)).astype("f4")
    rows = np.empty((7, 19 * LANES), np.float32)
    for y, row in enumerate(rows):
        sample_row(add_margin(image), (np.float32(0),) * channels, y, flow[0, y], flow[1, y], row)
    offsets = torch.tensor(flow)[None]
    grid = matching.make_identity_grid(offsets) + offsets * matching.get_grid_scale((19, 7), offsets)
    expected = matching.sample_grid(torch.tensor(image.astype("f4")).permute(2, 0, 1)[None], grid, "bicubic")
    np.testing.assert_allclose(rows.reshape(7, 19, LANES)[..., :channels], expected[0].permute(1, 2, 0), atol=0.02)


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 9))
def test_bicubic_remapping_of_signed_pairs_matches_torch_and_is_zero_outside(seed, width, height):
    rng = np.random.default_rng(seed)
    image = rng.integers(-3000, 3000, (height, width, 2), np.int16)
    positions = np.float32(rng.random((5, 150, 2)) * [width + 1, height + 1] - 1)
    expected = remap(
        *(torch.tensor(np.float32(array)).permute(2, 0, 1) for array in (image, positions)), mode="bicubic"
    )
    np.testing.assert_allclose(remap_pairs(image, positions), expected.permute(1, 2, 0), atol=1)
    assert not remap_pairs(image, positions - 20).any()


def test_bicubic_sampling_of_non_finite_flow_returns_the_border():
    row, flow = np.empty(3 * LANES, np.float32), np.float32([np.nan, np.inf, -np.inf])
    sample_row(add_margin(np.full((3, 3), 7, np.uint8)), (np.float32(0),), 1, flow, flow, row)
    np.testing.assert_allclose(row[::LANES], 7, atol=1e-3)


@given(st.integers(0, 2**32))
def test_row_fit_recovers_a_flow_that_no_single_cell_constrains(seed):
    rng, x = np.random.default_rng(seed), np.linspace(-1, 1, 60)
    flow = np.stack([np.polyval(rng.normal(size=3), x) for _ in "xy"])[:, None].repeat(6, 1)
    gx, gy = rng.normal(size=(2, 6, 60))
    residual = gx * flow[0] + gy * flow[1]
    terms = torch.tensor(np.stack([gx * gx, gx * gy, gy * gy, gx * residual, gy * residual]))[None]
    np.testing.assert_allclose(matching.fit_rows(terms, torch.tensor(1e-6), 1)[0], flow, atol=0.03)


def make_random_encoding(rng, size, channels, white_level):
    width, height = size
    noise = rng.integers(white_level + 1, size=(3, 9, 9, *channels), dtype=np.min_scalar_type(white_level))
    images = [cv2.resize(image, (2 * width, 2 * height)) for image in noise]
    initial_motion = np.concatenate(
        [rng.normal(0, 2, (4, height // 4, width // 4)), rng.random((2, height // 4, width // 4))]
    )
    return EncodedRequest(
        planes=rng.integers(60, 200, (6, height, width), np.uint8),
        initial_motion=np.float32(initial_motion),
        timing=np.float32(NormalizedTiming(-0.3, 0.5, 1, -1.1, 0.2)),
        intensity_estimate=rng.integers(256, size=(2 * height, 2 * width), dtype=np.uint8),
        images=tuple(images),
        white_level=white_level,
        span=np.zeros(2, np.float32),
        voxels=np.zeros((8, 1, 1), np.int8),
        agreement=None,
        disparity=None,
    )


@pytest.mark.parametrize(
    ("size", "channels", "white_level", "steadiness"),
    [((16, 16), (3,), 255, 0), ((72, 40), (), 4095, 0.1), ((24, 104), (3,), 255, 0)],
)
def test_cpu_backend_matches_torch_for_any_size_and_weights(tmp_path, size, channels, white_level, steadiness):
    torch.manual_seed(0)
    net = LiveNet(LiveConfig(steadiness=steadiness)).requires_grad_(False)
    for parameter in net.parameters():
        parameter += torch.randn_like(parameter) * 0.01
    net.detail_head.weight += torch.randn_like(net.detail_head.weight) * 0.1
    save_network(net, tmp_path / "random.safetensors", {})
    encoded = make_random_encoding(np.random.default_rng(0), size, channels, white_level)
    image, flows = load_backend(tmp_path / "random.safetensors", "cpu").run_network(encoded)

    images = torch.tensor(np.float32([np.atleast_3d(image) for image in encoded.images]) / white_level)
    fields = (
        encoded.planes,
        encoded.initial_motion,
        encoded.timing,
        encoded.span,
        encoded.voxels,
        encoded.intensity_estimate,
    )
    expected = net.predict(make_network_inputs(images[None], *(torch.tensor(field)[None] for field in fields)))
    expected_image = expected.image[0].permute(1, 2, 0) if channels else compute_luma(expected.image)[0, 0]
    np.testing.assert_allclose(flows, expected.flows[0], atol=0.01)
    assert image.dtype == encoded.images[0].dtype
    np.testing.assert_allclose(image / white_level, expected_image.clamp(0, 1), atol=0.01)


def test_shipped_model_corrects_without_importing_torch(recording):
    program = "import sys, unjello; next(unjello.correct(sys.argv[1], device='cpu')); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, recording], text=True).strip() == "False"


@pytest.mark.parametrize("load", [load_network, lambda path: load_backend(path, "cpu")])
def test_unusable_weights_raise_an_error_that_names_the_cause(tmp_path, load):
    path, net = tmp_path / "w.safetensors", load_network(SHIPPED_WEIGHTS["live"]).requires_grad_(False)
    torch.save(net.state_dict(), path)
    with pytest.raises(UnjelloError, match="not an Unjello weights file"):
        load(path)
    safetensors.torch.save_file(
        net.state_dict(), path, {"unjello": json.dumps({"version": 99, "architecture": "live"})}
    )
    with pytest.raises(UnjelloError, match="newer"):
        load(path)
    net.mixer.head.bias[0] = torch.nan
    save_network(net, path, {})
    with pytest.raises(UnjelloError, match="not finite"):
        load(path)
    net.mixer.head = torch.nn.Conv2d(3, 3, 1)
    save_network(net, path, {})
    with pytest.raises(UnjelloError, match="do not fit"):
        load(path)


def test_unknown_model_or_device_raises_an_error_that_names_it():
    with pytest.raises(UnjelloError, match="no model 'tiny'"):
        load_backend("tiny")
    with pytest.raises(UnjelloError, match="no device 'cuda:99'"):
        load_backend("live", "cuda:99")


def test_compositing_in_bands_gives_the_same_image(backend):
    encoded = make_random_encoding(np.random.default_rng(0), (16, 152), (3,), 255)
    with ThreadPoolExecutor(1) as executor, use_idle_cores(executor, lambda: 2):
        actual, _ = backend.run_network(encoded)
    np.testing.assert_array_equal(actual, backend.run_network(encoded)[0])
