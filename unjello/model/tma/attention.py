"""Time-aware Multi-head Attention (Eq. 4 to 6), within windows. Features are (N, h, w, C)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjello.model.layers import encode_sinusoid

_MASKED_SCORE = -1e4


def encode_row_times(row_times: Tensor, head_count: int, channels: int) -> Tensor:
    """Return T_rs, (N, h, 1, C), for `row_times` (N, h). Each head gets the same code of the row's time."""
    return encode_sinusoid(row_times, channels // head_count).repeat(1, 1, head_count)[:, :, None]


def encode_group_times(group_times: Tensor, channels: int) -> Tensor:
    """Return T_ev, (1, 1, 1, C), for `group_times` (heads,). Each head gets the code of its own event interval."""
    return encode_sinusoid(group_times, channels // len(group_times)).view(1, 1, 1, -1)


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, q_codes: Tensor, k_codes: Tensor, head_count: int, bias: Tensor | None = None
) -> Tensor:
    """Eq. 5 for each head of Eq. 6, on (..., tokens, C). `bias` broadcasts to (..., heads, tokens, tokens).

    Concatenating the codes to the queries and keys adds their product to QK.
    """
    q, k, v, q_codes, k_codes = (
        x.unflatten(-1, (head_count, -1)).transpose(-3, -2) for x in (q, k, v, q_codes, k_codes)
    )
    queries = torch.cat([q, q_codes.to(q.dtype)], -1) * q.shape[-1] ** -0.5
    scores = queries @ torch.cat([k, k_codes.to(k.dtype)], -1).mT
    if bias is not None:
        scores = scores + bias
    return (scores.softmax(-1).to(v.dtype) @ v).transpose(-3, -2).flatten(-2)


def make_feed_forward(channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(channels), nn.Linear(channels, 2 * channels), nn.GELU(), nn.Linear(2 * channels, channels)
    )


class RelativePositionBias(nn.Module):
    """Swin's learned score for each offset between two tokens. It starts local, at another scale for each head."""

    indices: Tensor

    def __init__(self, head_count: int, window_size: int) -> None:
        super().__init__()
        self.head_count, offset_count = head_count, 2 * window_size - 1
        squares = (torch.arange(offset_count) - (window_size - 1.0)).square()
        scales = 4.0 ** (1 - torch.arange(head_count))
        self.table = nn.Parameter((-scales[:, None, None] * (squares[:, None] + squares)).flatten())
        positions = (torch.arange(window_size)[:, None] * offset_count + torch.arange(window_size)).flatten()
        self.register_buffer("indices", positions[:, None] - positions + positions[-1], persistent=False)

    def forward(self) -> Tensor:
        """Return (heads, tokens, tokens)."""
        table = self.table.view(self.head_count, -1)
        return table.index_select(1, self.indices.flatten()).unflatten(1, self.indices.shape)


class WindowAttention(nn.Module):
    """A transformer layer whose queries come from `features`, and whose keys and values come from `context`."""

    def __init__(
        self,
        channels: int,
        head_count: int,
        window_size: int,
        is_shifted: bool,
        masks_padding: bool = True,
        has_position_bias: bool = False,
    ) -> None:
        super().__init__()
        self.head_count, self.window_size, self.masks_padding = head_count, window_size, masks_padding
        self.shift = window_size // 2 if is_shifted else 0
        self.query_projection = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, channels))  # W^Q
        self.key_value_projection = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 2 * channels))
        self.output_projection = nn.Linear(channels, channels)  # W^O
        self.feed_forward = make_feed_forward(channels)
        self.position_bias = RelativePositionBias(head_count, window_size) if has_position_bias else None

    def forward(self, features: Tensor, context: Tensor, feature_codes: Tensor, context_codes: Tensor) -> Tensor:
        _, height, width, channels = features.shape
        size, shift = self.window_size, self.shift
        row_count, column_count = (-(-(side + shift) // size) for side in (height, width))
        padding = 0, 0, shift, column_count * size - width - shift, shift, row_count * size - height - shift

        def partition(x: Tensor) -> Tensor:
            """Return (N, windows, tokens, C)."""
            x = F.pad(x, padding).reshape(len(x), row_count, size, column_count, size, -1)
            return x.transpose(2, 3).reshape(len(x), row_count * column_count, size * size, -1)

        bias = None
        if self.masks_padding and any(padding):
            is_valid = partition(features.new_ones(1, height, width, 1))
            bias = ((1 - is_valid) * _MASKED_SCORE).mT[:, :, None]
        if self.position_bias is not None:
            bias = self.position_bias() if bias is None else bias + self.position_bias()
        keys, values = partition(self.key_value_projection(context)).chunk(2, 3)
        codes = (partition(part.expand_as(features)) for part in (feature_codes, context_codes))
        queries = partition(self.query_projection(features))
        output = compute_attention(queries, keys, values, next(codes), next(codes), self.head_count, bias)
        output = output.reshape(-1, row_count, column_count, size, size, channels).transpose(2, 3)
        output = output.reshape(-1, row_count * size, column_count * size, channels)
        features = features + self.output_projection(output[:, shift : shift + height, shift : shift + width])
        return features + self.feed_forward(features)
