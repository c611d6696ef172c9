"""The `demo` command."""

from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path

from unjello.app.cli import options
from unjello.app.cli.commands import view
from unjello.app.cli.console import Report, show_progress
from unjello.core.errors import UnjelloError
from unjello.core.files import check_output_file, find_unused_path

_VIDEO_FRAME_COUNT = 120


def add_arguments(parser: ArgumentParser) -> None:
    options.add_output_option(
        parser, "VIDEO", "write the three panes as a video instead of opening the window", is_required=False
    )
    options.add_model_option(parser, default=None)
    options.add_next_frame_option(parser)
    options.add_device_option(parser, default=None)
    options.add_overwrite_option(parser)


def run_command(args: Namespace) -> Report:
    if args.out is None and args.overwrite:
        raise UnjelloError("`overwrite=True` has no effect without `out`.")
    if args.out is None and view.has_display():
        return view.open_window(args)
    from unjello.core.frames import Frame
    from unjello.drivers.simulated_rig import SimulatedRig
    from unjello.model.backends.loading import load_backend
    from unjello.pipeline.correction import OutputSchedule, start_correction
    from unjello.pipeline.panes import draw_side_by_side
    from unjello.pipeline.sinks import VIDEO_SUFFIXES, write_video

    path = args.out or find_unused_path(Path("unjello-demo.mp4"))
    check_output_file(path, args.overwrite, options.list_input_paths(args), VIDEO_SUFFIXES)
    backend = load_backend(args.model or "live", args.device or "auto")
    schedule = OutputSchedule(use_next_frame=args.use_next_frame)
    with show_progress() as progress:
        source = SimulatedRig(progress)
        progress("Correcting", 0)
        with start_correction(
            source,
            source.rig,
            backend,
            lambda result: Frame(draw_side_by_side(result), result.output.stamp_us),
            schedule,
        ) as frames:
            write_video(path, islice(frames, _VIDEO_FRAME_COUNT))
    return {"video" if args.out else "No display, so the demo is in a video": str(path.resolve())}
