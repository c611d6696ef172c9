"""Writes corrected frames as a ROS 2 bag in one MCAP file, with the topics of a source bag."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from math import inf
from pathlib import Path
from typing import Any, Final, Self

import numpy as np
from rosbags.interfaces import (
    Connection,
    ConnectionExtRosbag1,
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.files import create_temporary_directory
from unjello.core.frames import Frame
from unjello.core.source import Source
from unjello.drivers.ros import messages
from unjello.drivers.ros.bag import Topic
from unjello.drivers.ros.bag_source import BagSource
from unjello.drivers.ros.images import DEFAULT_FRAME_ID, DEFAULT_NAMESPACE, encode_frame, encode_mask
from unjello.drivers.ros.topics import read_first_message

_ROSBAG2_VERSION: Final = 8  # its QoS format is the one that Humble reads too
_UNKNOWN_TYPE_HASH = "RIHS01_" + "0" * 64
_RANGE_MARGIN_NS = 500_000_000  # other topics are copied for this long around a partial export
_UNSET_DURATION = QosTime(0, 0)
_LATCHED_QOS = Qos(
    history=QosHistory.KEEP_LAST,
    depth=1,
    reliability=QosReliability.RELIABLE,
    durability=QosDurability.TRANSIENT_LOCAL,
    deadline=_UNSET_DURATION,
    lifespan=_UNSET_DURATION,
    liveliness=QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=_UNSET_DURATION,
    avoid_ros_namespace_conventions=False,
)


class BagWriter:
    """A context manager. `path` appears only if the block succeeds."""

    def __init__(self, path: Path, source: Source, start_us: float = -inf, end_us: float = inf) -> None:
        """`start_us` and `end_us` are frame timestamps that limit what is copied from a source bag."""
        self._path, self._source = path, source if isinstance(source, BagSource) else None
        self._range_us = start_us, end_us
        self._connections: dict[str, Connection] = {}
        self._namespace, self._frame_id = DEFAULT_NAMESPACE, DEFAULT_FRAME_ID
        self._log_delay_ns = 0  # from a frame's timestamp to its log time
        self._copier: _TopicCopier | None = None

    @property
    def copies_topics(self) -> bool:
        """Whether the source is a bag, whose IMU is then among the copied topics."""
        return self._source is not None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            directory = stack.enter_context(create_temporary_directory(self._path.parent)) / "bag"
            self._writer = Writer(directory, version=_ROSBAG2_VERSION, storage_plugin=StoragePlugin.MCAP)
            self._writer.open()
            stack.callback(self._writer.abort)
            if self._source is not None:
                self._prepare_copy(self._source)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                if self._copier is not None:
                    self._copier.copy_until(inf)
                self._writer.close()
                (self._writer.path / "bag.mcap").replace(self._path)

    def write_frame(self, frame: Frame, intrinsics: CameraIntrinsics | None, mask: np.ndarray | None = None) -> None:
        log_time_ns = frame.stamp_us * 1000 + self._log_delay_ns
        if self._copier is not None:
            self._copier.copy_until(log_time_ns)
        for name, message in encode_frame(frame, self._frame_id, intrinsics).items():
            self._write_message(name, log_time_ns, message)
        if mask is not None:
            self._write_message("mask", log_time_ns, encode_mask(mask, frame.stamp_us, self._frame_id))

    def write_imu(self, samples: np.ndarray) -> None:
        """Write IMU_DTYPE `samples` that are on the frame clock."""
        for sample in samples:
            self._write_message("imu", int(sample["t"]) * 1000, messages.encode_imu(sample, "imu"))

    def _write_message(self, name: str, log_time_ns: int, message: Any) -> None:
        if name not in self._connections:
            self._connections[name] = self._writer.add_connection(
                f"{self._namespace}/{name}", message.__msgtype__, typestore=messages.get_types()
            )
        self._writer.write(self._connections[name], max(log_time_ns, 0), messages.serialize(message))

    def _prepare_copy(self, source: BagSource) -> None:
        bag, image_topic = source.bag, source.topics.images
        namespaces = (f"{DEFAULT_NAMESPACE}{index if index > 1 else ''}" for index in count(1))
        self._namespace = next(name for name in namespaces if all(t.namespace != name for t in bag.topics))
        start_ns, end_ns = 0.0, inf
        if image_topic is not None and (image := read_first_message(bag, image_topic)):
            self._frame_id = image.header.frame_id
            first = next(bag.read_messages([image_topic], bag.find_log_time_ns(image_topic, self._range_us[0])))
            self._log_delay_ns = first.log_time_ns - bag.get_timestamp_us(first) * 1000
            start_ns, end_ns = (time_us * 1000 + self._log_delay_ns for time_us in self._range_us)
        self._copier = _TopicCopier(source, self._writer, start_ns - _RANGE_MARGIN_NS, end_ns + _RANGE_MARGIN_NS)


class _TopicCopier:
    """Copies every topic byte for byte; ROS 1 messages are converted to CDR."""

    def __init__(self, source: BagSource, writer: Writer, start_ns: float, end_ns: float) -> None:
        self._bag, self._writer, self._end_ns = source.bag, writer, end_ns
        self._outputs: dict[Topic, tuple[Connection, Callable[[bytes], bytes | memoryview]]] = {}
        for topic in self._bag.topics:
            try:
                self._outputs[topic] = self._add_topic(topic)
            except (TypesysError, KeyError) as error:
                self._bag.add_note(f"{topic.name} was not copied: its ROS 1 definition is unusable ({error}).")
        first_ns = int(max(start_ns, self._bag.start_ns))
        latched_topics = [topic for topic in self._outputs if _is_latched(topic.connection)]
        for message in self._bag.read_messages(latched_topics):  # /tf_static, for example, is published once
            if message.log_time_ns >= first_ns:
                break
            self._copy(message.topic, first_ns, message.data)
        self._messages = self._bag.read_messages(self._outputs, first_ns)
        self._next_message = next(self._messages, None)

    def copy_until(self, log_time_ns: float) -> None:
        while self._next_message is not None and self._next_message.log_time_ns <= min(log_time_ns, self._end_ns):
            self._copy(*self._next_message)
            self._next_message = next(self._messages, None)

    def _copy(self, topic: Topic, log_time_ns: int, data: bytes) -> None:
        connection, convert = self._outputs[topic]
        try:
            converted = convert(data)
        except messages.DECODE_ERRORS:
            self._bag.report_damage(f"Corrupt messages on {topic.name} were skipped.")
        else:
            self._writer.write(connection, log_time_ns, converted)

    def _add_topic(self, topic: Topic) -> tuple[Connection, Callable[[bytes], bytes | memoryview]]:
        add_connection = partial(self._writer.add_connection, topic.name, topic.type_name)
        connection, store = topic.connection, messages.get_types()
        if isinstance(connection.ext, ConnectionExtRosbag1):
            store = _convert_ros1_types(connection)
            output = add_connection(typestore=store, offered_qos_profiles=[_LATCHED_QOS] * _is_latched(connection))
            return output, partial(store.ros1_to_cdr, typename=topic.type_name)
        is_known = topic.type_name in store.fielddefs
        # SQLite bags from before Iron have no definitions, and MCAP channels no hashes.
        definition = connection.msgdef.data or (store.generate_msgdef(topic.type_name, 2)[0] if is_known else "")
        output = add_connection(
            msgdef=definition,
            rihs01=connection.digest or (store.hash_rihs01(topic.type_name) if is_known else _UNKNOWN_TYPE_HASH),
            serialization_format=connection.ext.serialization_format,
            offered_qos_profiles=connection.ext.offered_qos_profiles,
        )
        return output, bytes


def _is_latched(connection: Connection) -> bool:
    if isinstance(connection.ext, ConnectionExtRosbag1):
        return bool(connection.ext.latching)
    return any(qos.durability == QosDurability.TRANSIENT_LOCAL for qos in connection.ext.offered_qos_profiles)


def _convert_ros1_types(connection: Connection) -> Typestore:
    """Return the connection's own types, with ROS 2's Header and with its field names where only the case differs."""
    ros2_types = messages.get_types().fielddefs
    types = get_types_from_msg(connection.msgdef.data, connection.msgtype)
    for name in types.keys() & ros2_types.keys():
        fields = [(field_name.lower(), field_type) for field_name, field_type in types[name][1]]
        if name == "std_msgs/msg/Header" or fields == list(ros2_types[name][1]):
            types[name] = ros2_types[name]
    store = get_typestore(Stores.EMPTY)
    store.register(types)
    return store
