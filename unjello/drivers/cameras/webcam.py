"""Webcams, through OpenCV. Untested on a camera."""

import math
import sys

import cv2

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras import usb
from unjello.drivers.cameras.camera import Control, DiscoveredCamera, FrameCamera, parse_integers
from unjello.drivers.cameras.clock_offset import get_host_time_us

_SETTLING_FRAME_COUNT = 20  # for the automatic settings to converge before they are locked
_V4L2_MANUAL_EXPOSURE, _V4L2_EXPOSURE_UNIT_US = 1, 100
_WINDOWS_BACKENDS = ("MSMF", "DSHOW")  # their exposure is log2 of seconds. AVFoundation has no exposure control
_PIXEL_FORMATS = ("MJPG", "YUYV")


class Webcam(FrameCamera):
    is_host_stamped = True

    def __init__(self, address: str) -> None:
        address = address or "0"
        self._capture = capture = cv2.VideoCapture(int(address) if address.isdecimal() else address)
        if not capture.isOpened() or not all(capture.grab() for _ in range(_SETTLING_FRAME_COUNT)):
            raise UnjelloError(f"The webcam {address} is absent or busy. `unjello devices` may say why.")
        names = {camera.spec: camera.name for camera in self.discover_cameras(False)}
        self.name = names.get(f"webcam:{address}", f"Webcam {address}")
        self._is_windows = capture.getBackendName() in _WINDOWS_BACKENDS
        self._original_values = self._lock_automatic_settings()
        self._exposure_us = self._read_exposure_us()

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        if sys.platform != "linux":
            return [DiscoveredCamera("webcam:0", "The first webcam, if there is one", "frames")]
        cameras = []
        for directory in sorted(usb.ROOT.glob("sys/class/video4linux/video*")):
            if (directory / "index").read_text().strip() == "0":  # the other nodes carry metadata
                name = (directory / "name").read_text().strip()
                problem = usb.diagnose_node(
                    usb.ROOT / "dev" / directory.name, "Join the group video, and log in again."
                )
                cameras.append(DiscoveredCamera(f"webcam:{directory.name[5:]}", name, "frames", problem))
        return cameras

    def read(self) -> Frame | None:
        if not self._capture.grab():
            raise UnjelloError("It has stopped delivering frames.")
        now_us, buffer_us = get_host_time_us(), round(self._capture.get(cv2.CAP_PROP_POS_MSEC) * 1000)
        is_decoded, image = self._capture.retrieve()
        if not is_decoded:
            self.failed_frame_count += 1
            return None
        end_us = buffer_us if 0 <= now_us - buffer_us < 1e6 else now_us  # V4L2's is on the same clock, and jitters less
        return Frame(image, end_us - self._exposure_us, self._exposure_us)

    def controls(self) -> dict[str, Control]:
        get = self._capture.get
        fourcc = (int(get(cv2.CAP_PROP_FOURCC)) & 0xFFFFFFFF).to_bytes(4, "little").decode("latin-1")
        controls = {
            "pixel_format": Control(fourcc, choices=_PIXEL_FORMATS),
            "size": Control(f"{get(cv2.CAP_PROP_FRAME_WIDTH):.0f}x{get(cv2.CAP_PROP_FRAME_HEIGHT):.0f}"),
            "fps": Control(get(cv2.CAP_PROP_FPS), 1, 500),
            "gain": Control(max(get(cv2.CAP_PROP_GAIN), 0), 0, 255),
        }
        return controls | ({"exposure_us": Control(self._exposure_us, 100, 1e6)} if self._exposure_us else {})

    def set(self, name: str, value: float | str) -> None:
        properties: dict[int, float]
        if name == "size":
            width, height = parse_integers(name, str(value), "WIDTH,HEIGHT")
            properties = {cv2.CAP_PROP_FRAME_WIDTH: width, cv2.CAP_PROP_FRAME_HEIGHT: height}
        elif name == "pixel_format":
            properties = {cv2.CAP_PROP_FOURCC: int.from_bytes(str(value).encode(), "little")}
        elif name == "exposure_us":
            units = math.log2(float(value) / 1e6) if self._is_windows else float(value) / _V4L2_EXPOSURE_UNIT_US
            properties = {cv2.CAP_PROP_EXPOSURE: round(units)}
        else:
            properties = {cv2.CAP_PROP_FPS if name == "fps" else cv2.CAP_PROP_GAIN: float(value)}
        results = [self._capture.set(key, number) for key, number in properties.items()]
        self._exposure_us = self._read_exposure_us()
        if not all(results):
            raise UnjelloError(f"{self.name} did not accept {name} = {value}.")

    def close(self) -> None:
        for key, value in self._original_values.items():  # the camera keeps its settings for the next program
            self._capture.set(key, value)
        self._capture.release()

    def _lock_automatic_settings(self) -> dict[int, float]:
        """Return the original value of each automatic mode that could be turned off."""
        capture, exposure_mode, focus_mode = self._capture, cv2.CAP_PROP_AUTO_EXPOSURE, cv2.CAP_PROP_AUTOFOCUS
        writes: dict[int, tuple[int, float]] = {key: (key, 0) for key in (cv2.CAP_PROP_AUTO_WB, focus_mode)}
        if capture.getBackendName() == "V4L2":
            writes[exposure_mode] = exposure_mode, _V4L2_MANUAL_EXPOSURE
        elif self._is_windows:  # writing 0 to a mode would also set its value to 0; writing the value makes it manual
            for mode, key in ((exposure_mode, cv2.CAP_PROP_EXPOSURE), (focus_mode, cv2.CAP_PROP_FOCUS)):
                writes[mode] = key, capture.get(key)
        original_values = {mode: capture.get(mode) for mode in writes}
        locked_modes = [mode for mode, write in writes.items() if capture.set(*write)]
        self._has_exposure = exposure_mode in locked_modes
        return {mode: original_values[mode] for mode in locked_modes if original_values[mode] or not self._is_windows}

    def _read_exposure_us(self) -> int:
        """Return 0 if it is unknown. Calibration then takes the timestamps for mid-exposure."""
        units = self._capture.get(cv2.CAP_PROP_EXPOSURE)
        return (
            max(round(2**units * 1e6 if self._is_windows else units * _V4L2_EXPOSURE_UNIT_US), 0) * self._has_exposure
        )
