"""The `evaluate` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from unjello.app.cli import options
from unjello.app.cli.console import Report, show_progress


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("benchmark", type=Path, help="a directory of sequences")
    options.add_output_option(parser, "DIRECTORY", "for the table and the image sheet")
    parser.add_argument(
        "--model",
        dest="models",
        action="append",
        default=[],
        metavar="MODEL",
        help="may be repeated (default: every applicable shipped model)",
    )
    options.add_device_option(parser)
    parser.add_argument("--lpips", action="store_true", help="also score LPIPS, which downloads AlexNet's weights")
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.pipeline import evaluation

    with show_progress() as progress:
        means = evaluation.evaluate_models(
            args.benchmark, args.models, args.out, args.device, args.lpips, args.overwrite, progress
        )
    return {
        "scores": means,
        "table": str(args.out / evaluation.TABLE_NAME),
        "sheet": str(args.out / evaluation.SHEET_NAME),
    }
