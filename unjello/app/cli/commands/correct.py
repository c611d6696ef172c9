"""The `correct` command."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from unjello.app.cli import options
from unjello.app.cli.console import Report, print_notes, replace_parameter_names, show_progress
from unjello.core.errors import UnjelloError

if TYPE_CHECKING:
    from unjello.core.rig import Rig
    from unjello.core.source import Source
    from unjello.model.backends.base import Backend
    from unjello.pipeline.correction import OutputSchedule
    from unjello.pipeline.export import ExportSummary
    from unjello.pipeline.export_options import ExportOptions

_OUTPUT_FLAGS = {
    "--euroc": "write the directory in the EuRoC layout (mav0/cam0, mav0/imu0)",
    "--lossless": "write FFV1 video (.mkv) at the frames' full bit depth",
    "--panes": "show the frame, the events and the corrected image side by side",
    "--events-only": "write a video of the events instead (the default for a recording without frames)",
    "--undistort": "remove lens distortion; the rig must have intrinsics",
    "--with-stamps": "also write corrected_stamps.csv",
    "--with-masks": "also write the confidence masks",
    "--with-events": "also write the events, registered to the images, as DSEC-style HDF5",
    "--with-disparity": "also write the disparity between the two cameras",
    "--with-depth": "also write depth in millimeters; the rig must have a stereo calibration",
}
# The options that only affect a correction, and their defaults.
_CORRECTION_DEFAULTS = {
    "rig": None,
    "readout_ms": None,
    "model": "live",
    "device": "auto",
    "at": 0.5,
    "times": None,
    "use_next_frame": True,
}


def add_arguments(parser: ArgumentParser) -> None:
    add_correction_options(parser)
    options.add_output_option(parser, "PATH", "an .mp4, .mkv or .mov video, an .mcap bag, or a directory for PNG files")
    group = parser.add_argument_group("output options")
    for flag, description in _OUTPUT_FLAGS.items():
        group.add_argument(flag, action="store_true", help=description)
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def add_correction_options(parser: ArgumentParser) -> None:
    """Add the arguments that `bench` shares."""
    options.add_recording_options(parser)
    options.add_rig_options(parser)
    options.add_model_option(parser)
    options.add_next_frame_option(parser)
    options.add_device_option(parser)
    options.add_schedule_options(parser)
    for flag, description in (("--start", "the first time to include"), ("--end", "the first time to leave out")):
        parser.add_argument(
            flag,
            type=options.parse_non_negative_float,
            metavar="S",
            help=f"{description}, in seconds from the first frame",
        )


def run_command(args: Namespace) -> Report:
    from unjello.pipeline.export import export_source
    from unjello.pipeline.export_options import ExportOptions, check_export, limit_schedule

    export_options = ExportOptions(**{field.name: getattr(args, field.name) for field in fields(ExportOptions)})
    schedule, source = make_schedule(args), options.open_source(args)
    check_export(source, schedule, export_options, options.list_input_paths(args))
    if args.events_only or not source.has_frames:
        summary = _export_events(args, source, schedule, export_options)
    else:
        schedule = limit_schedule(schedule, source, args.start, args.end)
        rig, backend = load_rig_and_backend(args, source)
        with show_progress() as progress:
            summary = export_source(source, rig, backend, schedule, export_options, progress)
    notes = [*source.notes, *summary.notes]
    print_notes(notes)
    if source.is_damaged:
        print_notes([f"{source.name} is damaged; all readable data was used."])
    if summary.without_event_count and source.has_events:
        print_notes([f"{summary.without_event_count} images had no events and were corrected from frames alone."])
    return {
        "pictures": summary.image_count,
        "without_events": summary.without_event_count,
        "damaged": source.is_damaged,
        "notes": list(map(replace_parameter_names, notes)),
        "out": str(args.out),
    }


def make_schedule(args: Namespace) -> "OutputSchedule":
    from unjello.pipeline.correction import OutputSchedule
    from unjello.pipeline.times_file import read_times

    return OutputSchedule(args.at, args.fps, args.times and read_times(args.times), args.use_next_frame)


def load_rig_and_backend(args: Namespace, source: "Source") -> tuple["Rig", "Backend"]:
    from unjello.model.backends.loading import load_backend
    from unjello.pipeline.rig_resolution import resolve_rig

    backend = load_backend(args.model, args.device)  # first, since calibrating takes longer
    with show_progress() as progress:
        return resolve_rig(source, args.rig, args.readout_ms, progress), backend


def _export_events(
    args: Namespace, source: "Source", schedule: "OutputSchedule", export_options: "ExportOptions"
) -> "ExportSummary":
    from unjello.pipeline.event_video import export_events, get_event_span_us
    from unjello.pipeline.export_options import compute_range_us

    unused_names = [name for name, default in _CORRECTION_DEFAULTS.items() if getattr(args, name) != default]
    # A note may say why frames next to the events could not be used; a video of events is then not what was meant.
    if not args.events_only and (unused_names or source.notes or export_options.kind != "video"):
        cause = " ".join(source.notes) or "If they are elsewhere, pass `frames`."
        raise UnjelloError(
            f"{source.name} has no frames, so there is nothing to correct. {cause} "
            "For a video of its events, pass `events_only=True`."
        )
    if unused_names:
        raise UnjelloError(f"`{unused_names[0]}` has no effect with `events_only=True`.")
    start_us, end_us = compute_range_us(get_event_span_us(source)[0], args.start, args.end)
    with show_progress() as progress:
        return export_events(source, replace(schedule, start_us=start_us, end_us=end_us), export_options, progress)
