"""What is known about a rig before calibration."""

from dataclasses import dataclass

from unjello.core.alignment import Alignment, Point
from unjello.core.camera_geometry import CameraIntrinsics, Transform
from unjello.core.events import Size
from unjello.core.rig import Epipole, Rig
from unjello.core.shutter import Shutter


@dataclass(frozen=True)
class CalibrationPriors:
    # Held fixed.
    shutter: Shutter | None = None
    alignment: Alignment | None = None
    # Initial values.
    likely_alignment: Alignment | None = None
    likely_offset_us: int | None = None
    offset_is_near: bool = False  # to `likely_offset_us`, so no other offset is searched
    lens: tuple[Point, Point] | None = None  # `Alignment.lens` and `Alignment.lens_center`
    epipole: Epipole | None = None  # held with `alignment`; also the result if the scene has only one depth
    # Copied into the rig.
    frame_intrinsics: CameraIntrinsics | None = None
    event_intrinsics: CameraIntrinsics | None = None
    frame_to_event: Transform | None = None
    imu_to_frame: Transform | None = None

    @classmethod
    def from_rig(cls, rig: Rig, event_size: Size, likely_offset_us: int | None) -> CalibrationPriors:
        """Hold everything but the clock offset."""
        return cls(
            rig.shutter,
            rig.get_alignment(event_size),
            likely_offset_us=likely_offset_us,
            epipole=rig.epipole,
            frame_intrinsics=rig.frame_intrinsics,
            event_intrinsics=rig.event_intrinsics,
            frame_to_event=rig.frame_to_event,
            imu_to_frame=rig.imu_to_frame,
        )
