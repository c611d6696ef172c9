import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from rigs import RecordingSpec, make_waved_scene, write_recording

from unjello.app.cli.main import main
from unjello.core.alignment import Alignment
from unjello.core.shutter import Shutter
from unjello.drivers.simulated_rig import get_demo_loop_path, load_loop
from unjello.model.backends.loading import load_backend
from unjello.pipeline.simulation import write_simulation
from unjello.simulator.event_camera import EventCamera
from unjello.simulator.frame_camera import FrameCamera

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def get_shared_directory(tmp_path_factory, worker_id):
    """Return a directory that `fill` has written. Parallel workers share it, because simulation is slow."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def get_directory(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                (root / name).mkdir()
                fill(root / name)
        return root / name

    return get_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(get_shared_directory):
    directory = get_shared_directory("cache", lambda _: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platformdirs.user_cache_path", lambda name: directory)
        yield directory


@pytest.fixture(autouse=True)
def private_data(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("data")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: directory)
    return directory


@pytest.fixture(autouse=True)
def restore_denormals():
    """Training flushes denormal numbers for the whole thread, and hypothesis cannot run that way."""
    yield
    torch.set_flush_denormal(False)


@pytest.fixture
def run_cli(capsys):
    def run_cli(*argv):
        """Return the JSON result, or the error message."""
        status = main([*map(str, argv), "--json"])
        out, err = capsys.readouterr()
        assert (status, bool(out)) in ((0, True), (1, False))
        return err if status else json.loads(out)

    return run_cli


@pytest.fixture(scope="session")
def demo_loop(get_shared_directory, private_cache):
    """The demo's loop, at a small size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unjello.drivers.simulated_rig._DEMO_SIZE", (320, 192))
        get_shared_directory("loop", lambda _: load_loop())
    return get_demo_loop_path()


@pytest.fixture(scope="session")
def wired_recording(get_shared_directory):
    """Two cameras on separate clocks, with a trigger line and a mirrored sensor. The first frame is lost."""
    event_camera = EventCamera((200, 140), Alignment(((325, -14), (-4, -17), (-8, 208), (322, 213)), (0.03, 0)))
    cameras = FrameCamera(Shutter(24_000, "up")), event_camera
    scene = make_waved_scene(np.random.default_rng(3), (320, 192))
    spec = RecordingSpec(scene, *cameras, seconds=1.2, pulse_edge="falling", lost_frames=(0, 9))
    return get_shared_directory("wired", lambda directory: write_recording(directory, spec))


@pytest.fixture(scope="session")
def recording(get_shared_directory):
    """Five frames of the demo scene, with a rig file and ground truth beside them."""
    directory = get_shared_directory(
        "simulated", lambda parent: write_simulation(parent / "demo.aedat4", (320, 192), Shutter(26_000), 5)
    )
    return directory / "demo.aedat4"


@pytest.fixture(scope="session")
def ground_truths(recording):
    return [cv2.imread(str(path)) for path in sorted(recording.with_name("demo-truth").iterdir())]


@pytest.fixture
def bare_recording(recording, tmp_path):
    """The same, with no rig file."""
    path = tmp_path / "Größe 1.AEDAT4"
    path.write_bytes(recording.read_bytes())
    return path


@pytest.fixture(scope="session")
def backend(private_cache):
    return load_backend("live", "cpu")


@pytest.fixture(scope="session")
def shared():
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "recordings").is_dir():
        pytest.skip("the real files in ../shared are not here")
    return directory


@pytest.fixture(scope="session")
def real_recordings(shared):
    return shared / "recordings"


@pytest.fixture(scope="session")
def odd_sensor_recording(get_shared_directory):
    """A slow sensor with unequal thresholds under smooth motion, where adaptation gains. It has a rig file."""
    size = 256, 160
    parameters = {
        "on_threshold": 0.55,
        "off_threshold": 0.25,
        "mismatch": 0.2,
        "cutoff_hz": 500,
        "refractory_period_us": 1000,
        "noise_hz": 5,
    }
    scene = make_waved_scene(np.random.default_rng(5), size, speed=1.4)

    def fill(directory):
        write_recording(
            directory, RecordingSpec(scene, FrameCamera(Shutter(26_000)), EventCamera(size, **parameters), seconds=0.79)
        )
        (directory / "rig.toml").rename(directory / "recording/rig.toml")

    return get_shared_directory("odd", fill)
