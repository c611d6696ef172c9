"""The driver interface. Each driver runs in its own process, so it may block, hold the GIL or crash."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.imu import IMU_DTYPE
from unjello.core.triggers import EDGE_DTYPE
from unjello.drivers.cameras.clock_offset import get_host_time_us
from unjello.drivers.files.raw_header import RawHeader

if TYPE_CHECKING:  # importing numba would triple the start time and the memory of a driver process
    from unjello.core.events import Size

READ_TIMEOUT_S = 0.05  # a read with no data returns within about this


class MissingLibraryError(UnjelloError):
    """A driver's vendor library is not installed."""


@dataclass(frozen=True)
class Control:
    """A setting: a number from `least` to `most`, one of `choices`, or else free text. `value` is the camera's."""

    value: float | str
    least: float | None = None
    most: float | None = None
    choices: tuple[str, ...] = ()

    def parse_value(self, name: str, text: str) -> float | str:
        if self.choices:
            matches = [choice for choice in self.choices if choice.lower() == text.lower()]
            if not matches:
                raise UnjelloError(f"{name} must be one of {', '.join(self.choices)}; got {text!r}.")
            return matches[0]
        if self.least is None or self.most is None:
            return text
        try:
            if self.least <= float(text) <= self.most:
                return float(text)
        except ValueError:
            pass
        raise UnjelloError(f"{name} must be a number from {self.least:g} to {self.most:g}; got {text!r}.")


@dataclass(frozen=True)
class DiscoveredCamera:
    spec: str  # DRIVER or DRIVER:ADDRESS; empty for cameras that could not be listed, when `problem` says why
    name: str
    streams: str  # "events", "frames" or "both"
    problem: str | None = None  # why it cannot be opened, and the remedy


class Batch(NamedTuple):
    """EVENT_DTYPE, EDGE_DTYPE and IMU_DTYPE arrays of one time interval, on the camera's clock."""

    events: np.ndarray
    edges: np.ndarray = np.empty(0, EDGE_DTYPE)
    imu: np.ndarray = np.empty(0, IMU_DTYPE)


class Camera:
    """The constructor takes the address, which may be empty, and starts the stream."""

    name: str  # the model and serial number; stored rigs are keyed by it
    size: Size | None = None  # of the event sensor
    has_frames = False
    is_raw = False  # `poll` returns events as Prophesee words, which `raw_header` describes
    raw_header: RawHeader | None = None
    has_native_recording = False  # `set_recording_directory` writes all its streams in the vendor's format
    is_host_stamped = False  # frame timestamps come from the host clock, and so they jitter
    failed_frame_count = 0  # a driver adds each incomplete or failed grab
    restart_count = 0  # a driver adds each time that `set` restarts the camera's clock

    def __init__(self, address: str) -> None:
        raise NotImplementedError

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        """List the connected cameras. This must send nothing to the network unless `network` is set."""
        return []

    def poll(self) -> Sequence[Batch | bytes | Frame]:
        raise NotImplementedError

    def controls(self) -> dict[str, Control]:
        """Return the settings, with values that are read from the camera."""
        return {}

    def set(self, name: str, value: float | str) -> None:
        """Write a setting. `name` and `value` have been validated against `controls`."""

    def set_recording_directory(self, directory: str | None) -> None:
        """Start writing the vendor's file in `directory`, or stop if it is None."""

    def close(self) -> None:
        pass


class EventCamera(Camera):
    """A subclass sets `name` and `size`, and implements `read`."""

    def read(self) -> Batch | bytes | None:
        raise NotImplementedError

    def poll(self) -> Sequence[Batch | bytes]:
        return [] if (data := self.read()) is None else [data]


class FrameCamera(Camera):
    """A subclass sets `name`, and implements `read`."""

    has_frames = True

    def read(self) -> Frame | None:
        raise NotImplementedError

    def poll(self) -> Sequence[Frame]:
        return [] if (frame := self.read()) is None else [frame]

    def stamp_now(self, exposure_us: int) -> int:
        """Return a timestamp for a camera without a clock. Calibration measures the transfer delay."""
        self.is_host_stamped = True
        return get_host_time_us() - exposure_us


def import_vendor_module(name: str, remedy: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingLibraryError(f"{name} is not installed ({error}). {remedy}") from error


def make_missing_camera_error(description: str, address: str) -> UnjelloError:
    return UnjelloError(f"There is no {description} {address}".strip() + ". `unjello devices` may say why.")


def parse_integers(name: str, text: str, pattern: str) -> list[int]:
    """Parse the setting `name`, whose fields `pattern` lists, such as WIDTH,HEIGHT."""
    fields = text.lower().replace("x", " ").replace(",", " ").split()
    if len(fields) != len(pattern.split(",")) or not all(field.isdecimal() for field in fields):
        raise UnjelloError(f"{name} must be {pattern}; got {text!r}.")
    return [int(field) for field in fields]
