"""Adapts a model to a source: selects the clip, tunes the network and writes the weights, optionally in a child."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import cv2
import numpy as np

from unjello.calibration.clip import CalibrationError, select_calibration_clip
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.memory_source import MemorySource
from unjello.core.progress import ProgressCallback
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.model.backends.loading import resolve_device, resolve_weights_path
from unjello.model.header import SHIPPED_WEIGHTS, read_header
from unjello.pipeline.synchronizer import read_clip, synchronize
from unjello.pipeline.workers import get_worker_count

CLIP_US = 1_700_000
_MAX_EVENT_COUNT = 40_000_000
_POLL_INTERVAL_S = 0.1
_MIN_STEP_FRACTION = 0.5  # of the full schedule; a run with fewer steps was too short
_TIME_MARGIN = 1.3  # of the suggested time limit over the estimate

AdaptationCallback = Callable[[float, float | None], None]  # see `adapt_network`


@dataclass(frozen=True)
class AdaptationResult:
    is_better: bool
    before_db: float  # the score on the validation frames
    after_db: float
    steps: int
    suggested_seconds: int | None = None  # a sufficient time limit, if the given one was too short

    @property
    def summary(self) -> str:
        if self.is_better:
            outcome = f"The score on the validation frames rose from {self.before_db:.2f} to {self.after_db:.2f} dB."
        elif self.suggested_seconds:
            outcome = "The model is unchanged."
        else:
            outcome = f"Nothing clearly beat {self.before_db:.2f} dB on the validation frames: the model is unchanged."
        if not self.suggested_seconds:
            return outcome
        return (
            f"{outcome} The time limit was too short: it allowed {self.steps} training steps. "
            f"At this speed, a full run needs about {self.suggested_seconds} s."
        )


def adapt_source(
    source: Source,
    rig: Rig,
    output_path: Path,
    model: str | Path,
    device: str,
    seconds: float,
    progress: ProgressCallback,
) -> AdaptationResult:
    """Write the better of the adapted and the given model to `output_path`. `seconds` includes reading the clip."""
    start_time = time.monotonic()
    clip = select_adaptation_clip(source, rig)
    return _adapt_clip(
        clip, model, device, start_time, seconds, output_path, lambda fraction, _: progress("Adapting", fraction)
    )


def select_adaptation_clip(source: Source, rig: Rig, until_us: float | None = None) -> MemorySource:
    """Return a live rig's last seconds; a recording's seconds before `until_us`, or else its first with motion."""
    if source.is_live:
        source = source.get_recent_clip()
        until_us = max((frame.stamp_us for frame in source.read_frames()), default=None)
    if until_us is not None:
        return read_clip(source, rig, until_us - CLIP_US, CLIP_US, _MAX_EVENT_COUNT)
    try:
        start_us: float = select_calibration_clip(source).frames[0].stamp_us
    except CalibrationError:
        start_us = -math.inf  # adaptation gives its own advice
    return read_clip(source, rig, start_us, CLIP_US, _MAX_EVENT_COUNT)


def adapt_in_background(
    clip: MemorySource, model: str | Path, device: str, seconds: float, output_path: Path, callback: AdaptationCallback
) -> AdaptationResult:
    """Adapt in a low-priority process, whose crash or lack of memory cannot harm the caller."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    arguments = child_connection, clip.event_size, clip.rig, model, device, time.monotonic(), seconds, output_path
    child = context.Process(target=_run_child, args=arguments, daemon=True)
    child.start()
    child_connection.close()
    progress = 0.0
    try:
        while not connection.poll(_POLL_INTERVAL_S):
            callback(0, None)
        connection.recv()
        for item in (*clip.frame_list, *clip.packets, None):  # one by one, so that no copy holds the GIL for long
            connection.send(item)
            callback(0, None)
        while True:
            message = connection.recv() if connection.poll(_POLL_INTERVAL_S) else (progress, None)
            if isinstance(message, UnjelloError):
                raise message
            if isinstance(message, AdaptationResult):
                return message
            progress = message[0]
            callback(*message)
    except (EOFError, ConnectionError) as error:
        raise UnjelloError("Adaptation crashed, perhaps for lack of memory. The model is unchanged.") from error
    finally:
        child.kill()
        child.join()
        connection.close()


def _adapt_clip(
    clip: MemorySource,
    model: str | Path,
    device: str,
    start_time: float,
    seconds: float,
    output_path: Path,
    callback: AdaptationCallback,
) -> AdaptationResult:
    """The time limit runs from `start_time`, on the monotonic clock."""
    weights_path = resolve_weights_path(model)
    if output_path.resolve() in (path.resolve() for path in SHIPPED_WEIGHTS.values()):
        raise UnjelloError(f"{output_path} is a shipped model. Choose another path.")
    import torch

    from unjello.model.adaptation.tuning import MAX_STEP_COUNT, adapt_network
    from unjello.model.weights import load_network, save_network

    assert clip.rig is not None
    network, requests = load_network(weights_path), list(synchronize(clip, clip.rig)) if clip.frame_list else []
    device, setup_s = resolve_device(device), time.monotonic() - start_time
    torch.set_flush_denormal(True)  # denormal gradients are very slow on a CPU
    try:
        tuned = adapt_network(network, requests, seconds - setup_s, device, callback)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UnjelloError("Adaptation ran out of memory. The model is unchanged.") from error
    finally:
        torch.set_flush_denormal(False)
    suggested_seconds = None
    if tuned.step_count < MAX_STEP_COUNT * _MIN_STEP_FRACTION:
        suggested_seconds = math.ceil((setup_s + tuned.required_s) * _TIME_MARGIN / 10) * 10
    result = AdaptationResult(tuned.is_better, tuned.before_db, tuned.after_db, tuned.step_count, suggested_seconds)
    recipe = read_header(weights_path).get("recipe", {})
    if result.is_better:
        recipe |= {"adapted": {"from": weights_path.name, "seconds": round(seconds), **asdict(result)}}
    save_network(tuned.network, output_path, recipe)
    return result


def _run_child(
    connection: Connection,
    event_size: Size,
    rig: Rig,
    model: str | Path,
    device: str,
    start_time: float,
    seconds: float,
    output_path: Path,
) -> None:
    cv2.setNumThreads(1)
    os.environ["OMP_NUM_THREADS"] = str(max(get_worker_count() // 2, 1))  # the display keeps the other cores
    if hasattr(os, "nice"):
        os.nice(5)
    connection.send("ready")
    frames, packets = list[Frame](), list[np.ndarray]()
    while (item := connection.recv()) is not None:
        (frames if isinstance(item, Frame) else packets).append(item)
    clip = MemorySource(frames, packets, event_size, rig)
    try:
        connection.send(
            _adapt_clip(clip, model, device, start_time, seconds, output_path, lambda *point: connection.send(point))
        )
    except (UnjelloError, OSError) as error:
        connection.send(UnjelloError(str(error)))
