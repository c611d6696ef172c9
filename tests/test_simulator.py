import cv2
import numpy as np
import pytest
import torch
from helpers import simulate_source

from unjello.core.events import accumulate_counts
from unjello.core.shutter import Shutter
from unjello.simulator.clips import make_random_clip
from unjello.simulator.demo_scene import LOOP_US, demo_scene
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera
from unjello.simulator.random_scenes import track

SIZE = (160, 96)


@pytest.mark.parametrize("direction", ["down", "up", "left", "right"])
def test_each_line_shows_the_scene_at_its_exposure_time(direction):
    scene, camera = demo_scene(SIZE), FrameCamera(Shutter(30_000, direction), exposure_us=100, noise=0)
    image = camera.capture(scene, 1000, torch.Generator()).image.astype(int)
    first = {"down": np.s_[0], "up": np.s_[-1], "right": np.s_[:, 0], "left": np.s_[:, -1]}[direction]
    assert np.abs(image - camera.get_ground_truth(scene, 1050))[first].max() <= 1
    assert np.abs(image - camera.get_ground_truth(scene, 31_050))[first].max() > 20


def test_true_flow_warps_the_frame_to_the_ground_truth():
    scene, camera = demo_scene((320, 192)), FrameCamera(Shutter(30_000), exposure_us=2, noise=0)
    scene.layers = scene.layers[:1]
    frame, ground_truth = camera.capture(scene, 0, torch.Generator()), camera.get_ground_truth(scene, 12_000)
    flow = (
        scene.compute_flow(torch.tensor([0.012]), torch.zeros(1), 0.03 / 191)[0].permute(1, 2, 0).contiguous().numpy()
    )
    warped, inner = cv2.remap(frame.image, flow, None, cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP), np.s_[12:-12, 12:-12]
    assert cv2.PSNR(warped[inner], ground_truth[inner]) > 42 > 30 > cv2.PSNR(frame.image[inner], ground_truth[inner])


@pytest.mark.parametrize(("refractory_period_us", "min_count", "max_count"), [(0, 9, 10), (20_000, 1, 5)])
def test_event_count_follows_log_intensity_outside_the_refractory_period(refractory_period_us, min_count, max_count):
    scene = demo_scene(SIZE)
    scene.camera, scene.layers, scene.light = track(np.zeros(6)), scene.layers[:1], track([0.0], [20.0])
    camera = EventCamera(
        SIZE, on_threshold=0.2, mismatch=0, log_offset=0, refractory_period_us=refractory_period_us, noise_hz=0
    )
    counts = np.zeros(SIZE[::-1], np.int32)
    for packet in camera.record(scene, 0, 100_000, 50, torch.Generator().manual_seed(0)):
        accumulate_counts(counts, packet, -1)
    assert min_count <= np.median(counts) <= max_count


def test_jittered_events_stay_in_order_across_packets():
    source, _ = simulate_source(demo_scene(SIZE), FrameCamera(Shutter(0)), EventCamera(SIZE, jitter_us=1500))
    assert len(source.packets) > 1
    assert (np.diff(np.concatenate(source.packets)["t"]) >= 0).all()


def test_demo_scene_is_periodic():
    scene, camera = demo_scene(SIZE), FrameCamera(Shutter(0))
    assert cv2.PSNR(camera.get_ground_truth(scene, 1000), camera.get_ground_truth(scene, 1000 + LOOP_US)) > 45


@pytest.mark.parametrize("seed", [0, 2])
def test_clip_is_determined_by_its_seed(seed):
    first, again, other = (make_random_clip(n, SIZE) for n in (seed, seed, seed + 3))
    assert first.events.tolist() == again.events.tolist()
    assert np.array_equal(first.ground_truths, again.ground_truths)
    assert not np.array_equal(first.ground_truths, other.ground_truths)
