"""The controls under the panes: play, step, speed, loop, marks, the timeline and the target time."""

from functools import partial
from math import inf

from PyQt6 import QtWidgets as W

from unjello.app.gui.jobs import BackgroundJob
from unjello.app.gui.session import Session
from unjello.app.gui.timeline import RATE_SAMPLE_COUNT, Timeline
from unjello.app.gui.widgets import make_button, make_column, make_combo_box, make_label, make_row, make_slider
from unjello.pipeline.player import DisplayFrame
from unjello.pipeline.preview import sample_event_rates

_SPEEDS = {"1/10x": 0.1, "1/4x": 0.25, "1/2x": 0.5, "1x": 1.0, "2x": 2.0, "4x": 4.0}
_RATE_BATCH_SIZE = 8


class TransportBar(W.QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self.timeline, self.time_label = session, Timeline(), make_label()
        self._rate_job: BackgroundJob | None = None
        self._rate_key: object = None
        self.play_button = make_button("Play", lambda: session.set_playing(not session.is_playing), "Space")
        self.play_button.setMinimumWidth(72)
        self.back_button = make_button("<", lambda: self._step_frame(False), "Left", "Previous frame")
        self.next_button = make_button(">", lambda: self._step_frame(True), "Right", "Next frame")
        self.loop_button = make_button(
            "Loop", lambda: session.update_playback(is_looping=self.loop_button.isChecked()), "L"
        )
        self.loop_button.setCheckable(True)
        self.in_button = make_button("In", self._toggle_in_mark, "I", "Play and export from this frame; again to clear")
        self.out_button = make_button(
            "Out", self._toggle_out_mark, "O", "Play and export up to this frame; again to clear"
        )
        self.speed_box = make_combo_box(_SPEEDS)
        self.speed_box.setCurrentText("1x")
        self.speed_box.currentTextChanged.connect(lambda name: session.update_playback(speed=_SPEEDS[name]))
        self.time_label.setFixedSize(self.fontMetrics().horizontalAdvance("0000.00 of 0000.00 s"), 24)  # no relayout
        self.target_slider, self._target_label = make_slider(0, 100, 50), make_label("Target time 0.50")
        self.target_slider.setToolTip("The instant to show, from the first row's exposure to the last one's")
        self.target_slider.setFixedWidth(150)
        self.target_slider.valueChanged.connect(self._set_target_time)
        file_controls = self.speed_box, self.loop_button, self.in_button, self.out_button, self.time_label
        self._file_widgets = self.timeline, self.back_button, *file_controls
        buttons = self.back_button, self.play_button, self.next_button
        controls = make_row(*buttons, *file_controls, None, self._target_label, self.target_slider)
        make_column(self, self.timeline, controls).setContentsMargins(6, 2, 6, 2)
        self.timeline.seek_requested.connect(self._seek)
        session.changed.connect(self._refresh)
        session.frame_ready.connect(self._show_position)

    def _refresh(self) -> None:
        session = self._session
        self.setEnabled(session.source is not None)
        self.play_button.setText("Pause" if session.is_playing else "Play")
        for widget in self._file_widgets:
            widget.setVisible(session.span_us is not None)
        self._target_label.setEnabled(session.rig is not None)
        self.target_slider.setEnabled(session.rig is not None)
        if session.span_us is None:
            self.speed_box.setCurrentText("1x")
        self.timeline.set_marks(*map(self._to_position, (session.playback.in_us, session.playback.out_us)))
        if (key := (session.source, session.rig and session.rig.offset_us)) != self._rate_key:
            if self._rate_job is not None:
                self._rate_job.cancel()
            self.timeline.set_event_rates([])
            self._rate_key, self._rate_job = key, self._start_rate_job()

    def _start_rate_job(self) -> BackgroundJob | None:
        source, span_us, rig = self._session.source, self._session.span_us, self._session.rig
        if source is None or span_us is None or (rig is None and source.has_frames):
            return None

        def measure_rates(job: BackgroundJob) -> None:
            rates = []
            for rate in sample_event_rates(source, span_us, rig.offset_us if rig else 0, RATE_SAMPLE_COUNT):
                if job.is_cancelled:
                    return
                rates.append(rate)
                if len(rates) % _RATE_BATCH_SIZE == 0:
                    job.post(partial(self.timeline.set_event_rates, rates.copy()))

        return BackgroundJob(measure_rates).start()

    def _to_position(self, timestamp_us: float) -> float:
        first_us, last_us = self._session.span_us or (0, 1)
        return min(max((timestamp_us - first_us) / max(last_us - first_us, 1), 0), 1)

    def _show_position(self, frame: DisplayFrame) -> None:
        if self._session.span_us is not None:
            (first_us, last_us), timestamp_us = self._session.span_us, frame.request.frame.stamp_us
            self.timeline.set_position(self._to_position(timestamp_us))
            self.time_label.setText(f"{(timestamp_us - first_us) / 1e6:.2f} of {(last_us - first_us) / 1e6:.2f} s")

    def _seek(self, position: float) -> None:
        if (player := self._session.player) is not None and (span_us := self._session.span_us) is not None:
            player.transport.seek(span_us[0] + round(position * (span_us[1] - span_us[0])))

    def _step_frame(self, is_forward: bool) -> None:
        if self._session.player is not None:
            self._session.player.transport.step(is_forward)
            self._refresh()

    def _toggle_in_mark(self) -> None:
        now_us, playback = self._session.position_us, self._session.playback
        self._set_marks(
            -inf if playback.in_us == now_us else now_us, playback.out_us if playback.out_us > now_us else inf
        )

    def _toggle_out_mark(self) -> None:
        now_us, playback = self._session.position_us, self._session.playback
        self._set_marks(
            playback.in_us if playback.in_us < now_us else -inf, inf if playback.out_us == now_us else now_us
        )

    def _set_marks(self, in_us: float, out_us: float) -> None:
        self._session.update_playback(in_us=in_us, out_us=out_us)
        self._refresh()

    def _set_target_time(self, percent: int) -> None:
        self._target_label.setText(f"Target time {percent / 100:.2f}")
        self._session.update_options(at=percent / 100)
