"""Prophesee cameras, through the system's Metavision SDK. Untested with the SDK or a camera."""

import os
import re
import select
from pathlib import Path

from unjello.core.errors import UnjelloError
from unjello.drivers.cameras.camera import (
    READ_TIMEOUT_S,
    Control,
    DiscoveredCamera,
    EventCamera,
    MissingLibraryError,
    make_missing_camera_error,
)
from unjello.drivers.cameras.system_python import VendorScript, run_with_first_python
from unjello.drivers.files.raw_header import find_header_length, parse_header

PYTHON_VARIABLE = "UNJELLO_METAVISION_PYTHON"
_SCRIPT_NAME = "metavision_script.py"
_SITE_DIRECTORIES = ("usr/lib/python3*/*-packages", "usr/local/lib/python3*/*-packages")
_READ_BYTES = 1 << 20


def _list_serials(network: bool) -> tuple[str, list[str]]:
    """Return the first Python that can import the SDK, and the serial numbers that the SDK lists."""
    if os.name != "posix":
        raise MissingLibraryError("Unjello drives the Metavision SDK only on Linux and macOS. Use the evk4 driver.")
    directories = [directory for pattern in _SITE_DIRECTORIES for directory in Path("/").glob(pattern)]
    directories += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    builds = (file.name for directory in directories for file in directory.glob("metavision_hal_internal.cpython-3*"))
    versions = sorted({f"3.{match[1]}" for name in builds if (match := re.search(r"cpython-3(\d+)", name))})
    names, scope = [f"python{version}" for version in versions], "network" if network else "local"
    try:
        python, reply = run_with_first_python(PYTHON_VARIABLE, names, _SCRIPT_NAME, "list", scope)
    except MissingLibraryError as error:
        if versions:
            raise UnjelloError(
                f"The Metavision SDK is built for Python {' and '.join(versions)}, and no Python here can import it "
                f"({error}). Install that Python, or set {PYTHON_VARIABLE} to it."
            ) from error
        raise MissingLibraryError(
            f"The Metavision SDK (OpenEB) is not installed, or {PYTHON_VARIABLE} must name the Python that has it. "
            'An EVK4 also works without it: pip install ".[evk4]"'
        ) from error
    return python, reply["serials"]


class MetavisionCamera(EventCamera):
    is_raw = True

    def __init__(self, address: str) -> None:
        python, serials = _list_serials(network=False)
        if not address and not serials:
            raise make_missing_camera_error("camera that the Metavision SDK can see", "")
        self._data_fd, script_fd = os.pipe()
        arguments = "open", address or serials[0], str(script_fd)
        self._script = VendorScript(python, _SCRIPT_NAME, *arguments, data_fd=script_fd)
        reply, data = self._script.read_reply(), b""
        self.name, self._controls = reply["name"], reply["controls"]
        while not data[find_header_length(data) :][:1].strip(b"%") and b"% end\n" not in data:
            data += self._read_available()
        self.raw_header = parse_header(data[: find_header_length(data)], self.name)
        self.size, self._buffered_data = self.raw_header.size, data[find_header_length(data) :]

    @classmethod
    def discover_cameras(cls, network: bool) -> list[DiscoveredCamera]:
        return [DiscoveredCamera(f"metavision:{serial}", serial, "events") for serial in _list_serials(network)[1]]

    def read(self) -> bytes | None:
        data, self._buffered_data = self._buffered_data or self._read_available(), b""
        return data or None

    def controls(self) -> dict[str, Control]:
        return {name: Control(*row[:3], *map(tuple, row[3:])) for name, row in self._controls.items()}

    def set(self, name: str, value: float | str) -> None:
        self._script.send_request(name, value)
        while not select.select([self._script.replies], [], [], 0)[0]:
            self._buffered_data += self._read_available()  # the script cannot reply while the data pipe is full
        self._controls = self._script.read_reply()["controls"]

    def close(self) -> None:
        os.close(self._data_fd)
        self._script.close()

    def _read_available(self) -> bytes:
        if not select.select([self._data_fd], [], [], READ_TIMEOUT_S)[0]:
            return b""
        if data := os.read(self._data_fd, _READ_BYTES):
            return data
        raise UnjelloError("Its stream has ended.")
