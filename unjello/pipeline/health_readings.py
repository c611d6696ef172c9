"""The text of the Health tab and the status bar: each reading, with advice when it is out of range."""

import shutil
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from unjello.core.source import Source
from unjello.pipeline.health import HealthMonitor
from unjello.pipeline.player import DisplayFrame, Player
from unjello.pipeline.signal_metrics import SignalMetrics

_DROP_SAMPLE_COUNT, _MAX_RECENT_DROP_COUNT = 30, 10
MAX_EXPOSURE_US = 10_000
_MIN_DISK_TIME_S = 120


class Reading(NamedTuple):
    name: str
    value: str
    advice: str = ""


class HealthReporter:
    def __init__(self, source: Source, player: Player, monitor: HealthMonitor) -> None:
        self._source, self._player, self._monitor = source, player, monitor
        self._initial_skipped_count = source.skipped_frames
        self._gap_ends_us: dict[int, int] = {}  # by start; a live source keeps only its latest gaps
        self._recent_drop_counts = deque[int](maxlen=_DROP_SAMPLE_COUNT)

    def format_status(self) -> str:
        source, frame = self._source, self._monitor.frame
        if frame is None:
            return ""
        parts = [self._format_frame_rate(), f"latency {self._format_latency(frame)}"]
        if source.has_frames:
            drop_count = self._player.counts.dropped + self._get_skipped_count()
            if source.is_endless:
                parts.append(f"{drop_count} dropped")
            elif drop_count:
                parts.append(f"{drop_count} skipped to hold the speed")
            parts.append("{}x{}".format(*frame.request.frame.size))
        if source.has_frames and not frame.request.has_events:
            parts.append("no events: frames only" if frame.is_corrected else "no events")
        else:
            parts.append("all events" if frame.subsample_stride == 1 else f"1 event in {frame.subsample_stride**2}")
        if source.get_event_gaps_us():
            parts.append(f"event gaps: {self._format_event_gaps()}")
        if source.recorder is not None and source.recorder.is_running:
            parts += source.recorder.describe_losses()
        return "   |   ".join(parts)

    def get_readings(self) -> list[Reading]:
        """Only those that apply to the source."""
        source, frame, metrics = self._source, self._monitor.frame, self._monitor.metrics
        if frame is None or metrics is None:
            return []
        readings = [Reading("Display", self._format_frame_rate()), Reading("Latency", self._format_latency(frame))]
        if source.has_frames:
            readings += self._get_frame_readings(frame, metrics)
        if source.has_events:
            readings += self._get_event_readings(frame, metrics)
        if source.has_frames and source.has_events:
            readings += [self._get_trigger_reading(frame), self._get_quality_reading(frame)]
        if source.recorder is not None and source.recorder.is_running:
            readings += self._get_recording_readings()
        return readings

    def _get_frame_readings(self, frame: DisplayFrame, metrics: SignalMetrics) -> Iterator[Reading]:
        counts, report, skipped_count = self._player.counts, self._player.report, self._get_skipped_count()
        overloaded_count = counts.overloaded + skipped_count
        self._recent_drop_counts.append(overloaded_count + counts.stale)
        causes = {"by the model": overloaded_count, "by the screen": counts.unread, "too old": counts.stale}
        yield _make_reading(
            "Dropped" if self._source.is_endless else "Not shown",
            ", ".join(f"{count} {cause}" for cause, count in causes.items() if count) or "none",
            self._recent_drop_counts[-1] - self._recent_drop_counts[0] > _MAX_RECENT_DROP_COUNT,
            "Lower the frame rate or size, or choose a faster model or device."
            if self._source.is_endless
            else "Playback skips frames to hold its speed. Exports include all of them.",
        )
        lost_count = report.lost_frame_count
        yield _make_reading(
            "Lost frames",
            str(lost_count or "none"),
            lost_count > report.frame_count / 100,
            "Check the frame camera's cable, and give it a USB port of its own.",
        )
        exposure_us = frame.request.frame.exposure_us
        yield _make_reading(
            "Exposure",
            f"{exposure_us / 1e3:.3g} ms" if exposure_us else "not reported",
            exposure_us > MAX_EXPOSURE_US,
            "A long exposure blurs motion, and events remove only part of the blur. Add light or gain, and expose for "
            f"{MAX_EXPOSURE_US // 1000} ms or less.",
        )
        clipped = metrics.clipped_fraction
        yield _make_reading("Highlights", f"{clipped:.0%} clipped", clipped > 0.15, "Shorten the exposure.")

    def _get_event_readings(self, frame: DisplayFrame, metrics: SignalMetrics) -> Iterator[Reading]:
        yield _make_reading(
            "Events",
            f"{metrics.events_per_s / 1e6:.2f} million/s",
            not frame.request.has_events and (self._source.is_live or frame.is_corrected),
            "There are none for this frame. In a moving scene, check the event camera and the clock offset.",
        )
        yield _make_reading(
            "Event gaps",
            self._format_event_gaps(),
            bool(self._source.get_event_gaps_us()),
            "Events were lost. Set a rate limit or raise the contrast thresholds, and close other programs.",
        )
        yield _make_reading(
            "Saturation",
            f"{metrics.empty_row_fraction:.0%} of rows empty",
            metrics.empty_row_fraction > 0.02,
            "Raise the contrast thresholds, or set a rate limit.",
        )
        if frame.is_corrected:  # they are found by the sensor fit
            hot_count = len({*map(tuple, frame.state.sensor_model.hot.tolist())})
            yield _make_reading(
                "Hot pixels",
                str(hot_count or "none"),
                hot_count > 500,
                "They are ignored, but take bandwidth. Raise the contrast thresholds or cool the camera.",
            )
        yield _make_reading(
            "Flicker",
            f"{metrics.flicker_hz} Hz" if metrics.flicker_hz else "none",
            bool(metrics.flicker_hz),
            "Use daylight or DC lamps, or turn on anti-flicker.",
        )

    def _get_trigger_reading(self, frame: DisplayFrame) -> Reading:
        report = self._player.report
        if frame.request.rig.clock.pulse_edge is not None:
            return _make_reading(
                "Triggers",
                f"{report.matched_count} of {report.frame_count} matched, {report.spurious_pulse_count} spurious",
                report.unmatched_count + report.spurious_pulse_count > 2 + report.frame_count / 20,
                "Check the trigger line, its ground and the strobe setting.",
            )
        if not self._monitor.has_trigger_pulses:
            return Reading("Triggers", "checking" if self._monitor.has_trigger_pulses is None else "no pulses")
        return Reading("Triggers", "pulses found, " + ("not used" if frame.is_corrected else "not calibrated yet"))

    def _get_quality_reading(self, frame: DisplayFrame) -> Reading:
        monitor, backend = self._monitor, self._player.options.backend
        if not frame.is_corrected:
            value = "needs calibration"
        elif backend is not None and not backend.capabilities.uses_events:
            value = "needs a model that uses events"
        elif (quality := monitor.quality) is not None:
            value = f"{quality.psnr_db:.1f} dB"
        elif monitor.is_scene_still:
            value = "needs motion"
        elif not self._player.use_next_frame:
            value = "needs the next frame"
        else:
            value = "measuring" if self._player.transport.is_playing else "measured during playback"
        return Reading("Quality", value, monitor.suggestion or "")

    def _get_recording_readings(self) -> Iterator[Reading]:
        recorder = self._source.recorder
        remaining_s, free_bytes = recorder.remaining_s, shutil.disk_usage(recorder.directories[0]).free
        yield Reading("Recording", f"{recorder.frame_count} frames", " ".join(recorder.describe_losses()))
        yield _make_reading(
            "Free disk",
            f"{free_bytes / 1e9:.0f} GB" + ("" if remaining_s is None else f", {remaining_s / 60:.0f} min"),
            remaining_s is not None and remaining_s < _MIN_DISK_TIME_S,
            "Recording will stop when the disk is full.",
        )

    def _get_skipped_count(self) -> int:
        return self._source.skipped_frames - self._initial_skipped_count

    def _format_event_gaps(self) -> str:
        self._gap_ends_us.update(self._source.get_event_gaps_us())
        gaps_us = self._gap_ends_us.items()
        total_s = sum(end_us - start_us for start_us, end_us in gaps_us) / 1e6
        return f"{len(gaps_us)}, {total_s:.2f} s in all" if gaps_us else "none"

    def _format_frame_rate(self) -> str:
        if not self._player.transport.is_playing:
            return "paused"
        return "starting" if (rate := self._monitor.frame_rate) is None else f"{rate:.1f} frames/s"

    def _format_latency(self, frame: DisplayFrame) -> str:
        if (latency_s := self._monitor.latency_s) is None:
            return "unknown"
        return f"{latency_s * 1e3:.0f} ms ({(latency_s + frame.data_delay_s) * 1e3:.0f} ms from exposure)"


def _make_reading(name: str, value: str, is_out_of_range: bool, advice: str) -> Reading:
    return Reading(name, value, advice if is_out_of_range else "")
