"""The live ROS 2 node: corrects a live source and publishes the results, their geometry and diagnostics."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import cv2
import numpy as np

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.cameras.live_buffer import LiveBuffer
from unjello.drivers.ros.dds import Participant
from unjello.drivers.ros.images import DEFAULT_FRAME_ID
from unjello.drivers.ros.publishers import DiagnosticLevel, OutputPublishers
from unjello.model.backends.base import Backend
from unjello.model.result import CorrectionResult
from unjello.pipeline.correction import OutputSchedule, start_correction
from unjello.pipeline.rig_resolution import RigChoice, UnknownRigError, resolve_rig
from unjello.pipeline.ros_topics import TopicSource
from unjello.pipeline.scheduler import FrameCounts

_DIAGNOSTICS_PERIOD_S = 1.0
_POLL_S = 0.01  # bounds the delay of IMU samples
_CAMERA_INFO_TIMEOUT_S = 3.0
_MIN_CALIBRATION_ATTEMPT_S = 10.0  # a faster failure is not for lack of motion, and would only repeat
_QUEUE_SIZE = 2


@dataclass(frozen=True)
class NodeOptions:
    namespace: str
    frame_id: str | None = None  # None: the input images'
    is_reliable: bool = False
    undistort: bool = False
    duration_s: float = inf  # counted from the start of correction


class CorrectionNode:
    def __init__(self, participant: Participant, options: NodeOptions, log: Callable[[str], None]) -> None:
        """`log` gets each warning once, when it starts to apply."""
        self._participant, self._options, self._log = participant, options, log
        self._publishers = OutputPublishers(participant, options.namespace, options.is_reliable)
        self._source: LiveBuffer | None = None
        self._counts, self._warnings = FrameCounts(), list[str]()
        self._previous_values: dict[str, Any] = {}
        self._frames_without_events = self._last_timestamp_us = 0
        self._last_imu_us = self._diagnostics_time_s = -inf
        self._has_intrinsics = True

    def report_progress(self, stage: str, fraction: float) -> None:
        """The progress callback for everything that precedes correction."""
        self._check_source()
        if time.monotonic() - self._diagnostics_time_s >= _DIAGNOSTICS_PERIOD_S:
            self._publish_diagnostics([stage])

    def get_values(self) -> dict[str, Any]:
        """Return the counts since the start."""
        source = self._source
        return {
            "frames_received": source.frame_count if source else 0,
            "frames_published": self._counts.delivered,
            "frames_dropped": self._counts.dropped + (source.skipped_frames if source else 0),
            "frames_lost": source.losses.frame_count if source else 0,
            "frames_without_events": self._frames_without_events,
            "events": source.event_count if source else 0,
            "event_gaps": source.losses.event_gap_count if source else 0,
            "corrupt_messages": source.corrupt_message_count if isinstance(source, TopicSource) else 0,
        }

    def run(
        self,
        source: LiveBuffer,
        rig_choice: RigChoice,
        readout_ms: float | None,
        backend: Backend,
        schedule: OutputSchedule,
    ) -> None:
        self._source = source
        rig = self._resolve_rig(source, rig_choice, readout_ms)
        if rig_choice is None and isinstance(source, TopicSource):  # a stored copy of camera_info may be outdated
            rig = replace(rig, frame_intrinsics=None)
        start_s = time.monotonic()
        while self._options.undistort and not (rig.frame_intrinsics or source.frame_intrinsics):
            if not isinstance(source, TopicSource) or time.monotonic() - start_s > _CAMERA_INFO_TIMEOUT_S:
                rig.get_frame_intrinsics()  # raises, and says how to get them
            time.sleep(_POLL_S)
            self._check_source()
        self._diagnostics_time_s = start_s = time.monotonic()
        with start_correction(
            source, rig, backend, lambda result: result, schedule, queue_size=_QUEUE_SIZE
        ) as scheduler:
            self._counts = scheduler.counts
            while time.monotonic() - start_s < self._options.duration_s and not scheduler.is_finished:
                if (result := scheduler.get_output(_POLL_S)) is not None:
                    self._publish_result(source, result)
                self._check_source()
                self._publish_imu(source)
                if time.monotonic() - self._diagnostics_time_s >= _DIAGNOSTICS_PERIOD_S:
                    self._publish_diagnostics(self._list_warnings(source))
        self._check_source()

    def _check_source(self) -> None:
        if isinstance(self._source, TopicSource) and self._source.error is not None:
            raise self._source.error

    def _resolve_rig(self, source: LiveBuffer, rig_choice: RigChoice, readout_ms: float | None) -> Rig:
        """A robot may stand still for a long time, so calibration is attempted until it succeeds."""
        while True:
            start_s = time.monotonic()
            try:
                return resolve_rig(source, rig_choice, readout_ms, self.report_progress)
            except UnjelloError as error:
                self._check_source()
                if not isinstance(error, UnknownRigError) or time.monotonic() - start_s < _MIN_CALIBRATION_ATTEMPT_S:
                    raise
                self._log(f"{error} Trying again.")

    def _publish_result(self, source: LiveBuffer, result: CorrectionResult) -> None:
        image, frame_id = result.output.image, self._options.frame_id
        if isinstance(source, TopicSource):
            timestamp_us, frame_id = source.convert_result(result, False).stamp_us, frame_id or source.frame_id
        else:
            timestamp_us = result.output.stamp_us + result.request.rig.offset_us + _get_ros_shift_us(source)
            timestamp_us = self._last_timestamp_us = max(timestamp_us, self._last_timestamp_us + 1)
        intrinsics: CameraIntrinsics | None = result.request.rig.frame_intrinsics or source.frame_intrinsics
        lens = intrinsics if self._options.undistort else None
        if lens is not None:
            image, intrinsics = lens.undistort(image), lens.get_pinhole()
        frame_id = frame_id or DEFAULT_FRAME_ID
        self._publishers.publish_frame(Frame(image, timestamp_us), frame_id, intrinsics)
        if self._publishers.is_mask_requested:  # after the image, which it would delay
            mask = result.get_trusted_mask().view(np.uint8)
            mask = mask if lens is None else lens.undistort(mask, cv2.INTER_NEAREST)
            self._publishers.publish_mask(mask, timestamp_us, frame_id)
        self._frames_without_events += not result.used_events
        self._has_intrinsics = intrinsics is not None

    def _publish_imu(self, source: LiveBuffer) -> None:
        for samples in source.read_imu(self._last_imu_us):
            if len(new_samples := samples[samples["t"] > self._last_imu_us]):
                self._last_imu_us = int(new_samples["t"][-1])
                new_samples["t"] += _get_ros_shift_us(source)
                self._publishers.publish_imu(new_samples)

    def _list_warnings(self, source: LiveBuffer) -> list[str]:
        changes = {key: value - self._previous_values.get(key, 0) for key, value in self.get_values().items()}
        conditions = {
            "No images are arriving.": not changes["frames_received"],
            "No events are arriving.": not changes["events"],
            "Frames are dropped because correction is slower than the camera.": changes["frames_dropped"],
            "Frames are lost before they arrive.": changes["frames_lost"],
            "Events are lost before they arrive.": changes["event_gaps"],
            "Frames are corrected without events.": changes["frames_without_events"],
            "Corrupt messages are skipped.": changes["corrupt_messages"],
        }
        return [*source.notes, *(warning for warning, applies in conditions.items() if applies)]

    def _publish_diagnostics(self, warnings: list[str]) -> None:
        values, elapsed_s = self.get_values(), time.monotonic() - self._diagnostics_time_s
        frame_rate = (values["frames_published"] - self._previous_values.get("frames_published", 0)) / elapsed_s
        self._previous_values, self._diagnostics_time_s = values, time.monotonic()
        hints = {
            "A subscriber asked for reliable delivery and gets nothing. Set `reliable=True`.": (
                self._publishers.has_incompatible_subscribers and not self._options.is_reliable
            ),
            "The camera has no intrinsics, so camera_info is empty. Publish the input's camera_info, or import a "
            "calibration with `unjello calibrate --import FILE`.": not self._has_intrinsics,
        }
        notes = [*warnings, *(hint for hint, applies in hints.items() if applies)]
        for note in notes:
            if note not in self._warnings:
                self._log(note)
        self._warnings = notes
        self._publishers.publish_diagnostics(
            DiagnosticLevel.WARN if warnings else DiagnosticLevel.OK,
            " ".join(warnings) or "Correcting",
            self._source.name if self._source else "",
            {"frame_rate": round(frame_rate, 1)} | values,
        )
        self._participant.announce_node()


def _get_ros_shift_us(source: LiveBuffer) -> int:
    """Return the system clock, which is ROS time, minus the clock of a live rig's events."""
    return source.get_clock_drift_us() + time.time_ns() // 1000 - get_host_time_us()
