"""The two directory layouts: numbered PNG files, and EuRoC (ASL)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from unjello.core.camera_geometry import CameraIntrinsics, Transform
from unjello.core.events import Size
from unjello.core.files import OUTPUT_COMMENT
from unjello.core.frames import Frame
from unjello.pipeline.sinks.png import IMAGE_PATTERN, encode_png
from unjello.pipeline.sinks.video_properties import VideoProperties
from unjello.pipeline.workers import map_ordered


class Layout(NamedTuple):
    """Paths relative to the output directory. "#" is an image's number."""

    images: str
    masks: str
    disparity: str
    depth: str
    events: str
    metadata: tuple[str, ...]
    imu: str | None = None


class OutputImage(NamedTuple):
    """A corrected image and the requested maps on its pixel grid."""

    frame: Frame
    mask: np.ndarray | None = None  # bool
    disparity: np.ndarray | None = None  # (H, W, 2): the disparity in pixels, and its confidence
    depth_mm: np.ndarray | None = None  # uint16; 0 is unknown


_TIMESTAMPS_NAME = "corrected_stamps.csv"
_CAMERA_INDEX, _CAMERA_SENSOR, _IMU_DATA = "mav0/cam0/data.csv", "mav0/cam0/sensor.yaml", "mav0/imu0/data.csv"
PNG_LAYOUT = Layout(IMAGE_PATTERN, "masks/#.png", "disparity/#.npz", "depth/#.png", "events.h5", (_TIMESTAMPS_NAME,))
EUROC_LAYOUT = Layout(
    "mav0/cam0/data/#.png",
    "mav0/mask0/data/#.png",
    "mav0/disparity0/data/#.npz",
    "mav0/depth0/data/#.png",
    "mav0/events0/events.h5",
    (_CAMERA_INDEX, _CAMERA_SENSOR),
    _IMU_DATA,
)
_IMU_HEADER = ",".join(
    [
        "#timestamp [ns]",
        *(f"w_RS_S_{axis} [rad s^-1]" for axis in "xyz"),
        *(f"a_RS_S_{axis} [m s^-2]" for axis in "xyz"),
    ]
)


def make_file_path(directory: Path, pattern: str, number: int = 0) -> Path:
    """Return the path that `pattern` names in `directory`, and create its parent."""
    path = directory / pattern.replace("#", f"{number:06d}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_images(
    directory: Path, layout: Layout, numbered_images: Iterable[tuple[int, OutputImage]], properties: VideoProperties
) -> list[tuple[int, int]]:
    """Encode the images in parallel, and return their (number, timestamp in microseconds) pairs, sorted."""

    def write_image(item: tuple[int, OutputImage]) -> tuple[int, int]:
        number, (frame, mask, disparity, depth_mm) = item
        make_file_path(directory, layout.images, number).write_bytes(encode_png(frame.image, properties))
        if mask is not None:
            make_file_path(directory, layout.masks, number).write_bytes(encode_png(mask * np.uint8(255)))
        if disparity is not None:
            disparity_px, confidence = disparity.astype(np.float16).transpose(2, 0, 1)
            path = make_file_path(directory, layout.disparity, number)
            np.savez(path, disparity_px=disparity_px, confidence=confidence)
        if depth_mm is not None:
            make_file_path(directory, layout.depth, number).write_bytes(encode_png(depth_mm))
        return number, frame.stamp_us

    return sorted(map_ordered(write_image, numbered_images))


def write_timestamps(directory: Path, entries: Iterable[tuple[int, int]]) -> None:
    rows = "".join(f"{number},{timestamp_us}\n" for number, timestamp_us in entries)
    (directory / _TIMESTAMPS_NAME).write_text("frame_index,time_us\n" + rows)


def write_euroc_camera(
    directory: Path,
    timestamps_ns: list[int],
    size: Size,
    intrinsics: CameraIntrinsics | None,
    imu_to_frame: Transform | None,
) -> None:
    """Write cam0's index and sensor file. Unknown intrinsics and extrinsics are left out."""
    rows = "".join(f"{timestamp_ns},{timestamp_ns:06d}.png\n" for timestamp_ns in timestamps_ns)
    make_file_path(directory, _CAMERA_INDEX).write_text("#timestamp [ns],filename\n" + rows)
    sensor: dict[str, Any] = {"sensor_type": "camera", "comment": OUTPUT_COMMENT, "resolution": list(size)}
    if len(timestamps_ns) > 1:
        sensor["rate_hz"] = round(1e9 / float(np.median(np.diff(timestamps_ns))), 2)
    if imu_to_frame is not None:  # the body frame is the IMU's
        sensor["T_BS"] = {"cols": 4, "rows": 4, "data": np.linalg.inv(imu_to_frame).ravel().tolist()}
    if intrinsics is not None:
        values = *intrinsics.projection_parameters, *intrinsics.focal_length_px, *intrinsics.principal_point_px
        model = intrinsics.distortion_model
        sensor |= {
            "camera_model": intrinsics.camera_model,
            "intrinsics": list(map(float, values)),
            "distortion_model": "radial-tangential" if model in ("none", "radtan") else model,
            "distortion_coefficients": list(map(float, intrinsics.distortion_coefficients)) or [0.0] * 4,
        }
    make_file_path(directory, _CAMERA_SENSOR).write_text(
        yaml.safe_dump(sensor, sort_keys=False, default_flow_style=None)
    )


@contextmanager
def open_euroc_imu_writer(directory: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an IMU_DTYPE array to imu0's data file."""
    with make_file_path(directory, _IMU_DATA).open("w") as file:
        file.write(_IMU_HEADER + "\n")

        def append_samples(samples: np.ndarray) -> None:
            values = np.hstack([samples["angular_velocity"], samples["acceleration"]])
            for timestamp_us, row in zip(samples["t"].tolist(), values.tolist(), strict=True):
                file.write(",".join(map(str, [1000 * timestamp_us, *row])) + "\n")

        yield append_samples
