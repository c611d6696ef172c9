"""Reads the three bag storage formats with rosbags. Each read has its own file position, so reads may overlap."""

import struct
from bisect import bisect_left
from collections.abc import Collection, Iterator
from compression import zstd
from copy import copy
from io import BytesIO
from pathlib import Path
from urllib.parse import quote

import apsw
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection
from rosbags.rosbag2.storage_mcap import McapReader
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Reader

Record = tuple[Connection, int, bytes]  # the connection, the log time in nanoseconds and the serialized message

# What rosbags and the decompressors raise on corrupt data: lz4 raises RuntimeError, and bz2 OSError.
STORAGE_ERRORS = (
    *(rosbag1.ReaderError, rosbag2.ReaderError, apsw.Error, zstd.ZstdError, struct.error),
    *(AssertionError, EOFError, LookupError, MemoryError, OSError, OverflowError, RuntimeError, TypeError, ValueError),
)


class Storage:
    """One file of a bag."""

    connections: list[Connection]
    start_ns: int
    end_ns: int  # later than every log time

    def read_records(self, connections: Collection[Connection], start_ns: int) -> Iterator[Record]:
        """Yield the messages logged at or after `start_ns`. Raises one of STORAGE_ERRORS at corrupt data."""
        raise NotImplementedError


class Ros1Storage(Storage):
    def __init__(self, path: Path) -> None:
        self._path, self._reader = path, rosbag1.Reader(path)
        self._reader.open()
        self.connections, self.start_ns = self._reader.connections, self._reader.start_time
        self.end_ns = self._reader.end_time
        assert self._reader.bio is not None
        self._reader.bio.close()

    def read_records(self, connections: Collection[Connection], start_ns: int) -> Iterator[Record]:
        reader = copy(self._reader)
        reader.current_chunk = -1, BytesIO()
        # rosbags would step through the index from its start.
        reader.indexes = {
            key: index[bisect_left(index, start_ns, key=lambda entry: entry.time) :]
            for key, index in reader.indexes.items()
        }
        with self._path.open("rb") as reader.bio:
            yield from reader.messages(connections)


class McapStorage(Storage):
    def __init__(self, path: Path) -> None:
        self._path, self._reader = path, McapReader(path)
        self._reader.open()
        self.connections, self.start_ns = self._reader.connections, self._reader.metadata.start_time
        self.end_ns = self._reader.metadata.end_time
        assert self._reader.bio is not None
        self._reader.bio.close()

    def read_records(self, connections: Collection[Connection], start_ns: int) -> Iterator[Record]:
        reader = copy(self._reader)
        with self._path.open("rb") as reader.bio:
            # Without a chunk index, `messages` refuses log times that are out of order across topics.
            yield from (reader.messages if reader.chunks else reader.messages_scan)(connections, start_ns)


class SqliteStorage(Storage):
    def __init__(self, path: Path) -> None:
        self._reader = Sqlite3Reader(Path(quote(str(path))))  # rosbags puts the path into a URI unescaped
        self._reader.open()
        self.connections, self.start_ns = self._reader.connections, self._reader.metadata.start_time
        self.end_ns = self._reader.metadata.end_time

    def read_records(self, connections: Collection[Connection], start_ns: int) -> Iterator[Record]:
        return self._reader.messages(connections, start_ns)
