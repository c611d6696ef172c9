"""The `info` command."""

from argparse import ArgumentParser, Namespace

from unjello.app.cli import options
from unjello.app.cli.console import Report


def add_arguments(parser: ArgumentParser) -> None:
    options.add_recording_options(parser)
    options.add_rig_options(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.pipeline.info import describe_source
    from unjello.pipeline.rig_resolution import get_explicit_rig

    source = options.open_source(args)
    return describe_source(source, get_explicit_rig(source, args.rig, args.readout_ms))
