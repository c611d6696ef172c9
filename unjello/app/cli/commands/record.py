"""The `record` command."""

import signal
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from unjello.app.cli import options
from unjello.app.cli.console import Report, print_notes
from unjello.core.errors import UnjelloError

if TYPE_CHECKING:
    from unjello.drivers.cameras.live_rig import LiveRig
    from unjello.drivers.cameras.recorder import Recorder

_POLL_INTERVAL_S = 0.1


def add_arguments(parser: ArgumentParser) -> None:
    options.add_output_option(parser, "DIRECTORY", "a new directory")
    parser.add_argument(
        "--rig",
        type=Path,
        metavar="FILE",
        help="a rig file to store with the recording (default: these cameras' last calibration)",
    )
    options.add_camera_options(parser)
    parser.add_argument("--seconds", type=options.parse_non_negative_float, metavar="N", help="default: until Ctrl+C")
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.core.files import check_output_directory
    from unjello.core.rig_file import load_rig
    from unjello.drivers.files.recording import open_recording

    if args.event_camera is None:
        raise UnjelloError(
            "Give --event-camera, and --frame-camera unless it has frames too. `unjello devices` lists them."
        )
    check_output_directory(args.out, False, [args.rig])
    rig = args.rig and load_rig(args.rig)
    with options.open_live_rig(args) as source, _catch_stop_signals() as stop_requested:
        recorder = source.record(args.out, rig)
        first_event_count, first_gap_count = source.event_count, source.losses.event_gap_count
        _show_recording(source, recorder, args.seconds or inf, stop_requested)
        duration_s, event_count = recorder.elapsed_s, source.event_count - first_event_count
        source.stop_recording()
    directories = [str(directory) for directory in recorder.directories]
    print_notes(recorder.describe_losses())
    if recorder.error:
        raise UnjelloError(f"{recorder.error} The recording so far is kept in {', '.join(directories)}.")
    if source.losses.event_gap_count - first_gap_count > recorder.event_gap_count:  # the files have more than this saw
        event_count = sum(len(packet) for path in recorder.directories for packet in open_recording(path).read_events())
    return {
        "seconds": round(duration_s, 1),
        "frames": recorder.frame_count,
        "events": event_count,
        "dropped_frames": recorder.dropped_frame_count,
        "event_gaps": recorder.event_gap_count,
        "event_gap_seconds": recorder.event_gap_us / 1e6,
        "out": directories,
    }


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    stop_requested = threading.Event()
    signals = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous_handlers = {number: signal.signal(number, lambda *_: stop_requested.set()) for number in signals}
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _show_recording(source: "LiveRig", recorder: "Recorder", duration_s: float, stop: threading.Event) -> None:
    from tqdm import tqdm

    printed_notes = list[str]()
    with tqdm(desc="Recording; Ctrl+C stops", unit=" frames", leave=False, disable=None) as bar:
        while recorder.is_running and recorder.elapsed_s < duration_s and not stop.wait(_POLL_INTERVAL_S):
            bar.set_postfix_str(" ".join(recorder.describe_losses()), refresh=False)
            bar.update(recorder.frame_count - bar.n)
            notes = source.notes
            print_notes(note for note in notes if note not in printed_notes)
            printed_notes = notes
