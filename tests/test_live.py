"""Live rigs with real driver processes. tests/test_live_sync.py has the clock logic, on simulated time."""

import errno
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import wait_until

import unjello
from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.rig_file import load_rig
from unjello.core.shutter import Shutter
from unjello.drivers.cameras import discovery
from unjello.drivers.cameras.live_rig import LiveRig
from unjello.drivers.files.recording import open_recording
from unjello.pipeline.synchronizer import synchronize

RIG = Rig(Shutter(5000))
EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


@pytest.fixture
def specs(tmp_path):
    return [f"faulty_cameras.{name}:{tmp_path}" for name in ("Events", "Frames")]


@pytest.fixture
def live_rig(specs):
    with LiveRig.from_specs(*specs) as source:
        wait_until(lambda: source.event_count and source.frame_count)
        yield source


def read_event_times_us(source):
    return np.concatenate([packet["t"] for packet in source.read_events()])


def assert_is_complete(directory, min_frame_count):
    """No event and no frame is missing between the first and the last, and they are on one clock."""
    source = open_recording(directory)
    times_us, frames = read_event_times_us(source), list(source.read_frames())
    assert set(np.diff(times_us)) == {20}
    assert set(np.diff([int(frame.image[0, 0]) for frame in frames])) == {1}
    assert (frames[0].bits, frames[0].exposure_us) == (12, 500)
    assert len(frames) >= min_frame_count
    assert times_us[0] - 500_000 < frames[0].stamp_us < frames[-1].stamp_us < times_us[-1] + 500_000
    return source


def test_still_scene_does_not_stall_requests_and_stalled_frame_camera_is_reported(live_rig, tmp_path, monkeypatch):
    requests = synchronize(live_rig, RIG)
    wait_until(lambda: next(requests).has_events)
    (tmp_path / "Events").write_text("still")
    wait_until(lambda: not next(requests).has_events)
    assert len(list(islice(requests, 20))) == 20
    assert live_rig.notes == []
    monkeypatch.setattr("unjello.drivers.cameras.live_rig._FRAME_STALL_US", 200_000)
    (tmp_path / "Frames").write_text("still")
    assert "Frames is delivering no frames" in wait_until(lambda: live_rig.notes)[0]


@pytest.mark.parametrize(
    ("camera", "fault", "cause"),
    [
        ("Events", "unplugged", "no such device"),
        ("Frames", "crash", "crashed"),
        ("Events", "hang", "stopped answering"),
    ],
)
def test_failed_camera_is_reported_and_reopened_with_its_settings(live_rig, tmp_path, camera, fault, cause):
    connection = live_rig.connections[camera == "Frames"]
    connection.set("gain", "3.2")
    wait_until(lambda: connection.settings)
    recorder, requests = live_rig.record(tmp_path / "recording"), synchronize(live_rig, RIG)
    wait_until(lambda: recorder.frame_count > 5)
    if fault == "hang":
        connection._process.timeout_s = 1
    (tmp_path / camera).write_text(fault)
    note = wait_until(lambda: [note for note in live_rig.notes if f"{camera} is disconnected" in note])[0]
    assert cause in note
    (tmp_path / camera).unlink(missing_ok=True)
    wait_until(lambda: not live_rig.notes)
    reopened_us, frame_count = live_rig.get_time_us(), recorder.frame_count
    wait_until(lambda: (request := next(requests)).has_events and request.target_us > reopened_us + 300_000)
    wait_until(lambda: recorder.frame_count > frame_count + 5)
    live_rig.stop_recording()
    assert connection.info.controls["gain"].value == 3  # the camera's value, and not the requested one
    assert len(recorder.directories) == (2 if camera == "Events" else 1)
    assert all(len(open_recording(directory).read_timestamps_us()) for directory in recorder.directories)
    assert recorder.event_gap_us > 900_000 if camera == "Events" else recorder.dropped_frame_count > 45


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--event-camera", "tracker"], "no driver 'tracker'"),
        (["--event-camera", "dv:7777"], "dv:IP:PORT"),
        (["--event-camera", "faulty_cameras.Frames:."], "not an event camera"),
        (["--event-camera", "faulty_cameras.Events:.", "--event-set", "gain=99"], "from 1 to 8"),
        (["--event-camera", "faulty_cameras.Events:.", "--event-set", "bias=1"], "It has: gain"),
    ],
)
def test_record_rejects_invalid_cameras_and_settings(run_cli, tmp_path, argv, cause):
    assert cause in run_cli("record", "--out", tmp_path / "recording", *argv)
    assert not (tmp_path / "recording").exists()


def test_record_stores_both_streams_triggers_imu_and_rig(run_cli, specs, recording, tmp_path):
    directory = tmp_path / "recording"
    argv = "record", "--event-camera", specs[0], "--frame-camera", specs[1], "--out", directory, "--seconds", 1
    result = run_cli(*argv, "--rig", recording.with_suffix(".rig.toml"))
    source = assert_is_complete(directory, result["frames"])
    edge_times_us = source.read_trigger_edges()["t"]
    assert set(np.diff(edge_times_us)) == {20_000}
    imu = np.loadtxt(directory / "imu.csv", delimiter=",", skiprows=1)
    assert imu.tolist() == [[t_us, 0, 9.81, 0, 0.1, 0.2, 0.3] for t_us in edge_times_us]
    assert (source.rig.shutter.readout_us, source.is_damaged, list(source.notes)) == (26_000, False, [])
    assert (result["dropped_frames"], result["event_gaps"]) == (0, 0)
    assert "already exists" in run_cli(*argv)


def test_lost_events_and_frames_are_counted_and_stored(live_rig, tmp_path):
    recorder = live_rig.record(tmp_path / "recording")
    wait_until(lambda: recorder.frame_count > 5)
    for camera in ("Events", "Frames"):
        (tmp_path / camera).write_text("lose")
    wait_until(lambda: recorder.event_gap_count and recorder.dropped_frame_count and live_rig.get_event_gaps_us())
    live_rig.stop_recording()
    times_us = read_event_times_us(open_recording(tmp_path / "recording"))
    (index,) = np.flatnonzero(np.diff(times_us) > 20)
    manifest = json.loads((tmp_path / "recording/recording.json").read_text())
    assert (manifest["event_gaps_us"], manifest["dropped_frames"]) == ([times_us[index : index + 2].tolist()], 5)
    assert recorder.describe_losses() == [
        "The recording lacks 0.100 s of events, in 1 gap.",
        "The recording lacks 5 frames.",
    ]
    assert 100_020 in [end_us - start_us for start_us, end_us in live_rig.get_event_gaps_us()]
    assert set(np.diff(np.concatenate(list(live_rig.read_imu()))["t"])) >= {20_000}


def test_recording_keeps_the_events_that_a_stalled_parent_loses(live_rig, tmp_path, monkeypatch):
    recorder, resumed, push_events = live_rig.record(tmp_path / "recording"), threading.Event(), live_rig.push_events
    wait_until(lambda: recorder.frame_count > 5)
    monkeypatch.setattr(live_rig, "push_events", lambda *args, **kw: resumed.wait() and push_events(*args, **kw))
    path = tmp_path / "recording/events.raw"
    stalled_size = path.stat().st_size
    wait_until(lambda: path.stat().st_size > stalled_size + 500_000)  # about 2 s of events
    resumed.set()
    wait_until(live_rig.get_event_gaps_us)
    live_rig.stop_recording()
    assert live_rig.losses.event_gap_us > 100_000
    assert recorder.describe_losses() == []
    assert_is_complete(tmp_path / "recording", recorder.frame_count)


def test_recording_opens_after_sigkill(specs, tmp_path):
    argv = "record", "--event-camera", specs[0], "--frame-camera", specs[1], "--out", str(tmp_path / "recording")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-m", "unjello", *argv], env=environment, start_new_session=True) as process:
        try:
            wait_until((tmp_path / "recording/frames/000030.png").exists)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert_is_complete(tmp_path / "recording", 30)


@pytest.mark.parametrize("is_predicted", [True, False])
def test_full_disk_stops_the_recording_and_keeps_it(live_rig, tmp_path, monkeypatch, is_predicted):
    recorder = live_rig.record(tmp_path / "recording")
    wait_until(lambda: recorder.frame_count > 10)

    def write_partially(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        if is_predicted:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9))
        else:
            patch.setattr(Path, "write_bytes", write_partially)
        wait_until(lambda: not recorder.is_running)
        recorder.stop()
    assert ("disk is full" if is_predicted else "No space left") in recorder.error
    assert_is_complete(tmp_path / "recording", recorder.frame_count)
    assert next(live_rig.read_frames()).size == (64, 48)  # the cameras continue


def test_simulated_cameras_stream_with_their_stored_rig(demo_loop, private_data):
    cameras, stages = (f"simulated-events:{demo_loop}", f"simulated-frames:{demo_loop}"), set()
    with LiveRig.from_specs(*cameras, progress=lambda stage, fraction: stages.add(stage)) as source:
        source.store_rig(Rig(Shutter(28_000), -28_000))
        wait_until(lambda: source.frame_count > 15 and source.event_count)
        decoded = source._decoded_packets.get_items()[0]
        clip = source.get_recent_clip()
    assert f"Loading the driver of {cameras[0]}" in stages
    assert any(np.array_equal(packet, decoded) for packet in clip.read_events(decoded["t"][0]))  # decoded again
    assert not len(source.get_recent_clip().packets)
    assert set(np.diff(clip.read_trigger_edges()["t"])) >= {500}
    images = list(islice(unjello.stream(*cameras), 5))
    assert [(image.size, image.trusted.shape) for image in images] == [((320, 192), (192, 320))] * 5
    assert (np.diff([image.stamp_us for image in images]) > 0).all()
    (rig,) = map(load_rig, (private_data / "rigs").iterdir())
    assert (rig.shutter.readout_us, rig.offset_us) == (28_000, -28_000)
    with pytest.raises(UnjelloError, match="Cannot open"):
        next(unjello.stream(f"simulated-events:{private_data}/absent.npz"))


def test_own_driver_example_calibrates_and_streams(monkeypatch, capsys, private_data):
    """The printed PSNR depends on the arrival times, and so on the machine's load. The rig does not."""
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    runpy.run_path(str(EXAMPLES_DIRECTORY / "own_driver.py"), run_name="__main__")
    timestamps_us = [int(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert (len(timestamps_us), np.diff(timestamps_us).min() > 0) == (30, True)
    (rig,) = map(load_rig, (private_data / "rigs").iterdir())
    assert (rig.shutter.direction, rig.shutter.readout_us) == ("down", pytest.approx(25_000, rel=0.02))


def test_devices_lists_cameras_and_installation_hints(run_cli):
    result = run_cli("devices")
    assert {"spec": "simulated-events", "name": "Simulated event camera", "gives": "events", "problem": None} in (
        result["cameras"]
    )
    assert any("picamera2" in hint for hint in result["hints"])
    assert result["problems"] == []


def test_discovery_lists_each_driver_without_waiting_for_a_hung_one(monkeypatch):
    monkeypatch.setattr(discovery, "DISCOVERABLE_DRIVERS", ("faulty_cameras.Unresponsive", "simulated-events"))
    results = discovery.iterate_discovery()
    assert next(results).fraction_done == 0
    result = next(results)
    results.close()
    assert (len(result.cameras), result.pending_drivers, result.problems) == (2, ("faulty_cameras.Unresponsive",), ())
