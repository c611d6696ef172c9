import os
import signal
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from helpers import make_blank_frames

from unjello.app.cli.argument_parser import make_command_parser
from unjello.app.cli.console import replace_parameter_names, use_flag_names
from unjello.app.cli.main import main
from unjello.drivers.files.aedat4_writer import write_aedat4
from unjello.drivers.files.recording import open_recording


def read_frame_times_s(path):
    with av.open(path) as video:
        return [frame.time for frame in video.decode(video=0)]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_help_of_every_command_imports_no_heavy_library():
    code = """
import sys, unjello.app.cli.main
from unjello.app.cli.argument_parser import COMMAND_SUMMARIES, make_command_parser, make_main_parser
for parser in (make_main_parser(), *map(make_command_parser, COMMAND_SUMMARIES)):
    parser.format_help()
print(*{"torch", "PyQt6", "numpy", "cv2", "av", "platformdirs"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_mistyped_command_exits_with_status_2(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["corect"])
    assert "invalid choice" in capsys.readouterr().err


def test_parameter_names_become_the_running_commands_flags():
    message = "`readout_ms`, `fps=240`, `overwrite=True`, `times_us`, `use_next_frame=False`, `steps`, `unjello info`"
    with use_flag_names(make_command_parser("correct")):
        expected = "--readout-ms, --fps 240, --overwrite, --times, --no-next-frame, `steps`, `unjello info`"
        assert replace_parameter_names(message) == expected
    assert replace_parameter_names(message) == message


def test_bench_counts_the_selected_images(run_cli, recording):
    report = run_cli("bench", recording, "--start", 0.05)
    assert report["pictures"] == 3
    assert report["fps"] == pytest.approx(3 / report["seconds"], rel=0.2)


def test_recording_without_rig_is_calibrated_once_and_left_unchanged(run_cli, wired_recording, tmp_path, monkeypatch):
    original_paths = sorted(wired_recording.rglob("*"))
    (note,) = run_cli("correct", wired_recording / "recording", "--out", tmp_path)["notes"]
    assert note.endswith(": 1.")  # the dropped frame
    assert list_names(tmp_path) == [f"{index:06d}.png" for index in range(35)]
    actual, expected = (cv2.imread(directory / "000005.png") for directory in (tmp_path, wired_recording / "truth"))
    assert cv2.PSNR(actual, expected) > 28
    assert sorted(wired_recording.rglob("*")) == original_paths
    monkeypatch.setattr("unjello.pipeline.rig_resolution.calibrate_source", None)
    assert run_cli("bench", wired_recording / "recording", "--end", 0.05)["pictures"] == 2


def test_unknown_readout_is_an_error(run_cli, tmp_path):
    write_aedat4(tmp_path / "a.aedat4", (64, 48), (64, 48), make_blank_frames(range(0, 300_000, 30_000)))
    assert "--readout-ms" in run_cli("correct", tmp_path / "a.aedat4", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_video_plays_in_real_time_and_slow_motion_at_30_fps(run_cli, recording, tmp_path):
    run_cli("correct", recording, "--out", tmp_path / "a.mp4")
    assert read_frame_times_s(tmp_path / "a.mp4") == pytest.approx(np.arange(5) / 30, abs=1e-6)
    run_cli("correct", recording, "--fps", 100, "--out", tmp_path / "b.MKV")
    assert read_frame_times_s(tmp_path / "b.MKV") == pytest.approx(np.arange(14) / 30, abs=1e-3)


def test_images_are_numbered_in_the_order_of_the_times_file(run_cli, recording, ground_truths, tmp_path):
    times_us = [frame.stamp_us + 13_250 for frame in open_recording(recording).read_frames()]
    (times_path := tmp_path / "times.txt").write_text("".join(f"{times_us[index]}\n" for index in (3, 0, 3)))
    run_cli("correct", recording, "--times", times_path, "--out", tmp_path / "out")
    images = [cv2.imread(path) for path in sorted((tmp_path / "out").iterdir())]
    assert [np.argmax([cv2.PSNR(image, expected) for expected in ground_truths]) for image in images] == [3, 0, 3]
    assert "--times must increase" in run_cli("correct", recording, "--times", times_path, "--out", tmp_path / "a.mp4")


def test_start_and_end_split_a_recording_without_gap_or_overlap(run_cli, recording, tmp_path):
    times_us = []
    for name, argv in {"head": ["--end", 0.1], "tail": ["--start", 0.1]}.items():
        run_cli("correct", recording, "--out", tmp_path / name, "--with-stamps", *argv)
        times_us.append(np.loadtxt(tmp_path / name / "corrected_stamps.csv", int, delimiter=",", skiprows=1)[:, 1])
    expected_us = [frame.stamp_us + 13_250 for frame in open_recording(recording).read_frames()]
    assert [part.tolist() for part in times_us] == [expected_us[:3], expected_us[3:]]


def test_existing_output_survives_without_overwrite_and_after_a_failure(run_cli, recording, tmp_path):
    out, times_path = tmp_path / "out", tmp_path / "times.txt"
    out.mkdir()
    original_files = {"000000.png": "old", "000077.png": "old", "notes.txt": "unrelated"}
    for name, text in original_files.items():
        (out / name).write_text(text)
    times_path.write_text(f"{next(open_recording(recording).read_frames()).stamp_us}\n99999999999\n")
    assert "--overwrite" in run_cli("correct", recording, "--out", out)
    assert "after the last frame" in run_cli("correct", recording, "--times", times_path, "--out", out, "--overwrite")
    assert {path.name: path.read_text() for path in out.iterdir()} == original_files
    run_cli("correct", recording, "--out", out, "--overwrite")
    assert list_names(out) == [*(f"{index:06d}.png" for index in range(5)), "notes.txt"]


def test_overwrite_never_replaces_a_times_file_in_the_output_directory(run_cli, recording, tmp_path):
    run_cli("correct", recording, "--out", tmp_path, "--with-stamps", "--end", 0.05)
    times_path = tmp_path / "corrected_stamps.csv"
    times_path.write_text(times_path.read_text().rpartition(",")[2])
    assert "an input" in run_cli("correct", recording, "--out", tmp_path, "--times", times_path, "--overwrite")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_removes_partial_output(recording, tmp_path, monkeypatch, signal_number):
    def terminate(*_):
        assert list(tmp_path.glob(".unjello-*/000000.png"))
        os.kill(os.getpid(), signal_number)

    monkeypatch.setattr("unjello.pipeline.sinks.dataset.write_timestamps", terminate)
    original_handler = signal.signal(signal_number, signal.SIG_DFL)
    try:
        argv = ["correct", str(recording), "--end", "0.01", "--with-stamps", "--out", str(tmp_path / "out")]
        assert main(argv) == 128 + signal_number
    finally:
        assert signal.signal(signal_number, original_handler) == signal.SIG_DFL
    assert list_names(tmp_path) == []


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["--at", 2], "0 to 1"),
        (["--fps", 0], "--fps"),
        (["--readout-ms", -3], "readout"),
        (["--rig", "absent.toml"], "absent.toml"),
        (["--model", __file__], "weights file"),
        (["--out", "a.gif"], ".mp4"),
        (["--out", "a.bag"], ".mcap"),
        (["--out", "a.mp4", "--with-stamps"], "--with-stamps needs a PNG directory"),
        (["--out", "a.mcap", "--euroc"], "--euroc needs"),
        (["--out", "a.mp4", "--lossless"], ".mkv"),
        (["--lossless"], "--lossless needs a video"),
        (["--panes", "--undistort"], "mutually exclusive"),
        (["--undistort"], "--import"),
        (["--with-depth"], "stereo calibration"),
        (["--start", 1], "0 to 0.133 s"),
        (["--start", 0.1, "--end", 0.1], "--end must be after --start"),
        (["--out", "a.mp4", "--events-only", "--at", 0], "--at has no effect"),
    ],
)
def test_invalid_options_are_rejected_with_their_cause(
    run_cli, recording, tmp_path, monkeypatch, argv, expected_message
):
    monkeypatch.chdir(tmp_path)
    assert expected_message in run_cli("correct", recording, "--out", "out", *argv)
    assert list_names(tmp_path) == []


@pytest.mark.parametrize(
    "argv", [["--readout-ms", "0"], ["view", "--frames", "x"], ["a.raw", "--frame-set", "a=1"], ["demo", "--overwrite"]]
)
def test_window_options_without_effect_are_rejected(argv, capsys):
    assert main(argv) == 1
    assert "has no effect without" in capsys.readouterr().err


def test_truncated_recording_is_corrected_up_to_the_damage(run_cli, bare_recording, tmp_path):
    bare_recording.write_bytes(bare_recording.read_bytes()[: bare_recording.stat().st_size // 3])
    report = run_cli("correct", bare_recording, "--readout-ms", 26, "--out", tmp_path / "out")
    assert report["damaged"]
    assert 1 <= report["pictures"] == len(list(open_recording(bare_recording).read_frames())) < 5


def test_images_without_events_are_counted(run_cli, tmp_path):
    write_aedat4(path := tmp_path / "a.aedat4", (64, 48), (64, 48), make_blank_frames([0, 30_000]))
    assert run_cli("correct", path, "--readout-ms", 9, "--out", tmp_path / "out")["without_events"] == 2


def test_demo_without_display_writes_a_video_under_an_unused_name(demo_loop, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("unjello.app.cli.commands.view.has_display", lambda: False)
    monkeypatch.setattr("unjello.app.cli.commands.demo._VIDEO_FRAME_COUNT", 12)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unjello-demo.mp4").write_text("existing")
    assert main(["demo"]) == 0
    assert str(tmp_path / "unjello-demo-2.mp4") in capsys.readouterr().out
    assert len(read_frame_times_s(tmp_path / "unjello-demo-2.mp4")) == 12
    assert (tmp_path / "unjello-demo.mp4").read_text() == "existing"
