"""The checkpoint that a stopped training run resumes from: the network, the optimizer's state and the history."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch

from unjello.core.errors import UnjelloError
from unjello.model.header import read_header
from unjello.model.network import Network
from unjello.model.training.optimizer import Optimizer
from unjello.model.weights import make_header, restore_network, save_tensors

CHECKPOINT_NAME = "checkpoint.safetensors"
_FORMAT_VERSION = 2
_METADATA_KEY = "run"
_NETWORK_PREFIX = "net."


@dataclass
class History:
    curve: list[tuple[int, float]] = field(default_factory=list)  # each validation's step and PSNR
    elapsed_s: float = 0.0
    clip_count: int = 0
    start_psnr_db: float | None = None


class Checkpoint(NamedTuple):
    version: int
    network: Network
    recipe: dict[str, Any]
    history: History
    optimizer_state: dict[str, np.ndarray]

    def restore_optimizer(self, optimizer: Optimizer) -> None:
        """The state of a parameter that a later release has added or resized starts at zero."""
        stored = (
            _migrate_optimizer_state(self.optimizer_state, optimizer) if self.version == 1 else self.optimizer_state
        )
        for name, view in optimizer.get_state().items():
            if name in stored and stored[name].size == view.numel():
                view.copy_(torch.from_numpy(stored[name].reshape(-1)))


def save_checkpoint(
    directory: Path, network: Network, optimizer: Optimizer, recipe: dict[str, Any], history: History
) -> None:
    tensors = {_NETWORK_PREFIX + name: tensor for name, tensor in network.state_dict().items()} | optimizer.get_state()
    run = {"version": _FORMAT_VERSION, "header": make_header(network), "recipe": recipe, "history": asdict(history)}
    save_tensors(directory / CHECKPOINT_NAME, tensors, {_METADATA_KEY: json.dumps(run)})


def load_checkpoint(directory: Path) -> Checkpoint:
    path = directory / CHECKPOINT_NAME
    try:
        with safetensors.safe_open(path, "np") as file:
            run = json.loads(file.metadata()[_METADATA_KEY])
        version, recipe, arrays = run["version"], run["recipe"], safetensors.numpy.load_file(path)
        if version > _FORMAT_VERSION:
            raise UnjelloError(f"{path} was written by a newer Unjello. Upgrade to resume it.")
        if version == 1:  # it has no configuration, but the weights file next to it has
            header, history = read_header(directory / f"{recipe['network']}.safetensors"), History(run["curve"])
        else:
            header, history = run["header"], History(**run["history"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UnjelloError(f"{path} is not a training checkpoint.") from error
    names = [name for name in arrays if name.startswith(_NETWORK_PREFIX)]
    network = restore_network(header, {name.removeprefix(_NETWORK_PREFIX): arrays.pop(name) for name in names}, path)
    return Checkpoint(version, network, recipe, history, arrays)


def _migrate_optimizer_state(stored: dict[str, np.ndarray], optimizer: Optimizer) -> dict[str, np.ndarray]:
    """Format 1 has the state of torch's Muon and AdamW, by parameter index."""
    keys = {"step_count": "adam.0.step"}
    keys |= {f"momentum.{name}": f"muon.{index}.momentum_buffer" for index, name in enumerate(optimizer.muon_names)}
    for index, name in enumerate(optimizer.adam_names):
        keys |= {f"momentum.{name}": f"adam.{index}.exp_avg", f"variance.{name}": f"adam.{index}.exp_avg_sq"}
    return {name: stored[key] for name, key in keys.items() if key in stored}
