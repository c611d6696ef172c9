"""The closed-form parts of `LiveNet.predict_fields` in numba, for one sample. Arrays are (C, h, w) float32."""

import numba
import numpy as np

from unjello.core.row_timing import NormalizedTiming
from unjello.model.encoding import COVERAGE, DIFFERENCE
from unjello.model.live.config import MIXER_INPUT_CHANNELS
from unjello.ops.cpu.fast_math import sigmoid, softsign, tanh
from unjello.ops.cpu.match import Match
from unjello.ops.cpu.upsampling import make_row_upsampler, upsample_row

_kernel = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
f32 = np.float32


def build_mixer_features(match: Match, planes: np.ndarray) -> np.ndarray:
    """The features have a border of one zero."""
    features = np.empty((MIXER_INPUT_CHANNELS, planes.shape[1] + 2, planes.shape[2] + 2), f32)
    _fill_features(match.images[0], planes[DIFFERENCE], planes[COVERAGE], features)
    return features


@_kernel
def limit_detail(output: np.ndarray) -> np.ndarray:
    """Convert the detail head's `output` in place."""
    values = output.reshape(-1)
    for i in range(len(values)):
        values[i] = softsign(values[i]) * f32(2)
    return output


def compute_fields(
    output: np.ndarray,
    local: np.ndarray,
    camera: np.ndarray,
    gain_logit: np.ndarray,
    match: Match,
    planes: np.ndarray,
    timing: NormalizedTiming,
) -> list[np.ndarray]:
    """Return the flow, the neighbor's flow and the mix, given the mixer's `output`."""
    motion, (time, _, gap) = np.concatenate([local, local - camera]), timing.get_rows(planes.shape[1])
    flows = _compute_flows(output, motion, timing.get_rows(output.shape[1]).gap.astype(f32))
    neighbor_bias = (time * gap / (gap * gap + 1e-4) * 4 + 2.5).astype(f32)
    return [
        flows[:2],
        flows[2:],
        _compute_mix(output, neighbor_bias, gain_logit, match.gains[0, ..., 0], planes[COVERAGE]),
    ]


@_kernel
def _fill_features(images: np.ndarray, difference: np.ndarray, coverage: np.ndarray, features: np.ndarray) -> None:
    height, width = coverage.shape
    features[:, 0], features[:, -1], features[:, :, 0], features[:, :, -1] = 0, 0, 0, 0
    for y in range(height):
        for c in range(2):
            out = features[c, y + 1, 1:]
            for x in range(width):
                out[x] = tanh(images[c, y, x] * f32(6)) * f32(2)
        for x in range(width):
            features[2, y + 1, x + 1] = (f32(difference[y, x]) - f32(128)) * f32(6 / 255)
        for x in range(width):
            features[3, y + 1, x + 1] = images[2, y, x] * f32(3)
        for x in range(width):
            features[4, y + 1, x + 1] = f32(2) - f32(coverage[y, x]) * f32(2 / 255)


@_kernel
def _compute_flows(output: np.ndarray, motion: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """`motion` is the local motion and its deviation from the camera's."""
    _, height, width = output.shape
    flows, sharpening = np.empty((4, height, width), f32), np.empty((2, width), f32)
    motion_rows = make_row_upsampler(motion, width)
    for y in range(height):
        row = upsample_row(motion_rows, y, height)
        for c in range(2):
            for x in range(width):
                sharpening[c, x] = tanh(output[14 + c, y, x])
        for c in range(2):
            for x in range(width):
                flows[c, y, x] = (row[c, x] + row[4 + c, x] * sharpening[0, x] + output[12 + c, y, x]) * f32(0.5)
            for x in range(width):
                flows[2 + c, y, x] = flows[c, y, x] + (row[2 + c, x] + row[6 + c, x] * sharpening[1, x]) * gaps[
                    y
                ] * f32(0.5)
    return flows


@_kernel
def _compute_mix(
    output: np.ndarray, neighbor_bias: np.ndarray, gain_logit: np.ndarray, gains: np.ndarray, coverage: np.ndarray
) -> np.ndarray:
    height, width = coverage.shape
    mix, cell_px = np.empty((4, height, width), f32), width // gain_logit.shape[1]
    logits, gain_weights = np.empty((3, width), f32), np.empty(width, f32)
    for y in range(height):
        if y % cell_px == 0:
            for cell in range(gain_logit.shape[1]):
                gain_weights[cell * cell_px : (cell + 1) * cell_px] = sigmoid(
                    gain_logit[y // cell_px, cell] * f32(3)
                ) * f32(1.6)
        for c in range(3):  # the pixel shuffle
            even, odd, out = output[4 * c + 2 * (y % 2), y // 2], output[4 * c + 2 * (y % 2) + 1, y // 2], logits[c]
            for x in range(width // 2):
                out[2 * x], out[2 * x + 1] = even[x] * f32(3), odd[x] * f32(3)
        bias, frame_gain, neighbor_gain = neighbor_bias[y], gains[0, y] - f32(1), gains[1, y] - f32(1)
        for x in range(width):
            weight = sigmoid(logits[0, x] - bias)
            mix[0, y, x], mix[1, y, x] = (
                (f32(1) - weight) * (f32(1) + frame_gain * gain_weights[x]),
                weight * (f32(1) + neighbor_gain * gain_weights[x]),
            )
        for x in range(width):
            mix[2, y, x] = sigmoid(logits[1, x] - f32(2.5)) * f32(coverage[y, x]) * f32(1 / 255)
        for x in range(width):
            mix[3, y, x] = logits[2, x] * f32(0.01)
    return mix
