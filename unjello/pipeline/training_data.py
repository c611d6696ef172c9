"""Where training clips come from: the simulator, high-speed video, or a benchmark.

The simulator's part runs on a GPU server without the video and file libraries.
"""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from unjello.model.training.batches import ClipArrays
from unjello.model.training.samples import CLIP_SIZE, make_samples
from unjello.model.training.trainer import TrainingData
from unjello.simulator.clips import make_random_clip
from unjello.simulator.textures import load_photos


def load_training_data(
    photos: Path | None, video: Path | None, benchmark: Path | None, validation_count: int, needs_events: bool
) -> TrainingData:
    """Seeds below `validation_count` come from other frames of a video or benchmark than the rest."""
    if video is None and benchmark is None:
        photo_count = len(_load_photos(photos))
        return TrainingData(partial(_render_random_clip, photos), {"photos": photo_count})
    from unjello.pipeline.training_footage import BenchmarkRenderer, VideoRenderer

    if video is not None:
        return TrainingData(VideoRenderer(video, validation_count), {"video": video.name})
    assert benchmark is not None
    renderer = BenchmarkRenderer(benchmark, validation_count, needs_events)
    return TrainingData(renderer, {"benchmark": benchmark.absolute().name})


@lru_cache(maxsize=1)
def _load_photos(directory: Path | None) -> list[np.ndarray]:
    """Each worker loads its own: sending them would make the workers start one after another."""
    return load_photos(directory) if directory else []


def _render_random_clip(photos: Path | None, seed: int) -> ClipArrays:
    return make_samples(make_random_clip(seed, CLIP_SIZE, _load_photos(photos)), seed)
