"""Training samples: a simulated clip, degraded as real rigs degrade it, and encoded as at run time."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from unjello.core.events import slice_events
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Rig, normalize_epipole
from unjello.core.sensor_model import EventSensorModel
from unjello.estimation.observation import Observation
from unjello.estimation.sensor_fit import fit_sensor_model
from unjello.model.encoding import ENCODED_FIELDS, encode_request
from unjello.model.header import CAPABILITIES
from unjello.simulator.clips import PERIOD_US, Clip

CLIP_SIZE = (320, 192)
VARIANTS = 12  # samples made from one clip


def make_samples(clip: Clip, seed: int) -> dict[str, np.ndarray]:
    """Return arrays for the whole clip, and arrays with one entry per variant."""
    rng = np.random.default_rng([seed, 1])
    if rng.random() < 0.12:
        clip = _degrade_events(clip, rng)
    request = _make_request(clip, rng)
    first = Observation(request, EventSensorModel(), request.rig.epipole, None)
    sensor_model = fit_sensor_model(first.get_registration(), EventSensorModel())
    variants = []
    for index in range(VARIANTS):
        target = index % len(clip.targets_us)
        variant = _drop_random_inputs(replace(request, target_us=clip.targets_us[target]), rng)
        perturbed_model = _perturb_sensor_model(sensor_model, rng, 0.25 if rng.random() < 0.15 else 0.07)
        observation = Observation(variant, perturbed_model, None if variant.is_single_frame else first.epipole, first)
        encoded = encode_request(observation, capabilities=CAPABILITIES["tma"])
        sources = [clip.frames.index(frame) for frame in (variant.frame, *variant.neighbor_frames)]
        variants.append((target, sources, *(getattr(encoded, name) for name in ENCODED_FIELDS)))
    columns = zip(("target", "sources", *ENCODED_FIELDS), zip(*variants, strict=True), strict=True)
    images = np.stack([frame.image for frame in clip.frames])
    shared = {"images": images, "truths": clip.ground_truths, "flows": clip.flows}
    return shared | {name: np.array(column) for name, column in columns}


def _make_request(clip: Clip, rng: Generator) -> CorrectionRequest:
    """The epipole has the error of a calibration."""
    (previous_frame, frame, next_frame), camera = clip.frames, clip.event_camera
    rig = Rig(clip.camera.shutter, alignment=camera.alignment)
    if length_px := np.hypot(*camera.baseline_px[:2]):
        rig = replace(
            rig, epipole=normalize_epipole(np.divide(camera.baseline_px, length_px) + rng.normal(0, 0.004, 3))
        )
    return CorrectionRequest(
        rig, frame, previous_frame, next_frame, 0, camera.size, [clip.events] * bool(len(clip.events))
    )


def _degrade_events(clip: Clip, rng: Generator) -> Clip:
    """Make the events sparse, jittered and slightly displaced, so that the network must rely on the frames."""
    events, size = clip.events, clip.event_camera.size
    events = events[rng.random(len(events)) < rng.uniform(0.15, 0.7)]
    events["t"] += rng.normal(0, rng.uniform(200, 3000), len(events)).astype(np.int64)
    for axis, count in zip("xy", size, strict=True):
        events[axis] = (events[axis] + rng.normal(rng.normal(0, 1), 0.4, len(events))).round().clip(0, count - 1)
    return replace(clip, events=events.take(np.argsort(events["t"], kind="stable")))


def _drop_random_inputs(request: CorrectionRequest, rng: Generator) -> CorrectionRequest:
    """Remove neighbor frames and some or all of the events, or put the events on a wrong clock."""
    kept = rng.choice(["both", "previous", "next", "none"], p=[0.62, 0.12, 0.06, 0.2])
    request = replace(
        request,
        previous_frame=request.previous_frame if kept in ("both", "previous") else None,
        next_frame=request.next_frame if kept in ("both", "next") else None,
    )
    fault = rng.choice(["none", "no events", "gap", "saturation", "wrong clock"], p=[0.84, 0.03, 0.07, 0.04, 0.02])
    if fault == "no events":
        return replace(request, packets=[])
    if fault == "gap":
        start_us = request.target_us + rng.uniform(-0.7, 0.4) * PERIOD_US
        end_us = start_us + rng.uniform(0.04, 0.6) * PERIOD_US
        packets = slice_events(request.packets, -np.inf, start_us) + slice_events(request.packets, end_us, np.inf)
        return replace(request, packets=packets)
    if fault == "saturation" and request.packets:  # a saturated sensor loses whole rows for a while
        events = request.packets[0]
        is_lost = rng.random((64, request.event_size[1] // 4 + 1)) < rng.uniform(0.03, 0.4)
        events = events[~is_lost[(events["t"] >> 11) % 64, events["y"] >> 2]]
        return replace(request, packets=[events] if len(events) else [])
    if fault == "wrong clock" and not request.is_single_frame:
        return replace(
            request, rig=replace(request.rig, offset_us=int(rng.choice([-1, 1]) * rng.uniform(8000, 30_000)))
        )
    return request


def _perturb_sensor_model(model: EventSensorModel, rng: Generator, relative_error: float) -> EventSensorModel:
    scale, balance = np.exp(rng.normal(0, relative_error)), np.exp(rng.normal(0, relative_error / 4))
    return replace(
        model,
        on_threshold=model.on_threshold * scale * balance,
        off_threshold=model.off_threshold * scale / balance,
        latency_us=model.latency_us + rng.normal(0, 1200 * relative_error),
    )
