"""The drivers by name."""

from importlib import import_module

from unjello.core.errors import UnjelloError
from unjello.drivers.cameras.camera import Camera

# Paths are relative to `unjello.drivers`.
DRIVERS = {
    "inivation": "cameras.inivation.UsbCamera",
    "dv": "cameras.inivation.NetworkCamera",
    "metavision": "cameras.metavision.MetavisionCamera",
    "evk4": "cameras.neuromorphic.Evk4Camera",
    "webcam": "cameras.webcam.Webcam",
    "basler": "cameras.basler.BaslerCamera",
    "genicam": "cameras.harvester.HarvesterCamera",
    "pi": "cameras.picamera.PiCamera",
    "ros": "ros.camera.TopicCamera",
    "simulated-events": "cameras.simulated.SimulatedEvents",
    "simulated-frames": "cameras.simulated.SimulatedFrames",
}
DISCOVERABLE_DRIVERS = (
    "inivation",
    "metavision",
    "evk4",
    "webcam",
    "basler",
    "genicam",
    "pi",
    "ros",
    "simulated-events",
)


def load_driver_class(name: str) -> type[Camera]:
    """Return one of `DRIVERS`, or the user's own class if `name` is MODULE.CLASS."""
    path = f"unjello.drivers.{DRIVERS[name.lower()]}" if name.lower() in DRIVERS else name
    module_name, _, class_name = path.rpartition(".")
    if not module_name:
        raise UnjelloError(f"There is no driver {name!r}. Give one of {', '.join(DRIVERS)}, or MODULE.CLASS.")
    try:
        driver = getattr(import_module(module_name), class_name)
    except (ImportError, AttributeError) as error:
        raise UnjelloError(f"Cannot load the driver {name}: {error}") from error
    if not (isinstance(driver, type) and issubclass(driver, Camera)):
        raise UnjelloError(f"{name} is not a subclass of unjello.EventCamera or unjello.FrameCamera.")
    return driver
