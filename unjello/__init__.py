"""Rolling-shutter correction with an event camera."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unjello.core.errors import UnjelloError as UnjelloError
    from unjello.core.events import make_events as make_events
    from unjello.core.frames import Frame as Frame
    from unjello.core.imu import make_imu_samples as make_imu_samples
    from unjello.core.rig import Rig as Rig
    from unjello.core.shutter import Shutter as Shutter
    from unjello.core.triggers import make_edges as make_edges
    from unjello.drivers.cameras.camera import Batch as Batch
    from unjello.drivers.cameras.camera import Control as Control
    from unjello.drivers.cameras.camera import EventCamera as EventCamera
    from unjello.drivers.cameras.camera import FrameCamera as FrameCamera
    from unjello.pipeline.api import adapt as adapt
    from unjello.pipeline.api import calibrate as calibrate
    from unjello.pipeline.api import correct as correct
    from unjello.pipeline.api import get_info as get_info
    from unjello.pipeline.api import load_rig as load_rig
    from unjello.pipeline.api import open_recording as open_recording
    from unjello.pipeline.api import save_rig as save_rig
    from unjello.pipeline.api import stream as stream
    from unjello.pipeline.corrected_frame import CorrectedFrame as CorrectedFrame
    from unjello.pipeline.corrector import Corrector as Corrector

_NAMES_BY_MODULE = {
    "core.errors": ["UnjelloError"],
    "core.events": ["make_events"],
    "core.frames": ["Frame"],
    "core.imu": ["make_imu_samples"],
    "core.rig": ["Rig"],
    "core.shutter": ["Shutter"],
    "core.triggers": ["make_edges"],
    "drivers.cameras.camera": ["Batch", "Control", "EventCamera", "FrameCamera"],
    "pipeline.api": ["adapt", "calibrate", "correct", "get_info", "load_rig", "open_recording", "save_rig", "stream"],
    "pipeline.corrected_frame": ["CorrectedFrame"],
    "pipeline.corrector": ["Corrector"],
}
__all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"unjello.{module_name}"), name)
    raise AttributeError(f"module 'unjello' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
