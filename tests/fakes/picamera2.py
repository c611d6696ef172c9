"""A fake picamera2 with an IMX477 and a USB webcam. Names and behavior follow its picamera2.py, job.py and request.py.

FAKE_PICAMERA_FAULT names a file; while it holds "stall" no request completes, and with "numpy" the import fails.
"""

import os
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_FAULT_PATH = Path(os.environ["FAKE_PICAMERA_FAULT"])
_SENSOR_AREA = (0, 0, 4056, 3040)
_LINE_US = 15  # exposures are whole lines
_QUEUED_REQUEST_COUNT = 6

if _FAULT_PATH.read_text() == "numpy":
    raise ValueError("numpy.dtype size changed, may indicate binary incompatibility. Expected 96 from C header, got 88")


class Picamera2:
    def __init__(self, camera_num=0):
        if "/usb" in self.global_camera_info()[camera_num]["Id"]:
            raise RuntimeError("Control FrameDurationLimits is not advertised by libcamera")
        self.camera_controls = {
            "ExposureTime": (110, 694_422_939, None),
            "AnalogueGain": (1.0, 22.26, None),
            "FrameDurationLimits": (19_989, 694_434_742, None),
            "ScalerCrop": ((0, 0, 64, 64), _SENSOR_AREA, _SENSOR_AREA),
            "ScalerCrops": (_SENSOR_AREA, _SENSOR_AREA, _SENSOR_AREA),
        }
        self._is_started, self._frame_count = False, 0

    @staticmethod
    def global_camera_info():
        """Sorted with USB cameras last, so `Num` is not the index that the constructor takes."""
        return [
            {"Model": "imx477", "Id": "/base/soc/i2c0mux/i2c@1/imx477@1a", "Num": 1},
            {"Model": "C920", "Id": "/base/scb/pcie@7d500000/pci@0,0/usb@0,0-1.1:1.0-046d:082d", "Num": 0},
        ]

    def create_video_configuration(self, main=None, controls=None):
        return {"main": main, "controls": {"FrameDurationLimits": (33333, 33333)} | (controls or {})}

    def configure(self, configuration):
        if self._is_started:
            raise RuntimeError("Camera must be stopped before configuring")
        if min(configuration["main"]["size"]) < 64:
            raise RuntimeError("Invalid camera configuration")
        self._configuration = configuration
        self._controls = configuration["controls"] | {"ScalerCrops": [_SENSOR_AREA]}  # this discards any crop

    def camera_configuration(self):
        return self._configuration

    def start(self):
        self._is_started, self._queued = True, deque([self._controls] * _QUEUED_REQUEST_COUNT)

    def stop(self):
        self._is_started = False

    close = stop

    def cancel_all_and_flush(self):
        pass

    def set_controls(self, controls):
        self._controls = self._controls | controls

    def capture_request(self, wait=None):
        assert wait is False
        return Future()

    def wait(self, job, timeout=None):
        if self._is_started and _FAULT_PATH.read_text() != "stall":
            job.set_result(self._complete_request())
        return job.result(timeout=timeout)

    def _complete_request(self):
        self._queued.append(self._controls)
        self._frame_count += 1
        controls = self._queued.popleft()
        metadata = {
            "SensorTimestamp": 9_000_000_000,
            "ExposureTime": controls.get("ExposureTime", 7500 + _LINE_US * self._frame_count) // _LINE_US * _LINE_US,
            "AnalogueGain": controls.get("AnalogueGain", 2.0),
            "ColourGains": (2, 1.5),
            "FrameDuration": round(1e6 / controls.get("FrameRate", 30)),
            "ScalerCrop": controls["ScalerCrops"][0],
        }
        image = np.full((*self._configuration["main"]["size"][::-1], 3), (1, 2, 3), np.uint8)
        return SimpleNamespace(make_array=lambda name: image, get_metadata=lambda: metadata, release=lambda: None)
