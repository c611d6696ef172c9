import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from math import inf

import cv2
import numpy as np
import pytest
from bags import EPOCH_US, get_timestamp_us, make_event_message, make_image_message, write_bag
from helpers import make_random_events
from hypothesis import given, settings
from hypothesis import strategies as st
from rosbags import rosbag1
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.imu import make_imu_samples
from unjello.core.memory_source import MemorySource
from unjello.drivers.ros import messages
from unjello.drivers.ros.bag_files import find_bag_files, is_bag
from unjello.drivers.ros.bag_source import BagSource
from unjello.drivers.ros.bag_writer import BagWriter
from unjello.drivers.ros.event_decoder import EventDecoder
from unjello.drivers.ros.images import decode_image
from unjello.drivers.ros.topics import AmbiguousTopicError

SIZE = 64, 48
SUFFIXES = ".bag", ".mcap", ".db3"
ENCODINGS = "evt3", "mono", "libcaer", "libcaer_cmp", *messages.EVENT_ARRAY_TYPES
SENSOR_OFFSET_US = EPOCH_US - (1 << 24) + 300_000  # EVT3 time wraps 0.3 s into the bag
INTRINSICS = CameraIntrinsics(SIZE, (50.0, 51.0), (31.0, 24.0), "radtan", (-0.2, 0.05, 0.0, 0.001, 0.0))
EVENTS = make_random_events(np.random.default_rng(0), 2000, SIZE, EPOCH_US, EPOCH_US + 1_000_000)
IMAGES = np.random.default_rng(1).integers(256, size=(20, 48, 64, 3), dtype=np.uint8)
FRAME_TIMES_US = (EPOCH_US + 50_000 * np.arange(20)).tolist()
IMU_SAMPLES = make_imu_samples(FRAME_TIMES_US, *np.random.default_rng(2).normal(size=(2, 20, 3)))


def list_event_entries(encoding="evt3", topic="/dvs/events"):
    packets = np.array_split(EVENTS, 50)
    return [(topic, make_event_message(encoding, p, SIZE, seq, SENSOR_OFFSET_US)) for seq, p in enumerate(packets)]


def list_image_entries(topic="/cam/image_raw"):
    return [(topic, make_image_message(t_us, image)) for t_us, image in zip(FRAME_TIMES_US, IMAGES, strict=True)]


def list_entries(encoding="evt3"):
    info = messages.encode_camera_info(messages.make_header(EPOCH_US, "optical"), SIZE, INTRINSICS)
    imu_entries = [("/dvs/imu", messages.encode_imu(sample, "imu")) for sample in IMU_SAMPLES]
    return [("/cam/camera_info", info), *list_event_entries(encoding), *list_image_entries(), *imu_entries]


def read_all_events(source, start_us=-inf):
    return [row for packet in source.read_events(start_us) for row in packet.tolist()]


def read_raw_messages(path):
    with AnyReader([path]) as reader:
        return [(connection.topic, log_time_ns, data) for connection, log_time_ns, data in reader.messages()]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_bag_yields_exact_events_frames_imu_and_intrinsics(tmp_path, encoding, suffix):
    source = BagSource(write_bag(tmp_path / f"run 1{suffix}", list_entries(encoding)))
    assert read_all_events(source) == EVENTS.tolist()
    frames = list(source.read_frames())
    assert [frame.stamp_us for frame in frames] == source.read_timestamps_us().tolist() == FRAME_TIMES_US
    assert np.array_equal([frame.image for frame in frames], IMAGES)
    assert np.array_equal(np.concatenate(list(source.read_imu())), IMU_SAMPLES)
    assert (source.event_size, source.frame_intrinsics, source.is_damaged, source.notes) == (
        SIZE,
        INTRINSICS,
        False,
        [],
    )


@pytest.mark.parametrize(
    ("name", "compression"),
    [("a.bag", "BZ2"), ("a.bag", "LZ4"), ("a.mcap", "STORAGE"), ("a.mcap", "FILE"), ("a.db3", "MESSAGE")],
)
def test_compressed_bag_equals_uncompressed_bag(tmp_path, name, compression):
    source = BagSource(write_bag(tmp_path / name, list_entries(), compression=compression))
    assert read_all_events(source) == EVENTS.tolist()
    assert len(list(source.read_frames())) == 20 and not source.is_damaged


def test_split_bag_opens_by_directory_metadata_or_file_and_reports_missing_file(tmp_path):
    entries = sorted(list_entries(), key=lambda entry: get_timestamp_us(entry[1]))
    directory = tmp_path / "50% #1?"
    directory.mkdir()
    for index, part in ((9, entries[:40]), (10, entries[40:])):
        shutil.move(write_bag(tmp_path / f"{index}.db3", part) / f"{index}.db3", directory / f"run_{index}.db3")
    source = BagSource(directory)
    assert read_all_events(source) == EVENTS.tolist() and not source.is_damaged
    assert len(list(BagSource(directory / "run_10.db3").read_frames())) < 20
    (directory / "other_0.db3").touch()
    assert not is_bag(directory) and not is_bag(tmp_path)
    (directory / "other_0.db3").unlink()
    (directory / "metadata.yaml").write_text(
        "rosbag2_bagfile_information: {relative_file_paths: [run_9.db3, run_10.db3, run_11.db3]}"
    )
    assert BagSource(directory / "metadata.yaml").notes == ["run_11.db3 is missing from 50% #1?."]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("log_delay_us", [2000, 10**12, -(10**12)])
def test_seek_starts_shortly_before_requested_time_with_same_timestamps(tmp_path, suffix, log_delay_us):
    source = BagSource(write_bag(tmp_path / f"a{suffix}", list_entries(), log_delay_us))
    for start_us in (EPOCH_US, EPOCH_US + 333_333, EPOCH_US + 700_000, inf):
        clamped_us = min(start_us, FRAME_TIMES_US[-1])
        events = read_all_events(source, start_us)
        assert events == EVENTS[-len(events) :].tolist()
        assert clamped_us - 500_000 < events[0][0] <= max(clamped_us, EVENTS["t"][0])
        assert clamped_us - 300_000 < next(source.read_frames(start_us)).stamp_us <= clamped_us
    assert source.get_frame_span_us() == (FRAME_TIMES_US[0], FRAME_TIMES_US[-1])


@pytest.mark.parametrize("encoding", ["evt3", "mono"])
def test_sensor_time_follows_ros_time_through_jitter_drift_and_restart(tmp_path, encoding):
    rng = np.random.default_rng(4)
    events = make_random_events(rng, 3000, SIZE, EPOCH_US, EPOCH_US + 1)
    events["t"] += np.arange(3000) * 13_700
    entries = []
    for seq, packet in enumerate(np.array_split(events, 1500)):
        elapsed_us = int(packet["t"][0]) - EPOCH_US
        offset_us = EPOCH_US - 10**6 + elapsed_us // 10_000 + 5_000_000 * (elapsed_us > 35_000_000)  # 100 ppm
        latency_us = int(rng.exponential(1000))
        entries.append(("/events", make_event_message(encoding, packet, SIZE, seq, offset_us, latency_us)))
    source = BagSource(write_bag(tmp_path / "a.bag", entries))
    errors_us = np.array(read_all_events(source))[:, 0] - events["t"]
    assert np.abs(errors_us).max() < 600
    assert np.percentile(np.abs(np.diff(errors_us)), 99) < 20


def test_triggers_come_from_evt3_words_or_trigger_topic(tmp_path):
    edges = [(int(EVENTS["t"][5]), 1), (int(EVENTS["t"][9]), 0)]
    message = make_event_message("evt3", EVENTS[:20], SIZE, 0, SENSOR_OFFSET_US, edges=edges)
    source = BagSource(write_bag(tmp_path / "a.mcap", [("/dvs/events", message)]))
    assert source.read_trigger_edges()[["t", "level"]].tolist() == edges
    entries = [*list_event_entries("mono"), *list_event_entries("trigger", "/dvs/trigger")]
    source = BagSource(write_bag(tmp_path / "b.mcap", entries))
    assert source.read_trigger_edges()[["t", "level"]].tolist() == EVENTS[["t", "on"]].tolist()


def test_lost_event_messages_are_reported_as_gap(tmp_path):
    entries = list_event_entries()
    source = BagSource(write_bag(tmp_path / "a.mcap", entries[:10] + entries[20:]))
    assert read_all_events(source) == EVENTS[:400].tolist() + EVENTS[800:].tolist()
    assert source.get_event_gaps_us() == [(EVENTS["t"][399], EVENTS["t"][800])]
    assert "were lost" in source.notes[0]


def test_raw_image_encodings_decode_to_gray_or_bgr():
    bgr = np.empty((8, 10, 3), np.uint8)
    bgr[:] = 40, 120, 200

    def decode(encoding, pixels, **fields):
        return decode_image(make_image_message(0, pixels, encoding=encoding, **fields))

    assert np.array_equal(decode("rgb8", bgr[..., ::-1]), bgr)
    assert np.array_equal(decode("rgba8", cv2.cvtColor(bgr, cv2.COLOR_BGR2RGBA)), bgr)
    assert np.array_equal(decode("8UC1", IMAGES[0, ..., 0], width=60), IMAGES[0, :, :60, 0])  # padded rows
    deep = IMAGES[0].astype(np.uint16) * 16
    assert np.array_equal(decode("bgr16", deep.byteswap(), is_bigendian=1), deep)
    for order in ("rggb", "bggr", "gbrg", "grbg"):
        tile = np.array([bgr[0, 0, "bgr".index(color)] for color in order]).reshape(2, 2)
        assert np.array_equal(decode(f"bayer_{order}8", np.tile(tile, (4, 5))), bgr)
    for encoding, code in (("yuv422", cv2.COLOR_BGR2YUV_UYVY), ("yuv422_yuy2", cv2.COLOR_BGR2YUV_YUY2)):
        assert np.abs(decode(encoding, cv2.cvtColor(bgr, code)).astype(int) - bgr).max() <= 2


@pytest.mark.parametrize(
    ("description", "step"), [("png", 1), ("rgb8; png compressed bgr8", 1), ("rgb8; png compressed rgb8", -1)]
)
def test_compressed_image_decodes_to_bgr(tmp_path, description, step):
    data = cv2.imencode(".png", IMAGES[0, ..., ::step])[1].ravel()
    header = messages.make_header(EPOCH_US, "")
    message = messages.make_message(messages.COMPRESSED_IMAGE, header=header, format=description, data=data)
    source = BagSource(write_bag(tmp_path / "a.bag", [("/cam/image_raw/compressed", message)]))
    assert np.array_equal(next(source.read_frames()).image, IMAGES[0]) and not source.has_events


def test_sixteen_bit_frames_share_one_bit_depth_after_dark_start(tmp_path):
    images = [np.full((8, 8), 100 if index < 10 else 4000, np.uint16) for index in range(20)]
    entries = [("/image", make_image_message(*pair)) for pair in zip(FRAME_TIMES_US, images, strict=True)]
    assert {frame.bits for frame in BagSource(write_bag(tmp_path / "a.mcap", entries)).read_frames()} == {12}


def test_camera_info_region_and_binning_are_applied():
    message = messages.encode_camera_info(messages.make_header(0, ""), SIZE, INTRINSICS)
    message.binning_x = message.binning_y = 2
    message.roi = replace(message.roi, x_offset=11, y_offset=4, width=40, height=20)
    expected = replace(INTRINSICS, size=(20, 10), focal_length_px=(25.0, 25.5), principal_point_px=(10.0, 10.0))
    assert messages.decode_camera_info(message, (20, 10)) == expected
    with pytest.raises(UnjelloError, match="20x10 images, not 64x48"):
        messages.decode_camera_info(message, SIZE)
    assert messages.decode_camera_info(messages.encode_camera_info(message.header, SIZE, None), SIZE) is None


def test_unknown_encodings_are_rejected_by_name(tmp_path):
    with pytest.raises(UnjelloError, match=r"/dvs/events.*'evt21' is not supported"):
        BagSource(write_bag(tmp_path / "a.mcap", list_event_entries("evt21")))
    with pytest.raises(UnjelloError, match=r"/image.*'nv24' is not supported"):
        BagSource(
            write_bag(tmp_path / "b.mcap", [("/image", make_image_message(EPOCH_US, IMAGES[0], encoding="nv24"))])
        )


def test_several_topics_are_listed_until_camera_selects_one(tmp_path):
    depth = make_image_message(EPOCH_US, np.zeros((8, 8), np.uint16), encoding="16UC1")
    entries = [*list_entries(), *list_image_entries("/dvs/image_raw"), ("/cam/depth/image_raw", depth)]
    path = write_bag(tmp_path / "a.mcap", [*entries, *list_event_entries("mono", "/dvs/events_raw")])
    with pytest.raises(AmbiguousTopicError, match="several event topics") as error:
        BagSource(path)
    assert error.value.topics == ["/dvs/events", "/dvs/events_raw"]
    with pytest.raises(AmbiguousTopicError, match="`camera=/dvs/events,/cam/image_raw`") as error:
        BagSource(path, "/dvs/events")
    assert error.value.topics == ["/cam/image_raw", "/dvs/image_raw"]
    topics = BagSource(path, "dvs/events, cam").topics
    assert (topics.events.name, topics.images.name) == ("/dvs/events", "/cam/image_raw")
    assert BagSource(path, "/dvs/events,/dvs/image_raw").frame_intrinsics is None
    with pytest.raises(UnjelloError, match=r"`camera=/lidar`.*/dvs/imu"):
        BagSource(path, "/lidar")


@pytest.mark.parametrize("damage", ["truncated", "corrupt", "both"])
@pytest.mark.parametrize(
    ("name", "compression"),
    [("a.bag", None), ("a.bag", "LZ4"), ("a.mcap", None), ("a.mcap", "STORAGE"), ("a.db3", None)],
)
def test_damaged_bag_yields_surviving_data_and_reports_damage(tmp_path, name, compression, damage):
    path = write_bag(tmp_path / name, list_entries("libcaer"), compression=compression)
    (file,) = find_bag_files(path)
    data = bytearray(file.read_bytes())
    if damage != "truncated":
        data[len(data) * 2 // 5 : len(data) * 2 // 5 + 25_000] = b"\xff" * 25_000
    file.write_bytes(data if damage == "corrupt" else data[: len(data) * 17 // 20])
    source = BagSource(path)
    events, timestamps_us = read_all_events(source), [frame.stamp_us for frame in source.read_frames()]
    assert source.is_damaged and source.notes
    assert events == sorted(events, key=lambda row: row[0]) and len(set(events) & set(EVENTS.tolist())) >= 1000
    assert 10 <= len(timestamps_us) < 20 and timestamps_us[-1] >= FRAME_TIMES_US[14]
    assert next(source.read_frames(FRAME_TIMES_US[14])).stamp_us <= FRAME_TIMES_US[14]


def test_unfinished_ros1_chunk_is_recovered(tmp_path):
    data = write_bag(tmp_path / "a.bag", list_event_entries("mono")[:10]).read_bytes()
    length_offset = data.index(b"size=") + 9
    (tmp_path / "a.bag.active").write_bytes(data[:length_offset] + bytes(4) + data[length_offset + 4 : 8000])
    source = BagSource(tmp_path / "a.bag.active")
    events = read_all_events(source)
    assert len(events) >= 200 and events == EVENTS[: len(events)].tolist() and source.is_damaged


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("content", [b"", b"not a bag\n" * 100], ids=["empty", "text"])
def test_file_that_is_not_a_bag_is_rejected(tmp_path, suffix, content):
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(UnjelloError, match="not a ROS bag"):
        BagSource(tmp_path / f"a{suffix}")


@settings(max_examples=150)
@given(st.sampled_from(ENCODINGS), st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_corrupt_event_message_raises_or_yields_events_inside_sensor(encoding, offset, junk):
    message = make_event_message(encoding, EVENTS[:20], SIZE)
    data = bytearray(messages.serialize(message))
    data[offset : offset + len(junk)] = junk
    try:
        decoded = EventDecoder(message.__msgtype__).decode(bytes(data))
    except (UnjelloError, *messages.DECODE_ERRORS):
        return
    events = decoded.events
    assert (events["x"] < decoded.size[0]).all() and (events["y"] < decoded.size[1]).all()
    assert (events["t"][1:] >= events["t"][:-1]).all()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_written_bag_has_corrected_topics_and_unchanged_source_topics(tmp_path, suffix):
    entries = list_entries("dvs_msgs/msg/EventArray")
    source = BagSource(write_bag(tmp_path / f"a{suffix}", entries))
    with BagWriter(tmp_path / "out.mcap", source) as writer:
        for frame in source.read_frames():
            corrected = Frame(255 - frame.image, frame.stamp_us + 7)
            writer.write_frame(corrected, source.frame_intrinsics, frame.image[..., 0] > 128)
    written = read_raw_messages(tmp_path / "out.mcap")
    expected = [(topic, (get_timestamp_us(m) + 2000) * 1000, bytes(messages.serialize(m))) for topic, m in entries]
    assert sorted(row for row in written if not row[0].startswith("/unjello/")) == sorted(expected)
    output = BagSource(tmp_path / "out.mcap", "/unjello/image")
    assert output.frame_intrinsics == INTRINSICS
    assert output.read_timestamps_us().tolist() == [t_us + 7 for t_us in FRAME_TIMES_US]
    assert np.array_equal([frame.image for frame in output.read_frames()], 255 - IMAGES)
    mask = messages.deserialize(messages.IMAGE, next(data for topic, _, data in written if topic == "/unjello/mask"))
    assert mask.header.frame_id == "optical" and np.array_equal(decode_image(mask), 255 * (IMAGES[0, ..., 0] > 128))


def test_written_bag_from_other_source_has_imu_and_appears_only_on_success(tmp_path):
    source, frame = MemorySource([], [], SIZE), Frame(IMAGES[0, ..., 0].astype(np.uint16) * 257, EPOCH_US)
    with pytest.raises(KeyboardInterrupt), BagWriter(tmp_path / "out.mcap", source):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with BagWriter(tmp_path / "out.mcap", source) as writer:
        writer.write_frame(frame, None)
        writer.write_imu(IMU_SAMPLES)
    output = BagSource(tmp_path / "out.mcap")
    assert np.array_equal(next(output.read_frames()).image, frame.image) and output.frame_intrinsics is None
    assert np.array_equal(next(output.read_imu()), IMU_SAMPLES)


def test_partial_export_copies_only_nearby_and_latched_messages(tmp_path):
    message = messages.make_message("std_msgs/msg/String", data="static")
    with rosbag1.Writer(tmp_path / "a.bag") as writer:
        store = messages.get_types()
        latched = writer.add_connection("/description", message.__msgtype__, typestore=store, latching=1)
        writer.write(latched, 10**9, store.serialize_ros1(message, message.__msgtype__))
        images = writer.add_connection("/image", messages.IMAGE, typestore=get_typestore(Stores.ROS1_NOETIC))
        for second in range(1, 11):  # the headers are empty, so the log times stand in for them
            data = messages.serialize(make_image_message(0, IMAGES[0]))
            writer.write(images, second * 10**9, store.cdr_to_ros1(data, messages.IMAGE))
    source = BagSource(tmp_path / "a.bag")
    assert source.read_timestamps_us().tolist() == [second * 10**6 for second in range(1, 11)]
    with BagWriter(tmp_path / "out.mcap", source, 5e6, 6e6):
        pass
    written = [(topic, log_time_ns / 1e9) for topic, log_time_ns, _ in read_raw_messages(tmp_path / "out.mcap")]
    assert written == [("/description", 4.5), ("/image", 5), ("/image", 6)]


def test_messages_in_sqlite_write_ahead_log_are_read_without_changing_bag(tmp_path):
    (file,) = find_bag_files(write_bag(tmp_path / "a.db3", list_image_entries()))
    with closing(sqlite3.connect(file, autocommit=True)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "INSERT INTO messages (topic_id, timestamp, data) SELECT topic_id, timestamp, data FROM messages"
        )
        crashed = shutil.copytree(file.parent, tmp_path / "crashed")
    contents = {path: path.read_bytes() for path in crashed.iterdir()}
    assert len(BagSource(crashed).read_timestamps_us()) == 40
    assert contents == {path: path.read_bytes() for path in crashed.iterdir()}
