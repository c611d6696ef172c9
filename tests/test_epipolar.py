import cv2
import numpy as np
import pytest

from unjello.core.alignment import make_pixel_grid
from unjello.core.rig import compute_epipolar_directions
from unjello.estimation.epipolar import estimate_epipole

SIZE = (320, 180)


def make_changes(epipole, disparities_px, seed=0):
    """Return frame and event changes of three fronto-parallel strips, whose disparities are `disparities_px`."""
    rng, pixels = np.random.default_rng(seed), make_pixel_grid(SIZE)
    noise = rng.standard_normal((4, 3, *SIZE[::-1]), np.float32)
    events = [
        2 * cv2.GaussianBlur(fine, None, 1.5) + 5 * cv2.GaussianBlur(coarse, None, 5) for fine, coarse, _ in noise
    ]
    disparity_px = np.take(disparities_px, (pixels[..., :1] * 3 / SIZE[0]).astype(int))
    positions = (pixels + disparity_px * compute_epipolar_directions(epipole, pixels, SIZE)).astype(np.float32)
    frames = [cv2.remap(change, positions, None, cv2.INTER_CUBIC) for change in events]
    return frames, list(0.7 * np.array(events) + 0.1 * noise[:, 2])


@pytest.mark.parametrize("expected", [(1, 0, 0), (0, 1, 0), (0.8, -0.6, 0.3), (-0.28, 0.96, -1)])
def test_estimate_epipole_finds_any_baseline_direction(expected):
    np.testing.assert_allclose(estimate_epipole(*make_changes(expected, [0, 25, -8])), expected, atol=0.015)


def test_estimate_epipole_returns_none_without_parallax():
    frames, events = make_changes((1, 0, 0), [0, 0.3, 0])
    assert estimate_epipole(frames, events) is None
    assert estimate_epipole(frames, make_changes((1, 0, 0), [0, 0, 0], seed=1)[1]) is None
    assert estimate_epipole([0 * frames[0]], [0 * events[0]]) is None
