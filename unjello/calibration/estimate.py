"""The parameters that calibration solves for, as one vector."""

from dataclasses import dataclass, replace

import numpy as np

from unjello.core.alignment import Alignment, to_points
from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.core.shutter import Shutter

# Indices into the vector. Times are in ms, so that all parameters have similar scales.
CORNERS, LENS, LENS_CENTER = slice(0, 8), slice(8, 10), slice(10, 12)
GEOMETRY = slice(0, 12)
OFFSET, READOUT_X, READOUT_Y, DRIFT, DARK_LATENCY = range(12, 17)
READOUTS = slice(READOUT_X, READOUT_Y + 1)
PARAMETER_COUNT = 17


@dataclass(frozen=True, eq=False)
class Estimate:
    """On the event clock, a frame position is exposed at `base_us` + `times_us` + OFFSET, plus the signed READOUTS
    times its distance from the frame's center, plus DRIFT per second. Events lag that by DARK_LATENCY times the
    pixel's darkness, which is 0 at mid-gray."""

    parameters: np.ndarray
    frame_size: Size
    event_size: Size
    times_us: np.ndarray  # each frame's mid-exposure, from the first frame's timestamp
    base_us: int
    score: float = 0.0  # the correlation between the frames' changes and the events'
    thresholds: tuple[float, ...] = ()  # the ON and OFF contrast thresholds, where the fit separates them
    deviations: np.ndarray | None = None  # (N, PARAMETER_COUNT): samples of the parameters' error

    @property
    def alignment(self) -> Alignment:
        return unpack_alignment(self.parameters[GEOMETRY])

    @property
    def is_valid(self) -> bool:
        try:
            return bool(self.alignment)
        except UnjelloError:
            return False

    @property
    def centered_times_s(self) -> np.ndarray:
        return (self.times_us - self.times_us.mean()) / 1e6

    @property
    def center_time_us(self) -> int:
        """`base_us` plus OFFSET."""
        return self.base_us + round(self.parameters[OFFSET] * 1e3)

    @property
    def scale(self) -> float:
        """Frame pixels per sensor pixel."""
        corners = self.parameters[CORNERS].reshape(4, 2)
        return float(np.linalg.norm(corners[2] - corners[0]) / np.hypot(*self.event_size))

    def with_parameters(self, index: slice | int, values: object) -> Estimate:
        parameters = self.parameters.copy()
        parameters[index] = values
        return replace(self, parameters=parameters)

    def with_alignment(self, alignment: Alignment) -> Estimate:
        return self.with_parameters(GEOMETRY, pack_alignment(alignment))

    def map_to_frame(self, pixels: np.ndarray) -> np.ndarray:
        return self.alignment.map_to_frame(pixels, self.event_size)

    def compute_readout_fractions(self, positions: np.ndarray) -> np.ndarray:
        """Map (..., 2) frame positions to -0.5 to 0.5 along each axis."""
        return (positions / (np.array(self.frame_size, positions.dtype) - 1)).clip(0, 1) - 0.5

    def compute_event_times_us(self, positions: np.ndarray, start_us: int) -> np.ndarray:
        """Return (K, M) mid-exposure times from `start_us`, for (M, 2) or (K, M, 2) frame positions."""
        delays_ms = self.parameters[OFFSET] + self.compute_readout_fractions(positions) @ self.parameters[READOUTS]
        frames_us = self.times_us + (self.base_us - start_us) + self.centered_times_s * self.parameters[DRIFT] * 1e3
        return frames_us[:, None] + delays_ms * 1e3


def pack_alignment(alignment: Alignment) -> np.ndarray:
    return np.r_[np.ravel(alignment.corners), alignment.lens, alignment.lens_center]


def unpack_alignment(parameters: np.ndarray) -> Alignment:
    *corners, lens, lens_center = to_points(parameters.reshape(-1, 2))
    return Alignment(tuple(corners), lens, lens_center)


def to_signed_readouts_ms(shutter: Shutter) -> tuple[float, float]:
    """Return the READOUTS parameters of `shutter`."""
    signed_ms = float(np.diff(shutter.compute_row_delay_us(np.arange(2)))[0]) / 1e3
    return (signed_ms, 0.0) if shutter.is_column_wise else (0.0, signed_ms)


def to_shutter(readouts_ms: np.ndarray | tuple[float, float]) -> Shutter:
    """Invert `to_signed_readouts_ms`, keeping the larger component."""
    x_ms, y_ms = readouts_ms
    if abs(x_ms) > abs(y_ms):
        return Shutter(round(abs(x_ms) * 1e3), "right" if x_ms > 0 else "left")
    return Shutter(round(abs(y_ms) * 1e3), "down" if y_ms >= 0 else "up")
