"""GenICam cameras, through harvesters and the vendor's GenTL producer. Untested on a camera."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras.camera import (
    READ_TIMEOUT_S,
    DiscoveredCamera,
    MissingLibraryError,
    import_vendor_module,
    make_missing_camera_error,
)
from unjello.drivers.cameras.features import FeatureCamera

PRODUCERS_VARIABLE = "GENICAM_GENTL64_PATH"
_NETWORK_PREFIX = "network/"
_NETWORK_TRANSPORTS = ("GEV", "Ethernet", "Mixed")


def _import_library(name: str) -> ModuleType:
    return import_vendor_module(name, 'For GenICam cameras: pip install ".[genicam]"')


def _read_transport_type(producer_path: Path) -> str:
    """This sends nothing, whereas listing a producer's cameras may."""
    producer = _import_library("genicam.gentl").GenTLProducer.create_producer()
    producer.open(str(producer_path))
    system = producer.create_system()
    try:
        system.open()
        return str(system.tl_type)
    finally:
        system.close()
        producer.close()


def _open_harvester(network: bool) -> tuple[Any, list[str]]:
    """Return a harvester, and a message for each producer that was left out because it searches the network."""
    harvester, messages = _import_library("harvesters.core").Harvester(), []
    directories = filter(None, os.environ.get(PRODUCERS_VARIABLE, "").split(os.pathsep))
    paths = [path for directory in directories for path in sorted(Path(directory).glob("*.cti"))]
    if not paths:
        raise MissingLibraryError(
            f"Install the vendor's GenTL producer, and set {PRODUCERS_VARIABLE} to its directory."
        )
    for path in paths:
        if network or (transport := _read_transport_type(path)) not in _NETWORK_TRANSPORTS:
            harvester.add_file(str(path))
        else:
            messages.append(
                f"The producer {path.name} ({transport}) was not asked for its cameras, USB ones included, because it "
                f"searches the network. Run `unjello devices --network`, or open genicam:{_NETWORK_PREFIX}SERIAL."
            )
    harvester.update()
    return harvester, messages


def remove_row_padding(data: np.ndarray, width: int, height: int, channel_count: int, padding_bytes: int) -> np.ndarray:
    """Return an (H, W, channels) view of a flat buffer. harvesters leaves the padding after each row and the last."""
    row_length = width * channel_count
    stride = row_length + padding_bytes // data.itemsize if data.size > row_length * height else row_length
    return data[: stride * height].reshape(height, stride)[:, :row_length].reshape(height, width, channel_count)


class HarvesterCamera(FeatureCamera):
    def __init__(self, address: str) -> None:
        """The address is a serial number, prefixed with network/ if its producer searches the network."""
        self._harvester, messages = _open_harvester(address.startswith(_NETWORK_PREFIX))
        serial = address.removeprefix(_NETWORK_PREFIX)
        devices = [device for device in self._harvester.device_info_list if serial in ("", device.serial_number)]
        if not devices:
            raise UnjelloError(" ".join([str(make_missing_camera_error("GenICam camera", serial)), *messages]))
        self.name = f"{devices[0].model} {devices[0].serial_number}"
        self._feature_error = _import_library("genicam.genapi").GenericException
        self._acquirer = self._harvester.create(devices[0])
        self._features = self._acquirer.remote_device.node_map
        callback = _import_library("harvesters.core").Callback()
        callback.emit = self._count_failed_frame  # `try_fetch` returns None for an incomplete buffer, as on a timeout
        self._acquirer.add_callback(self._acquirer.Events.INCOMPLETE_BUFFER, callback)
        self._start()

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        harvester, messages = _open_harvester(network)
        with harvester:
            prefix = f"genicam:{_NETWORK_PREFIX * network}"
            cameras = [
                DiscoveredCamera(prefix + device.serial_number, f"{device.vendor} {device.model}", "frames")
                for device in harvester.device_info_list
            ]
        return cameras + [DiscoveredCamera("", "", "frames", message) for message in messages]

    def read(self) -> Frame | None:
        if (buffer := self._acquirer.try_fetch(timeout=READ_TIMEOUT_S)) is None:
            self._features.get_node("Width").get_value(False, True)  # bypasses the cache, so it fails once unplugged
            return None
        with buffer:
            image = buffer.payload.components[0]
            start_us = buffer.timestamp and buffer.timestamp * 10**6 // buffer.timestamp_frequency
            channel_count = round(image.num_components_per_pixel)
            pixels = remove_row_padding(image.data, image.width, image.height, channel_count, image.x_padding)
            return self._make_frame(pixels, image.data_format, start_us)

    def close(self) -> None:
        self._acquirer.destroy()
        self._harvester.reset()

    def _count_failed_frame(self, context: object = None) -> None:
        self.failed_frame_count += 1

    def _read_feature(self, feature: str, attribute: str = "value") -> Any:
        try:
            return getattr(self._features.get_node(feature), attribute, None)
        except self._feature_error:
            return None

    def _write_feature(self, feature: str, value: object) -> None:
        self._features.get_node(feature).value = value

    def _set_streaming(self, is_streaming: bool) -> None:
        (self._acquirer.start if is_streaming else self._acquirer.stop)()
