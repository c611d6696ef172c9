"""Muon for the weight matrices, which learns several times faster than Adam at this size, and Adam for the rest.

torch's Muon reads the learning rate on the host and launches kernels per matrix. This one never synchronizes with the
host, so a CUDA graph can hold it, and it batches the matrices of one shape.
"""

import math
from collections import defaultdict

import torch
import torch.distributed as distributed
from torch import Tensor, nn

_MAX_GRADIENT_NORM = 2.0
_MUON_MOMENTUM, _MUON_WEIGHT_DECAY = 0.95, 0.05
_ADAM_BETAS, _ADAM_RATE_FACTOR = (0.9, 0.98), 0.5
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315


class Optimizer:
    def __init__(self, network: nn.Module) -> None:
        """`network` must already be on its device."""
        parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        # Output layers start near zero and must stay small, so Adam trains them.
        self.muon_names = [name for name, value in parameters.items() if value.ndim > 1 and "head." not in name]
        self.adam_names = [name for name in parameters if name not in self.muon_names]
        names_by_shape = defaultdict[tuple[int, ...], list[str]](list)
        for name in self.muon_names:
            names_by_shape[tuple(parameters[name].flatten(1).shape)].append(name)
        self._group_shapes = [(len(names), *shape) for shape, names in names_by_shape.items()]
        self._names = [name for names in names_by_shape.values() for name in names] + self.adam_names
        self._parameters: list[Tensor] = [parameters[name] for name in self._names]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._muon_size = sum(map(math.prod, self._group_shapes))

        self._momentum = self._parameters[0].new_zeros(sum(self._sizes))
        self._variance = torch.zeros_like(self._momentum[self._muon_size :])
        self._step_count, self.skipped_count = self._momentum.new_zeros(()), self._momentum.new_zeros(())

    def step(self, loss: Tensor, learning_rate: Tensor | float) -> None:
        """A gradient that is not finite changes no weight, and increments `skipped_count`."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.flatten() for part in gradients])
            if distributed.is_initialized():
                distributed.all_reduce(gradient)
                gradient /= distributed.get_world_size()
            norm = gradient.norm()
            is_finite = norm.isfinite()
            self.skipped_count.add_(~is_finite)
            gradient = (gradient * (_MAX_GRADIENT_NORM / norm).clamp(max=1)).masked_fill(~is_finite, 0)
            size = self._muon_size
            update = torch.cat([self._compute_muon_update(gradient[:size]), self._compute_adam_update(gradient[size:])])
            parts = (update * (is_finite * learning_rate)).split(self._sizes)
            updates = [part.view_as(parameter) for part, parameter in zip(parts, self._parameters, strict=True)]
            torch._foreach_sub_(self._parameters, updates)

    def get_state(self) -> dict[str, Tensor]:
        """Return flat views of the state by parameter name. Copying into them restores it."""
        momenta = zip(self._names, self._momentum.split(self._sizes), strict=True)
        variances = zip(self.adam_names, self._variance.split(self._sizes[len(self.muon_names) :]), strict=True)
        return (
            {"step_count": self._step_count.view(1)}
            | {f"momentum.{name}": momentum for name, momentum in momenta}
            | {f"variance.{name}": variance for name, variance in variances}
        )

    def _compute_muon_update(self, gradient: Tensor) -> Tensor:
        momentum = self._momentum[: self._muon_size].lerp_(gradient, 1 - _MUON_MOMENTUM)
        groups = gradient.lerp(momentum, _MUON_MOMENTUM).split(list(map(math.prod, self._group_shapes)))
        # The factor gives each update the RMS of an Adam update, so that both take the same learning rate.
        updates = [
            orthogonalize(group.view(shape)).flatten() * (0.2 * max(shape[1:]) ** 0.5)
            for group, shape in zip(groups, self._group_shapes, strict=True)
        ]
        weights = torch.cat([parameter.flatten() for parameter in self._parameters[: len(self.muon_names)]])
        return torch.cat(updates).float() + weights * _MUON_WEIGHT_DECAY

    def _compute_adam_update(self, gradient: Tensor) -> Tensor:
        self._step_count.add_(1)
        momentum = self._momentum[self._muon_size :].lerp_(gradient, 1 - _ADAM_BETAS[0])
        variance = self._variance.lerp_(gradient.square(), 1 - _ADAM_BETAS[1])
        momentum_bias, variance_bias = (1 - (self._step_count * math.log(beta)).exp() for beta in _ADAM_BETAS)
        return momentum * (_ADAM_RATE_FACTOR / momentum_bias) / ((variance / variance_bias).sqrt() + 1e-8)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return (count, rows, columns) `matrices` with their singular values near 1, by Newton-Schulz iterations."""
    is_tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = (x.mT if is_tall else x).to(torch.bfloat16 if x.is_cuda else x.dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
