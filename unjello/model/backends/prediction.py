"""From an encoded request's tensors to the finished image, for every backend that runs a network in torch."""

from torch import Tensor

from unjello.core.errors import UnjelloError
from unjello.core.events import Size
from unjello.model.header import CAPABILITIES
from unjello.model.network import Network
from unjello.ops.torch.compositing import compute_luma
from unjello.ops.torch.inputs import make_network_inputs


def check_frame_size(architecture: str, size: Size) -> None:
    if size[0] * size[1] > (limit := CAPABILITIES[architecture].max_pixel_count):
        raise UnjelloError(f"The {architecture} model takes frames of up to {limit:,} pixels, not {size[0]}x{size[1]}.")


def predict_image(network: Network, images: Tensor, white_level: Tensor, *encoded: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (H, W, C) image in the type of `images`, and the flows. The arguments are batches of one.

    After its first call it never waits for the host, so it can be captured in a CUDA graph.
    """
    image, flows = network.predict(make_network_inputs(images / white_level, *encoded))
    image = image.float() if images.shape[4] == 3 else compute_luma(image.float())
    return (image[0].permute(1, 2, 0).clamp(0, 1) * white_level).round().to(images.dtype).contiguous(), flows[0]
