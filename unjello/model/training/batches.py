"""Selects and augments training samples from a clip's arrays, and stacks them into batches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator

from unjello.core.row_timing import NormalizedTiming
from unjello.model.encoding import DIFFERENCE, EARLY, ENCODED_FIELDS, ESTIMATE, FRAME, LATE
from unjello.model.network import Batch, BatchType
from unjello.model.training.samples import CLIP_SIZE
from unjello.ops.cpu.initial_motion import estimate_frame_motion, estimate_initial_motion
from unjello.ops.cpu.voxels import BINS
from unjello.ops.resampling import get_working_size
from unjello.ops.torch.inputs import make_network_inputs

ClipArrays = dict[str, np.ndarray]  # see `make_samples`

_ONE_NEIGHBOR_PROBABILITY = 0.3  # of a frames-only sample, as at the ends of a video and in the benchmarks' pairs


class TrainingSample(NamedTuple):
    """Arrays for one sample, or tensors with a leading batch axis. The middle fields are `ENCODED_FIELDS`."""

    images: Any  # (3, H, W, 3) uint8: the frame, and the neighbors of its early and late rows
    planes: Any
    initial_motion: Any
    timing: Any
    span: Any
    voxels: Any
    intensity_estimate: Any
    ground_truth: Any  # (H, W, 3) uint8
    flows: Any  # see `Batch`


def select_samples(clip: Mapping[str, Any], rng: Generator, batch_type: BatchType, count: int) -> list[TrainingSample]:
    """Return `count` augmented variants of `clip`, whose values need only support slicing.

    They are distinct and of `batch_type`, as far as the clip has such variants.
    """
    has_neighbor = NormalizedTiming(*clip["timing"][:].T).early_gap != 0
    is_suitable = {"any": has_neighbor | True, "single_frame": ~has_neighbor, "frames_only": has_neighbor}[batch_type]
    variants = rng.permutation(np.flatnonzero(is_suitable) if is_suitable.any() else len(is_suitable))
    return [
        _augment(_read_variant(clip, int(index), rng, batch_type), rng, batch_type)
        for index in np.resize(variants, count)
    ]


def mirror_sample(sample: TrainingSample, axis: int) -> TrainingSample:
    """Return `sample` mirrored along x (`axis` 0) or y (1)."""
    initial_motion, flows = (np.flip(field, -1 - axis).copy() for field in (sample.initial_motion, sample.flows))
    initial_motion[axis:4:2] *= -1  # the last two channels are residuals
    flows[axis::2] *= -1
    return sample._replace(
        images=np.flip(sample.images, -2 - axis),
        planes=np.flip(sample.planes, -1 - axis),
        initial_motion=initial_motion,
        timing=np.array(NormalizedTiming(*sample.timing).flip_vertically()) if axis else sample.timing,
        voxels=np.flip(sample.voxels, -1 - axis),
        intensity_estimate=np.flip(sample.intensity_estimate, -1 - axis),
        ground_truth=np.flip(sample.ground_truth, -2 - axis),
        flows=flows,
    )


def stack_samples(samples: Sequence[TrainingSample], device: torch.device | str = "cpu") -> TrainingSample:
    columns = (np.ascontiguousarray(np.stack(column)) for column in zip(*samples, strict=True))
    return TrainingSample(*(torch.from_numpy(column).to(device) for column in columns))


def make_blank_samples(batch_type: BatchType, count: int, device: torch.device) -> TrainingSample:
    """Return zeros with the shapes and types of stacked samples, so that set-up need not wait for the first clip."""

    def make_zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(count, *shape, dtype=dtype, device=device)

    width, height = CLIP_SIZE
    working_width, working_height = get_working_size(CLIP_SIZE, 2 if batch_type == "single_frame" else 1)
    return TrainingSample(
        images=make_zeros(torch.uint8, 3, height, width, 3),
        planes=make_zeros(torch.uint8, LATE + 1, working_height, working_width),
        initial_motion=make_zeros(torch.float32, 6, working_height // 4, working_width // 4),
        timing=make_zeros(torch.float32, len(NormalizedTiming._fields)),
        span=make_zeros(torch.float32, 2),
        voxels=make_zeros(torch.int8, BINS, *((1, 1) if batch_type == "frames_only" else (height // 2, width // 2))),
        intensity_estimate=make_zeros(torch.uint8, height, width),
        ground_truth=make_zeros(torch.uint8, height, width, 3),
        flows=make_zeros(torch.float32, 4, working_height, working_width),
    )


def make_batch(samples: TrainingSample) -> Batch:
    """`samples` are stacked. The conversion runs on their device."""
    inputs = make_network_inputs(samples.images / 255, *(getattr(samples, name) for name in ENCODED_FIELDS))
    return Batch(inputs, samples.ground_truth.permute(0, 3, 1, 2).contiguous() / 255, samples.flows)


def _read_variant(clip: Mapping[str, Any], index: int, rng: Generator, batch_type: BatchType) -> TrainingSample:
    def read_entry(name: str, index: int) -> np.ndarray:
        return np.array(clip[name][index : index + 1][0])

    target, sources = int(read_entry("target", index)), read_entry("sources", index)
    fields = {name: read_entry(name, index) for name in ENCODED_FIELDS}
    timing = NormalizedTiming(*fields["timing"])
    if batch_type == "frames_only" and rng.random() < _ONE_NEIGHBOR_PROBABILITY:
        timing, sources[1], fields["planes"][EARLY] = (
            timing._replace(early_gap=timing.late_gap),
            sources[2],
            fields["planes"][LATE],
        )
        fields["timing"] = np.array(timing)
    frame_flow, early_flow, late_flow = read_entry("flows", target)[sources].astype(np.float32) / 2
    is_early = timing.get_rows(frame_flow.shape[1]).is_early[:, None]
    flows = np.concatenate([frame_flow, np.where(is_early, early_flow, late_flow)])
    return TrainingSample(clip["images"][:][sources], **fields, ground_truth=read_entry("truths", target), flows=flows)


def _augment(sample: TrainingSample, rng: Generator, batch_type: BatchType) -> TrainingSample:
    if batch_type == "frames_only" and rng.random() < 0.5:  # with a vertical flip, this is JAMNet's frame swap
        planes = sample.planes.copy()
        planes[[EARLY, LATE]] = planes[[LATE, EARLY]]
        frame, early, late = sample.images
        timing = np.array(NormalizedTiming(*sample.timing).reverse_time())
        sample = sample._replace(images=np.stack([frame, late, early]), planes=planes, timing=timing)
    for axis in (0, 1):
        if rng.random() < 0.5:
            sample = mirror_sample(sample, axis)
    if batch_type == "frames_only":
        frames = np.ascontiguousarray(sample.planes[FRAME:])
        voxels = sample.voxels[:, :1, :1]  # unused, so they need no buffer space
        return sample._replace(initial_motion=estimate_frame_motion(frames, sample.timing), voxels=voxels)
    if batch_type == "single_frame":
        size = sample.intensity_estimate.shape[::-1]
        upsampled = (cv2.resize(plane, size) for plane in sample.planes[DIFFERENCE:FRAME])
        grays = (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in sample.images)
        planes = np.stack([sample.intensity_estimate, *upsampled, *grays])
        flows = sample.flows.repeat(2, 1).repeat(2, 2) * 2
        initial_motion = estimate_initial_motion(planes[ESTIMATE], planes[FRAME:], sample.timing)
        return sample._replace(planes=planes, initial_motion=initial_motion, flows=flows)
    return sample
