"""The latest frames and events of a stream on the device, so that requests that share them upload each only once."""

import weakref
from bisect import bisect_left
from collections import OrderedDict, deque
from concurrent.futures import Executor
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unjello.core.events import Packets, Size
from unjello.core.frames import Frame
from unjello.model.backends.device.streams import Recorded, Stream
from unjello.ops.torch.compositing import compute_luma
from unjello.ops.torch.events import LinkedEvents, link_events, make_last_stamps, pack_events

PACKING_THREAD_COUNT = 4
_FRAME_COUNT = 16  # as many as a scheduler has in flight
_BLOCK_COUNT = 20
_MAX_EVENT_COUNT = 32_000_000  # 12 bytes each; the ring holds more only if one request needs more
_CHUNK_EVENTS = 1 << 17  # longer packets are uploaded in parts, since one packet may hold a whole recording


class DeviceFrame(NamedTuple):
    image: Tensor  # (H, W, C) uint8, or int32 for 16-bit frames because torch has few operations for uint16
    gray: Tensor  # (H, W) uint8


class FrameRing:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._frames = stream, OrderedDict[weakref.ref[Frame], Recorded[DeviceFrame]]()

    def get_frame(self, frame: Frame) -> Recorded[DeviceFrame]:
        key = weakref.ref(frame)
        if key not in self._frames:
            with self._stream.activate():
                self._frames[key] = self._stream.record(self._upload(frame))
            if len(self._frames) > _FRAME_COUNT:
                self._frames.popitem(last=False)
        self._frames.move_to_end(key)
        return self._frames[key]

    def _upload(self, frame: Frame) -> DeviceFrame:
        pixels, is_8_bit = np.atleast_3d(frame.image), frame.image.dtype == np.uint8
        staging = self._stream.allocate_staging(pixels.shape, torch.uint8 if is_8_bit else torch.int16)
        np.copyto(staging.numpy().view(pixels.dtype), pixels)
        image = self._stream.upload(staging)
        image = image if is_8_bit else image.int() & 0xFFFF
        gray = image[:, :, 0] if image.shape[2] == 1 else compute_luma(image.permute(2, 0, 1)[None])[0, 0].round_()
        gray = gray if is_8_bit else (gray * (255 / frame.white_level)).round_().clamp_(max=255)
        return DeviceFrame(image, gray.to(torch.uint8))


class _Chunk(NamedTuple):
    packet: np.ndarray
    start: int  # a multiple of _CHUNK_EVENTS

    @property
    def key(self) -> tuple[int, int]:
        return id(self.packet), self.start

    @property
    def length(self) -> int:
        return min(len(self.packet) - self.start, _CHUNK_EVENTS)


class _Entry(NamedTuple):
    packet: weakref.ref[np.ndarray]  # another packet may reuse its id
    position: int  # of the chunk's first event, counted over everything that was uploaded


class _Block(NamedTuple):
    """The events of one upload."""

    position: int
    events: Recorded[Tensor]  # (3, n): the fields of `LinkedEvents`
    keys: list[tuple[int, int]]


class EventRing:
    """Packets are recognized by identity. If a request's do not continue the ring's, they are all uploaded again."""

    def __init__(self, stream: Stream, packing_executor: Executor) -> None:
        self._stream, self._packing_executor = stream, packing_executor
        self._blocks, self._entries = deque[_Block](), dict[tuple[int, int], _Entry]()
        self._size: Size | None = None
        self._last_stamps = torch.empty(0)
        self.uploaded_event_count = 0

    def get_events(self, packets: Packets, size: Size, start_us: float, end_us: float) -> LinkedEvents:
        """Return the events with `start_us` <= t < `end_us`, for use on the current stream."""
        chunks, head_count, tail_count = _find_chunks(packets, start_us, end_us)
        if not chunks:
            return LinkedEvents(*torch.empty(3, 0, dtype=torch.int32, device=self._stream.device))
        position, resident_count = self._find_resident(chunks, size)
        if resident_count < len(chunks):
            with self._stream.activate():
                self._append(chunks[resident_count:], size, is_continuation=resident_count > 0)
        first, last = position + head_count, position + sum(chunk.length for chunk in chunks) - tail_count
        parts = [
            block.events.acquire()[:, max(first - block.position, 0) : last - block.position]
            for block in self._blocks
            if block.position <= last and first <= block.position + block.events.value.shape[1]
        ]
        self._evict(keep_from=position)
        return LinkedEvents(*torch.cat(parts, 1))

    def _find_resident(self, chunks: list[_Chunk], size: Size) -> tuple[int, int]:
        """Return the position that the first chunk has or will have, and how many chunks need no upload."""
        first = self._entries.get(chunks[0].key)
        if first is None or size != self._size:
            return self.uploaded_event_count, 0
        position = first.position
        for index, chunk in enumerate(chunks):
            entry = self._entries.get(chunk.key)
            if entry is None or entry.position != position or entry.packet() is not chunk.packet:
                is_at_end = position == self.uploaded_event_count
                return (first.position, index) if is_at_end else (self.uploaded_event_count, 0)
            position += chunk.length
        return first.position, len(chunks)

    def _append(self, chunks: list[_Chunk], size: Size, is_continuation: bool) -> None:
        offsets = [0, *accumulate(chunk.length for chunk in chunks)]
        staging = self._stream.allocate_staging((2, offsets[-1]), torch.int32)
        self._pack(chunks, offsets, size, staging.numpy())
        if not is_continuation:
            first_us = chunks[0].packet["t"][chunks[0].start]
            self._size, self._last_stamps = size, make_last_stamps(size, first_us, self._stream.device)
            self._blocks.clear()
            self._entries.clear()
        events = torch.empty(3, offsets[-1], dtype=torch.int32, device=self._stream.device)
        pixels, stamps = self._stream.upload(staging, events[:2])
        link_events(pixels, stamps, self._last_stamps, events[2])
        position = self.uploaded_event_count
        self._blocks.append(_Block(position, self._stream.record(events), [chunk.key for chunk in chunks]))
        for chunk, offset in zip(chunks, offsets, strict=False):
            self._entries[chunk.key] = _Entry(weakref.ref(chunk.packet), position + offset)
        self.uploaded_event_count += offsets[-1]

    def _pack(self, chunks: list[_Chunk], offsets: list[int], size: Size, staging: np.ndarray) -> None:
        def pack_range(indices: range) -> None:
            for index in indices:
                words = chunks[index].packet.view(np.int64)[2 * chunks[index].start :]
                pack_events(words, size[0], size[0] * size[1], *staging[:, offsets[index] : offsets[index + 1]])

        step = min(PACKING_THREAD_COUNT, 1 + offsets[-1] // _CHUNK_EVENTS)
        futures = [self._packing_executor.submit(pack_range, range(n, len(chunks), step)) for n in range(1, step)]
        pack_range(range(0, len(chunks), step))
        for future in futures:
            future.result()

    def _evict(self, keep_from: int) -> None:
        blocks = self._blocks
        while len(blocks) > 1 and blocks[1].position <= keep_from:
            if len(blocks) <= _BLOCK_COUNT and self.uploaded_event_count - blocks[0].position <= _MAX_EVENT_COUNT:
                break
            for key in blocks.popleft().keys:
                if key in self._entries and self._entries[key].position < blocks[0].position:
                    del self._entries[key]


def _find_chunks(packets: Packets, start_us: float, end_us: float) -> tuple[list[_Chunk], int, int]:
    """Return the chunks that hold the interval's events, and how many of their events precede and follow it."""
    first = bisect_left(packets, start_us, key=lambda packet: packet["t"][-1])
    packets = packets[first : bisect_left(packets, end_us, key=lambda packet: packet["t"][0])]
    if not packets:
        return [], 0, 0
    head, tail = bisect_left(packets[0]["t"], start_us), bisect_left(packets[-1]["t"], end_us)
    starts, ends = [head - head % _CHUNK_EVENTS] + [0] * (len(packets) - 1), [*map(len, packets[:-1]), tail]
    chunks = [
        _Chunk(packet, offset)
        for packet, start, end in zip(packets, starts, ends, strict=True)
        for offset in range(start, end, _CHUNK_EVENTS)
    ]
    return chunks, head % _CHUNK_EVENTS, chunks[-1].start + chunks[-1].length - tail if chunks else 0
