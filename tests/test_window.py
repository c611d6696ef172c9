import json
import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from bags import list_source_entries, write_bag
from helpers import wait_until
from PyQt6.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from PyQt6.QtGui import QDropEvent
from PyQt6.QtWidgets import QApplication, QFileDialog, QInputDialog

from unjello.app.gui.banners import Severity
from unjello.app.gui.launch import start_log
from unjello.app.gui.panes_view import ANALYSIS_PANE, CORRECTED_PANE, FRAME_PANE
from unjello.app.gui.recording_paths import RecordingPaths
from unjello.app.gui.window import Window
from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.errors import UnjelloError
from unjello.core.rig import Rig
from unjello.core.rig_file import load_rig, save_rig
from unjello.core.shutter import Shutter
from unjello.drivers.cameras.camera import DiscoveredCamera
from unjello.drivers.cameras.discovery import DiscoveryResult
from unjello.drivers.files.recording import open_recording
from unjello.model.backends.loading import list_profiles
from unjello.pipeline.adaptation import AdaptationResult
from unjello.pipeline.health import Suggestion
from unjello.pipeline.panes import View
from unjello.pipeline.synchronizer import read_clip

TIMEOUT_MS = 300_000
LEFT_BUTTON = Qt.MouseButton.LeftButton


@pytest.fixture
def window(qtbot, tmp_path):
    window = Window(device="cpu")
    window.settings.set_output_directory(tmp_path)
    qtbot.addWidget(window)
    with qtbot.waitActive(window):
        window.show()
    return window


@pytest.fixture
def wait_for(qtbot):
    """Like `wait_until`, but it runs Qt's event loop."""
    return lambda condition: qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)


def drop_path(window, path):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path))])
    window.dropEvent(QDropEvent(QPointF(), Qt.DropAction.CopyAction, data, LEFT_BUTTON, Qt.KeyboardModifier.NoModifier))


def is_corrected(window):
    return window.session.health.frame is not None and window.session.health.frame.is_corrected


def has_ended(window):
    session = window.session
    return is_corrected(window) and not session.is_playing and session.position_us == session.span_us[1]


def get_message(window):
    return window.message_banner.get_text()


def get_readings(window):
    return {reading.name: reading for reading in window.health_panel.readings}


def get_image(window, index):
    return window.panes.image_items[index].image


def export(window, wait_for, format_name, *flags):
    wait_for(window.export_button.isEnabled)
    window.export_button.click()
    window.export_dialog.format_box.setCurrentText(format_name)
    for flag in flags:
        window.export_dialog.option_boxes[flag].click()
    window.export_dialog.export_button.click()
    assert window.export_dialog.error_label.text() == ""
    wait_for(lambda: get_message(window) and window.session.job is None)
    return get_message(window)


def test_cameras_are_calibrated_recorded_replayed_and_exported(qtbot, window, wait_for, demo_loop, tmp_path):
    page, session, control = window.start_page, window.session, window.recording_control
    page.event_camera_box.setEditText(f"simulated-events:{demo_loop}")
    page.frame_camera_box.setEditText(f"simulated-frames:{demo_loop}")
    qtbot.mouseClick(page.connect_button, LEFT_BUTTON)
    wait_for(lambda: is_corrected(window) or get_message(window))
    assert window.rig_panel.readout_box.value() == pytest.approx(28, rel=0.02), get_message(window)
    window.rig_panel.review.accept()
    wait_for(lambda: session.player.report.matched_count > 5 and "matched" in get_readings(window)["Triggers"].value)
    wait_for(lambda: window.cameras_panel.frame_focus_bar.value() > 0)

    qtbot.mouseClick(control.button, LEFT_BUTTON)
    (tmp_path / "existing").mkdir()
    for name, expected_error in (("existing", "already exists"), ("a/b", "separator"), (" ", "Enter a name")):
        control.dialog.name_edit.setText(name)
        control.dialog.record_button.click()
        assert expected_error in control.dialog.error_label.text()
    assert session.source.recorder is None
    control.dialog.directory_edit.setText(str(tmp_path / "existing"))
    control.dialog.name_edit.setText("first run")
    control.dialog.record_button.click()
    wait_for(
        lambda: session.source.recorder and session.source.recorder.frame_count > 20 and control.button.isEnabled()
    )
    qtbot.mouseClick(control.button, LEFT_BUTTON)
    wait_for(lambda: "Replay it" in window.message_banner.buttons)
    qtbot.mouseClick(window.message_banner.buttons["Replay it"], LEFT_BUTTON)
    wait_for(lambda: session.span_us and has_ended(window))
    assert session.rig.clock.pulse_edge == "rising"

    assert export(window, wait_for, "Corrected video").startswith("Wrote")
    with av.open(tmp_path / "existing/first run-corrected.mp4") as video:
        times_s = [frame.time for frame in video.decode(video=0)]
    assert np.median(np.diff(times_s)) == pytest.approx(1 / 30, rel=0.02)
    assert window.settings.get_recent_paths() == [tmp_path / "existing/first run"]


def test_playback_seeks_steps_and_exports_between_the_marks(qtbot, window, wait_for, odd_sensor_recording, tmp_path):
    drop_path(window, odd_sensor_recording / "recording")
    wait_for(lambda: has_ended(window))
    session, timeline = window.session, window.transport_bar.timeline
    timestamps_us = session.source.read_timestamps_us().tolist()
    wait_for(lambda: len(timeline.event_rates) > 100 and min(timeline.event_rates) > 0)
    qtbot.mouseClick(timeline, LEFT_BUTTON, pos=QPoint(timeline.width() // 2, 5))
    for index, key in (
        (11, Qt.Key.Key_Right),
        (12, Qt.Key.Key_Left),
        (11, Qt.Key.Key_I),
        (11, Qt.Key.Key_Right),
        (12, Qt.Key.Key_O),
    ):
        wait_for(lambda index=index: session.position_us == timestamps_us[index])
        qtbot.keyClick(window, key)
    assert (session.playback.in_us, session.playback.out_us) == (timestamps_us[11], timestamps_us[12])

    frame, at_center = get_image(window, FRAME_PANE), get_image(window, CORRECTED_PANE)
    window.transport_bar.target_slider.setValue(0)
    wait_for(lambda: session.health.frame.request.timing.first_row_us == 0)
    at_top = get_image(window, CORRECTED_PANE)
    assert cv2.PSNR(at_top[:4], frame[:4]) > cv2.PSNR(at_center[:4], frame[:4])  # the top rows need no correction

    shown_indices = []
    session.frame_ready.connect(lambda shown: shown_indices.append(timestamps_us.index(shown.request.frame.stamp_us)))
    qtbot.keyClick(window, Qt.Key.Key_L)
    qtbot.keyClick(window, Qt.Key.Key_Space)
    wait_for(lambda: len(shown_indices) > 8 and len(set(shown_indices)) > 1)
    assert set(shown_indices) == {11, 12}

    for format_name, flags, image_count in (
        ("PNG images with timestamps", (), 2),
        ("Slow motion", (), 9),
        ("Three panes", (), 2),
        ("Lossless video", (), 2),
        ("EuRoC dataset", ("with_masks", "with_events"), 2),
        ("ROS 2 bag", (), 2),
    ):
        assert export(window, wait_for, format_name, *flags).startswith(f"Wrote {image_count} ")
    assert not window.export_dialog.option_boxes["undistort"].isEnabled()  # the rig has no intrinsics
    assert len(list((tmp_path / "recording-euroc").rglob("*.png"))) == 4
    rows = (tmp_path / "recording-corrected/corrected_stamps.csv").read_text().splitlines()
    assert rows[1] == f"0,{timestamps_us[11] + 250}"
    window.activateWindow()  # there is no window manager to do this after a dialog
    wait_for(lambda: QApplication.focusWindow() is window.windowHandle())
    qtbot.keyClick(window, Qt.Key.Key_S, Qt.KeyboardModifier.ControlModifier)
    wait_for((tmp_path / "unjello-snapshot.png").exists)


def test_cancelled_export_keeps_the_existing_file(window, wait_for, recording, tmp_path, monkeypatch):
    window.open_path(recording)
    wait_for(lambda: has_ended(window))
    (tmp_path / "good.mp4").write_text("good")
    window.export_button.click()
    dialog = window.export_dialog
    dialog.format_box.setCurrentText("Slow motion")
    dialog.fps_box.setValue(90_000)
    for name, expected_error in (("good.mcap", "NAME.mp4"), ("good.mp4", "already exists")):
        dialog.path_edit.setText(str(tmp_path / name))
        dialog.export_button.click()
        assert expected_error in dialog.error_label.text()
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "good.mp4"), ""))
    dialog.choose_path()
    dialog.export_button.click()
    wait_for(lambda: list(tmp_path.glob(".unjello-*/good.mp4")))
    window.job_banner.cancel_button.click()
    wait_for(window.job_banner.isHidden)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"good.mp4": "good"}


def test_adapt_replaces_the_weights_and_revert_restores_them(qtbot, window, wait_for, odd_sensor_recording):
    window.open_path(odd_sensor_recording / "recording")
    wait_for(lambda: has_ended(window))
    session, panel = window.session, window.model_panel
    panel.name_edit.setText("my bench")
    panel.time_limit_box.setValue(600)  # the step limit ends it, on any machine
    qtbot.mouseClick(window.adapt_button, LEFT_BUTTON)
    wait_for(lambda: get_message(window))
    assert "rose" in get_message(window)
    assert (session.model, list(list_profiles()), Window().session.model) == ("my bench", ["my bench"], "my bench")
    assert len(panel.curve.getData()[0]) >= 2
    wait_for(lambda: session.health.frame.comparison_image is not None)
    original_image = session.health.frame.comparison_image
    assert not np.array_equal(session.health.frame.panes.corrected, original_image)
    qtbot.mouseClick(window.message_banner.buttons["Revert"], LEFT_BUTTON)
    wait_for(lambda: session.health.frame.comparison_image is None)
    assert session.model == "live"
    assert np.array_equal(session.health.frame.panes.corrected, original_image)


def test_panes_are_equal_and_share_their_zoom_and_overlays(qtbot, window, wait_for, recording):
    window.open_path(recording)
    wait_for(lambda: has_ended(window))
    panes = window.panes
    for size in ((1280, 690), (1900, 500), (900, 1000)):
        window.resize(*size)
        qtbot.wait(20)
        assert np.ptp([(box.width(), box.height()) for box in panes.view_boxes], axis=0).max() <= 6
    for view in [*View][1:]:
        qtbot.keyClick(window, Qt.Key.Key_E)
        wait_for(lambda view=view: panes.titles[ANALYSIS_PANE].text() == view)
        assert any(panes.legend_bar.legend)
    qtbot.keyClick(window, Qt.Key.Key_W)
    is_column_changed = (get_image(window, FRAME_PANE) != get_image(window, CORRECTED_PANE)).any((0, 2))
    assert (is_column_changed[:159].any(), is_column_changed[161:].all()) == (False, True)
    qtbot.keyClick(window, Qt.Key.Key_G)
    panes.guides[1].translate((0.2, 0))
    assert (panes.guides[0].isVisible(), panes.guides[0].pos().x()) == (True, pytest.approx(0.2))
    full_rect = panes.view_boxes[FRAME_PANE].viewRect()
    panes.view_boxes[CORRECTED_PANE].scaleBy((0.25, 0.25))
    panes.view_boxes[CORRECTED_PANE].sigRangeChangedManually.emit([True, True])
    assert panes.view_boxes[FRAME_PANE].viewRect().height() == pytest.approx(full_rect.height() / 4, rel=0.05)
    qtbot.keyClick(window, Qt.Key.Key_F)
    wait_for(lambda: panes.cells[CORRECTED_PANE].width() > 1.5 * panes.cells[FRAME_PANE].width())


def test_health_is_right_before_calibration_and_overrides_keep_the_geometry(
    window, wait_for, wired_recording, tmp_path, monkeypatch
):
    session, panel = window.session, window.rig_panel
    session.source_opened.disconnect(panel._resolve_missing_rig)
    window.open_path(wired_recording / "recording")
    wait_for(lambda: "Triggers" in get_readings(window) and get_readings(window)["Triggers"].value != "checking")
    values = [get_readings(window)[name].value for name in ("Triggers", "Quality", "Not shown", "Lost frames")]
    assert values == ["pulses found, not calibrated yet", "needs calibration", "none", "none"]
    assert "dropped" not in window.status_label.text()

    panel._resolve_missing_rig(None)
    wait_for(lambda: is_corrected(window))
    assert (panel.direction_box.currentText(), panel.readout_box.value()) == ("up", pytest.approx(24, rel=0.01))
    camera = CameraIntrinsics.from_camera_info(320, 192, "plumb_bob", [0] * 5, [300, 0, 160, 0, 300, 96, 0, 0, 1])
    session.set_rig(original := replace(session.rig, epipole=(1.0, 0.0, 0.0), frame_intrinsics=camera), False)
    panel.corner_boxes[0][0].setValue(-5000)
    assert (session.rig, "convex" in get_message(window)) == (original, True)
    panel.readout_box.setValue(20)
    panel.corner_boxes[0][0].setValue(330)
    panel.offset_box.stepUp()
    assert session.rig.alignment.corners[1:] == original.alignment.corners[1:]
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "rig"), ""))
    panel.save_button.click()
    saved = load_rig(tmp_path / "rig.toml")
    assert (saved.shutter.readout_us, saved.alignment.corners[0][0]) == (20_000, 330)
    assert (saved.epipole, saved.frame_intrinsics, "readout_ms" in saved.uncertainty) == ((1, 0, 0), camera, False)


def test_health_advises_on_a_long_exposure_and_counts_event_gaps(window, wait_for, recording):
    source = open_recording(recording)
    clip = read_clip(source, source.rig, -np.inf, 50_000)
    clip.frame_list = [replace(frame, exposure_us=20_000) for frame in clip.frame_list]
    clip.get_event_gaps_us = lambda: [(0, 250_000), (400_000, 500_000)]
    window.open_source(lambda _: clip)
    wait_for(lambda: get_readings(window))
    exposure, gaps = get_readings(window)["Exposure"], get_readings(window)["Event gaps"]
    assert (exposure.value, "blurs" in exposure.advice) == ("20 ms", True)
    assert (gaps.value, bool(gaps.advice)) == ("2, 0.35 s in all", True)
    assert "event gaps: 2" in window.status_label.text()


def test_wrong_clock_offset_is_detected_and_recalibrated(window, wait_for, demo_loop, monkeypatch):
    monkeypatch.setattr("unjello.estimation.running_fit._REFIT_INTERVAL_FRAMES", 10)
    window.open_demo()
    window.session._health_timer.start(300)
    wait_for(lambda: is_corrected(window))
    window.rig_panel.offset_box.setValue(150_000)
    wait_for(lambda: get_message(window) == Suggestion.CALIBRATE)
    window.session.set_playing(False)  # leaves the CPU to the calibration
    window.message_banner.buttons["Calibrate again"].click()
    wait_for(lambda: window.rig_panel.review)
    assert abs(window.session.rig.offset_us) < 1000


def test_recording_with_a_wrong_rig_gets_a_warning(window, wait_for, odd_sensor_recording, tmp_path):
    rig = load_rig(odd_sensor_recording / "recording/rig.toml")
    save_rig(replace(rig, shutter=Shutter(26_000, "up")), tmp_path / "rig.toml")
    window.open_recording(RecordingPaths(odd_sensor_recording / "recording"), tmp_path / "rig.toml")
    wait_for(lambda: get_message(window))
    assert "do not agree" in get_message(window)
    assert "Calibrate" in window.message_banner.buttons


def test_events_without_frames_are_shown_alone_and_exported(window, wait_for, wired_recording, tmp_path):
    window.open_path(shutil.copy(wired_recording / "recording/events.raw", tmp_path / "a.raw"))
    wait_for(lambda: get_readings(window))
    assert "has no frames" in get_message(window)
    assert [cell.isVisible() for cell in window.panes.cells] == [False, True, False]
    assert get_image(window, ANALYSIS_PANE).max() > 200
    assert not {"Dropped", "Not shown", "Lost frames", "Exposure", "Quality"} & get_readings(window).keys()
    assert export(window, wait_for, "Event video").startswith("Wrote")


def test_invalid_file_is_named_in_plain_text_and_logged(window, wait_for, tmp_path, monkeypatch):
    monkeypatch.setattr(window.start_page, "search_cameras", lambda **_: None)
    monkeypatch.setattr(logging.getLogger("unjello"), "handlers", [])
    log_path = start_log(window)
    (tmp_path / "<b>a.aedat4").write_text("junk")
    window.open_path(tmp_path / "<b>a.aedat4")
    wait_for(lambda: "<b>a.aedat4" in get_message(window) and window.job_banner.isHidden())
    assert window.message_banner.label.textFormat() == Qt.TextFormat.PlainText
    assert get_message(window) in log_path.read_text()
    assert window.message_banner.property("severity") == Severity.ERROR
    threading.Thread(target=logging.getLogger("unjello").warning, args=("The GPU was lost.",)).start()
    wait_for(lambda: get_message(window) == "The GPU was lost.")


def test_bag_with_two_image_topics_asks_for_one(window, wait_for, recording, tmp_path, monkeypatch):
    entries = list_source_entries(read_clip(open_recording(recording), Rig(Shutter(0)), -np.inf, 30_000))
    entries += [("/other/image", message) for topic, message in entries if "image" in topic][:1]
    write_bag(tmp_path / "a.bag", entries)
    offered_topics = []
    monkeypatch.setattr(window.start_page, "search_cameras", lambda **_: None)
    monkeypatch.setattr(
        QInputDialog, "getItem", lambda *args, **_: offered_topics.extend(args[3]) or ("/cam/image_raw", True)
    )
    window.open_recording(RecordingPaths(tmp_path / "a.bag"), readout_ms=26)
    wait_for(lambda: has_ended(window))
    assert sorted(offered_topics) == ["/cam/image_raw", "/other/image"]
    assert len(window.session.source.read_timestamps_us()) == 2
    assert window.session.position_us > 1e15


def test_drivers_are_listed_as_they_answer_and_a_choice_is_kept(window, wait_for, monkeypatch):
    page, answers = window.start_page, queue.Queue()
    monkeypatch.setattr(
        "unjello.app.gui.start_page.iterate_discovery", lambda _: (result for result in iter(answers.get, None))
    )
    webcams = tuple(DiscoveredCamera(f"webcam:{index}", "Webcam", "frames") for index in range(2))
    try:
        page.search_cameras()
        answers.put(DiscoveryResult(webcams, pending_drivers=("evk4", "basler")))
        wait_for(lambda: page.frame_camera_box.findData("webcam:1") >= 0)
        assert (page.search_bar.isVisible(), 0 < page.search_bar.value() < 100) == (True, True)
        assert "evk4, basler" in page.hint_label.text()
        page.frame_camera_box.setCurrentIndex(1)
        page.frame_camera_box.activated.emit(1)
        answers.put(DiscoveryResult((DiscoveredCamera("evk4:7", "EVK4", "events"), *webcams)))
        wait_for(page.search_bar.isHidden)
    finally:
        answers.put(None)
    chosen = []
    page.cameras_chosen.disconnect()
    page.cameras_chosen.connect(lambda *specs: chosen.append(specs))
    page.connect_button.click()
    assert chosen == [("evk4:7", "webcam:1")]


def test_doctor_shows_each_step_and_saves_its_report(window, wait_for, tmp_path, monkeypatch):
    devices = DiscoveryResult(problems=("EVK4: permission denied",))
    monkeypatch.setattr("unjello.pipeline.doctor.iterate_discovery", lambda _: [devices])
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "report"), ""))
    dialog = window.doctor_dialog
    window.doctor_button.click()
    wait_for(dialog.save_button.isEnabled)
    (status, finding, remedy), *later_steps = dialog.step_labels.values()
    assert status.text() == "failed"
    assert "permission denied" in finding.text() + remedy.text()
    assert [labels[0].text() for labels in later_steps] == ["skipped"] * 5
    dialog.save_button.click()
    assert len(json.loads((tmp_path / "report.json").read_text())["checks"]) == 6


def test_adapt_offers_more_time_when_the_limit_was_too_short(window, wait_for, recording, monkeypatch):
    time_limits_s = []

    def adapt(clip, model, device, seconds, *_):
        time_limits_s.append(seconds)
        return AdaptationResult(False, 30, 30, 3, suggested_seconds=240 if seconds < 240 else None)

    monkeypatch.setattr("unjello.app.gui.panels.model.select_adaptation_clip", lambda *_: None)
    monkeypatch.setattr("unjello.app.gui.panels.model.adapt_in_background", adapt)
    window.open_path(recording)
    wait_for(lambda: has_ended(window))
    window.adapt_button.click()
    wait_for(lambda: "too short" in get_message(window))
    window.message_banner.buttons["Adapt for 240 s"].click()
    wait_for(lambda: get_message(window))
    assert (time_limits_s, list(window.message_banner.buttons)) == ([60, 240], ["Dismiss"])


def test_each_severity_has_its_own_banner_color(qtbot, window):
    colors = {}
    for severity in Severity:
        window.session.post_message(severity, "text")
        colors[severity] = window.message_banner.grab().toImage().pixelColor(2, 2).getRgb()[:3]
    window.show_error(UnjelloError("text"))
    assert window.message_banner.grab().toImage().pixelColor(2, 2).getRgb()[:3] == colors[Severity.ERROR]
    assert len(set(colors.values())) == len(Severity)
    assert [np.argmax(colors[severity]) for severity in (Severity.ERROR, Severity.SUCCESS, Severity.INFO)] == [0, 1, 2]


def test_demo_pauses_and_resumes_and_settings_persist(qtbot, window, wait_for, demo_loop):
    window.start_page.demo_button.click()
    wait_for(lambda: is_corrected(window))
    counts = window.session.player.counts
    qtbot.keyClick(window, Qt.Key.Key_Space)
    paused_count = counts.submitted
    qtbot.wait(300)
    assert counts.submitted <= paused_count + 1  # one may have been due already
    assert window.transport_bar.play_button.text() == "Play"
    window.transport_bar.play_button.click()
    wait_for(lambda: counts.submitted > paused_count + 35)  # past the end of the demo's loop
    window.tabs.setCurrentIndex(3)
    window.view_panel.accumulation_box.setValue(9)
    window.close()
    reopened = Window()
    assert (reopened.tabs.currentIndex(), reopened.session.options.display.accumulation_us) == (3, 9000)


@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="Xvfb and xdotool are not installed")
def test_program_runs_on_an_x_server_and_exits_on_sigterm(recording, tmp_path, private_cache):
    (tmp_path / "unjello").symlink_to(private_cache)
    (tmp_path / "data/unjello").mkdir(parents=True)
    (tmp_path / "data/unjello/settings-1.ini").write_text(f'[General]\nfolder=\\"{tmp_path}\\"\n')  # as released
    server_command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "1280x720x24"]
    with subprocess.Popen(server_command, stdout=subprocess.PIPE) as server:
        environment = os.environ | {
            "XDG_DATA_HOME": str(tmp_path / "data"),
            "XDG_CACHE_HOME": str(tmp_path),
            "DISPLAY": f":{int(server.stdout.readline())}",
            "QT_QPA_PLATFORM": "xcb",
        }
        program = subprocess.Popen([sys.executable, "-m", "unjello", recording], env=environment)

        def save_snapshot():
            assert program.poll() is None
            command = ["xdotool", "mousemove", "400", "200", "click", "1", "key", "ctrl+s", "sleep", "0.5"]
            subprocess.run(command, env=environment, check=True)
            return (tmp_path / "unjello-snapshot.png").exists()

        try:
            wait_until(save_snapshot)
            program.send_signal(signal.SIGTERM)
            assert program.wait(60) == 0
        finally:
            program.kill()
            server.terminate()
    assert cv2.imread(str(tmp_path / "unjello-snapshot.png")).shape[1] == 3 * 324
