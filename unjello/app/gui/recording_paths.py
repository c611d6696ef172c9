"""The paths that open a recording, and the dialogs that complete them when opening fails."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from PyQt6 import QtWidgets as W

from unjello.app.gui.banners import Action
from unjello.drivers.files.images import IMAGE_SUFFIXES
from unjello.drivers.ros.topics import AmbiguousTopicError


@dataclass(frozen=True)
class RecordingPaths:
    """The arguments of `open_recording`."""

    path: Path
    frames: Path | None = None
    stamps: Path | None = None
    camera: str | None = None


class RecordingPathsPrompt:
    """Each method asks for one missing argument, and then calls `reopen`."""

    def __init__(self, parent: W.QWidget, paths: RecordingPaths, reopen: Callable[[RecordingPaths], None]) -> None:
        self._parent, self._paths, self._reopen = parent, paths, reopen

    def get_actions(self, message: str) -> list[Action]:
        """Return an action for each parameter that an error or a note names."""
        actions = {
            "frames": ("Choose the frames...", self.choose_frames),
            "stamps": ("Choose the timestamps...", self._choose_timestamps),
            "camera": ("Choose the camera...", self._choose_camera),
        }
        return [action for name, action in actions.items() if f"`{name}`" in message or f"`{name}=" in message]

    def choose_topic(self, error: AmbiguousTopicError) -> None:
        topic, is_accepted = W.QInputDialog.getItem(
            self._parent, "Choose a topic", "The bag has several topics that fit.", error.topics, editable=False
        )
        if is_accepted:
            self._reopen(replace(self._paths, camera=",".join(filter(None, [error.camera, topic]))))

    def choose_frames(self) -> None:
        if path := self._choose_file("Choose the video, or any one of the images"):
            self._reopen(replace(self._paths, frames=path.parent if path.suffix.lower() in IMAGE_SUFFIXES else path))

    def _choose_timestamps(self) -> None:
        if path := self._choose_file("Choose the frames' timestamp file"):
            self._reopen(replace(self._paths, stamps=path))

    def _choose_camera(self) -> None:
        name, is_accepted = W.QInputDialog.getText(self._parent, "Choose the camera", "The camera's name, or a part:")
        if is_accepted and name.strip():
            self._reopen(replace(self._paths, camera=name.strip()))

    def _choose_file(self, title: str) -> Path | None:
        path = self._paths.path
        name = W.QFileDialog.getOpenFileName(self._parent, title, str(path if path.is_dir() else path.parent))[0]
        return Path(name) if name else None
