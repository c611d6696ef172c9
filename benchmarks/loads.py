"""Shared by the speed benchmarks: a heavier version of the demo's loop, and a window with temporary settings."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PyQt6.QtWidgets import QApplication

from unjello.app.gui.window import Window
from unjello.drivers.simulated_rig import Loop, load_loop

_DATA_DIRECTORY = tempfile.TemporaryDirectory()


def make_heavy_loop(events_per_us: int, frame_size: tuple[int, int]) -> Loop:
    """The sensor is 1280x720. Each event is repeated over the four pixels that replace its own."""
    loop = load_loop()
    indices = np.arange(events_per_us * loop.length_us)
    events = loop.events.take(indices * len(loop.events) // len(indices))
    events["x"], events["y"] = events["x"] * 2 + indices % 2, events["y"] * 2 + indices // 2 % 2
    images = np.stack([cv2.resize(image, frame_size) for image in loop.images])
    return replace(loop, images=images, events=events, size=(1280, 720))


def show_window(use_next_frame: bool = True) -> tuple[QApplication, Window]:
    os.environ["XDG_DATA_HOME"] = _DATA_DIRECTORY.name
    application = QApplication([])
    window = Window("live", None, use_next_frame)
    window.settings.set_output_directory(Path(_DATA_DIRECTORY.name))
    window.show()
    return application, window
