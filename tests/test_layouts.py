import json
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import pytest
from helpers import make_random_events, rows

from unjello.core.errors import UnjelloError
from unjello.core.triggers import make_edges
from unjello.drivers.files.raw_encoder import encode_evt2
from unjello.drivers.files.raw_header import RawHeader
from unjello.drivers.files.recording import open_recording

SIZE = (64, 48)
TIMESTAMPS_US = 7_000_000 + 20_000 * np.arange(12)
EVENTS = make_random_events(np.random.default_rng(0), 3000, SIZE, 6_990_000, 7_250_000)
IMAGES = [np.full((48, 64, 3), 20 * n, np.uint8) for n in range(12)]
NO_EDGES = make_edges([], [])


def make_strobe(starts_us=TIMESTAMPS_US, level=1):
    return make_edges(np.add.outer(np.sort(starts_us), [0, 900]).ravel(), np.tile([level, 1 - level], len(starts_us)))


def write_raw(path, edges=NO_EDGES):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(RawHeader("EVT2", SIZE).to_bytes() + encode_evt2(EVENTS, edges))


def write_images(directory, name="{:06d}.png", numbers=range(12)):
    directory.mkdir(parents=True, exist_ok=True)
    for n in numbers:
        cv2.imwrite(str(directory / name.format(n)), IMAGES[n])


def write_video(path, container_format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_format) as container:
        stream = container.add_stream("libx264", 30, {"g": "5", "crf": "5"}, width=64, height=48)
        for image in IMAGES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())


def write_timestamps(path, timestamps_us=TIMESTAMPS_US):
    path.write_text(
        "frame_index,exposure_start_us,exposure_end_us\n"
        + "".join(f"{n},{t},{t + 900}\n" for n, t in enumerate(timestamps_us))
    )


def read_numbered_frames(source, start_us=-np.inf):
    """Return each frame's number, which its brightness encodes, and its timestamp."""
    return [(round(frame.image.mean() / 20), frame.stamp_us) for frame in source.read_frames(start_us)]


def write_combo(root):
    write_raw(root / "combo_events.raw")
    write_video(root / "combo_rgb.mp4")
    write_timestamps(root / "combo_timestamps.csv")
    return root / "combo_events.raw"


def write_cocapture_video(root):
    write_raw(
        root / "output.raw", make_strobe(np.r_[TIMESTAMPS_US, 7_091_000], level=0)
    )  # active low, with a spurious pulse
    write_video(root / "frames.mp4")
    return root / "output.raw"


def write_cocapture_images(root):
    write_raw(root / "output.raw", make_strobe())
    write_images(root / "imgs", "frame_{}.PNG")
    return root / "output.raw"


def write_tu_berlin(root, line="{t} 0 {level}\n", origin_us=0):
    write_raw(root / "prophesee_0/cd_events.raw")
    lines = (line.format(t=t - origin_us, level=level) for t, level, _ in make_strobe().tolist())
    (root / "prophesee_0/trigger_events.txt").write_text("".join(lines))
    write_video(root / "basler_0/frames.mp4")
    np.savetxt(root / "homography.txt", np.eye(3))
    return root / "prophesee_0/cd_events.raw"


def write_newer_tu_berlin(root):
    return write_tu_berlin(root, "{level},0,{t}\n", EVENTS["t"][0] // 64 * 64)


def write_time_lens(root):
    write_images(root / "images_corrected")
    cv2.imwrite(str(root / "images_corrected/000012.png"), IMAGES[0])  # one more than there are timestamps
    np.savetxt(root / "images_corrected/timestamp.txt", TIMESTAMPS_US)
    (root / "events_aligned").mkdir()
    for n, part in enumerate(np.array_split(EVENTS, 11)):
        np.savez(
            root / f"events_aligned/{n:06d}.npz", t=part["t"], x=part["x"] * 32 + 5, y=part["y"] * 32, p=part["on"]
        )
    return root


def write_raspberry_pi(root):
    write_raw(root / "events.raw")
    write_video(root / "video.h264", "h264")
    (root / "video.pts").write_text("# timecode format v2\n" + "".join(f"{t / 1000:.3f}\n" for t in TIMESTAMPS_US))
    return root / "events.raw"


def write_text_layout(root):
    """The table lists the images in another order than their names or times."""
    (root / "images").mkdir()
    names = [f"images/{5 * n % 12}.png" for n in range(12)]
    for name, image in zip(names, IMAGES, strict=True):
        cv2.imwrite(str(root / name), image)
    (root / "images.txt").write_text("".join(f"{TIMESTAMPS_US[n] / 1e6:.9f} {names[n]}\n" for n in range(11, -1, -1)))
    (root / "events.txt").write_text("".join(f"{t / 1e6:.9f} {x} {y} {on}\n" for t, x, y, on in EVENTS.tolist()))
    return root / "events.txt"


def write_named_timestamps(root):
    write_raw(root / "events.raw")
    (root / "cam0").mkdir()
    for timestamp_us, image in zip(TIMESTAMPS_US, IMAGES, strict=True):
        cv2.imwrite(str(root / f"cam0/{timestamp_us / 1e6:g}.png"), image)
    cv2.imwrite(str(root / "cam0/preview.jpg"), IMAGES[0])
    return root / "events.raw"


@pytest.mark.parametrize(
    "write_layout",
    [
        write_raspberry_pi,
        write_text_layout,
        write_named_timestamps,
        write_combo,
        write_cocapture_video,
        write_cocapture_images,
        write_tu_berlin,
        write_newer_tu_berlin,
        write_time_lens,
    ],
)
def test_each_layout_opens_by_directory_or_event_file_and_seeks(tmp_path, write_layout):
    for path in {write_layout(tmp_path), tmp_path}:
        source = open_recording(path)
        assert read_numbered_frames(source) == list(enumerate(TIMESTAMPS_US))
        assert rows(source.read_events()) == EVENTS.tolist()
        assert read_numbered_frames(source, 7_150_000) == list(enumerate(TIMESTAMPS_US))[7:]
        assert next(source.read_events(7_150_000))["t"][0] <= 7_151_000
        assert (source.name, source.is_damaged) == (tmp_path.name, False)
        assert bool(source.notes) == (write_layout in (write_cocapture_video, write_time_lens))


@pytest.mark.parametrize("is_structured", [False, True])
def test_gev_rs_real_takes_its_timing_from_the_directory_name(tmp_path, is_structured):
    root = tmp_path / "cup_3000_25000"
    write_images(root / "image")
    columns = [EVENTS[name].astype(np.int64) for name in ("t", "x", "y", "on")]
    np.savez(
        root / "cup.npz", event=np.rec.fromarrays(columns, names="t,x,y,p") if is_structured else np.transpose(columns)
    )
    source = open_recording(root)
    assert rows(source.read_events()) == EVENTS.tolist()
    assert source.read_timestamps_us()[2] == 2 * 48_100
    assert (source.rig.shutter.readout_us, next(source.read_frames()).exposure_us) == (25_000, 3000)


def test_npz_file_is_never_unpickled(tmp_path):
    write_images(tmp_path / "image")
    np.savez(tmp_path / "a.npz", event=np.array([{"t": 1}], object))
    with pytest.raises(UnjelloError, match="holds no events"):
        open_recording(tmp_path)


def test_missing_image_does_not_shift_later_timestamps(tmp_path):
    write_raw(tmp_path / "events.raw")
    write_images(tmp_path / "frames", numbers=[n for n in range(12) if n != 4])
    write_timestamps(tmp_path / "timestamps.csv")
    (tmp_path / "frames/000006.png").write_text("corrupt")
    source = open_recording(tmp_path)
    assert read_numbered_frames(source) == [pair for pair in enumerate(TIMESTAMPS_US) if pair[0] not in (4, 6)]
    assert source.is_damaged
    assert "11 frames for 12 timestamps" in source.notes[0]


def test_two_pulses_per_frame_are_paired(tmp_path):
    write_raw(tmp_path / "output.raw", make_edges(make_strobe()["t"], 1))
    write_video(tmp_path / "frames.mp4")
    source = open_recording(tmp_path)
    assert read_numbered_frames(source) == list(enumerate(TIMESTAMPS_US))
    assert "two trigger pulses" in source.notes[0]


def test_recordings_in_one_directory_are_kept_apart(tmp_path):
    for name in ("take1", "take2"):
        write_raw(tmp_path / f"{name}.raw")
    write_video(tmp_path / "take2_frames.mp4")
    write_timestamps(tmp_path / "take2_timestamps.csv")
    assert not open_recording(tmp_path / "take1.raw").has_frames
    assert read_numbered_frames(open_recording(tmp_path / "take2.raw")) == list(enumerate(TIMESTAMPS_US))
    with pytest.raises(UnjelloError, match="several event files"):
        open_recording(tmp_path)


def test_frames_and_stamps_options_override_the_search(run_cli, tmp_path):
    write_raw(tmp_path / "a/events.raw")
    write_images(tmp_path / "b")
    write_timestamps(tmp_path / "clock.txt")
    argv = "correct", tmp_path / "a/events.raw", "--readout-ms", 9, "--out", tmp_path / "out"
    assert "has no frames" in run_cli(*argv)
    assert "--stamps" in run_cli(*argv, "--frames", tmp_path / "b")
    assert run_cli(*argv, "--frames", tmp_path / "b", "--stamps", tmp_path / "clock.txt")["damaged"] is False
    assert len(list((tmp_path / "out").glob("*.png"))) == 12


def test_unrelated_images_do_not_keep_a_raw_file_from_opening(run_cli, tmp_path):
    write_raw(tmp_path / "events.raw")
    write_images(tmp_path / "holiday")
    info = run_cli("info", tmp_path / "events.raw")
    assert (info["frames"], info["events"] > 0) == (0, True)
    assert "--stamps" in run_cli("correct", tmp_path / "events.raw", "--readout-ms", 9, "--out", tmp_path / "out")


def test_recording_from_a_newer_version_is_refused(tmp_path):
    write_combo(tmp_path)
    (tmp_path / "recording.json").write_text(json.dumps({"unjello_recording": 2}))
    with pytest.raises(UnjelloError, match="newer"):
        open_recording(tmp_path)


@pytest.mark.parametrize("name", ["shot.{}.png", "v1.2_{}.png", "{}_cam0.png", "cam2-{:03d}.png"])
def test_numbers_in_file_names_decide_order_and_pairing(tmp_path, name):
    numbers = [n for n in range(12) if n != 4]
    write_images(tmp_path / "frames", name, numbers)
    write_timestamps(tmp_path / "timestamps.csv")
    assert read_numbered_frames(open_recording(tmp_path)) == [(n, TIMESTAMPS_US[n]) for n in numbers]


@pytest.mark.parametrize(
    ("image_numbers", "row_numbers", "expected"),
    [
        ([0, 1, 2, 4, 5], [0, 1, 3, 4, 5], [(0, 0), (1, 1), (4, 4), (5, 5)]),
        ([2, 3, 4, 5, 6], [3, 4, 5, 6, 7], [(3, 3), (4, 4), (5, 5), (6, 6)]),
        ([0, 2, 4, 6], range(8), [(0, 0), (2, 2), (4, 4), (6, 6)]),
        ([1, 2, 3, 4], [0, 1, 2, 3], [(1, 0), (2, 1), (3, 2), (4, 3)]),  # one side counts from 1
        ([0, 1, 2, 3], [0, 1, 3, 4], [(0, 0), (1, 1), (2, 3), (3, 4)]),  # the files enumerate the rows
        ([0, 1, 2, 3], [8, 9, 10, 11], [(0, 8), (1, 9), (2, 10), (3, 11)]),
    ],
)
def test_frame_numbers_pair_images_with_rows(tmp_path, image_numbers, row_numbers, expected):
    write_images(tmp_path / "frames", numbers=image_numbers)
    (tmp_path / "timestamps.csv").write_text("frame,time\n" + "".join(f"{n},{TIMESTAMPS_US[n]}\n" for n in row_numbers))
    assert read_numbered_frames(open_recording(tmp_path)) == [(image, TIMESTAMPS_US[row]) for image, row in expected]


def test_own_outputs_inside_a_recording_are_not_its_frames(run_cli, tmp_path):
    write_combo(tmp_path)
    for name in ("frames", "video.mp4", "video.mkv"):
        run_cli("correct", tmp_path, "--readout-ms", 9, "--out", tmp_path / name)
    assert open_recording(tmp_path).video_path == tmp_path / "combo_rgb.mp4"


@pytest.mark.parametrize(("directory", "name"), [("out", "{}.png"), ("frames", "right_{}.png")])
def test_two_candidates_for_the_frames_are_named(tmp_path, directory, name):
    write_raw(tmp_path / "events.raw", make_strobe())
    write_images(tmp_path / "frames", "left_{}.png")
    write_images(tmp_path / directory, name)
    with pytest.raises(UnjelloError, match=r"several .*(frames and .*out|left_0.png and right_0.png)"):
        open_recording(tmp_path)


def test_dsec_layout_opens_by_event_file_or_by_camera(tmp_path):
    for side in ("left", "right"):
        write_images(tmp_path / f"images/{side}/rectified")
        lines = "".join(f"{t}, {t + (900 if side == 'left' else 700)}\n" for t in TIMESTAMPS_US)
        header = "# exposure_start_timestamp_us, exposure_end_timestamp_us\n"
        (tmp_path / f"images/{side}/exposure_timestamps.txt").write_text(header + lines)
        (tmp_path / f"events/{side}").mkdir(parents=True)
        h5py.File(tmp_path / f"events/{side}/rectify_map.h5", "w").close()
        with h5py.File(tmp_path / f"events/{side}/events.h5", "w") as file:
            file["t_offset"], file["events/t"] = 6_000_000, (EVENTS["t"] - 6_000_000).astype(np.uint32)
            file["events/x"], file["events/y"], file["events/p"] = EVENTS["x"], EVENTS["y"], EVENTS["on"]
    np.savetxt(tmp_path / "images/timestamps.txt", TIMESTAMPS_US + 400)
    for source in (open_recording(tmp_path / "events/right/events.h5"), open_recording(tmp_path, camera="right")):
        assert read_numbered_frames(source) == list(enumerate(TIMESTAMPS_US))
        assert (next(source.read_frames()).exposure_us, rows(source.read_events())) == (700, EVENTS.tolist())
    with pytest.raises(UnjelloError, match=r"left.*right"):
        open_recording(tmp_path)


def test_version_1_recording_opens_whole():
    """The directory was written by the recorder of release 0.1.0."""
    source = open_recording(Path(__file__).parent / "data/recording-1")
    frames = [(frame.image[0, 0], frame.stamp_us, frame.exposure_us, frame.bits) for frame in source.read_frames()]
    assert frames == [(100 * n, 5000 + 20_000 * n, 900, 12) for n in range(3)]
    assert rows(source.read_events()) == [(1000 * n, n % 16, n % 12, n % 2) for n in range(1, 60)]
    assert source.read_trigger_edges().tolist() == [(5000, 1, 0), (5900, 0, 0)]
    assert (source.rig.shutter.readout_us, source.notes, source.is_damaged) == (15_000, [], False)


def test_sixteen_bit_clip_has_one_white_level_from_any_start(tmp_path):
    for n, level in enumerate([600, 1023, 9000, 700]):
        cv2.imwrite(str(tmp_path / f"{n}.png"), np.full((48, 64), level, np.uint16))
    write_timestamps(tmp_path / "timestamps.csv", TIMESTAMPS_US[:4])
    for start_us in (-np.inf, TIMESTAMPS_US[3]):
        assert {frame.bits for frame in open_recording(tmp_path).read_frames(start_us)} == {14}


@pytest.mark.parametrize(
    ("size", "pixel_format", "tags", "yuv"),
    [
        ((1280, 32), "yuv420p", {}, (146, 70, 60)),  # BT.709
        ((64, 48), "yuv420p", {}, (127, 79, 65)),  # BT.601
        ((1280, 32), "yuv420p", {"colorspace": 6}, (127, 79, 65)),
        ((64, 48), "yuv420p", {"colorspace": 1, "color_range": 2}, (152, 62, 51)),
        ((64, 48), "yuv420p10le", {"colorspace": 9, "color_trc": 18, "color_primaries": 9}, (563, 297, 237)),
    ],
)
def test_video_is_decoded_with_its_matrix_range_and_bit_depth(tmp_path, size, pixel_format, tags, yuv):
    dtype = np.uint16 if "10" in pixel_format else np.uint8
    frame = av.VideoFrame(*size, pixel_format)
    for plane, value in zip(frame.planes, yuv, strict=True):
        np.frombuffer(plane, dtype)[:] = value
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "1"}, width=size[0], height=size[1], pix_fmt=pixel_format)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    (decoded,) = open_recording(tmp_path / "a.mp4").read_frames()
    assert decoded.image.dtype == dtype
    np.testing.assert_allclose(decoded.to_bgr8()[8, 8], (30, 200, 30), atol=4)


def test_camera_that_selects_nothing_is_refused(tmp_path):
    with pytest.raises(UnjelloError, match="no camera 'left'"):
        open_recording(write_combo(tmp_path), camera="left")
