"""Decompresses many LZ4 frames of events in one call that releases the GIL.

Events compress to sequences of a few bytes, and each sequence copies bytes that the previous ones have just stored.
A processor stalls on those loads, so liblz4 reaches a fraction of its usual speed. Four frames decoded in lockstep
(four lanes) hide the stalls and take half the time. Frames with checksums or dictionaries are left to liblz4.

All positions are memory addresses. Every read and write is checked against its frame's bounds, and overruns them by
less than PADDING_BYTES.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

PADDING_BYTES = 64
_MAGIC = 0x184D2204
_MAX_OUTPUT_BYTES = 1 << 26  # of a batch
_LANE_COUNT = 4
_MIN_MATCH_BYTES = 4
_EXTENDED_LENGTH = 15  # a length nibble that is continued in the following bytes
_SHORT_INPUT_BYTES = 18  # more than the longest sequence without extended lengths
_UNCOMPRESSED_BLOCK = 1 << 31

# Columns of a lane's state. FRAME is -1 in an idle lane.
_INPUT, _OUTPUT, _BLOCK_END, _OUTPUT_START, _OUTPUT_END, _FRAME = range(6)


class Lz4BatchDecoder:
    def __init__(self) -> None:
        self._output = np.empty(0, np.uint8)

    def decompress(self, data: np.ndarray, extents: np.ndarray) -> list[memoryview | None]:
        """Return the content of the frame at each (start, end) of `data`, or None if it is corrupt or unsupported.

        `data` is uint8 with PADDING_BYTES after the last frame. The results are valid until the next call.
        """
        if extents.min() < 0 or extents.max() + PADDING_BYTES > len(data):
            raise ValueError(f"extents must end {PADDING_BYTES} bytes before the end of data ({len(data)} bytes)")
        frames = np.zeros((len(extents), 3), np.int64)
        output_bytes = _plan_frames(data, extents, frames)
        if len(self._output) < output_bytes:
            self._output = np.empty(output_bytes, np.uint8)
        sizes = np.full(len(extents), -1)
        order = np.argsort(extents[:, 0] - extents[:, 1])  # longest first, so that the lanes finish together
        _decode_frames(frames, order, self._output, np.empty((_LANE_COUNT, 6), np.int64), sizes)
        output = self._output.data
        return [
            None if size < 0 else output[start : start + size]
            for start, size in zip(frames[:, 1].tolist(), sizes.tolist(), strict=True)
        ]


def _define_load(bit_count: int) -> Any:
    @intrinsic
    def load(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bit_count).as_pointer())
            return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

        return types.int64(types.int64), generate

    return load


def _define_copy(byte_count: int) -> Any:
    @intrinsic
    def copy(typing_context: Any, destination: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer_type = ir.VectorType(ir.IntType(8), byte_count).as_pointer()
            destination, source = (builder.inttoptr(address, pointer_type) for address in arguments)
            builder.store(builder.load(source, align=1), destination, align=1)

        return types.void(types.int64, types.int64), generate

    return copy


_load_u8, _load_u16, _load_u32 = _define_load(8), _define_load(16), _define_load(32)
_copy_1, _copy_16 = _define_copy(1), _define_copy(16)


@numba.njit(nogil=True, cache=True)
def _plan_frames(data: np.ndarray, extents: np.ndarray, frames: np.ndarray) -> int:
    """Fill `frames` with the first block's address (0 if rejected) and the output's start and end offsets.

    This validates the chain of block sizes, on which decoding relies. Return the size of the output buffer.
    """
    output_bytes = 0
    for index in range(len(extents)):
        start, end = np.int64(data.ctypes.data) + extents[index, 0], np.int64(data.ctypes.data) + extents[index, 1]
        flags, block_size_id = _load_u8(start + 4), _load_u8(start + 5) >> 4
        # Version 1, with or without independent blocks (0x20) and a content size (0x08).
        if _load_u32(start) != _MAGIC or flags & ~0x28 != 0x40 or not 4 <= block_size_id <= 7:
            continue
        position = first_block = start + 7 + (flags & 0x08)
        capacity = 0
        while position + 4 <= end and _load_u32(position):
            block_bytes = _load_u32(position) & ~_UNCOMPRESSED_BLOCK
            capacity += min(1 << 8 + 2 * block_size_id, 255 * block_bytes)
            position += 4 + block_bytes
        if position + 4 == end and output_bytes + capacity < _MAX_OUTPUT_BYTES:
            frames[index, 0], frames[index, 1], frames[index, 2] = first_block, output_bytes, output_bytes + capacity
            # The extra cache lines keep the lanes from aliasing in the cache.
            output_bytes += (capacity // PADDING_BYTES + 13) * PADDING_BYTES
    return output_bytes


@numba.njit(nogil=True, cache=True)
def _decode_frames(
    frames: np.ndarray, order: np.ndarray, output: np.ndarray, lanes: np.ndarray, sizes: np.ndarray
) -> None:
    started_count, output_address = 0, np.int64(output.ctypes.data)
    for lane in lanes:
        lane[_INPUT], lane[_OUTPUT], lane[_BLOCK_END], lane[_FRAME] = 0, 0, 0, -1
    while True:
        active_count = 0
        for lane in lanes:
            if lane[_FRAME] >= 0 and not _decode_step(lane, sizes):
                lane[_FRAME], lane[_BLOCK_END] = -1, 0
            while lane[_FRAME] < 0 and started_count < len(order):
                index = order[started_count]
                started_count += 1
                if frames[index, 0]:
                    lane[_FRAME], lane[_INPUT], lane[_BLOCK_END] = index, frames[index, 0], frames[index, 0]
                    lane[_OUTPUT] = lane[_OUTPUT_START] = output_address + frames[index, 1]
                    lane[_OUTPUT_END] = output_address + frames[index, 2]
            active_count += lane[_FRAME] >= 0
        if not active_count:
            return
        _decode_in_lockstep(lanes, active_count)


@numba.njit(nogil=True)
def _decode_in_lockstep(lanes: np.ndarray, active_count: int) -> None:
    """Decode short sequences until an active lane needs `_decode_step`. Separate variables stay in registers."""
    input_0, input_1, input_2, input_3 = lanes[0, _INPUT], lanes[1, _INPUT], lanes[2, _INPUT], lanes[3, _INPUT]
    output_0, output_1, output_2, output_3 = lanes[0, _OUTPUT], lanes[1, _OUTPUT], lanes[2, _OUTPUT], lanes[3, _OUTPUT]
    bounds_0, bounds_1 = _get_bounds(lanes, 0), _get_bounds(lanes, 1)
    bounds_2, bounds_3 = _get_bounds(lanes, 2), _get_bounds(lanes, 3)
    decoded_count = active_count
    while decoded_count == active_count:
        # All tokens are loaded first: a load after a copy may have to wait for that copy's address.
        token_0, token_1 = _load_token(input_0, bounds_0), _load_token(input_1, bounds_1)
        token_2, token_3 = _load_token(input_2, bounds_2), _load_token(input_3, bounds_3)
        input_0, output_0, count_0 = _decode_short_sequence(input_0, output_0, token_0, bounds_0)
        input_1, output_1, count_1 = _decode_short_sequence(input_1, output_1, token_1, bounds_1)
        input_2, output_2, count_2 = _decode_short_sequence(input_2, output_2, token_2, bounds_2)
        input_3, output_3, count_3 = _decode_short_sequence(input_3, output_3, token_3, bounds_3)
        decoded_count = count_0 + count_1 + count_2 + count_3
    lanes[0, _INPUT], lanes[1, _INPUT], lanes[2, _INPUT], lanes[3, _INPUT] = input_0, input_1, input_2, input_3
    lanes[0, _OUTPUT], lanes[1, _OUTPUT], lanes[2, _OUTPUT], lanes[3, _OUTPUT] = output_0, output_1, output_2, output_3


@numba.njit(forceinline=True)
def _get_bounds(lanes: np.ndarray, index: int) -> tuple[int, int, int]:
    return lanes[index, _BLOCK_END] - _SHORT_INPUT_BYTES, lanes[index, _OUTPUT_START], lanes[index, _OUTPUT_END] - 32


@numba.njit(forceinline=True)
def _load_token(position: int, bounds: tuple[int, int, int]) -> int:
    """Near the end of the block, return a token that is not short."""
    return _load_u8(position) if position < bounds[0] else _EXTENDED_LENGTH << 4


@numba.njit(forceinline=True)
def _decode_short_sequence(
    position: int, output: int, token: int, bounds: tuple[int, int, int]
) -> tuple[int, int, int]:
    """Decode a sequence that takes two 16-byte copies. Return the new addresses and 1, or the old ones and 0."""
    _, output_start, output_limit = bounds
    literal_bytes, match_bytes = token >> 4, (token & 15) + _MIN_MATCH_BYTES
    if literal_bytes == _EXTENDED_LENGTH or match_bytes > 16 or output >= output_limit:
        return position, output, 0
    offset, match = _load_u16(position + literal_bytes + 1), output + literal_bytes
    if offset < match_bytes or match - offset < output_start:
        return position, output, 0
    _copy_16(output, position + 1)
    _copy_16(match, match - offset)
    return position + literal_bytes + 3, match + match_bytes, 1


@numba.njit(nogil=True)
def _decode_step(lane: np.ndarray, sizes: np.ndarray) -> bool:
    """Decode one block header or one sequence of any kind. Return False at the end of the frame or on corrupt data."""
    position, output, block_end = lane[_INPUT], lane[_OUTPUT], lane[_BLOCK_END]
    if position == block_end:
        header = _load_u32(position)
        if not header:
            sizes[lane[_FRAME]] = output - lane[_OUTPUT_START]
            return False
        block_bytes = header & ~_UNCOMPRESSED_BLOCK
        token, literal_bytes, position = 0, block_bytes, position + 4
        lane[_INPUT] = position
        lane[_BLOCK_END] = block_end = position + block_bytes
        if not header & _UNCOMPRESSED_BLOCK:
            return True
    else:
        token = _load_u8(position)
        literal_bytes, position = _read_length(token >> 4, position + 1, block_end)
    if position + literal_bytes > block_end or output + literal_bytes > lane[_OUTPUT_END]:
        return False
    for index in range(0, literal_bytes, 16):
        _copy_16(output + index, position + index)
    position, output = position + literal_bytes, output + literal_bytes
    if position < block_end:  # a block's last sequence has no match
        offset = _load_u16(position)
        match_bytes, position = _read_length(token & 15, position + 2, block_end)
        match_bytes += _MIN_MATCH_BYTES
        is_in_bounds = position < block_end and output + match_bytes <= lane[_OUTPUT_END]
        if not is_in_bounds or not 0 < offset <= output - lane[_OUTPUT_START]:
            return False
        for index in range(match_bytes):
            _copy_1(output + index, output + index - offset)
        output += match_bytes
    lane[_INPUT], lane[_OUTPUT] = position, output
    return True


@numba.njit(forceinline=True)
def _read_length(length: int, position: int, block_end: int) -> tuple[int, int]:
    is_continued = length == _EXTENDED_LENGTH
    while is_continued and position <= block_end:
        length, is_continued, position = length + _load_u8(position), _load_u8(position) == 255, position + 1
    return length, position
