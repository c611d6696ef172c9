"""Chooses the event, image, IMU, trigger and CameraInfo topics of a bag."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from unjello.core.errors import UnjelloError
from unjello.drivers.ros import messages
from unjello.drivers.ros.bag import Bag, Topic
from unjello.drivers.ros.event_decoder import TRIGGER_ENCODING
from unjello.drivers.ros.images import is_depth_image

_MAX_PROBED_MESSAGES = 16
_MAX_LISTED_TOPICS = 30


class AmbiguousTopicError(UnjelloError):
    """Several topics fit. Reopen the bag with one of `topics` appended to `camera`, after a comma."""

    def __init__(self, bag_name: str, kind: str, topics: list[str], camera: str | None) -> None:
        example = ",".join(filter(None, [camera, topics[0]]))
        super().__init__(
            f"{bag_name} has several {kind} topics: {', '.join(topics)}. Choose one, as in `camera={example}`."
        )
        self.topics, self.camera = topics, camera


@dataclass(frozen=True)
class TopicSelection:
    events: Topic | None
    images: Topic | None
    triggers: Topic | None
    camera_info: Topic | None
    imu: Topic | None


def select_topics(bag: Bag, camera: str | None) -> TopicSelection:
    """`camera` is a comma-separated list of topic names or parts of names. It is needed only where several fit."""
    patterns = [pattern.strip() for pattern in (camera or "").split(",") if pattern.strip()]
    for pattern in patterns:
        if not _match_topics(bag.topics, [pattern]):
            raise UnjelloError(f"No topic of {bag.path.name} matches `camera={pattern}`. {_list_topics(bag)}")

    def find_topics(*type_names: str) -> list[Topic]:
        return [topic for topic in bag.topics if topic.type_name in type_names]

    def choose_topic(kind: str, candidates: list[Topic]) -> Topic | None:
        candidates = _match_topics(candidates, patterns) or candidates
        names = [topic.name for topic in candidates]
        candidates = [t for t in candidates if not t.name.endswith("/compressed") or t.name[:-11] not in names]
        if len({topic.name for topic in candidates}) > 1:
            raise AmbiguousTopicError(bag.path.name, kind, sorted(topic.name for topic in candidates), camera)
        return next(iter(candidates), None)

    trigger_topics = [
        topic
        for topic in find_topics(*messages.EVENT_PACKET_TYPES)
        if (packet := read_first_message(bag, topic)) and packet.encoding == TRIGGER_ENCODING
    ]
    image_topics = [
        topic
        for topic in find_topics(*messages.IMAGE_TYPES)
        if topic.name in patterns
        or not ((image := read_first_message(bag, topic)) and is_depth_image(topic.name, image))
    ]
    events = choose_topic("event", [t for t in find_topics(*messages.EVENT_TYPES) if t not in trigger_topics])
    images = choose_topic("image", image_topics)
    if events is None and images is None:
        raise UnjelloError(f"{bag.path.name} has no event topic and no image topic. {_list_topics(bag)}")
    imu_topics = find_topics(messages.IMU)
    imu_topics = _match_topics(imu_topics, patterns) or _find_siblings(imu_topics, events) or imu_topics
    if len(imu_topics) > 1:  # correction does not need the IMU, so this is not an error
        names = ", ".join(topic.name for topic in imu_topics)
        bag.add_note(f"{bag.path.name} has several IMU topics: {names}. None is read until `camera` names one.")
    info_topics = find_topics(messages.CAMERA_INFO)
    info_topics = [t for t in info_topics if t.name in patterns] or _find_siblings(info_topics, images)
    triggers = next(iter(_find_siblings(trigger_topics, events)), None)
    return TopicSelection(events, images, triggers, _get_only(info_topics), _get_only(imu_topics))


def read_first_message(bag: Bag, topic: Topic) -> Any:
    """Return the first message of `topic` that can be deserialized, or None."""
    for message in islice(bag.read_messages([topic]), _MAX_PROBED_MESSAGES):
        with suppress(*messages.DECODE_ERRORS):
            return bag.deserialize(message)
    return None


def _match_topics(topics: list[Topic], patterns: list[str]) -> list[Topic]:
    """Return the topics that a pattern names exactly, or else those that the last applicable pattern is part of."""
    if exact_matches := [t for t in topics if t.name.lstrip("/") in [pattern.lstrip("/") for pattern in patterns]]:
        return exact_matches
    partial_matches = ([t for t in topics if pattern.lower() in t.name.lower()] for pattern in reversed(patterns))
    return next(filter(None, partial_matches), [])


def _find_siblings(topics: list[Topic], reference: Topic | None) -> list[Topic]:
    return [topic for topic in topics if reference is not None and topic.namespace == reference.namespace]


def _get_only(topics: list[Topic]) -> Topic | None:
    return topics[0] if len(topics) == 1 else None


def _list_topics(bag: Bag) -> str:
    descriptions = [f"{topic.name} ({topic.type_name})" for topic in bag.topics[:_MAX_LISTED_TOPICS]]
    return f"It has {', '.join(descriptions)}{' and more' if len(bag.topics) > _MAX_LISTED_TOPICS else ''}."
