"""`recording.json`: the format version of a directory that Unjello recorded, and what its other files cannot hold."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unjello.core.errors import UnjelloError
from unjello.core.files import write_atomically

FORMAT_VERSION = 1
MANIFEST_NAME = "recording.json"
_VERSION_KEY = "unjello_recording"


@dataclass(frozen=True)
class Manifest:
    bits: int = 0  # `Frame.bits`
    event_gaps_us: tuple[tuple[int, int], ...] = ()  # on the event file's clock
    dropped_frames: int = 0


def write_manifest(directory: Path, values: dict[str, Any]) -> None:
    with write_atomically(directory / MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps({_VERSION_KEY: FORMAT_VERSION} | values, indent=2), "utf-8")


def read_manifest(directory: Path) -> Manifest | None:
    """Return None for a recording that another program made."""
    path = directory / MANIFEST_NAME
    if not path.is_file() or _VERSION_KEY.encode() not in (data := path.read_bytes()):
        return None
    try:
        values = json.loads(data)
        if values[_VERSION_KEY] > FORMAT_VERSION:
            raise UnjelloError(f"{directory} was recorded by a newer Unjello. Upgrade to open it.")
        gaps_us = tuple((int(start), int(end)) for start, end in values.get("event_gaps_us", ()))
        return Manifest(min(max(int(values.get("bits", 0)), 0), 16), gaps_us, int(values.get("dropped_frames", 0)))
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise UnjelloError(f"{path} is damaged ({error}). Repair or delete it.") from error
