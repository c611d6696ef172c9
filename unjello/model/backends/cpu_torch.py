"""Encodes requests on the CPU, and runs any network in torch."""

import threading

import numpy as np
import torch

from unjello.model.backends.host import HostBackend
from unjello.model.backends.prediction import check_frame_size, predict_image
from unjello.model.encoding import ENCODED_FIELDS, EncodedRequest
from unjello.model.header import CAPABILITIES
from unjello.model.network import Network


class TorchBackend(HostBackend):
    def __init__(self, network: Network, device: str) -> None:
        self._device, self._lock = torch.device(device), threading.Lock()
        self._network = network.requires_grad_(False).eval().to(self._device)
        self.capabilities, self.device = CAPABILITIES[network.architecture], device

    def run_network(self, encoded: EncodedRequest) -> tuple[np.ndarray, np.ndarray]:
        frame, images = encoded.images[0], np.stack([np.atleast_3d(image) for image in encoded.images])
        check_frame_size(self._network.architecture, (frame.shape[1], frame.shape[0]))
        images = images if images.dtype == np.uint8 else images.astype(np.int32)  # torch has few operations for uint16
        arrays = images, np.array([encoded.white_level], "f4"), *(getattr(encoded, name) for name in ENCODED_FIELDS)
        inputs = [torch.from_numpy(array)[None] for array in arrays]
        with self._lock:
            image, flows = predict_image(self._network, *(tensor.to(self._device) for tensor in inputs))
        return image.cpu().numpy().astype(frame.dtype).reshape(frame.shape), flows.cpu().numpy()
