"""A simulated twin of a real rig. Training on it is a way to adapt, which measures worse than real frames do."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from rigs import make_waved_scene

from unjello.core.alignment import Alignment
from unjello.core.events import Size
from unjello.core.request import CorrectionRequest
from unjello.core.sensor_model import EventSensorModel
from unjello.core.shutter import Shutter
from unjello.model.training.batches import ClipArrays
from unjello.model.training.samples import CLIP_SIZE, make_samples
from unjello.simulator.clips import PERIOD_US, capture_clip
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import sample_log_uniform
from unjello.simulator.textures import to_texture


class TwinRig:
    """Simulated cameras like the real ones, in scenes that are textured with the real frames."""

    def __init__(
        self, requests: Sequence[CorrectionRequest], sensor_model: EventSensorModel, px_per_period: float
    ) -> None:
        first, timing = requests[0], requests[0].timing
        self._images = [first.rig.shutter.transpose_to_rows(request.frame.image) for request in requests]
        self._time_scale = PERIOD_US / timing.period_us  # clips have a fixed period
        readout_us = min(timing.readout_us * self._time_scale * CLIP_SIZE[1] / len(self._images[0]), PERIOD_US)
        self._frame_camera = FrameCamera(Shutter(readout_us), round(timing.exposure_us * self._time_scale))
        self._sensor_model, self._px_per_s = sensor_model, max(px_per_period, 2) * 1e6 / PERIOD_US
        self._refractory_period_us = estimate_refractory_period_us(first.packets, first.event_size)
        positions = first.rig.get_event_positions(first.event_size)
        self._resolution_scale = min(1 / float(np.linalg.norm(positions[0, 1] - positions[0, 0])), 1)

    def render_clip(self, seed: int) -> ClipArrays:
        rng = np.random.default_rng(seed)
        scene = make_waved_scene(rng, CLIP_SIZE, (), self._px_per_s / CLIP_SIZE[0], False)
        scene.layers[0].texture = to_texture(self._images[seed % len(self._images)], None, 0.2)
        return make_samples(capture_clip(scene, self._frame_camera, self._make_event_camera(rng), rng, seed), seed)

    def _make_event_camera(self, rng: Generator) -> EventCamera:
        """Parameters that cannot be measured are drawn anew for each clip."""
        model, threshold_scale = self._sensor_model, rng.uniform(0.7, 1)
        size = round(CLIP_SIZE[0] * self._resolution_scale), round(CLIP_SIZE[1] * self._resolution_scale)
        time_constant_us = max(model.latency_us * self._time_scale, 100) * rng.uniform(0.2, 0.7)
        return EventCamera(
            size,
            None if size == CLIP_SIZE else Alignment.from_equal_field_of_view(CLIP_SIZE, size),
            on_threshold=max(model.on_threshold * threshold_scale, 0.1),
            off_threshold=max(model.off_threshold * threshold_scale, 0.1),
            mismatch=rng.uniform(0.03, 0.08) + 0.3 * model.smoothing_gain,
            log_offset=model.log_offset,
            cutoff_hz=1e6 / (2 * np.pi * time_constant_us),
            dim_slowdown=rng.random(),
            refractory_period_us=self._refractory_period_us * self._time_scale,
            resets_after_refractory=rng.random() < 0.6,
            noise_hz=sample_log_uniform(rng, 0.1, 1) + 8 * model.smoothing_gain,
        )


def estimate_refractory_period_us(packets: Sequence[np.ndarray], size: Size) -> float:
    """Return about the shortest time between two events of one pixel."""
    t, x, y = (np.concatenate([packet[name] for packet in packets]) for name in "txy")
    is_sampled = y % 8 == 0
    pixel_indices = y[is_sampled].astype(np.int64) * size[0] + x[is_sampled]
    order = np.argsort(pixel_indices, kind="stable")
    intervals_us = np.diff(t[is_sampled][order])[np.diff(pixel_indices[order]) == 0]
    return float(np.clip(np.percentile(intervals_us, 0.5), 10, 3000)) if len(intervals_us) else 50
