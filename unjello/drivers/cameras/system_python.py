"""Runs a driver's script under the system's Python, for vendor libraries that are built only for that one.

A script is called with the descriptor for its replies, and then its arguments. It reads requests from stdin. Both are
JSON lines, and a reply may be followed by binary data.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from unjello.core.errors import UnjelloError
from unjello.drivers.cameras.camera import MissingLibraryError

_SYSTEM_PYTHON = "/usr/bin/python3"


class VendorScript:
    def __init__(self, python: str, script_name: str, *arguments: str, data_fd: int | None = None) -> None:
        """`data_fd` is inherited by the script, and closed here."""
        reply_fd, script_fd = os.pipe()
        inherited_fds = [script_fd] if data_fd is None else [script_fd, data_fd]
        command = [python, str(Path(__file__).with_name(script_name)), str(script_fd), *arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=inherited_fds, text=True)
        self.replies = os.fdopen(reply_fd, "rb")
        for fd in inherited_fds:
            os.close(fd)

    def send_request(self, *request: object) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def read_reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self.replies.readline() or '{"error": "It crashed.", "is_missing": true}')
        if "error" in reply:
            raise (MissingLibraryError if reply.get("is_missing") else UnjelloError)(reply["error"])
        return reply

    def close(self) -> None:
        self.replies.close()
        self._process.communicate()


def run_with_first_python(
    variable: str, extra_names: Sequence[str], script_name: str, *arguments: str
) -> tuple[str, dict[str, Any]]:
    """Return the first Python that can import the script's library, and the script's reply.

    The environment variable `variable` is tried first. Raises `MissingLibraryError` if there is none.
    """
    error = MissingLibraryError("there is no Python to run it with")
    for python in _iterate_pythons([os.environ.get(variable, ""), _SYSTEM_PYTHON, sys.executable, *extra_names]):
        script = VendorScript(python, script_name, *arguments)
        try:
            return python, script.read_reply()
        except MissingLibraryError as missing_error:
            error = missing_error
        finally:
            script.close()
    raise error


def _iterate_pythons(names: list[str]) -> Iterator[str]:
    return iter(dict.fromkeys(path for name in names if name and (path := shutil.which(name))))
