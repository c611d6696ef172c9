"""Starts Qt, the log and the window."""

import logging
import signal
import sys
from argparse import Namespace
from logging.handlers import RotatingFileHandler
from pathlib import Path

from PyQt6.QtWidgets import QApplication

from unjello.app.gui.banners import Severity
from unjello.app.gui.garbage_collection import freeze_imported_objects
from unjello.app.gui.jobs import cancel_all_jobs
from unjello.app.gui.recording_paths import RecordingPaths
from unjello.app.gui.window import Window
from unjello.core.user_paths import get_data_path
from unjello.pipeline.runtime import configure_runtime


class _BannerHandler(logging.Handler):
    """Shows warnings that other layers log from any thread, such as a GPU backend's fallback to the CPU."""

    def __init__(self, window: Window) -> None:
        super().__init__(logging.WARNING)
        self._session = window.session

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("unjello.app.gui"):  # the window shows its own messages
            self._session.post_message(Severity.WARNING, record.getMessage())


def start_log(window: Window) -> Path:
    path = get_data_path("unjello.log")
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = RotatingFileHandler(path, maxBytes=1 << 20, backupCount=1, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("unjello").handlers = [handler, _BannerHandler(window)]
    return path


def run_window(args: Namespace) -> None:
    application = QApplication(["unjello"])
    window = Window(args.model, args.device, None if args.use_next_frame else False)
    start_log(window)
    sys.excepthook = lambda kind, error, traceback: window.show_error(error)  # PyQt would abort
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: window.request_close())
    window.show()
    if args.command == "demo":
        window.open_demo()
    elif args.recording is not None:
        paths = RecordingPaths(args.recording, args.frames, args.stamps, args.camera)
        window.open_recording(paths, args.rig, args.readout_ms)
    elif args.event_camera is not None:
        settings = dict(args.event_settings), dict(args.frame_settings)
        window.open_cameras(args.event_camera, args.frame_camera, settings, args.rig, args.readout_ms)
    else:
        window.show_start_page()
    run_event_loop(application)


def run_event_loop(application: QApplication) -> None:
    freeze_imported_objects()
    with configure_runtime():
        application.exec()
        cancel_all_jobs()
