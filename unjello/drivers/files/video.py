"""Decodes a video into gray or full-range BGR images, at its own bit depth and without rotating them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.source import validate_size
from unjello.drivers.files.images import ImageSequence

ELEMENTARY_STREAM_SUFFIXES = (".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg")  # have no timestamps
VIDEO_SUFFIXES = (
    *(".mp4", ".mkv", ".mov", ".avi", ".m4v", ".webm", ".mts", ".m2ts", ".mpg", ".mxf", ".y4m"),
    *ELEMENTARY_STREAM_SUFFIXES,
)
_ELEMENTARY_FORMATS = ("h264", "hevc", "mjpeg", "jpeg_pipe")
_BT709, _UNSPECIFIED, _BT601 = 1, 2, 6  # values of FFmpeg's AVColorSpace
_MAX_HIDDEN_FRAMES = 16  # an edit list may hide a few of the frames that the header counts


def get_color_matrix(video: Any) -> int:
    """Return the AVColorSpace of a PyAV frame or codec context. Untagged video is BT.709 if HD, as in players."""
    if video.colorspace != _UNSPECIFIED:
        return video.colorspace
    is_jpeg = video.format is not None and video.format.name.startswith("yuvj")
    return _BT709 if (video.width >= 1280 or video.height > 576) and not is_jpeg else _BT601


class Video(ImageSequence):
    def __init__(self, path: Path) -> None:
        import av

        self.path, self.files = path, [path]
        try:
            with av.open(path) as container:
                stream = container.streams.video[0]
                validate_size((stream.codec_context.width, stream.codec_context.height), str(path))
                self._is_elementary = container.format.name in _ELEMENTARY_FORMATS
                packets = [
                    (packet.dts if packet.pts is None else packet.pts, packet.is_keyframe)
                    for packet in container.demux(stream)
                    if packet.size and not packet.is_discard
                ]
                tick_us = float(stream.time_base or 0) * 1e6
                self.is_damaged = len(packets) < stream.frames - _MAX_HIDDEN_FRAMES
                # Conversion scales other depths to 16 bits, but 16-bit gray or RGB may hold a sensor's 12.
                pixel_format: Any = stream.codec_context.format
                is_raw = pixel_format.components[0].bits == 16 and not pixel_format.name.startswith("yuv")
                self.bits = 16 if _has_high_bit_depth(pixel_format) and not is_raw else 0
        except (av.FFmpegError, IndexError, AttributeError) as error:
            raise UnjelloError(f"{path} is not a video that can be read, or was not finished.") from error
        self._ticks = sorted(tick for tick, _ in packets if tick is not None)
        self._keyframe_indices = [index for index, (_, is_keyframe) in enumerate(packets) if is_keyframe or not index]
        self.count = len(packets if self._is_elementary else self._ticks)
        if not self.count:
            raise UnjelloError(f"{path} holds no frames.")
        if not self._is_elementary:
            self.timestamps_us = (np.array(self._ticks) * tick_us).round().astype(np.int64)

    def read_images(self, first_index: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        from av.video.reformatter import VideoReformatter

        reformatter, last_index = VideoReformatter(), first_index - 1
        for index, frame in self._decode(first_index):
            if last_index < index < self.count:
                last_index = index
                yield index, _convert_frame(frame, reformatter)

    def _decode(self, first_index: int) -> Iterator[tuple[int, Any]]:
        """Yield each frame with its index, from the last keyframe at or before `first_index`."""
        import av

        with av.open(self.path) as container:
            stream, counter = container.streams.video[0], None
            stream.codec_context.thread_type = "SLICE"  # frame threads would hide errors, and delay a seek
            if first_index and not self._is_elementary:
                container.seek(self._ticks[first_index], stream=stream)
            packets = container.demux(stream)
            if self._is_elementary:
                counter = self._keyframe_indices[bisect_right(self._keyframe_indices, first_index) - 1]
                packets = islice(packets, counter, None)
            # AVI numbers its packets in decoding order, so its frames are counted too.
            is_counted = self._is_elementary or container.format.name == "avi"
            for packet in packets:
                counter = bisect_left(self._ticks, packet.dts or 0) if counter is None else counter
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    self.is_damaged, counter = True, counter + 1
                    continue
                for frame in frames:
                    yield counter if is_counted or frame.pts is None else bisect_left(self._ticks, frame.pts), frame
                    counter += 1


def _has_high_bit_depth(pixel_format: Any) -> bool:
    return max(component.bits for component in pixel_format.components) > 8


def _convert_frame(frame: Any, reformatter: Any) -> np.ndarray:
    formats = ("gray", "gray16le") if frame.format.name.startswith("gray") else ("bgr24", "bgr48le")
    frame.colorspace = get_color_matrix(frame)
    image = reformatter.reformat(frame, format=formats[_has_high_bit_depth(frame.format)]).to_ndarray()
    return np.ascontiguousarray(image)
