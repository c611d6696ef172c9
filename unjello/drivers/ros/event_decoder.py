"""Decodes the serialized messages of one event topic, from a bag or from DDS."""

import struct
from typing import NamedTuple

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.event_validation import sanitize_events
from unjello.core.events import EVENT_DTYPE, Size
from unjello.core.source import validate_size
from unjello.core.triggers import EDGE_DTYPE, make_edges
from unjello.drivers.files.raw_decoder import RawDecoder
from unjello.drivers.files.raw_header import RawHeader
from unjello.drivers.ros import event_kernels, messages

EVT3_WRAP_US = 1 << 24
TRIGGER_ENCODING = "trigger"
ARRAY_ENCODING = "array"  # dvs_msgs and prophesee_event_msgs, which have no encoding field
SENSOR_TIME_ENCODINGS = "evt3", "mono", TRIGGER_ENCODING  # the others are on the ROS clock
_PACKET_ENCODINGS = *SENSOR_TIME_ENCODINGS, "libcaer", "libcaer_cmp"
_NO_EDGES, _NO_EVENTS = np.empty(0, EDGE_DTYPE), np.empty(0, EVENT_DTYPE)


def _make_record_dtype(offsets: list[int], size: int) -> np.dtype:
    names, formats = ["x", "y", "seconds", "nanoseconds", "polarity"], ["<u2", "<u2", "<u4", "<u4", "u1"]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


# CDR aligns each field and not the struct, so every event after the first starts 2 bytes before a 4-byte boundary.
_PACKED_RECORD = _make_record_dtype([0, 2, 4, 8, 12], 13)
_CDR_RECORD = _make_record_dtype([1, 3, 7, 11, 15], 16)


class EventMessage(NamedTuple):
    events: np.ndarray  # sorted and inside `size`
    edges: np.ndarray
    size: Size
    encoding: str
    start_us: int | None  # the time that `header.stamp` refers to, on the clock of `events`
    lost_message_count: int = 0  # immediately before this message, by the sequence numbers


class EventDecoder:
    """EVT3 carries state from message to message, so one decoder reads one topic in order."""

    def __init__(self, type_name: str, is_ros1: bool = False) -> None:
        self._type_name, self._is_ros1 = type_name, is_ros1
        self._evt3: RawDecoder | None = None
        self._sequence_number: int | None = None
        self.is_damaged = False

    def reset(self) -> None:
        """Discard the stream state. EVT3 time then restarts within its first 24-bit period."""
        self._evt3 = None

    def decode(self, data: bytes) -> EventMessage:
        """Raises UnjelloError for an unsupported encoding, and one of DECODE_ERRORS for a corrupt message."""
        if self._type_name in messages.EVENT_ARRAY_TYPES:
            return self._decode_array(data)
        packet = messages.deserialize(self._type_name, data, self._is_ros1)
        encoding, size, payload = packet.encoding, (packet.width, packet.height), packet.events
        if encoding not in _PACKET_ENCODINGS:
            raise UnjelloError(
                f"The event encoding {encoding[:40]!r} is not supported. Unjello reads {', '.join(_PACKET_ENCODINGS)}."
            )
        if packet.is_bigendian:
            raise UnjelloError(f"Big-endian {encoding} events are not supported.")
        if encoding != TRIGGER_ENCODING:
            validate_size(size, "The event sensor")
        step = 1 if self._sequence_number is None else packet.seq - self._sequence_number
        self._sequence_number, lost_count = packet.seq, max(step - 1, 0)
        if encoding == "evt3":
            if self._evt3 is None or self._evt3.header.size != size or step not in (0, 1):
                self._evt3 = RawDecoder(RawHeader("EVT3", size))
            events, edges = self._evt3.decode(payload.tobytes())
            self.is_damaged |= self._evt3.is_damaged
            start_us = int(events["t"][0]) if len(events) else self._evt3.time_us
            return EventMessage(events, edges, size, encoding, start_us, lost_count)
        time_base_ns = packet.time_base % (1 << 63)
        if encoding == "libcaer_cmp":
            words = event_kernels.decode_compressed_libcaer(payload.view("<u2"), time_base_ns // 1000)
        elif encoding == "libcaer":
            words = event_kernels.decode_libcaer(payload.view("<i8"), time_base_ns // 1000)
        else:
            words = event_kernels.decode_mono(payload.view("<i8"), time_base_ns)
        events, edges = words.view(EVENT_DTYPE), _NO_EDGES
        if encoding == TRIGGER_ENCODING:
            events, edges = _NO_EVENTS, make_edges(events["t"], events["on"], events["y"] & 0xFF)
        return EventMessage(self._sanitize(events, size), edges, size, encoding, time_base_ns // 1000, lost_count)

    def _decode_array(self, data: bytes) -> EventMessage:
        """Read the columns in place: a generic deserializer would create an object for each event."""
        if not self._is_ros1 and data[:2] != b"\0\1":
            raise ValueError("the message is not little-endian CDR")
        offset = 16 + struct.unpack_from("<I", data, 12)[0]  # the end of header.frame_id
        offset += 0 if self._is_ros1 else -offset % 4
        height, width, count = struct.unpack_from("<III", data, offset)
        offset += 12
        runs = [(_PACKED_RECORD, count)]
        if count and not self._is_ros1:
            runs = [(_PACKED_RECORD, 1), (_CDR_RECORD, count - 1)]
        if not 0 <= len(data) - offset - sum(dtype.itemsize * length for dtype, length in runs) < 4:
            raise ValueError(f"{len(data)} bytes do not match {count} events")
        pieces = []
        for dtype, length in runs:
            records = np.frombuffer(data, dtype, length, offset)
            pieces.append(event_kernels.decode_event_array(*(records[name] for name in dtype.names or ())))
            offset += records.nbytes
        size = validate_size((width, height), "The event sensor")
        events = self._sanitize(np.concatenate(pieces).view(EVENT_DTYPE), size)
        return EventMessage(events, _NO_EDGES, size, ARRAY_ENCODING, int(events["t"][0]) if len(events) else None)

    def _sanitize(self, events: np.ndarray, size: Size) -> np.ndarray:
        valid_events = sanitize_events(events, size)
        self.is_damaged |= len(valid_events) < len(events)
        return valid_events
