import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import make_blank_frames, make_memory_source

from unjello.core.alignment import Alignment
from unjello.core.events import make_events
from unjello.core.frames import Frame
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.core.triggers import make_edges
from unjello.drivers.cameras.camera import DiscoveredCamera
from unjello.drivers.cameras.discovery import DiscoveryResult
from unjello.drivers.cameras.live_buffer import LiveBuffer
from unjello.drivers.simulated_rig import EXPOSURE_US, load_loop
from unjello.pipeline import doctor
from unjello.pipeline import doctor_checks as checks
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.signal_metrics import SignalMetrics

PERIOD_US = 33_333


def test_checks_pass_on_the_simulated_rig_and_store_no_calibration(demo_loop, monkeypatch):
    loop, source = load_loop(demo_loop), LiveBuffer("Rig", (320, 192), has_two_clocks=True)

    def push_cycle_once(stage, fraction):
        """The streams are pushed while the doctor counts them, and so it sees the same data on any machine."""
        for index in range(65 * (source.frame_count == 0)):
            start_us, end_us = (count * loop.length_us // 30 for count in (index, index + 1))
            source.push_events(*loop.iterate_events(start_us, end_us), end_us)
            source.push_triggers(make_edges([start_us, start_us + EXPOSURE_US], [1, 0]))
            source.push_frame(Frame(loop.images[index % 30], start_us + 10**9, EXPOSURE_US), end_us)

    monkeypatch.setattr(doctor, "_STREAM_DURATION_S", 0.5)
    results = list(doctor.run_checks(source, progress=push_cycle_once))
    assert [(result.title, result.status) for result in results] == [(title, "passed") for title in doctor.STEP_TITLES]
    assert results[3].measurements["readout_ms"] == pytest.approx(28, rel=0.03)
    assert results[4].measurements["matched_count"] > 55
    assert source.rig is None


def test_doctor_stops_at_a_silent_camera_and_writes_a_report_without_paths(run_cli, tmp_path, monkeypatch):
    (tmp_path / "Events").write_text("still")
    monkeypatch.setattr(doctor, "_STREAM_DURATION_S", 0.2)
    cameras = [f"--{name.lower()[:-1]}-camera=faulty_cameras.{name}:{tmp_path}" for name in ("Events", "Frames")]
    result = run_cli("doctor", *cameras, "--out", tmp_path / "report.json")
    assert [check["status"] for check in result["checks"]] == ["passed", "failed"] + ["skipped"] * 4
    assert "lens cap" in result["checks"][1]["remedy"]
    text = (tmp_path / "report.json").read_text()
    assert json.loads(text)["cameras"][0] == {
        "driver": "faulty_cameras.Events",
        "name": "Events",
        "settings": {"gain": 1},
    }
    assert str(tmp_path) not in text
    assert "already exists" in run_cli("doctor", *cameras, "--out", tmp_path / "report.json")


def test_doctor_names_the_remedy_for_a_camera_that_cannot_be_used(run_cli, monkeypatch, tmp_path):
    camera = DiscoveredCamera("evk4", "EVK4", "events", "You have no permission. Add a udev rule.")
    monkeypatch.setattr(doctor, "iterate_discovery", lambda network: [DiscoveryResult((camera,))])
    monkeypatch.chdir(tmp_path)
    first, second = run_cli("doctor"), run_cli("doctor")
    assert [check["status"] for check in first["checks"]] == ["failed"] + ["skipped"] * 5
    assert "Add a udev rule" in first["checks"][0]["remedy"]
    assert (first["report"], second["report"]) == ("unjello-doctor.json", "unjello-doctor-2.json")
    cameras = tuple(DiscoveredCamera(f"inivation:{serial}", "DVXplorer", "events") for serial in "12")
    monkeypatch.setattr(doctor, "iterate_discovery", lambda network: [DiscoveryResult(cameras)])
    assert "inivation:1, inivation:2" in run_cli("doctor")


def test_report_has_system_paths_but_no_personal_ones(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Ann Lee"))
    finding = r"See /home/Ann Lee/a.py, '/mnt/ann/b.cti', C:\Users\ann\c.dll and /dev/bus/usb/002 at 30 frames/s."
    text = doctor.format_report([checks.CheckResult("", "failed", finding)], None)
    assert (
        json.loads(text)["checks"][0]["finding"] == "See <path> '<path>', <path> and /dev/bus/usb/002 at 30 frames/s."
    )


@pytest.mark.parametrize(
    ("counts", "status", "remedy"),
    [
        ((60, 1000, 0, 0), "passed", ""),
        ((0, 1000, 0, 0), "failed", "trigger=off"),
        ((60, 0, 0, 0), "failed", "lens cap"),
        ((60, 1000, 2, 0), "warning", "own USB port"),
        ((60, 1000, 0, 1), "warning", "rate_limit_mev"),
    ],
)
def test_stream_check(counts, status, remedy):
    result = checks.check_streams(checks.StreamCounts(2, *counts), True, [])
    assert (result.status, remedy in result.remedy) == (status, True)


@pytest.mark.parametrize(("frame_sigma_px", "event_sigma_px"), [(0, 0), (8, 0), (0, 10)])
def test_focus_check_names_the_defocused_camera(frame_sigma_px, event_sigma_px):
    image = np.full((192, 320), 40, np.float32)
    for x, y, radius in np.random.default_rng(0).integers((0, 0, 15), (320, 192, 40), (8, 3)).tolist():
        cv2.circle(image, (x, y), radius, 200, -1)
    frame_image, event_image = (cv2.GaussianBlur(image, (0, 0), s + 0.5) for s in (frame_sigma_px, event_sigma_px))
    change = np.diff(np.log(event_image), axis=1, prepend=np.log(event_image[:, :1])).ravel()  # of a 1 px pan
    pixels = np.random.default_rng(1).choice(len(change), 3000, p=np.abs(change) / np.abs(change).sum())
    events = make_events(np.arange(3000), pixels % 320, pixels // 320, change[pixels] > 0)
    remedy = checks.check_focus(
        make_memory_source([Frame(frame_image.astype(np.uint8), 0)], [events], (320, 192))
    ).remedy
    assert ("Frame camera" in remedy, "Event camera" in remedy) == (frame_sigma_px > 0, event_sigma_px > 0)


@pytest.mark.parametrize(
    ("shift_px", "overlap", "status"), [(0, 1, "passed"), (40, 0.6, "warning"), (80, 0.2, "failed")]
)
def test_overlap_check(shift_px, overlap, status):
    corners = tuple((x + shift_px, y) for x, y in ((0, 0), (99, 0), (99, 49), (0, 49)))
    result = checks.check_overlap(Rig(Shutter(0), alignment=Alignment(corners)), (100, 50), (100, 50))
    assert (result.status, result.measurements["overlap"]) == (status, overlap)


@pytest.mark.parametrize(
    ("pulses_per_frame", "matched_count", "status", "remedy"),
    [
        (1, 30, "passed", ""),
        (0, 0, "warning", "pull-up"),
        (0.5, 15, "failed", "voltage"),
        (2, 30, "failed", "Slow the pulse source"),
        (1, 3, "failed", "trigger=LINE"),
    ],
)
def test_trigger_check(pulses_per_frame, matched_count, status, remedy):
    edges = make_edges(np.linspace(0, 30 * PERIOD_US, round(30 * pulses_per_frame), endpoint=False), 1)
    clip = make_memory_source(make_blank_frames(range(0, 30 * PERIOD_US, PERIOD_US)), edges=edges)
    result = checks.check_triggers(clip, SyncReport(frame_count=30, matched_count=matched_count))
    assert (result.status, remedy in result.remedy) == (status, True)


@pytest.mark.parametrize(
    ("exposures_us", "gray", "signal", "remedy"),
    [
        ((2000, 2000), 120, {}, ""),
        ((20_000, 20_000), 120, {}, "exposure_us"),
        ((2000, 3000), 120, {}, "auto-exposure"),
        ((2000, 2000), 5, {}, "aperture"),
        ((2000, 2000), 250, {"clipped_fraction": 0.5}, "Lower the exposure"),
        ((2000, 2000), 120, {"flicker_hz": 100}, "anti_flicker=50Hz"),
    ],
)
def test_exposure_check(exposures_us, gray, signal, remedy):
    frames = [Frame(np.full((8, 8), gray, np.uint8), 0, exposure_us) for exposure_us in exposures_us]
    result = checks.check_exposure(frames, [replace(SignalMetrics(0, 0, None, 0, 0, 0), **signal)])
    assert (result.status, remedy in result.remedy) == ("warning" if remedy else "passed", True)
