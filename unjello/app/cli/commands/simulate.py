"""The `simulate` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from unjello.app.cli import options
from unjello.app.cli.console import Report, show_progress


def add_arguments(parser: ArgumentParser) -> None:
    options.add_output_option(parser, "FILE", "the .aedat4 file to write")
    options.add_device_option(parser)
    parser.add_argument(
        "--seed", type=options.parse_positive_int, metavar="N", help="a random scene and sensor instead of the demo's"
    )
    parser.add_argument(
        "--frames", type=options.parse_positive_int, default=15, metavar="N", help="at 30 frames/s (default 15)"
    )
    parser.add_argument("--size", type=options.parse_size, default=(640, 360), metavar="WxH", help="default 640x360")
    parser.add_argument("--readout-ms", type=float, default=26, metavar="X", help="default 26")
    parser.add_argument("--direction", default="down", help="down (default), up, left or right")
    parser.add_argument("--photos", type=Path, metavar="DIRECTORY", help="photographs to texture random scenes with")
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.core.shutter import Shutter
    from unjello.model.backends.loading import resolve_device
    from unjello.pipeline.simulation import write_simulation

    shutter, device = Shutter(args.readout_ms * 1e3, args.direction.lower()), resolve_device(args.device)
    with show_progress() as progress:
        paths = write_simulation(
            args.out, args.size, shutter, args.frames, args.seed, args.photos, device, args.overwrite, progress
        )
    return dict(zip(("recording", "rig", "truth"), map(str, paths), strict=True))
