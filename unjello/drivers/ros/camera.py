"""A ROS 2 topic as a camera: `ros:/TOPIC`."""

import time

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras.camera import READ_TIMEOUT_S, Batch, Camera, DiscoveredCamera

_OPEN_TIMEOUT_S = 10
_DISCOVERY_S = 1.5
_NODE_NAME = "/unjello_camera"


class TopicCamera(Camera):
    """An event camera or a frame camera, by the topic's type."""

    def __init__(self, address: str) -> None:
        from unjello.drivers.ros import dds, messages, subscribers

        topic_name = dds.resolve_topic_name(address)
        self.name, self._participant = f"ROS {topic_name}", dds.Participant(_NODE_NAME)
        type_names = *messages.EVENT_TYPES, *messages.IMAGE_TYPES
        if (publication := self._participant.wait_for_publication(topic_name, _OPEN_TIMEOUT_S)) is None:
            raise UnjelloError(
                f"Nothing publishes {topic_name}. {subscribers.describe_topics(self._participant, type_names)}"
            )
        subscribers.check_publication(self._participant, publication, type_names)
        self.has_frames = publication.type_name in messages.IMAGE_TYPES
        if self.has_frames:
            self._images = subscribers.ImageSubscriber(self._participant, publication)
        else:
            self._events = subscribers.EventSubscriber(self._participant, publication)
            if not (first_messages := self._events.read(_OPEN_TIMEOUT_S)):
                raise UnjelloError(f"No events arrived on {topic_name} within {_OPEN_TIMEOUT_S} s.")
            self.size = first_messages[0].size
        self._participant.announce_node()

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        if not network:
            return []
        from unjello.drivers.ros import dds, messages

        streams = dict.fromkeys(messages.EVENT_TYPES, "events") | dict.fromkeys(messages.IMAGE_TYPES, "frames")
        with dds.Participant(_NODE_NAME) as participant:
            time.sleep(_DISCOVERY_S)
            topics = {each.topic_name: each.type_name for each in participant.list_publications()}
        return [
            DiscoveredCamera(f"ros:{name}", f"ROS {name}", streams[type_name])
            for name, type_name in topics.items()
            if type_name in streams
        ]

    def poll(self) -> list[Batch] | list[Frame]:
        if self.has_frames:
            frames = [image.frame for image in self._images.read(READ_TIMEOUT_S)]
            self.failed_frame_count = self._images.corrupt_message_count
            return frames
        return [Batch(each.events, each.edges) for each in self._events.read(READ_TIMEOUT_S) if each.size == self.size]

    def close(self) -> None:
        self._participant.close()
