"""Basler cameras, through pypylon. Untested on a camera; it runs on pypylon's emulator."""

import os
from types import ModuleType
from typing import Any

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras.camera import (
    READ_TIMEOUT_S,
    DiscoveredCamera,
    import_vendor_module,
    make_missing_camera_error,
)
from unjello.drivers.cameras.features import FeatureCamera

# Each transport layer is enumerated separately, because enumerating all of them searches the network.
_TRANSPORTS = {"usb": "BaslerUsb", "gige": "BaslerGigE", "emulator": "BaslerCamEmu"}


def _import_library(name: str = "pylon") -> ModuleType:
    return import_vendor_module(f"pypylon.{name}", 'For Basler cameras: pip install ".[basler]"')


def _list_devices(transport: str) -> list[Any]:
    layer = _import_library().TlFactory.GetInstance().CreateTl(_TRANSPORTS[transport])
    return list(layer.EnumerateDevices()) if layer else []


class BaslerCamera(FeatureCamera):
    def __init__(self, address: str) -> None:
        """The address is usb, gige or emulator, followed by /SERIAL if there are several."""
        transport, _, serial = (address or "usb").partition("/")
        if transport not in _TRANSPORTS:
            transport, serial = "usb", address
        devices = [device for device in _list_devices(transport) if serial in ("", device.GetSerialNumber())]
        if not devices:
            raise make_missing_camera_error("Basler camera at", f"{transport}/{serial}")
        self._pylon, self._feature_error = _import_library(), _import_library("genicam").GenericException
        self._camera = self._pylon.InstantCamera(self._pylon.TlFactory.GetInstance().CreateDevice(devices[0]))
        self._camera.Open()
        self.name = f"{devices[0].GetModelName()} {devices[0].GetSerialNumber()}"
        self._ticks_per_s = self._read_feature("GevTimestampTickFrequency") or 10**9
        self._start()

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        transports = ["usb"] + ["gige"] * network + ["emulator"] * ("PYLON_CAMEMU" in os.environ)
        return [
            DiscoveredCamera(f"basler:{transport}/{device.GetSerialNumber()}", device.GetFriendlyName(), "frames")
            for transport in transports
            for device in _list_devices(transport)
        ]

    def read(self) -> Frame | None:
        with self._camera.RetrieveResult(round(READ_TIMEOUT_S * 1000), self._pylon.TimeoutHandling_Return) as result:
            if self._camera.IsCameraDeviceRemoved():
                raise UnjelloError("It was unplugged.")
            if not result.IsValid():
                return None
            if not result.GrabSucceeded():
                self.failed_frame_count += 1
                return None
            start_us = result.TimeStamp * 10**6 // self._ticks_per_s  # pylon timestamps the start of the exposure
            return self._make_frame(np.atleast_3d(result.Array), self._pixel_format, start_us)

    def close(self) -> None:
        self._camera.Close()

    def _read_feature(self, feature: str, attribute: str = "value") -> Any:
        try:
            return getattr(self._camera.GetNodeMap().GetNode(feature), attribute.capitalize(), None)
        except self._feature_error:
            return None

    def _write_feature(self, feature: str, value: object) -> None:
        self._camera.GetNodeMap().GetNode(feature).Value = value

    def _set_streaming(self, is_streaming: bool) -> None:
        if is_streaming:
            self._pixel_format = self._read_feature("PixelFormat")
            self._camera.StartGrabbing(self._pylon.GrabStrategy_OneByOne)
        else:
            self._camera.StopGrabbing()
