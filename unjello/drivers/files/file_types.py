"""Identifies an event file by its content, and names other files by what they are."""

import mimetypes
from enum import Enum, auto
from pathlib import Path

from unjello.core.errors import UnjelloError
from unjello.drivers.files.aedat4_container import MAGIC
from unjello.drivers.files.images import IMAGE_SUFFIXES

TEXT_SUFFIXES = (".csv", ".txt", ".tsv")
_HEAD_BYTES = 512
_ARCHIVE = "an archive or a compressed file. Extract it first"
_DESCRIPTIONS_BY_MAGIC = {
    b"#!AER-DAT": "an AEDAT file older than version 4. Convert it to .aedat4 with iniVation's DV",
    b"Event Stream": "an Event Stream (.es) file. Convert it to .aedat4 or .raw, for example with faery",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    b"\x93NUMPY": "a NumPy array. Save events as .npz, with arrays t, x, y and p",
    b"%PDF": "a PDF document",
    b"MATLAB": "a MATLAB file",
    b"\xff\xfe": "UTF-16 text. Save it as UTF-8",
    **dict.fromkeys((b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"Rar!"), _ARCHIVE),
}
_DESCRIPTIONS_BY_SUFFIX = {
    **dict.fromkeys(IMAGE_SUFFIXES, "a single image. Open the directory that holds the frames"),
    **dict.fromkeys((".toml", ".yaml", ".yml", ".json", ".xml"), "a calibration or settings file, not a recording"),
    **dict.fromkeys((".safetensors", ".pt", ".pth", ".onnx"), "a file of model weights, not a recording"),
    **dict.fromkeys((".raw", ".dat"), "not a Prophesee event file: it has no header"),
    **dict.fromkeys((".h5", ".hdf5"), "not an HDF5 file: it has no signature"),
    ".aedat4": "not an AEDAT 4 file: it has no signature",
    ".bias": "a file of Prophesee biases. Open the .raw file beside it",
    ".tar": _ARCHIVE,
}


class EventFormat(Enum):
    AEDAT4 = auto()
    RAW = auto()
    DAT = auto()
    HDF5 = auto()
    NPZ = auto()
    TEXT = auto()


def detect_event_format(path: Path) -> EventFormat:
    if not path.is_file():
        raise UnjelloError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        head, suffix = file.read(_HEAD_BYTES), path.suffix.lower()
    if not head:
        raise UnjelloError(f"{path} is empty.")
    if head.startswith(MAGIC):
        return EventFormat.AEDAT4
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return EventFormat.HDF5
    description = next((text for magic, text in _DESCRIPTIONS_BY_MAGIC.items() if head.startswith(magic)), None)
    if suffix == ".npz" and description in (None, _ARCHIVE):
        return EventFormat.NPZ
    if description is None and suffix in TEXT_SUFFIXES:
        return EventFormat.TEXT
    if description is None and head.startswith(b"%") and suffix in (".raw", ".dat"):
        is_dat = suffix == ".dat" and b"% evt " not in head and b"% format EVT" not in head
        return EventFormat.DAT if is_dat else EventFormat.RAW
    media_type = mimetypes.guess_file_type(path)[0]
    unknown = f"a file of type {media_type}" if media_type else "a file of unknown type"
    raise UnjelloError(
        f"{path} is {description or _DESCRIPTIONS_BY_SUFFIX.get(suffix, unknown)}. Unjello opens .aedat4, .raw, .dat, "
        "HDF5, .npz and text events, ROS bags, videos and directories of images."
    )
