"""The part of a backend that encodes requests on the CPU."""

from abc import abstractmethod

import numpy as np

from unjello.core.frames import Frame
from unjello.core.request import CorrectionRequest
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.base import Backend
from unjello.model.encoding import COVERAGE, ESTIMATE, EncodedRequest, encode_request
from unjello.model.result import CorrectionFields, CorrectionResult


class HostBackend(Backend):
    @abstractmethod
    def run_network(self, encoded: EncodedRequest) -> tuple[np.ndarray, np.ndarray]:
        """Return the image and `CorrectionFields.flows`."""

    def _run_model(self, request: CorrectionRequest, state: StreamState) -> CorrectionResult:
        # A single frame has no frame rate to hold and no neighbor, so its motion is estimated at twice the size.
        encoded = encode_request(state.observe(request), 2 if request.is_single_frame else 1, self.capabilities)
        image, flows = self.run_network(encoded)
        image = request.rig.shutter.transpose_to_rows(image)
        fields = CorrectionFields(
            flows, encoded.planes[ESTIMATE], encoded.planes[COVERAGE], encoded.agreement, encoded.disparity
        )
        output = Frame(image, round(request.target_us), 0, request.frame.bits)
        return CorrectionResult(output, request, request.has_events, lambda: fields)
