"""Video output: H.264, H.265 above 10 bits, or lossless FFV1."""

from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, islice
from math import ceil
from pathlib import Path
from typing import cast

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from unjello.core.errors import UnjelloError
from unjello.core.files import OUTPUT_COMMENT, write_atomically
from unjello.core.frames import Frame
from unjello.drivers.files.video import get_color_matrix
from unjello.pipeline.sinks.audio import AudioSource, AudioWriter
from unjello.pipeline.sinks.video_properties import VideoProperties

VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")
SLOW_MOTION_FPS = 30
MAX_LOSSY_BIT_DEPTH = 12

# The fastest preset with its cheapest tools switched back on: a quarter of the CPU time of "veryfast", at the same
# PSNR and twice the size.
_H264_OPTIONS = {"crf": "16", "preset": "ultrafast", "x264-params": "subme=1:cabac=1:deblock=0,0:8x8dct=1"}
_H265_OPTIONS = {"crf": "16", "preset": "ultrafast", "x265-params": "log-level=none"}
_SCALER_MATRICES = {  # by ITU-T H.273 code
    1: Colorspace.ITU709,
    4: Colorspace.FCC,
    5: Colorspace.ITU601,
    6: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
}
_RATE_SAMPLE_COUNT = 8  # frames from which the frame rate is measured
_RATE_TOLERANCE = 0.04  # Matroska rounds timestamps to 1 ms
_MAX_SNAP_S = 0.0011
_MIN_TICKS_PER_S = 60_000


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def get_playback_fps(scene_fps: float | None) -> float | None:
    """Return the rate at which a video of `scene_fps` images per second of scene time plays."""
    return scene_fps and min(scene_fps, SLOW_MOTION_FPS)


def get_bit_depth(frame: Frame, properties: VideoProperties) -> int:
    """Return the bits per sample that the camera delivered. Decoded video above 8 bits is scaled to 16."""
    return min(frame.white_level.bit_length(), max(properties.bit_depth or 16, 8))


def write_video(
    path: Path,
    frames: Iterable[Frame],
    fps: float | None = None,
    properties: VideoProperties | None = None,
    audio: AudioSource | None = None,
    is_lossless: bool = False,
) -> int:
    """Write a video that plays at `fps`, or at the frames' timestamps if `fps` is None. Return the frame count."""
    frames, properties = iter(frames), properties or VideoProperties()
    first_frames = list(islice(frames, _RATE_SAMPLE_COUNT))
    rate = Fraction(fps).limit_denominator(100_000) if fps else _measure_frame_rate(first_frames, properties.frame_rate)
    first_us, frame_count = first_frames[0].stamp_us, 0
    try:
        with write_atomically(path) as temporary_path, av.open(temporary_path, "w") as muxer, ExitStack() as stack:
            comment = ". ".join(filter(None, [OUTPUT_COMMENT, properties.metadata.get("comment")]))
            muxer.metadata.update(properties.metadata | {"comment": comment})
            encoder = _VideoEncoder(muxer, first_frames[0], rate, properties, is_lossless)
            audio_writer = audio and AudioWriter(audio, stack.enter_context(av.open(audio.path)), muxer)
            for frame in chain(first_frames, frames):
                time_s = float(frame_count / rate) if fps else (frame.stamp_us - first_us) / 1e6
                encoder.encode(frame, time_s)
                frame_count += 1
                if audio_writer:
                    audio_writer.write_until(time_s)
            encoder.flush()
            if audio_writer:
                audio_writer.finish(time_s + 1 / float(rate))
    except av.FFmpegError as error:
        raise UnjelloError(f"FFmpeg cannot write {path}: {error}") from error
    return frame_count


def _measure_frame_rate(frames: list[Frame], declared_rate: Fraction | None) -> Fraction:
    """Return `declared_rate` if the timestamps agree with it, and otherwise their own rate."""
    intervals_us = np.diff([frame.stamp_us for frame in frames])
    if not (intervals_us > 0).any():
        return declared_rate or Fraction(SLOW_MOTION_FPS)
    intervals_us = intervals_us[intervals_us > 0]
    rate = 1e6 / intervals_us[intervals_us < 1.5 * np.median(intervals_us)].mean()  # without dropped frames
    if declared_rate and abs(rate / declared_rate - 1) < _RATE_TOLERANCE:
        return declared_rate
    return Fraction(max(round(100 * rate), 1), 100)


class _VideoEncoder:
    def __init__(
        self, muxer: OutputContainer, first: Frame, rate: Fraction, properties: VideoProperties, is_lossless: bool
    ) -> None:
        self._muxer, self._frame_size, self._is_lossless = muxer, first.size, is_lossless
        self._rate, self._last_pts, self._reformatter = rate, -1, VideoReformatter()
        self._ticks_per_s = rate.numerator * ceil(_MIN_TICKS_PER_S / rate.numerator)  # a whole number per frame
        bit_depth = get_bit_depth(first, properties)
        if is_lossless:
            codec, options, pixel_format = "ffv1", {"level": "3"}, _select_lossless_format(first)
        elif bit_depth <= 10:
            codec, options, pixel_format = "libx264", _H264_OPTIONS, "yuv420p" if bit_depth <= 8 else "yuv420p10le"
        else:
            codec, options, pixel_format = "libx265", _H265_OPTIONS, "yuv420p12le"
        self._stream = stream = cast(av.VideoStream, muxer.add_stream(codec, rate, options))
        context = stream.cctx
        context.pix_fmt, context.time_base = pixel_format, Fraction(1, self._ticks_per_s)
        # 4:2:0, which players expect, needs an even width and height.
        context.width, context.height = (side if is_lossless else side + side % 2 for side in first.size)
        context.color_primaries, context.color_trc = properties.color_primaries, properties.color_transfer
        if is_lossless:
            context.color_range = ColorRange.JPEG
        else:
            context.color_range, matrix = properties.color_range, properties.color_matrix
            context.colorspace = matrix if matrix in _SCALER_MATRICES else get_color_matrix(context)
        context.sample_aspect_ratio = properties.pixel_aspect
        stream.set_display_matrix(properties.display_matrix)

    def encode(self, frame: Frame, time_s: float) -> None:
        if frame.size != self._frame_size:
            raise UnjelloError(
                "The frame size changes from {}x{} to {}x{}, which a video cannot hold. "
                "Write a directory of PNG files instead.".format(*self._frame_size, *frame.size)
            )
        video_frame = self._convert_losslessly(frame) if self._is_lossless else self._convert_to_yuv(frame)
        # A constant frame rate stays constant even if its timestamps were rounded.
        period_s = 1 / float(self._rate)
        grid_time_s = round(time_s / period_s) * period_s
        time_s = grid_time_s if abs(grid_time_s - time_s) < _MAX_SNAP_S else time_s
        video_frame.pts = self._last_pts = max(self._last_pts + 1, round(time_s * self._ticks_per_s))
        self._mux(self._stream.encode(video_frame))

    def flush(self) -> None:
        self._mux(self._stream.encode())

    def _mux(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = round(self._ticks_per_s / self._rate)  # the last one's determines the video's duration
            self._muxer.mux(packet)

    def _convert_to_yuv(self, frame: Frame) -> av.VideoFrame:
        context, image = self._stream.cctx, frame.image
        if frame.size != (context.width, context.height):
            image = cv2.copyMakeBorder(image, 0, frame.size[1] % 2, 0, frame.size[0] % 2, cv2.BORDER_REPLICATE)
        if frame.white_level != np.iinfo(image.dtype).max:
            image = cv2.addWeighted(image, np.iinfo(image.dtype).max / frame.white_level, image, 0, 0)
        formats = ("gray", "bgr24") if image.dtype == np.uint8 else ("gray16le", "bgr48le")
        return self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), formats[image.ndim == 3]),
            format=context.pix_fmt,
            dst_colorspace=_SCALER_MATRICES[context.colorspace],
            src_color_range=ColorRange.JPEG,
            dst_color_range=context.color_range,
            threads=1,
        )

    def _convert_losslessly(self, frame: Frame) -> av.VideoFrame:
        pixel_format, image = _select_lossless_format(frame), frame.image
        if pixel_format != self._stream.cctx.pix_fmt:
            raise UnjelloError(
                f"The pixel format changes from {self._stream.cctx.pix_fmt} to {pixel_format}, which a lossless video "
                "cannot hold. Write a directory of PNG files instead."
            )
        if pixel_format == "bgr0":
            return av.VideoFrame.from_ndarray(image, "bgr24").reformat(format=pixel_format)
        return av.VideoFrame.from_ndarray(image[..., ::-1] if image.ndim == 3 else image, pixel_format)


def _select_lossless_format(frame: Frame) -> str:
    if frame.image.dtype == np.uint8:
        return "gray" if frame.image.ndim == 2 else "bgr0"
    bit_depth = max(10, frame.white_level.bit_length() + frame.white_level.bit_length() % 2)
    return f"{'gray' if frame.image.ndim == 2 else 'gbrp'}{bit_depth}le"
