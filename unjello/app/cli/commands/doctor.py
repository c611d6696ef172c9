"""The `doctor` command."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from unjello.app.cli import options
from unjello.app.cli.console import Report, show_progress
from unjello.core.errors import UnjelloError

if TYPE_CHECKING:
    from unjello.drivers.cameras.discovery import DiscoveryResult

_DEFAULT_REPORT_PATH = Path("unjello-doctor.json")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_camera_options(parser)
    parser.add_argument("--network", action="store_true", help="also search the network for cameras")
    description = f"the report, a .json file (default: a new {_DEFAULT_REPORT_PATH})"
    options.add_output_option(parser, "FILE", description, is_required=False)
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from tqdm import tqdm

    from unjello.core.files import check_output_file, find_unused_path, write_atomically
    from unjello.pipeline import doctor

    path = args.out or (_DEFAULT_REPORT_PATH if args.overwrite else find_unused_path(_DEFAULT_REPORT_PATH))
    check_output_file(path, args.overwrite, suffixes=(".json",))
    with ExitStack() as stack:
        progress = stack.enter_context(show_progress())
        source, devices, open_error, results = None, None, None, []
        if args.event_camera is None:
            devices = doctor.discover_devices(args.network, progress)
            _select_cameras(args, devices)
        try:
            source = args.event_camera and stack.enter_context(options.open_live_rig(args))
        except UnjelloError as error:
            open_error = str(error)
        if source:
            checks = doctor.run_checks(source, progress=progress)
        else:
            checks = doctor.iterate_setup_results(
                devices or doctor.discover_devices(args.network, progress), open_error
            )
        for result in checks:
            results.append(result)
            if not args.json:
                remedy = f"\n{'':9}Remedy: {result.remedy}" if result.remedy else ""
                tqdm.write(f"{result.status:8} {result.title}: {result.finding}{remedy}")
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(doctor.format_report(results, source), "utf-8")
    summary = {"failed_checks": sum(result.status == "failed" for result in results), "report": str(path)}
    return summary | {"checks": [asdict(result) for result in results]} if args.json else summary


def _select_cameras(args: Namespace, devices: "DiscoveryResult") -> None:
    """Fill in the cameras that were not given, if there is no choice."""
    cameras = [camera for camera in devices.cameras if not camera.spec.startswith("simulated-") and not camera.problem]
    event_cameras = [camera for camera in cameras if camera.streams != "frames"]
    if not event_cameras:
        return
    needs_frame_camera = args.frame_camera is None and event_cameras[0].streams != "both"
    frame_cameras = [camera for camera in cameras if camera.streams == "frames" and needs_frame_camera]
    if len(event_cameras) > 1 or len(frame_cameras) > 1:
        specs = ", ".join(camera.spec for camera in cameras)
        raise UnjelloError(f"There are several cameras: {specs}. Choose with --event-camera and --frame-camera.")
    args.event_camera = event_cameras[0].spec
    args.frame_camera = frame_cameras[0].spec if frame_cameras else args.frame_camera
