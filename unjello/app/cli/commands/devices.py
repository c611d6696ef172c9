"""The `devices` command."""

from argparse import ArgumentParser, Namespace

from unjello.app.cli import options
from unjello.app.cli.console import Report, replace_parameter_names, show_progress

_SPEC_WIDTH = 18


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--network", action="store_true", help="also search the network")
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from tqdm import tqdm

    from unjello.drivers.cameras.discovery import iterate_discovery

    listed_specs = set[str]()
    with show_progress() as progress:
        for result in iterate_discovery(args.network):
            progress("Asking the camera drivers", result.fraction_done)
            for camera in result.cameras:
                if not args.json and camera.spec not in listed_specs:
                    problem = f". {replace_parameter_names(camera.problem)}" if camera.problem else ""
                    heading = "" if listed_specs else "Cameras:\n"
                    tqdm.write(f"{heading}  {camera.spec:{_SPEC_WIDTH}}  {camera.streams:6}  {camera.name}{problem}")
                    listed_specs.add(camera.spec)
    if not args.json:
        return {"Problems": list(result.problems), "Drivers that are not set up": list(result.hints)}
    cameras = [{"spec": c.spec, "name": c.name, "gives": c.streams, "problem": c.problem} for c in result.cameras]
    return {"cameras": cameras, "problems": list(result.problems), "hints": list(result.hints)}
