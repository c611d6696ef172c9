"""Rebuilds the index of a bag file that rosbags refuses, as after a crash, a full disk or an interrupted copy."""

import bz2
import mmap
import re
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from compression import zstd
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import apsw
import lz4.frame
from rosbags.interfaces import (
    Connection,
    ConnectionExtRosbag1,
    ConnectionExtRosbag2,
    MessageDefinition,
    MessageDefinitionFormat,
)
from rosbags.rosbag1.reader import Header, RecordType, read_bytes, read_uint32
from rosbags.rosbag2 import storage_mcap
from rosbags.rosbag2.metadata import parse_qos
from rosbags.typesys.msg import normalize_msgtype

from unjello.drivers.ros.storage import STORAGE_ERRORS, Record, Storage

_Message = tuple[int, int, bytes]  # connection ID, log time and data
_BlockReader = Callable[[], Iterator[_Message]]

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_MAX_CHUNK_BYTES = 1 << 30
_MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK, _MCAP_LAST_OPCODE = 3, 4, 5, 6, 15
_MAX_SQLITE_ROW_ID = 1 << 40


class _Block(NamedTuple):
    read: _BlockReader
    connection_ids: frozenset[int]
    end_ns: int


class RecoveredStorage(Storage):
    """A file as a sequence of blocks that can be read independently. Opening it takes one pass over the file."""

    def __init__(self, path: Path) -> None:
        self._connections: dict[int, Connection] = {}
        self._blocks: list[_Block] = []
        self.start_ns, self.end_ns = 1 << 63, 0
        counts = Counter[int]()
        for read in self._find_blocks(path):
            if entries := [entry[:2] for entry in _read_until_error(read)]:
                connection_ids, log_times_ns = zip(*entries, strict=True)
                counts.update(connection_ids)
                self._blocks.append(_Block(read, frozenset(connection_ids), max(log_times_ns) + 1))
                self.start_ns = min(self.start_ns, *log_times_ns)
                self.end_ns = max(self.end_ns, self._blocks[-1].end_ns)
        self.connections = [each._replace(msgcount=counts[key]) for key, each in self._connections.items()]

    def read_records(self, connections: Collection[Connection], start_ns: int) -> Iterator[Record]:
        requested = {connection.id: connection for connection in connections}
        for block in self._blocks:
            if block.end_ns > start_ns and not block.connection_ids.isdisjoint(requested):
                for connection_id, log_time_ns, data in _read_until_error(block.read):
                    if connection_id in requested and log_time_ns >= start_ns:
                        yield requested[connection_id], log_time_ns, data

    def _find_blocks(self, path: Path) -> Iterator[_BlockReader]:
        raise NotImplementedError

    def _add_connection(self, key: int, topic: str, type_name: str, definition: MessageDefinition, ext: Any) -> None:
        self._connections.setdefault(key, Connection(key, topic, type_name, definition, "", 0, ext, self))


class _RecordFile(RecoveredStorage):
    """A sequence of length-prefixed records, of which some are compressed chunks of further records."""

    _MAGIC: bytes
    _CHUNK_START: re.Pattern[bytes]  # finds the next chunk after corrupt data

    def _find_blocks(self, path: Path) -> Iterator[_BlockReader]:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        offset = len(self._MAGIC) if data[: len(self._MAGIC)] == self._MAGIC else len(data)
        while offset < len(data):
            try:
                end = self._find_record_end(data, offset)
                yield partial(self._read_span, data, offset, end)
            except STORAGE_ERRORS:
                end = len(data) + 1
            if end > len(data):
                next_chunk = self._CHUNK_START.search(data, offset + 1)
                end = next_chunk.start() if next_chunk else end
            offset = end

    def _read_span(self, data: mmap.mmap, start: int, end: int) -> Iterator[_Message]:
        return self._parse_records(data[start : min(end, start + _MAX_CHUNK_BYTES)])

    def _find_record_end(self, data: mmap.mmap, offset: int) -> int:
        raise NotImplementedError

    def _parse_records(self, data: bytes) -> Iterator[_Message]:
        raise NotImplementedError


class RecoveredMcap(_RecordFile):
    _MAGIC = b"\x89MCAP0\r\n"
    _CHUNK_START = re.compile(rb"\x06.{4}\0{4}.{20}\0{4}.{4}(\x04\0{3}zstd|\x03\0{3}lz4|\0{4}).{4}\0{4}", re.DOTALL)

    def __init__(self, path: Path) -> None:
        self._schemas: dict[int, storage_mcap.Schema] = {}
        super().__init__(path)

    def _find_record_end(self, data: mmap.mmap, offset: int) -> int:
        opcode, length = struct.unpack_from("<BQ", data, offset)
        if not 0 < opcode <= _MCAP_LAST_OPCODE or length > _MAX_CHUNK_BYTES:
            raise ValueError(f"no MCAP record at {offset}")
        return offset + 9 + length

    def _parse_records(self, data: bytes) -> Iterator[_Message]:
        stream, read_string = BytesIO(data), storage_mcap.read_string
        while stream.tell() < len(data):
            opcode, length = struct.unpack("<BQ", stream.read(9))
            record = BytesIO(stream.read(length) if opcode == _MCAP_CHUNK else storage_mcap.read_exact(stream, length))
            if opcode == _MCAP_MESSAGE:
                channel_id, _, log_time_ns, _ = struct.unpack("<HIQQ", record.read(22))
                yield channel_id, log_time_ns, record.read()
            elif opcode == _MCAP_CHUNK:
                record.seek(28)
                compression, (size,) = read_string(record), struct.unpack("<Q", record.read(8))
                yield from self._parse_records(_decompress_prefix(compression, record.read(size)))
            elif opcode == _MCAP_SCHEMA:
                (key,) = struct.unpack("<H", record.read(2))
                self._schemas[key] = storage_mcap.Schema(key, *(read_string(record) for _ in range(3)))
            elif opcode == _MCAP_CHANNEL:
                key, schema_id = struct.unpack("<HH", record.read(4))
                if key not in self._connections and (schema := self._schemas.get(schema_id)):
                    topic, encoding = read_string(record), read_string(record)
                    ext = ConnectionExtRosbag2(encoding, storage_mcap.get_qos(storage_mcap.read_bytes(record)))
                    self._add_connection(key, topic, schema.name, storage_mcap.get_msgdef(schema), ext)


class RecoveredRos1(_RecordFile):
    _MAGIC = b"#ROSBAG V2.0\n"
    _CHUNK_START = re.compile(rb"[\x28\x29]\0{3}.{0,33}\x04\0{3}op=\x05", re.DOTALL)

    def _find_record_end(self, data: mmap.mmap, offset: int) -> int:
        (header_length,) = struct.unpack_from("<I", data, offset)
        (length,) = struct.unpack_from("<I", data, offset + 4 + header_length)
        header = Header.read(BytesIO(data[offset : offset + 4 + min(header_length, 1 << 16)]))
        # The recorder writes a chunk's length when the chunk is complete.
        is_unfinished = header.get_uint8("op") == RecordType.CHUNK and not length
        return len(data) + 1 if is_unfinished else offset + 8 + header_length + length

    def _parse_records(self, data: bytes) -> Iterator[_Message]:
        stream = BytesIO(data)
        while stream.tell() < len(data):
            header, length = Header.read(stream), read_uint32(stream)
            if (record_type := header.get_uint8("op")) == RecordType.CHUNK:
                chunk = _decompress_prefix(header.get_string("compression"), stream.read(length or -1))
                yield from self._parse_records(chunk)
                continue
            body = read_bytes(stream, length)
            if record_type == RecordType.MSGDATA:
                yield header.get_uint32("conn"), header.get_time("time"), body
            elif record_type == RecordType.CONNECTION:
                fields = Header.read(BytesIO(struct.pack("<I", length) + body))
                self._add_connection(
                    header.get_uint32("conn"),
                    header.get_string("topic"),
                    normalize_msgtype(fields.get_string("type")),
                    MessageDefinition(MessageDefinitionFormat.MSG, fields.get_string("message_definition")),
                    ConnectionExtRosbag1(None, int(fields.get("latching") == b"1")),
                )


class RecoveredSqlite(RecoveredStorage):
    def _find_blocks(self, path: Path) -> Iterator[_BlockReader]:
        database = apsw.Connection(
            f"file:{quote(str(path))}?immutable=1", flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        )
        database.execute("PRAGMA writable_schema = ON")  # accepts a file that is shorter than its header states
        definitions = {}
        with suppress(apsw.Error):  # the table exists since Iron
            query = "SELECT topic_type, encoded_message_definition FROM message_definitions WHERE encoding = 'ros2msg'"
            definitions = dict(database.execute(query))
        for key, topic, type_name, encoding, *rest in database.execute("SELECT * FROM topics").fetchall():
            text = definitions.get(type_name, "")
            definition = MessageDefinition(MessageDefinitionFormat.MSG if text else MessageDefinitionFormat.NONE, text)
            ext = ConnectionExtRosbag2(str(encoding), parse_qos(str(rest[0])) if rest else [])
            self._add_connection(int(key), str(topic), str(type_name), definition, ext)  # type: ignore[arg-type]

        def read_row(row_id: int) -> Iterator[Any]:
            return database.execute("SELECT topic_id, timestamp, data FROM messages WHERE id = ?", (row_id,))

        next_id, skip_count = 0, 1
        while next_id < _MAX_SQLITE_ROW_ID:
            try:
                while row := database.execute("SELECT min(id) FROM messages WHERE id >= ?", (next_id,)).get:
                    yield partial(read_row, row)
                    next_id, skip_count = max(row, next_id) + 1, 1
                return
            except apsw.Error:
                next_id, skip_count = next_id + skip_count, skip_count * 5 // 4 + 1


def _read_until_error(read: _BlockReader) -> Iterator[_Message]:
    with suppress(*STORAGE_ERRORS):
        yield from read()


def _decompress_prefix(compression: str, data: bytes) -> bytes:
    """Return as much as can be decompressed from a possibly truncated chunk."""
    return data if compression in ("", "none") else _DECOMPRESSORS[compression]().decompress(data, _MAX_CHUNK_BYTES)
