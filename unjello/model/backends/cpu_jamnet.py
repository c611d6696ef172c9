"""The `jamnet` model on the CPU: torch runs only the network, and OpenCV and numba do the full-size work."""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial

import cv2
import numpy as np
import torch
from torch import Tensor

from unjello.core.events import Size
from unjello.core.row_timing import NormalizedTiming
from unjello.model.backends.host import HostBackend
from unjello.model.encoding import ENCODED_FIELDS, EncodedRequest
from unjello.model.header import CAPABILITIES
from unjello.model.jamnet.network import Jamnet, Pyramids
from unjello.ops.cpu.compositing import composite_image
from unjello.ops.resampling import downsample_plane
from unjello.ops.torch.inputs import NetworkInputs

_CACHED_FRAME_COUNT = 8  # about 5 MB each


class JamnetCpuBackend(HostBackend):
    capabilities, device = CAPABILITIES["jamnet"], "cpu"

    def __init__(self, network: Jamnet) -> None:
        self._network, self._lock = network.requires_grad_(False).eval(), threading.Lock()
        # A frame is the neighbor of two others, and in slow motion it serves many requests.
        self._encode_frame = lru_cache(_CACHED_FRAME_COUNT)(partial(_encode_frame, self._network))

    def run_network(self, encoded: EncodedRequest) -> tuple[np.ndarray, np.ndarray]:
        size = 2 * encoded.planes.shape[2], 2 * encoded.planes.shape[1]
        images = [downsample_plane(image, size) for image in encoded.images]
        tensors = {name: torch.from_numpy(getattr(encoded, name))[None] for name in ENCODED_FIELDS}
        with self._lock:  # torch uses every core for one frame
            frames = [self._encode_frame(image.tobytes(), size, image.dtype, encoded.white_level) for image in images]
            pyramids = Pyramids(*map(_concatenate_frames, zip(*frames, strict=True)))
            fields = self._network.estimate_fields(NetworkInputs(**tensors, images=torch.empty(0)), pyramids)

        flows, mix, color_residual = (field[0].numpy() for field in fields)
        timing, white_level = NormalizedTiming(*encoded.timing), encoded.white_level
        image = composite_image(
            encoded.images, encoded.intensity_estimate, timing, white_level, (flows[:2], flows[2:], mix)
        )
        color_residual = cv2.merge(list(color_residual * white_level))
        if image.ndim == 2:
            color_residual = cv2.cvtColor(color_residual, cv2.COLOR_BGR2GRAY)
        color_residual = cv2.resize(color_residual, (image.shape[1], image.shape[0]))
        image = cv2.add(image, color_residual, dtype=cv2.CV_8U if image.dtype == np.uint8 else cv2.CV_16U)
        return np.minimum(image, white_level, out=image), flows


def _encode_frame(network: Jamnet, pixels: bytes, size: Size, dtype: np.dtype, white_level: int) -> Pyramids:
    """The image is given as bytes, so that its content is the cache key."""
    image = np.frombuffer(pixels, dtype).reshape(size[1], size[0], -1)
    channels = torch.from_numpy(np.stack(cv2.split(image)) * np.float32(1 / white_level))
    images, features = network.encode_frames(channels.expand(3, -1, -1)[None, :, None])
    return Pyramids(images, {cell_px: level.contiguous() for cell_px, level in features.items()})


def _concatenate_frames(pyramids: Sequence[dict[int, Tensor]]) -> dict[int, Tensor]:
    return {cell_px: torch.cat([pyramid[cell_px] for pyramid in pyramids], 2) for cell_px in pyramids[0]}
