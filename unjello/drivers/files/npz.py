"""Reads events saved as numpy arrays: a directory of Time Lens files, or one Gev-RS-Real file."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.drivers.files.column_events import ColumnEventReader, Columns
from unjello.drivers.files.time_units import Span

MAX_FILE_BYTES = 1 << 32  # decompressed; an .npz file can only be read whole
_SUBPIXELS_PER_PX = 32
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError)


class NpzEventReader(ColumnEventReader):
    allows_outside_events = True

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path, self.chunk_count, self._paths, self._coordinate_scale = paths[0], len(paths), paths, 1
        self._load_cached = lru_cache(maxsize=2)(self._load_columns)
        if not any(map(self.read_chunk, range(len(paths)))):
            raise UnjelloError(f"{paths[0]} holds no events: it needs arrays t, x, y and p, or one named event.")

    def resolve(self, frame_size: Size | None = None, frame_span_us: Span | None = None) -> None:
        """The events of these layouts are registered to the frames, in pixels or in fixed-point subpixels."""
        if frame_size is None:
            raise UnjelloError(f"{self.path} does not give the sensor's size, and has no frames beside it.")
        if any(np.percentile(x, 90) > 1.5 * frame_size[0] for _, x, _, _ in self._sample_chunks()):
            self._coordinate_scale = _SUBPIXELS_PER_PX
        self.size = frame_size
        super().resolve(frame_size, frame_span_us)

    def read_chunk(self, index: int) -> Columns | None:
        if (columns := self._load_cached(self._paths[index])) is None or self._coordinate_scale == 1:
            return columns
        t, x, y, polarity = columns
        return t, x / self._coordinate_scale, y / self._coordinate_scale, polarity

    def _load_columns(self, path: Path) -> Columns | None:
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                    raise UnjelloError(f"{path} decompresses to over {MAX_FILE_BYTES >> 30} GiB, which is the limit.")
            with np.load(path) as file:
                table = file["event"] if "event" in file else file
                if isinstance(table, np.ndarray) and table.dtype.names is None:
                    table = dict(zip("txyp", table.T, strict=True))
                table = {"t": table["timestamp"], "p": table["polarity"], **table} if "polarity" in file else table
                columns = tuple(np.ravel(table[name]) for name in "txyp")
            if len(set(map(len, columns))) == 1 and all(column.dtype.kind in "biuf" for column in columns):
                return columns
        except _READ_ERRORS:
            pass
        self.is_damaged = True
        return None
