"""Subscribes to an event topic or an image topic, and decodes its messages onto the ROS clock."""

import time
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame, infer_bit_depth
from unjello.drivers.cameras.clock_offset import ClockOffsetEstimator
from unjello.drivers.ros import messages
from unjello.drivers.ros.dds import SENSOR_DATA_DEPTH, Participant, Publication
from unjello.drivers.ros.event_decoder import SENSOR_TIME_ENCODINGS, EventDecoder, EventMessage
from unjello.drivers.ros.images import decode_image

_EVENT_QUEUE_DEPTH = 1000  # drivers publish about one message a millisecond, and correction needs every one
_MAX_OVERLAP_US = 100_000  # a longer step back is a restart of the ROS clock, as in a looping replay


class ReceivedImage(NamedTuple):
    frame: Frame
    frame_id: str


def check_publication(participant: Participant, publication: Publication, type_names: Collection[str]) -> None:
    if publication.type_name not in type_names:
        raise UnjelloError(
            f"{publication.topic_name} has the type {publication.type_name}; expected {' or '.join(type_names)}. "
            + describe_topics(participant, type_names)
        )


def describe_topics(participant: Participant, type_names: Collection[str]) -> str:
    names = dict.fromkeys(each.topic_name for each in participant.list_publications() if each.type_name in type_names)
    return f"Suitable topics with {participant.config.describe()}: {', '.join(names) or 'none'}."


class _Subscriber:
    def __init__(self, participant: Participant, publication: Publication, is_reliable: bool, depth: int) -> None:
        """`is_reliable` applies only if the publisher offers it."""
        self.topic_name, self._type_name = publication.topic_name, publication.type_name
        self.corrupt_message_count = 0
        self._subscription = participant.create_subscription(
            self.topic_name, self._type_name, is_reliable and publication.is_reliable, depth
        )

    def _get_timestamp_us(self, data: bytes) -> int:
        """Return `header.stamp`, or the arrival time if the publisher leaves it empty."""
        return (messages.read_header_timestamp_ns(data) or time.time_ns()) // 1000


class EventSubscriber(_Subscriber):
    def __init__(self, participant: Participant, publication: Publication, is_reliable: bool = False) -> None:
        check_publication(participant, publication, messages.EVENT_TYPES)
        super().__init__(participant, publication, is_reliable, _EVENT_QUEUE_DEPTH)
        self._decoder, self._clock = EventDecoder(self._type_name), ClockOffsetEstimator()
        self._last_event_us = 0

    def read(self, timeout_s: float) -> list[EventMessage]:
        decoded_messages = []
        for data in self._subscription.take(timeout_s):
            try:
                decoded = self._decoder.decode(data)
            except messages.DECODE_ERRORS:
                self.corrupt_message_count += 1
                continue
            except UnjelloError as error:
                raise UnjelloError(f"{self.topic_name}: {error}") from error
            if decoded.encoding in SENSOR_TIME_ENCODINGS and decoded.start_us is not None:
                decoded = self._shift_to_ros_clock(decoded, decoded.start_us, self._get_timestamp_us(data))
            decoded_messages.append(decoded)
        return decoded_messages

    def _shift_to_ros_clock(self, decoded: EventMessage, start_us: int, header_us: int) -> EventMessage:
        if header_us < self._last_event_us - _MAX_OVERLAP_US:
            self._clock.reset()
        has_restarted = self._clock.update(start_us, header_us)
        shift_us = round(self._clock.offset_us)
        decoded.edges["t"] += shift_us
        if len(decoded.events):
            times_us = decoded.events["t"]
            times_us += shift_us
            if times_us[0] < self._last_event_us and not has_restarted:  # the offset estimate has just fallen
                np.maximum(times_us, self._last_event_us, out=times_us)
            self._last_event_us = int(times_us[-1])
        return decoded._replace(start_us=start_us + shift_us)


class ImageSubscriber(_Subscriber):
    def __init__(self, participant: Participant, publication: Publication, is_reliable: bool = False) -> None:
        check_publication(participant, publication, messages.IMAGE_TYPES)
        super().__init__(participant, publication, is_reliable, SENSOR_DATA_DEPTH)
        self._bits = 0

    def read(self, timeout_s: float) -> list[ReceivedImage]:
        images = []
        for data in self._subscription.take(timeout_s):
            try:
                message = messages.deserialize(self._type_name, data)
                image = decode_image(message)
            except messages.DECODE_ERRORS:
                self.corrupt_message_count += 1
                continue
            except UnjelloError as error:
                raise UnjelloError(f"{self.topic_name}: {error}") from error
            self._bits = infer_bit_depth(image, self._bits)
            frame = Frame(image, self._get_timestamp_us(data), bits=self._bits)
            images.append(ReceivedImage(frame, message.header.frame_id))
        return images
