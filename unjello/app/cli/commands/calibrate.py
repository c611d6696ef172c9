"""The `calibrate` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from unjello.app.cli import options
from unjello.app.cli.console import Report, print_notes, show_progress
from unjello.core.files import check_output_file


def add_arguments(parser: ArgumentParser) -> None:
    options.add_recording_options(parser)
    options.add_output_option(parser, "FILE", "the rig file to write (.toml)")
    parser.add_argument("--readout-ms", type=float, metavar="X", help="a known top-to-bottom readout time")
    parser.add_argument(
        "--import",
        dest="imports",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a Kalibr, DV, ROS, OpenCV, homography or Gyroflow file; may be repeated",
    )
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.core.rig_file import get_rig_path, save_rig, serialize_rig
    from unjello.pipeline.source_calibration import calibrate_source, load_priors

    source = options.open_source(args)
    own_rig_path = source.path and get_rig_path(source.path)  # calibration does not read it, and may replace it
    input_paths = [path for path in options.list_input_paths(args, source) if path != own_rig_path]
    check_output_file(args.out, args.overwrite, input_paths + args.imports, (".toml",))
    priors, notes = load_priors(source, args.imports, args.readout_ms)
    print_notes(notes)
    with show_progress() as progress:
        result = calibrate_source(source, priors, progress)
    save_rig(result.rig, args.out)
    print_notes(source.notes)
    values = serialize_rig(result.rig)
    del values["version"]
    values["sensor"]["hot_pixels"] = len(values["sensor"]["hot_pixels"])
    values["event_corners"] = [list(corner) for corner in result.rig.get_alignment(source.event_size).corners]
    return values | {"score": round(result.score, 3), "out": str(args.out)}
