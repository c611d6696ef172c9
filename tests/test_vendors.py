"""Each driver against its vendor's emulator or server where there is one, and against a fake otherwise."""

import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import dv_processing as dv
import numpy as np
import pytest
from fakes.devices import FakeEvk4Library, FakeGenICamCamera, make_fake_video_capture
from helpers import make_random_events, wait_until

from unjello.core.errors import UnjelloError
from unjello.core.triggers import make_edges
from unjello.drivers.cameras import harvester, picamera, usb
from unjello.drivers.cameras.basler import BaslerCamera
from unjello.drivers.cameras.camera import MissingLibraryError
from unjello.drivers.cameras.harvester import HarvesterCamera
from unjello.drivers.cameras.inivation import UsbCamera
from unjello.drivers.cameras.live_rig import LiveRig
from unjello.drivers.cameras.metavision import MetavisionCamera
from unjello.drivers.cameras.neuromorphic import Evk4Camera
from unjello.drivers.cameras.picamera import PiCamera
from unjello.drivers.cameras.webcam import Webcam
from unjello.drivers.files.raw_decoder import RawDecoder
from unjello.drivers.files.raw_encoder import encode_evt2
from unjello.drivers.files.raw_header import RawHeader
from unjello.drivers.files.recording import open_recording

FAKES_DIRECTORY = Path(__file__).with_name("fakes")


@pytest.fixture
def system_python(tmp_path):
    """A Python that can import the fakes."""
    path = tmp_path / "python"
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{FAKES_DIRECTORY}" exec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get_values(camera):
    return {name: control.value for name, control in camera.controls().items()}


def write_files(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def write_usb_device(root, vendor_id, product_id):
    attributes = {"idVendor": vendor_id, "idProduct": product_id, "busnum": "2", "devnum": "7"}
    write_files(root, {f"sys/bus/usb/devices/2-1/{name}": text for name, text in attributes.items()})
    write_files(root, {"dev/bus/usb/002/007": ""})


def test_dv_streams_are_recorded_in_a_file_that_dv_opens(tmp_path):
    ports, stop_requested = (find_free_port(), find_free_port()), threading.Event()
    events = dv.io.NetworkWriter("127.0.0.1", ports[0], dv.io.Stream.EventStream(0, "events", "DVX_1", (64, 48)))
    frames = dv.io.NetworkWriter("127.0.0.1", ports[1], dv.io.Stream.FrameStream(0, "frames", "RGB_1", (32, 24)))

    def serve_streams():
        for index in count():
            store, start_us = dv.EventStore(), 1_798_000_000_000_000 + 10_000 * index
            for x in range(50):
                store.push_back(start_us + 200 * x, x, index % 48, x % 2 == 0)
            events.writeEvents(store)
            image = np.full((24, 32, 3), index % 48, np.uint8)
            frames.writeFrame(dv.Frame(start_us, 800, 0, 0, image, dv.FrameSource.SENSOR))
            if stop_requested.wait(0.01):
                return

    server = threading.Thread(target=serve_streams)
    server.start()
    try:
        with LiveRig.from_specs(*(f"dv:127.0.0.1:{port}" for port in ports)) as rig:
            assert (rig.name, rig.event_size, next(rig.read_frames()).exposure_us) == ("DVX_1 + RGB_1", (64, 48), 800)
            recorder = rig.record(tmp_path / "recording")
            wait_until(lambda: recorder.frame_count > 30)
    finally:
        stop_requested.set()
        server.join()
    dv_reader = dv.io.MonoCameraRecording(str(tmp_path / "recording/events.aedat4"))
    source = open_recording(tmp_path / "recording")
    times_us = np.concatenate([store.timestamps() for store in iter(dv_reader.getNextEventBatch, None)])
    assert set(np.diff(times_us)) == {200}
    assert np.concatenate([packet["t"] for packet in source.read_events()]).tolist() == times_us.tolist()
    assert times_us[0] - 500_000 < np.median(source.read_timestamps_us()) < times_us[-1] + 500_000


def open_fake_inivation_camera(monkeypatch, model):
    """The device has only the methods of dv-processing's class. A DAVIS starts with auto-exposure, which settles."""
    device = mock.create_autospec(getattr(dv.io.camera, model), instance=True)
    device.getCameraName.return_value, device.getEventResolution.return_value = model, (64, 48)
    device.isFrameStreamAvailable.return_value, device.getFrameResolution.return_value = model == "DAVIS", (64, 48)
    device.getNextEventBatch.return_value = device.getNextTriggerBatch.return_value = None
    device.getNextImuBatch.return_value = None
    if model == "DAVIS":
        image, indices = np.zeros((48, 64), np.uint8), count(1)
        device.getNextFrame.side_effect = lambda: dv.Frame(
            index := next(indices), min(500 * index, 9000), 0, 0, image, dv.FrameSource.SENSOR
        )
        device.getAutoExposure.return_value, device.getFrameInterval.return_value = True, timedelta(milliseconds=40)
    for name in ("AutoExposure", "ExposureDuration") if model == "DAVIS" else ("ContrastThresholdOn",):
        getter = getattr(device, f"get{name}")
        getattr(device, f"set{name}").side_effect = lambda value, getter=getter: getter.configure_mock(
            return_value=value
        )
    monkeypatch.setattr(dv.io.camera, "discover", lambda: [SimpleNamespace(serialNumber="7")])
    monkeypatch.setattr(dv.io.camera, "open", lambda descriptor: device)
    return UsbCamera("7"), device


@pytest.mark.parametrize("model", ["DVXplorer", "DVXplorerM", "DAVIS"])
def test_inivation_camera_gives_and_records_triggers_and_imu(monkeypatch, tmp_path, model):
    camera, device = open_fake_inivation_camera(monkeypatch, model)
    with pytest.raises(UnjelloError, match="no iniVation camera 8"):
        UsbCamera("8")
    device.getNextEventBatch.return_value = store = dv.EventStore()
    store.push_back(4, 1, 2, True)
    device.getNextTriggerBatch.return_value = [
        dv.Trigger(5, dv.TriggerType.EXTERNAL_SIGNAL_FALLING_EDGE),
        dv.Trigger(6, dv.TriggerType.APS_FRAME_START),
    ]
    device.getNextImuBatch.return_value = [dv.IMU(7, 20, 0, -1, 0.5, 180, 0, -90, 0, 0, 0)]  # in g and deg/s
    camera.set_recording_directory(str(tmp_path))
    batch = camera.poll()[0]
    camera.close()
    assert (batch.events.tolist(), batch.edges.tolist()) == ([(4, 1, 2, 1)], [(5, 0, 0)])
    for imu in (batch.imu, *open_recording(tmp_path / "events.aedat4").read_imu()):
        assert imu["t"].tolist() == [7]
        np.testing.assert_allclose(imu["acceleration"], [[0, -9.80665, 4.903325]])
        np.testing.assert_allclose(imu["angular_velocity"], [[np.pi, 0, -np.pi / 2]])
    assert len(dv.io.MonoCameraRecording(str(tmp_path / "events.aedat4")).getNextImuBatch()) == 1
    if model != "DVXplorerM":
        device.setDetectorRunning.assert_called_with(True)
    name = "exposure_us" if model == "DAVIS" else "on_threshold"
    camera.set(name, 5.0)
    assert get_values(camera)[name] == 5


def test_davis_exposure_is_locked_at_its_settled_value(monkeypatch):
    camera, _ = open_fake_inivation_camera(monkeypatch, "DAVIS")
    assert get_values(camera) == {"auto_exposure": "off", "exposure_us": 9000, "fps": 25}


def test_metavision_sdk_gives_the_camera_bytes_from_another_python(tmp_path, monkeypatch, system_python):
    header = RawHeader("EVT2", (1280, 720))
    events = make_random_events(np.random.default_rng(0), 50_000, header.size, 0, 10**6)
    sent, received = encode_evt2(events, make_edges([500], 1)), b""
    (tmp_path / "a.raw").write_bytes(header.to_bytes() + sent)
    monkeypatch.setenv("FAKE_METAVISION_RAW", str(tmp_path / "a.raw"))
    monkeypatch.setenv("UNJELLO_METAVISION_PYTHON", system_python)
    (discovered,) = MetavisionCamera.discover_cameras(network=False)
    camera = MetavisionCamera(discovered.spec.partition(":")[2])
    camera.set("bias_diff_on", 12.0)
    camera.set("rate_limit_mev", 5.0)
    assert get_values(camera) == {"bias_diff_on": 12, "rate_limit_mev": 5}
    while len(received) < len(sent):
        received += camera.read() or b""
    camera.close()
    assert (camera.name, camera.raw_header, received) == ("IMX636 0042", header, sent)


def test_metavision_sdk_that_is_absent_or_for_another_python_is_diagnosed(tmp_path, monkeypatch):
    with pytest.raises(MissingLibraryError, match=r"not installed.*\[evk4\]"):
        MetavisionCamera.discover_cameras(network=False)
    (tmp_path / "metavision_hal_internal.cpython-37m-x86_64-linux-gnu.so").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(UnjelloError, match=r"built for Python 3\.7"):
        MetavisionCamera.discover_cameras(network=False)


def install_fake_evk4(monkeypatch, error=None):
    library = pytest.importorskip("neuromorphic_drivers")
    fake = FakeEvk4Library(library.prophesee_evk4, error)
    monkeypatch.setattr(library, "open", fake.open)
    monkeypatch.setattr(library, "list_devices", None)  # it would search the network
    return fake


def test_evk4_is_reopened_to_apply_a_rate_limit_and_keeps_its_biases(monkeypatch):
    fake, camera = install_fake_evk4(monkeypatch), Evk4Camera("")
    camera.set("bias_diff_on", 9.0)
    assert (fake.biases.diff_on, camera.restart_count) == (9, 0)
    for _ in range(2):
        camera.set("rate_limit_mev", 20.0)
    assert fake.rate_limiter.maximum_events_per_period / fake.rate_limiter.reference_period_us == 20
    assert (fake.biases.diff_on, get_values(camera)["rate_limit_mev"], camera.restart_count) == (9, 20, 1)
    assert RawDecoder(camera.raw_header).decode(camera.read())[0].tolist() == [(4098, 4, 3, 1)]


def test_evk4_is_discovered_on_every_platform_without_the_network(monkeypatch, tmp_path):
    def discover_on(platform):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            return [(camera.spec, camera.problem) for camera in Evk4Camera.discover_cameras(network=False)]

    monkeypatch.setattr(usb, "ROOT", tmp_path)
    fake = install_fake_evk4(monkeypatch)
    assert discover_on("linux") == []
    write_usb_device(tmp_path, "31f7", "0004")
    assert discover_on("linux") == [("evk4", None)]
    assert discover_on("darwin") == discover_on("win32") == [("evk4:0042", None)]
    assert not fake.is_open
    install_fake_evk4(monkeypatch, "Operation not supported or unimplemented on this platform")
    assert "WinUSB" in discover_on("win32")[0][1]
    install_fake_evk4(monkeypatch, "no Prophesee EVK4 found")
    assert discover_on("darwin") == []
    with pytest.raises(MissingLibraryError, match="WinUSB"):
        discover_on("win32")


def test_basler_settings_formats_and_failed_grabs_on_its_emulator(tmp_path, monkeypatch):
    pytest.importorskip("pypylon")
    monkeypatch.setenv("PYLON_CAMEMU", "1")
    camera, image = BaslerCamera("emulator"), np.random.default_rng(0).integers(256, size=(48, 64), dtype=np.uint8)
    cv2.imwrite(str(tmp_path / "a.png"), image)
    camera._set_streaming(False)
    for feature, value in (("TestImageSelector", "Off"), ("ImageFileMode", "On"), ("ImageFilename", str(tmp_path))):
        camera._write_feature(feature, value)
    camera._set_streaming(True)
    for name, value in (("region", "0,0,64,48"), ("exposure_us", 2000.0), ("fps", 50.0), ("gain", 0.0)):
        camera.set(name, value)
    frame = wait_until(camera.read)
    np.testing.assert_array_equal(frame.image, image)
    assert (frame.exposure_us, camera.is_host_stamped) == (2000, True)
    for pixel_format, shape, white_level in (("Mono12", (48, 64), 4095), ("BayerRG8", (48, 64, 3), 255)):
        camera.set("pixel_format", pixel_format)
        frame = wait_until(camera.read)
        assert (frame.image.shape, frame.white_level) == (shape, white_level)
    camera._write_feature("ForceFailedBufferCount", 3)
    camera._camera.ForceFailedBuffer.Execute()
    wait_until(lambda: camera.read() and camera.failed_frame_count)
    camera.close()
    assert camera.failed_frame_count == 3


@pytest.fixture
def virtual_producer(monkeypatch):
    pytest.importorskip("harvesters")
    monkeypatch.setenv("GENICAM_GENTL64_PATH", str(Path(pytest.importorskip("genicam").__file__).parent))


def test_genicam_camera_on_the_virtual_producer_counts_incomplete_buffers(virtual_producer):
    camera = HarvesterCamera(HarvesterCamera.discover_cameras(network=False)[0].spec.partition(":")[2])
    camera.set("region", "0,0,128,104")
    frame = wait_until(camera.read)
    assert (frame.size, get_values(camera)["region"]) == ((128, 104), "0,0,128,104")
    with mock.patch("genicam.gentl.Buffer.is_complete", return_value=False):
        wait_until(lambda: camera.read() is None and camera.failed_frame_count)
    camera.close()


def test_mixed_genicam_producer_is_named_and_not_searched(virtual_producer, monkeypatch):
    monkeypatch.setattr(harvester, "_read_transport_type", lambda path: "Mixed")
    (placeholder,) = HarvesterCamera.discover_cameras(network=False)
    assert placeholder.spec == ""
    assert "viky.cti (Mixed) was not asked" in placeholder.problem
    with pytest.raises(UnjelloError, match="genicam:network/SERIAL"):
        HarvesterCamera("")


@pytest.mark.parametrize(("dtype", "channel_count"), [(np.uint8, 1), (np.uint8, 3), (np.uint16, 1)])
@pytest.mark.parametrize("padding_bytes", [0, 2, 6])
def test_genicam_row_padding_is_removed(dtype, channel_count, padding_bytes):
    image = np.arange(5 * 7 * channel_count, dtype=dtype).reshape(5, 7, channel_count)
    data = np.pad(image.reshape(5, -1).view(np.uint8), ((0, 0), (0, padding_bytes))).ravel().view(dtype)
    np.testing.assert_array_equal(harvester.remove_row_padding(data, 7, 5, channel_count, padding_bytes), image)


def test_genicam_trigger_source_is_written_while_trigger_mode_is_off():
    camera = FakeGenICamCamera(())
    camera.set("trigger", "Line1")
    assert (camera.values["TriggerSelector"], get_values(camera)["trigger"]) == ("FrameStart", "Line1")
    assert camera.values["ExposureAuto"] == "Off"
    with pytest.raises(UnjelloError, match="did not accept TriggerSource = Line1; it is Software"):
        FakeGenICamCamera((), ignored_feature="TriggerSource").set("trigger", "Line1")


def test_genicam_strobe_marks_the_exposure_start_and_is_never_the_flash_window():
    camera = FakeGenICamCamera(("Off", "FlashWindow", "Timer1Active", "ExposureActive"))
    camera.set("strobe", "Line3")
    assert [camera.values[f"Line{name}"] for name in ("Selector", "Mode", "Source")] == (
        ["Line3", "Output", "ExposureActive"]
    )
    camera = FakeGenICamCamera(("FlashWindow", "Timer1Active"))
    camera.set("strobe", "Line2")
    assert [camera.values[name] for name in ("LineSource", "TimerTriggerSource", "TimerDelay", "TimerDuration")] == (
        ["Timer1Active", "ExposureStart", 0, 500]
    )
    camera = FakeGenICamCamera(("FlashWindow",))
    with pytest.raises(UnjelloError, match="trigger=LINE"):
        camera.set("strobe", "Line2")
    assert get_values(camera)["strobe"] == "off"


def test_genicam_bayer_pattern_is_demosaiced_to_bgr():
    mosaic = np.tile(np.uint8([[200, 100], [100, 10]]), (4, 4))[..., None]
    assert FakeGenICamCamera(())._make_frame(mosaic, "BayerRG8", 5).image[3, 3].tolist() == [10, 100, 200]


@pytest.fixture
def picamera_fault(tmp_path, monkeypatch, system_python):
    (path := tmp_path / "fault").touch()
    monkeypatch.setenv("FAKE_PICAMERA_FAULT", str(path))
    monkeypatch.setenv("UNJELLO_PICAMERA_PYTHON", system_python)
    return path


def test_pi_camera_locks_exposure_keeps_its_crop_and_reports_a_stall(picamera_fault, monkeypatch, tmp_path):
    assert [camera.spec for camera in PiCamera.discover_cameras(False)] == ["pi:0"]  # and not the USB webcam
    camera = PiCamera("0")
    assert [camera.read().exposure_us for _ in range(10)][-1] == get_values(camera)["exposure_us"] == 7725
    for name, value in (("region", "8,8,2000,1000"), ("size", "640x360"), ("exposure_us", 1510.0), ("fps", 20.0)):
        camera.set(name, value)
    with pytest.raises(UnjelloError, match="Invalid camera configuration"):
        camera.set("size", "2x2")
    frame = camera.read()
    assert (frame.size, frame.image[0, 0].tolist()) == ((640, 360), [1, 2, 3])
    assert (frame.stamp_us, frame.exposure_us) == (8_998_500, 1500)
    assert get_values(camera) == {
        "exposure_us": 1500,
        "gain": 2,
        "fps": 20,
        "size": "640x360",
        "region": "8,8,2000,1000",
    }
    picamera_fault.write_text("stall")
    monkeypatch.setattr(picamera, "STALL_TIMEOUT_S", -1)
    monkeypatch.setattr(usb, "ROOT", tmp_path)
    with pytest.raises(UnjelloError, match="delivered no frame"):
        camera.read()
    write_files(tmp_path, {"sys/module/imx477/parameters/trigger_mode": "2\n"})
    assert camera.read() is None
    camera.close()


def test_picamera2_that_is_absent_or_broken_by_numpy_is_diagnosed(picamera_fault, monkeypatch):
    picamera_fault.write_text("numpy")
    with pytest.raises(UnjelloError, match="pip uninstall numpy"):
        PiCamera("")
    monkeypatch.delenv("UNJELLO_PICAMERA_PYTHON")
    with pytest.raises(MissingLibraryError, match="apt install python3-picamera2"):
        PiCamera("")


@pytest.mark.parametrize(
    ("backend", "automatic", "exposure", "expected_us"),
    [("V4L2", 3, 156, (15_600, 2000)), ("MSMF", 1, -6, (15_625, 1953)), ("AVFOUNDATION", None, None, (0, None))],
)
def test_webcam_is_locked_while_open_and_restored_on_close(monkeypatch, backend, automatic, exposure, expected_us):
    modes = {cv2.CAP_PROP_AUTO_EXPOSURE: automatic, cv2.CAP_PROP_AUTO_WB: 1, cv2.CAP_PROP_AUTOFOCUS: 1}
    modes = modes if automatic else {}
    properties = modes and modes | {cv2.CAP_PROP_EXPOSURE: exposure, cv2.CAP_PROP_FOCUS: 30}
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: make_fake_video_capture(backend, properties))
    camera = Webcam("2")
    assert (camera.read(), camera.failed_frame_count, camera.read().exposure_us) == (None, 1, expected_us[0])
    assert all(properties[mode] != value for mode, value in modes.items())
    assert properties.get(cv2.CAP_PROP_FOCUS, 30) == 30
    if "exposure_us" in camera.controls():
        camera.set("exposure_us", 2000.0)
    assert get_values(camera).get("exposure_us") == expected_us[1]
    with pytest.raises(UnjelloError, match="did not accept fps"):
        camera.set("fps", 60.0)
    camera.close()
    assert {mode: properties[mode] for mode in modes} == modes


def test_usb_camera_without_permission_or_in_use_is_diagnosed(tmp_path, monkeypatch):
    monkeypatch.setattr(usb, "ROOT", tmp_path)
    write_usb_device(tmp_path, "04b4", "00f5")
    write_files(tmp_path, {"proc/55/comm": "metavision_studio\n", "proc/55/fd/0": ""})
    (device,) = usb.list_usb_cameras()
    assert device.diagnose() is None
    (tmp_path / "proc/55/fd/3").symlink_to(device.node)
    assert "busy: metavision_studio (process 55)" in device.diagnose()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "udev/rules.d" in device.diagnose()


@pytest.mark.parametrize("script_name", ["picamera_script.py", "metavision_script.py"])
def test_vendor_script_exits_silently_when_the_reply_pipe_is_closed(script_name):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, Path(picamera.__file__).with_name(script_name), str(write_fd), "list"]
    result = subprocess.run(command, pass_fds=[write_fd], capture_output=True, text=True)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (0, "")
