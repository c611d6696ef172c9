"""The `train` command."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from unjello.app.cli import options
from unjello.app.cli.console import Report, print_notes
from unjello.core.errors import UnjelloError

if TYPE_CHECKING:
    from unjello.model.training.config import JobConfig

_DEFAULT_STEP_COUNT, _DEFAULT_CLIP_COUNT = 40_000, 2304


def add_arguments(parser: ArgumentParser) -> None:
    count, amount = options.parse_positive_int, options.parse_non_negative_float
    options.add_output_option(parser, "DIRECTORY", "for the weights, checkpoints, curves and samples")
    options.add_device_option(parser)
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--network", choices=("live", "tma", "jamnet"), default="live", help="one network, from random weights"
    )
    start.add_argument("--start-from", metavar="MODEL", help="one model to fine-tune")
    start.add_argument(
        "--networks",
        nargs="+",
        metavar="NAME[=WEIGHT]",
        help="several at once, sharing the device's time by weight: all, live, tma, jamnet, ablations, published",
    )
    parser.add_argument("--form", help="tma: guided, plain, no-tma, no-dca or one-stream; jamnet: narrow or published")
    parser.add_argument("--steps", type=count, metavar="N", help="per network (default 40000, unless --minutes)")
    parser.add_argument("--minutes", type=amount, metavar="M", help="the length of the schedule, set-up included")
    parser.add_argument(
        "--pause-after-minutes", type=amount, metavar="M", help="save and exit after this long; run again to resume"
    )
    parser.add_argument(
        "--clips",
        type=count,
        metavar="N",
        help="a fixed training set on disk, at 6 MB a clip (default 2304; with --minutes, an endless stream)",
    )
    parser.add_argument("--workers", type=count, metavar="N", help="processes that render clips")
    parser.add_argument("--batch", type=count, metavar="N", help="per process (default 4; preset with --networks)")
    parser.add_argument(
        "--learning-rate", type=amount, metavar="X", help="the peak (default 0.0013; preset with --networks)"
    )
    parser.add_argument("--perceptual", type=amount, metavar="W", help="the weight of the perceptual loss (default 0)")
    parser.add_argument(
        "--backbone", metavar="NAME", help="its ResNet, by hub name or directory (default microsoft/resnet-50)"
    )
    parser.add_argument("--cycle", type=amount, metavar="W", help="the weight of the cycle loss (default 0)")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--photos", type=Path, metavar="DIRECTORY", help="photographs to texture random scenes with")
    data.add_argument(
        "--video",
        type=Path,
        metavar="PATH",
        help="a high-speed video, or a directory of them, instead of random scenes",
    )
    data.add_argument(
        "--benchmark", type=Path, metavar="DIRECTORY", help="sequences with ground truth, instead of random scenes"
    )
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    _check_arguments(args)
    import torch

    from unjello.core.files import check_output_directory
    from unjello.model.backends.loading import resolve_device
    from unjello.model.header import CAPABILITIES
    from unjello.model.training.config import RunConfig
    from unjello.model.training.sample_store import get_validation_clip_count
    from unjello.model.training.trainer import TABLE_NAME, train_networks
    from unjello.pipeline.training_data import load_training_data

    check_output_directory(args.out, False, options.list_input_paths(args))
    torch.set_flush_denormal(True)  # denormal gradients are very slow on a CPU
    device = resolve_device(args.device)
    jobs = _make_job_configs(args, device == "cpu")
    run = RunConfig(args.steps, args.minutes, args.pause_after_minutes, args.clips, args.workers)
    if not args.minutes:
        run = replace(run, steps=args.steps or _DEFAULT_STEP_COUNT, clips=args.clips or _DEFAULT_CLIP_COUNT)
    needs_events = any(CAPABILITIES[job.network.network].uses_events for job in jobs)
    validation_count = get_validation_clip_count(run.clips)
    data = load_training_data(args.photos, args.video, args.benchmark, validation_count, needs_events)
    results = train_networks(args.out, jobs, run, data, device, lambda line: print_notes([line]))
    reports = {
        name: {key: value for key, value in result._asdict().items() if value is not None}
        for name, result in results.items()
    }
    return {"networks": reports, "table": str(args.out / TABLE_NAME)} if args.networks else reports.popitem()[1]


def _check_arguments(args: Namespace) -> None:
    if args.form and (args.start_from or args.networks):
        raise UnjelloError("`form` applies only to `network`.")
    if args.backbone and not args.perceptual:
        raise UnjelloError("`backbone` has no effect without `perceptual`.")
    for name in ("minutes", "pause_after_minutes", "learning_rate"):
        if getattr(args, name) == 0:
            raise UnjelloError(f"`{name}` must be positive; got 0.")


def _make_job_configs(args: Namespace, is_cpu: bool) -> "list[JobConfig]":
    from unjello.model.backends.loading import resolve_weights_path
    from unjello.model.header import read_header
    from unjello.model.training.config import JobConfig, NetworkConfig, parse_networks

    if args.networks:
        jobs = parse_networks(args.networks, is_cpu)
    elif args.start_from:
        path = resolve_weights_path(args.start_from)
        jobs = [JobConfig("", NetworkConfig(read_header(path)["architecture"], start_from=path))]
    else:
        jobs = [JobConfig("", NetworkConfig(args.network, args.form))]
    names = "batch", "learning_rate", "perceptual", "cycle", "backbone"
    overrides = {name: value for name in names if (value := getattr(args, name))}
    return [replace(job, network=replace(job.network, **overrides)) for job in jobs]
