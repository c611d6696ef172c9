"""The `view` command."""

import os
import sys
from argparse import ArgumentParser, Namespace

from unjello.app.cli import options
from unjello.app.cli.console import Report
from unjello.core.errors import UnjelloError


def add_arguments(parser: ArgumentParser) -> None:
    options.add_recording_options(parser, is_required=False)
    options.add_rig_options(parser)
    options.add_camera_options(parser)
    options.add_model_option(parser, default=None)
    options.add_next_frame_option(parser)
    options.add_device_option(parser, default=None)


def run_command(args: Namespace) -> Report:
    if args.recording and args.event_camera:
        raise UnjelloError("A recording and `event_camera` are mutually exclusive.")
    for names, requirement, is_met in (
        (("frames", "stamps", "camera"), "a recording", args.recording),
        (("frame_camera", "event_settings", "frame_settings"), "`event_camera`", args.event_camera),
        (("rig", "readout_ms"), "a recording or `event_camera`", args.recording or args.event_camera),
    ):
        for name in names:
            if getattr(args, name) not in (None, []) and not is_met:
                raise UnjelloError(f"`{name}` has no effect without {requirement}.")
    return open_window(args)


def open_window(args: Namespace) -> Report:
    if not has_display():
        raise UnjelloError(
            "There is no display to open a window on. `unjello correct` and `unjello demo` work without one."
        )
    from unjello.app.gui.launch import run_window

    run_window(args)
    return {}


def has_display() -> bool:
    return sys.platform != "linux" or any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    )
