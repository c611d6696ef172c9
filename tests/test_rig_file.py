from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.alignment import Alignment
from unjello.core.camera_geometry import CameraIntrinsics, to_transform
from unjello.core.errors import UnjelloError
from unjello.core.rig import ClockModel, Rig, normalize_epipole
from unjello.core.rig_file import load_rig, save_rig
from unjello.core.shutter import DIRECTIONS, Shutter

CORNERS = ((325.1, -14.0), (-4.0, -17.0), (-8.0, 208.0), (322.0, 213.25))
INTRINSICS_TABLE = "[frame_intrinsics]\nsize = [8, 6]\nprincipal_point_px = [4, 3]\n"


@pytest.fixture(scope="module")
def rig_path(tmp_path_factory):
    return tmp_path_factory.mktemp("rig") / "rig.toml"


@given(st.integers(0, 90_000), st.sampled_from(DIRECTIONS), st.integers(-(2**60), 2**60), st.integers(0, 2**32))
def test_load_rig_returns_the_saved_rig(rig_path, readout_us, direction, offset_us, seed):
    rng = np.random.default_rng(seed)
    transform = np.eye(4)
    transform[:3, 3] = rng.normal(0, 0.05, 3)
    optional_fields = {
        "alignment": Alignment(CORNERS),
        "epipole": normalize_epipole(rng.normal(size=3)),
        "frame_intrinsics": CameraIntrinsics((320, 192), (250.5, 251), (160, 95.5), "radtan", (-0.3, 0.1, 1e-5, 0)),
        "event_intrinsics": CameraIntrinsics((200, 140), (90, 90), (99, 70), "none", (), "ds", (-0.2, 0.6)),
        "frame_to_event": to_transform(transform, "frame_to_event"),
        "imu_to_frame": to_transform(np.linalg.inv(transform), "imu_to_frame"),
    }
    fields = {name: value for name, value in optional_fields.items() if rng.random() < 0.5}
    expected = Rig(Shutter(readout_us, direction), offset_us, **fields)
    save_rig(expected, rig_path)
    actual = load_rig(rig_path)
    assert actual.shutter.readout_us == pytest.approx(readout_us)
    assert replace(actual, shutter=Shutter(readout_us, actual.shutter.direction)) == expected


@pytest.mark.parametrize(("prefix", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_version_1_file_loads_every_key(rig_path, prefix, newline):
    lines = "version = 1", "Readout_ms = 21.5", 'direction = "Up"', "offset_us = -40"
    text = newline.join([*lines, f"event_corners = {[list(corner) for corner in CORNERS]}", ""])
    rig_path.write_bytes((prefix + text).encode())
    assert load_rig(rig_path) == Rig(Shutter(21_500, "up"), -40, Alignment(CORNERS))


def test_no_break_spaces_are_read_as_spaces(rig_path):
    rig_path.write_text("version = 3\nreadout_ms = 20.5\n".replace(" ", "\N{NO-BREAK SPACE}"), "utf-8")
    assert load_rig(rig_path).shutter.readout_us == 20_500


def test_version_2_file_loads_every_key():
    rig = load_rig(Path(__file__).parent / "data/rig-version-2.toml")
    alignment = Alignment(CORNERS, (0.03, -0.001), (0.01, -0.02))
    clock = ClockModel(900_033_333, -1.25, "falling", 1100, True)
    assert rig == Rig(Shutter(24.013 * 1e3, "up"), -895_000_000, alignment, clock, ((320, 192), (200, 140)))
    sensor = rig.sensor
    assert (sensor.on_threshold, sensor.off_threshold, sensor.log_offset) == (0.31, 0.29, 0.02)
    assert (sensor.latency_us, sensor.refractory_period_us, sensor.hot.tolist()) == (140, 55, [[7, 3], [9, 120]])
    assert rig.uncertainty == {"readout_ms": 0.02}


def test_epipole_is_normalized_on_load(rig_path):
    rig_path.write_text("readout_ms = 1\nepipole = [30, -40, 5]")
    assert load_rig(rig_path).epipole == (0.6, -0.8, 0.1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "readout_ms must be a number"),
        ("readout_ms = 21,5", "line 1"),
        ("readout_ms = nan", "must be a number"),
        ("readout_ms = 1\ndirecton = 'up'", "directon"),
        ("readout_ms = 1\nversion = 4", "newer"),
        ("readout_ms = 1\nevent_corners = [[0, 0], [9, 9], [9, 0], [0, 9]]", "convex"),
        ("readout_ms = 1\nevent_corners = [1, 2]", "four"),
        ("readout_ms = 1\nepipole = [0, 0, 1]", "nonzero"),
        (f"readout_ms = 1\nframe_to_event = {(2 * np.eye(4)).tolist()}", "rigid"),
        (f"readout_ms = 1\n{INTRINSICS_TABLE}", "focal_length_px"),
        (f"readout_ms = 1\n{INTRINSICS_TABLE}focal_length_px = [0, 0]", "positive"),
        (f"readout_ms = 1\n{INTRINSICS_TABLE}focal_length_px = [9, 9]\ndistortion_model = 'fov'", "takes 1 coeff"),
    ],
)
def test_invalid_file_raises_error_that_names_the_cause(rig_path, text, cause):
    rig_path.write_text(text)
    with pytest.raises(UnjelloError, match=cause):
        load_rig(rig_path)
