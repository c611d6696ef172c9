"""What Basler and other GenICam cameras share: the standard feature names and pixel formats."""

import re
from typing import Any

import cv2
import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.drivers.cameras.camera import Control, FrameCamera, parse_integers

# The current feature name, then older cameras'.
_NUMERIC_FEATURES = {
    "exposure_us": ("ExposureTime", "ExposureTimeAbs"),
    "gain": ("Gain", "GainRaw"),
    "fps": ("AcquisitionFrameRate", "AcquisitionFrameRateAbs"),
}
_REGION_FEATURES = ("OffsetX", "OffsetY", "Width", "Height")
_FORMAT_PATTERN = re.compile(r"(Mono|Bayer(RG|GR|GB|BG)|RGB|BGR)(8|10|12|14|16)(Packed)?")
_BAYER_CONVERSIONS = {
    "RG": cv2.COLOR_BayerRGGB2BGR,
    "GR": cv2.COLOR_BayerGRBG2BGR,
    "GB": cv2.COLOR_BayerGBRG2BGR,
    "BG": cv2.COLOR_BayerBGGR2BGR,
}
# In order of preference; each starts with the first row's exposure. FlashWindow is of no use: it is high only while
# all rows expose, which is never if the exposure is shorter than the readout.
_STROBE_SOURCES = ("ExposureActive", "ExposureStart", "FrameActive")
_TIMER_SOURCES, _TIMER_TRIGGERS = ("Timer1Active", "TimerActive"), ("ExposureStart", "FrameStart")
_TIMER_PULSE_US = 500.0  # an opto-isolated output takes tens of microseconds to switch


class FeatureCamera(FrameCamera):
    """A subclass implements feature access and streaming with its library, and calls `_start` once it is open."""

    def _read_feature(self, feature: str, attribute: str = "value") -> Any:
        """Return a feature's `value`, `min`, `max`, `inc` or `symbolics`, or None if it cannot be read."""
        raise NotImplementedError

    def _write_feature(self, feature: str, value: object) -> None:
        raise NotImplementedError

    def _set_streaming(self, is_streaming: bool) -> None:
        raise NotImplementedError

    def _start(self) -> None:
        for feature in ("ExposureAuto", "GainAuto", "BalanceWhiteAuto"):
            if self._read_feature(feature) == "Continuous":
                self._select(feature, "Off")
        if not _is_supported_format(self._read_feature("PixelFormat")):
            self._select("PixelFormat", next(filter(_is_supported_format, self._list_choices("PixelFormat")), "Mono8"))
        self._strobe_line = "off"
        self._read_exposure()
        self._set_streaming(True)

    def controls(self) -> dict[str, Control]:
        controls = {
            name: Control(*(self._read_feature(feature, attribute) for attribute in ("value", "min", "max")))
            for name, features in _NUMERIC_FEATURES.items()
            if (feature := self._find_feature(*features))
        }
        formats = tuple(filter(_is_supported_format, self._list_choices("PixelFormat")))
        controls["pixel_format"] = Control(self._read_feature("PixelFormat"), choices=formats)
        controls["region"] = Control(",".join(str(self._read_feature(feature) or 0) for feature in _REGION_FEATURES))
        if sources := self._list_choices("TriggerSource"):
            source = self._read_feature("TriggerSource") if self._read_feature("TriggerMode") == "On" else "off"
            controls["trigger"] = Control(source, choices=("off", *(name for name in sources if name != "Software")))
        if lines := self._list_choices("LineSelector"):
            controls["strobe"] = Control(self._strobe_line, choices=("off", *lines))
        return controls

    def set(self, name: str, value: Any) -> None:
        if feature := self._find_feature(*_NUMERIC_FEATURES.get(name, ())):
            if name == "fps" and self._read_feature("AcquisitionFrameRateEnable") is False:
                self._select("AcquisitionFrameRateEnable", True)
            self._write_feature(feature, type(self._read_feature(feature))(value))
        elif name == "strobe":
            self._set_strobe(value)
        else:
            self._set_streaming(False)
            try:
                if name == "pixel_format":
                    self._select("PixelFormat", value)
                else:
                    (self._set_region if name == "region" else self._set_trigger)(value)
            finally:
                self._set_streaming(True)
        self._read_exposure()

    def _make_frame(self, pixels: np.ndarray, pixel_format: str, start_us: int) -> Frame:
        """`pixels` is (H, W, channels) and may be the library's buffer. `start_us` is 0 for a camera with no clock."""
        match = _FORMAT_PATTERN.fullmatch(pixel_format)
        assert match is not None
        conversion = _BAYER_CONVERSIONS.get(match[2], cv2.COLOR_RGB2BGR if match[1] == "RGB" else None)
        if conversion is None:
            image = np.array(pixels[..., 0] if match[1] == "Mono" else pixels)
        else:
            image = cv2.cvtColor(pixels, conversion)
        return Frame(image, start_us or self.stamp_now(self._exposure_us), self._exposure_us, int(match[3]))

    def _find_feature(self, *features: str) -> str | None:
        return next((feature for feature in features if self._read_feature(feature) is not None), None)

    def _list_choices(self, feature: str) -> tuple[str, ...]:
        return tuple(self._read_feature(feature, "symbolics") or ())

    def _find_choice(self, feature: str, preferences: tuple[str, ...]) -> str | None:
        return next((choice for choice in preferences if choice in self._list_choices(feature)), None)

    def _select(self, feature: str, value: str | bool) -> None:
        """Write a discrete feature, and raise unless it reads back."""
        self._write_feature(feature, value)
        if (actual := self._read_feature(feature)) != value:
            raise UnjelloError(f"{self.name} did not accept {feature} = {value}; it is {actual}.")

    def _read_exposure(self) -> None:
        feature = self._find_feature(*_NUMERIC_FEATURES["exposure_us"])
        self._exposure_us = round(self._read_feature(feature)) if feature else 0

    def _set_region(self, text: str) -> None:
        x, y, width, height = parse_integers("region", text, "X,Y,WIDTH,HEIGHT")
        writes = ("OffsetX", 0), ("OffsetY", 0), ("Width", width), ("Height", height), ("OffsetX", x), ("OffsetY", y)
        for feature, value in writes:
            if self._read_feature(feature) is not None:
                minimum, increment = self._read_feature(feature, "min"), self._read_feature(feature, "inc") or 1
                self._write_feature(feature, value - (value - minimum) % increment)

    def _set_trigger(self, source: str) -> None:
        """Some cameras accept a selector and a source only while `TriggerMode` is off."""
        self._select("TriggerMode", "Off")
        if "FrameStart" in self._list_choices("TriggerSelector"):
            self._select("TriggerSelector", "FrameStart")
            self._select("TriggerMode", "Off")  # each selector has its own mode
        if source != "off":
            self._select("TriggerSource", source)
            self._select("TriggerMode", "On")

    def _set_strobe(self, line: str) -> None:
        if self._strobe_line != "off":
            self._select("LineSelector", self._strobe_line)
            if idle_source := self._find_choice("LineSource", ("Off", "UserOutput1", "UserOutput2", "UserOutput3")):
                self._select("LineSource", idle_source)
            self._strobe_line = "off"
        if line != "off":
            self._select("LineSelector", line)
            if self._read_feature("LineMode") == "Input":
                self._select("LineMode", "Output")
            source = self._find_choice("LineSource", _STROBE_SOURCES) or self._configure_timer()
            if source is None:
                raise UnjelloError(
                    f"{line} of {self.name} cannot signal the start of the exposure. "
                    "Drive both cameras from one pulse source with trigger=LINE, or use no trigger line."
                )
            self._select("LineSource", source)
            self._strobe_line = line

    def _configure_timer(self) -> str | None:
        """Make timer 1 pulse at the start of each exposure, and return its line source if the camera has one."""
        if (source := self._find_choice("LineSource", _TIMER_SOURCES)) is None:
            return None
        if "Timer1" in self._list_choices("TimerSelector"):
            self._select("TimerSelector", "Timer1")
        trigger = self._find_choice("TimerTriggerSource", _TIMER_TRIGGERS)
        if trigger is None or (duration := self._find_feature("TimerDuration", "TimerDurationAbs")) is None:
            return None
        self._select("TimerTriggerSource", trigger)
        self._write_feature(duration, _TIMER_PULSE_US)
        if delay := self._find_feature("TimerDelay", "TimerDelayAbs"):
            self._write_feature(delay, 0.0)
        return source


def _is_supported_format(pixel_format: str) -> bool:
    """Packed formats of more than 8 bits are not supported; cameras also offer them unpacked."""
    match = _FORMAT_PATTERN.fullmatch(pixel_format)
    return match is not None and not (match[4] and match[3] != "8")
