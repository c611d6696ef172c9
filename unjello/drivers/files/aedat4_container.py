"""The AEDAT 4 container: a header, compressed FlatBuffers packets from several streams, and an index.

dv-processing is not used for reading, because it holds the GIL, refuses a truncated file and hangs on a corrupt one.
"""

import struct
import xml.etree.ElementTree as ElementTree
from bisect import bisect_right
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import BinaryIO

import lz4.frame
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.drivers.files.flatbuffer import PARSE_ERRORS, Table
from unjello.drivers.files.lz4_batch import PADDING_BYTES, Lz4BatchDecoder

MAGIC = b"#!AER-DAT4.0\r\n"
MAX_PACKET_BYTES = 1 << 30
_MAX_HEADER_BYTES = 1 << 24
_SEARCH_BYTES = 1 << 18
_BATCH_BYTES, _MAX_BATCH_PACKETS = 1 << 20, 64
_PACKET_HEADER = struct.Struct("<ii")  # stream ID, payload size
_SIZE_PREFIX_BYTES = 4
_CORRUPTION_ERRORS = (*PARSE_ERRORS, RuntimeError, zstd.ZstdError)


@dataclass(frozen=True)
class _Codec:
    magic: bytes  # at the start of each payload
    decompress: Callable[[bytes | memoryview], bytes]


_LZ4 = _Codec(b"\x04\x22\x4d\x18", lz4.frame.decompress)
_ZSTD = _Codec(b"\x28\xb5\x2f\xfd", lambda payload: zstd.ZstdDecompressor().decompress(payload))
_CODECS = {0: _Codec(b"", bytes), 1: _LZ4, 2: _LZ4, 3: _ZSTD, 4: _ZSTD}  # by the header's compression field


@dataclass(frozen=True)
class Stream:
    id: int
    kind: str  # EVTS, FRME, TRIG, IMUS...
    size: Size
    camera: str


class Container:
    """Reads skip corrupt packets and set `is_damaged`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                file.seek(len(MAGIC))
                header = Table(file.read(min(struct.unpack("<I", file.read(4))[0], _MAX_HEADER_BYTES)), 0)
                self._codec = _CODECS[header.read_scalar(0, "i")]
                index_position = header.read_scalar(1, "q", -1)
                self.streams = _parse_streams(bytes(header.read_vector(2)))
            except (*_CORRUPTION_ERRORS, LookupError, ElementTree.ParseError) as error:
                raise UnjelloError(f"The header of {path} is damaged, so its streams are unknown.") from error
            self._start, file_bytes = file.tell(), file.seek(0, 2)
            # A writer that is still running, or was killed, has written no index. That alone loses no data.
            self._end = min(index_position, file_bytes) if index_position >= self._start else file_bytes
            self.is_damaged = index_position >= file_bytes
            packets = self._read_index(file)
            if packets is None:
                packets = np.array(list(self._scan_headers(file)), np.int64).reshape(-1, 3)
        self._extents = {id: np.ascontiguousarray(packets[packets[:, 0] == id, 1:]) for id in self.streams}

    def read_packets[T](self, stream: Stream, parse: Callable[[Table], T], first_index: int = 0) -> Iterator[T]:
        """Yield the result of `parse` for each packet of `stream`."""
        with self.path.open("rb") as file:
            for start, end in self._extents[stream.id][first_index:]:
                file.seek(start)
                yield from self._parse_packet(parse, file.read(end - start))

    def read_batches[T](self, stream: Stream, parse: Callable[[Table], T], first_index: int = 0) -> Iterator[list[T]]:
        """Like `read_packets` for many small packets. Results may be views of a buffer that the next batch reuses."""
        extents, decoder, data = self._extents[stream.id][first_index:], Lz4BatchDecoder(), np.empty(0, np.uint8)
        with self.path.open("rb", buffering=0) as file:
            while len(extents):
                batch = extents[:_MAX_BATCH_PACKETS] - file.seek(extents[0, 0])
                batch = batch[: max(np.count_nonzero(batch[:, 1] <= _BATCH_BYTES), 1)]
                extents, byte_count = extents[len(batch) :], batch[-1, 1]
                if len(data) < byte_count + PADDING_BYTES:
                    data = np.empty(byte_count + PADDING_BYTES, np.uint8)
                data[file.readinto(data.data[:byte_count]) : byte_count] = 0
                contents = decoder.decompress(data, batch) if self._codec is _LZ4 else [None] * len(batch)
                yield [
                    result
                    for (start, end), content in zip(batch.tolist(), contents, strict=True)
                    for result in self._parse_packet(parse, data.data[start:end], content)
                ]

    def find_packet(self, stream: Stream, parse_time_us: Callable[[Table], int | None], time_us: float) -> int:
        """Return the index of the last packet that starts at or before `time_us`, or 0.

        The times come from the packets, because those in the index are wrong in some files.
        """

        def read_start_us(index: int) -> float:
            times_us = self.read_packets(stream, parse_time_us, index)
            return next((t_us for t_us in times_us if t_us is not None), inf)

        if time_us == -inf:
            return 0
        indices = range(len(self._extents[stream.id]))
        return max(bisect_right(indices, min(time_us, 2.0**63), key=read_start_us) - 1, 0)

    def _parse_packet[T](
        self, parse: Callable[[Table], T], payload: bytes | memoryview, content: memoryview | None = None
    ) -> list[T]:
        """Return one result, or none for a corrupt packet. `content` is `payload` if it is already decompressed."""
        try:
            return [parse(Table(content or self._codec.decompress(payload), _SIZE_PREFIX_BYTES))]
        except _CORRUPTION_ERRORS:
            self.is_damaged = True
            return []

    def _read_index(self, file: BinaryIO) -> np.ndarray | None:
        """Return rows of stream ID, payload start and payload end, if the index exactly covers the data section."""
        with suppress(*_CORRUPTION_ERRORS):
            file_bytes = file.seek(0, 2)
            file.seek(self._end)
            index = Table(self._codec.decompress(file.read(min(file_bytes - self._end, MAX_PACKET_BYTES))), 4)
            (headers,) = index.read_columns(0, {1: "<i8"})
            ids, sizes = headers.view("<i4").reshape(-1, 2).T.astype(np.int64)
            ends = self._start + np.cumsum(sizes + _PACKET_HEADER.size)
            if ends[-1] == self._end and sizes.min() > 0 and np.isin(ids, list(self.streams)).all():
                return np.column_stack([ids, ends - sizes, ends])
        return None

    def _scan_headers(self, file: BinaryIO) -> Iterator[tuple[int, int, int]]:
        """Yield the rows of `_read_index` from the packet headers."""
        position = self._start
        while position < self._end:
            if (header := self._read_header(file, position)) is None:
                self.is_damaged, position = True, self._find_next_header(file, position)
            else:
                stream_id, size = header
                position += _PACKET_HEADER.size + size
                yield stream_id, position - size, position

    def _read_header(self, file: BinaryIO, position: int) -> tuple[int, int] | None:
        """Return the stream ID and payload size, or None if there is no valid packet header at `position`."""
        file.seek(position)
        data = file.read(12).ljust(12, b"\0")
        stream_id, size = _PACKET_HEADER.unpack_from(data)
        # An uncompressed payload starts with its own size.
        magic = self._codec.magic or struct.pack("<I", max(size - _SIZE_PREFIX_BYTES, 0))
        is_in_bounds = 8 < size <= min(MAX_PACKET_BYTES, self._end - position - _PACKET_HEADER.size)
        return (stream_id, size) if is_in_bounds and stream_id in self.streams and data[8:] == magic else None

    def _find_next_header(self, file: BinaryIO, position: int) -> int:
        identifiers = {stream.kind.encode() for stream in self.streams.values()}
        patterns, pattern_offset = ({self._codec.magic}, 8) if self._codec.magic else (identifiers, 16)
        for start in range(position + 1, self._end, _SEARCH_BYTES):
            file.seek(start + pattern_offset)
            block, offset = file.read(_SEARCH_BYTES + 3), -1
            while matches := [match for pattern in patterns if (match := block.find(pattern, offset + 1)) >= 0]:
                offset = min(matches)
                if self._read_header(file, start + offset):
                    return start + offset
        return self._end


def _parse_streams(description: bytes) -> dict[int, Stream]:
    streams = {}
    for node in ElementTree.fromstring(description).findall("node[@name='outInfo']/node"):
        values = {attribute.get("key"): attribute.text or "" for attribute in node.iter("attr")}
        stream_id, size = int(node.attrib["name"]), (int(values.get("sizeX", 0)), int(values.get("sizeY", 0)))
        streams[stream_id] = Stream(stream_id, values["typeIdentifier"], size, values.get("source", ""))
    return streams
