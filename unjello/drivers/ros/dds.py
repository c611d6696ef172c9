"""A ROS 2 node on Cyclone DDS: ROS's topic and type names, type hashes, QoS profiles and graph announcements.

Samples cross this module as CDR bytes. rosbags converts them, which unlike Cyclone's Python serializer copies arrays
in bulk.
"""

import re
import time
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from rosbags.interfaces import Nodetype

from unjello.core.errors import UnjelloError
from unjello.drivers.cameras.camera import MissingLibraryError
from unjello.drivers.ros import messages
from unjello.drivers.ros.discovery_config import DiscoveryConfig

try:
    from cyclonedds import builtin, core, domain, idl, pub, sub, topic
    from cyclonedds.qos import Policy, Qos
except ImportError as error:
    raise MissingLibraryError(f"ROS 2 topics need cyclonedds ({error}). Install unjello[ros].") from error

SENSOR_DATA_DEPTH = 5
_TOPIC_PREFIX = "rt"
_GRAPH_TOPIC, _GRAPH_TYPE = "ros_discovery_info", "rmw_dds_common/msg/ParticipantEntitiesInfo"
_TYPE_HASH_KEY = b"typehash="
_TOPIC_NAME = re.compile(r"(/[A-Za-z_]\w*)+", re.ASCII)
_MAX_BLOCKING_NS = 50_000_000  # of a reliable writer whose reader has fallen behind
_MAX_TAKEN_SAMPLES = 1000
_DISCOVERY_POLL_S = 0.02


class Publication(NamedTuple):
    topic_name: str
    type_name: str
    is_reliable: bool


def resolve_topic_name(name: str) -> str:
    absolute_name = "/" + name.removeprefix("/")
    if not _TOPIC_NAME.fullmatch(absolute_name):
        raise UnjelloError(f"{name!r} is not a ROS 2 name: use letters, digits and underscores between slashes.")
    return absolute_name


class Publisher:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    @property
    def has_subscribers(self) -> bool:
        return self._writer.get_publication_matched_status().current_count > 0

    @property
    def has_incompatible_subscribers(self) -> bool:
        """Whether a subscriber has ever required more than this publisher's QoS offers."""
        return self._writer.get_offered_incompatible_qos_status().total_count > 0

    def publish(self, message: Any) -> None:
        try:
            self._writer.write(self._writer.data_type(bytes(messages.serialize(message))))
        except core.DDSException as error:
            if error.code != error.DDS_RETCODE_TIMEOUT:  # a stalled subscriber loses the message
                raise


class Subscription:
    def __init__(self, reader: Any, type_name: str) -> None:
        self.type_name, self._reader = type_name, reader
        self._waitset = core.WaitSet(reader.participant)
        any_state = core.SampleState.Any | core.ViewState.Any | core.InstanceState.Any
        self._waitset.attach(core.ReadCondition(reader, any_state))

    def take(self, timeout_s: float) -> list[bytes]:
        """Return the serialized messages that have arrived, after waiting up to `timeout_s` for the first."""
        self._waitset.wait(round(timeout_s * 1e9))
        return [sample.data for sample in self._reader.take(_MAX_TAKEN_SAMPLES) if sample.sample_info.valid_data]


class Participant:
    """Creating one starts DDS discovery, within the range that the environment allows."""

    def __init__(self, node_name: str) -> None:
        self.config, self._node_name = DiscoveryConfig.from_environment(), node_name
        try:
            self._domain = _get_domain(self.config)
            self._participant = domain.DomainParticipant(self.config.domain_id, Qos(Policy.Userdata(b"enclave=/;")))
        except (core.DDSException, UnicodeEncodeError) as error:
            raise UnjelloError(f"DDS cannot start with {self.config.describe()}: {error}") from error
        self._publications = builtin.BuiltinDataReader(self._participant, builtin.BuiltinTopicDcpsPublication)
        self._readers, self._writers = list[Any](), list[Any]()
        self._graph_publisher: Publisher | None = None
        self._announced_count = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave the graph. No thread may still use a publisher or a subscription."""
        self._participant.__del__()  # the binding has no other way to delete an entity that is still referenced

    def list_publications(self) -> list[Publication]:
        return sorted(
            {
                Publication(
                    endpoint.topic_name.removeprefix(_TOPIC_PREFIX),
                    endpoint.type_name.replace("::dds_::", "::").replace("::", "/").removesuffix("_"),
                    isinstance(endpoint.qos[Policy.Reliability], Policy.Reliability.Reliable),
                )
                for endpoint in self._list_remote_writers()
                if endpoint.topic_name.startswith(f"{_TOPIC_PREFIX}/")
            }
        )

    def wait_for_publication(self, topic_name: str, timeout_s: float) -> Publication | None:
        deadline_s = time.monotonic() + timeout_s
        while True:
            publication = next((each for each in self.list_publications() if each.topic_name == topic_name), None)
            if publication is not None or time.monotonic() >= deadline_s:
                return publication
            time.sleep(_DISCOVERY_POLL_S)

    def create_publisher(
        self, topic_name: str, type_name: str, is_reliable: bool = False, depth: int = SENSOR_DATA_DEPTH
    ) -> Publisher:
        """The defaults are ROS's sensor-data profile."""
        dds_topic: Any = topic.Topic(self._participant, _TOPIC_PREFIX + topic_name, _make_sample_class(type_name))
        self._writers.append(pub.DataWriter(self._participant, dds_topic, _make_qos(type_name, is_reliable, depth)))
        return Publisher(self._writers[-1])

    def create_subscription(
        self, topic_name: str, type_name: str, is_reliable: bool = False, depth: int = SENSOR_DATA_DEPTH
    ) -> Subscription:
        dds_topic: Any = topic.Topic(self._participant, _TOPIC_PREFIX + topic_name, _make_sample_class(type_name))
        self._readers.append(sub.DataReader(self._participant, dds_topic, _make_qos(type_name, is_reliable, depth)))
        return Subscription(self._readers[-1], type_name)

    def announce_node(self) -> None:
        """Tell ROS tools which endpoints belong to this node. Call it periodically.

        The message's layout changed in Iron, together with the introduction of type hashes, and older nodes cannot
        parse it. So it is sent only once ROS 2 peers are known and all have type hashes. Topics work without it.
        """
        if self._graph_publisher is None:
            peers = [endpoint for endpoint in self._list_remote_writers() if endpoint.topic_name == _GRAPH_TOPIC]
            if not peers or not all(_TYPE_HASH_KEY in getattr(e.qos[Policy.Userdata], "data", b"") for e in peers):
                return
            dds_topic: Any = topic.Topic(self._participant, _GRAPH_TOPIC, _make_sample_class(_GRAPH_TYPE))
            qos = Qos(Policy.Durability.TransientLocal, base=_make_qos(_GRAPH_TYPE, True, 1))
            self._graph_publisher = Publisher(pub.DataWriter(self._participant, dds_topic, qos))
        if self._announced_count == (endpoint_count := len(self._readers) + len(self._writers)):
            return
        namespace, _, name = self._node_name.rpartition("/")
        node = messages.make_message(
            "rmw_dds_common/msg/NodeEntitiesInfo",
            node_namespace=namespace or "/",
            node_name=name,
            reader_gid_seq=[_make_gid(reader) for reader in self._readers],
            writer_gid_seq=[_make_gid(writer) for writer in self._writers],
        )
        graph = messages.make_message(_GRAPH_TYPE, gid=_make_gid(self._participant), node_entities_info_seq=[node])
        self._graph_publisher.publish(graph)
        self._announced_count = endpoint_count

    def _list_remote_writers(self) -> list[Any]:
        is_alive = core.SampleState.Any | core.ViewState.Any | core.InstanceState.Alive
        endpoints = self._publications.read(10_000, core.ReadCondition(self._publications, is_alive))
        own_key = self._participant.guid
        return [each for each in endpoints if each.sample_info.valid_data and each.participant_key != own_key]


@cache
def _get_domain(config: DiscoveryConfig) -> Any:
    """A process configures each domain once, and keeps it."""
    return domain.Domain(config.domain_id, config.to_cyclone_config())


def _make_gid(entity: Any) -> Any:
    return messages.make_message("rmw_dds_common/msg/Gid", data=np.frombuffer(entity.guid.bytes, np.uint8))


def _make_qos(type_name: str, is_reliable: bool, depth: int) -> Qos:
    return Qos(
        Policy.Reliability.Reliable(_MAX_BLOCKING_NS) if is_reliable else Policy.Reliability.BestEffort,
        Policy.History.KeepLast(depth),
        Policy.DataRepresentation(use_cdrv0_representation=True),
        Policy.Userdata(_TYPE_HASH_KEY + messages.get_types().hash_rihs01(type_name).encode() + b";"),
    )


@dataclass
class _SerializedSample:
    data: bytes

    def serialize(self, **_: object) -> bytes:
        return self.data

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        return cls(data)


@cache
def _make_sample_class(type_name: str) -> type:
    """Return a class with the type's DDS description, whose instances hold serialized data."""
    description = _make_idl_struct(type_name)
    members = {"__idl__": description.__idl__, "deserialize_key": description.deserialize_key}
    return type(description.__name__, (_SerializedSample,), members)


@cache
def _make_idl_struct(type_name: str) -> Any:
    package, _, name = type_name.split("/")
    fields = {field: _get_idl_type(*kind) for field, kind in messages.get_types().fielddefs[type_name][1]}
    return idl.make_idl_struct(f"{name}_", f"{package}::msg::dds_::{name}_", fields)


def _get_idl_type(node_type: Nodetype, arguments: Any) -> Any:
    types: Any = idl.types  # its subscripts are values, which the type checker would read as generics
    if node_type == Nodetype.NAME:
        return _make_idl_struct(arguments)
    if node_type != Nodetype.BASE:
        element_type, length = _get_idl_type(*arguments[0]), arguments[1]
        return types.array[element_type, length] if node_type == Nodetype.ARRAY else types.sequence[element_type]
    name, bound = arguments
    if name == "string":
        return types.bounded_str[bound] if bound else str
    return {"bool": bool, "char": types.uint8}.get(name) or getattr(types, name)
