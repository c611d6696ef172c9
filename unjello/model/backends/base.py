"""The interface between the pipeline and the devices: raw events and frames in, a corrected frame out."""

import threading
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

from unjello.core.request import CorrectionRequest
from unjello.estimation.running_fit import RunningFit
from unjello.estimation.single_frame_fit import fit_to_single_frame
from unjello.estimation.stream_state import StreamState, update_stream_state
from unjello.model.header import ModelCapabilities
from unjello.model.result import CorrectionResult


class Backend(ABC):
    """Runs one model on one device. A backend is shared; each stream has a `StreamState` of its own."""

    capabilities: ModelCapabilities
    device: str

    _frames_only_backends: ClassVar[dict[str, "Backend"]] = {}
    _frames_only_lock: ClassVar = threading.Lock()

    def update_state(self, request: CorrectionRequest, state: StreamState) -> StreamState:
        """Return the state to correct `request` with, given the state that the stream's last request had.

        Call it in stream order, and only for requests that will be corrected. Any backend accepts any state.
        """
        if not (self.capabilities.uses_events and request.has_events):
            return state
        if request.is_single_frame:
            return StreamState(RunningFit(fit_to_single_frame(request)), fit_executor=state.fit_executor)
        return update_stream_state(request, state)

    def correct(self, request: CorrectionRequest, state: StreamState) -> CorrectionResult:
        """Thread-safe. For a request without events, the frames-only model takes over."""
        if not self.capabilities.uses_events:
            return self._run_model(replace(request, packets=()), state)
        if not request.has_events and not request.is_single_frame:
            return self._get_frames_only_backend().correct(request, state)
        return self._run_model(request, state)

    def warm_up(self, request: CorrectionRequest) -> None:
        """Compile and allocate for requests of this size, so that the first frames of a live stream are not late."""
        self.correct(request, self.update_state(request, StreamState()))

    @abstractmethod
    def _run_model(self, request: CorrectionRequest, state: StreamState) -> CorrectionResult: ...

    def _get_frames_only_backend(self) -> "Backend":
        from unjello.model.backends.loading import load_backend

        with self._frames_only_lock:
            if self.device not in self._frames_only_backends:
                self._frames_only_backends[self.device] = load_backend("jamnet", self.device)
            return self._frames_only_backends[self.device]
