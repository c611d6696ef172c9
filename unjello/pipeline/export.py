"""Corrects a recording and writes a video, a bag or a directory: the path of `correct` and of the window's Export."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, count

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.core.rig import Rig
from unjello.core.source import Source
from unjello.model.backends.base import Backend
from unjello.model.result import CorrectionResult
from unjello.pipeline.clock import SyncReport
from unjello.pipeline.correction import OutputSchedule, start_correction
from unjello.pipeline.export_geometry import OutputRenderer
from unjello.pipeline.export_options import ExportOptions, check_export, select_output_patterns
from unjello.pipeline.image_clock import ImageClockStream
from unjello.pipeline.sinks import dataset, video
from unjello.pipeline.sinks.audio import AudioSource, count_audio_streams
from unjello.pipeline.sinks.dataset import OutputImage
from unjello.pipeline.sinks.directory import find_output_files, write_directory
from unjello.pipeline.sinks.video_properties import Orientation, read_video_properties


@dataclass
class ExportSummary:
    image_count: int = 0
    without_event_count: int = 0  # images that were corrected from frames alone
    notes: list[str] = field(default_factory=list)


def export_source(
    source: Source,
    rig: Rig,
    backend: Backend,
    schedule: OutputSchedule,
    options: ExportOptions,
    progress: ProgressCallback = ignore_progress,
) -> ExportSummary:
    """Write the output of `options`. Nothing appears or changes at `options.out` unless the export succeeds."""
    check_export(source, schedule, options)
    return _Export(source, rig, schedule, options, progress).run(backend)


class _Export:
    def __init__(
        self, source: Source, rig: Rig, schedule: OutputSchedule, options: ExportOptions, progress: ProgressCallback
    ) -> None:
        self._source, self._rig, self._schedule, self._options = source, rig, schedule, options
        self._progress, self._summary = progress, ExportSummary()
        self._streams: list[ImageClockStream] = []
        self._frame_span_us = source.get_frame_span_us() or (0, 0)
        # A video keeps the display matrix as a tag, and a robotics dataset needs the camera's own axes.
        self._properties = read_video_properties(source.video_path)
        is_upright = options.kind == "png" or options.panes
        self._renderer = OutputRenderer(rig, options, self._properties.orientation if is_upright else Orientation())
        if is_upright:
            self._properties = self._properties.remove_orientation()

    def run(self, backend: Backend) -> ExportSummary:
        def render(result: CorrectionResult) -> tuple[CorrectionResult, OutputImage]:
            return result, self._renderer.render_image(result)

        sync_report = SyncReport()
        with start_correction(self._source, self._rig, backend, render, self._schedule, sync_report) as scheduler:
            outputs = iter(scheduler)
            if (first := next(outputs, None)) is None:
                raise UnjelloError(f"{self._source.name} has no frames in the selected range.")
            write = {"video": self._write_video, "bag": self._write_bag}.get(self._options.kind, self._write_directory)
            write(self._track_outputs(chain([first], outputs)), first[0])
        self._summary.notes[:0] = sync_report.describe_mismatches()
        return self._summary

    def _track_outputs(self, outputs: Iterator[tuple[CorrectionResult, OutputImage]]) -> Iterator[OutputImage]:
        """Yield the images, while counting them, reporting progress and advancing the event and IMU streams."""
        first_us = max(self._frame_span_us[0], self._schedule.start_us)
        duration_us = max(min(self._frame_span_us[1], self._schedule.end_us) - first_us, 1)
        summary, without_disparity_count = self._summary, 0
        for result, image in outputs:
            self._progress("Correcting", min(max((result.request.frame.stamp_us - first_us) / duration_us, 0), 1))
            summary.image_count += 1
            summary.without_event_count += not result.request.has_events
            if self._options.with_disparity or self._options.with_depth:
                without_disparity_count += result.get_disparity() is None
            for stream in self._streams:
                stream.advance(result)
            yield image
        for stream in self._streams:
            stream.finish()
        if without_disparity_count:
            summary.notes.append(f"No parallax was measured in {without_disparity_count} images; their maps are 0.")

    def _write_video(self, images: Iterator[OutputImage], first: CorrectionResult) -> None:
        schedule, options = self._schedule, self._options
        bit_depth = video.get_bit_depth(first.output, self._properties)
        if bit_depth > video.MAX_LOSSY_BIT_DEPTH and not options.lossless and not options.panes:
            self._summary.notes.append(
                f"The video has {video.MAX_LOSSY_BIT_DEPTH} of the frames' {bit_depth} bits; `lossless=True` keeps all."
            )
        fps = video.SLOW_MOTION_FPS if schedule.times_us is not None else video.get_playback_fps(schedule.fps)
        frames, audio = (image.frame for image in images), self._select_audio(first, fps)
        video.write_video(options.out, frames, fps, self._properties, audio, options.lossless)

    def _select_audio(self, first: CorrectionResult, playback_fps: float | None) -> AudioSource | None:
        path, schedule = self._source.video_path, self._schedule
        if path is None:
            return None
        stream_count, decodable_count = count_audio_streams(path)
        if stream_count and schedule.times_us is not None:
            self._summary.notes.append("The audio is left out, because `times_us` has no constant playback speed.")
            return None
        if decodable_count < stream_count:
            self._summary.notes.append(f"Audio streams that FFmpeg cannot decode: {stream_count - decodable_count}.")
        speed = playback_fps / schedule.fps if playback_fps and schedule.fps else 1.0
        return AudioSource(path, (first.request.frame.stamp_us - self._frame_span_us[0]) / 1e6, speed)

    def _write_bag(self, images: Iterator[OutputImage], first: CorrectionResult) -> None:
        from unjello.drivers.ros.bag_writer import BagWriter

        with BagWriter(self._options.out, self._source, self._schedule.start_us, self._schedule.end_us) as writer:
            if not writer.copies_topics:
                self._add_imu_stream(writer.write_imu)
            for image in images:
                writer.write_frame(image.frame, self._renderer.get_intrinsics(image.frame.size), image.mask)

    def _write_directory(self, images: Iterator[OutputImage], first: CorrectionResult) -> None:
        options, size, times_us = self._options, first.output.size, self._schedule.times_us
        if options.euroc:
            numbered_images = ((1000 * image.frame.stamp_us, image) for image in images)
        else:  # images are computed in time order, and numbered in the order of `times_us`
            numbers = count() if times_us is None else iter(np.argsort(times_us, kind="stable").tolist())
            numbered_images = ((next(numbers), image) for image in images)
        patterns, other_patterns = select_output_patterns(self._source, options)
        with write_directory(options.out, patterns) as directory, ExitStack() as stack:
            if options.with_events:
                from unjello.pipeline.sinks.event_hdf5 import open_event_writer

                path = dataset.make_file_path(directory, options.layout.events)
                event_size = self._renderer.orientation.transform_size(size)
                self._add_event_stream(stack.enter_context(open_event_writer(path, event_size)))
            if options.layout.imu in patterns:
                self._add_imu_stream(stack.enter_context(dataset.open_euroc_imu_writer(directory)))
            entries = dataset.write_images(directory, options.layout, numbered_images, self._properties)
            if options.with_stamps:
                dataset.write_timestamps(directory, entries)
            if options.euroc:
                timestamps_ns, intrinsics = [number for number, _ in entries], self._renderer.get_intrinsics(size)
                dataset.write_euroc_camera(directory, timestamps_ns, size, intrinsics, self._rig.imu_to_frame)
        for pattern in other_patterns:
            if find_output_files(options.out, [pattern]):
                self._summary.notes.append(f"{options.out / pattern.replace('#', '*')} is not from this run.")

    def _add_imu_stream(self, write_samples: Callable[[np.ndarray], None]) -> None:
        def write(packets: list[np.ndarray], _result: CorrectionResult) -> None:
            write_samples(np.concatenate(packets))

        self._streams.append(ImageClockStream(self._source.read_imu, write, self._schedule))

    def _add_event_stream(self, write_events: Callable[[np.ndarray], None]) -> None:
        def write(packets: list[np.ndarray], result: CorrectionResult) -> None:
            if registered := self._renderer.register_events(packets, result):
                write_events(np.concatenate(registered))

        self._streams.append(ImageClockStream(self._source.read_events, write, self._schedule))
