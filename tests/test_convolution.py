"""The numba convolutions and upsampling against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from unjello.ops.cpu.convolution import NEGATIVE_SLOPE, InputProjection, ResidualConvolution
from unjello.ops.cpu.upsampling import make_row_upsampler, upsample_row

sides, seeds = st.integers(1, 21), st.integers(0, 2**32)


def make_arrays(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@given(seeds, sides, sides, st.sampled_from([16, 48]), st.sampled_from([1, 2, 4]))
def test_winograd_convolution_matches_torch(seed, height, width, channels, dilation):
    features, weight, bias = make_arrays(seed, (height, width, channels), (channels, channels, 3, 3), channels)
    x = torch.tensor(features).permute(2, 0, 1)
    convolved = F.conv2d(x, torch.tensor(weight), torch.tensor(bias), padding=dilation, dilation=dilation)
    actual = ResidualConvolution(weight, bias, dilation).apply(features)
    np.testing.assert_allclose(actual, (x + F.leaky_relu(convolved, NEGATIVE_SLOPE)).permute(1, 2, 0), atol=2e-3)


@given(seeds, sides, sides, st.sampled_from([1, 2]), st.sampled_from([1, 2]))
def test_input_projection_matches_torch(seed, height, width, stride, scale):
    shapes = (5, height * scale * stride, width * scale * stride), (32, 5, stride**2, stride**2), 32
    planes, weight, bias, addend = make_arrays(seed, *shapes, (height, width, 32))
    planes = F.pad(torch.tensor(planes), (stride - 1,) * 4)
    expected = F.leaky_relu(F.conv2d(planes, torch.tensor(weight), torch.tensor(bias), stride), NEGATIVE_SLOPE)
    expected += F.interpolate(torch.tensor(addend).permute(2, 0, 1)[None], expected.shape[1:], mode="bilinear")[0]
    actual = InputProjection(weight, bias).apply(planes.numpy(), addend)
    np.testing.assert_allclose(actual, expected.permute(1, 2, 0), atol=1e-4)


@pytest.mark.parametrize("scale", [1, 2, 4, 3.3, 0.6])
@pytest.mark.parametrize("shape", [(1, 1), (5, 19)])
def test_row_upsampler_matches_torch_in_any_row_order(shape, scale):
    (field,), (height, width) = make_arrays(0, (3, *shape)), (round(side * scale) for side in shape)
    expected = F.interpolate(torch.tensor(field)[None], (height, width), mode="bilinear")[0]
    upsampler = make_row_upsampler(field, width)
    for y in np.random.default_rng(0).permutation(height):
        np.testing.assert_allclose(upsample_row(upsampler, y, height), expected[:, y], atol=1e-5)
