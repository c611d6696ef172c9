"""iniVation cameras and DV's network streams, through dv-processing. Untested on a USB camera."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import dv_processing as dv
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.events import EVENT_DTYPE
from unjello.core.frames import Frame
from unjello.core.imu import convert_inivation_imu
from unjello.core.triggers import make_edges
from unjello.drivers.cameras.camera import Batch, Camera, Control, DiscoveredCamera, make_missing_camera_error
from unjello.drivers.files.aedat4 import EXTERNAL_LEVELS

_IDLE_S = 0.001
_MAX_THRESHOLD = 17  # the DVXplorer's
_MICROSECOND = timedelta(microseconds=1)
_SETTLING_FRAME_COUNT, _SETTLING_TIMEOUT_S = 30, 3.0  # for auto-exposure to converge before it is locked


class _DvCamera(Camera):
    """Cameras and network readers share one base class in dv-processing."""

    has_native_recording = True

    def _attach(self, device: Any) -> None:
        self._device, self.name = device, device.getCameraName()
        self._writer: Any = None
        self.size = device.getEventResolution() if device.isEventStreamAvailable() else None
        self.has_frames, self._has_triggers = device.isFrameStreamAvailable(), device.isTriggerStreamAvailable()
        self._has_imu = device.isImuStreamAvailable()

    def poll(self) -> Sequence[Batch | Frame]:
        device, items = self._device, list[Batch | Frame]()
        store = device.getNextEventBatch() if self.size else None
        store = None if store is None or store.isEmpty() else store
        triggers = (device.getNextTriggerBatch() if self._has_triggers else None) or []
        imu_samples = (device.getNextImuBatch() if self._has_imu else None) or []
        frame = device.getNextFrame() if self.has_frames else None
        if self._writer is not None:
            self._write(store, triggers, imu_samples, frame)
        if store is not None or triggers or imu_samples:
            events = np.empty(0, EVENT_DTYPE) if store is None else store.numpy().view(np.int64).view(EVENT_DTYPE)
            items.append(Batch(events, _convert_triggers(triggers), _convert_imu(imu_samples)))
        if frame is not None:
            image = frame.image[..., :3] if frame.image.ndim == 3 else frame.image
            items.append(Frame(np.array(image), frame.timestamp, frame.exposure // _MICROSECOND))
        if not items:
            if not device.isRunning():
                raise UnjelloError("Its stream has ended.")
            time.sleep(_IDLE_S)
        return items

    def set_recording_directory(self, directory: str | None) -> None:
        self._writer = None  # it has no close(); its destructor writes the index
        if directory is not None:
            config = dv.io.MonoCameraWriter.Config(self.name)
            config.addEventStream(self.size)
            config.addTriggerStream()
            if self._has_imu:
                config.addImuStream()
            if self.has_frames:
                config.addFrameStream(self._device.getFrameResolution())
            self._writer = dv.io.MonoCameraWriter(str(Path(directory, "events.aedat4")), config)
            self._writer.setPackagingCount(1)

    def close(self) -> None:
        self.set_recording_directory(None)

    def _write(self, store: Any, triggers: Sequence[Any], imu_samples: Sequence[Any], frame: Any) -> None:
        if store is not None:
            self._writer.writeEvents(store)
        for trigger in triggers:
            self._writer.writeTrigger(trigger)
        for sample in imu_samples:
            self._writer.writeImu(sample)
        if frame is not None:
            self._writer.writeFrame(frame)


def _convert_triggers(triggers: Sequence[Any]) -> np.ndarray:
    external = [trigger for trigger in triggers if trigger.type.value in EXTERNAL_LEVELS]
    return make_edges([t.timestamp for t in external], [EXTERNAL_LEVELS[t.type.value] for t in external])


def _convert_imu(samples: Sequence[Any]) -> np.ndarray:
    return convert_inivation_imu(
        [sample.timestamp for sample in samples],
        [(sample.accelerometerX, sample.accelerometerY, sample.accelerometerZ) for sample in samples],
        [(sample.gyroscopeX, sample.gyroscopeY, sample.gyroscopeZ) for sample in samples],
    )


class NetworkCamera(_DvCamera):
    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal():
            raise UnjelloError(f"A DV stream is given as dv:IP:PORT; got dv:{address}.")
        self._attach(dv.io.NetworkReader(host, int(port)))


class UsbCamera(_DvCamera):
    def __init__(self, address: str) -> None:
        descriptors = [device for device in dv.io.camera.discover() if address in ("", device.serialNumber)]
        if not descriptors:
            raise make_missing_camera_error("iniVation camera", address)
        device: Any = dv.io.camera.open(descriptors[0])
        if hasattr(device, "setDetectorRunning"):
            device.setDetectorRisingEdges(True)
            device.setDetectorFallingEdges(True)
            device.setDetectorRunning(True)
        self._attach(device)
        if self._has_imu:
            device.setImuRunningAccelerometer(True)
            device.setImuRunningGyroscope(True)
        if hasattr(device, "getAutoExposure") and device.getAutoExposure():
            self._lock_exposure()

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        models = ((device.cameraModel.name, device.serialNumber) for device in dv.io.camera.discover())
        return [
            DiscoveredCamera(f"inivation:{serial}", f"{model} {serial}", "both" if "DAVIS" in model else "events")
            for model, serial in models
        ]

    def controls(self) -> dict[str, Control]:
        device, controls = self._device, {}
        if hasattr(device, "setContrastThresholdOn"):
            controls["on_threshold"] = Control(device.getContrastThresholdOn(), 0, _MAX_THRESHOLD)
            controls["off_threshold"] = Control(device.getContrastThresholdOff(), 0, _MAX_THRESHOLD)
        if hasattr(device, "setExposureDuration"):
            controls["auto_exposure"] = Control("on" if device.getAutoExposure() else "off", choices=("on", "off"))
            controls["exposure_us"] = Control(device.getExposureDuration() // _MICROSECOND, 1, 1_000_000)
            controls["fps"] = Control(1 / max(device.getFrameInterval().total_seconds(), 1e-3), 1, 1000)
        return controls

    def set(self, name: str, value: Any) -> None:
        device = self._device
        if name == "exposure_us":
            device.setAutoExposure(False)
        setters: dict[str, Callable[[], None]] = {
            "on_threshold": lambda: device.setContrastThresholdOn(round(value)),
            "off_threshold": lambda: device.setContrastThresholdOff(round(value)),
            "auto_exposure": lambda: device.setAutoExposure(value == "on"),
            "exposure_us": lambda: device.setExposureDuration(value * _MICROSECOND),
            "fps": lambda: device.setFrameInterval(timedelta(seconds=1 / value)),
        }
        setters[name]()

    def _lock_exposure(self) -> None:
        """A DAVIS starts with auto-exposure, whose changes would be brightness changes that no events explain."""
        exposures_us, deadline_s = list[int](), time.monotonic() + _SETTLING_TIMEOUT_S
        while len(exposures_us) < _SETTLING_FRAME_COUNT and time.monotonic() < deadline_s:
            exposures_us += [item.exposure_us for item in self.poll() if isinstance(item, Frame)]
        self.set("exposure_us", exposures_us[-1] if exposures_us else self.controls()["exposure_us"].value)
