"""The start page: cameras, recent recordings and the demo."""

from functools import partial
from itertools import chain
from pathlib import Path
from threading import Thread

from PyQt6 import QtWidgets as W
from PyQt6.QtCore import Qt, pyqtSignal

from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import (
    make_button,
    make_column,
    make_combo_box,
    make_form,
    make_label,
    make_progress_bar,
    make_row,
)
from unjello.drivers.cameras.discovery import DiscoveryResult, iterate_discovery
from unjello.drivers.cameras.registry import DISCOVERABLE_DRIVERS
from unjello.drivers.files.video import VIDEO_SUFFIXES

_NO_FRAME_CAMERA = "The event camera's own, or none"
_SUFFIXES_BY_FILE_TYPE = {
    "Event files": (".aedat4", ".raw", ".dat", ".h5", ".hdf5", ".npz", ".txt"),
    "ROS bags": (".bag", ".mcap", ".db3"),
    "Videos": VIDEO_SUFFIXES,
}


class StartPage(W.QWidget):
    cameras_chosen = pyqtSignal(str, object)
    recording_chosen = pyqtSignal(Path)
    demo_chosen = pyqtSignal()

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self.search_job: BackgroundJob | None = None
        self.event_camera_box, self.frame_camera_box = make_combo_box([]), make_combo_box([])
        self.search_bar = make_progress_bar()
        self._user_edited_boxes = set[W.QComboBox]()
        self.problem_label = make_label(style="advice", word_wrap=True)
        self.hint_label = make_label(style="secondary", word_wrap=True)
        for box in (self.event_camera_box, self.frame_camera_box):
            box.setEditable(True)
            box.activated.connect(lambda _, box=box: self._user_edited_boxes.add(box))
            box.setToolTip("Choose a camera, or type its driver and address, such as dv:127.0.0.1:7777")
        self.connect_button = make_button("Connect", self._connect_cameras, style="primary")
        self.demo_button = make_button("Run the demo", self.demo_chosen.emit, "Ctrl+D", style="primary")
        self.recent_list = W.QListWidget()
        self.recent_list.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.recent_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.recent_list.itemClicked.connect(lambda item: self.recording_chosen.emit(Path(item.text())))
        self._create_layout()

    def refresh(self, closing_thread: Thread | None = None) -> None:
        """The search for cameras waits until `closing_thread` has released them."""
        self.recent_list.clear()
        self.recent_list.addItems(map(str, self._settings.get_recent_paths()))
        self.recent_list.setVisible(self.recent_list.count() > 0)
        self.search_cameras(closing_thread=closing_thread)

    def search_cameras(self, include_network: bool = False, closing_thread: Thread | None = None) -> None:
        self.cancel_search()
        self._user_edited_boxes.clear()
        self._show_discovery(DiscoveryResult(pending_drivers=tuple(DISCOVERABLE_DRIVERS)))

        def search(job: BackgroundJob) -> None:
            if closing_thread is not None:
                closing_thread.join()
            for result in iterate_discovery(include_network):
                if job.is_cancelled:
                    return  # releasing the generator stops the drivers
                job.post(partial(self._show_discovery, result))

        self.search_job = job = BackgroundJob(search)
        job.failed.connect(
            lambda error: self._show_discovery(DiscoveryResult(problems=(f"The search failed: {error}",)))
        )
        job.start()

    def cancel_search(self) -> None:
        if self.search_job is not None:
            self.search_job.cancel()

    def choose_file(self) -> None:
        patterns = {name: [f"*{suffix}" for suffix in suffixes] for name, suffixes in _SUFFIXES_BY_FILE_TYPE.items()}
        patterns = {"Recordings": [*chain(*patterns.values())], **patterns, "All files": ["*"]}
        filters = ";;".join(f"{name} ({' '.join(items)})" for name, items in patterns.items())
        if name := W.QFileDialog.getOpenFileName(self, "Open a recording", self._get_initial_directory(), filters)[0]:
            self.recording_chosen.emit(Path(name))

    def _choose_directory(self) -> None:
        if name := W.QFileDialog.getExistingDirectory(self, "Open a recording", self._get_initial_directory()):
            self.recording_chosen.emit(Path(name))

    def _get_initial_directory(self) -> str:
        recent_paths = self._settings.get_recent_paths()
        return str(recent_paths[0].parent if recent_paths else self._settings.get_output_directory())

    def _create_layout(self) -> None:
        cameras_card = _make_card(
            "Cameras",
            make_form(("Events", self.event_camera_box), ("Frames", self.frame_camera_box)),
            make_row(
                self.connect_button,
                make_button("Search again", self.search_cameras),
                make_button(
                    "Search the network", lambda: self.search_cameras(True), tooltip="Network cameras and ROS 2 topics"
                ),
                None,
            ),
            self.search_bar,
            self.problem_label,
            self.hint_label,
            None,
        )
        recordings_card = _make_card(
            "Recordings",
            make_row(
                make_button("Open a file...", self.choose_file, style="primary"),
                make_button("Open a directory...", self._choose_directory),
                None,
            ),
            make_label("Or drop an event file, a ROS bag, a directory or a video on this window.", "secondary", True),
            self.recent_list,
            None,
        )
        demo_row = make_row(make_label("See a simulated one being corrected."), None, self.demo_button)
        cards, page = W.QHBoxLayout(), W.QWidget()
        cards.addWidget(cameras_card, 1)
        cards.addWidget(recordings_card, 1)
        subtitle = make_label("Corrects rolling-shutter video with an event camera.", "secondary")
        layout = make_column(page, make_label("Unjello", "title"), subtitle, cards, _make_card("No rig yet?", demo_row))
        layout.setSpacing(12)
        page.setMaximumSize(1100, 540)
        W.QHBoxLayout(self).addWidget(page)

    def _show_discovery(self, result: DiscoveryResult) -> None:
        """It is called as each driver answers."""
        event_cameras = [camera for camera in result.cameras if camera.streams != "frames"]
        event_items, frame_items = (
            [(f"{camera.name} ({camera.spec})", camera.spec) for camera in cameras]
            for cameras in (event_cameras, [camera for camera in result.cameras if camera.streams == "frames"])
        )
        is_hybrid = bool(event_cameras) and event_cameras[0].streams == "both"
        frame_items.insert(0 if is_hybrid else len(frame_items), (_NO_FRAME_CAMERA, ""))
        self._set_items(self.event_camera_box, event_items)
        self._set_items(self.frame_camera_box, frame_items)
        problems = [f"{camera.name}: {camera.problem}" for camera in result.cameras if camera.problem]
        self.problem_label.setText("\n".join(dict.fromkeys([*result.problems, *problems])))
        self.problem_label.setVisible(bool(self.problem_label.text()))
        self.search_bar.setValue(round(100 * result.fraction_done))
        self.search_bar.setVisible(bool(result.pending_drivers))
        hints = []
        if result.pending_drivers:
            hints.append(f"Waiting for these drivers: {', '.join(result.pending_drivers)}.")
        elif all(camera.spec.startswith("simulated") for camera in result.cameras):
            hints.append("No real camera was found. Search the network for ROS 2 topics and network cameras.")
        if missing_drivers := ", ".join(hint.partition(":")[0] for hint in result.hints):
            hints.append(f"Drivers that are not set up: {missing_drivers}. The command unjello devices says how.")
        self.hint_label.setText(" ".join(hints))

    def _set_items(self, box: W.QComboBox, items: list[tuple[str, str]]) -> None:
        """`items` are (text, spec). What the user chose or typed stays; the default is the last cameras used."""
        text = box.currentText()
        is_user_text = box in self._user_edited_boxes or (bool(text) and box.findText(text) < 0)
        box.clear()
        for item in items:
            box.addItem(*item)
        box.setCurrentIndex(max([0, *map(box.findData, self._settings.get("cameras", list[str]()))]))
        if is_user_text:
            box.setCurrentIndex(box.findText(text))
            box.setEditText(text)

    def _connect_cameras(self) -> None:
        event_spec, frame_spec = (
            box.itemData(index) if (index := box.findText(box.currentText())) >= 0 else box.currentText().strip()
            for box in (self.event_camera_box, self.frame_camera_box)
        )
        if event_spec:
            self._settings.put("cameras", [event_spec, frame_spec])
            self.cameras_chosen.emit(event_spec, frame_spec or None)


def _make_card(title: str, *items: W.QWidget | W.QLayout | None) -> W.QFrame:
    card = W.QFrame()
    card.setObjectName("card")
    layout = make_column(card, make_label(title, "heading"), *items)
    layout.setContentsMargins(16, 14, 16, 14)
    layout.setSpacing(10)
    return card
