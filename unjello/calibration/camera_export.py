"""Formats a rig's camera geometry as Kalibr's camchain and as ROS's camera_info."""

from typing import Any

import numpy as np
import yaml

from unjello.core.alignment import make_pixel_grid
from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.rig import Rig

_MATRIX_KEYS = {  # key of the YAML file: the CameraInfo field and its row count
    "camera_matrix": ("k", 3),
    "distortion_coefficients": ("d", 1),
    "rectification_matrix": ("r", 3),
    "projection_matrix": ("p", 3),
}


def format_camchain(rig: Rig, undistort: bool = False) -> str:
    """cam0 is the frame camera, and cam1 the event camera if the rig has a stereo calibration."""
    camera = rig.get_frame_intrinsics()
    chain = {"cam0": _to_kalibr(camera.get_pinhole() if undistort else camera) | {"rostopic": "/unjello/image"}}
    if rig.imu_to_frame:
        chain["cam0"]["T_cam_imu"] = np.array(rig.imu_to_frame).tolist()
    if rig.event_intrinsics and rig.frame_to_event:
        transform = np.array(rig.frame_to_event)
        chain["cam1"] = _to_kalibr(rig.event_intrinsics) | {"rostopic": "/events", "T_cn_cnm1": transform.tolist()}
        if rig.imu_to_frame:
            chain["cam1"]["T_cam_imu"] = (transform @ rig.imu_to_frame).tolist()
    return _dump_yaml(chain)


def format_camera_info(intrinsics: CameraIntrinsics, name: str = "unjello") -> str:
    """Return the YAML that ROS's camera_calibration_parsers read."""
    info = intrinsics.to_camera_info()
    tree = {"image_width": info["width"], "image_height": info["height"], "camera_name": name}
    tree["distortion_model"] = info["distortion_model"]
    for key, (field, row_count) in _MATRIX_KEYS.items():
        tree[key] = {"rows": row_count, "cols": len(info[field]) // row_count, "data": info[field]}
    return _dump_yaml(tree)


def _dump_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, default_flow_style=None, sort_keys=False, width=200)


def _to_kalibr(camera: CameraIntrinsics) -> dict[str, Any]:
    model, coefficients, extra_keys = camera.distortion_model, camera.distortion_coefficients, {}
    if model == "none" and camera.camera_model == "pinhole":
        model, coefficients = "radtan", (0.0,) * 4  # most readers of camchains lack the model "none"
    if any(coefficients[4:]):
        coefficients, error_px = _fit_four_coefficients(camera)
        extra_keys = {"distortion_fit_rms_px": round(error_px, 3)}
    values = *camera.projection_parameters, *camera.focal_length_px, *camera.principal_point_px
    return {
        "camera_model": camera.camera_model,
        "intrinsics": list(map(float, values)),
        "distortion_model": model,
        "distortion_coeffs": list(map(float, coefficients[:4])),
        "resolution": list(camera.size),
    } | extra_keys


def _fit_four_coefficients(camera: CameraIntrinsics) -> tuple[tuple[float, ...], float]:
    """Kalibr's radtan has no k3 or rational terms. Return the closest k1, k2, p1, p2 and their RMS error in pixels."""
    pixels = make_pixel_grid((24, 24)).reshape(-1, 2) / 23 * (np.array(camera.size) - 1)
    rays = camera.unproject(pixels)
    pixels, rays = (values[np.isfinite(rays[:, 0])] for values in (pixels, rays))
    undistorted = camera.get_pinhole().project(rays)
    unit_cameras = (CameraIntrinsics.from_matrix(camera.size, camera.matrix, "radtan", unit) for unit in np.eye(4))
    basis = np.column_stack([(unit_camera.project(rays) - undistorted).ravel() for unit_camera in unit_cameras])
    coefficients, squared_errors, *_ = np.linalg.lstsq(basis, (pixels - undistorted).ravel())
    return tuple(coefficients), float(np.sqrt(squared_errors.sum() / len(pixels)))
