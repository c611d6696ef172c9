"""A request's integrated events and its disparity, computed once, by the first thread that needs them."""

import threading

import numpy as np

from unjello.core.disparity import Disparity
from unjello.core.request import CorrectionRequest
from unjello.core.rig import Epipole
from unjello.core.sensor_model import EventSensorModel
from unjello.estimation.disparity import estimate_disparity
from unjello.estimation.measurement import integrate_request, measure_changes
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.rectification import get_rectification

_MAX_UNRESOLVED = 32  # observations that wait for their predecessors; past this the chain is cut


class Observation:
    """With an `epipole`, the disparity is estimated, starting from that of `previous`. Without one, it is `previous`'s.

    The work is lazy, so that it runs on the scheduler's workers. Only a frame's disparity waits for another frame.
    """

    def __init__(
        self,
        request: CorrectionRequest,
        sensor_model: EventSensorModel,
        epipole: Epipole | None,
        previous: "Observation | None",
    ) -> None:
        self.request, self.sensor_model, self.epipole = request, sensor_model, epipole
        self._lock = threading.RLock()
        self._sums: np.ndarray | None = None
        self._disparity: Disparity | None = None
        self.has_disparity: bool = epipole is not None or (previous is not None and previous.has_disparity)
        self._depth: int = 0 if previous is None or previous.previous is None else previous._depth + 1
        self.previous: Observation | None = previous if self.has_disparity and self._depth < _MAX_UNRESOLVED else None

    def get_registration(self) -> EventRegistration:
        return EventRegistration(self.request, self.get_disparity())

    def get_sums(self) -> np.ndarray:
        """Return the result of `integrate_request`."""
        with self._lock:
            disparity = self.get_disparity()  # its estimate integrates the events too
            if self._sums is None:
                self._sums = integrate_request(EventRegistration(self.request, disparity), self.sensor_model)
            return self._sums

    def get_disparity(self) -> Disparity | None:
        with self._lock:
            if self._disparity is None and self.has_disparity:
                if self.previous is not None and self.previous.request.frame.size == self.request.frame.size:
                    self._disparity = self.previous.get_disparity()
                self.previous = None
                if self.epipole is not None:
                    self._estimate_disparity(self.epipole)
            return self._disparity

    def _estimate_disparity(self, epipole: Epipole) -> None:
        """An event's row time depends on its disparity, which is taken from the previous frame."""
        registration = EventRegistration(self.request, self._disparity)
        self._sums = integrate_request(registration, self.sensor_model)
        changes = measure_changes(self.request, self._sums, self.sensor_model)
        rectification = get_rectification(epipole, registration.static_map)
        self._disparity = estimate_disparity(changes, rectification, self.request.event_size, self._disparity)
