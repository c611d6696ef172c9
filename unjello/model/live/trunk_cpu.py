"""`Trunk` without torch, for one sample."""

import numpy as np

from unjello.model.live.config import HEAD_CHANNELS
from unjello.ops.cpu.convolution import InputProjection, ResidualConvolution


class WeightReader:
    """Returns tensors only if they have the expected shape, because the kernels check no bounds."""

    def __init__(self, tensors: dict[str, np.ndarray], prefix: str) -> None:
        self._tensors, self._prefix = tensors, prefix

    def get_tensor(self, name: str, *shape: int) -> np.ndarray:
        tensor = self._tensors[self._prefix + name]
        if tensor.shape != shape:
            raise ValueError(f"{self._prefix}{name} must have shape {shape}; got {tensor.shape}")
        return tensor.astype(np.float32)

    def get_layer(self, name: str, outputs: int, inputs: int, side: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return a convolution's weight and bias."""
        return self.get_tensor(f"{name}.weight", outputs, inputs, side, side), self.get_tensor(f"{name}.bias", outputs)


class CpuTrunk:
    def __init__(
        self,
        weights: WeightReader,
        input_shape: tuple[int, int, int],
        hidden_channels: int,
        dilations: tuple[int, ...],
        has_row_context: bool,
    ) -> None:
        """`input_shape` is the input projection's output channels, input channels and kernel side."""
        channels = input_shape[0]
        self._input_projection = InputProjection(*weights.get_layer("input_projection", *input_shape))
        self._hidden_weight = None
        if hidden_channels:
            weight = weights.get_tensor("hidden_projection.weight", channels, hidden_channels, 1, 1)
            self._hidden_weight = weight[:, :, 0, 0].T.copy()
        self._context = weights.get_layer("context", channels, 2 * channels) if has_row_context else None
        self._layers = [
            ResidualConvolution(*weights.get_layer(f"layers.{index}", channels, channels, 3), dilation)
            for index, dilation in enumerate(dilations)
        ]
        self._head = weights.get_layer("head", HEAD_CHANNELS, channels)

    def run(self, features: np.ndarray, hidden: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the next (h, w, C) hidden state and the head's (C, h, w) output, for (C, h, w) `features`."""
        if hidden is not None and self._hidden_weight is not None:
            hidden = (hidden.reshape(-1, hidden.shape[2]) @ self._hidden_weight).reshape(*hidden.shape[:2], -1)
        x = self._input_projection.apply(features, hidden)
        for index, layer in enumerate(self._layers):
            x = layer.apply(x)
            if index == 0 and self._context is not None:
                rows = np.full(x.shape[1], 1 / x.shape[1], np.float32) @ x
                context = np.hstack([rows, np.broadcast_to(rows.mean(0), rows.shape)])
                x += (context @ self._context[0][:, :, 0, 0].T + self._context[1])[:, None]
        return x, apply_head(x, *self._head)


def apply_head(hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A 1x1 convolution from (h, w, C) to (C, h, w)."""
    output = weight[:, :, 0, 0] @ hidden.reshape(-1, hidden.shape[2]).T
    output += bias[:, None]
    return output.reshape(-1, *hidden.shape[:2])
