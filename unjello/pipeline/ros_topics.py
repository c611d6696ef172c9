"""A live source of two ROS 2 topics. Frames keep their header timestamps, so results are on the publishers' clock."""

import hashlib
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from unjello.core.errors import UnjelloError
from unjello.core.progress import ProgressCallback
from unjello.core.user_paths import get_data_path
from unjello.drivers.cameras.camera import READ_TIMEOUT_S
from unjello.drivers.ros import messages
from unjello.drivers.ros.dds import Participant, Publication
from unjello.drivers.ros.subscribers import EventSubscriber, ImageSubscriber, describe_topics
from unjello.pipeline.push_source import PushSource

_DISCOVERY_TIMEOUT_S = 2.0  # before the topics that do exist are listed


class TopicSource(PushSource):
    def __init__(
        self,
        participant: Participant,
        event_topic: str,
        image_topic: str,
        is_reliable: bool,
        has_two_clocks: bool,
        progress: ProgressCallback,
    ) -> None:
        """Waits for both publishers and their first messages, however long; `progress` may raise to cancel that."""
        event_publication = _wait_for_publication(participant, event_topic, messages.EVENT_TYPES, progress)
        image_publication = _wait_for_publication(participant, image_topic, messages.IMAGE_TYPES, progress)
        self._events = EventSubscriber(participant, event_publication, is_reliable)
        self._images = ImageSubscriber(participant, image_publication, is_reliable)
        info_topic = messages.get_topic_namespace(image_topic) + "/camera_info"
        self._camera_info = participant.create_subscription(info_topic, messages.CAMERA_INFO, depth=1)
        while not (first_messages := self._events.read(_DISCOVERY_TIMEOUT_S / 2)):
            progress(f"Waiting for events on {event_topic}", 0)
        while not (first_images := self._images.read(_DISCOVERY_TIMEOUT_S / 2)):
            progress(f"Waiting for images on {image_topic}", 0)
        self._frame_size = first_images[0].frame.size
        self._events.read(0)  # discards the backlog, which would seem to be on another clock than the images
        super().__init__(f"{event_topic} + {image_topic}", first_messages[0].size, has_two_clocks)
        self.frame_id, self.notes, self.frame_intrinsics = first_images[0].frame_id, [], None
        self.error: Exception | None = None  # of a receiving thread, which has then closed the source
        self._threads = [
            threading.Thread(target=self._repeat, args=(receive,), name="unjello-ros", daemon=True)
            for receive in (self._receive_events, self._receive_images)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def corrupt_message_count(self) -> int:
        return self._events.corrupt_message_count + self._images.corrupt_message_count

    def close(self) -> None:
        super().close()
        for thread in self._threads:
            thread.join()

    def _get_rig_path(self) -> Path:
        key = repr([self.name, self.event_size, self._frame_size, self.has_two_clocks])
        return get_data_path(f"rigs/ros-{hashlib.sha256(key.encode()).hexdigest()[:24]}.toml")

    def _repeat(self, receive: Callable[[], None]) -> None:
        try:
            while not self.is_closed:
                receive()
        except Exception as error:
            self.error = error
            super().close()

    def _receive_events(self) -> None:
        for message in self._events.read(READ_TIMEOUT_S):
            if message.size != self.event_size:
                sizes = "{}x{} to {}x{}".format(*self.event_size, *message.size)
                raise UnjelloError(f"The sensor size on {self._events.topic_name} changed from {sizes}.")
            if message.lost_message_count:
                self.mark_event_loss()
            self.add_events(message.events, None if len(message.events) else message.start_us)
            self.push_triggers(message.edges)

    def _receive_images(self) -> None:
        for frame, frame_id in self._images.read(READ_TIMEOUT_S):
            self.frame_id = frame_id
            self.add_frame(frame)
            for data in self._camera_info.take(0):
                with suppress(*messages.DECODE_ERRORS):
                    message = messages.deserialize(messages.CAMERA_INFO, data)
                    try:
                        self.frame_intrinsics, self.notes = messages.decode_camera_info(message, frame.size), []
                    except UnjelloError as error:
                        self.frame_intrinsics, self.notes = None, [f"The input's camera_info is ignored: {error}"]


def _wait_for_publication(
    participant: Participant, topic_name: str, type_names: Collection[str], progress: ProgressCallback
) -> Publication:
    while (publication := participant.wait_for_publication(topic_name, _DISCOVERY_TIMEOUT_S)) is None:
        progress(f"Waiting for a publisher of {topic_name}. {describe_topics(participant, type_names)}", 0)
    return publication
