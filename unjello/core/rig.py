"""The timing and geometry of a frame camera and an event camera."""

from dataclasses import dataclass, field, replace

import numpy as np

from unjello.core.alignment import Alignment, compute_frame_positions, to_points
from unjello.core.camera_geometry import CameraIntrinsics, Transform
from unjello.core.errors import UnjelloError
from unjello.core.events import Size, get_subsampled_indices
from unjello.core.sensor_model import EventSensorModel
from unjello.core.shutter import Shutter

# The homogeneous (ex, ey, ez), with ex^2 + ey^2 = 1, in coordinates u = (position - frame center) / frame width.
# After the static alignment, the events see the point at u at u + rho * ((ex, ey) - ez * u), for a signed rho.
Epipole = tuple[float, float, float]


@dataclass(frozen=True)
class ClockModel:
    """How the offset between the two clocks changes over time."""

    epoch_us: int | None = None  # the frame timestamp at which the offset was measured; None if it always holds
    drift_ppm: float = 0.0
    pulse_edge: str | None = None  # "rising" or "falling": the trigger edge that marks a frame
    pulse_lag_us: int = 0  # from the frame's timestamp to that edge
    smooth_stamps: bool = False  # the frames are evenly spaced, and their timestamps jitter


@dataclass(frozen=True)
class Rig:
    shutter: Shutter
    offset_us: int = 0  # the event clock minus the frame clock
    alignment: Alignment | None = None  # None: events and frames share one pixel grid
    clock: ClockModel = ClockModel()
    sizes: tuple[Size, Size] | None = None  # of the frames and the event sensor at calibration
    sensor: EventSensorModel | None = field(default=None, compare=False)  # the running fit's initial value
    uncertainty: dict[str, float] = field(default_factory=dict, compare=False)  # by rig file key
    epipole: Epipole | None = None  # None: unknown, or the cameras share a viewpoint
    # The rest is imported from other calibration tools, and never estimated.
    frame_intrinsics: CameraIntrinsics | None = None
    event_intrinsics: CameraIntrinsics | None = None
    frame_to_event: Transform | None = None  # from the frame camera's coordinates to the event camera's
    imu_to_frame: Transform | None = None

    def compute_offset_us(self, timestamp_us: float) -> int:
        elapsed_us = 0 if self.clock.epoch_us is None else timestamp_us - self.clock.epoch_us
        return self.offset_us + round(elapsed_us * self.clock.drift_ppm / 1e6)

    def check_sizes(self, frame_size: Size, event_size: Size) -> None:
        actual = "The frames are {}x{} and the event sensor is {}x{}".format(*frame_size, *event_size)
        if self.sizes is not None and self.sizes != (frame_size, event_size):
            expected = "{}x{} and {}x{}".format(*self.sizes[0], *self.sizes[1])
            raise UnjelloError(f"{actual}, but the rig was calibrated for {expected}. Calibrate it again.")
        if self.alignment is None and frame_size != event_size:
            raise UnjelloError(
                f"{actual}, so a readout alone is not enough. Leave it out to calibrate, or give a rig file with "
                "event_corners."
            )

    def get_frame_intrinsics(self) -> CameraIntrinsics:
        """Return `frame_intrinsics`, or raise an error that says how to obtain them."""
        if self.frame_intrinsics is None:
            raise UnjelloError(
                "The rig has no intrinsics for the frame camera. Measure them with Kalibr, OpenCV or ROS's "
                "camera_calibration, and import that file: unjello calibrate RECORDING --import FILE --out rig.toml"
            )
        return self.frame_intrinsics

    def get_alignment(self, event_size: Size) -> Alignment:
        """Return `alignment`, or the identity if events and frames share one pixel grid."""
        return self.alignment or Alignment.from_equal_field_of_view(event_size, event_size)

    def get_event_positions(self, event_size: Size) -> np.ndarray:
        """Return (H, W, 2): the frame position of every event pixel."""
        return compute_frame_positions(self.get_alignment(event_size), event_size)

    def downsample(self, frame_size: Size, event_size: Size, new_frame_size: Size, subsample_stride: int) -> "Rig":
        """Return the rig for frames resized to `new_frame_size` and events subsampled by `subsample_stride`."""
        right, bottom = (indices[-1] for indices in get_subsampled_indices(event_size, subsample_stride))
        alignment = self.get_alignment(event_size)
        corners = alignment.map_to_frame(np.array([(0, 0), (right, 0), (right, bottom), (0, bottom)]), event_size)
        corners = (corners + 0.5) * np.divide(new_frame_size, frame_size) - 0.5
        return replace(
            self,
            alignment=replace(alignment, corners=to_points(corners)),
            sizes=None,
            sensor=None,
            frame_intrinsics=self.frame_intrinsics and self.frame_intrinsics.resize(new_frame_size),
            event_intrinsics=self.event_intrinsics and self.event_intrinsics.subsample(subsample_stride),
        )


def normalize_epipole(vector: np.ndarray) -> Epipole:
    """Scale a homogeneous epipole so that ex^2 + ey^2 = 1."""
    ex, ey, ez = (vector / np.hypot(*vector[:2])).tolist()
    return ex, ey, ez


def compute_epipolar_directions(epipole: Epipole | np.ndarray, positions: np.ndarray, frame_size: Size) -> np.ndarray:
    """Return (ex, ey) - ez * u at (..., 2) frame positions. The vectors have unit length at the frame's center."""
    return np.asarray(epipole[:2]) - epipole[2] * normalize_positions(positions, frame_size)


def normalize_positions(positions: np.ndarray, frame_size: Size) -> np.ndarray:
    """Convert (..., 2) frame positions to the epipole's coordinates u."""
    return (positions - (np.array(frame_size) - 1) / 2) / frame_size[0]
