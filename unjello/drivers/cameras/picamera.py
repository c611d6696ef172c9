"""Raspberry Pi cameras, through picamera2 under the system's Python. Untested on a Raspberry Pi.

libcamera's bindings are built for the system's Python and its numpy, so they cannot be imported into Unjello's.
"""

import os
import time
from typing import Any

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras import usb
from unjello.drivers.cameras.camera import (
    READ_TIMEOUT_S,
    Control,
    DiscoveredCamera,
    FrameCamera,
    MissingLibraryError,
    make_missing_camera_error,
    parse_integers,
)
from unjello.drivers.cameras.system_python import VendorScript, run_with_first_python

PYTHON_VARIABLE = "UNJELLO_PICAMERA_PYTHON"
STALL_TIMEOUT_S = 5.0
_SCRIPT_NAME = "picamera_script.py"
_FIELDS = {"size": "WIDTH,HEIGHT", "region": "X,Y,WIDTH,HEIGHT"}


def _list_cameras() -> tuple[str, dict[str, str]]:
    """Return the first Python that can import picamera2, and each camera's model by its index."""
    remedy = f"For a Raspberry Pi camera: apt install python3-picamera2, or set {PYTHON_VARIABLE} to a Python with it."
    if os.name != "posix":
        raise MissingLibraryError("picamera2 runs only on a Raspberry Pi.")
    try:
        python, reply = run_with_first_python(PYTHON_VARIABLE, (), _SCRIPT_NAME, "list")
    except MissingLibraryError as error:
        raise MissingLibraryError(f"picamera2 is not installed ({error}). {remedy}") from error
    return python, reply["cameras"]


def _has_external_trigger() -> bool:
    return any(path.read_text().strip() != "0" for path in usb.ROOT.glob("sys/module/imx*/parameters/trigger_mode"))


class PiCamera(FrameCamera):
    def __init__(self, address: str) -> None:
        python, models = _list_cameras()
        if (index := address or "0") not in models:
            raise make_missing_camera_error("Raspberry Pi camera", index)
        self.name, self._script = f"{models[index]} {index}", VendorScript(python, _SCRIPT_NAME, "open", index)
        self._last_frame_s = 0.0
        self._update_controls()

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        return [DiscoveredCamera(f"pi:{index}", model, "frames") for index, model in _list_cameras()[1].items()]

    def read(self) -> Frame | None:
        self._script.send_request("read", READ_TIMEOUT_S)
        if not (reply := self._script.read_reply()):
            timeout_s = STALL_TIMEOUT_S + 2 / self._controls["fps"][0]
            if time.monotonic() - self._last_frame_s > timeout_s and not _has_external_trigger():
                raise UnjelloError(f"It delivered no frame for {timeout_s:.0f} s. Check its ribbon cable.")
            return None
        image, self._last_frame_s = np.empty(reply["shape"], np.uint8), time.monotonic()
        if self._script.replies.readinto(image.data) < image.nbytes:
            raise UnjelloError("Its stream has ended.")
        # The sensor's timestamp is the end of the first row's exposure.
        return Frame(image, reply["timestamp_ns"] // 1000 - reply["exposure_us"], reply["exposure_us"])

    def controls(self) -> dict[str, Control]:
        return {name: Control(*row) for name, row in self._controls.items()}

    def set(self, name: str, value: Any) -> None:
        self._script.send_request("set", name, parse_integers(name, value, _FIELDS[name]) if name in _FIELDS else value)
        self._update_controls()

    def close(self) -> None:
        self._script.close()

    def _update_controls(self) -> None:
        self._controls, self._last_frame_s = self._script.read_reply()["controls"], time.monotonic()
