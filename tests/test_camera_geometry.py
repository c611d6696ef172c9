from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import make_random_alignment

from unjello.core.alignment import (
    Alignment,
    compute_frame_positions,
    get_corner_pixels,
    make_pixel_grid,
    to_points,
)
from unjello.core.camera_geometry import CameraIntrinsics, to_transform
from unjello.core.depth import compute_depth_m
from unjello.core.disparity import Disparity
from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter

PINHOLE = CameraIntrinsics((120, 90), (100.0, 102.0), (61.0, 43.0))
RADTAN = replace(PINHOLE, distortion_model="radtan", distortion_coefficients=(-0.3, 0.1, 0.002, -0.001, 0.01))
RATIONAL = replace(RADTAN, distortion_coefficients=(0.2, 0.1, 0.002, -0.001, 0.01, 0.5, 0.1, 0.02))
EQUIDISTANT = replace(PINHOLE, distortion_model="equidistant", distortion_coefficients=(-0.05, 0.01, -0.05, 0.02))
OTHER_MODELS = [
    replace(PINHOLE, distortion_model="fov", distortion_coefficients=(0.9,)),
    replace(RADTAN, camera_model="omni", projection_parameters=(0.8,)),
    replace(PINHOLE, camera_model="ds", projection_parameters=(-0.2, 0.58)),
    replace(PINHOLE, camera_model="eucm", projection_parameters=(0.6, 1.1)),
]


@given(st.integers(0, 2**32))
def test_alignment_is_invertible_and_maps_corners(seed):
    frame_size, event_size = (200, 120), (90, 70)
    alignment, pixels = (
        make_random_alignment(np.random.default_rng(seed), frame_size, event_size),
        make_pixel_grid(event_size),
    )
    corners = alignment.map_to_frame(get_corner_pixels(event_size), event_size)
    np.testing.assert_allclose(corners, alignment.corners, atol=1e-6)
    positions = alignment.map_to_frame(pixels, event_size)
    np.testing.assert_allclose(alignment.map_to_sensor(positions, event_size), pixels, atol=0.01)
    np.testing.assert_allclose(compute_frame_positions(alignment, event_size), positions, atol=0.01)


@pytest.mark.parametrize("camera", [RADTAN, RATIONAL, EQUIDISTANT])
def test_projection_matches_opencv_and_survives_camera_info(camera):
    points, zero = np.random.default_rng(0).uniform([-1, -1, 2], [1, 1, 3], (1, 20, 3)), np.zeros(3)
    project = cv2.fisheye.projectPoints if camera is EQUIDISTANT else cv2.projectPoints
    expected = project(points, zero, zero, camera.matrix, np.array(camera.distortion_coefficients))[0]
    np.testing.assert_allclose(camera.project(points[0]), expected.reshape(-1, 2), atol=1e-6)
    info = camera.to_camera_info()
    assert np.reshape(info.pop("p"), (3, 4))[:, :3].tolist() == camera.get_pinhole().matrix.tolist()
    del info["r"]
    assert CameraIntrinsics.from_camera_info(**info) == camera


def test_uncalibrated_camera_info_has_no_intrinsics():
    assert CameraIntrinsics.from_camera_info(640, 480, "", [], [0] * 9) is None


@pytest.mark.parametrize("camera", [RADTAN, EQUIDISTANT, *OTHER_MODELS])
def test_undistort_matches_undistort_points_and_keeps_the_central_scale(camera):
    pixels = make_pixel_grid(camera.size)
    np.testing.assert_allclose(camera.project(camera.unproject(pixels)), pixels, atol=1e-4)
    source_pixels = camera.undistort(pixels, cv2.INTER_LINEAR)
    np.testing.assert_allclose(camera.undistort_points(source_pixels), pixels, atol=0.06)
    near_center = np.add(camera.principal_point_px, 1)
    np.testing.assert_allclose(camera.undistort_points(near_center), near_center, atol=0.002)


@pytest.mark.parametrize("camera", OTHER_MODELS)
def test_camera_info_rejects_models_that_ros_lacks(camera):
    with pytest.raises(UnjelloError, match="cannot describe"):
        camera.to_camera_info()


def test_depth_is_triangulated_and_unchanged_by_downsampling():
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = cv2.Rodrigues(np.array([0.01, 0.03, -0.02]))[0], (-0.05, 0.01, 0.004)
    size, pixels = PINHOLE.size, make_pixel_grid(PINHOLE.size)
    alignment = Alignment(to_points(get_corner_pixels(size) * 1.2 - 9))
    rig = Rig(Shutter(0), alignment=alignment, frame_intrinsics=RADTAN, event_intrinsics=EQUIDISTANT)
    rays, expected_m = RADTAN.unproject(pixels), 0.5 + pixels[..., 0] / 60
    points = rays / rays[..., 2:] * expected_m[..., None] @ transform[:3, :3].T + transform[:3, 3]
    offset_px = alignment.map_to_frame(EQUIDISTANT.project(points), size) - pixels
    disparity = Disparity(offset_px, *np.zeros((3, *size[::-1])))
    assert compute_depth_m(rig, disparity) is None
    rig = replace(rig, frame_to_event=to_transform(transform, "transform"))
    np.testing.assert_allclose(compute_depth_m(rig, disparity)[9:-9, 9:-9], expected_m[9:-9, 9:-9], rtol=0.005)
    depth_m = compute_depth_m(rig.downsample(size, size, (60, 45), 2), disparity._replace(offset_px=offset_px / 2))
    np.testing.assert_allclose(depth_m[9:-9, 9:-9], expected_m[9:-9, 9:-9], rtol=0.005)
