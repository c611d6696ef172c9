"""Training clips from files: high-speed video seen by the simulated cameras, or a benchmark's sequences."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from unjello.core.errors import UnjelloError
from unjello.core.events import EVENT_DTYPE, Size, select_events
from unjello.core.frames import Frame
from unjello.core.shutter import Shutter
from unjello.drivers.files.benchmarks import find_sequences
from unjello.drivers.files.file_names import list_files
from unjello.drivers.files.frame_timing import open_images
from unjello.drivers.files.video import VIDEO_SUFFIXES
from unjello.model.training.batches import ClipArrays
from unjello.model.training.samples import CLIP_SIZE, make_samples
from unjello.pipeline.synchronizer import synchronize
from unjello.simulator.clips import PERIOD_US, Clip, capture_clip, make_random_frame_camera
from unjello.simulator.event_camera import EventCamera, make_random_event_camera
from unjello.simulator.footage import Footage
from unjello.simulator.frame_camera import FrameCamera

_MIN_VIDEO_FRAMES, _MAX_VIDEO_FRAMES = 64, 160  # per clip, so they are 0.8 to 2 ms apart whatever their true rate
_CLIP_DURATION_S = 3.8 * PERIOD_US / 1e6
_MAX_VIDEO_WIDTH_PX = 640
_VALIDATION_FRACTION = 0.12  # of a video or a sequence, at its end


class _FileRenderer:
    """Open files cannot be pickled, so a worker process constructs its own renderer from the same arguments."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._arguments


class VideoRenderer(_FileRenderer):
    def __init__(self, path: Path, validation_count: int) -> None:
        """`path` is a video, or a directory of videos or of images."""
        super().__init__(path, validation_count)
        self._validation_count = validation_count
        self._videos = [open_images(file) for file in (path.is_dir() and list_files(path, VIDEO_SUFFIXES)) or [path]]
        for video in self._videos:
            if video.count < _MIN_VIDEO_FRAMES:
                raise UnjelloError(f"{video.path} has fewer than {_MIN_VIDEO_FRAMES} frames.")

    def __call__(self, seed: int) -> ClipArrays:
        rng = np.random.default_rng(seed)
        video = self._videos[rng.integers(len(self._videos))]
        length = min(int(rng.integers(_MIN_VIDEO_FRAMES, _MAX_VIDEO_FRAMES)), video.count)
        start = _choose_start_index(video.count, length, seed < self._validation_count, rng)
        images, crop = [], None
        for _, image in islice(video.read_images(start), length):
            scale = min(_MAX_VIDEO_WIDTH_PX / image.shape[1], 1)
            scale = scale if image.shape[0] * scale >= CLIP_SIZE[1] else 1
            image = cv2.resize(Frame(image, 0).to_bgr8(), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            crop = crop or _choose_crop((image.shape[1], image.shape[0]), video.path.name, rng)
            images.append(image[crop])
        cameras = make_random_frame_camera(rng), make_random_event_camera(rng, CLIP_SIZE)
        return make_samples(capture_clip(Footage(np.stack(images), _CLIP_DURATION_S), *cameras, rng, seed), seed)


class BenchmarkRenderer(_FileRenderer):
    def __init__(self, root: Path, validation_count: int, needs_events: bool) -> None:
        super().__init__(root, validation_count, needs_events)
        self._validation_count = validation_count
        self._sequences = [sequence for sequence in find_sequences(root) if len(sequence.read_timestamps_us()) >= 3]
        if not self._sequences:
            raise UnjelloError(f"{root} has no sequence of three frames or more.")
        if needs_events and not all(sequence.has_events for sequence in self._sequences):
            raise UnjelloError(f"{root} has no events, so it can train only jamnet.")

    def __call__(self, seed: int) -> ClipArrays:
        rng = np.random.default_rng(seed)
        sequence = self._sequences[rng.integers(len(self._sequences))]
        timestamps_us = sequence.read_timestamps_us()
        start_us = timestamps_us[_choose_start_index(len(timestamps_us), 3, seed < self._validation_count, rng) + 1]
        request = next(synchronize(sequence, sequence.rig, start_us=start_us))
        if request.previous_frame is None or request.next_frame is None:
            raise UnjelloError(f"{sequence.name} has a frame that cannot be read, or frames of two sizes.")
        size, target_us = request.frame.size, round(request.target_us)
        rows, columns = _choose_crop(size, sequence.name, rng)
        row_delay_us = request.rig.shutter.readout_us / (size[1] - 1)
        shift_us = round(rows.start * row_delay_us) - target_us
        frames = [
            replace(frame, image=frame.to_bgr8()[rows, columns].copy(), stamp_us=frame.stamp_us + shift_us, bits=0)
            for frame in (request.previous_frame, request.frame, request.next_frame)
        ]
        (events,) = select_events(request.packets, size, np.r_[columns], np.r_[rows]) or [np.empty(0, EVENT_DTYPE)]
        events["t"] -= target_us
        camera = FrameCamera(Shutter(row_delay_us * (CLIP_SIZE[1] - 1)), request.frame.exposure_us)
        ground_truths = sequence.get_ground_truth(request.frame.stamp_us).to_bgr8()[None, rows, columns].copy()
        unknown_flows = np.full((1, 3, 2, CLIP_SIZE[1] // 2, CLIP_SIZE[0] // 2), np.nan, np.float16)
        clip = Clip(camera, EventCamera(CLIP_SIZE), frames, events, np.zeros(1), ground_truths, unknown_flows)
        return make_samples(clip, seed)


def _choose_start_index(frame_count: int, length: int, is_validation: bool, rng: Generator) -> int:
    """Training and validation ranges of `length` frames overlap only if `frame_count` is too small to split."""
    split = min(round(frame_count * (1 - _VALIDATION_FRACTION)), frame_count - length)
    low, high = (split, frame_count - length) if is_validation else (0, max(split - length, 0))
    return int(rng.integers(low, high, endpoint=True))


def _choose_crop(size: Size, name: str, rng: Generator) -> tuple[slice, slice]:
    if size[0] < CLIP_SIZE[0] or size[1] < CLIP_SIZE[1]:
        raise UnjelloError("The frames of {} are {}x{}; training needs at least {}x{}.".format(name, *size, *CLIP_SIZE))
    left, top = (int(rng.integers(side - crop_side + 1)) for side, crop_side in zip(size, CLIP_SIZE, strict=True))
    return slice(top, top + CLIP_SIZE[1]), slice(left, left + CLIP_SIZE[0])
