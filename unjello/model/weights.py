"""Weights files: safetensors, with the format version, the network's configuration and the recipe in the header."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from unjello.core.errors import UnjelloError
from unjello.core.files import write_atomically
from unjello.model.header import FORMAT_VERSION, METADATA_KEY, read_header
from unjello.model.live.migration import migrate_live_tensors
from unjello.model.migration import migrate_tensor_name
from unjello.model.network import Network
from unjello.model.registry import create_network, get_variant, parse_config

_BASE_MODEL_PREFIX = "base_model."


def make_header(network: Network) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "architecture": network.architecture,
        "variant": get_variant(network.config),
        "config": asdict(network.config),
    }


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, metadata))


def save_network(network: Network, path: Path, recipe: dict[str, Any]) -> None:
    save_tensors(path, network.state_dict(), {METADATA_KEY: json.dumps(make_header(network) | {"recipe": recipe})})


def load_network(path: Path) -> Network:
    header = read_header(path)
    return restore_network(header, safetensors.numpy.load_file(path), path).eval()


def restore_network(header: dict[str, Any], arrays: dict[str, np.ndarray], path: Path) -> Network:
    """Return the network of a header and its tensors, of any format version. `path` is for error messages."""
    try:
        network = create_network(parse_config(header["variant"], header["config"]))
        network.load_state_dict({name: torch.from_numpy(array) for name, array in _migrate(header, arrays).items()})
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UnjelloError(f"The tensors in {path} do not fit the network that its header describes.") from error
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise UnjelloError(f"{path} holds weights that are not finite.")
    return network


def _migrate(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if header["version"] == 1:
        arrays = {migrate_tensor_name(header["architecture"], name): array for name, array in arrays.items()}
    if header["architecture"] == "live":
        return migrate_live_tensors(arrays)
    prefix = _BASE_MODEL_PREFIX
    base = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    others = {name: array for name, array in arrays.items() if not name.startswith(prefix)}
    return others | {prefix + name: array for name, array in (migrate_live_tensors(base) if base else {}).items()}
