"""Fake devices for drivers whose library has no emulator. Each has the behavior that its vendor documents."""

import copy
from types import SimpleNamespace

import cv2
import numpy as np

from unjello.drivers.cameras.features import FeatureCamera


class FakeEvk4Library:
    """As in prophesee_evk4.rs: `update_configuration` writes the biases, and only `open` writes the rate limiter."""

    def __init__(self, evk4, error=None):
        self._evk4, self._error, self.is_open = evk4, error, False

    def open(self, configuration, iterator_timeout, raw, serial):
        if self._error or self.is_open:
            raise RuntimeError(self._error or "Resource busy")
        assert configuration.enable_external_trigger
        assert serial in (None, "0042")
        self.rate_limiter, self.is_open = copy.deepcopy(configuration.rate_limiter), True
        self.update_configuration(configuration)
        return self

    def update_configuration(self, configuration):
        configuration.serialize()
        self.biases = copy.deepcopy(configuration.biases)

    def close(self):
        self.is_open = False

    def serial(self):
        return "0042"

    def properties(self):
        return self._evk4.Properties()

    def biases_bounds(self):
        return self._evk4.BiasesBounds()

    def __next__(self):
        return None, np.array([0x8001, 0x6002, 0x0003, 0x2804], "<u2").tobytes()


class FakeGenICamCamera(FeatureCamera):
    """`TriggerSelector` and `TriggerSource` are locked while `TriggerMode` is on, as Spinnaker's example says."""

    name = "Fake"

    def __init__(self, line_sources, ignored_feature=None):
        self._ignored_feature = ignored_feature
        self.values = {"PixelFormat": "Mono8", "TriggerMode": "On", "TriggerSource": "Software", "LineMode": "Input"}
        self.values |= {"TimerDuration": 10.0, "TimerDelay": 70.0, "ExposureAuto": "Continuous"}
        self._choices = {
            "LineSelector": ("Line2", "Line3"),
            "LineSource": line_sources,
            "TriggerSelector": ("FrameBurstStart", "FrameStart"),
            "TriggerSource": ("Software", "Line1"),
            "TimerSelector": ("Timer1",),
            "TimerTriggerSource": ("ExposureStart",),
        }
        self._start()

    def _read_feature(self, feature, attribute="value"):
        return (self.values if attribute == "value" else self._choices).get(feature)

    def _write_feature(self, feature, value):
        if feature in ("TriggerSelector", "TriggerSource") and self.values["TriggerMode"] == "On":
            raise RuntimeError(f"Node {feature} is not writable")
        if feature != self._ignored_feature:
            self.values[feature] = value

    def _set_streaming(self, is_streaming):
        pass


def make_fake_video_capture(backend, properties):
    """Return a `cv2.VideoCapture` that keeps its state in `properties`. AVFoundation has none of these properties.

    As in cap_msmf.cpp, on Windows writing a value makes it manual, and writing 0 to its mode also zeroes the value.
    """
    values_by_mode = {cv2.CAP_PROP_AUTO_EXPOSURE: cv2.CAP_PROP_EXPOSURE, cv2.CAP_PROP_AUTOFOCUS: cv2.CAP_PROP_FOCUS}

    def set_property(key, value):
        if key not in properties:
            return False
        properties[key] = value
        for mode, value_key in values_by_mode.items() if backend == "MSMF" else ():
            if key == value_key:
                properties[mode] = 0
            elif key == mode and not value:
                properties[value_key] = 0
        return True

    decode_results = iter([(False, None)])
    return SimpleNamespace(
        isOpened=lambda: True,
        grab=lambda: True,
        retrieve=lambda: next(decode_results, (True, np.zeros((4, 4, 3), np.uint8))),
        getBackendName=lambda: backend,
        get=lambda key: properties.get(key, -1),
        set=set_property,
        release=lambda: None,
    )
