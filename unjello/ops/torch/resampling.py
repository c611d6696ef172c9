"""OpenCV's resampling and box filters in torch. Images are (C, h, w) float32, and positions (2, h, w) [x, y] pixels."""

from functools import cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.core.events import Size
from unjello.ops.torch import matching as m


def upload_channels_first(field: np.ndarray, device: torch.device) -> Tensor:
    """Return an (h, w, C) array as a (C, h, w) tensor."""
    return torch.tensor(np.ascontiguousarray(field.transpose(2, 0, 1)), dtype=torch.float32, device=device)


def get_vector(x: float, y: float, like: Tensor) -> Tensor:
    """Return a (2, 1, 1) constant on the device of `like`."""
    return m.get_constant((float(x), float(y)), like.device)[:, None, None]


def get_size(image: Tensor) -> Size:
    return image.shape[-1], image.shape[-2]


def round_half_up(values: Tensor) -> Tensor:
    return (values + 0.5).floor_()


def resize_linear(image: Tensor, size: Size) -> Tensor:
    return image if get_size(image) == size else F.interpolate(image[None], size[::-1], mode="bilinear")[0]


def resize_area(image: Tensor, size: Size) -> Tensor:
    """`cv2.INTER_AREA`, which weights partly covered pixels where torch's "area" mode does not."""
    width, height = get_size(image)
    if width % size[0] == 0 and height % size[1] == 0:
        return F.avg_pool2d(image, (height // size[1], width // size[0]))
    return _make_area_matrix(height, size[1], image.device) @ image @ _make_area_matrix(width, size[0], image.device).T


@cache
def _make_area_matrix(length: int, new_length: int, device: torch.device) -> Tensor:
    matrix = cv2.resize(np.eye(length, dtype=np.float32), (length, new_length), interpolation=cv2.INTER_AREA)
    return torch.tensor(matrix, device=device)


def downsample_planes(planes: Tensor, size: Size, is_integer: bool = True) -> Tensor:
    """The twin of `ops.resampling.downsample_plane`. With `is_integer` it rounds each step, as for uint8."""
    quantize = round_half_up if is_integer else lambda values: values
    while planes.shape[2] >= 1.5 * size[0] and planes.shape[1] >= 1.5 * size[1]:
        planes = quantize(resize_area(planes, (planes.shape[2] // 2, planes.shape[1] // 2)))
    return planes if get_size(planes) == size else quantize(resize_linear(planes, size))


def remap(image: Tensor, positions: Tensor, padding: str = "zeros", mode: str = "bilinear") -> Tensor:
    width, height = get_size(image)
    offset, scale = get_vector(1 / width - 1, 1 / height - 1, image), get_vector(2 / width, 2 / height, image)
    grid = torch.addcmul(offset, positions, scale).permute(1, 2, 0)
    return F.grid_sample(image[None], grid[None], mode, padding, align_corners=False)[0]


def rescale_positions(positions: Tensor, size: Size, new_size: Size) -> Tensor:
    """Convert positions in an image of `size` to those in the same image resized to `new_size`."""
    x, y = new_size[0] / size[0], new_size[1] / size[1]
    return torch.addcmul(get_vector(x / 2 - 0.5, y / 2 - 0.5, positions), positions, get_vector(x, y, positions))


def apply_box_filter(image: Tensor, side: int) -> Tensor:
    """`cv2.blur`, for an odd `side`."""
    return F.avg_pool2d(_pad_by_reflection(image, side // 2), side, 1)


def apply_gaussian_3x3(image: Tensor) -> Tensor:
    return F.avg_pool2d(F.avg_pool2d(_pad_by_reflection(image, 1), 2, 1), 2, 1)


def _pad_by_reflection(image: Tensor, margin: int) -> Tensor:
    """Unlike `F.pad`, it allows a margin larger than the image."""
    rows, columns = (_make_reflected_indices(length, margin, image.device) for length in image.shape[1:])
    return image[:, rows[:, None], columns]


@cache
def _make_reflected_indices(length: int, margin: int, device: torch.device) -> Tensor:
    return torch.tensor(np.pad(np.arange(length), margin, "reflect"), device=device)


def extract_windows(image: Tensor, radius: int, mode: str) -> Tensor:
    """Return (C, h, w, K): the square around each pixel. `mode` is that of `F.pad`."""
    side = 2 * radius + 1
    return F.pad(image, (radius,) * 4, mode).unfold(1, side, 1).unfold(2, side, 1).flatten(3)
