"""The `bench` command."""

import time
from argparse import ArgumentParser, Namespace
from itertools import islice

from unjello.app.cli import options
from unjello.app.cli.commands import correct
from unjello.app.cli.console import Report

_WARM_UP_IMAGE_COUNT = 4


def add_arguments(parser: ArgumentParser) -> None:
    correct.add_correction_options(parser)
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    from unjello.model.backends.loading import resolve_device
    from unjello.pipeline.correction import correct_source, start_correction
    from unjello.pipeline.export_options import limit_schedule

    source = options.open_source(args)
    schedule = limit_schedule(correct.make_schedule(args), source, args.start, args.end)
    rig, backend = correct.load_rig_and_backend(args, source)
    with start_correction(source, rig, backend, lambda _: None, schedule) as results:
        list(islice(results, _WARM_UP_IMAGE_COUNT))
    start_s = time.perf_counter()
    image_count = sum(1 for _ in correct_source(source, rig, backend, schedule))
    elapsed_s = time.perf_counter() - start_s
    return {
        "fps": round(image_count / elapsed_s, 2),
        "pictures": image_count,
        "seconds": round(elapsed_s, 3),
        "device": resolve_device(args.device),
    }
