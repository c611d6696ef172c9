import contextlib

import cv2
import faery
import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import make_random_events, rows
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.errors import UnjelloError
from unjello.drivers.files.recording import open_recording

SIZE = (64, 48)
EPOCH_US = 1_798_000_000_000_000
EVENTS = make_random_events(np.random.default_rng(0), 2000, SIZE, 1_000_000, 1_400_000)
PROPHESEE_DTYPE = {"names": ["x", "y", "p", "t"], "formats": ["<u2", "<u2", "<i2", "<i8"], "offsets": [0, 2, 4, 8]}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("unjello.drivers.files.dat.CHUNK_EVENTS", 300)
    monkeypatch.setattr("unjello.drivers.files.hdf5.CHUNK_EVENTS", 300)
    monkeypatch.setattr("unjello.drivers.files.text_events._CHUNK_BYTES", 3001)


def write_dat(path, t_us, data, record_type=0x0C):
    header = b"% Data file containing events.\n% Version 2\n% Height 48\n% Width 64\n" + bytes([record_type, 8])
    path.write_bytes(header + np.column_stack([t_us, data]).astype("<u4").tobytes())


def write_frames(directory, timestamps):
    (directory / "images").mkdir()
    for n in range(len(timestamps)):
        cv2.imwrite(str(directory / f"images/{n}.png"), np.zeros(SIZE[::-1], np.uint8))
    (directory / "images/timestamps.txt").write_text("\n".join(map(str, timestamps)))


def assert_events_and_seek(source, expected=EVENTS):
    assert rows(source.read_events()) == expected.tolist()
    later = expected[expected["t"] >= expected["t"][1500]].tolist()
    actual = rows(source.read_events(later[0][0]))
    assert actual[-len(later) :] == later
    assert len(actual) < 1000
    assert not source.is_damaged


def test_dat_file_is_read_across_a_time_wrap_with_its_triggers(tmp_path):
    events, offset_us = EVENTS.copy(), 2**32 - 1_200_000
    events["t"] += offset_us
    x, y, on = (events[name].astype(np.int64) for name in ("x", "y", "on"))
    write_dat(tmp_path / "a_cd.dat", events["t"], x | y << 14 | on << 28)
    write_dat(tmp_path / "a_trigger.dat", offset_us + np.array([1_100_000, 1_300_000]), [1 | 6 << 26, 6 << 26], 0x0E)
    for path in (tmp_path, tmp_path / "a_cd.dat"):
        source = open_recording(path)
        assert_events_and_seek(source, events)
        assert source.read_trigger_edges().tolist() == [(offset_us + 1_100_000, 1, 6), (offset_us + 1_300_000, 0, 6)]
    with pytest.raises(UnjelloError, match="type 14, not CD events"):
        open_recording(tmp_path / "a_trigger.dat")


def test_dat_file_written_by_faery_is_read(tmp_path):
    packed = np.empty(len(EVENTS), faery.EVENTS_DTYPE)
    for name in ("t", "x", "y", "on"):
        packed[name] = EVENTS[name]
    faery.events_stream_from_array(packed, SIZE).to_file(tmp_path / "a.dat", zero_t0=False)
    assert_events_and_seek(open_recording(tmp_path / "a.dat"))
    assert open_recording(tmp_path / "a.dat").event_size == SIZE


def test_prophesee_hdf5_gives_events_triggers_and_size(tmp_path):
    table = np.zeros(len(EVENTS), PROPHESEE_DTYPE)
    table["t"], table["x"], table["y"], table["p"] = (EVENTS[name] for name in ("t", "x", "y", "on"))
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["CD/events"], file.attrs["geometry"] = table, "1280x720"
        file["EXT_TRIGGER/events"] = np.array([(1, 5, 0), (0, 9, 0)], [("p", "<i2"), ("t", "<i8"), ("id", "<i2")])
    source = open_recording(tmp_path / "a.hdf5")
    assert_events_and_seek(source)
    assert (source.event_size, source.read_trigger_edges().tolist()) == ((1280, 720), [(5, 1, 0), (9, 0, 0)])


def test_ecf_codec_is_named(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("CD/events", (9,), PROPHESEE_DTYPE, compression=0x8ECF, allow_unknown_filter=True)
    with pytest.raises(UnjelloError, match="ECF codec"):
        open_recording(tmp_path / "a.hdf5")


@pytest.mark.parametrize(
    ("extras", "size"), [({"t_offset": 0}, (640, 480)), ({"events/width": 70, "events/height": 50}, (70, 50))]
)
def test_dsec_and_etram_columns_are_read(tmp_path, extras, size):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(extras)
        for name, field in zip("txyp", ("t", "x", "y", "on"), strict=True):
            file.create_dataset(f"events/{name}", data=EVENTS[field], **hdf5plugin.Blosc("zstd"))
    source = open_recording(tmp_path / "a.h5")
    assert_events_and_seek(source)
    assert source.event_size == size


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{s:.6f} {x} {y} {p}\n"),
        ("64 48\n", "{s:.9f} {x} {y} {sign}\r\n"),
        ("%geometry:64,48\n", "{x},{y},{p},{us}\n"),
        ("\ufeffPolarity;Y;X;Time (ns)\n", '"{p}";{y};{x};{us}000\n\n'),
        ("# t x y p\n", "{us}\t{x}\t{y}\t{p}\r"),
    ],
)
def test_text_events_are_independent_of_formatting(tmp_path, header, line):
    lines = (line.format(s=t / 1e6, us=t, x=x, y=y, p=p, sign=2 * p - 1) for t, x, y, p in EVENTS.tolist())
    (tmp_path / "a.txt").write_bytes((header + "".join(lines)).encode())
    source = open_recording(tmp_path / "a.txt")
    assert_events_and_seek(source)
    assert source.event_size == (SIZE if "48" in header else (128, 128))


@pytest.mark.parametrize("invalid_index", [0, 2])
def test_text_row_with_an_invalid_cell_is_skipped_as_damage(tmp_path, invalid_index):
    (tmp_path / "a.txt").write_text("".join(f"{'n/a' if n == invalid_index else 100 * n} 5 6 1\n" for n in range(4)))
    source = open_recording(tmp_path / "a.txt")
    assert rows(source.read_events()) == [(100 * n, 5, 6, 1) for n in range(4) if n != invalid_index]
    assert source.is_damaged


@given(st.text("0123456789 .,;e-#\ntxyp", max_size=90))
def test_arbitrary_text_gives_valid_events_or_an_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz-events.txt"
    path.write_text("1 2 3 1\n" * (len(text) % 3) + text)
    with contextlib.suppress(UnjelloError):
        source = open_recording(path)
        assert all(x < source.event_size[0] and y < source.event_size[1] for _, x, y, _ in rows(source.read_events()))


@pytest.mark.parametrize("origin_us", [0, EPOCH_US])
@pytest.mark.parametrize("frame_scale", [1e-6, 1, 1000])
@pytest.mark.parametrize("event_scale", [1e-6, 1e-3, 1, 1000])
def test_event_time_unit_is_resolved_by_overlap_with_the_frames(tmp_path, origin_us, frame_scale, event_scale):
    timestamps_us, t_us = origin_us + 1_020_000 + 40_000 * np.arange(9), origin_us + EVENTS["t"]
    write_frames(tmp_path, timestamps_us * frame_scale)
    np.savez(tmp_path / "events.npz", t=t_us * event_scale, x=EVENTS["x"], y=EVENTS["y"], p=EVENTS["on"])
    source = open_recording(tmp_path)
    assert source.read_timestamps_us().tolist() == timestamps_us.tolist()
    assert [row[0] for row in rows(source.read_events())] == t_us.tolist()


def test_event_times_that_fit_the_frames_in_no_unit_are_refused(tmp_path):
    write_frames(tmp_path, 10**12 + 40_000 * np.arange(9))
    np.savez(tmp_path / "events.npz", t=EVENTS["t"] * 25_000, x=EVENTS["x"], y=EVENTS["y"], p=EVENTS["on"])
    with pytest.raises(UnjelloError, match="time unit"):
        open_recording(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "description"),
    [
        ("a.aedat4", b"", "is empty"),
        ("a.aedat4", b"#!AER-DAT2.0\r\n", "older than version 4"),
        ("a.raw", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.raw", b"\x00\x01", "not a Prophesee event file"),
        ("a.h5", b"\x89HDF\r\n\x1a\n", "HDF5 file that is damaged"),
        ("a.zip", b"PK\x03\x04", "an archive"),
        ("a.png", b"\x89PNG", "a single image"),
        ("a.wav", b"RIFF", "type audio"),
        ("a.txt", b"hello", "text file without events"),
        ("rig.toml", b"readout_ms = 9", "calibration"),
        ("a.mp4", b"hello", "not a video"),
    ],
)
def test_other_files_are_refused_by_what_they_are(run_cli, tmp_path, name, content, description):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "other.mkv").touch()  # ambiguous neighbors must not hide the cause
    (tmp_path / "other.avi").touch()
    assert description in run_cli("info", tmp_path / name)


def test_directory_with_an_unsupported_event_file_does_not_open_as_frames_only(tmp_path):
    write_frames(tmp_path, 40_000 * np.arange(3))
    np.save(tmp_path / "events.npy", EVENTS)
    with pytest.raises(UnjelloError, match="NumPy array"):
        open_recording(tmp_path)
