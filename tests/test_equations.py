"""The papers' equations and blocks, each against a direct and slow form."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from helpers import make_random_events
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.row_timing import RowTiming
from unjello.core.sensor_model import EventSensorModel
from unjello.core.shutter import Shutter
from unjello.drivers.files.recording import open_recording
from unjello.estimation.observation import Observation
from unjello.model.adaptation.samples import encode_sample
from unjello.model.header import CAPABILITIES, SHIPPED_WEIGHTS
from unjello.model.jamnet.proposals import gather_candidates, search_cost_volume
from unjello.model.layers import encode_sinusoid
from unjello.model.registry import ABLATIONS, create_network, get_form
from unjello.model.tma.attention import WindowAttention, compute_attention, encode_group_times, encode_row_times
from unjello.model.tma.deformable import sum_sampled_values
from unjello.model.tma.transformer import compute_normalized_times
from unjello.model.training.batches import make_batch, make_blank_samples, stack_samples
from unjello.model.training.cycle import change_time_reference, compute_cycle_loss
from unjello.model.weights import load_network
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.cpu.time_reference import hold_out_frame, shift_event_timestamps
from unjello.ops.cpu.voxels import BINS, compute_voxel_span, make_voxel_grid
from unjello.ops.torch.compositing import compute_luma
from unjello.pipeline.synchronizer import synchronize

seeds = st.integers(0, 2**31)
ZERO_CODES = torch.zeros(1), torch.zeros(1)


@pytest.fixture(scope="module")
def correction_request(recording):
    source = open_recording(recording)
    return list(synchronize(source, source.rig))[2]


def encode_inputs(correction_request, architecture):
    observation = Observation(correction_request, EventSensorModel(0.3, 0.3), None, None)
    return make_batch(stack_samples([encode_sample(observation, CAPABILITIES[architecture])])).inputs


@given(seeds)
def test_eq_2_voxel_grid_matches_direct_sum(seed):
    events, expected = make_random_events(np.random.default_rng(seed), 60, (4, 3), 100, 900), np.zeros((3, 4, BINS))
    for (t, x, y, on), index in product(events.tolist(), range(BINS)):
        expected[y, x, index] += (1 if on else -1) * max(0, 1 - abs(index - (BINS - 1) / 800 * (t - 100)))
    np.testing.assert_allclose(make_voxel_grid([events], (4, 3), 100, 900, (1.0, 1.0)), expected, atol=1e-5)


@given(st.floats(0, 20))
def test_eq_4_sinusoid_matches_definition(time):
    expected = [wave(time / 10000 ** (2 * i / 12)) for i in range(6) for wave in (math.sin, math.cos)]
    np.testing.assert_allclose(encode_sinusoid(torch.tensor(time), 12), expected, atol=1e-5)


@pytest.mark.parametrize("target", [0, 0.3, 1])
def test_row_time_is_row_over_height_for_target_within_readout(target):
    timing = RowTiming(-target * 20_000, 20_000, 0, 0, 0, 33_000)
    inputs = make_batch(make_blank_samples("any", 1, torch.device("cpu"))).inputs._replace(
        timing=torch.tensor([timing.normalize(Shutter(20_000), 11)]),
        span=torch.tensor(compute_voxel_span(timing))[None],
    )
    row_times, target_time = compute_normalized_times(inputs, 11, excludes_margin=True)
    np.testing.assert_allclose([*row_times[0], target_time[0, 0]], [*np.linspace(0, 1, 11), target], atol=1e-5)


@given(seeds, st.booleans())
def test_eq_5_and_6_attention_matches_direct_form_in_both_directions(seed, is_frame_query):
    torch.manual_seed(seed)
    (q, k, v), row_times, group_times = torch.randn(3, 1, 5, 12), torch.rand(1, 5) * 9, torch.arange(3) * 3.0
    codes = encode_row_times(row_times, 3, 12)[:, :, 0], encode_group_times(group_times, 12)[0].expand(1, 5, 12)
    actual = compute_attention(q, k, v, *codes[:: 1 if is_frame_query else -1], head_count=3)
    for head, query in product(range(3), range(5)):
        channels, group_code = slice(4 * head, 4 * head + 4), encode_sinusoid(group_times[head], 4)
        row_codes = encode_sinusoid(row_times[0, [query] * 5] if is_frame_query else row_times[0], 4)
        scores = (k[0, :, channels] @ q[0, query, channels] + row_codes @ group_code) / math.sqrt(4)
        torch.testing.assert_close(actual[0, query, channels], scores.softmax(0) @ v[0, :, channels])


@pytest.mark.parametrize(("is_shifted", "expected_bounds"), [(False, (4, 7, 0, 3)), (True, (2, 5, 2, 5))])
def test_window_attention_depends_on_its_own_window_only(is_shifted, expected_bounds):
    layer, context = WindowAttention(8, 2, 4, is_shifted), torch.randn(1, 9, 11, 8, requires_grad=True)
    layer(torch.randn(1, 9, 11, 8), context, *ZERO_CODES)[0, 5, 3].square().sum().backward()
    rows, columns = context.grad[0].abs().sum(2).nonzero().T.tolist()
    assert (min(rows), max(rows), min(columns), max(columns)) == expected_bounds


@pytest.mark.parametrize("is_shifted", [False, True])
def test_window_padding_does_not_change_attention(is_shifted):
    padded, exact = WindowAttention(8, 2, 8, is_shifted), WindowAttention(8, 2, 3, False)
    exact.load_state_dict(padded.state_dict())
    features, context = torch.randn(2, 2, 3, 3, 8)
    torch.testing.assert_close(padded(features, context, *ZERO_CODES), exact(features, context, *ZERO_CODES))


def test_position_bias_starts_as_negative_squared_distance():
    bias = WindowAttention(8, 2, 3, False, has_position_bias=True).position_bias()
    positions = torch.cartesian_prod(torch.arange(3.0), torch.arange(3.0))
    torch.testing.assert_close(bias[1], -torch.cdist(positions, positions).square())


@given(seeds)
def test_deformable_sampling_matches_bilinear_weights(seed):
    torch.manual_seed(seed)
    values, weights = torch.randn(2, 3, 4, 6), torch.rand(2, 1, 2, 2, 2)
    points, expected = torch.rand(2, 1, 2, 2, 2, 2) * 2.6 - 1.3, np.zeros((2, 1, 2, 6), np.float32)
    for sample, query, head, point, y, x in np.ndindex(2, 2, 2, 2, 3, 4):
        point_x, point_y = (points[sample, 0, query, head, point].numpy() + 1) / 2 * (4, 3) - 0.5
        weight = max(0, 1 - abs(point_x - x)) * max(0, 1 - abs(point_y - y)) * weights[sample, 0, query, head, point]
        channels = slice(3 * head, 3 * head + 3)
        expected[sample, 0, query, channels] += (weight * values[sample, y, x, channels]).numpy()
    np.testing.assert_allclose(sum_sampled_values(values, points, weights), expected, atol=1e-5)


@pytest.mark.parametrize("form", ABLATIONS)
def test_paper_forms_see_input_only_through_transformer(correction_request, form):
    network, inputs = create_network(get_form("tma", form)), encode_inputs(correction_request, "tma")
    inputs = inputs._replace(images=inputs.images[..., :30, :45], voxels=inputs.voxels[..., :15, :23])
    changed = inputs._replace(images=1 - inputs.images, voxels=-inputs.voxels, timing=inputs.timing / 2)
    assert network.predict_image(inputs).shape == (1, 3, 30, 45)
    assert not torch.equal(network.predict_image(inputs), network.predict_image(changed))
    network.transformer.register_forward_hook(lambda _module, _arguments, output: torch.ones_like(output))
    assert torch.equal(network.predict_image(inputs), network.predict_image(changed))


def test_published_jamnet_has_published_size_and_synthesizes_from_two_frames(correction_request):
    network, inputs = create_network(get_form("jamnet", "published")), encode_inputs(correction_request, "jamnet")
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(4.7e6, rel=0.03)
    images = inputs.images[..., :30, :45].clone().requires_grad_()
    image = network.predict_image(inputs._replace(images=images, planes=None, initial_motion=None))
    assert image.shape == (1, 3, 30, 45)
    image.square().sum().backward()
    assert images.grad.abs().sum((0, 1, 3, 4)).bool().tolist() == [True, False, True]


@pytest.mark.parametrize("shift", [(0, 0), (2, -1), (-3, 3)])
def test_cost_volume_finds_shift_of_neighbor(shift):
    frame = torch.randn(1, 8, 16, 20, generator=torch.Generator().manual_seed(0))
    displacement, _ = search_cost_volume(frame, frame.roll(shift[::-1], (2, 3)), 3)
    np.testing.assert_allclose(displacement[0, :, 8, 10], shift, atol=0.01)


def test_propagation_candidates_are_own_left_right_upper_and_lower_values():
    field = torch.arange(25.0).view(1, 1, 5, 5)
    assert gather_candidates(field, (2,))[0, 0, 2, :, 1].tolist() == [11, 10, 13, 1, 21]


@given(seeds, st.integers(0, 50))
def test_eq_9_and_10_shift_each_event_by_its_row_delay(seed, delta_us):
    events = make_random_events(np.random.default_rng(seed), 200, (8, 6), 1000, 1400)
    (actual,) = shift_event_timestamps(np.array_split(events, 3), (8, 6), np.arange(6)[:, None] * delta_us)
    shifted = [(t - y * delta_us, x, y, on) for t, x, y, on in events.tolist()]
    assert actual.tolist() == sorted(shifted, key=lambda event: event[0])


def test_eq_7_to_10_on_tensors_match_encoding_of_shifted_events(correction_request, ground_truths):
    single = replace(correction_request, previous_frame=None, next_frame=None)
    shutter, image = single.rig.shutter, torch.tensor(ground_truths[2]).permute(2, 0, 1)[None] / 255
    actual = change_time_reference(encode_inputs(single, "tma"), image)
    # The direct form: the image is a frame that is read upward, and each event is earlier by its row's delay.
    delays_us = EventRegistration(single).row_delay_us
    timestamp_us = round(single.target_us - shutter.readout_us)
    reversed_request = replace(
        single,
        rig=replace(single.rig, shutter=replace(shutter, direction="up")),
        frame=replace(single.frame, image=ground_truths[2], stamp_us=timestamp_us, exposure_us=0),
        packets=shift_event_timestamps(single.packets, single.event_size, delays_us),
        target_us=shutter.compute_target_time_us(single.frame, 0),
    )
    expected = encode_inputs(reversed_request, "tma")
    torch.testing.assert_close(actual.timing, expected.timing, atol=0.01, rtol=0)
    input_error = (compute_luma(image) - expected.intensity_estimate).abs().mean()
    assert (actual.intensity_estimate - expected.intensity_estimate).abs().mean() < input_error / 4
    middle_rows = ..., slice(38, 58), slice(None)  # whose old span holds most of the new one
    assert np.corrcoef(actual.voxels[middle_rows].flatten(), expected.voxels[middle_rows].flatten())[0, 1] > 0.85


def test_cycle_loss_is_low_for_trained_model_and_zero_for_identity(correction_request):
    inputs, network = encode_inputs(correction_request, "live"), load_network(SHIPPED_WEIGHTS["live"])
    loss = compute_cycle_loss(network, inputs)
    assert loss.requires_grad
    assert loss < (network.predict_image(inputs) - inputs.images[:, :, 0]).abs().mean() / 2
    network.predict_image = lambda inputs: inputs.images[:, :, 0]
    assert compute_cycle_loss(network, inputs) == 0  # which is why it cannot be used alone


def test_held_out_frame_is_not_among_its_own_inputs(correction_request):
    held_out = hold_out_frame(correction_request)
    assert correction_request.frame not in (held_out.frame, *held_out.neighbor_frames)
    assert held_out.target_us == correction_request.frame.stamp_us + correction_request.frame.exposure_us / 2
