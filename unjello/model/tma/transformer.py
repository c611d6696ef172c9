"""The encoder and decoder of the paper's Figure 2, with the switches of its Table 1."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unjello.model.layers import encode_sinusoid
from unjello.model.tma.attention import WindowAttention, encode_group_times, encode_row_times
from unjello.model.tma.deformable import DeformableAttention
from unjello.ops.cpu.voxels import SPAN_MARGIN
from unjello.ops.torch.inputs import NetworkInputs
from unjello.ops.torch.rows import RowTimes


@dataclass(frozen=True)
class TransformerConfig:
    is_time_aware: bool = True  # False is Table 1's "w/o TMA": one time code over all channels
    is_deformable: bool = True  # False is "w/o DCA": window attention in the decoder
    has_two_streams: bool = True  # False is the SwinIR row: frame, events and a time map in one stream
    channels: int = 64
    head_count: int = 4  # N, which is also the number of event groups
    window_size: int = 8
    encoder_layer_count: int = 2  # every second layer shifts its windows
    decoder_layer_count: int = 2
    point_count: int = 4
    offset_scale: float = 4.0  # see `DeformableAttention`
    time_scale: float = 1.0  # multiplies times before Eq. 4
    # The last three are False only in weights of format 1.
    masks_padding: bool = True
    has_position_bias: bool = True  # in the layers that replace deformable attention, which have no reference point
    uses_paper_time_codes: bool = True  # i / N and h / H; otherwise (i + 0.5) / N and rows over the padded span


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, channels, head_count = config, config.channels, config.head_count

        def make_layers(count: int, has_position_bias: bool) -> nn.ModuleList:
            return nn.ModuleList(
                WindowAttention(
                    channels, head_count, config.window_size, index % 2 == 1, config.masks_padding, has_position_bias
                )
                for index in range(count)
            )

        encoder_count, decoder_count = config.encoder_layer_count, config.decoder_layer_count
        if not config.has_two_streams:
            self.fusion = nn.Linear(2 * channels + 1, channels)
            self.joint_layers = make_layers(2 * encoder_count + decoder_count, config.has_position_bias)
            return
        self.frame_layers, self.event_layers = make_layers(encoder_count, False), make_layers(encoder_count, False)
        if config.is_deformable:
            self.decoder = nn.ModuleList(
                DeformableAttention(channels, head_count, config.point_count, config.offset_scale)
                for _ in range(decoder_count)
            )
        else:
            self.decoder = make_layers(decoder_count, config.has_position_bias)

    def forward(
        self, inputs: NetworkInputs, frame: Tensor, events: Tensor, reference_points: Tensor, query_bias: Tensor | None
    ) -> Tensor:
        """Return the global-shutter features. `frame`, `events` and `query_bias` are (N, C, h, w) features too."""
        config = self.config
        frame, events = frame.permute(0, 2, 3, 1), events.permute(0, 2, 3, 1)
        row_times, target_time = compute_normalized_times(inputs, frame.shape[1], config.uses_paper_time_codes)
        if not config.has_two_streams:
            time_map = (row_times - target_time)[:, :, None, None].expand(*frame.shape[:3], 1)
            x, zero_codes = self.fusion(torch.cat([frame, events, time_map.to(frame.dtype)], 3)), frame.new_zeros(1)
            for layer in self.joint_layers:
                x = layer(x, x, zero_codes, zero_codes)
            return x.permute(0, 3, 1, 2)

        group_count = config.head_count if config.is_time_aware else 1
        # Without TMA there is one group, and its time is the middle of the exposure.
        offset = 0.0 if config.is_time_aware and config.uses_paper_time_codes else 0.5
        group_times = (torch.arange(group_count, device=frame.device) + offset) / group_count
        frame_codes = encode_row_times(row_times * config.time_scale, group_count, config.channels)
        event_codes = encode_group_times(group_times * config.time_scale, config.channels)
        for frame_layer, event_layer in zip(self.frame_layers, self.event_layers, strict=True):
            frame, events = (
                frame_layer(frame, events, frame_codes, event_codes),
                event_layer(events, frame, event_codes, frame_codes),
            )
        target_codes = encode_sinusoid(target_time * config.time_scale, config.channels)[:, None]
        queries = events + target_codes.to(events.dtype)
        if query_bias is not None:
            queries = queries + query_bias.permute(0, 2, 3, 1)
        positions = (reference_points,) if config.is_deformable else (target_codes, frame_codes)
        for layer in self.decoder:
            queries = layer(queries, frame, *positions)
        return queries.permute(0, 3, 1, 2)


def compute_normalized_times(inputs: NetworkInputs, row_count: int, excludes_margin: bool) -> tuple[Tensor, Tensor]:
    """Return the times of the rows, (N, row_count), and of the target, (N, 1), from 0 to 1 over the voxel span.

    With `excludes_margin`, a row's time is the paper's h / H whenever the target lies within the readout.
    """
    first, last = inputs.span.split(1, 1)
    if excludes_margin:
        first, last = first + SPAN_MARGIN, last - SPAN_MARGIN
    duration = (last - first).clamp(min=SPAN_MARGIN)
    return (RowTimes(inputs.timing, row_count).time.flatten(1) - first) / duration, -first / duration
