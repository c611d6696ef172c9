"""Finds the files of a recording in the directory layouts that capture scripts and data sets use."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unjello.core.errors import UnjelloError
from unjello.core.files import OUTPUT_COMMENT
from unjello.drivers.files.file_names import list_files
from unjello.drivers.files.file_types import TEXT_SUFFIXES, EventFormat, detect_event_format
from unjello.drivers.files.images import IMAGE_SUFFIXES
from unjello.drivers.files.manifest import read_manifest
from unjello.drivers.files.video import ELEMENTARY_STREAM_SUFFIXES, VIDEO_SUFFIXES

# A camera's own file ranks before its conversions.
_EVENT_SUFFIX_RANKS = {".raw": 0, ".aedat4": 0, ".dat": 1, ".h5": 2, ".hdf5": 2}
_EVENT_NAME = re.compile(r"(.*[-_. ])?(cd_)?events([-_. ]?(\d+|left|right))?", re.IGNORECASE)
_NON_EVENT_NAME = re.compile(r"trig|rectify|bbox|label|_em$|stamp", re.IGNORECASE)
_TIMESTAMP_NAME = re.compile(r"stamp|times|pts|frame_?times?|^images$|^frames$|^data$", re.IGNORECASE)
_DERIVED_NAME = re.compile(r"truth|^gt|viz|visual|(?<!^images_)corrected$|straight|render|calib|_\d+x_", re.IGNORECASE)
_CAMERA_DIRECTORY = re.compile(r"prophesee_\d+|events?(_aligned)?", re.IGNORECASE)
_STEREO_SIDES = ("left", "right")
_MAX_SUBDIRECTORIES = 200
_MAX_DEPTH = 3
_COMMENT_SEARCH_BYTES = 1 << 20


@dataclass
class Layout:
    root: Path  # names the recording, and determines its rig file
    events: list[Path] = field(default_factory=list)  # one file, or many .npz files
    frames: Path | None = None
    timestamps: Path | None = None
    triggers: Path | None = None
    homography: Path | None = None
    imu: Path | None = None


def find_layout(
    path: Path, frames: Path | None = None, timestamps: Path | None = None, camera: str | None = None
) -> Layout:
    """`frames` and `timestamps` override the search. `camera` is a part of the paths to prefer, such as `left`.

    Equally ranked candidates raise an error that names them.
    """
    suffix = None if path.is_dir() else path.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        if frames is not None:
            raise UnjelloError(f"{path} is a video, so `frames` does not apply. Open the event file instead.")
        if timestamps is None and suffix in ELEMENTARY_STREAM_SUFFIXES:
            is_shared = len(list_files(path.parent, VIDEO_SUFFIXES)) > 1
            timestamps = _find_timestamp_file([path.parent], path, path.stem if is_shared else None)
        return Layout(path, [], path, timestamps)
    if suffix is not None and detect_event_format(path) is EventFormat.AEDAT4:
        directories = [frames, frames.parent] if frames else []
        return Layout(path, [path], frames, timestamps or (frames and _find_timestamp_file(directories, frames, None)))

    root, camera = (path, camera) if suffix is None else _find_root(path, camera)
    directories = _list_directories(root, _MAX_DEPTH)
    if camera:
        directories = [directory for directory in directories if not _is_other_side(directory, root, camera)]
    nearby = [directory for directory in directories if len(directory.relative_to(root).parts) <= 1]
    events = _find_events(root, directories) if suffix is None else [path]
    if suffix == ".npz" and path.stem.isdecimal():
        events = list_files(path.parent, (".npz",))
    # Next to other recordings, only a similar name ties a file to this one.
    is_shared = suffix is not None and len(events) == 1 and len(_list_siblings(path)) > 1
    stem = path.stem if is_shared else None
    frames = frames or _find_frames(root, directories, nearby, stem)
    if frames is None and not events:
        raise UnjelloError(f"{path} holds no recording: no event file, no video and no images.")
    if timestamps is None and frames is not None:
        ancestors = [parent for parent in frames.parents if parent in directories]
        timestamps = _find_timestamp_file([frames, frames.parent, *ancestors, root], frames, stem)
    side_files = [file for directory in nearby for file in list_files(directory, (*TEXT_SUFFIXES, ".dat"))]
    triggers, homography, imu = (
        next((file for file in _filter_by_name(side_files, stem) if re.search(pattern, file.name.lower())), None)
        for pattern in ("trigger", "homography", r"^imu\.")
    )
    is_named_by_file = is_shared or (suffix is not None and frames is None)
    return Layout(path if is_named_by_file else root, events, frames, timestamps, triggers, homography, imu)


def is_derived(path: Path) -> bool:
    """Whether the name suggests ground truth or a visualization, and not a camera's frames."""
    return bool(_DERIVED_NAME.search(path.stem))


def _find_root(event_path: Path, camera: str | None) -> tuple[Path, str | None]:
    """Return the recording's directory, and the camera that DSEC's `events/left/events.h5` implies."""
    directory = event_path.absolute().parent
    if directory.name in _STEREO_SIDES and _CAMERA_DIRECTORY.fullmatch(directory.parent.name):
        return directory.parent.parent, camera or directory.name
    return directory.parent if _CAMERA_DIRECTORY.fullmatch(directory.name) else event_path.parent, camera


def _is_other_side(directory: Path, root: Path, camera: str) -> bool:
    other_sides = set(_STEREO_SIDES) - {camera.lower()} if camera.lower() in _STEREO_SIDES else set()
    return bool(other_sides & set(directory.relative_to(root).parts))


def _list_directories(directory: Path, depth: int) -> list[Path]:
    """Return `directory` and its descendants. The last level is only entered below a stereo side, as in DSEC."""
    if not depth or (depth == 1 and directory.name not in _STEREO_SIDES):
        return [directory]
    with os.scandir(directory) as entries:
        children = sorted(directory / entry.name for entry in entries if entry.is_dir() and entry.name[0] != ".")
    readable = [child for child in children if os.access(child, os.R_OK | os.X_OK)]
    if len(readable) > _MAX_SUBDIRECTORIES:
        return [directory]
    return [directory, *(descendant for child in readable for descendant in _list_directories(child, depth - 1))]


def _is_event_file(path: Path) -> bool:
    if _EVENT_SUFFIX_RANKS.get(path.suffix.lower()) == 0:
        return True
    is_named = path.suffix.lower() in _EVENT_SUFFIX_RANKS or bool(_EVENT_NAME.fullmatch(path.stem))
    is_other_kind = path.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES, ".npz", ".json", ".bias", ".toml")
    return is_named and not is_other_kind and not _NON_EVENT_NAME.search(path.stem) and path.is_file()


def _list_siblings(event_path: Path) -> list[Path]:
    paths = list_files(event_path.parent, (event_path.suffix.lower(),))
    return [path for path in paths if path == event_path or path.suffix.lower() == ".npz" or _is_event_file(path)]


def _find_events(root: Path, directories: list[Path]) -> list[Path]:
    """A file named `events` counts whatever its format, so that an unsupported one is refused and not ignored."""
    directories = [d for d in directories if len(d.relative_to(root).parts) <= 1 or d.name in _STEREO_SIDES]
    files = [
        path
        for directory in directories
        for path in sorted(directory.iterdir())
        if not path.name.startswith(".") and _is_event_file(path) and not _is_output(path)
    ]
    array_directories = [directory for directory in directories if list_files(directory, (".npz",))]
    if array_directories and not any(file.suffix.lower() in _EVENT_SUFFIX_RANKS for file in files):
        directory = _select_one(
            array_directories, "directories of events", "Open one.", lambda path: "event" not in path.name.lower()
        )
        return list_files(directory, (".npz",)) if directory else []
    file = _select_one(
        files,
        f"event files in {root}",
        "Open the file itself.",
        lambda path: (_EVENT_SUFFIX_RANKS.get(path.suffix.lower(), 3), path.parent != root),
    )
    return [file] if file else []


def _find_frames(root: Path, directories: list[Path], nearby: list[Path], stem: str | None) -> Path | None:
    if read_manifest(root) is not None:
        return root / "frames" if (root / "frames").is_dir() else None
    videos = [file for directory in nearby for file in list_files(directory, VIDEO_SUFFIXES)]
    images = {directory: list_files(directory, IMAGE_SUFFIXES)[:2] for directory in directories}
    # One image in the root directory is a thumbnail or a plot.
    image_directories = [directory for directory, files in images.items() if len(files) > (directory == root)]
    candidates = [
        path
        for path in _filter_by_name([*videos, *image_directories], stem)
        if not _is_output(images[path][0] if path in images else path)
    ]
    if not candidates and root in image_directories and stem is None:
        return root  # the user opened an output directory itself
    return _select_one(candidates, "candidates for the frames", "Choose one with `frames`.", is_derived)


def _is_output(path: Path) -> bool:
    """Whether Unjello wrote the file. Its comment is near the start or, in an MP4 file, in the index at the end."""
    with path.open("rb") as file:
        head = file.read(_COMMENT_SEARCH_BYTES)
        file.seek(max(file.seek(0, 2) - _COMMENT_SEARCH_BYTES, 0))
        return OUTPUT_COMMENT.encode() in head + file.read()


def _find_timestamp_file(directories: list[Path], frames: Path, stem: str | None) -> Path | None:
    """`directories` are in order of preference."""
    files = [
        file
        for directory in dict.fromkeys(directories)
        if directory.is_dir()
        for file in list_files(directory, (*TEXT_SUFFIXES, ".pts"))
        if _TIMESTAMP_NAME.search(file.stem) or file.stem in (frames.stem, frames.name, stem) or file.suffix == ".pts"
        if "trigger" not in file.stem.lower() and not _is_event_file(file)
    ]
    return _select_one(
        [file for file in files if file.parent == frames or _filter_by_name([file], stem)],
        "timestamp files",
        "Choose one with `stamps`.",
        lambda file: ("stamp" not in file.stem.lower(), directories.index(file.parent)),
    )


def _filter_by_name(paths: list[Path], stem: str | None) -> list[Path]:
    """Return the paths whose names differ from `stem` only by a word for their content; all if `stem` is None."""

    def strip_content_words(name: str) -> str:
        words = r"events?|frames?|images?|imgs|rgb|video|(time)?stamps?|times|triggers?|_[ct]d$|[\W_]"
        return re.sub(words, "", name.lower())

    return [path for path in paths if stem is None or strip_content_words(path.stem) == strip_content_words(stem)]


def _select_one(paths: list[Path], description: str, remedy: str, rank: Callable[[Path], Any]) -> Path | None:
    ranked = sorted(paths, key=rank)
    if len(ranked) > 1 and rank(ranked[0]) == rank(ranked[1]):
        raise UnjelloError(f"There are several {description}, such as {ranked[0]} and {ranked[1]}. {remedy}")
    return ranked[0] if ranked else None
