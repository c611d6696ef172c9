"""A weights file's metadata, which can be read without importing torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from unjello.core.errors import UnjelloError
from unjello.core.source import MAX_SIDE_PX
from unjello.model.migration import migrate_header

FORMAT_VERSION = 3
METADATA_KEY = "unjello"


class ModelCapabilities(NamedTuple):
    uses_events: bool = True
    uses_voxels: bool = False
    max_pixel_count: int = MAX_SIDE_PX**2


CAPABILITIES = {
    "live": ModelCapabilities(),
    "tma": ModelCapabilities(uses_voxels=True, max_pixel_count=4096 * 2304),
    "jamnet": ModelCapabilities(uses_events=False),
}
SHIPPED_WEIGHTS = {name: Path(__file__).with_name("shipped") / f"{name}.safetensors" for name in CAPABILITIES}


def read_header(path: Path) -> dict[str, Any]:
    """Return the file's `version`, and its `architecture`, `variant`, `config` and `recipe` in the current format."""
    try:
        with safetensors.safe_open(path, "np") as file:
            header: dict[str, Any] = json.loads(file.metadata()[METADATA_KEY])
        if header["version"] > FORMAT_VERSION or header["architecture"] not in CAPABILITIES:
            raise UnjelloError(f"{path} was written by a newer Unjello. Upgrade to use it.")
        return migrate_header(header) if header["version"] == 1 else header
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnjelloError(f"{path} is not an Unjello weights file.") from error
