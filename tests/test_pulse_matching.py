"""Recordings without a timestamp file, and `info`'s verdict on recordings."""

from functools import cache

import cv2
import numpy as np
import pytest

from unjello.core.events import make_events
from unjello.core.triggers import make_edges
from unjello.drivers.files.manifest import write_manifest
from unjello.drivers.files.raw_encoder import encode_evt2
from unjello.drivers.files.raw_header import RawHeader
from unjello.drivers.files.recording import open_recording

WIDTH, HEIGHT, PERIOD_US, READOUT_US, FRAME_COUNT = 80, 60, 33_300, 24_000, 24
STARTS_US = 3_000_000 + PERIOD_US * np.arange(FRAME_COUNT)
ALL = range(FRAME_COUNT)
NOISE = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
LOG_TEXTURE = 4.5 + 2 * cv2.GaussianBlur(NOISE, (0, 0), 2) + 3 * cv2.GaussianBlur(NOISE, (0, 0), 6)


def render_log_image(t_us, zoom=1.0):
    """`t_us` is one time, or a column with one per row."""
    seconds, (y, x) = t_us / 1e6, np.mgrid[-HEIGHT // 2 : HEIGHT // 2, -WIDTH // 2 : WIDTH // 2] / zoom
    x = 100 + x + 9 * np.sin(13 * seconds) + 3 * np.sin(29 * seconds)
    y = 100 + y + 7 * np.sin(17 * seconds)
    return cv2.remap(LOG_TEXTURE, x.astype(np.float32), y.astype(np.float32), cv2.INTER_LINEAR)


@cache
def simulate_events(zoom=1.0):
    times_us = range(STARTS_US[0] - PERIOD_US, STARTS_US[-1] + 2 * PERIOD_US, 400)
    reference, packets = render_log_image(times_us[0], zoom), []
    for t_us in times_us:
        steps = np.rint((render_log_image(t_us, zoom) - reference) / 0.12).clip(-1, 1)
        reference += 0.12 * steps
        y, x = np.nonzero(steps)
        packets.append(make_events(np.full(len(x), t_us), x, y, steps[y, x] > 0))
    return np.concatenate(packets)


def write_recording(directory, frames=ALL, pulses=ALL, exposures_us=2000, extra_width_us=0, level=1, events=None):
    """`frames` and `pulses` are the indices that were recorded. Return each frame's exposure."""
    exposures_us, pulses = np.broadcast_to(exposures_us, FRAME_COUNT), list(pulses)
    (directory / "frames").mkdir()
    for index, n in enumerate(frames):
        row_times_us = STARTS_US[n] + np.linspace(0, READOUT_US, HEIGHT)[:, None]
        samples = [
            np.exp(render_log_image(row_times_us + part * exposures_us[n])) for part in (0.1, 0.3, 0.5, 0.7, 0.9)
        ]
        cv2.imwrite(str(directory / f"frames/{index}.png"), np.mean(samples, 0).clip(0, 250).astype(np.uint8))
    edge_times_us = np.column_stack([STARTS_US, STARTS_US + exposures_us + extra_width_us])[pulses].ravel()
    edges = make_edges(edge_times_us, np.tile([level, 1 - level], len(pulses)))
    data = encode_evt2(simulate_events() if events is None else events, edges)
    (directory / "events.raw").write_bytes(RawHeader("EVT2", (WIDTH, HEIGHT)).to_bytes() + data)
    return exposures_us[list(frames)].tolist()


def remove(*indices):
    return [n for n in ALL if n not in indices]


@pytest.mark.parametrize(
    ("frames", "pulses"),
    [
        pytest.param(remove(3), remove(23), id="dropped frame with equal counts"),
        pytest.param(remove(1, 9, 10, 22), ALL, id="several dropped frames"),
        pytest.param(remove(*range(8, 14)), ALL, id="long drop"),
        pytest.param(ALL, remove(0, 7, 8), id="lost pulses"),
        pytest.param(remove(7), remove(7), id="skipped by the camera"),
        pytest.param(remove(15), remove(4), id="lost pulse and dropped frame"),
        pytest.param(ALL[6:], ALL, id="events started first"),
        pytest.param(ALL[12:], ALL, id="twice as many pulses"),
        pytest.param(ALL[4:], ALL[:-4], id="events started and stopped first"),
        pytest.param(ALL, ALL[5:], id="frames started first"),
    ],
)
def test_frames_take_their_own_pulses(tmp_path, frames, pulses):
    write_recording(tmp_path, frames, pulses)
    assert open_recording(tmp_path).read_timestamps_us().tolist() == STARTS_US[list(frames)].tolist()


def test_duplicate_frame_is_skipped(tmp_path):
    write_recording(tmp_path, sorted([*ALL, 9]))
    source = open_recording(tmp_path)
    assert source.read_timestamps_us().tolist() == STARTS_US.tolist()
    assert source.notes == ["Frames without a trigger pulse, skipped: 1."]


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("exposures_us", [16_650, 20_000, 30_000, 2000 + 500 * np.arange(FRAME_COUNT)])
def test_pulse_width_is_the_exposure_at_any_duty_cycle_and_polarity(tmp_path, exposures_us, level):
    expected_exposures_us = write_recording(tmp_path, remove(11), exposures_us=exposures_us, level=level)
    frames = list(open_recording(tmp_path).read_frames())
    assert [frame.stamp_us for frame in frames] == STARTS_US[remove(11)].tolist()
    assert [frame.exposure_us for frame in frames] == expected_exposures_us


def test_event_latency_is_not_mistaken_for_another_strobe(tmp_path):
    events = simulate_events().copy()
    events["t"] += 3000
    write_recording(tmp_path, events=events)
    frame = next(open_recording(tmp_path).read_frames())
    assert (frame.stamp_us, frame.exposure_us) == (STARTS_US[0], 2000)


def test_strobe_that_spans_every_row_is_shortened_by_the_readout(tmp_path):
    write_recording(tmp_path, exposures_us=6000, extra_width_us=READOUT_US)
    source = open_recording(tmp_path)
    assert source.read_timestamps_us().tolist() == STARTS_US.tolist()
    assert next(source.read_frames()).exposure_us == pytest.approx(6000, abs=2500)


def test_mirrored_sensor_with_another_field_of_view_is_matched(tmp_path):
    events = simulate_events(0.75).copy()
    events["x"] = WIDTH - 1 - events["x"]
    frames = remove(0, 1, 2, 12)
    write_recording(tmp_path, frames, exposures_us=20_000, events=events)
    assert open_recording(tmp_path).read_timestamps_us().tolist() == STARTS_US[frames].tolist()


def test_info_reports_a_good_recording_as_usable(run_cli, tmp_path):
    write_recording(tmp_path, remove(5))
    info = run_cli("info", tmp_path)
    assert (info["usable"], info["problems"], info["event_gaps_us"], info["saturated_fraction"]) == (True, [], [], 0)
    assert (info["frames"], info["dropped_frames"], info["trigger_pulses"]) == (23, 1, 24)
    assert (info["exposure_range_us"], info["frame_rate"]) == ([2000, 2000], 30.03)
    assert info["agreement"] > 0.8


def test_info_reports_detected_and_stored_event_gaps(run_cli, tmp_path):
    events = simulate_events()
    write_recording(tmp_path, events=events[(events["t"] < 3_200_000) | (events["t"] > 3_400_000)])
    write_manifest(tmp_path, {"event_gaps_us": [[3_390_000, 3_410_000], [3_600_000, 3_601_000]], "dropped_frames": 2})
    (tmp_path / "imu.csv").write_text("t_us,ax,ay,az,wx,wy,wz\n1000,0,0,9.8,0,0,1\n2000,0,0,9.8,0,0,1\n")
    info = run_cli("info", tmp_path)
    assert info["event_gaps_us"] == [[3_199_900, 3_410_000], [3_600_000, 3_601_000]]
    assert (info["usable"], info["dropped_frames"], info["imu_samples"]) == (False, 2, 2)
    assert "Events are missing" in info["problems"][0]


def test_info_reports_events_of_another_scene_as_unusable(run_cli, tmp_path):
    events = simulate_events().copy()
    events["x"], events["y"] = events["x"] * 7 % WIDTH, events["y"] * 7 % HEIGHT
    write_recording(tmp_path, events=events)
    (tmp_path / "timestamps.txt").write_text("\n".join(map(str, STARTS_US)))
    info = run_cli("info", tmp_path)
    assert not info["usable"]
    assert "do not show the frames' motion" in info["problems"][0]


def test_info_checks_the_given_rig(run_cli, tmp_path):
    events = simulate_events().copy()
    events["x"] = WIDTH - 1 - events["x"]
    write_recording(tmp_path, events=events)
    info = run_cli("info", tmp_path, "--readout-ms", READOUT_US / 1000)
    assert not info["usable"]
    assert "mirrored" in info["problems"][0]
