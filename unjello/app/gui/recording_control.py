"""The Record button."""

from collections.abc import Callable
from pathlib import Path

from unjello.app.gui.banners import Severity
from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.record_dialog import RecordDialog
from unjello.app.gui.session import Session
from unjello.app.gui.settings import Settings
from unjello.app.gui.widgets import make_button
from unjello.drivers.cameras.recorder import Recorder


class RecordingControl:
    """It runs beside the session's job, so recording never waits for one."""

    def __init__(self, session: Session, settings: Settings, open_recording: Callable[[Path], None]) -> None:
        self._session, self._settings, self._open_recording = session, settings, open_recording
        self._recorder: Recorder | None = None
        self._job: BackgroundJob | None = None  # that starts or stops the recorder
        self.dialog: RecordDialog | None = None
        self.button = make_button("Record...", self._toggle, "Ctrl+R", "Record both cameras losslessly", "record")
        self.button.setCheckable(True)
        self.button.setMinimumWidth(104)

    def refresh(self) -> None:
        source, recorder = self._session.source, self._recorder
        if recorder is not None and not recorder.is_running and self._job is None:
            self._toggle()  # it stopped by itself, or with its cameras
        self.button.setEnabled(source is not None and source.can_record and self._job is None)
        self.button.setChecked(recorder is not None)
        self.button.setText(
            "Record..." if recorder is None else "Stop {}:{:02}".format(*divmod(int(recorder.elapsed_s), 60))
        )

    def _toggle(self) -> None:
        if (recorder := self._recorder) is not None:
            self._start_job(recorder.stop, lambda _: self._report_recording(recorder))
        else:
            self.button.setChecked(False)
            self.dialog = RecordDialog(self.button, self._settings)
            self.dialog.path_chosen.connect(self._start_recording)
            self.dialog.open()

    def _start_recording(self, directory: Path) -> None:
        if (source := self._session.source) is not None:
            rig = self._session.rig
            self._start_job(
                lambda: source.record(directory, rig), lambda recorder: setattr(self, "_recorder", recorder)
            )

    def _start_job(self, function: Callable[[], object], on_success: Callable[[object], object]) -> None:
        self._job = job = BackgroundJob(lambda _: function())
        job.succeeded.connect(on_success)
        job.failed.connect(self._session.failed)
        job.finished.connect(self._finish_job)
        job.start()
        self.button.setEnabled(False)

    def _finish_job(self) -> None:
        self._job = None
        self.refresh()

    def _report_recording(self, recorder: Recorder) -> None:
        self._recorder, directories = None, ", ".join(map(str, recorder.directories))
        self._settings.add_recent_path(recorder.directories[0])
        replay = "Replay it", lambda: self._open_recording(recorder.directories[0])
        losses = recorder.describe_losses()
        if recorder.error:
            severity, text = Severity.ERROR, f"{recorder.error} The recording so far is kept in {directories}."
        else:
            severity = Severity.WARNING if losses else Severity.SUCCESS
            text = f"Recorded {recorder.frame_count} frames in {directories}."
        self._session.post_message(severity, " ".join([text, *losses]), replay)
