"""Finds the storage files of a ROS bag. It imports no bag library, so any path can be tested cheaply."""

import re
from pathlib import Path

METADATA_NAME = "metadata.yaml"
_STORAGE_NAME = re.compile(r"[^.].*\.(bag(\.active)?|(mcap|db3)(\.zstd)?)", re.IGNORECASE)
_SPLIT_SUFFIX = re.compile(r"(_(\d+))?\.(mcap|db3)(\.zstd)?$", re.IGNORECASE)


def is_bag(path: Path) -> bool:
    return bool(find_bag_files(path))


def get_bag_root(path: Path) -> Path:
    return path.parent if path.name == METADATA_NAME else path


def find_bag_files(path: Path) -> list[Path]:
    """Return the storage files of the bag at `path` in recording order, or an empty list if it is not a bag.

    A directory is a ROS 2 bag if it has metadata, or if it holds only the numbered files that a killed recorder leaves.
    """
    root = get_bag_root(path)
    if not root.is_dir():
        return [root] if _STORAGE_NAME.fullmatch(root.name) else []
    entries = [entry for entry in root.iterdir() if not entry.name.startswith(".")]
    splits = {entry: match for entry in entries if (match := _SPLIT_SUFFIX.search(entry.name)) and entry.is_file()}
    if not (root / METADATA_NAME).is_file():
        prefixes = {entry.name[: match.start()] if match[1] else None for entry, match in splits.items()}
        has_other_data = any(entry.suffix.lower() in (".raw", ".aedat4") for entry in entries)
        if len(prefixes) != 1 or None in prefixes or has_other_data:
            return []
    # A recorder that is killed while compressing leaves a partial .zstd file beside the complete original.
    files = (entry for entry in splits if entry.with_suffix("") not in splits and splits[entry][1])
    return sorted(files, key=lambda entry: int(splits[entry][2])) or sorted(splits)
