"""Reads the events, frames, triggers and IMU samples of an `.aedat4` file."""

from collections.abc import Iterator
from functools import cached_property
from math import inf
from pathlib import Path

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.event_validation import is_valid_packet, sanitize_events
from unjello.core.events import EVENT_DTYPE, Size
from unjello.core.frames import Frame
from unjello.core.imu import convert_inivation_imu
from unjello.core.source import validate_size
from unjello.core.triggers import make_edges
from unjello.drivers.files.aedat4_container import Container, Stream
from unjello.drivers.files.bit_depth import find_bit_depth
from unjello.drivers.files.flatbuffer import Table
from unjello.drivers.files.readers import EventReader, FrameReader

# The line's level after a rising edge, a falling edge and a pulse. Other trigger types are internal to the camera.
EXTERNAL_LEVELS = {1: 1, 2: 0, 3: 1}
_MAX_EXPOSURE_US = 60_000_000
_ELEMENTS = 0  # the only field of an event, trigger or IMU packet
# Fields of a frame packet.
_TIMESTAMP, _EXPOSURE_START, _EXPOSURE_END, _FORMAT, _WIDTH, _HEIGHT, _PIXELS, _EXPOSURE = 0, 3, 4, 5, 6, 7, 10, 11


def open_aedat4(path: Path, camera: str | None = None) -> tuple[EventReader, FrameReader, list[str]]:
    """Return the readers, and a note if the file has more cameras. `camera` is a substring of a camera's name."""
    container = Container(path)
    event_streams, frame_streams, trigger_streams, imu_streams = (
        [stream for stream in container.streams.values() if stream.kind == kind]
        for kind in ("EVTS", "FRME", "TRIG", "IMUS")
    )
    streams = event_streams + frame_streams
    if not streams:
        raise UnjelloError(f"{path} has neither an event stream nor a frame stream.")
    names = ", ".join(sorted({repr(stream.camera) for stream in streams}))
    requested = [stream for stream in streams if camera and camera.lower() in stream.camera.lower()]
    if camera and not requested:
        raise UnjelloError(f"{path} has no camera {camera!r}, only {names}.")
    # A frame-only camera is the one to correct. Otherwise, the streams of one camera belong together.
    event_cameras = {stream.camera for stream in event_streams}
    frames = min(frame_streams, key=lambda s: (s not in requested, s.camera in event_cameras), default=None)
    events = min(event_streams, key=lambda s: (s not in requested, not _is_same_camera(s, frames)), default=None)
    triggers, imu = (
        min(candidates, key=lambda stream: not _is_same_camera(stream, events), default=None)
        for candidates in (trigger_streams, imu_streams)
    )
    notes = []
    if max(len(event_streams), len(frame_streams)) > 1:
        used = " and ".join(f"the {kind} of {s.camera!r}" for kind, s in (("events", events), ("frames", frames)) if s)
        notes.append(f"{path.name} holds {names}. Unjello uses {used}; `camera` selects another.")
    return (
        _Aedat4EventReader(container, events, triggers, imu),
        _Aedat4FrameReader(container, frames) if frames else FrameReader(),
        notes,
    )


def _is_same_camera(stream: Stream, other: Stream | None) -> bool:
    return other is not None and stream.camera == other.camera


class _Aedat4EventReader(EventReader):
    def __init__(
        self, container: Container, events: Stream | None, triggers: Stream | None, imu: Stream | None
    ) -> None:
        self._container, self._events, self._triggers, self._imu = container, events, triggers, imu
        self.size = validate_size(events.size, f"The sensor of {container.path}") if events else None

    @property
    def is_damaged(self) -> bool:  # type: ignore[override]
        return self._container.is_damaged

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        if self._events is not None:
            first_index = self._container.find_packet(self._events, _parse_first_event_us, start_us)
            for packets in self._container.read_batches(self._events, _parse_event_words, first_index):
                if any(map(len, packets)):
                    yield from self._merge_packets(packets, self._events.size)

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        if self._imu is not None:
            first_index = self._container.find_packet(self._imu, _parse_first_imu_us, start_us)
            yield from filter(len, self._container.read_packets(self._imu, _parse_imu, first_index))

    def read_trigger_edges(self) -> np.ndarray:
        return self._edges

    @cached_property
    def _edges(self) -> np.ndarray:
        packets = self._container.read_packets(self._triggers, _parse_edges) if self._triggers else ()
        return np.concatenate([make_edges([], []), *packets])

    def _merge_packets(self, packets: list[np.ndarray], size: Size) -> Iterator[np.ndarray]:
        """Files hold hundreds of packets per frame, and every later stage has a cost per packet."""
        events = np.concatenate(packets).view(EVENT_DTYPE)
        if is_valid_packet(events, size):
            yield events
            return
        for words in filter(len, packets):
            events = sanitize_events(words.copy().view(EVENT_DTYPE), size)
            self._container.is_damaged |= events.nbytes < words.nbytes
            if len(events):
                yield events


class _Aedat4FrameReader(FrameReader):
    def __init__(self, container: Container, stream: Stream) -> None:
        self._container, self._stream = container, stream
        self._bits = find_bit_depth(container.read_packets(stream, _parse_image), [container.path], stream.id)

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        first_index = self._container.find_packet(self._stream, _parse_timestamp_us, start_us)
        return self._container.read_packets(self._stream, self._parse_frame, first_index)

    def _parse_frame(self, packet: Table) -> Frame:
        start_us, end_us = packet.read_scalar(_EXPOSURE_START, "q"), packet.read_scalar(_EXPOSURE_END, "q")
        exposure_us = packet.read_scalar(_EXPOSURE, "q") or end_us - start_us
        if not 0 <= exposure_us <= _MAX_EXPOSURE_US:
            raise ValueError(f"exposure_us is out of range: {exposure_us}")
        return Frame(_parse_image(packet), _parse_timestamp_us(packet), exposure_us, self._bits)


def _parse_event_words(packet: Table) -> np.ndarray:
    """Return two int64 per event, which numpy copies much faster than a structured dtype."""
    return np.frombuffer(packet.read_vector(_ELEMENTS, EVENT_DTYPE.itemsize), np.int64)


def _parse_first_event_us(packet: Table) -> int | None:
    return next(iter(_parse_event_words(packet)[:1].tolist()), None)


def _parse_imu(packet: Table) -> np.ndarray:
    """A sample's fields are the timestamp, the temperature, and three axes each of accelerometer and gyroscope."""
    t_us, *axes = packet.read_columns(_ELEMENTS, {0: "<i8", **dict.fromkeys(range(2, 8), "<f4")})
    with np.errstate(invalid="ignore"):  # corrupt data may hold signaling NaNs
        return convert_inivation_imu(t_us, np.column_stack(axes[:3]), np.column_stack(axes[3:]))


def _parse_first_imu_us(packet: Table) -> int | None:
    return next(iter(_parse_imu(packet)["t"][:1].tolist()), None)


def _parse_edges(packet: Table) -> np.ndarray:
    t_us, kinds = packet.read_columns(_ELEMENTS, {0: "<i8", 1: "i1"})
    is_external = np.isin(kinds, list(EXTERNAL_LEVELS))
    return make_edges(t_us[is_external], [EXTERNAL_LEVELS[kind] for kind in kinds[is_external].tolist()])


def _parse_timestamp_us(packet: Table) -> int:
    """Older files store mid-exposure in the main timestamp, and the exposure's start and end in their own fields."""
    start_us = packet.read_scalar(_EXPOSURE_START, "q")
    return start_us if start_us or packet.read_scalar(_EXPOSURE_END, "q") else packet.read_scalar(_TIMESTAMP, "q")


def _parse_image(packet: Table) -> np.ndarray:
    """The format is an OpenCV 4 type code: the depth in the low three bits, and the channel count minus 1 above."""
    extra_channels, depth = divmod(packet.read_scalar(_FORMAT, "b"), 8)
    if depth not in (0, 2) or extra_channels not in (0, 2, 3):
        raise UnjelloError("The frames must be gray, BGR or BGRA, with unsigned 8 or 16 bits.")
    width, height = validate_size((packet.read_scalar(_WIDTH, "h"), packet.read_scalar(_HEIGHT, "h")), "A frame")
    samples = np.frombuffer(packet.read_vector(_PIXELS), np.uint16 if depth else np.uint8)
    pixels = samples.reshape(height, width, extra_channels + 1)
    return np.array(pixels[..., :3] if extra_channels else pixels[..., 0])
