import json
from dataclasses import replace

import cv2
import dv_processing as dv
import numpy as np
import pytest
import yaml
from helpers import make_blank_frames, make_memory_source

from unjello.calibration.camera_export import format_camchain
from unjello.calibration.imports import import_files
from unjello.core.alignment import Alignment
from unjello.core.camera_geometry import CameraIntrinsics, to_transform
from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.rig_file import save_rig
from unjello.core.shutter import Shutter
from unjello.pipeline.rig_resolution import resolve_rig

FRAME_CAMERA = CameraIntrinsics((640, 480), (560.0, 561.0), (319.5, 239.5), "radtan", (-0.125, 0.0625, 1e-5, 0.0))
EVENT_CAMERA = CameraIntrinsics((346, 260), (300.0, 301.0), (170.0, 130.0), "equidistant", (0.25, 0.125, 0.0, 0.0))
SIZES = FRAME_CAMERA.size, EVENT_CAMERA.size
# The event camera is 5 cm to the right of the frame camera and 1 cm in front of it.
FRAME_TO_EVENT = to_transform([[1, 0, 0, -0.05], [0, 1, 0, 0], [0, 0, 1, -0.01], [0, 0, 0, 1]], "")
IMU_TO_FRAME = to_transform([[0, -1, 0, 0.02], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], "")
STEREO_RIG = Rig(
    Shutter(20_000),
    frame_intrinsics=FRAME_CAMERA,
    event_intrinsics=EVENT_CAMERA,
    frame_to_event=FRAME_TO_EVENT,
    imu_to_frame=IMU_TO_FRAME,
)


def import_text(path, text, sizes=SIZES, frame_rate_hz=None):
    path.write_bytes(text.encode())
    return import_files([path], *sizes, frame_rate_hz)[0]


@pytest.mark.parametrize(
    ("name", "size", "focal_px", "distort"),  # `distort` is the file's own lens model, on the tangent of the angle
    [
        ("dv_davis346_intrinsics.xml", (346, 260), 325, lambda r: r - 0.510 * r**3 + 0.378 * r**5),
        ("ros_camera_info_davis.yaml", (346, 260), 255, lambda r: r - 0.374 * r**3 + 0.128 * r**5),
        ("kalibr_mvsec_camchain-imucam.yaml", (346, 260), 226, lambda r: np.arctan(r) - 0.048 * np.arctan(r) ** 3),
        ("opencv_evk4_intrinsics.yaml", (1280, 720), 1614, lambda r: r - 0.465 * r**3 + 0.396 * r**5),
    ],
)
def test_real_intrinsics_give_the_lens(shared, name, size, focal_px, distort):
    paths = [shared / "calibrations" / name]
    priors, (note,) = import_files(paths, (640, 480), size)
    (k1, k2), _ = priors.lens
    distorted_px = np.hypot(*size) / 4  # halfway to a corner
    undistorted_px = distorted_px * (1 + k1 * 0.5**2 + k2 * 0.5**4)
    tolerance_px = 0.06 * (undistorted_px - distorted_px)
    assert distort(undistorted_px / focal_px) * focal_px == pytest.approx(distorted_px, abs=tolerance_px)
    if "mvsec" in name:  # two event cameras of the same size
        assert priors.event_intrinsics is None and "each fit" in note
    else:
        assert priors.event_intrinsics.focal_length_px[0] == pytest.approx(focal_px, abs=1)
    with pytest.raises(UnjelloError, match="is for a camera of"):
        import_files(paths, (640, 480), (320, 320))


@pytest.mark.parametrize("prefix", ["", "%YAML:1.0\n", "\ufeff%YAML:1.0\r\n---\r\n", "# rig 3\n%YAML 1.2\n---\n"])
def test_exported_camchain_imports_unchanged_and_gives_the_epipole_and_alignment(tmp_path, prefix):
    priors = import_text(tmp_path / "camchain.yaml", prefix + format_camchain(STEREO_RIG))
    assert (priors.frame_intrinsics, priors.event_intrinsics) == (FRAME_CAMERA, EVENT_CAMERA)
    np.testing.assert_allclose([priors.frame_to_event, priors.imu_to_frame], [FRAME_TO_EVENT, IMU_TO_FRAME])
    np.testing.assert_allclose(priors.epipole, [1, 0, 0.01 / 0.05 * 640 / 560], atol=1e-6)
    point = np.array([0.3, -0.2, 2])
    pixel = EVENT_CAMERA.project(point + np.array(FRAME_TO_EVENT)[:3, 3])
    position = priors.likely_alignment.map_to_frame(pixel, EVENT_CAMERA.size)
    np.testing.assert_allclose(position, FRAME_CAMERA.project(point), atol=1)


@pytest.mark.parametrize(
    ("camera_model", "parameters", "distortion_model", "coefficients"),
    [
        ("pinhole", (), "fov", (0.9,)),
        ("pinhole", (), "none", ()),
        ("omni", (0.9,), "radtan", (-0.2, 0.05, 0.0, 0.0)),
        ("ds", (-0.2, 0.58), "none", ()),
        ("eucm", (0.6, 1.1), "none", ()),
    ],
)
def test_every_kalibr_model_imports(tmp_path, camera_model, parameters, distortion_model, coefficients):
    node = {"camera_model": camera_model, "intrinsics": [*parameters, 300, 301, 170, 130], "resolution": [346, 260]}
    node |= {"distortion_model": distortion_model, "distortion_coeffs": list(coefficients)}
    priors = import_text(tmp_path / "a.yaml", yaml.safe_dump({"cam0": node}))
    assert priors.event_intrinsics == CameraIntrinsics(
        (346, 260), (300, 301), (170, 130), distortion_model, coefficients, camera_model, parameters
    )
    assert (Alignment(((0, 0), (9, 0), (9, 9), (0, 9)), *priors.lens).lens[0] > 0.01) == bool(
        parameters or coefficients
    )


def test_cameras_of_equal_size_are_assigned_by_topic(tmp_path):
    rig = replace(STEREO_RIG, event_intrinsics=EVENT_CAMERA.resize(SIZES[0]))
    priors = import_text(tmp_path / "a.yaml", format_camchain(rig), (SIZES[0], SIZES[0]))
    assert (priors.frame_intrinsics, priors.event_intrinsics) == (rig.frame_intrinsics, rig.event_intrinsics)


def test_dv_json_gives_both_cameras_and_their_extrinsics(tmp_path):
    calibrations, models = dv.camera.CalibrationSet(), dv.camera.DistortionModel
    for camera, model, transform in (
        (EVENT_CAMERA, models.EQUIDISTANT, np.eye(4)),
        (FRAME_CAMERA, models.RADIAL_TANGENTIAL, np.linalg.inv(FRAME_TO_EVENT)),
    ):
        values = camera.size, camera.principal_point_px, camera.focal_length_px, list(camera.distortion_coefficients)
        pose = dv.kinematics.Transformationf(0, transform.astype(np.float32))
        calibrations.addCameraCalibration(
            dv.camera.calibrations.CameraCalibration(model.name, "", False, *values, model, pose, None)
        )
    calibrations.writeToFile(str(tmp_path / "dv.json"))
    priors = import_files([tmp_path / "dv.json"], *SIZES)[0]
    assert priors.event_intrinsics == EVENT_CAMERA
    np.testing.assert_allclose(priors.frame_intrinsics.matrix, FRAME_CAMERA.matrix)
    np.testing.assert_allclose(priors.frame_to_event, FRAME_TO_EVENT, atol=1e-6)


def test_geometry_command_exports_what_the_rig_has_and_invents_nothing(run_cli, tmp_path):
    path, out = tmp_path / "rig.toml", tmp_path / "camera.yaml"
    save_rig(Rig(Shutter(0)), path)
    assert "--import" in run_cli("geometry", path, "--out", out)
    camera = replace(FRAME_CAMERA, distortion_coefficients=(-0.3, 0.1, 0.001, 0.0, -0.02))
    save_rig(replace(STEREO_RIG, frame_intrinsics=camera), path)
    for options, expected in (([], camera), (["--undistort"], camera.get_pinhole())):
        run_cli("geometry", path, "--out", out, "--format", "ros", "--overwrite", *options)
        assert import_files([out], *SIZES)[0].frame_intrinsics == expected
    run_cli("geometry", path, "--out", out, "--overwrite")
    refitted = yaml.safe_load(out.read_text())["cam0"]["distortion_coeffs"]  # Kalibr has no k3
    points, zero = np.array([[0.5, 0.4, 1], [0.2, -0.1, 1]]), np.zeros(3)
    actual = cv2.projectPoints(points, zero, zero, camera.matrix, np.array(refitted))[0][:, 0]
    assert len(refitted) == 4
    np.testing.assert_allclose(actual, camera.project(points), atol=0.15)


@pytest.mark.parametrize(
    ("size", "frame_rate_hz", "readout_ms"),
    [((1920, 1080), None, 8.34167), ((3840, 2160), 25, 13.2), ((2704, 1520), 59.94, 4.17083)],
)
def test_gyroflow_profile_gives_the_readout_of_the_matching_mode(shared, size, frame_rate_hz, readout_ms):
    paths = [shared / "calibrations/gyroflow_gopro_hero7.json"]
    priors = import_files(paths, size, (2, 2), frame_rate_hz)[0]
    assert priors.shutter == Shutter(readout_ms * 1e3, "down")
    assert priors.frame_intrinsics.focal_length_px[0] == pytest.approx(1465.57 * size[0] / 2704, abs=0.1)
    for other_size, other_rate_hz in (((1440, 1080), frame_rate_hz), (size, 120)):
        with pytest.raises(UnjelloError, match="another sensor mode"):
            import_files(paths, other_size, (2, 2), other_rate_hz)


def test_gyroflow_profile_without_a_readout_needs_readout_ms_and_gives_intrinsics(tmp_path):
    parameters = {"camera_matrix": [[50, 0, 32], [0, 50, 24], [0, 0, 1]], "distortion_coeffs": [0.1, 0, 0, 0]}
    path = tmp_path / "profile.json"
    path.write_text(
        json.dumps({"calib_dimension": {"w": 64, "h": 48}, "frame_readout_time": None, "fisheye_params": parameters})
    )
    source = make_memory_source(make_blank_frames([0, 33_333]))
    source.has_events = False
    with pytest.raises(UnjelloError, match=r"no readout.*readout_ms"):
        resolve_rig(source, path)
    rig = resolve_rig(source, path, 12)
    assert (rig.shutter, rig.frame_intrinsics.focal_length_px) == (Shutter(12_000), (50, 50))


@pytest.mark.parametrize("text", ["0.5 0 0\n0 0.5 0\n0 0 1\n", "# frame to events\r\n0,5;0;0\r\n0;0,5;0\r\n0;0;1\r\n"])
def test_homography_maps_the_frame_to_the_sensor(tmp_path, text):
    alignment = import_text(tmp_path / "h.txt", text, ((200, 100), (100, 50))).likely_alignment
    assert alignment == Alignment(((0, 0), (198, 0), (198, 98), (0, 98)))


@pytest.mark.parametrize("name", ["a.yaml", "a.xml", "a.json", "a.txt"])
@pytest.mark.parametrize("text", ["", "[1, 2", "!!python/object/apply:os.getcwd []", "<?xml version='1.0'?><a/>", "{}"])
def test_file_that_is_no_calibration_is_refused_by_name(tmp_path, name, text):
    with pytest.raises(UnjelloError, match=name):
        import_text(tmp_path / name, text)


def test_camchain_with_no_break_spaces_and_uppercase_models_imports_unchanged(tmp_path):
    text = format_camchain(STEREO_RIG).replace(": ", ":\N{NO-BREAK SPACE}")
    priors = import_text(tmp_path / "camchain.yaml", text.replace("pinhole", "PINHOLE").replace("radtan", "RadTan"))
    assert (priors.frame_intrinsics, priors.event_intrinsics) == (FRAME_CAMERA, EVENT_CAMERA)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("camchain.yaml", "\ncam0:\n\tcamera_model: pinhole\n", "syntax error.*line 3"),
        ("profile.json", '{\n"calib_dimension": {"w": 640, "h": 480},\n}', "syntax error.*line 2"),
        ("profile.json", '{"calib_dimension": {"w": 640, "h": 480}, "frame_readout_time": "n/a"}', "time.*'n/a'"),
    ],
)
def test_malformed_import_names_the_line_or_the_key(tmp_path, name, text, expected):
    with pytest.raises(UnjelloError, match=expected):
        import_text(tmp_path / name, text)
