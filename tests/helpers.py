import time

import cv2
import numpy as np

from unjello.core.events import make_events
from unjello.core.frames import Frame
from unjello.core.memory_source import MemorySource
from unjello.core.rig import Rig
from unjello.pipeline.correction import OutputSchedule, correct_source
from unjello.simulator.capture import capture_scene


def make_memory_source(frames, packets=(), event_size=(64, 48), rig=None, edges=None):
    return MemorySource(frames, packets, event_size, rig, edges)


def make_blank_frames(timestamps_us, exposure_us=0, size=(64, 48)):
    return [Frame(np.zeros(size[::-1], np.uint8), timestamp, exposure_us) for timestamp in timestamps_us]


def make_random_events(rng, count, size, start_us, end_us):
    times = np.sort(rng.integers(start_us, end_us, count))
    return make_events(
        times, rng.integers(size[0], size=count), rng.integers(size[1], size=count), rng.integers(2, size=count)
    )


def simulate_source(scene, camera, event_camera, count=3):
    """Return a source of `scene`, and the ground truth at mid-readout."""
    items = list(capture_scene(scene, camera, event_camera, [n * 33_333 for n in range(-1, count - 1)], step_us=1000))
    frames = [item for item in items if isinstance(item, Frame)]
    packets = [item for item in items if not isinstance(item, Frame)]
    source = MemorySource(frames, packets, event_camera.size, Rig(camera.shutter, alignment=event_camera.alignment))
    return source, [camera.get_ground_truth(scene, camera.shutter.compute_target_time_us(frame)) for frame in frames]


def compute_mean_psnr(images, ground_truths):
    return np.mean([cv2.PSNR(image, ground_truth) for image, ground_truth in zip(images, ground_truths, strict=True)])


def wait_until(condition, timeout_s=90):
    """The timeout is long, because a test machine may be slow."""
    start_s = time.monotonic()
    while not (result := condition()):
        assert time.monotonic() - start_s < timeout_s
        time.sleep(0.02)
    return result


def rows(packets):
    return [row for packet in packets for row in packet.tolist()]


def compute_gain_db(source, ground_truths, backend, rig=None, **schedule):
    """Return the mean PSNR of the corrected frames over that of the input frames."""
    results = list(correct_source(source, rig or source.rig, backend, OutputSchedule(**schedule)))
    output_db = compute_mean_psnr([result.output.image for result in results], ground_truths)
    return output_db - compute_mean_psnr([result.request.frame.image for result in results], ground_truths)
