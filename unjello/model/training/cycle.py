"""The change of time reference, and the cycle loss (Eq. 7 to 13 of the time-aware paper).

With each row's clock set back by that row's own time (Eq. 9), the rolling-shutter frame shows one instant and the
global-shutter image has a readout in the opposite direction (Eq. 7 and 8). Correcting it must then return the frame.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unjello.core.row_timing import NormalizedTiming
from unjello.core.sensor_model import GAMMA, EventSensorModel
from unjello.model.encoding import COVERAGE, DIFFERENCE, ESTIMATE, FRAME
from unjello.model.network import Network
from unjello.ops.cpu.initial_motion import estimate_initial_motion
from unjello.ops.torch import matching as m
from unjello.ops.torch.compositing import compute_luma
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes, unpack_timing


def compute_cycle_loss(network: Network, inputs: NetworkInputs) -> Tensor:
    corrected = network.predict_image(inputs)  # Eq. 11
    reconstructed = network.predict_image(change_time_reference(inputs, corrected))  # Eq. 12
    return (inputs.images[:, :, 0] - reconstructed).abs().mean()  # Eq. 13


def change_time_reference(inputs: NetworkInputs, image: Tensor) -> NetworkInputs:
    """Return the inputs in which `image` is a single frame, and the rows of the real frame are the target."""
    original = unpack_timing(inputs.timing)
    zero = torch.zeros_like(original.top)
    timing = torch.cat(NormalizedTiming(-original.top, -original.bottom, zero, zero, zero), 1).flatten(1)  # Eq. 8
    span, gray = -inputs.span.flip(1), compute_luma(image.detach()).clamp(0, 1)
    # Eq. 10: the same events, integrated in reverse, undo the change from the frame to the intensity estimate.
    log_offset = EventSensorModel.log_offset
    linear_frame, linear_estimate, linear_image = (
        values**GAMMA + log_offset for values in (compute_luma(inputs.images[:, :, 0]), inputs.intensity_estimate, gray)
    )
    intensity_estimate = (linear_image * linear_frame / linear_estimate - log_offset).clamp(0, 1) ** (1 / GAMMA)

    planes = torch.empty_like(inputs.planes)
    resized = F.interpolate(torch.cat([intensity_estimate, gray], 1) * 255, planes.shape[2:], mode="area").round()
    planes[:, ESTIMATE], planes[:, FRAME:] = resized[:, 0], resized[:, 1:]
    planes[:, DIFFERENCE], planes[:, COVERAGE] = 128, inputs.planes[:, COVERAGE]
    motions = [
        estimate_initial_motion(sample_planes[ESTIMATE], sample_planes[FRAME:], sample_timing)
        for sample_planes, sample_timing in zip(planes.cpu().numpy(), timing.cpu().numpy(), strict=True)
    ]
    initial_motion = torch.tensor(np.stack(motions), device=planes.device)
    images, voxels = image[:, :, None].expand_as(inputs.images), _retime_voxels(inputs, span)
    return NetworkInputs(planes, initial_motion, timing, span, voxels, intensity_estimate, images)


def _retime_voxels(inputs: NetworkInputs, span: Tensor) -> Tensor:
    """Eq. 10 on the voxel grid: each row's bins shift by that row's time. Times outside the old span give zero."""
    voxels = inputs.voxels.float()
    fractions = torch.linspace(0, 1, voxels.shape[1], device=span.device)
    old_times, new_times = (ends[:, :1] + ends.diff() * fractions for ends in (inputs.span, span))  # (N, bins)
    source_times = new_times[:, None] + RowTimes(inputs.timing, voxels.shape[2]).time[:, 0]  # (N, rows, bins); Eq. 9
    distances = (source_times[..., None] - old_times[:, None, None]).abs() / old_times.diff()[:, :1, None, None]
    with m.disable_autocast(voxels):
        return torch.einsum("nyab,nbyx->nayx", (1 - distances).clamp(min=0), voxels)
