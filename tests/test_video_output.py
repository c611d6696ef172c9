"""A video must come out as it went in. Still scenes with no readout time pass through the correction unchanged."""

from fractions import Fraction
from itertools import product

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from unjello.core.errors import UnjelloError
from unjello.core.frames import Frame
from unjello.pipeline.sinks import write_video
from unjello.pipeline.sinks.png import encode_png
from unjello.pipeline.sinks.video_properties import read_video_properties

CREATION_TIME = "2024-05-06T07:08:09.000000Z"
TONE_START_S = 0.2


def write_source_video(
    path, codec="libx264", size=(96, 64), frame_count=3, rate=30, audio=None, rotation=0, is_mirrored=False, **settings
):
    """Write a still scene: green, with a white top left corner. The audio is silent until TONE_START_S."""
    image = np.full((size[1], size[0], 3), (30, 200, 30), np.uint8)
    image[:16, :32] = 255
    with av.open(path, "w") as container:
        container.metadata["creation_time"] = CREATION_TIME
        video = container.add_stream(codec, rate)
        for name, value in {"width": size[0], "height": size[1], "pix_fmt": "yuv420p", **settings}.items():
            setattr(video.cctx, name, value)
        if rotation or is_mirrored:
            video.set_display_rotation(rotation, hflip=is_mirrored)
        audio_stream = audio and container.add_stream(audio, 48_000)
        frame = av.VideoFrame.from_ndarray(image, "bgr24").reformat(
            format=video.cctx.pix_fmt, dst_color_range=settings.get("color_range", ColorRange.MPEG)
        )
        for frame.pts in range(frame_count):
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio_stream:
            times_s = np.arange(48_000 * frame_count // rate) / 48_000
            tone = (16_000 * np.sin(2 * np.pi * 1000 * times_s) * (times_s >= TONE_START_S)).astype(np.int16)
            samples = av.AudioFrame.from_ndarray(tone.repeat(2)[None], "s16", "stereo")
            samples.sample_rate, samples.pts = 48_000, 0
            container.mux([*audio_stream.encode(samples), *audio_stream.encode()])
    return path


@pytest.fixture
def correct_video(run_cli, tmp_path):
    def correct_video(source, name, *argv):
        report = run_cli("correct", source, "--readout-ms", 0, "--out", tmp_path / name, *argv)
        assert isinstance(report, dict), report
        return tmp_path / name

    return correct_video


def decode_first_frame(path):
    with av.open(path) as container:
        return next(container.decode(video=0))


def measure_audio(path):
    """Return the codec, and the tone's onset and the audio's end in seconds from the first video frame."""
    with av.open(path) as container:
        codec = container.streams.audio[0].cctx.codec.canonical_name
        resampler = av.AudioResampler("flt", "mono")
        frames = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
    samples, start_s = np.hstack([frame.to_ndarray()[0] for frame in frames]), frames[0].time
    start_s -= decode_first_frame(path).time
    return codec, start_s + np.argmax(np.abs(samples) > 0.2) / 48_000, start_s + len(samples) / 48_000


@pytest.mark.parametrize(
    ("name", "argv"), [("a.mp4", []), ("a.mov", ["--start", 0.04]), ("a.mkv", []), ("a.mkv", ["--fps", 60])]
)
def test_video_keeps_color_tags_bit_depth_geometry_rate_and_creation_time(correct_video, tmp_path, name, argv):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "sample_aspect_ratio": Fraction(4, 3)}
    rate = Fraction(24_000, 1001)
    source = write_source_video(
        tmp_path / "in.mov", rate=rate, rotation=90, is_mirrored=True, pix_fmt="yuv420p10le", **tags
    )
    output = correct_video(source, name, *argv)
    expected, actual = read_video_properties(source), read_video_properties(output)
    assert (actual.color_matrix, actual.color_primaries, actual.color_transfer, actual.bit_depth) == (9, 9, 18, 10)
    assert (actual.display_matrix, actual.pixel_aspect) == (expected.display_matrix, Fraction(4, 3))
    assert actual.metadata["creation_time"] == CREATION_TIME
    with av.open(output) as container:
        assert float(container.streams.video[0].average_rate) == pytest.approx(30 if "--fps" in argv else rate)


@pytest.mark.parametrize(
    ("size", "settings", "expected_matrix"),
    [
        ((96, 64), {}, 6),
        ((1280, 64), {}, 1),
        ((96, 64), {"colorspace": 1}, 1),
        ((96, 64), {"colorspace": 5, "color_range": ColorRange.JPEG}, 5),
        ((96, 64), {"colorspace": 9, "pix_fmt": "yuv420p10le"}, 9),
    ],
)
def test_yuv_values_survive_and_the_matrix_is_tagged(correct_video, tmp_path, size, settings, expected_matrix):
    source = write_source_video(tmp_path / "in.mp4", size=size, frame_count=2, **settings)
    expected, actual = decode_first_frame(source), decode_first_frame(correct_video(source, "out.mp4"))
    assert (actual.colorspace, actual.format.name) == (expected_matrix, expected.format.name)
    bit_depth = actual.format.components[0].bits
    for planes in zip(expected.planes, actual.planes, strict=True):
        rows = (np.frombuffer(plane, "u1" if bit_depth == 8 else "u2").reshape(plane.height, -1) for plane in planes)
        assert abs(np.subtract(*(int(plane_rows[-4, 20]) for plane_rows in rows))) <= 2 << (bit_depth - 8)


@pytest.mark.parametrize(("rotation", "is_mirrored"), list(product([0, 90, 180, -90], [False, True])))
def test_orientation_matches_ffmpegs_definition(tmp_path, rotation, is_mirrored):
    source = write_source_video(tmp_path / "in.mp4", frame_count=1, rotation=rotation, is_mirrored=is_mirrored)
    orientation, image = read_video_properties(source).orientation, np.arange(6).reshape(2, 3)
    expected = np.rot90(image, rotation // 90)[:, :: -1 if is_mirrored else 1]  # counterclockwise, then mirrored
    np.testing.assert_array_equal(orientation.transform_image(image), expected)
    x, y = orientation.transform_points(*np.meshgrid(range(3), range(2)), (3, 2))
    np.testing.assert_array_equal(expected[y, x], image)


def test_png_files_and_panes_of_a_portrait_video_are_upright(correct_video, tmp_path):
    settings = {"pix_fmt": "yuv420p10le", "color_primaries": 9, "color_trc": 18, "sample_aspect_ratio": Fraction(4, 3)}
    source = write_source_video(tmp_path / "in.mp4", rotation=-90, **settings)
    path = correct_video(source, "out") / "000000.png"
    image = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    assert (image.shape, image.dtype, image[4, -4].min() > 60_000) == ((96, 64, 3), np.uint16, True)
    assert (decode_first_frame(path).color_primaries, decode_first_frame(path).color_trc) == (9, 18)
    assert b"pHYs\0\0\0\4\0\0\0\3" in path.read_bytes()  # 4 by 3 pixels make a square
    assert CREATION_TIME.encode() in path.read_bytes()
    panes = decode_first_frame(correct_video(source, "panes.mp4", "--panes"))
    assert (panes.rotation, panes.width // 3 < 96 < panes.height, panes.color_trc) == (0, True, 18)


@pytest.mark.parametrize(
    ("source_name", "codec", "audio", "name", "argv", "expected_codec", "expected_onset_s", "expected_end_s"),
    [
        ("in.mp4", "libx264", "aac", "a.mp4", [], "aac", 0.2, 0.4),
        ("in.mp4", "libx264", "aac", "a.mkv", ["--start", 0.1, "--end", 0.3], "aac", 0.1, 0.2),
        ("in.avi", "mpeg4", "pcm_s16le", "a.mp4", ["--start", 0.1], "aac", 0.1, 0.3),
        ("in.webm", "libvpx", "libopus", "a.mov", [], "aac", 0.2, 0.4),
        ("in.webm", "libvpx", "libopus", "a.mkv", ["--lossless"], "opus", 0.2, 0.4),
        ("in.mov", "libx264", "pcm_s16le", "a.mov", ["--fps", 15, "--panes"], "pcm_s16le", 0.2, 0.4),
        ("in.mp4", "libx264", "aac", "a.mp4", ["--fps", 90], "aac", 0.6, 34 / 30),
    ],
)
def test_audio_stays_synchronous(
    correct_video, tmp_path, source_name, codec, audio, name, argv, expected_codec, expected_onset_s, expected_end_s
):
    source = write_source_video(tmp_path / source_name, codec, frame_count=12, audio=audio)
    actual_codec, onset_s, end_s = measure_audio(correct_video(source, name, *argv))
    assert actual_codec == expected_codec
    assert onset_s == pytest.approx(expected_onset_s, abs=0.07 if 90 in argv else 0.01)  # atempo shifts by a window
    assert end_s == pytest.approx(expected_end_s, abs=0.05)


def test_audio_is_kept_when_the_timestamps_come_from_a_file(correct_video, tmp_path):
    source = write_source_video(tmp_path / "in.mp4", frame_count=12, audio="aac")
    timestamps = "".join(f"{1_700_000_000_000_000 + index * 33_333}\n" for index in range(12))
    (tmp_path / "stamps.csv").write_text("time_us\n" + timestamps)
    output = correct_video(source, "out.mp4", "--stamps", tmp_path / "stamps.csv", "--start", 0.1)
    assert measure_audio(output)[1] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("bits", "channels"), list(product([8, 10, 12, 16], [(), (3,)])))
def test_lossless_video_is_exact_at_odd_sizes(tmp_path, bits, channels):
    image = np.random.default_rng(0).integers(2**bits, size=(33, 47, *channels), dtype="u1" if bits == 8 else "u2")
    write_video(tmp_path / "a.mkv", [Frame(image, 0, bits=bits)], is_lossless=True)
    frame = decode_first_frame(tmp_path / "a.mkv")
    actual = frame.to_ndarray(format="rgb24") if frame.format.name == "bgr0" else frame.to_ndarray()
    np.testing.assert_array_equal(actual[..., ::-1] if channels else actual, image)


@pytest.mark.parametrize(("bits", "expected_bits"), [(8, 8), (10, 10), (12, 12), (16, 12)])
def test_gray_frames_keep_their_white_level_in_video(tmp_path, bits, expected_bits):
    image = np.full((33, 47), 2**bits * 3 // 4, "u1" if bits == 8 else "u2")
    write_video(tmp_path / "a.mp4", [Frame(image, 0, bits=bits)])
    frame = decode_first_frame(tmp_path / "a.mp4")
    assert (frame.width, frame.height, frame.format.components[0].bits) == (48, 34, expected_bits)
    assert frame.to_ndarray(format="rgb48le").mean() / 65_535 == pytest.approx(0.75, abs=0.01)


def test_dropped_frame_leaves_a_gap_in_the_video(tmp_path):
    frames = [Frame(np.zeros((16, 16), np.uint8), 40_000 * index) for index in (0, 1, 2, 4, 5)]
    write_video(tmp_path / "a.mp4", frames)
    with av.open(tmp_path / "a.mp4") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.04, 0.08, 0.16, 0.2])


def test_change_of_frame_size_is_an_error_and_leaves_no_file(tmp_path):
    with pytest.raises(UnjelloError, match="16x16 to 32x32"):
        write_video(tmp_path / "a.mp4", [Frame(np.zeros((side, side), np.uint8), side) for side in (16, 32)])
    assert not any(tmp_path.iterdir())


@given(st.data(), st.sampled_from([np.uint8, np.uint16]), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_libpng_decodes_encoded_png_exactly(data, dtype, height, width, is_color):
    image = data.draw(arrays(dtype, (height, width, 3) if is_color else (height, width)))[::-1]
    decoded = cv2.imdecode(np.frombuffer(encode_png(image), np.uint8), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(decoded, image, strict=True)
