"""Converts the live network's tensors from weights formats 1 and 2. It works on arrays, so that it needs no torch."""

import numpy as np

from unjello.ops.cpu.compositing import DETAIL_CHANNELS


def migrate_live_tensors(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return tensors that give the same output in the current network. Current tensors pass unchanged."""
    migrated = {
        name.replace(".enter.", ".input_projection.").replace(".carry.", ".hidden_projection."): tensor
        for name, tensor in tensors.items()
    }
    for name, tensor in migrated.items():
        if name.endswith("mixer.input_projection.weight") and tensor.shape[1] == 4:  # format 1 has no coverage input
            migrated[name] = np.pad(tensor, ((0, 0), (0, 1), (0, 0), (0, 0)))
    mixer_channels = migrated["mixer.head.weight"].shape[1]
    migrated.setdefault("detail_head.weight", np.zeros((DETAIL_CHANNELS, mixer_channels, 1, 1), np.float32))
    migrated.setdefault("detail_head.bias", np.zeros(DETAIL_CHANNELS, np.float32))
    return migrated
