"""A fake Metavision SDK. Names and behavior follow OpenEB 5.1's Python bindings.

The camera sends the .raw file FAKE_METAVISION_RAW once its trigger input is on, and has no anti-flicker filter.
"""

import os
from types import SimpleNamespace


class I_TriggerIn:
    Channel = SimpleNamespace(MAIN=0)
    is_on = False

    def enable(self, channel):
        I_TriggerIn.is_on = channel == self.Channel.MAIN


class _Stream:
    def log_raw_data(self, path):
        self._log, self._file = open(path, "wb", 0), open(os.environ["FAKE_METAVISION_RAW"], "rb")  # noqa: SIM115, PTH123
        return True

    def start(self):
        assert I_TriggerIn.is_on

    def stop(self):
        self._log.close()

    def poll_buffer(self):
        return int(bool(self._file.peek(1)))

    def get_latest_raw_data(self):
        self._log.write(self._file.read(4097))
        return SimpleNamespace(size=lambda: 4097)  # the bindings do not expose the bytes


class _Biases(dict):
    def get_all_biases(self):
        return dict(self)

    def get_bias_info(self, name):
        return SimpleNamespace(is_modifiable=lambda: name != "bias_diff", get_bias_range=lambda: (-85, 140))

    def set(self, name, value):
        assert isinstance(value, int)
        self[name] = value
        return True


class _Erc:
    rate, enabled = 20_000_000, False

    def get_cd_event_rate(self):
        return self.rate

    def set_cd_event_rate(self, events_per_sec):
        self.rate = events_per_sec

    def get_max_supported_cd_event_rate(self):
        return 320_000_000

    def is_enabled(self):
        return self.enabled

    def enable(self, b):
        self.enabled = b


class DeviceDiscovery:
    @staticmethod
    def list_local():
        return ["Prophesee:hal_plugin_prophesee:0042"]

    @staticmethod
    def open(serial):
        identity = SimpleNamespace(get_serial=lambda: "0042", get_sensor_info=lambda: SimpleNamespace(name="IMX636"))
        facilities = {
            "events_stream": _Stream(),
            "trigger_in": I_TriggerIn(),
            "ll_biases": _Biases(bias_diff=0, bias_diff_on=0),
            "erc_module": _Erc(),
            "antiflicker_module": None,
            "hw_identification": identity,
        }
        getters = {f"get_i_{name}": lambda facility=facility: facility for name, facility in facilities.items()}
        return SimpleNamespace(**getters) if serial.endswith("0042") else None
