"""Runs under the Raspberry Pi's own Python, which may be 3.9 and has no Unjello. See `system_python`.

Usage: SCRIPT REPLY_FD list, or SCRIPT REPLY_FD open INDEX.
"""

from __future__ import annotations

import json
import os
import sys
from concurrent import futures
from contextlib import suppress
from typing import Any, BinaryIO

SETTLING_FRAME_COUNT = 15  # for the automatic settings to converge before they are locked
CONTROL_DELAY_FRAME_COUNT = 10  # a control takes effect only after the queued requests
FRAME_TIMEOUT_S = 1.0
LIBCAMERA_CONTROLS = {"exposure_us": "ExposureTime", "gain": "AnalogueGain", "fps": "FrameRate"}
LOCKED_CONTROLS = ("ExposureTime", "AnalogueGain", "ColourGains")
NUMPY_REMEDY = (
    "picamera2's system packages need the system's own numpy. Remove the numpy that pip installed over it "
    "(/usr/bin/python3 -m pip uninstall numpy), or upgrade simplejpeg beside it."
)


class Camera:
    def __init__(self, picamera: Any) -> None:
        self.picamera, self.job = picamera, None
        self.requested: dict[str, Any] = {"FrameRate": 30}
        self.metadata: dict[str, Any] = {}
        self.crop: tuple[int, ...] | None = None
        self.start((1280, 720))
        self.skip_frames(SETTLING_FRAME_COUNT)
        # Setting a value turns its automatic control off.
        self.requested.update({key: self.metadata[key] for key in LOCKED_CONTROLS if key in self.metadata})
        self.write_controls()

    def start(self, size: tuple[int, ...]) -> None:
        main = {"size": size, "format": "RGB888"}  # which is blue, green, red in memory
        self.picamera.configure(self.picamera.create_video_configuration(main))
        self.size = size
        self.write_controls()  # after `configure`, which resets the crop
        self.picamera.start()

    def write_controls(self) -> None:
        controls = dict(self.requested)
        if self.crop is not None:
            controls["ScalerCrop"] = self.crop
            if "ScalerCrops" in self.picamera.camera_controls:  # `configure` sets this one, which takes precedence
                controls["ScalerCrops"] = [self.crop]
        self.picamera.set_controls(controls)

    def capture(self, timeout_s: float, with_image: bool) -> Any:
        """Return the next image, or its metadata without `with_image`; None after `timeout_s`."""
        self.job = self.job or self.picamera.capture_request(wait=False)
        try:
            request, self.job = self.picamera.wait(self.job, timeout=timeout_s), None
        except futures.TimeoutError:  # not the built-in TimeoutError before Python 3.11
            return None
        try:
            self.metadata = request.get_metadata()
            return request.make_array("main") if with_image else self.metadata
        finally:
            request.release()

    def skip_frames(self, count: int) -> None:
        for _ in range(count):
            if self.capture(FRAME_TIMEOUT_S, with_image=False) is None:  # it may be waiting for a trigger
                return

    def write_control(self, name: str, value: Any) -> None:
        if name == "size":
            self.picamera.cancel_all_and_flush()
            self.picamera.stop()
            self.job = None
            try:
                self.start(tuple(value))
            except Exception:
                self.start(self.size)
                raise
        else:
            if name == "region":
                self.crop = tuple(value)
            else:
                self.requested[LIBCAMERA_CONTROLS[name]] = round(value) if name == "exposure_us" else value
            self.write_controls()
        self.skip_frames(CONTROL_DELAY_FRAME_COUNT)

    def read_controls(self) -> dict[str, list[Any]]:
        """Return each control's value, as the last frame's metadata gives it, with its minimum and maximum."""
        limits, actual = self.picamera.camera_controls, {**self.requested, **self.metadata}
        min_duration_us, max_duration_us = limits["FrameDurationLimits"][:2]
        fps = round(1e6 / actual["FrameDuration"], 2) if "FrameDuration" in actual else actual["FrameRate"]
        crop = () if self.crop is None else actual.get("ScalerCrop", self.crop)
        return {
            "exposure_us": [actual.get("ExposureTime", 0), *limits["ExposureTime"][:2]],
            "gain": [actual.get("AnalogueGain", 1), *limits["AnalogueGain"][:2]],
            "fps": [fps, 1e6 / max_duration_us, 1e6 / min_duration_us],
            "size": ["{}x{}".format(*self.picamera.camera_configuration()["main"]["size"])],
            "region": [",".join(map(str, crop))],
        }


def serve_requests(camera: Camera, send_reply: Any) -> None:
    send_reply({"controls": camera.read_controls()})
    for line in sys.stdin:
        kind, *arguments = json.loads(line)
        if kind == "set":
            try:
                camera.write_control(*arguments)
                send_reply({"controls": camera.read_controls()})
            except Exception as error:
                send_reply({"error": f"picamera2: {error}"})
        elif (image := camera.capture(arguments[0], with_image=True)) is None:
            send_reply({})
        else:
            timestamp_ns, exposure_us = camera.metadata["SensorTimestamp"], camera.metadata["ExposureTime"]
            send_reply(
                {"shape": image.shape, "timestamp_ns": timestamp_ns, "exposure_us": exposure_us}, image.tobytes()
            )
    camera.picamera.close()


def run_task(replies: BinaryIO) -> None:
    def send_reply(reply: object, data: bytes = b"") -> None:
        replies.writelines([json.dumps(reply).encode(), b"\n", data])
        replies.flush()

    try:
        from picamera2 import Picamera2

        if sys.argv[2] == "list":
            # The constructor takes an index into this list. USB webcams are in it too, and have other controls.
            cameras = enumerate(Picamera2.global_camera_info())
            send_reply({"cameras": {index: info["Model"] for index, info in cameras if "/usb" not in info["Id"]}})
        else:
            serve_requests(Camera(Picamera2(int(sys.argv[3]))), send_reply)
    except ImportError as error:
        send_reply({"error": str(error), "is_missing": True})
    except Exception as error:
        send_reply({"error": f"picamera2: {error}" + f". {NUMPY_REMEDY}" * ("size changed" in str(error))})


def main() -> None:
    sys.path.pop(0)  # this directory has modules with the vendors' names
    with suppress(BrokenPipeError), os.fdopen(int(sys.argv[1]), "wb") as replies:  # the driver may have closed
        run_task(replies)


if __name__ == "__main__":
    main()
