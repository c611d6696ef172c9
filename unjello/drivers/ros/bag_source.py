"""A ROS bag as a source. Events, frames and IMU samples are all on the ROS clock."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import batched
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.event_validation import is_valid_packet
from unjello.core.events import EVENT_DTYPE
from unjello.core.files import fingerprint
from unjello.core.frames import Frame, infer_bit_depth
from unjello.core.imu import make_imu_samples
from unjello.core.rig import Rig
from unjello.core.rig_file import get_rig_path, load_rig
from unjello.core.source import Source
from unjello.core.triggers import EDGE_DTYPE
from unjello.drivers.ros import messages
from unjello.drivers.ros.bag import Bag, Topic
from unjello.drivers.ros.bag_events import EventTopicReader
from unjello.drivers.ros.bag_files import METADATA_NAME
from unjello.drivers.ros.images import decode_image
from unjello.drivers.ros.topics import read_first_message, select_topics

_MIN_BATCH_EVENTS, _MAX_BATCH_MESSAGES = 20_000, 16  # later stages have a cost per packet
_IMU_BATCH_SIZE = 256
_BIT_DEPTH_SAMPLE_COUNT = 16


class BagSource(Source):
    path: Path

    def __init__(self, path: Path, camera: str | None = None) -> None:
        """`camera` names topics, separated by commas, where several fit."""
        self.bag = Bag(path)
        self.path, self.name, self.notes = self.bag.path, self.bag.path.absolute().name, self.bag.notes
        self.topics = select_topics(self.bag, camera)
        self._events = EventTopicReader(self.bag, self.topics.events) if self.topics.events else None
        first_frame = self._read_first_frame()
        self._bits = self._infer_bit_depth() if first_frame and first_frame.image.itemsize > 1 else 0
        self.has_events, self.has_frames = self._events is not None, first_frame is not None
        if self._events is not None:
            self.event_size = self._events.size
        elif first_frame is not None:
            self.event_size = first_frame.size
        else:
            raise UnjelloError(f"{self.path} has no events and no readable image.")
        self.frame_intrinsics = self._read_intrinsics(first_frame) if first_frame else None

    @property
    def rig(self) -> Rig | None:
        return load_rig(path) if (path := get_rig_path(self.path)).exists() else None

    @property
    def is_damaged(self) -> bool:
        return self.bag.is_damaged

    @property
    def input_paths(self) -> Sequence[Path]:
        return [*self.bag.files, *(p for p in (self.path / METADATA_NAME, get_rig_path(self.path)) if p.exists())]

    @property
    def fingerprint(self) -> str:
        return fingerprint(*self.bag.files) + hashlib.sha256(repr(self.topics).encode()).hexdigest()[:8]

    def read_frames(self, start_us: float = -inf) -> Iterator[Frame]:
        for timestamp_us, image in self._read_images(start_us):
            self._bits = infer_bit_depth(image, self._bits)
            yield Frame(image, timestamp_us, bits=self._bits)

    def read_timestamps_us(self) -> np.ndarray:
        return self._frame_timestamps_us

    def read_events(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        batch, event_count = list[np.ndarray](), 0
        for message in self._events.read(start_us) if self._events else ():
            if len(message.events):
                batch.append(message.events)
                event_count += len(message.events)
            if event_count >= _MIN_BATCH_EVENTS or len(batch) >= _MAX_BATCH_MESSAGES:
                yield from self._merge_packets(batch)
                batch, event_count = [], 0
        yield from self._merge_packets(batch)

    def read_imu(self, start_us: float = -inf) -> Iterator[np.ndarray]:
        for batch in batched(self._read_topic(self.topics.imu, start_us), _IMU_BATCH_SIZE, strict=False):
            vectors = np.array([messages.decode_imu(message) for _, message in batch])
            yield make_imu_samples([timestamp_us for timestamp_us, _ in batch], vectors[:, 0], vectors[:, 1])

    def read_trigger_edges(self) -> np.ndarray:
        return self._trigger_edges

    def get_event_gaps_us(self) -> Sequence[tuple[int, int]]:
        return sorted(self._events.gaps_us) if self._events else ()

    @cached_property
    def _trigger_edges(self) -> np.ndarray:
        reader = EventTopicReader(self.bag, self.topics.triggers) if self.topics.triggers else self._events
        decoded_messages = reader.read() if reader and reader.has_trigger_edges else ()
        return np.concatenate([np.empty(0, EDGE_DTYPE), *(each.edges for each in decoded_messages if len(each.edges))])

    @cached_property
    def _frame_timestamps_us(self) -> np.ndarray:
        return np.array([timestamp_us for timestamp_us, _ in self._read_topic(self.topics.images)], np.int64)

    def _merge_packets(self, packets: list[np.ndarray]) -> list[np.ndarray]:
        if len(packets) > 1:
            merged = np.concatenate([packet.view(np.int64) for packet in packets]).view(EVENT_DTYPE)
            if is_valid_packet(merged, self.event_size):
                return [merged]
        return packets

    def _read_topic(self, topic: Topic | None, start_us: float = -inf) -> Iterator[tuple[int, Any]]:
        if topic is None:
            return
        for message in self.bag.read_messages([topic], self.bag.find_log_time_ns(topic, start_us)):
            try:
                yield self.bag.get_timestamp_us(message), self.bag.deserialize(message)
            except messages.DECODE_ERRORS:
                self.bag.report_damage(f"Corrupt messages on {topic.name} were skipped.")

    def _read_images(self, start_us: float = -inf, is_strict: bool = False) -> Iterator[tuple[int, np.ndarray]]:
        """An unsupported encoding raises if `is_strict`. After a supported first image, it is corruption."""
        if (topic := self.topics.images) is None:
            return
        for timestamp_us, message in self._read_topic(topic, start_us):
            try:
                yield timestamp_us, decode_image(message)
            except (UnjelloError, ValueError) as error:
                if is_strict and isinstance(error, UnjelloError):
                    raise UnjelloError(f"{topic.name} in {self.name}: {error}") from error
                self.bag.report_damage(f"Corrupt messages on {topic.name} were skipped.")

    def _read_first_frame(self) -> Frame | None:
        return next((Frame(image, timestamp_us) for timestamp_us, image in self._read_images(is_strict=True)), None)

    def _infer_bit_depth(self) -> int:
        """Sample the whole bag, so that a dark start does not get another white level than the rest."""
        bits, topics = 0, list(filter(None, [self.topics.images]))
        for log_time_ns in np.linspace(self.bag.start_ns, self.bag.end_ns, _BIT_DEPTH_SAMPLE_COUNT, endpoint=False):
            with suppress(StopIteration, UnjelloError, *messages.DECODE_ERRORS):
                message = next(self.bag.read_messages(topics, int(log_time_ns)))
                bits = infer_bit_depth(decode_image(self.bag.deserialize(message)), bits)
        return bits

    def _read_intrinsics(self, frame: Frame) -> CameraIntrinsics | None:
        topic = self.topics.camera_info
        if topic is None or (message := read_first_message(self.bag, topic)) is None:
            return None
        try:
            return messages.decode_camera_info(message, frame.size)
        except UnjelloError as error:
            self.bag.add_note(f"{topic.name} is ignored: {error}")
            return None
