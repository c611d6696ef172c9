"""The argument parser. Only the selected command's module is imported."""

from argparse import ArgumentParser
from importlib import import_module
from types import ModuleType

# Each command is a module in `commands` with `add_arguments(parser)` and `run_command(args) -> Report`.
COMMAND_SUMMARIES = {
    "view": "open the window on a recording or on cameras",
    "demo": "open the window on the simulated rig; without a display, write a video",
    "devices": "list the connected cameras and their driver problems",
    "doctor": "check a live rig step by step, and write a report",
    "record": "record live cameras into a directory",
    "info": "describe a recording",
    "calibrate": "estimate the readout time, clock offset and alignment, and write a rig file",
    "geometry": "export a rig's camera geometry for Kalibr or ROS",
    "correct": "write the corrected images",
    "bench": "measure the frame rate of `correct` without writing output",
    "ros": "run a ROS 2 node that publishes corrected images",
    "adapt": "fine-tune a model on a recording's scene and sensor",
    "simulate": "write a simulated recording, its rig file and its ground truth",
    "train": "train a network; run it again to resume",
    "evaluate": "score models on Gev-RS, Fastec-RS or BS-RSC",
}


def import_command(name: str) -> ModuleType:
    return import_module(f"unjello.app.cli.commands.{name}")


def make_main_parser() -> ArgumentParser:
    """Return the parser for `--help`, `--version` and unknown commands."""
    from importlib.metadata import version

    parser = ArgumentParser(
        "unjello",
        description="Rolling-shutter correction with an event camera. `unjello [RECORDING]` opens the window.",
    )
    parser.add_argument("--version", action="version", version=f"unjello {version('unjello')}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMAND_SUMMARIES.items():
        subparsers.add_parser(name, help=summary)
    return parser


def make_command_parser(name: str) -> ArgumentParser:
    parser = ArgumentParser(f"unjello {name}", description=COMMAND_SUMMARIES[name])
    parser.set_defaults(command=name)
    import_command(name).add_arguments(parser)
    return parser
