"""PNG output. ISA-L's deflate takes a third of the CPU time of the zlib in OpenCV and FFmpeg."""

import struct
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from isal import isal_zlib

from unjello.core.files import OUTPUT_COMMENT, check_output_directory
from unjello.core.frames import Frame
from unjello.pipeline.sinks.directory import find_output_files, write_directory
from unjello.pipeline.sinks.video_properties import UNSPECIFIED, VideoProperties
from unjello.pipeline.workers import map_ordered

IMAGE_PATTERN = "#.png"
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GRAY, _TRUECOLOR = 0, 2  # color types
_SUB_FILTER = 1


def encode_png(image: np.ndarray, properties: VideoProperties | None = None) -> bytes:
    """Encode a gray or BGR image of uint8 or uint16, with the color tags, pixel aspect and time of `properties`."""
    (height, width), is_color = image.shape[:2], image.ndim == 3
    samples = cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if is_color else image
    rows = np.ascontiguousarray(samples, image.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1)
    pixel_size = rows.shape[1] // width
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[:, 1 : 1 + pixel_size] = _SUB_FILTER, rows[:, :pixel_size]
    np.subtract(rows[:, pixel_size:], rows[:, :-pixel_size], out=filtered[:, 1 + pixel_size :])
    chunks = [
        (b"IHDR", struct.pack(">IIBBxxx", width, height, 8 * image.itemsize, _TRUECOLOR if is_color else _GRAY)),
        (b"tEXt", b"Comment\0" + OUTPUT_COMMENT.encode()),
        *_make_property_chunks(properties or VideoProperties()),
        (b"IDAT", isal_zlib.compress(filtered.data, 2)),
        (b"IEND", b""),
    ]
    parts = [_SIGNATURE]
    for name, data in chunks:
        parts += len(data).to_bytes(4), name, data, isal_zlib.crc32(data, isal_zlib.crc32(name)).to_bytes(4)
    return b"".join(parts)


def _make_property_chunks(properties: VideoProperties) -> list[tuple[bytes, bytes]]:
    chunks, aspect = [], properties.pixel_aspect
    if (properties.color_primaries, properties.color_transfer) != (UNSPECIFIED, UNSPECIFIED):
        chunks.append((b"cICP", bytes([properties.color_primaries, properties.color_transfer, 0, 1])))  # full-range RGB
    if aspect != 1:
        chunks.append((b"pHYs", struct.pack(">IIx", aspect.denominator, aspect.numerator)))  # pixels per unit in x, y
    if creation_time := properties.metadata.get("creation_time"):
        chunks.append((b"tEXt", b"Creation Time\0" + creation_time.encode("latin-1", "replace")))
    return chunks


def check_png_directory(directory: Path, overwrite: bool, input_paths: Iterable[Path | None] = ()) -> None:
    """Raise unless `write_pngs` may write to `directory`."""
    check_output_directory(directory, overwrite, input_paths, find_output_files(directory, [IMAGE_PATTERN]))


def write_pngs(directory: Path, indexed_frames: Iterable[tuple[int, Frame]]) -> int:
    """Replace the numbered PNG files in `directory`, and return the frame count."""
    with write_directory(directory, [IMAGE_PATTERN]) as temporary_directory:

        def write_png(item: tuple[int, Frame]) -> None:
            (temporary_directory / f"{item[0]:06d}.png").write_bytes(encode_png(item[1].image))

        return sum(1 for _ in map_ordered(write_png, indexed_frames))
