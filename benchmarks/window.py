"""The window's start-up time, seek time and longest stall during each job. It needs a display and xdotool.

python benchmarks/window.py RECORDING    start-up, opening, seeking and exporting; the recording must have a rig
python benchmarks/window.py              the simulated cameras: calibrating, recording, adapting and loading a model
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from loads import show_window
from PyQt6.QtCore import QEventLoop, QTimer

from unjello.app.gui.launch import run_event_loop
from unjello.app.gui.recording_paths import RecordingPaths
from unjello.app.gui.window import Window

_COMMAND = [sys.executable, "-m", "unjello"]
_SEEK_COUNT = 20
_EXPORT_DURATION_US = 2_000_000
_ADAPT_TIME_LIMIT_S = 8


def measure_start_up() -> None:
    start_s = time.perf_counter()
    subprocess.run([*_COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    print(f"--help: {time.perf_counter() - start_s:.2f} s")
    start_s, program = time.perf_counter(), subprocess.Popen(_COMMAND)
    while subprocess.run(["xdotool", "search", "--onlyvisible", "--name", "^Unjello$"], capture_output=True).returncode:
        time.sleep(0.02)
    print(f"The window: {time.perf_counter() - start_s:.2f} s")
    program.terminate()
    program.wait()


def run_until(is_done: Callable[[], object], action: Callable[[], object] = lambda: None) -> tuple[float, float]:
    """Return the duration, and the longest interval between timer events, both in ms."""
    loop, timer, ticks_s = QEventLoop(), QTimer(), [time.perf_counter()]
    timer.timeout.connect(lambda: (ticks_s.append(time.perf_counter()), is_done() and loop.quit()))
    action()
    timer.start(4)
    loop.exec()
    return (ticks_s[-1] - ticks_s[0]) * 1e3, np.diff(ticks_s).max() * 1e3


def make_timeout(duration_s: float) -> Callable[[], bool]:
    end_s = time.perf_counter() + duration_s
    return lambda: time.perf_counter() > end_s


def measure_job(
    window: Window, name: str, action: Callable[[], object], is_done: Callable[[], object] = lambda: True
) -> None:
    session, frames = window.session, []
    connection = session.frame_ready.connect(lambda _: frames.append(None))
    duration_ms, stall_ms = run_until(lambda: session.job is None and is_done(), action)
    session.frame_ready.disconnect(connection)
    fps = len(frames) / duration_ms * 1e3
    print(f"{name}: {duration_ms / 1e3:.1f} s, longest stall {stall_ms:.0f} ms, {fps:.0f} frames/s", flush=True)


def measure_recording(window: Window, path: Path, readout_ms: float | None) -> None:
    session = window.session
    measure_job(
        window,
        "Open",
        lambda: window.open_recording(RecordingPaths(path), readout_ms=readout_ms),
        lambda: session.health.frame and session.health.frame.is_corrected,
    )
    session.set_playing(False)
    run_until(make_timeout(2))
    durations_ms = []
    for timestamp_us in np.random.default_rng(0).uniform(*session.span_us, _SEEK_COUNT):
        previous_frame = session.health.frame
        duration_ms, _ = run_until(
            lambda previous_frame=previous_frame: session.health.frame is not previous_frame,
            lambda timestamp_us=timestamp_us: session.player.transport.seek(timestamp_us),
        )
        durations_ms.append(duration_ms)
        run_until(make_timeout(0.2))
    print(f"Seek: median {np.median(durations_ms):.0f} ms, worst {max(durations_ms):.0f} ms")
    session.update_playback(out_us=session.span_us[0] + _EXPORT_DURATION_US)
    measure_job(window, "Export", lambda: (window.export_button.click(), window.export_dialog.export_button.click()))


def measure_cameras(window: Window) -> None:
    session, control, cameras = window.session, window.recording_control, ("simulated-events", "simulated-frames")
    measure_job(window, "Open cameras and calibrate", lambda: window.open_cameras(*cameras), lambda: session.rig)
    window.rig_panel.review.accept()
    measure_job(window, "Watch", lambda: None, make_timeout(4))
    measure_job(
        window, "Record", lambda: (control.button.click(), control.dialog.record_button.click()), make_timeout(3)
    )
    measure_job(window, "Stop recording", control.button.click, make_timeout(1))
    window.model_panel.time_limit_box.setValue(_ADAPT_TIME_LIMIT_S)
    measure_job(window, "Adapt", window.adapt_button.click)
    measure_job(window, "Load tma", lambda: session.load_model("tma", "auto"), make_timeout(6))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", nargs="?", type=Path)
    parser.add_argument("--readout-ms", type=float)
    args = parser.parse_args()
    application, window = show_window()

    def run_benchmark() -> None:
        if args.recording:
            measure_recording(window, args.recording, args.readout_ms)
        else:
            measure_cameras(window)
        window.close()

    if args.recording:
        window.hide()
        measure_start_up()
        window.show()
    QTimer.singleShot(1000, run_benchmark)
    run_event_loop(application)


if __name__ == "__main__":
    main()
