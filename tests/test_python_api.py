import pickle
import runpy
import shutil
import sys
import time
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest
from doc_examples import ROOT, read_code_blocks
from helpers import wait_until
from ros_latency import read_in_arrival_order

import unjello
from unjello.core.alignment import Alignment
from unjello.core.memory_source import MemorySource
from unjello.drivers.simulated_rig import SimulatedRig
from unjello.pipeline.scheduler import MAX_AGE_S

READOUT_US = 26_000  # of the `recording` fixture


@pytest.fixture(scope="module")
def results(recording):
    return list(unjello.correct(recording))


@pytest.fixture
def demo(demo_loop):
    return SimulatedRig()


def push_until(corrector, source, condition, frame_shift_us=0):
    """Replay `source` no faster than real time, and return the results."""
    results, start_s = [], time.monotonic()
    for packets, frame in read_in_arrival_order(source):
        for packet in packets:
            corrector.push_events(packet)
        corrector.push_frame(replace(frame, stamp_us=frame.stamp_us + frame_shift_us))
        time.sleep(max(start_s + corrector.counts.pushed / 30 - time.monotonic(), 0))
        results += iter(lambda: corrector.get_frame(0), None)
        if condition(results):
            return results
        assert time.monotonic() - start_s < 100, corrector.status


def test_every_exported_name_resolves():
    assert all(getattr(unjello, name).__name__ == name for name in unjello.__all__)


def test_result_has_source_frame_and_index(recording, results):
    frames = list(unjello.open_recording(recording).read_frames())
    assert [result.index for result in results] == list(range(5))
    for result, frame in zip(results, frames, strict=True):
        assert isinstance(result, unjello.Frame) and result.trusted is None
        assert np.array_equal(result.source_frame.image, frame.image)
        assert result.stamp_us == result.source_frame.stamp_us + (frame.exposure_us + READOUT_US) // 2
    assert (results[2].get_disparity(), results[2].get_depth_m()) == (None, None)
    assert np.array_equal(results[2].get_tensor(), results[2].image)
    restored = pickle.loads(pickle.dumps(results[2]))
    assert np.array_equal(restored.image, results[2].image) and restored.stamp_us == results[2].stamp_us


def test_correct_points_maps_keypoints_to_their_true_positions(results, ground_truths):
    result = results[2]
    source_gray, true_gray = result.source_frame.grey, cv2.cvtColor(ground_truths[2], cv2.COLOR_BGR2GRAY)
    points = cv2.goodFeaturesToTrack(source_gray, 150, 0.01, 6)
    expected, is_tracked, _ = cv2.calcOpticalFlowPyrLK(source_gray, true_gray, points, None, winSize=(11, 11))
    corrected = result.correct_points(points)
    before_px, after_px = (
        np.median(np.linalg.norm(p - expected, axis=-1)[is_tracked > 0]) for p in (points, corrected)
    )
    assert corrected.shape == points.shape and after_px < 0.3 * before_px
    flow_at_corrected = cv2.remap(result.get_flow(), corrected.reshape(-1, 1, 2), None, cv2.INTER_LINEAR)
    assert np.median(np.abs(corrected + flow_at_corrected.reshape(points.shape) - points)) < 0.02
    assert result.correct_points([]).size == 0
    with pytest.raises(unjello.UnjelloError, match=r"`points`.*\(4, 3\)"):
        result.correct_points(np.zeros((4, 3)))


def test_registered_events_undo_mirrored_sensor_and_clock_offset(recording):
    source = unjello.open_recording(recording)
    frames, events = list(source.read_frames()), np.concatenate(list(source.read_events()))
    right, bottom = np.subtract(source.event_size, 1).tolist()
    mirrored = unjello.make_events(events["t"] + 70_000, right - events["x"], events["y"], events["on"])
    rig = unjello.Rig(
        unjello.Shutter(READOUT_US), 70_000, Alignment(((right, 0), (0, 0), (0, bottom), (right, bottom)))
    )
    result = list(unjello.correct(MemorySource(frames, [mirrored], source.event_size), rig=rig))[2]
    start_us = frames[2].stamp_us
    is_during_frame = (events["t"] >= start_us) & (events["t"] < start_us + frames[2].exposure_us + READOUT_US)
    assert result.get_registered_events().tolist() == events[is_during_frame].tolist()
    assert len(result.get_registered_events(start_us, start_us)) == 0


def test_rig_object_round_trips_and_is_not_overwritten(recording, results, tmp_path):
    rig, path = unjello.open_recording(recording).rig, tmp_path / "rig.toml"
    unjello.save_rig(rig, path)
    assert unjello.load_rig(str(path)) == rig == results[0].rig
    with pytest.raises(unjello.UnjelloError, match="`overwrite=True`"):
        unjello.save_rig(rig, path)


def test_calibrate_returns_rig_with_true_readout(wired_recording):
    rig = unjello.calibrate(str(wired_recording / "recording"))
    assert (rig.shutter.direction, rig.shutter.readout_us) == ("up", pytest.approx(24_000, rel=0.03))


def test_adapt_guards_output_and_writes_usable_weights(odd_sensor_recording, tmp_path):
    recording, path = odd_sensor_recording / "recording", tmp_path / "adapted.safetensors"
    result = unjello.adapt(recording, path, seconds=0)
    assert result.after_db >= result.before_db > 15
    assert next(unjello.correct(recording, model=path)).size == (256, 160)
    with pytest.raises(unjello.UnjelloError, match="`overwrite=True`"):
        unjello.adapt(recording, path)


def test_get_info_equals_info_command(recording, run_cli):
    assert (
        unjello.get_info(recording) == unjello.get_info(unjello.open_recording(recording)) == run_cli("info", recording)
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"fps": 60, "times_us": [1]}, "`fps` and `times_us`"),
        ({"rig": "rig.toml", "readout_ms": 5}, "`readout_ms`"),
        ({"camera": "left"}, "`camera` to open_recording"),
    ],
)
def test_errors_name_python_parameters(recording, arguments, expected):
    with pytest.raises(unjello.UnjelloError, match=expected) as error:
        unjello.correct(unjello.open_recording(recording), **arguments)
    assert "--" not in str(error.value)


def test_correct_applies_thread_settings_only_while_running(recording):
    host_settings = cv2.getNumThreads(), sys.getswitchinterval()
    frames = unjello.correct(recording)
    next(frames)
    assert (cv2.getNumThreads(), sys.getswitchinterval() < 0.001) == (1, True)
    frames.close()
    assert (cv2.getNumThreads(), sys.getswitchinterval()) == host_settings


@pytest.mark.parametrize("offset_us", [0, -3_600_000_000])
def test_corrector_matches_offline_correction_on_callers_clock(demo, offset_us):
    rig = replace(demo.rig, offset_us=offset_us)
    with unjello.Corrector(demo.event_size, rig=rig, trusted=True) as corrector:
        results = push_until(corrector, demo, lambda results: len(results) >= 8, -offset_us)
        corrector.finish()
        results += corrector
        counts = corrector.counts
    assert (counts.uncalibrated, counts.delivered, counts.pushed) == (0, len(results), len(results) + counts.dropped)
    frames = list(islice(demo.read_frames(), counts.pushed))
    assert [r.stamp_us for r in results] == [frames[r.index].stamp_us + 14_250 - offset_us for r in results]
    result = results[6]
    expected = next(islice(unjello.correct(demo), result.index % 30 + 30 * (result.index % 30 < 3), None)).image
    assert cv2.PSNR(result.image, expected) > cv2.PSNR(result.source_frame.image, expected) + 5
    assert result.trusted.mean() > 0.5


def test_corrector_bounds_its_queues_and_counts_every_drop(demo):
    with unjello.Corrector(demo.event_size, readout_ms=28, queue_size=2) as corrector:
        for packets, frame in islice(read_in_arrival_order(demo), 40):
            corrector.push_events(np.concatenate(packets))
            corrector.push_frame(frame)
        corrector.push_events(unjello.make_events(packets[-1]["t"][-1:], [5000], [0], [1]))
        corrector.finish()
        wait_until(lambda: corrector.counts.dropped >= 38)
        delivered_count, counts = len(list(corrector)), corrector.counts
        with pytest.raises(unjello.UnjelloError, match="finished"):
            corrector.push_frame(frame)
    assert delivered_count <= 2 and (counts.pushed, counts.dropped, counts.invalid_events) == (
        40,
        40 - delivered_count,
        1,
    )


def test_corrector_calibrates_itself_and_counts_earlier_frames(demo):
    with unjello.Corrector(demo.event_size) as corrector:
        assert corrector.rig is None
        (result, *_) = push_until(corrector, demo, bool, frame_shift_us=7000)
        assert 30 < corrector.counts.uncalibrated <= result.index
    assert corrector.rig.shutter.readout_us == pytest.approx(28_000, rel=0.03)
    assert corrector.rig.offset_us == pytest.approx(-7000, abs=1000)


def test_corrector_rejects_bad_input_by_parameter_name():
    image, events = np.zeros((48, 64), np.uint8), np.zeros(1, [("x", "u2"), ("y", "u2"), ("p", "i2"), ("t", "i8")])
    with pytest.raises(unjello.UnjelloError, match="`event_size`"):
        unjello.Corrector(640)
    with pytest.raises(unjello.UnjelloError, match=r"missing\.toml"):
        unjello.Corrector((64, 48), rig="missing.toml")
    with unjello.Corrector((64, 48), readout_ms=10) as corrector:
        corrector.push_events(events)
        for push, arguments, expected in (
            (corrector.push_events, [np.zeros((5, 4))], "`events`"),
            (corrector.push_triggers, [[1, 2]], "`edges`"),
            (corrector.push_frame, [image.astype(float), 0], "`image`"),
            (corrector.push_frame, [image], "`stamp_us`"),
            (corrector.push_frame, [image, 0, -1], "`exposure_us`"),
            (corrector.push_frame, [image, 10**15], "`two_clocks=True`"),
        ):
            with pytest.raises(unjello.UnjelloError, match=expected):
                push(*arguments)
        corrector.push_frame(np.zeros((20, 20), np.uint8), 0)
        corrector.finish()
        with pytest.raises(unjello.UnjelloError, match="20x20"):
            corrector.get_frame()


def test_corrector_that_is_finished_before_calibration_says_so():
    with unjello.Corrector((64, 48)) as corrector:
        corrector.finish()
        with pytest.raises(unjello.UnjelloError, match="before the rig was calibrated"):
            list(corrector)


def test_manual_examples_run(recording, demo, tmp_path, monkeypatch):
    shutil.copy(recording, tmp_path / "run.aedat4")
    shutil.copy(recording.with_suffix(".rig.toml"), tmp_path / "run.rig.toml")
    monkeypatch.chdir(tmp_path)
    timestamps_us = []

    def read_cameras():
        for packets, frame in islice(read_in_arrival_order(demo), 2000):
            if len(timestamps_us) >= 8:
                return
            time.sleep(1 / 30)
            yield np.concatenate(packets), frame.image, frame.stamp_us

    names = {"unjello": unjello, "cv2": cv2, "event_size": demo.event_size, "read_cameras": read_cameras}
    for block in read_code_blocks("python.md", "python"):
        exec(block, names | {"track": lambda timestamp_us, *_: timestamps_us.append(timestamp_us)})
    assert len(timestamps_us) >= 8


def test_opencv_example_calibrates_live_rig_and_stream_is_never_stale(demo_loop, private_data, monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.argv", ["opencv_loop.py", *(f"simulated-{kind}:{demo_loop}" for kind in ("events", "frames"))]
    )
    runpy.run_path(ROOT / "examples/opencv_loop.py")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 60 and min(int(line.split()[1]) for line in lines) > 20
    (rig,) = map(unjello.load_rig, (private_data / "rigs").iterdir())
    assert rig.shutter.readout_us == pytest.approx(28_000, rel=0.02)
    assert (rig.clock.pulse_edge, rig.clock.epoch_us) == ("rising", None)

    frames = unjello.stream(*sys.argv[1:])
    first = next(frames)
    time.sleep(MAX_AGE_S + 1)
    second = next(frames)
    frames.close()
    assert second.stamp_us - first.stamp_us > 500_000 and second.index - first.index > 15
