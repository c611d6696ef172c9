"""Plays a live source in the real window, and reports its frame rate, drops, latency and memory.

python benchmarks/live.py            the demo's rig: 640x360 at 30 frames/s
python benchmarks/live.py --heavy    1920x1080 frames, and a 1280x720 sensor at 50 million events/s
python benchmarks/live.py --cameras  the simulated cameras in their child processes: the window, then unjello.stream

Without a display, run it under xvfb-run.
"""

import argparse
import json
import resource
import time
from collections import Counter
from contextlib import closing

import numpy as np
from loads import make_heavy_loop, show_window
from PyQt6.QtCore import QEvent, QTimer

import unjello
from unjello.app.gui.launch import run_event_loop
from unjello.core.alignment import Alignment
from unjello.core.rig import Rig
from unjello.drivers.simulated_rig import SimulatedRig
from unjello.pipeline.player import DisplayFrame

_SETTLING_S = 4  # load control takes a few steps
_CAMERAS = "simulated-events", "simulated-frames"
_HEAVY_FRAME_SIZE = 1920, 1080


class HeavyRig(SimulatedRig):
    def __init__(self) -> None:
        self.loop = make_heavy_loop(50, _HEAVY_FRAME_SIZE)
        self.event_size = self.loop.size

    @property
    def rig(self) -> Rig:
        return Rig(
            super().rig.shutter, alignment=Alignment.from_equal_field_of_view(_HEAVY_FRAME_SIZE, self.event_size)
        )


def compute_percentiles_ms(durations_s: np.ndarray) -> dict[str, float]:
    return {name: round(np.percentile(durations_s, rank) * 1e3, 1) for name, rank in (("median", 50), ("p99", 99))}


def compute_fps(times_s: np.ndarray) -> float:
    return round((len(times_s) - 1) / np.ptp(times_s), 1)


def measure_window(args: argparse.Namespace) -> dict[str, object]:
    application, window = show_window(args.use_next_frame)
    if args.cameras:
        window.open_cameras(*_CAMERAS)
    else:
        window.open_source(lambda _: HeavyRig() if args.heavy else SimulatedRig())
    session, samples, drop_counts, resolutions, peak_mb_by_minute = window.session, [], [], Counter(), {}
    start_s = time.perf_counter()

    def record_frame(frame: DisplayFrame) -> None:
        nonlocal start_s
        application.sendPostedEvents(None, QEvent.Type.UpdateRequest)  # paints the frame
        now_s, source = time.perf_counter(), session.source
        if not (frame.is_corrected and session.health.frame):
            start_s = now_s
        elif window.rig_panel.review and window.rig_panel.review.isVisible():
            window.rig_panel.review.accept()
        elif now_s - start_s >= _SETTLING_S:
            latency_s = now_s - frame.arrival_time_s
            age_s = latency_s + frame.data_delay_s
            if source.is_live:
                age_s = (source.get_time_us() - frame.request.event_target_us) / 1e6
            samples.append((now_s, latency_s, age_s))
            drop_counts.append(session.player.counts.dropped + source.skipped_frames)
            resolutions["{}x{}, 1 event in {}".format(*frame.request.frame.size, frame.subsample_stride**2)] += 1
            peak_mb_by_minute[(now_s - samples[0][0]) // 60] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            if len(samples) == 1:
                QTimer.singleShot(args.seconds * 1000, window.close)

    session.frame_ready.connect(record_frame)
    session.failed.connect(lambda error: (print(error), window.close()))
    run_event_loop(application)
    times_s, latencies_s, ages_s = np.array(samples).T
    return {
        "fps": compute_fps(times_s),
        "dropped": drop_counts[-1] - drop_counts[0],
        "dropped_while_settling": drop_counts[0],
        "from_last_data_ms": compute_percentiles_ms(latencies_s),
        "from_mid_exposure_ms": compute_percentiles_ms(ages_s),
        "frames_by_resolution": dict(resolutions.most_common()),
        "peak_mb_by_minute": [*peak_mb_by_minute.values()],
    }


def measure_stream(args: argparse.Namespace) -> dict[str, object]:
    """It uses the calibration that the window stored."""
    samples = []
    with closing(unjello.stream(*_CAMERAS, use_next_frame=args.use_next_frame)) as frames:
        for frame in frames:
            samples.append((time.monotonic(), time.monotonic() - frame.stamp_us / 1e6))
            if samples[-1][0] - samples[0][0] > _SETTLING_S + args.seconds:
                break
    times_s, ages_s = np.array([sample for sample in samples if sample[0] - samples[0][0] > _SETTLING_S]).T
    return {"fps": compute_fps(times_s), "from_mid_exposure_ms": compute_percentiles_ms(ages_s)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--heavy", action="store_true")
    parser.add_argument("--cameras", action="store_true")
    parser.add_argument("--no-next-frame", dest="use_next_frame", action="store_false")
    parser.add_argument("--seconds", type=int, default=12)
    args = parser.parse_args()
    print("window:", json.dumps(measure_window(args)), flush=True)
    if args.cameras:
        print("stream:", json.dumps(measure_stream(args)))


if __name__ == "__main__":
    main()
