"""`LiveNet.estimate_fields` in numba and numpy, so that the default model needs no torch."""

from itertools import pairwise

import cv2
import numpy as np

from unjello.core.row_timing import NormalizedTiming
from unjello.model.encoding import COVERAGE, DIFFERENCE, EARLY, ESTIMATE, FRAME, LATE, EncodedRequest
from unjello.model.live import mixer_cpu, stage_cpu
from unjello.model.live.config import FEATURE_CHANNELS, MIXER_CHANNELS, MIXER_DILATIONS, MIXER_INPUT_CHANNELS, STAGES
from unjello.model.live.steadiness import smooth_flows
from unjello.model.live.trunk_cpu import CpuTrunk, WeightReader, apply_head
from unjello.ops.cpu.compositing import DETAIL_CHANNELS
from unjello.ops.cpu.match import match_images
from unjello.ops.motion_fields import EventMotion, split_channels


class CpuLiveNet:
    """Thread-safe. Each call uses one core: the operations are small, so whole frames run side by side instead."""

    def __init__(self, weights: dict[str, np.ndarray], steadiness: float) -> None:
        """Raise KeyError or ValueError if `weights` do not fit."""
        self._trunks, self._dampings, self._steadiness = list[CpuTrunk](), list[float](), steadiness
        for index, (previous, stage) in enumerate(pairwise([STAGES[0], *STAGES])):
            reader, hidden_channels = WeightReader(weights, f"stages.{index}.trunk."), previous.channels if index else 0
            shape = stage.channels, FEATURE_CHANNELS, 1
            self._trunks.append(
                CpuTrunk(reader, shape, hidden_channels, stage.dilations, has_row_context=stage.has_row_context)
            )
            self._dampings.append(float(np.exp(2 * weights[f"stages.{index}.log_damping"].item())))
        reader, shape = WeightReader(weights, "mixer."), (MIXER_CHANNELS, MIXER_INPUT_CHANNELS, 4)
        self._mixer = CpuTrunk(reader, shape, STAGES[-1].channels, MIXER_DILATIONS, has_row_context=False)
        self._detail_head = WeightReader(weights, "").get_layer("detail_head", DETAIL_CHANNELS, MIXER_CHANNELS)

    def estimate_fields(self, encoded: EncodedRequest) -> list[np.ndarray]:
        """Return the flow, the neighbor's flow, the mix and the detail, as `composite_image` takes them."""
        planes, timing = encoded.planes, NormalizedTiming(*encoded.timing)
        pyramid = {1: np.multiply(planes[[ESTIMATE, FRAME, EARLY, LATE]], 1 / 255, dtype=np.float32)}
        for pixel_px in (2, 4):
            pyramid[pixel_px] = _downsample(pyramid[pixel_px // 2], 2)
        cell_features = _compute_cell_features(encoded, timing)
        local = _downsample(cell_features[:4], STAGES[0].cell_px // 4)
        camera, hidden = np.zeros_like(local), None
        for config, trunk, damping in zip(STAGES, self._trunks, self._dampings, strict=True):
            auxiliary, images = _downsample(cell_features, config.cell_px // 4), pyramid[config.pixel_px]
            if local.shape[1:] != auxiliary.shape[1:]:
                local, camera = (
                    np.array([cv2.resize(plane, None, fx=2, fy=2) for plane in field]) for field in (local, camera)
                )
            match = match_images(images, local, timing.get_rows(images.shape[1]), config.pixel_px)
            equations = stage_cpu.build_equations(match, local, camera, auxiliary, timing, config)
            hidden, output = trunk.run(stage_cpu.build_features(equations, match.gains, timing), hidden)
            local, camera = stage_cpu.update_motion(equations, output, damping, config.sigma_rows)
        hidden, mixer_output = self._mixer.run(mixer_cpu.build_mixer_features(match, planes), hidden)
        flow, neighbor_flow, mix = mixer_cpu.compute_fields(
            mixer_output, local, camera, output[-1], match, planes, timing
        )
        if self._steadiness:
            flow, neighbor_flow = smooth_flows(np, flow, neighbor_flow, self._steadiness)
        return [flow, neighbor_flow, mix, mixer_cpu.limit_detail(apply_head(hidden, *self._detail_head))]


def _compute_cell_features(encoded: EncodedRequest, timing: NormalizedTiming) -> np.ndarray:
    """See `features.compute_cell_features`."""
    trust_planes = np.array([np.abs(encoded.planes[DIFFERENCE] - np.int16(128)), encoded.planes[COVERAGE]], np.float32)
    trust_cells = _downsample(trust_planes, 4) * np.float32(1 / 255)
    flow, velocity, residuals = EventMotion(*split_channels(encoded.initial_motion))
    linear_flow = velocity * timing.get_rows(flow.shape[1]).time[:, None]
    return np.concatenate(
        [linear_flow + (flow - linear_flow) * trust_cells[1], velocity, residuals, trust_cells], dtype=np.float32
    )


def _downsample(planes: np.ndarray, factor: int) -> np.ndarray:
    """Average (C, h, w) over blocks of `factor`, a power of two, a side."""
    if factor == 1:
        return planes
    count, height, width = planes.shape
    stacked = cv2.resize(planes.reshape(-1, width), (width // 2, count * height // 2), interpolation=cv2.INTER_AREA)
    return _downsample(stacked.reshape(count, height // 2, width // 2), factor // 2)
