from dataclasses import replace
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import pytest
import yaml
from helpers import make_random_events
from hypothesis import given, settings
from hypothesis import strategies as st
from odometry import compute_removed_fraction, measure_rig
from rosbags.highlevel import AnyReader

from unjello.core.alignment import Alignment
from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.disparity import Disparity
from unjello.core.errors import UnjelloError
from unjello.core.events import make_events
from unjello.core.frames import Frame
from unjello.core.imu import make_imu_samples
from unjello.core.memory_source import MemorySource
from unjello.core.rig import ClockModel, Rig
from unjello.core.shutter import Shutter
from unjello.drivers.files.aedat4_writer import write_aedat4
from unjello.drivers.files.recording import open_recording
from unjello.model.backends.base import Backend
from unjello.model.header import CAPABILITIES
from unjello.model.result import CorrectionFields, CorrectionResult
from unjello.pipeline.correction import OutputSchedule
from unjello.pipeline.export import export_source
from unjello.pipeline.export_options import ExportOptions, limit_schedule
from unjello.pipeline.sinks.event_hdf5 import open_event_writer

SIZE = 64, 48
EPOCH_US, PERIOD_US, OFFSET_US = 1_700_000_000_000_000, 50_000, -1_699_999_000_000_000
TARGET_TIMES_US = [EPOCH_US + index * PERIOD_US + 11_000 for index in range(10)]
DOT_X, DOT_Y = 55, 40
CAMERA = CameraIntrinsics(SIZE, (50.0, 50.0), (31.5, 23.5), "radtan", (-0.2, 0.0, 0.0, 0.0))
RIG = Rig(Shutter(20_000), OFFSET_US)


class PassThroughBackend(Backend):
    """Returns each frame unchanged, with a uniform disparity along x."""

    capabilities = CAPABILITIES["live"]

    def __init__(self, disparity_px=None):
        plane = np.ones(SIZE[::-1], np.float32)
        self.disparity = disparity_px and Disparity(
            np.dstack([disparity_px * plane, 0 * plane]), disparity_px * plane, plane, 0 * plane
        )

    def update_state(self, request, state):
        return state

    def _run_model(self, request, state):
        image, flows = request.frame.image, np.zeros((4, *SIZE[::-1]), np.float32)
        fields = CorrectionFields(flows, image, np.full_like(image, 255), flows[0] + 1, self.disparity)
        return CorrectionResult(
            replace(request.frame, stamp_us=round(request.target_us)), request, True, lambda: fields
        )


def make_source(event_x=DOT_X):
    """Ten frames of one dot. Each millisecond has an event at `event_x` and an IMU sample that holds its index."""
    image = cv2.circle(np.zeros(SIZE[::-1], np.uint8), (DOT_X, DOT_Y), 1, 255, -1)
    frames = [Frame(image, EPOCH_US + index * PERIOD_US, 2000) for index in range(10)]
    indices = np.arange(-200, 800)
    times_us = EPOCH_US + OFFSET_US + 1000 * indices
    events = make_events(times_us, event_x, DOT_Y, indices % 2)
    imu = make_imu_samples(times_us, np.tile([0.5, 0, 9.81], (1000, 1)), np.outer(indices, [1, 0, 0]))
    return MemorySource(frames, np.array_split(events, 7), SIZE, imu=imu)


def export(out, rig=RIG, source=None, schedule=None, disparity_px=None, **options):
    backend = PassThroughBackend(disparity_px)
    return export_source(
        source or make_source(), rig, backend, schedule or OutputSchedule(), ExportOptions(out, **options)
    )


def read_imu_csv(directory):
    path = directory / "mav0/imu0/data.csv"
    return np.loadtxt(path, np.int64, delimiter=",", usecols=0), np.loadtxt(path, delimiter=",")[:, 1:]


def read_hdf5_events(path):
    with h5py.File(path) as file:
        return file["events/t"][:] + file["t_offset"][()], *(file[f"events/{name}"][:] for name in "xyp")


def test_euroc_layout_has_images_and_imu_on_one_clock(tmp_path):
    imu_to_frame = (0, -1, 0, 0.1), (1, 0, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)
    export(tmp_path, replace(RIG, frame_intrinsics=CAMERA, imu_to_frame=imu_to_frame), euroc=True)
    camera_directory = tmp_path / "mav0/cam0"
    expected_rows = [f"{time_us}000,{time_us}000.png" for time_us in TARGET_TIMES_US]
    assert (camera_directory / "data.csv").read_text().splitlines() == ["#timestamp [ns],filename", *expected_rows]
    assert sorted(path.stem for path in (camera_directory / "data").iterdir()) == [f"{t}000" for t in TARGET_TIMES_US]
    sensor = yaml.safe_load((camera_directory / "sensor.yaml").read_text())
    assert (sensor["intrinsics"], sensor["resolution"], sensor["rate_hz"]) == ([50, 50, 31.5, 23.5], [64, 48], 20)
    assert (sensor["distortion_model"], sensor["distortion_coefficients"]) == ("radial-tangential", [-0.2, 0, 0, 0])
    assert np.reshape(sensor["T_BS"]["data"], (4, 4)) @ imu_to_frame == pytest.approx(np.eye(4))
    times_ns, values = read_imu_csv(tmp_path)
    np.testing.assert_array_equal(times_ns, 1000 * (EPOCH_US + 1000 * np.arange(-200, 800)))
    assert values[0].tolist() == [-200, 0, 0, 0.5, 0, 9.81]


def test_euroc_sensor_file_invents_no_geometry(tmp_path):
    export(tmp_path, euroc=True)
    assert not {"intrinsics", "T_BS"} & yaml.safe_load((tmp_path / "mav0/cam0/sensor.yaml").read_text()).keys()


def test_overwrite_keeps_the_users_imu_file_if_the_recording_has_no_imu(tmp_path):
    export(tmp_path, euroc=True)
    source = MemorySource(make_source().frame_list[:2], make_source().packets, SIZE)
    assert export(tmp_path, source=source, euroc=True, overwrite=True).notes[-1].endswith("is not from this run.")
    assert (len(read_imu_csv(tmp_path)[0]), len(list(tmp_path.glob("mav0/cam0/data/*")))) == (1000, 2)


def test_imu_follows_clock_drift_and_brackets_a_partial_export(tmp_path):
    rig, source = replace(RIG, clock=ClockModel(EPOCH_US, drift_ppm=1000)), make_source()
    summary = export(tmp_path, rig, source, limit_schedule(OutputSchedule(), source, 0.2, 0.35), euroc=True)
    times_ns, values = read_imu_csv(tmp_path)
    elapsed_us = times_ns // 1000 - EPOCH_US
    assert summary.image_count == 3
    assert (elapsed_us[0], elapsed_us[-1]) == pytest.approx((111_000, 411_000), abs=1000)
    is_between_images = (elapsed_us > 200_000) & (elapsed_us < 320_000)
    assert elapsed_us[is_between_images] == pytest.approx(values[is_between_images, 0] * 1000 / 1.001, abs=40)


def test_restart_of_the_imu_clock_is_an_error(tmp_path):
    source = make_source()
    (samples,) = source.read_imu()
    source.read_imu = lambda *_: iter([samples[:500], samples[:500]])
    with pytest.raises(UnjelloError, match="clock restarts"):
        export(tmp_path, source=source, euroc=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("undistort", [False, True])
def test_registered_events_lie_on_the_image_feature_that_caused_them(tmp_path, undistort):
    mirrored = Alignment(((63, 0), (0, 0), (0, 47), (63, 47)))
    rig, source = replace(RIG, alignment=mirrored, frame_intrinsics=CAMERA), make_source(63 - (DOT_X + 4))
    export(tmp_path, rig, source, OutputSchedule(fps=7), 4, undistort=undistort, with_events=True, with_masks=True)
    times_us, x, y, polarity = read_hdf5_events(tmp_path / "events.h5")
    np.testing.assert_array_equal(times_us, EPOCH_US + 1000 * np.arange(-200, 800))
    np.testing.assert_array_equal(polarity, np.arange(1000) % 2)
    expected = CAMERA.undistort_points(np.array([DOT_X, DOT_Y], float)) if undistort else [DOT_X, DOT_Y]
    moments = cv2.moments(cv2.imread(tmp_path / "000000.png", cv2.IMREAD_UNCHANGED))
    assert [moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]] == pytest.approx(expected, abs=0.2)
    assert np.unique([x, y], axis=1).ravel().tolist() == np.rint(expected).tolist()
    assert cv2.imread(tmp_path / "masks/000003.png", cv2.IMREAD_UNCHANGED).min() == 255


def test_depth_is_focal_length_times_baseline_over_disparity(tmp_path):
    pinhole, frame_to_event = CAMERA.get_pinhole(), ((1, 0, 0, 0.1), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1))
    rig = replace(RIG, frame_intrinsics=pinhole, event_intrinsics=pinhole, frame_to_event=frame_to_event)
    schedule = OutputSchedule(end_us=EPOCH_US)
    export(tmp_path, rig, None, schedule, 4, with_depth=True, with_disparity=True)
    assert cv2.imread(tmp_path / "depth/000000.png", cv2.IMREAD_UNCHANGED) == pytest.approx(50 * 100 / 4, abs=2)
    with np.load(tmp_path / "disparity/000000.npz") as maps:
        assert (np.unique(maps["disparity_px"]), np.unique(maps["confidence"])) == (4, 1)
    notes = export(tmp_path, rig, None, schedule, with_disparity=True, overwrite=True).notes
    assert ("No parallax" in notes[0], notes[1]) == (True, f"{tmp_path / 'depth/*.png'} is not from this run.")


def test_bag_has_undistorted_images_pinhole_camera_info_masks_and_imu(tmp_path):
    export(tmp_path / "a.mcap", replace(RIG, frame_intrinsics=CAMERA), undistort=True, with_masks=True)
    messages = {}
    with AnyReader([tmp_path / "a.mcap"]) as reader:
        for connection, _, data in reader.messages():
            messages.setdefault(connection.topic.split("/")[-1], []).append(
                reader.deserialize(data, connection.msgtype)
            )
    times_us = {
        name: [message.header.stamp.sec * 10**6 + message.header.stamp.nanosec // 1000 for message in topic_messages]
        for name, topic_messages in messages.items()
    }
    assert times_us["image"] == times_us["camera_info"] == times_us["mask"] == TARGET_TIMES_US
    assert times_us["imu"] == list(range(EPOCH_US - 200_000, EPOCH_US + 800_000, 1000))
    assert (messages["camera_info"][0].k[0], messages["camera_info"][0].d.any()) == (50, False)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 300), st.integers(1, 9))
def test_ms_to_idx_holds_the_first_event_of_each_millisecond(tmp_path_factory, seed, event_count, packet_count):
    events = make_random_events(np.random.default_rng(seed), event_count, SIZE, EPOCH_US, EPOCH_US + 40_000)
    path = tmp_path_factory.mktemp("events") / "events.h5"
    with open_event_writer(path, SIZE) as append_events:
        for packet in np.array_split(events, packet_count):
            append_events(packet)
    np.testing.assert_array_equal(read_hdf5_events(path), [events[name] for name in ("t", "x", "y", "on")])
    with h5py.File(path) as file:
        times_us, indices = file["events/t"][:], file["ms_to_idx"][:]
    assert indices.tolist() == [np.argmax(times_us >= start_us) for start_us in range(0, times_us[-1] + 1, 1000)]


@pytest.mark.parametrize(
    ("argv", "expected_columns"),
    [
        ([], [range(0, 17), range(17, 34), range(34, 50)]),
        (["--fps", 100, "--start", 0.05, "--end", 0.07], [range(25, 30), range(30, 35)]),
    ],
)
def test_recording_without_frames_exports_its_events_as_video(run_cli, tmp_path, argv, expected_columns):
    events = make_events(EPOCH_US + 2000 * np.arange(50), np.arange(50), 5, 1)
    write_aedat4(path := tmp_path / "events.aedat4", SIZE, SIZE, [events])
    assert "no frames" in run_cli("correct", path, "--readout-ms", 20, "--out", tmp_path / "a.mkv")
    run_cli("correct", path, "--out", tmp_path / "a.mkv", "--lossless", *argv)
    with av.open(tmp_path / "a.mkv") as container:
        rows = [frame.to_ndarray(format="gray")[5] for frame in container.decode(video=0)]
    assert [np.flatnonzero(row > 100).tolist() for row in rows] == list(map(list, expected_columns))


def test_correction_removes_most_of_the_rolling_shutters_odometry_error():
    assert compute_removed_fraction(measure_rig(0, 28, 2, 0.7, 0, frame_count=4, size=(320, 192))) > 0.8


def test_documented_commands_write_their_output(run_cli, recording, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/datasets.md").read_text()
    monkeypatch.chdir(tmp_path)
    commands = [line.split()[1:] for line in page.splitlines() if line.startswith("unjello correct RECORDING")]
    reports = [run_cli(*(recording if word == "RECORDING" else word for word in argv)) for argv in commands]
    assert [report["pictures"] for report in reports[:3]] == [3, 5, 5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dataset", "events.mp4", "images", "lossless.mkv"]
    event_count = sum(map(len, open_recording(recording).read_events()))
    assert len(read_hdf5_events(tmp_path / "images/events.h5")[0]) == event_count
