"""The interface that backends, the trainer and adaptation use for every network."""

from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from unjello.ops.torch.inputs import NetworkInputs

# "any": with or without neighbor frames, at the usual working size.
# "single_frame": without neighbor frames, at the doubled working size that backends use for them.
# "frames_only": with neighbor frames, and the initial motion of a model that uses no events.
BatchType = Literal["any", "single_frame", "frames_only"]


class Batch(NamedTuple):
    inputs: NetworkInputs
    ground_truth: Tensor  # (N, 3, H, W), from 0 to 1
    flows: Tensor  # (N, 4, h, w): into the frame and into the neighbor, in working pixels; NaN where unknown


class Prediction(NamedTuple):
    image: Tensor  # (N, 3, H, W): the global-shutter image
    flows: Tensor  # (N, 4, h, w): into the frame and into the neighbor, in pixels of this grid


class Network(nn.Module):
    architecture: ClassVar[str]  # a key of `header.CAPABILITIES`
    batch_types: ClassVar[tuple[BatchType, ...]] = ("any",)  # training cycles through these

    def __init__(self, config: Any) -> None:
        """`config` is a dataclass of JSON values, which a weights file stores."""
        super().__init__()
        self.config = config

    def predict(self, inputs: NetworkInputs) -> Prediction:
        raise NotImplementedError

    def predict_image(self, inputs: NetworkInputs) -> Tensor:
        return self.predict(inputs).image

    def loss(self, batch: Batch, progress: Any) -> Tensor:
        """Return the supervised loss. `progress`, a float or a 0-d tensor, runs from 0 to 1 over a training run.

        It must not synchronize with the host, because the trainer captures it in a CUDA graph.
        """
        raise NotImplementedError
