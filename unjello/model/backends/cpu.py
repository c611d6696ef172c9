"""The `live` model on the CPU, without torch."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from unjello.core.errors import UnjelloError
from unjello.core.row_timing import NormalizedTiming
from unjello.model.backends.host import HostBackend
from unjello.model.encoding import EncodedRequest
from unjello.model.header import CAPABILITIES, read_header
from unjello.model.live.migration import migrate_live_tensors
from unjello.model.live.network_cpu import CpuLiveNet
from unjello.ops.cpu.compositing import composite_image


class LiveCpuBackend(HostBackend):
    capabilities, device = CAPABILITIES["live"], "cpu"

    def __init__(self, weights_path: Path) -> None:
        header = read_header(weights_path)
        try:
            weights = migrate_live_tensors(safetensors.numpy.load_file(weights_path))
            self._network = CpuLiveNet(weights, float(header["config"].get("steadiness", 0)))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise UnjelloError(
                f"The weights in {weights_path} do not fit the network that its header describes."
            ) from error
        if not all(np.isfinite(tensor).all() for tensor in weights.values()):
            raise UnjelloError(f"{weights_path} holds weights that are not finite numbers.")

    def run_network(self, encoded: EncodedRequest) -> tuple[np.ndarray, np.ndarray]:
        fields, timing = self._network.estimate_fields(encoded), NormalizedTiming(*encoded.timing)
        image = composite_image(encoded.images, encoded.intensity_estimate, timing, encoded.white_level, fields)
        return image, np.concatenate(fields[:2])
