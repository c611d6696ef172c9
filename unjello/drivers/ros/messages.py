"""ROS message types, and conversions of the small messages: headers, CameraInfo and Imu."""

import struct
from functools import cache
from typing import Any

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.events import Size

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
IMU = "sensor_msgs/msg/Imu"
DIAGNOSTIC_ARRAY = "diagnostic_msgs/msg/DiagnosticArray"
EVENT_PACKET = "event_camera_msgs/msg/EventPacket"
IMAGE_TYPES = IMAGE, COMPRESSED_IMAGE
EVENT_PACKET_TYPES = EVENT_PACKET, "event_array_msgs/msg/EventArray"  # the second is its former name
EVENT_ARRAY_TYPES = "dvs_msgs/msg/EventArray", "prophesee_event_msgs/msg/EventArray"
EVENT_TYPES = *EVENT_PACKET_TYPES, *EVENT_ARRAY_TYPES

# What decoding a corrupt message can raise. rosbags validates lengths with assertions.
DECODE_ERRORS = SerdeError, struct.error, ValueError, IndexError, AssertionError

_EVENT_HEADER_FIELDS = "std_msgs/Header header\nuint32 height\nuint32 width\n"
_EVENT_PACKET_FIELDS = "uint64 seq\nuint64 time_base\nstring encoding\nbool is_bigendian\nuint8[] events"
_EVENT_FIELDS = "uint16 x\nuint16 y\nbuiltin_interfaces/Time ts\nbool polarity"


@cache
def get_types() -> Typestore:
    """Return ROS 2's standard message types and the event camera types."""
    definitions = dict.fromkeys(EVENT_PACKET_TYPES, _EVENT_HEADER_FIELDS + _EVENT_PACKET_FIELDS)
    for type_name in EVENT_ARRAY_TYPES:
        definitions[type_name] = _EVENT_HEADER_FIELDS + "Event[] events"
        definitions[type_name.removesuffix("Array")] = _EVENT_FIELDS
    store = get_typestore(Stores.LATEST)
    store.register({k: v for name, text in definitions.items() for k, v in get_types_from_msg(text, name).items()})
    return store


def make_message(type_name: str, **fields: Any) -> Any:
    return get_types().types[type_name](**fields)


def serialize(message: Any) -> memoryview:
    return get_types().serialize_cdr(message, message.__msgtype__)


def deserialize(type_name: str, data: bytes | memoryview, is_ros1: bool = False) -> Any:
    """Return the ROS 2 form of a message. Its arrays are views of `data`. Raises one of DECODE_ERRORS."""
    store = get_types()
    return store.deserialize_cdr(store.ros1_to_cdr(data, type_name) if is_ros1 else memoryview(data), type_name)


def read_header_timestamp_ns(data: bytes | memoryview, is_ros1: bool = False) -> int:
    """Return `header.stamp` of a serialized message. ROS 1's `seq` is as long as CDR's encapsulation header."""
    seconds, nanoseconds = struct.unpack_from("<II" if is_ros1 else "<iI" if data[1] else ">iI", data, 4)
    return seconds * 1_000_000_000 + nanoseconds


def make_header(timestamp_us: int, frame_id: str) -> Any:
    seconds, microseconds = divmod(int(timestamp_us), 1_000_000)
    stamp = make_message("builtin_interfaces/msg/Time", sec=seconds, nanosec=microseconds * 1000)
    return make_message("std_msgs/msg/Header", stamp=stamp, frame_id=frame_id)


def get_topic_namespace(topic_name: str) -> str:
    """Return the namespace in which a camera driver also publishes the topic's `camera_info` and `imu`."""
    return topic_name.removesuffix("/compressed").rpartition("/")[0]


def decode_camera_info(message: Any, image_size: Size) -> CameraIntrinsics | None:
    """Return the intrinsics after the region and binning, or None if uncalibrated. Raises if they are unusable."""
    matrix, region = np.array(message.k).reshape(3, 3), message.roi
    binning = np.maximum([message.binning_x, message.binning_y], 1)
    size = (region.width, region.height) if region.width and region.height else (message.width, message.height)
    matrix[:2, 2] -= region.x_offset, region.y_offset
    matrix[:2] /= binning[:, None]
    width, height = (size // binning).tolist()
    intrinsics = CameraIntrinsics.from_camera_info(
        width, height, message.distortion_model, message.d.tolist(), matrix.ravel().tolist()
    )
    if intrinsics is not None and intrinsics.size != image_size:
        raise UnjelloError(f"it describes {width}x{height} images, not {image_size[0]}x{image_size[1]}.")
    return intrinsics


def encode_camera_info(header: Any, size: Size, intrinsics: CameraIntrinsics | None) -> Any:
    """Return a CameraInfo. Without `intrinsics` its matrices are zero, which in ROS means uncalibrated."""
    fields: dict[str, Any] = {"distortion_model": "", "d": [], "k": [0] * 9, "r": [0] * 9, "p": [0] * 12}
    if intrinsics is not None:
        fields = intrinsics.resize(size).to_camera_info()
    region = make_message(
        "sensor_msgs/msg/RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False
    )
    return make_message(
        CAMERA_INFO,
        header=header,
        width=size[0],
        height=size[1],
        distortion_model=fields["distortion_model"],
        binning_x=0,
        binning_y=0,
        roi=region,
        **{name: np.array(fields[name], float) for name in "dkrp"},
    )


def decode_imu(message: Any) -> tuple[tuple[float, ...], ...]:
    """Return the acceleration in m/s^2 and the angular velocity in rad/s."""
    return tuple((vector.x, vector.y, vector.z) for vector in (message.linear_acceleration, message.angular_velocity))


def encode_imu(sample: np.void, frame_id: str) -> Any:
    """Return an Imu message for one IMU_DTYPE sample, with unknown covariances and no orientation."""

    def make_vector(values: np.ndarray) -> Any:
        return make_message("geometry_msgs/msg/Vector3", **dict(zip("xyz", values.tolist(), strict=True)))

    return make_message(
        IMU,
        header=make_header(sample["t"], frame_id),
        orientation=make_message("geometry_msgs/msg/Quaternion", x=0.0, y=0.0, z=0.0, w=1.0),
        orientation_covariance=np.array([-1.0] + [0.0] * 8),
        angular_velocity=make_vector(sample["angular_velocity"]),
        angular_velocity_covariance=np.zeros(9),
        linear_acceleration=make_vector(sample["acceleration"]),
        linear_acceleration_covariance=np.zeros(9),
    )
