"""The `geometry` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from unjello.app.cli import options
from unjello.app.cli.console import Report
from unjello.core.files import check_output_file, write_atomically


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("rig", type=Path, metavar="RIG", help="a rig file with imported intrinsics")
    options.add_output_option(parser, "FILE", "the YAML file to write")
    parser.add_argument(
        "--format", choices=("kalibr", "ros"), default="kalibr", help="Kalibr's camchain (default) or ROS's camera_info"
    )
    parser.add_argument(
        "--undistort", action="store_true", help="describe the images that `correct --undistort` writes"
    )
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.calibration.camera_export import format_camchain, format_camera_info
    from unjello.core.rig_file import load_rig

    check_output_file(args.out, args.overwrite, [args.rig], (".yaml", ".yml"))
    rig = load_rig(args.rig)
    camera = rig.get_frame_intrinsics()
    if args.format == "kalibr":
        text = format_camchain(rig, args.undistort)
    else:
        text = format_camera_info(camera.get_pinhole() if args.undistort else camera)
    with write_atomically(args.out) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    return {"format": args.format, "out": str(args.out)}
