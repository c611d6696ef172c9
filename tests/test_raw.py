import json

import faery
import numpy as np
import pytest
from helpers import make_random_events, rows
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.errors import UnjelloError
from unjello.core.events import make_events
from unjello.core.triggers import make_edges
from unjello.drivers.files.raw_decoder import RawDecoder
from unjello.drivers.files.raw_encoder import WRAP_US, encode_evt2
from unjello.drivers.files.raw_header import RawHeader, find_header_length, parse_header
from unjello.drivers.files.recording import open_recording
from unjello.pipeline.info import describe_source

SIZE = (640, 480)
NO_EDGES = make_edges([], [])
HEADERS = [RawHeader("EVT2", SIZE), RawHeader("EVT21", SIZE), RawHeader("EVT21", SIZE, True), RawHeader("EVT3", SIZE)]


def encode_words(header, events, edges=NO_EDGES):
    """Encode from the formats' definitions. Every third EVT3 event is written as a vector."""
    words, high = [], None
    items = sorted(
        [(t, 0, level, channel) for t, level, channel in edges.tolist()]
        + [(t, 1, *rest) for t, *rest in events.tolist()],
        key=lambda item: item[:2],
    )
    for number, (t, is_event, *rest) in enumerate(items):
        if header.encoding == "EVT3":
            words += [0x8000 | t >> 12 & 0xFFF] * (high != t >> 12) + [0x6000 | t & 0xFFF]
            high = t >> 12
            if not is_event:
                words += [0xA000 | rest[1] << 8 | rest[0], 0xE014, 0xF123, 0xF456, 0x7001]  # and a counter, continued
            elif number % 3:
                words += [rest[1], 0x2000 | rest[2] << 11 | rest[0]]
            else:
                mask = 1 << rest[0] % 32
                words += [rest[1], 0x3000 | rest[2] << 11 | rest[0] // 32 * 32]
                words += [0x4000 | mask & 0xFFF, 0x4000 | mask >> 12 & 0xFFF, 0x5000 | mask >> 24]
        else:
            x = rest[0] // 32 * 32 if header.encoding == "EVT21" else rest[0]
            word = rest[2] << 28 | x << 11 | rest[1] if is_event else 0xA << 28 | rest[1] << 8 | rest[0]
            words += [
                (0x8 << 28 | t >> 6 & 0xFFFFFFF, 0),
                (word | (t & 63) << 22, is_event << rest[0] % 32),
                (0xF0000000, 0),
            ]
    if header.encoding == "EVT3":
        return np.array(words, "<u2").tobytes()
    pairs = np.array(words, "<u4").reshape(-1, 2)
    return (pairs[:, 0] if header.encoding == "EVT2" else pairs if header.is_swapped else pairs[:, ::-1]).tobytes()


@given(st.sampled_from(HEADERS), st.integers(0, 2**32), st.integers(1, 999), st.sampled_from([3000, 60_000_000]))
def test_decoder_output_is_independent_of_chunking_and_time_wraps(header, seed, chunk_bytes, duration_us):
    rng, start_us = np.random.default_rng(seed), (1 << 24 if header.encoding == "EVT3" else WRAP_US) - 1000
    events = make_random_events(rng, 300, SIZE, start_us, start_us + duration_us)
    events["t"][0] = start_us
    edges = make_edges(np.sort(rng.integers(start_us, start_us + duration_us, 6)), np.arange(6) % 2, 3)
    data, decoder = encode_words(header, events, edges), RawDecoder(header)
    chunks = [decoder.decode(data[first : first + chunk_bytes]) for first in range(0, len(data), chunk_bytes)]
    assert (rows(chunk[0] for chunk in chunks), rows(chunk[1] for chunk in chunks)) == (events.tolist(), edges.tolist())
    assert not decoder.is_damaged


def test_encode_evt2_is_read_by_faery(tmp_path):
    events = make_random_events(np.random.default_rng(0), 5000, SIZE, 1000, 900_000)
    (tmp_path / "a.raw").write_bytes(HEADERS[0].to_bytes() + encode_evt2(events, make_edges([2000, 2500], [1, 0])))
    with faery.evt.Decoder(tmp_path / "a.raw", None, None) as decoder:
        packets = list(decoder)
    assert rows(packet["events"] for packet in packets if "events" in packet) == events.tolist()
    assert [t for packet in packets if "triggers" in packet for t in packet["triggers"]["t"]] == [2000, 2500]


def test_timestamps_are_monotonic_across_glitches_and_restarts():
    times = [5_000_100, 5_000_097, 5_000_200, 30, 90]
    data = b"".join(encode_words(HEADERS[3], make_events(np.array([t]), 1, 1, 1)) for t in times)
    actual = RawDecoder(HEADERS[3]).decode(data)[0]["t"]
    assert actual[:3].tolist() == [5_000_100, 5_000_100, 5_000_200]
    assert 0 <= actual[3] - actual[2] < 8192
    assert actual[4] - actual[3] == 60


@pytest.mark.parametrize("header", HEADERS)
def test_corrupt_bytes_lose_only_nearby_events(tmp_path, header):
    events = make_random_events(np.random.default_rng(0), 9000, SIZE, 10**6, 2 * 10**6)
    data = bytearray(encode_words(header, events))
    data[20_001:22_001] = np.random.default_rng(1).bytes(2000)
    (tmp_path / "a.raw").write_bytes(header.to_bytes() + data)
    source = open_recording(tmp_path / "a.raw")
    actual = rows(source.read_events())
    assert source.is_damaged
    assert len(actual) > 8400
    assert set(actual) <= set(events.tolist())


def test_flipped_time_bit_and_event_outside_the_sensor_are_contained():
    events = make_random_events(np.random.default_rng(0), 2000, SIZE, 10**6, 2 * 10**6)
    events["x"][7] = 2000
    words, decoder = np.frombuffer(encode_words(HEADERS[3], events), "<u2").copy(), RawDecoder(HEADERS[3])
    words[np.flatnonzero(words >> 12 == 8)[50]] ^= 0x400
    actual = decoder.decode(words.tobytes())[0]
    assert np.abs(actual["t"] - np.delete(events["t"], 7)).max() < 8192
    assert decoder.is_damaged


@given(st.sampled_from(HEADERS), st.lists(st.binary(max_size=600), max_size=4), st.booleans())
def test_arbitrary_bytes_give_sorted_events_inside_the_sensor(header, chunks, has_valid_types):
    decoder = RawDecoder(header)
    # Without the word types that mark data as corrupt, every path of the decoder runs.
    chunks = [bytes(byte & 0x8F for byte in chunk) if has_valid_types else chunk for chunk in chunks]
    actual = rows(decoder.decode(chunk)[0] for chunk in chunks)
    assert all(x < SIZE[0] and y < SIZE[1] for _, x, y, _ in actual)
    assert [row[0] for row in actual] == sorted(row[0] for row in actual)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["evt", "format", "geometry", "system_ID", "plugin_name"]),
            st.text("EVT321.x;=0948widthheg ", max_size=30),
        )
    )
)
def test_arbitrary_header_is_parsed_or_refused(fields):
    text = "".join(f"% {key} {value}\n" for key, value in fields).encode()
    try:
        assert max(parse_header(text[: find_header_length(text)], "it").size) <= 2048
    except UnjelloError as error:
        assert "it" in str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("% system_ID 49\r\n", RawHeader("EVT3", (1280, 720))),
        ("% plugin_name hal_plugin_gen31_fx3\n% evt 2.0\n", RawHeader("EVT2", SIZE)),
        ("% format EVT21;height=320;width=320\n% system_ID 64\n", RawHeader("EVT21", (320, 320))),
        ("% evt 2.1\n% system_ID 49\n", RawHeader("EVT21", (1280, 720), is_swapped=True)),
    ],
)
def test_legacy_headers_give_encoding_and_size(text, expected):
    assert parse_header(text.encode(), "it") == expected


def test_seek_accounts_for_time_wraps(tmp_path):
    events = make_random_events(np.random.default_rng(0), 90_000, SIZE, 0, 70 * 10**6)
    (tmp_path / "a.raw").write_bytes(HEADERS[3].to_bytes() + encode_words(HEADERS[3], events))
    actual = rows(open_recording(tmp_path / "a.raw").read_events(60e6))
    assert 30e6 < actual[0][0] <= 60e6
    assert actual == events[-len(actual) :].tolist()


@pytest.mark.parametrize("name", ["evt3_triggers.raw", "gen3_evt2_no_geometry.raw"])
def test_real_files_match_known_counts_and_faery(real_recordings, name):
    expected, source = (
        json.loads((real_recordings / "expected.json").read_text())[name],
        open_recording(real_recordings / name),
    )
    assert describe_source(source).items() >= (expected | {"damaged": False}).items()
    with faery.evt.Decoder(real_recordings / name, tuple(expected["event_size"]), None) as decoder:
        assert rows(source.read_events()) == rows(packet["events"] for packet in decoder if "events" in packet)
