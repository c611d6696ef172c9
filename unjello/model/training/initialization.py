"""The weights that a new training run starts from."""

import torch

from unjello.model.header import SHIPPED_WEIGHTS
from unjello.model.network import Network
from unjello.model.registry import create_network, get_form
from unjello.model.tma.network import TmaNet
from unjello.model.training.config import NetworkConfig
from unjello.model.weights import load_network

_RESIDUAL_OUTPUTS = (".second.", ".output_projection.", ".feed_forward.3.")  # the last layers of residual branches


def create_initial_network(config: NetworkConfig) -> Network:
    torch.manual_seed(0)
    if config.start_from and config.form is None:
        return load_network(config.start_from)
    network = create_network(get_form(config.network, config.form))
    if config.start_from:
        copy_into_larger_network(load_network(config.start_from), network)
    if isinstance(network, TmaNet) and network.base_model is not None:
        network.base_model.load_state_dict(load_network(SHIPPED_WEIGHTS["live"]).state_dict())
    return network


def copy_into_larger_network(source: Network, destination: Network) -> None:
    """Copy the weights of `source`, so that the channels and residual layers that it lacks start with no effect."""
    tensors = source.state_dict()
    for name, tensor in destination.state_dict().items():
        if name in tensors:
            region = tuple(map(slice, tensors[name].shape))
            tensor[region[:1]] = 0  # the old output channels ignore the new input channels
            tensor[region] = tensors[name]
        elif any(part in name for part in _RESIDUAL_OUTPUTS):
            tensor.zero_()
