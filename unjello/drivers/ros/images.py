"""Converts between ROS image messages and gray or BGR arrays."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.source import validate_size
from unjello.drivers.ros import messages

DEFAULT_NAMESPACE = "/unjello"
DEFAULT_FRAME_ID = "camera"


class _PixelFormat(NamedTuple):
    sample_bytes: int
    channel_count: int
    conversion: int | None = None  # OpenCV's code for the conversion to BGR


def _list_pixel_formats() -> dict[str, _PixelFormat]:
    formats = dict.fromkeys(("yuv422", "uyvy"), _PixelFormat(1, 2, cv2.COLOR_YUV2BGR_UYVY))
    formats |= dict.fromkeys(("yuv422_yuy2", "yuyv"), _PixelFormat(1, 2, cv2.COLOR_YUV2BGR_YUY2))
    for bits in (8, 16):
        for name in (f"mono{bits}", f"{bits}uc1"):
            formats[name] = _PixelFormat(bits // 8, 1)
        for name in (f"bgr{bits}", f"{bits}uc3"):
            formats[name] = _PixelFormat(bits // 8, 3)
        for order in ("RGB", "RGBA", "BGRA"):
            formats[f"{order.lower()}{bits}"] = _PixelFormat(bits // 8, len(order), getattr(cv2, f"COLOR_{order}2BGR"))
        for order in ("RGGB", "BGGR", "GBRG", "GRBG"):
            conversion = getattr(cv2, f"COLOR_Bayer{order}2BGR")
            formats[f"bayer_{order.lower()}{bits}"] = _PixelFormat(bits // 8, 1, conversion)
    return formats


_PIXEL_FORMATS = _list_pixel_formats()
_UNSUPPORTED_CODECS = "h264", "h265", "hevc", "vp8", "vp9", "av1", "zstd", "compresseddepth", "theora"


def is_depth_image(topic_name: str, message: Any) -> bool:
    encoding = (message.encoding if message.__msgtype__ == messages.IMAGE else message.format).lower()
    return encoding.startswith("32fc1") or (encoding.startswith("16uc1") and "depth" in (topic_name.lower() + encoding))


def decode_image(message: Any) -> np.ndarray:
    """Return an Image or CompressedImage as a writable gray or BGR array.

    Raises UnjelloError for an unsupported encoding and ValueError for corrupt data.
    """
    return _decode_raw_image(message) if message.__msgtype__ == messages.IMAGE else _decode_compressed_image(message)


def _decode_raw_image(message: Any) -> np.ndarray:
    if (pixel_format := _PIXEL_FORMATS.get(message.encoding.lower())) is None:
        raise UnjelloError(
            f"The image encoding {message.encoding[:40]!r} is not supported. "
            "Unjello reads mono, RGB, BGR, RGBA, BGRA and Bayer images of 8 or 16 bits, and YUV 4:2:2."
        )
    rows = message.data.reshape(message.height, message.step)
    width, height = validate_size((message.width, message.height), "The image")
    sample_type = np.dtype(f"u{pixel_format.sample_bytes}")
    pixels = rows[:, : width * pixel_format.channel_count * pixel_format.sample_bytes]
    pixels = pixels.view(sample_type.newbyteorder(">" if message.is_bigendian else "<")).astype(sample_type)
    pixels = pixels.reshape(height, width, pixel_format.channel_count)
    if pixel_format.conversion is None:
        return pixels if pixel_format.channel_count > 1 else pixels.reshape(height, width)
    if pixel_format.channel_count == 2 and width % 2:
        raise ValueError(f"a YUV 4:2:2 image has the odd width {width}")
    return cv2.cvtColor(pixels, pixel_format.conversion)


def _decode_compressed_image(message: Any) -> np.ndarray:
    """`format` is a codec name, or image_transport's "ORIGINAL_ENCODING; CODEC compressed STORED_ENCODING"."""
    description = message.format.lower()
    if any(codec in description for codec in _UNSUPPORTED_CODECS):
        raise UnjelloError(
            f"The compressed image format {message.format[:40]!r} is not supported. Unjello reads JPEG, PNG and TIFF."
        )
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(message.data, flags) if len(message.data) else None
    if image is None or image.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"a {message.format[:40]!r} image cannot be decoded")
    validate_size((image.shape[1], image.shape[0]), "The image")
    original_encoding = description.partition(";")[0].strip()
    if image.ndim == 2 and original_encoding.startswith("bayer") and original_encoding in _PIXEL_FORMATS:
        return cv2.cvtColor(image, _PIXEL_FORMATS[original_encoding].conversion or 0)
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 and "compressed rgb" in description else image


def encode_image(header: Any, image: np.ndarray) -> Any:
    """Return a gray or BGR array as an Image message."""
    rows = np.ascontiguousarray(image, image.dtype.newbyteorder("<")).reshape(len(image), -1).view(np.uint8)
    return messages.make_message(
        messages.IMAGE,
        header=header,
        height=image.shape[0],
        width=image.shape[1],
        encoding=f"{'mono' if image.ndim == 2 else 'bgr'}{8 * image.itemsize}",
        is_bigendian=0,
        step=rows.shape[1],
        data=rows.ravel(),
    )


def encode_frame(frame: Frame, frame_id: str, intrinsics: CameraIntrinsics | None) -> dict[str, Any]:
    """Return the messages for a corrected frame by relative topic name, for bags and for the live node."""
    header = messages.make_header(frame.stamp_us, frame_id)
    return {
        "camera_info": messages.encode_camera_info(header, frame.size, intrinsics),
        "image": encode_image(header, frame.image),
    }


def encode_mask(mask: np.ndarray, timestamp_us: int, frame_id: str) -> Any:
    """Return a mono8 Image that is 255 where `mask` is set."""
    return encode_image(messages.make_header(timestamp_us, frame_id), (mask != 0).view(np.uint8) * np.uint8(255))
