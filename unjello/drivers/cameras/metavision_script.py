"""Runs under whichever Python has the Metavision SDK, which may be old and has no Unjello. See `system_python`.

The SDK's bindings give no access to the camera's bytes, but can log them to a path. That path is a pipe here.
Usage: SCRIPT REPLY_FD list local|network, or SCRIPT REPLY_FD open SERIAL DATA_FD.
"""

from __future__ import annotations

import json
import os
import select
import sys
import time
from contextlib import suppress
from typing import Any

FLICKER_HALF_BAND_HZ = 10


def read_controls(device: Any) -> dict[str, list[Any]]:
    """Return each control's value, minimum, maximum and choices. A facility that the camera lacks is None."""
    controls: dict[str, list[Any]] = {}
    biases, limiter, flicker = device.get_i_ll_biases(), device.get_i_erc_module(), device.get_i_antiflicker_module()
    for name, value in (biases.get_all_biases() if biases else {}).items():
        if biases.get_bias_info(name).is_modifiable():
            controls[name] = [value, *biases.get_bias_info(name).get_bias_range()]
    if limiter:
        rate_mev = limiter.get_cd_event_rate() / 1e6 * limiter.is_enabled()
        controls["rate_limit_mev"] = [rate_mev, 0, limiter.get_max_supported_cd_event_rate() / 1e6]
    if flicker:
        mains_hz = (flicker.get_band_low_frequency() + FLICKER_HALF_BAND_HZ) // 2
        mode = f"{mains_hz}Hz" if flicker.is_enabled() else "off"
        controls["anti_flicker"] = [mode, None, None, ["off", "50Hz", "60Hz"]]
    return controls


def write_control(device: Any, name: str, value: Any) -> None:
    if name == "rate_limit_mev":
        if value:
            device.get_i_erc_module().set_cd_event_rate(round(value * 1e6))
        device.get_i_erc_module().enable(bool(value))
    elif name == "anti_flicker":
        flicker = device.get_i_antiflicker_module()
        if value != "off":
            flicker_hz = 2 * int(value[:2])  # lamps flicker at twice the mains frequency
            flicker.set_frequency_band(flicker_hz - FLICKER_HALF_BAND_HZ, flicker_hz + FLICKER_HALF_BAND_HZ)
            flicker.set_filtering_mode(type(flicker).AntiFlickerMode.BandStop)
        flicker.enable(value != "off")
    elif not device.get_i_ll_biases().set(name, round(value)):
        raise ValueError(f"the camera did not accept {name} = {value:g}")


def stream_events(hal: Any, serial: str, data_fd: str, send_reply: Any) -> None:
    device = hal.DeviceDiscovery.open(serial)
    if device is None:
        raise ValueError(f"there is no camera {serial}")
    if device.get_i_trigger_in():
        device.get_i_trigger_in().enable(hal.I_TriggerIn.Channel.MAIN)
    stream, identity = device.get_i_events_stream(), device.get_i_hw_identification()
    if not stream.log_raw_data(f"/dev/fd/{data_fd}"):
        raise OSError("the SDK cannot log to a pipe")
    stream.start()
    send_reply(
        {"name": f"{identity.get_sensor_info().name} {identity.get_serial()}", "controls": read_controls(device)}
    )
    while (status := stream.poll_buffer()) >= 0:
        if status:
            stream.get_latest_raw_data()  # this call writes the log
        else:
            time.sleep(0.001)
        if select.select([sys.stdin], [], [], 0)[0]:
            if not (line := sys.stdin.readline()):
                break
            try:
                write_control(device, *json.loads(line))
                send_reply({"controls": read_controls(device)})
            except Exception as error:
                send_reply({"error": f"Metavision: {error}"})
    stream.stop()


def main() -> None:
    del sys.path[0]  # this directory has modules with the vendors' names
    reply_fd, task, *arguments = sys.argv[1:]

    def send_reply(reply: object) -> None:
        os.write(int(reply_fd), json.dumps(reply).encode() + b"\n")

    try:
        import metavision_hal as hal

        if task == "list":
            list_serials = hal.DeviceDiscovery.list if arguments == ["network"] else hal.DeviceDiscovery.list_local
            send_reply({"serials": list_serials()})
        else:
            stream_events(hal, arguments[0], arguments[1], send_reply)
    except BrokenPipeError:  # the driver has closed
        pass
    except Exception as error:
        with suppress(BrokenPipeError):
            send_reply({"error": f"Metavision: {error}", "is_missing": isinstance(error, ImportError)})


if __name__ == "__main__":
    main()
