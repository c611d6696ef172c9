"""Resolves a model name and a device name, and creates the backend for them."""

import ctypes
import re
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

from unjello.core.errors import UnjelloError
from unjello.core.files import find_unused_path
from unjello.model.backends.base import Backend
from unjello.model.header import SHIPPED_WEIGHTS, read_header
from unjello.model.preload import preload_torch


def resolve_weights_path(model: str | Path) -> Path:
    """`model` is the name of a shipped model, the path of a weights file or the name of a profile, in that order."""
    path = SHIPPED_WEIGHTS.get(str(model), Path(model))
    path = path if path.is_file() else list_profiles().get(str(model), path)
    if not path.is_file():
        names = ", ".join([*SHIPPED_WEIGHTS, *list_profiles()])
        raise UnjelloError(f"There is no model {str(model)!r}. `model` must be one of {names}, or a weights file.")
    return path


def list_profiles() -> dict[str, Path]:
    """Return the adapted models that the window has saved, by name."""
    return {path.stem: path for path in sorted(_get_profile_directory().glob("*.safetensors"))}


def make_profile_path(name: str) -> Path:
    """Return a path that names neither an existing profile nor a shipped model."""
    name = re.sub(r"[^\w +-]+", " ", name).strip()[:60] or "scene"
    return find_unused_path(_get_profile_directory() / f"{name}{'-adapted' * (name in SHIPPED_WEIGHTS)}.safetensors")


def _get_profile_directory() -> Path:
    from unjello.core.user_paths import get_data_path  # it needs platformdirs, which a bare GPU server lacks

    return get_data_path("profiles")


def list_devices() -> list[str]:
    """Import torch only if it can have a GPU, because the import takes longer than the rest of start-up."""
    if sys.platform != "darwin" and not _can_use_cuda():
        return ["cpu"]
    preload_torch()
    import torch

    gpus = ["cuda"] * torch.cuda.is_available() + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cpu", *gpus, *["mps"] * torch.backends.mps.is_available()]


def _can_use_cuda() -> bool:
    """Return whether an NVIDIA driver is installed, and torch is not a CPU build."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return not version("torch").endswith("+cpu")


def resolve_device(device: str) -> str:
    """Return "cuda" for "auto" if there is such a device, and else "cpu". Raise for a `device` that is absent."""
    if device == "auto":
        return "cuda" if _can_use_cuda() and "cuda" in list_devices() else "cpu"
    if device != "cpu" and device not in (available := list_devices()):
        raise UnjelloError(f"There is no device {device!r}. `device` must be one of auto, {', '.join(available)}.")
    return device


def load_backend(model: str | Path = "live", device: str = "auto") -> Backend:
    path, device = resolve_weights_path(model), resolve_device(device)
    if device == "cpu":
        return _load_cpu_backend(path)
    from unjello.model.backends.device.backend import DeviceBackend
    from unjello.model.weights import load_network

    return DeviceBackend(load_network(path), device, partial(_load_cpu_backend, path))


def _load_cpu_backend(path: Path) -> Backend:
    if read_header(path)["architecture"] == "live":
        from unjello.model.backends.cpu import LiveCpuBackend

        return LiveCpuBackend(path)
    preload_torch()
    from unjello.model.backends.cpu_jamnet import JamnetCpuBackend
    from unjello.model.backends.cpu_torch import TorchBackend
    from unjello.model.jamnet.network import Jamnet
    from unjello.model.weights import load_network

    network = load_network(path)
    return JamnetCpuBackend(network) if isinstance(network, Jamnet) else TorchBackend(network, "cpu")
