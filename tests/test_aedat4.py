import json
import struct
import tracemalloc

import dv_processing as dv
import lz4.frame
import numpy as np
import pytest
from helpers import make_random_events
from hypothesis import given
from hypothesis import strategies as st

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.core.imu import make_imu_samples
from unjello.drivers.files.aedat4_writer import write_aedat4
from unjello.drivers.files.lz4_batch import PADDING_BYTES, Lz4BatchDecoder
from unjello.drivers.files.recording import open_recording
from unjello.pipeline.info import describe_source

SIZE = (40, 30)


@pytest.fixture(autouse=True)
def skip_agreement(monkeypatch):
    """Searching for the view of random frames is slow, and these tests need only `describe_source`'s counts."""
    monkeypatch.setattr("unjello.pipeline.info.measure_best_agreement", lambda *_: None)


def write_with_dv(path, compression="LZ4", packet_count=20):
    """Return the event count."""
    config = dv.io.MonoCameraWriter.Config("test", getattr(dv.CompressionType, compression))
    config.addEventStream(SIZE)
    config.addFrameStream(SIZE)
    config.addTriggerStream()
    writer, rng = dv.io.MonoCameraWriter(str(path), config), np.random.default_rng(0)
    writer.setPackagingCount(1)
    for n in range(packet_count):
        store = dv.EventStore()
        for t, x, y, on in make_random_events(rng, 200, SIZE, n * 1000, n * 1000 + 999).tolist():
            store.push_back(t, x, y, bool(on))
        writer.writeEvents(store)
        writer.writeFrame(dv.Frame(n * 1000, rng.integers(256, size=SIZE[::-1], dtype=np.uint8)))
    for t, kind in enumerate(("EXTERNAL_SIGNAL_RISING_EDGE", "EXTERNAL_SIGNAL_FALLING_EDGE", "APS_FRAME_START")):
        writer.writeTrigger(dv.Trigger(t, getattr(dv.TriggerType, kind)))
    return packet_count * 200


@pytest.mark.parametrize("compression", ["NONE", "LZ4", "LZ4_HIGH", "ZSTD", "ZSTD_HIGH"])
def test_every_compression_is_read_and_survives_corruption(tmp_path, compression):
    path = tmp_path / "a.aedat4"
    count = write_with_dv(path, compression)
    info = describe_source(open_recording(path))
    assert (info["events"], info["frames"], info["trigger_edges"], info["damaged"]) == (count, 20, 2, False)
    data, middle = path.read_bytes(), path.stat().st_size // 2
    path.write_bytes(data[:middle] + np.random.default_rng(0).bytes(5000) + data[middle + 5000 :])
    info = describe_source(open_recording(path))
    assert info["damaged"]
    assert count * 0.75 <= info["events"] < count


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_frames_and_events_round_trip(tmp_path, channels, dtype):
    rng = np.random.default_rng(0)
    image = rng.integers(np.iinfo(dtype).max + 1, size=(30, 40, *channels), dtype=dtype)
    events = make_random_events(rng, 1000, SIZE, 5000, 9000)
    write_aedat4(tmp_path / "a.aedat4", SIZE, SIZE, [events, Frame(image, 6000, 750)])
    source = open_recording(tmp_path / "a.aedat4")
    (frame,) = source.read_frames()
    assert (frame.stamp_us, frame.exposure_us, frame.white_level) == (6000, 750, np.iinfo(dtype).max)
    np.testing.assert_array_equal(frame.image, image[..., :3] if channels else image)
    assert np.concatenate(list(source.read_events())).tolist() == events.tolist()


def test_twelve_bit_frames_in_uint16_use_a_twelve_bit_white_level(tmp_path):
    write_aedat4(tmp_path / "a.aedat4", SIZE, SIZE, [Frame(np.full((30, 40), 4000, np.uint16), 0)])
    (frame,) = open_recording(tmp_path / "a.aedat4").read_frames()
    assert frame.grey.max() == 249


def test_event_outside_the_sensor_is_dropped(tmp_path):
    events = make_random_events(np.random.default_rng(0), 100, SIZE, 0, 1000)
    events["x"][50] = 9000
    write_aedat4(tmp_path / "a.aedat4", SIZE, SIZE, [events])
    info = describe_source(open_recording(tmp_path / "a.aedat4"))
    assert (info["events"], info["damaged"]) == (99, True)


def test_timestamp_outlier_is_dropped(tmp_path):
    path = tmp_path / "a.aedat4"
    count = write_with_dv(path, "NONE")
    event = next(open_recording(path).read_events())[300:301]
    outlier = (int(event["t"][0]) + 5_000_000).to_bytes(8, "little") + event.tobytes()[8:12]
    path.write_bytes(path.read_bytes().replace(event.tobytes()[:12], outlier))
    info = describe_source(open_recording(path))
    assert (info["events"], info["damaged"]) == (count - 1, True)


@pytest.fixture(scope="module", params=["NONE", "LZ4", "ZSTD"])
def intact_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "a.aedat4"
    write_with_dv(path, request.param, packet_count=4)
    return path


@given(st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=9)), max_size=6), st.floats(0.2, 1.5))
def test_arbitrary_corruption_gives_valid_events_or_an_error(intact_file, edits, kept_fraction):
    data = bytearray(intact_file.read_bytes())
    for position, corrupt_bytes in edits:
        data[int(position * len(data)) : int(position * len(data)) + len(corrupt_bytes)] = corrupt_bytes
    path = intact_file.with_name("damaged.aedat4")
    path.write_bytes(data[: int(kept_fraction * len(data))])
    try:
        source = open_recording(path)
        list(source.read_frames()), source.read_trigger_edges()
    except UnjelloError:
        return
    for packet in source.read_events():
        assert packet["x"].max() < source.event_size[0]
        assert packet["y"].max() < source.event_size[1]
        assert (np.diff(packet["t"]) >= 0).all()


def test_two_camera_file_reports_its_selection_and_accepts_camera(tmp_path):
    configs = [dv.io.MonoCameraWriter.Config(name) for name in ("DAVIS_left", "DAVIS_right")]
    for config in configs:
        config.addEventStream(SIZE)
        config.addFrameStream(SIZE)
    writer = dv.io.StereoCameraWriter(str(tmp_path / "a.aedat4"), *configs)
    for gray, side in enumerate(("left", "right")):
        store = dv.EventStore()
        store.push_back(500, gray, 0, True)
        getattr(writer, side).writeEvents(store)
        getattr(writer, side).writeFrame(dv.Frame(400, np.full(SIZE[::-1], gray, np.uint8)))
    del writer
    for camera, expected in ((None, 0), ("RIGHT", 1)):
        source = open_recording(tmp_path / "a.aedat4", camera=camera)
        assert (next(source.read_events())["x"][0], next(source.read_frames()).image[0, 0]) == (expected, expected)
        assert "`camera`" in source.notes[0]
    with pytest.raises(UnjelloError, match="only 'DAVIS_left', 'DAVIS_right'"):
        open_recording(tmp_path / "a.aedat4", camera="middle")


@pytest.mark.parametrize("compression", ["NONE", "LZ4"])
def test_seek_starts_shortly_before_the_requested_time(tmp_path, compression):
    write_with_dv(tmp_path / "a.aedat4", compression, packet_count=900)
    source = open_recording(tmp_path / "a.aedat4")
    for time_us in (300_500, 899_000):
        assert time_us - 130_000 < next(source.read_frames(time_us)).stamp_us <= time_us
        assert time_us - 130_000 < next(source.read_events(time_us))["t"][0] <= time_us
    assert source.get_frame_span_us() == (0, 899_000)
    assert not source.is_damaged


def test_peak_memory_does_not_grow_with_file_size(tmp_path):
    peaks = []
    for packet_count in (100, 100, 600):
        write_with_dv(tmp_path / "a.aedat4", packet_count=packet_count)
        tracemalloc.start()
        source = open_recording(tmp_path / "a.aedat4")
        assert sum(map(len, source.read_events())) == 200 * sum(1 for _ in source.read_frames())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.parametrize("name", ["davis346_cradle", "davis346_road", "davis346_room"])
def test_real_files_match_known_counts_and_the_vendor_reader(real_recordings, name):
    path = real_recordings / f"{name}.aedat4"
    expected = json.loads((real_recordings / "expected.json").read_text())[path.name] | {"damaged": False}
    assert describe_source(open_recording(path)).items() >= expected.items()
    vendor_frames = iter(dv.io.MonoCameraRecording(str(path)).getNextFrame, None)
    for frame_under_test, frame in zip(open_recording(path).read_frames(), vendor_frames, strict=True):
        assert (frame_under_test.stamp_us, frame_under_test.exposure_us) == (
            frame.timestamp,
            frame.exposure.microseconds,
        )
        np.testing.assert_array_equal(frame_under_test.image, frame.image)
    vendor_reader = dv.io.MonoCameraRecording(str(path))
    batches = iter(vendor_reader.getNextImuBatch, None) if vendor_reader.isImuStreamAvailable() else ()
    expected_imu = [[imu.timestamp, *imu.getAccelerations(), *imu.getAngularVelocities()] for b in batches for imu in b]
    imu = [[t_us, *accel, *gyro] for samples in open_recording(path).read_imu() for t_us, accel, gyro in samples]
    assert [row[0] for row in imu] == [row[0] for row in expected_imu]
    np.testing.assert_allclose(imu, expected_imu, rtol=1e-3)  # dv-processing rounds g to 9.81


def test_imu_round_trips_in_si_units_and_seeks(tmp_path):
    rng = np.random.default_rng(0)
    samples = make_imu_samples(10**15 + 1000 * np.arange(500), rng.normal(0, 9, (500, 3)), rng.normal(0, 2, (500, 3)))
    samples["acceleration"][7] = 0  # FlatBuffers omits default values
    write_aedat4(tmp_path / "a.aedat4", SIZE, SIZE, np.split(samples, 5), has_imu=True)
    source = open_recording(tmp_path / "a.aedat4")
    actual = np.concatenate(list(source.read_imu()))
    assert actual["t"].tolist() == samples["t"].tolist()
    for field in ("acceleration", "angular_velocity"):
        np.testing.assert_allclose(actual[field], samples[field], rtol=1e-6)
    assert 300_000 < next(source.read_imu(10**15 + 400_000))["t"][0] - 10**15 <= 400_000
    assert describe_source(source)["imu_samples"] == 500


@pytest.mark.parametrize("compression", ["NONE", "LZ4"])
def test_file_without_an_index_is_read_whole_and_is_not_damaged(tmp_path, compression):
    path = tmp_path / "a.aedat4"
    count, data = write_with_dv(path, compression), path.read_bytes()
    index_position = next(
        value
        for start in range(18, 80)
        if len(data) / 2 < (value := struct.unpack_from("<q", data, start)[0]) < len(data)
    )
    path.write_bytes(data[:index_position].replace(struct.pack("<q", index_position), struct.pack("<q", -1), 1))
    source = open_recording(path)
    assert (sum(map(len, source.read_events())), source.get_frame_span_us()) == (count, (0, 19_000))
    assert not source.is_damaged


def decompress_batch(payloads):
    ends = np.cumsum([len(payload) for payload in payloads])
    data = np.frombuffer(b"".join(payloads) + bytes(PADDING_BYTES), np.uint8).copy()
    contents = Lz4BatchDecoder().decompress(data, np.column_stack([np.r_[0, ends[:-1]], ends]))
    return [content if content is None else bytes(content) for content in contents]


def make_compressible_bytes(rng):
    """Return a mix of events, runs and noise, which takes every kind of LZ4 sequence and block."""
    parts = [
        make_random_events(rng, rng.integers(9000), SIZE, 0, 5000).tobytes(),
        rng.bytes(rng.integers(1, 20)) * rng.integers(900),
        rng.bytes(rng.choice([0, 14, 300, 140_000])),
    ]
    return b"".join(parts[index] for index in rng.integers(3, size=rng.integers(4)))


@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.sampled_from([0, 3]))
def test_lz4_batch_decoder_inverts_liblz4(seed, is_linked, has_size, level):
    rng = np.random.default_rng(seed)
    contents = [make_compressible_bytes(rng) for _ in range(rng.integers(1, 8))]
    options = {"block_linked": is_linked, "store_size": has_size, "compression_level": level}
    assert decompress_batch([lz4.frame.compress(content, **options) for content in contents]) == contents


@given(st.integers(0, 2**32))
def test_lz4_batch_decoder_agrees_with_liblz4_or_rejects_a_corrupt_frame(seed):
    rng = np.random.default_rng(seed)
    content = make_random_events(rng, 300, SIZE, 0, 500).tobytes()
    payloads = [bytearray(lz4.frame.compress(content, store_size=False)) for _ in range(21)]
    for payload in payloads[1::2]:
        payload[rng.integers(7, len(payload))] = rng.choice([0, 15, 240, 255, rng.integers(256)])
    results = decompress_batch(payloads)
    assert set(results[::2]) == {content}
    for payload, result in zip(payloads, results, strict=True):
        assert result is None or result == lz4.frame.decompress(payload)
