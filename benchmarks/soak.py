"""Corrects the simulated cameras on a busy machine, and reports sync, losses, latency and memory over time. Linux only.

python benchmarks/soak.py --seconds 600 --load 8
python benchmarks/soak.py --seconds 30 --load 8 --record    also checks a recording's gaps (70 MB/s of temporary files)
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from unjello.core.rig import ClockModel, Rig
from unjello.core.shutter import Shutter
from unjello.drivers.cameras.live_rig import LiveRig
from unjello.drivers.cameras.recorder import Recorder
from unjello.drivers.files.recording import open_recording
from unjello.drivers.simulated_rig import Loop, get_demo_loop_path, load_loop
from unjello.model.backends.loading import load_backend
from unjello.model.result import CorrectionResult
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.correction import start_correction
from unjello.pipeline.scheduler import get_capture_time_s

MAX_SYNC_ERROR_US = 2000  # the reference is the host clock, which the event clock follows to within the transfer time
SPIN_S = 1.0
SPINNER = f"import time\nend = time.monotonic() + {SPIN_S}\nwhile time.monotonic() < end: pass"


def count_runnable_threads() -> int:
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1  # without the caller


@contextmanager
def generate_load(level: float) -> Iterator[None]:
    """Keep about `level` threads runnable, counting those of other programs. Each spinner exits after `SPIN_S`."""
    stop_requested = threading.Event()

    def run_spinners() -> None:
        spinner_count = 0.0
        while not stop_requested.is_set():
            spinners = [subprocess.Popen([sys.executable, "-S", "-c", SPINNER]) for _ in range(round(spinner_count))]
            samples = [count_runnable_threads() for _ in range(10) if not stop_requested.wait(SPIN_S / 10)]
            spinner_count = min(max(spinner_count + (level - np.mean(samples or [level])) * 0.7, 0), level)
            for spinner in spinners:
                spinner.wait()

    thread = threading.Thread(target=run_spinners)
    thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        thread.join()


def measure_memory_mb() -> tuple[float, float]:
    """Return the proportional and the resident set size, summed over this process and its drivers."""
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    sizes_kb = {"Pss:": 0, "Rss:": 0}
    for pid in ("self", *children):
        with suppress(OSError):  # a spinner that has just exited
            if pid == "self" or b"cameras.host" in Path(f"/proc/{pid}/cmdline").read_bytes():
                for key, value, *_ in map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()):
                    sizes_kb |= {key: sizes_kb[key] + int(value)} if key in sizes_kb else {}
    return sizes_kb["Pss:"] / 1024, sizes_kb["Rss:"] / 1024


def compute_sync_error_us(loop: Loop, source: LiveRig, result: CorrectionResult) -> int:
    """The scene runs on the host clock, and a frame's pixels give its true time within the loop."""
    frame = result.request.frame
    index = int((loop.images[:, ::16, ::16] != frame.image[::16, ::16]).sum((1, 2, 3)).argmin())
    error_us = frame.stamp_us + result.request.rig.offset_us + source.get_clock_drift_us() - loop.timestamps_us[index]
    return (error_us + loop.length_us // 2) % loop.length_us - loop.length_us // 2


def print_recording_check(recorder: Recorder) -> None:
    """Compare the gaps that the recording declares with the silences in its events."""
    silence_us, event_count = 0, 0
    for source in map(open_recording, recorder.directories):
        last_us = []
        for packet in source.read_events():
            intervals_us = np.diff(np.r_[last_us, packet["t"]])
            silence_us, last_us = silence_us + intervals_us[intervals_us > 4096].sum(), packet["t"][-1:]
            event_count += len(packet)
    print(
        f"recording: {recorder.frame_count} frames, {recorder.dropped_frame_count} dropped; {event_count} events, "
        f"{recorder.event_gap_us / 1e6:.3f} s of gaps declared, {silence_us / 1e6:.3f} s found; error: {recorder.error}"
    )


def run_soak(source: LiveRig, loop: Loop, duration_s: float, interval_s: float) -> None:
    rig, report = Rig(Shutter(loop.readout_us), -loop.readout_us, clock=ClockModel(pulse_edge="rising")), SyncReport()

    def measure(result: CorrectionResult) -> tuple[float | None, int]:
        _ = result.output
        return get_capture_time_s(source, result.request), compute_sync_error_us(loop, source, result)

    print("time_s  load images in_sync matched/frames slips dropped lost gaps gap_s median_ms p99_ms pss_mb rss_mb")
    with start_correction(source, rig, load_backend("live", "cpu"), measure, report=report) as scheduler:
        start_s = time.monotonic()
        for end_s in start_s + np.arange(1, round(duration_s / interval_s) + 1) * interval_s:
            latencies_ms, in_sync_count, loads = [], 0, []
            while time.monotonic() < end_s:
                if output := scheduler.get_output(0.2):
                    latencies_ms.append((time.perf_counter() - output[0]) * 1e3)
                    in_sync_count += abs(output[1]) < MAX_SYNC_ERROR_US
                loads.append(count_runnable_threads())
            median_ms, p99_ms = np.percentile(latencies_ms or [np.nan], [50, 99])
            losses, (pss_mb, rss_mb) = source.losses, measure_memory_mb()
            print(
                f"{end_s - start_s:6.0f} {np.mean(loads):5.1f} {len(latencies_ms):6} {in_sync_count:7} "
                f"{report.matched_count:7}/{report.frame_count:<6} {report.slip_count:5} "
                f"{scheduler.counts.dropped + source.skipped_frames:7} {losses.frame_count:4} "
                f"{losses.event_gap_count:4} {losses.event_gap_us / 1e6:5.2f} {median_ms:9.0f} {p99_ms:6.0f} "
                f"{pss_mb:6.0f} {rss_mb:6.0f}",
                flush=True,
            )
    print(
        f"Load, images, in_sync and latency are per interval; other counts are totals; {os.process_cpu_count()} cores"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--load", type=float, default=0, help="the number of runnable threads to top up to")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    demo_loop, specs = (
        load_loop(with_events=False),
        [f"simulated-{kind}:{get_demo_loop_path()}" for kind in ("events", "frames")],
    )
    with tempfile.TemporaryDirectory() as directory:
        with generate_load(args.load), LiveRig(specs) as live_rig:
            if args.record:
                live_rig.record(Path(directory, "recording"))
            run_soak(live_rig, demo_loop, args.seconds, max(args.seconds / 20, 5))
        if live_rig.recorder is not None:
            print_recording_check(live_rig.recorder)
