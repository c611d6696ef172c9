"""Reads events from HDF5: Prophesee's table `CD/events`, or the columns `events/{t,x,y,p}` of DSEC and eTraM."""

import re
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (registers Blosc, Zstandard and other filters)
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.triggers import make_edges
from unjello.drivers.files.column_events import CHUNK_EVENTS, ColumnEventReader, Columns

_ECF_FILTER_ID = 0x8ECF
_DSEC_SENSOR_SIZE, _DSEC_FRAME_SIZE = (640, 480), (1440, 1080)
_COLUMN_NAMES = (("t", "ts", "timestamp", "time"), ("x", "xs"), ("y", "ys"), ("p", "ps", "polarity"))
_CHUNK_CACHE_BYTES = 1 << 25  # per dataset; the default is smaller than a compressed chunk of many files


class Hdf5EventReader(ColumnEventReader):
    """`events` may also be a table with those fields, or an (N, 4) array in that order as in Gev-RS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.file = h5py.File(path, locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)
            self._events = self.file.get("CD/events") or self.file.get("events") or self.file
            self._names = self._find_columns()
            datasets = [self._events[name] for name in self._names] if self._is_group else [self._events]
            self._offset_us = int(np.ravel(self.file.get("t_offset", 0))[0])
            self.size = self._read_size()
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise UnjelloError(f"{path} is an HDF5 file that is damaged or was not closed: {error}") from error
        for dataset in datasets:
            _check_filters(dataset, path)
        self._event_count = min(map(len, datasets))
        self.chunk_count = -(-self._event_count // CHUNK_EVENTS)
        self.is_damaged = self._event_count < max(map(len, datasets))
        self.unit = "us" if "CD" in self.file or "t_offset" in self.file else None

    def read_chunk(self, index: int) -> Columns | None:
        rows = slice(index * CHUNK_EVENTS, min((index + 1) * CHUNK_EVENTS, self._event_count))
        try:
            if self._is_group:
                t, x, y, polarity = (self._events[name][rows] for name in self._names)
            else:
                table = self._events[rows]
                t, x, y, polarity = (table[name] for name in self._names) if self._names else table.T
        except OSError:
            self.is_damaged = True
            return None
        return (t + np.int64(self._offset_us) if self._offset_us else t), x, y, polarity

    def read_trigger_edges(self) -> np.ndarray:
        if (dataset := self.file.get("EXT_TRIGGER/events")) is None:
            return super().read_trigger_edges()
        triggers = dataset[:]
        return make_edges(triggers["t"], triggers["p"] > 0, triggers["id"])

    @property
    def _is_group(self) -> bool:
        return isinstance(self._events, h5py.Group)

    def _find_columns(self) -> list[str]:
        """Return the names of t, x, y and polarity, or none for an (N, 4) array."""
        if self._is_group:
            available = [name for name, item in self._events.items() if getattr(item, "ndim", 0) == 1]
        elif self._events.shape[1:] == (4,):
            return []
        else:
            available = self._events.dtype.names or []
        names = [next((name for name in aliases if name in available), "") for aliases in _COLUMN_NAMES]
        if not all(names):
            raise UnjelloError(
                f"{self.path} is an HDF5 file without events: expected CD/events or events/{{t,x,y,p}}, and found "
                f"{', '.join(list(self.file)[:8]) or 'nothing'}."
            )
        return names

    def _read_size(self) -> Size | None:
        groups = [self._events] * self._is_group + [self.file]
        for mapping in (*groups, self._events.attrs, self.file.attrs):
            if "width" in mapping and "height" in mapping:
                return int(np.ravel(mapping["width"])[0]), int(np.ravel(mapping["height"])[0])
        if match := re.search(r"(\d+)x(\d+)", str(self.file.attrs.get("geometry", ""))):
            return int(match[1]), int(match[2])
        return None

    def _infer_size(self, frame_size: Size | None) -> Size:
        """DSEC's files do not state its sensor's size, and other data sets use the same layout."""
        is_dsec = "t_offset" in self.file and frame_size in (None, _DSEC_FRAME_SIZE)
        return super()._infer_size(_DSEC_SENSOR_SIZE if is_dsec else frame_size)


def _check_filters(dataset: h5py.Dataset, path: Path) -> None:
    properties = dataset.id.get_create_plist()
    for filter_id in (properties.get_filter(index)[0] for index in range(properties.get_nfilters())):
        if h5py.h5z.filter_avail(filter_id):
            continue
        if filter_id == _ECF_FILTER_ID:
            raise UnjelloError(
                f"{path} is compressed with Prophesee's ECF codec, whose HDF5 plugin is not installed. Set "
                "HDF5_PLUGIN_PATH to the plugin's directory (it comes with OpenEB), or open the original .raw file."
            )
        raise UnjelloError(f"{path} is compressed with HDF5 filter {filter_id}, whose plugin is not installed.")
