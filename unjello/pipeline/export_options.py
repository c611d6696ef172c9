"""What an export writes, and the checks that run before any work is done."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import filterfalse, pairwise
from math import inf
from pathlib import Path
from typing import Literal

from unjello.core.errors import UnjelloError
from unjello.core.files import check_output_directory, check_output_file
from unjello.core.source import Source
from unjello.pipeline.correction import OutputSchedule
from unjello.pipeline.sinks import VIDEO_SUFFIXES, dataset, is_video
from unjello.pipeline.sinks.directory import find_output_files

OutputKind = Literal["video", "bag", "png", "euroc"]
_BAG_SUFFIX = ".mcap"
_KIND_DESCRIPTIONS = {"video": "a video", "bag": "a bag", "png": "a PNG directory", "euroc": "a EuRoC directory"}
_SUPPORTING_KINDS = {
    "euroc": ("euroc",),
    "lossless": ("video",),
    "panes": ("video", "png"),
    "with_stamps": ("png",),
    "with_masks": ("png", "euroc", "bag"),
    "with_events": ("png", "euroc"),
    "with_disparity": ("png", "euroc"),
    "with_depth": ("png", "euroc"),
}
# Options that refer to the corrected image's pixel grid.
GEOMETRY_OPTIONS = ("undistort", "with_masks", "with_events", "with_disparity", "with_depth")
_TIME_TOLERANCE_US = 500  # at 30 frames/s, `start=0.1` includes the frame at 99,999 us


@dataclass(frozen=True)
class ExportOptions:
    """The suffix of `out` selects a video or a bag; any other path is a directory. Fields are named like the flags."""

    out: Path
    overwrite: bool = False
    euroc: bool = False
    lossless: bool = False
    panes: bool = False  # the frame, the events and the corrected image side by side
    undistort: bool = False
    with_stamps: bool = False
    with_masks: bool = False
    with_events: bool = False
    with_disparity: bool = False
    with_depth: bool = False

    def __post_init__(self) -> None:
        for name, kinds in _SUPPORTING_KINDS.items():
            if getattr(self, name) and self.kind not in kinds:
                expected = " or ".join(_KIND_DESCRIPTIONS[kind] for kind in kinds)
                raise UnjelloError(
                    f"`{name}=True` needs {expected}, but {self.out} is {_KIND_DESCRIPTIONS[self.kind]}."
                )
        for name in GEOMETRY_OPTIONS:
            if self.panes and getattr(self, name):
                raise UnjelloError(f"`panes=True` and `{name}=True` are mutually exclusive.")
        if self.lossless and self.out.suffix.lower() != ".mkv":
            raise UnjelloError(f"`lossless=True` writes FFV1, which needs an .mkv file; got {self.out}.")

    @property
    def kind(self) -> OutputKind:
        if is_video(self.out):
            return "video"
        if self.out.suffix.lower() == _BAG_SUFFIX:
            return "bag"
        return "euroc" if self.euroc else "png"

    @property
    def layout(self) -> dataset.Layout:
        return dataset.EUROC_LAYOUT if self.euroc else dataset.PNG_LAYOUT


def select_output_patterns(source: Source, options: ExportOptions) -> tuple[list[str], list[str]]:
    """Return the patterns of the files that a directory export replaces, and of the layout's other files."""
    layout = options.layout
    is_written = dict.fromkeys([layout.images, *layout.metadata], True) | {
        layout.masks: options.with_masks,
        layout.events: options.with_events,
        layout.disparity: options.with_disparity,
        layout.depth: options.with_depth,
    }
    if layout.imu:
        is_written[layout.imu] = next(source.read_imu(), None) is not None
    return list(filter(is_written.get, is_written)), list(filterfalse(is_written.get, is_written))


def check_export(
    source: Source, schedule: OutputSchedule, options: ExportOptions, input_paths: Iterable[Path] = ()
) -> None:
    """Raise if the export is impossible, or would replace `source`, one of `input_paths` or an earlier output."""
    out, input_paths = options.out, [*source.input_paths, *input_paths]
    if options.kind in ("video", "bag"):
        check_output_file(out, options.overwrite, input_paths)
    else:
        if source.path and source.path.is_dir() and out.exists() and out.samefile(source.path):
            raise UnjelloError(f"The output {out} is the recording's own directory. Choose another path.")
        replaced_paths = find_output_files(out, select_output_patterns(source, options)[0])
        check_output_directory(out, options.overwrite, input_paths, replaced_paths, (*VIDEO_SUFFIXES, _BAG_SUFFIX))
    if options.kind != "png" and any(round(a) >= round(b) for a, b in pairwise(schedule.times_us or ())):
        raise UnjelloError(
            f"The timestamps in `times_us` must increase to make {_KIND_DESCRIPTIONS[options.kind]}. "
            "Sort them, or write a PNG directory."
        )
    for name in ("with_events", "with_disparity", "with_depth"):
        if getattr(options, name) and not source.has_events:
            raise UnjelloError(f"`{name}=True` needs events, and {source.name} has none.")


def limit_schedule(schedule: OutputSchedule, source: Source, start: float | None, end: float | None) -> OutputSchedule:
    """Restrict `schedule` to the frames from `start` up to but excluding `end`, in seconds from the first frame."""
    if start is None and end is None:
        return schedule
    if schedule.times_us is not None:
        raise UnjelloError("`times_us` already selects the images, so it cannot be combined with `start` or `end`.")
    first = next(source.read_frames(), None)
    if first is None:
        return schedule  # the correction reports that there are no frames
    start_us, end_us = compute_range_us(first.stamp_us - _TIME_TOLERANCE_US, start, end)
    first_us = next((frame.stamp_us for frame in source.read_frames(start_us) if frame.stamp_us >= start_us), inf)
    if first_us >= end_us:
        last_s = ((source.get_frame_span_us() or (0, first.stamp_us))[1] - first.stamp_us) / 1e6
        raise UnjelloError(f"No frame lies between `start` and `end`; the frames run from 0 to {last_s:.3f} s.")
    return replace(schedule, start_us=first_us if start else -inf, end_us=end_us)


def compute_range_us(origin_us: int, start: float | None, end: float | None) -> tuple[float, float]:
    """Convert `start` and `end`, in seconds from `origin_us`, to timestamps; None is unbounded."""
    if end is not None and end <= (start or 0):
        raise UnjelloError(f"`end` must be after `start`; got {start or 0:g} to {end:g} s.")
    return origin_us + 1e6 * start if start else -inf, inf if end is None else origin_us + 1e6 * end
