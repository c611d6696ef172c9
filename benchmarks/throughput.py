"""Measures recording and replay.

python benchmarks/throughput.py --record DIRECTORY    30 s of 20 million events/s and 640x360 frames (2.6 GB)
python benchmarks/throughput.py RECORDING...          reads every event, and nothing else
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from loads import make_heavy_loop

from unjello.core.alignment import Alignment
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.drivers.cameras.live_rig import LiveRig
from unjello.drivers.files.recording import open_recording
from unjello.drivers.simulated_rig import Loop

FRAME_SIZE = (640, 360)
PHASE_STEP_US = 100


def count_min_events(loop: Loop, duration_us: int) -> int:
    """Return the fewest events that `loop` has in any interval of `duration_us`."""
    cycle_count, remainder_us = divmod(duration_us, loop.length_us)
    totals = np.searchsorted(loop.events["t"], np.arange(0, loop.length_us, PHASE_STEP_US))
    totals, lag = np.r_[totals, totals + len(loop.events)], remainder_us // PHASE_STEP_US
    return cycle_count * len(loop.events) + (totals[lag:] - totals[: len(totals) - lag]).min()


def measure_recording(directory: Path, events_per_us: int = 20, duration_s: float = 30) -> None:
    loop = make_heavy_loop(events_per_us, FRAME_SIZE)
    rig = Rig(Shutter(loop.readout_us), -loop.readout_us, Alignment.from_equal_field_of_view(FRAME_SIZE, loop.size))
    with tempfile.TemporaryDirectory() as temporary_directory:
        loop.save(path := Path(temporary_directory) / "loop.npz")
        with LiveRig.from_specs(f"simulated-events:{path}", f"simulated-frames:{path}") as live_rig:
            time.sleep(3)
            recorder = live_rig.record(directory, rig)
            time.sleep(duration_s)
    source = open_recording(directory)
    counts, starts_us, ends_us = np.array([(len(p), p["t"][0], p["t"][-1]) for p in source.read_events()]).T
    duration_us, max_interval_us = ends_us[-1] - starts_us[0], np.diff(source.read_timestamps_us()).max()
    print(
        f"{duration_us / 1e6:.2f} s, {counts.sum()} events of at least {count_min_events(loop, duration_us)} sent, "
        f"{counts.sum() / duration_us:.1f} million/s, {recorder.event_gap_count} gaps"
    )
    print(f"{recorder.frame_count} frames, longest interval {max_interval_us / 1e3:.1f} ms, error: {recorder.error}")


def measure_replay(path: Path) -> None:
    rates = []
    for _ in range(4):
        start_s = time.perf_counter()
        event_count = sum(map(len, open_recording(path).read_events()))
        rates.append(event_count / (time.perf_counter() - start_s) / 1e6)
    print(f"{path.name}: {event_count} events, {np.median(rates[1:]):.0f} million/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path, nargs="*")
    parser.add_argument("--record", type=Path)
    args = parser.parse_args()
    if args.record:
        measure_recording(args.record)
    for recording in args.recordings:
        measure_replay(recording)
