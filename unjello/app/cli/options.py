"""Argument types and option groups that several commands share, and the objects that those groups describe."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, _MutuallyExclusiveGroup
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unjello.core.source import Source
    from unjello.drivers.cameras.live_rig import LiveRig


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_non_negative_float(text: str) -> float:
    try:
        if 0 <= float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a non-negative number below 1e9")


def parse_size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    return parse_positive_int(width), parse_positive_int(height)


def parse_setting(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip().lower(), value.strip()


def add_recording_options(parser: ArgumentParser, is_required: bool = True) -> None:
    """Add the arguments that `open_source` reads."""
    parser.add_argument(
        "recording", type=Path, nargs=None if is_required else "?", help="an event file, a bag, a directory or a video"
    )
    parser.add_argument(
        "--frames", type=Path, metavar="PATH", help="the video or image directory, if not found next to the events"
    )
    parser.add_argument(
        "--stamps", type=Path, metavar="FILE", help="the frames' timestamp file, if not found next to the frames"
    )
    parser.add_argument("--camera", metavar="NAME", help="part of a camera's name, for a file with several cameras")


def open_source(args: Namespace) -> "Source":
    from unjello.drivers.files.recording import open_recording

    return open_recording(args.recording, args.frames, args.stamps, args.camera)


def add_camera_options(parser: ArgumentParser) -> None:
    """Add the arguments that `open_live_rig` reads."""
    for kind in ("event", "frame"):
        parser.add_argument(f"--{kind}-camera", metavar="SPEC", help="as listed by `unjello devices`")
        parser.add_argument(
            f"--{kind}-set",
            dest=f"{kind}_settings",
            type=parse_setting,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help=f"a setting of the {kind} camera; may be repeated",
        )


def open_live_rig(args: Namespace) -> "LiveRig":
    from unjello.app.cli.console import show_progress
    from unjello.drivers.cameras.live_rig import LiveRig

    settings = dict(args.event_settings), dict(args.frame_settings)
    with show_progress() as progress:
        return LiveRig.from_specs(args.event_camera, args.frame_camera, *settings, progress)


def add_rig_options(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--rig",
        type=Path,
        metavar="FILE",
        help="a rig file or a Gyroflow profile (default: the recording's rig file, or automatic calibration)",
    )
    group.add_argument(
        "--readout-ms",
        type=float,
        metavar="X",
        help="top-to-bottom readout time, if frames and events share a pixel grid and a clock; 0 for a global shutter",
    )


def add_model_option(parser: ArgumentParser, default: str | None = "live") -> None:
    parser.add_argument(
        "--model", default=default, help="live (default), tma, jamnet, a profile's name, or a weights file"
    )


def add_device_option(parser: ArgumentParser, default: str | None = "auto") -> None:
    parser.add_argument("--device", default=default, help="auto (default), cpu, cuda, cuda:N or mps")


def add_next_frame_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-next-frame",
        dest="use_next_frame",
        action="store_false",
        help="do not wait for the next frame: one frame less latency, at lower quality",
    )


def add_target_option(parser: ArgumentParser | _MutuallyExclusiveGroup) -> None:
    parser.add_argument(
        "--at",
        type=float,
        default=0.5,
        metavar="S",
        help="the target time: 0 is the first row, 1 the last (default 0.5)",
    )


def add_schedule_options(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    add_target_option(group)
    group.add_argument("--fps", type=float, metavar="N", help="slow motion: N images per second of scene time")
    group.add_argument(
        "--times", type=Path, metavar="FILE", help="target times in frame-clock microseconds, one per line"
    )


def add_output_option(parser: ArgumentParser, metavar: str, description: str, is_required: bool = True) -> None:
    parser.add_argument("--out", type=Path, required=is_required, metavar=metavar, help=description)


def list_input_paths(args: Namespace, source: "Source | None" = None) -> list[Path]:
    """Return every path among the arguments except `out`, and the files of `source`."""
    paths = list(source.input_paths) if source else []
    for name, value in vars(args).items():
        for item in value if isinstance(value, list) else [value]:
            if item and name in ("model", "models", "start_from"):
                from unjello.model.backends.loading import resolve_weights_path

                paths.append(resolve_weights_path(item))
            elif isinstance(item, Path) and name != "out" and not (name == "recording" and item.is_dir()):
                paths.append(item)
    return paths


def add_overwrite_option(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace existing output")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
