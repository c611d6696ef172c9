"""Transfers a source video's audio streams into the output video."""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil, log2
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer, OutputContainer
from av.filter import Graph

# Codecs that are copied. FFmpeg's own list of supported codecs includes some that it then fails to write (Opus in
# MOV) or that players do not accept (PCM in MP4).
_COMMON_CODECS = {"aac", "ac3", "alac", "eac3", "mp3"}
_PCM_CODECS = {"pcm_u8", "pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_f32le"}
_COPIED_CODECS = {
    ".mp4": _COMMON_CODECS | {"flac", "opus"},
    ".mov": _COMMON_CODECS | _PCM_CODECS,
    ".mkv": _COMMON_CODECS | _PCM_CODECS | {"dts", "flac", "mp2", "opus", "truehd", "vorbis"},
}
_AAC_SAMPLE_RATE_HZ = 48_000
_AAC_FRAME_SIZE = 1024
_AAC_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 8: "7.1"}
_TEMPO_LOOKAHEAD_S = 0.2  # atempo outputs nothing until it has filled its windows
_PREROLL_S = 0.05  # decoders need the packets just before the first sample


class AudioSource(NamedTuple):
    path: Path  # the source video
    start_s: float  # the time of the first output image, from the source video's first frame
    speed: float = 1.0  # seconds of the source per second of the output; at most 1


def count_audio_streams(path: Path) -> tuple[int, int]:
    """Return the number of audio streams in `path`, and how many of them FFmpeg can decode."""
    with av.open(path) as container:
        return len(container.streams.audio), len(_list_decodable_streams(container))


def _list_decodable_streams(container: InputContainer) -> list[av.AudioStream]:
    return [stream for stream in container.streams.audio if stream.cctx and stream.cctx.sample_rate]


class AudioWriter:
    """Copies packets if the output container accepts their codec and the speed is 1; otherwise encodes AAC."""

    def __init__(self, source: AudioSource, demuxer: InputContainer, muxer: OutputContainer) -> None:
        video, streams = demuxer.streams.video[0], _list_decodable_streams(demuxer)
        self._start_s = source.start_s + (video.start_time or 0) * float(video.time_base)
        self._muxer, self._speed = muxer, source.speed
        self._outputs: dict[int, av.AudioStream] = {}
        self._filters: dict[int, Graph] = {}
        self._encoded_s = defaultdict[int, float](float)
        for stream in streams:
            if (
                source.speed == 1
                and stream.cctx.codec.canonical_name in _COPIED_CODECS[Path(muxer.name).suffix.lower()]
            ):
                output = muxer.add_stream_from_template(stream)
            else:
                layout = _AAC_LAYOUTS.get(stream.cctx.channels, "stereo")
                output = muxer.add_stream("aac", _AAC_SAMPLE_RATE_HZ, layout=layout)
                self._filters[stream.index] = _make_filter_graph(stream, layout, source.speed)
            output.metadata.update({key: stream.metadata[key] for key in {"language", "title"} & set(stream.metadata)})
            output.disposition = stream.disposition
            self._outputs[stream.index] = output
        self._packets = self._shift_packets(demuxer.demux(*streams) if streams else iter(()))
        self._next_packet = next(self._packets, None)

    def write_until(self, output_time_s: float) -> None:
        end_s = output_time_s * self._speed + (_TEMPO_LOOKAHEAD_S if self._speed < 1 else 0)
        while (packet := self._next_packet) is not None and _get_time_s(packet) < end_s:
            index = packet.stream_index
            if index in self._filters:
                self._decode_packet(packet)
            else:
                packet.stream = self._outputs[index]
                self._muxer.mux(packet)
            self._next_packet = next(self._packets, None)
        for index in self._filters:
            self._encode_until(index, output_time_s)

    def finish(self, duration_s: float) -> None:
        self.write_until(duration_s)
        for index, graph in self._filters.items():
            graph.push(None)
            self._encode_until(index, duration_s)
            self._muxer.mux(self._outputs[index].encode())

    def _shift_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yield `packets` with the first output image at time 0."""
        for packet in packets:
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is None or not packet.size:
                continue
            packet.pts = packet.dts = timestamp - round(self._start_s / float(packet.time_base))
            if _get_time_s(packet) + (packet.duration or 0) * float(packet.time_base) > -_PREROLL_S:
                yield packet

    def _decode_packet(self, packet: av.Packet) -> None:
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            return  # aresample fills the gap with silence
        for frame in frames:
            self._filters[packet.stream_index].push(frame)

    def _encode_until(self, index: int, end_s: float) -> None:
        while self._encoded_s[index] < end_s:
            try:
                frame = self._filters[index].pull()
            except av.BlockingIOError, av.EOFError:
                return
            assert isinstance(frame, av.AudioFrame)
            self._encoded_s[index] += frame.samples / frame.sample_rate
            self._muxer.mux(self._outputs[index].encode(frame))


def _get_time_s(packet: av.Packet) -> float:
    return (packet.pts or 0) * float(packet.time_base)


def _make_filter_graph(stream: av.AudioStream, layout: str, speed: float) -> Graph:
    graph = Graph()
    stage_count = ceil(-log2(speed))  # one atempo filter halves the speed at most
    graph.link_nodes(
        graph.add_abuffer(template=stream),
        graph.add("aresample", f"{_AAC_SAMPLE_RATE_HZ}:async=1:first_pts=0"),  # trims or pads to start at time 0
        *(graph.add("atempo", str(speed ** (1 / stage_count))) for _ in range(stage_count)),
        graph.add("aformat", f"sample_fmts=fltp:sample_rates={_AAC_SAMPLE_RATE_HZ}:channel_layouts={layout}"),
        graph.add("abuffersink"),
    ).configure()
    graph.set_audio_frame_size(_AAC_FRAME_SIZE)
    return graph
