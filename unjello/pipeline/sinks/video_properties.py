"""The properties of a source video that are not in its decoded pixels, and that the output must keep."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import ColorRange

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.drivers.files.video import get_color_matrix

UNSPECIFIED = 2  # in the ITU-T H.273 tables of matrices, primaries and transfer characteristics
_MUXER_TAGS = ("encoder", "major_brand", "minor_version", "compatible_brands", "duration")


class Orientation(NamedTuple):
    """The transform from stored to displayed pixels: first the transposition, then the flips."""

    is_transposed: bool = False
    is_x_flipped: bool = False
    is_y_flipped: bool = False

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        image = image.swapaxes(0, 1) if self.is_transposed else image
        return np.ascontiguousarray(image[:: -1 if self.is_y_flipped else 1, :: -1 if self.is_x_flipped else 1])

    def transform_size(self, size: Size) -> Size:
        return size[::-1] if self.is_transposed else size

    def transform_points(self, x: np.ndarray, y: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
        x, y = (y, x) if self.is_transposed else (x, y)
        width, height = self.transform_size(size)
        return width - 1 - x if self.is_x_flipped else x, height - 1 - y if self.is_y_flipped else y


@dataclass(frozen=True)
class VideoProperties:
    """The defaults describe frames that do not come from a video."""

    color_matrix: int = UNSPECIFIED
    color_primaries: int = UNSPECIFIED
    color_transfer: int = UNSPECIFIED
    color_range: int = ColorRange.MPEG
    bit_depth: int | None = None
    display_matrix: tuple[int, ...] | None = None  # FFmpeg's 3x3 fixed-point matrix
    pixel_aspect: Fraction = Fraction(1)
    frame_rate: Fraction | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def orientation(self) -> Orientation:
        xx, xy, _, yx, yy, *_ = self.display_matrix or (1, 0, 0, 0, 1)
        return Orientation(True, yx < 0, xy < 0) if abs(xy) > abs(xx) else Orientation(False, xx < 0, yy < 0)

    def remove_orientation(self) -> VideoProperties:
        """Return the properties of images to which `orientation` has been applied."""
        pixel_aspect = 1 / self.pixel_aspect if self.orientation.is_transposed else self.pixel_aspect
        return replace(self, display_matrix=None, pixel_aspect=pixel_aspect)


def read_video_properties(path: Path | None) -> VideoProperties:
    if path is None:
        return VideoProperties()
    with av.open(path) as container:
        stream = container.streams.video[0]
        frame = _decode_first_frame(stream)
        display_matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
        tags = {key.lower(): value for key, value in container.metadata.items() if key.lower() not in _MUXER_TAGS}
        if "creation_time" in stream.metadata:
            tags.setdefault("creation_time", stream.metadata["creation_time"])
        is_full_range = frame.color_range == ColorRange.JPEG and frame.format.name.startswith("yuv")
        aspect, rate = stream.sample_aspect_ratio, stream.guessed_rate
        return VideoProperties(
            color_matrix=get_color_matrix(frame),
            color_primaries=frame.color_primaries or UNSPECIFIED,
            color_transfer=frame.color_trc or UNSPECIFIED,
            color_range=ColorRange.JPEG if is_full_range else ColorRange.MPEG,
            bit_depth=max(component.bits for component in frame.format.components),
            display_matrix=None if display_matrix is None else tuple(memoryview(bytes(display_matrix)).cast("i")),
            pixel_aspect=Fraction(aspect.numerator, aspect.denominator) if aspect else Fraction(1),
            frame_rate=Fraction(rate.numerator, rate.denominator).limit_denominator(1001) if rate else None,
            metadata=tags,
        )


def _decode_first_frame(stream: av.VideoStream) -> av.VideoFrame:
    assert isinstance(stream.container, av.container.InputContainer)
    for packet in stream.container.demux(stream):
        try:
            if frames := packet.decode():
                return frames[0]
        except av.InvalidDataError:
            continue  # the frame reader reports the damage
    raise UnjelloError(f"{stream.container.name} has no frame that can be decoded.")
