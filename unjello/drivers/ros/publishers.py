"""The node's output topics."""

import time
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.frames import Frame
from unjello.drivers.ros import messages
from unjello.drivers.ros.dds import Participant
from unjello.drivers.ros.images import encode_frame, encode_mask

_DIAGNOSTICS_DEPTH, _IMU_DEPTH = 10, 200


class DiagnosticLevel(IntEnum):
    OK, WARN, ERROR = range(3)


class OutputPublishers:
    def __init__(self, participant: Participant, namespace: str, is_reliable: bool) -> None:
        self._participant, self._namespace, self._is_reliable = participant, namespace, is_reliable
        types = {"image": messages.IMAGE, "camera_info": messages.CAMERA_INFO, "mask": messages.IMAGE}
        self._publishers = {
            name: participant.create_publisher(f"{namespace}/{name}", type_name, is_reliable)
            for name, type_name in types.items()
        }
        self._diagnostics = participant.create_publisher(
            "/diagnostics", messages.DIAGNOSTIC_ARRAY, is_reliable=True, depth=_DIAGNOSTICS_DEPTH
        )

    @property
    def is_mask_requested(self) -> bool:
        return self._publishers["mask"].has_subscribers

    @property
    def has_incompatible_subscribers(self) -> bool:
        return any(publisher.has_incompatible_subscribers for publisher in self._publishers.values())

    def publish_frame(self, frame: Frame, frame_id: str, intrinsics: CameraIntrinsics | None) -> None:
        for name, message in encode_frame(frame, frame_id, intrinsics).items():
            self._publishers[name].publish(message)

    def publish_mask(self, mask: np.ndarray, timestamp_us: int, frame_id: str) -> None:
        self._publishers["mask"].publish(encode_mask(mask, timestamp_us, frame_id))

    def publish_imu(self, samples: np.ndarray) -> None:
        """The topic exists only once there are samples."""
        if "imu" not in self._publishers:
            self._publishers["imu"] = self._participant.create_publisher(
                f"{self._namespace}/imu", messages.IMU, self._is_reliable, _IMU_DEPTH
            )
        for sample in samples:
            self._publishers["imu"].publish(messages.encode_imu(sample, "imu"))

    def publish_diagnostics(
        self, level: DiagnosticLevel, summary: str, hardware_id: str, values: Mapping[str, object]
    ) -> None:
        status = messages.make_message(
            "diagnostic_msgs/msg/DiagnosticStatus",
            level=int(level),
            name=f"{self._namespace.removeprefix('/')}: correction",
            message=summary,
            hardware_id=hardware_id,
            values=[
                messages.make_message("diagnostic_msgs/msg/KeyValue", key=k, value=str(v)) for k, v in values.items()
            ],
        )
        header = messages.make_header(time.time_ns() // 1000, "")
        self._diagnostics.publish(messages.make_message(messages.DIAGNOSTIC_ARRAY, header=header, status=[status]))
