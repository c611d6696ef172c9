"""Loads torch's shared libraries before its import, which would hold the GIL for them and stall a window for 0.2 s."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def preload_torch() -> None:
    """Load them in torch's own order. A call through ctypes releases the GIL, and the import reports any failure."""
    if sys.platform == "linux" and "torch" not in sys.modules and (spec := find_spec("torch")) and spec.origin:
        directory, dlopen = Path(spec.origin).with_name("lib"), ctypes.CDLL(None).dlopen
        if dlopen(bytes(directory / "libtorch_global_deps.so"), os.RTLD_NOW | os.RTLD_GLOBAL):
            dlopen(bytes(directory / "libtorch_cpu.so"), os.RTLD_NOW)
