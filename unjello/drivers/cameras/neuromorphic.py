"""Prophesee's EVK4 without the SDK, through neuromorphic-drivers. Untested on a camera."""

import sys
from types import ModuleType
from typing import Any

from unjello.core.errors import UnjelloError
from unjello.drivers.cameras.camera import (
    READ_TIMEOUT_S,
    Control,
    DiscoveredCamera,
    EventCamera,
    MissingLibraryError,
    import_vendor_module,
)
from unjello.drivers.cameras.usb import list_usb_cameras
from unjello.drivers.files.raw_header import RawHeader

_BIASES = ("diff_on", "diff_off", "fo", "hpf", "refr")
_USB_IDS = {("04b4", "00f4"), ("04b4", "00f5"), ("31f7", "0003"), ("31f7", "0004"), ("1409", "8e00")}
_RATE_PERIOD_US, _MAX_RATE_MEV = 200, 1000
_WINUSB_REMEDY = (
    "On Windows an EVK4 needs the WinUSB driver: run neuromorphic-drivers-install-winusb-drivers "
    "(neuromorphic-drivers 0.19 or later), or install it with Zadig."
)


def _import_library() -> ModuleType:
    return import_vendor_module("neuromorphic_drivers", 'For an EVK4 without the Metavision SDK: pip install ".[evk4]"')


def _open_device(configuration: Any, serial: str) -> Any:
    """With a configuration, the library tries only that model, which is on USB. Without, it searches the network."""
    try:
        return _import_library().open(configuration, iterator_timeout=READ_TIMEOUT_S, raw=True, serial=serial or None)
    except RuntimeError as error:
        raise UnjelloError(f"{error}." + f" {_WINUSB_REMEDY}" * (sys.platform == "win32")) from error


class Evk4Camera(EventCamera):
    """The library cannot read registers, so `controls` returns the configuration that it was last given."""

    is_raw = True

    def __init__(self, address: str) -> None:
        self._evk4 = _import_library().prophesee_evk4
        self._configuration = self._evk4.Configuration()  # the trigger input is on by default
        self._device = _open_device(self._configuration, address)
        self._serial, properties = self._device.serial(), self._device.properties()
        self.name, self.size = f"EVK4 {self._serial}", (properties.width, properties.height)
        self.raw_header = RawHeader("EVT3", self.size)

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        """The library's own list searches the network, so this reads sysfs, or elsewhere opens the first camera."""
        configuration = _import_library().prophesee_evk4.Configuration()
        if sys.platform == "linux":
            devices = [device for device in list_usb_cameras() if (device.vendor_id, device.product_id) in _USB_IDS]
            return [DiscoveredCamera("evk4", device.name, "events", device.diagnose()) for device in devices]
        try:
            device = _open_device(configuration, "")
        except UnjelloError as error:
            if not str(error.__cause__).endswith(" found"):
                return [DiscoveredCamera("evk4", "EVK4", "events", str(error))]
            if sys.platform == "win32":
                raise MissingLibraryError(f"No EVK4 was found. {_WINUSB_REMEDY}") from error
            return []
        serial = device.serial()
        device.close()
        return [DiscoveredCamera(f"evk4:{serial}", f"EVK4 {serial}", "events")]

    def read(self) -> bytes | None:
        data: bytes | None = next(self._device)[1]
        return data

    def controls(self) -> dict[str, Control]:
        biases, limiter = self._configuration.biases, self._configuration.rate_limiter
        bounds = {name: getattr(self._device.biases_bounds(), name) for name in _BIASES}
        controls = {f"bias_{name}": Control(getattr(biases, name), b.minimum, b.maximum) for name, b in bounds.items()}
        rate_mev = limiter.maximum_events_per_period / _RATE_PERIOD_US if limiter else 0
        return controls | {"rate_limit_mev": Control(rate_mev, 0, _MAX_RATE_MEV)}

    def set(self, name: str, value: float | str) -> None:
        if name != "rate_limit_mev":
            setattr(self._configuration.biases, name.removeprefix("bias_"), round(float(value)))
            self._device.update_configuration(self._configuration)
            return
        max_count = round(float(value) * _RATE_PERIOD_US)
        limiter = self._evk4.RateLimiter(_RATE_PERIOD_US, max_count) if max_count else None
        if limiter != self._configuration.rate_limiter:  # the library writes the limiter only when it opens the camera
            self._configuration.rate_limiter = limiter
            self._device.close()
            self.restart_count += 1
            self._device = _open_device(self._configuration, self._serial)

    def close(self) -> None:
        self._device.close()
