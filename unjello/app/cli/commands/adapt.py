"""The `adapt` command."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from unjello.app.cli import options
from unjello.app.cli.console import Report, print_notes, show_progress
from unjello.core.files import check_output_file


def add_arguments(parser: ArgumentParser) -> None:
    options.add_recording_options(parser)
    options.add_output_option(parser, "FILE", "the weights file to write")
    options.add_rig_options(parser)
    parser.add_argument(
        "--seconds", type=options.parse_non_negative_float, default=60, metavar="N", help="the time limit (default 60)"
    )
    options.add_model_option(parser)
    options.add_device_option(parser)
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.pipeline.adaptation import adapt_source
    from unjello.pipeline.rig_resolution import resolve_rig

    source = options.open_source(args)
    check_output_file(args.out, args.overwrite, options.list_input_paths(args, source), suffixes=(".safetensors",))
    with show_progress() as progress:
        rig = resolve_rig(source, args.rig, args.readout_ms, progress)
        result = adapt_source(source, rig, args.out, args.model, args.device, args.seconds, progress)
    retry = f" Run it again with `seconds={result.suggested_seconds}`." if result.suggested_seconds else ""
    print_notes([result.summary + retry])
    report = {key: value for key, value in asdict(result).items() if value is not None}
    scores = {"before_db": round(result.before_db, 2), "after_db": round(result.after_db, 2)}
    return report | scores | {"out": str(args.out)}
