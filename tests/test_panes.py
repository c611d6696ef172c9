from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest
from helpers import make_blank_frames, make_memory_source

from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.disparity import Disparity
from unjello.core.memory_source import MemorySource
from unjello.core.rig import Rig
from unjello.core.shutter import Shutter
from unjello.drivers.files.recording import open_recording
from unjello.estimation.stream_state import StreamState
from unjello.model.result import CorrectionFields, CorrectionResult
from unjello.ops.cpu.registration import EventRegistration
from unjello.pipeline.field_views import draw_disparity, draw_flow, draw_trusted_mask
from unjello.pipeline.panes import DisplayOptions, View, add_result, draw_input_panes, save_snapshot
from unjello.pipeline.preview import BlankFrameSource, sample_event_rates
from unjello.pipeline.signal_metrics import measure_signal
from unjello.pipeline.synchronizer import read_clip, synchronize

EPOCH_US = 1_798_000_000_000_000
SIZE = (320, 160)


def shift_timestamps(clip, shift_us):
    packets = [packet.copy() for packet in clip.packets]
    for packet in packets:
        packet["t"] += shift_us
    frames = [replace(frame, stamp_us=frame.stamp_us + shift_us) for frame in clip.frame_list]
    return MemorySource(frames, packets, clip.event_size, clip.rig)


def make_request(rig=None):
    source = make_memory_source(make_blank_frames([0, 30_000], size=SIZE), [], SIZE)
    return next(synchronize(source, rig or Rig(Shutter(20_000))))


def make_result(flow_px):
    request, flows = make_request(), np.zeros((4, *SIZE[::-1]), np.float32)
    flows[0::2], flows[1::2] = flow_px
    plane = np.zeros(SIZE[::-1], np.uint8)
    fields = CorrectionFields(flows, plane, plane, np.ones((20, 40), np.float32))
    return CorrectionResult(request.frame, request, False, lambda: fields)


def make_disparity(left_px, right_px):
    """Its top rows have no confidence."""
    disparity_px = np.repeat(np.float32([[left_px, right_px]]), 20, 1).repeat(20, 0)
    confidence = np.ones_like(disparity_px)
    confidence[:5] = 0
    return Disparity(np.dstack([disparity_px, 0 * disparity_px]), disparity_px, confidence, 0 * confidence)


def find_legend_label(legend, pixel):
    return min(legend.entries, key=lambda entry: np.abs(np.subtract(entry[0], pixel, dtype=float)).sum())[1]


def test_every_view_and_metric_is_the_same_at_epoch_timestamps(recording, backend, tmp_path):
    source = open_recording(recording)
    clip, outputs = read_clip(source, source.rig, -np.inf, 100_000), []
    for shifted in (clip, shift_timestamps(clip, EPOCH_US)):
        request = next(islice(synchronize(shifted, shifted.rig), 1, None))
        result = backend.correct(request, backend.update_state(request, StreamState()))
        panes = [
            add_result(draw_input_panes(EventRegistration(request), DisplayOptions(view)), result, view)
            for view in View
        ]
        rates = list(sample_event_rates(shifted, shifted.get_frame_span_us(), 0, 4))
        outputs.append((panes, measure_signal(request), rates, len(list(BlankFrameSource(shifted).read_frames()))))
    (panes, metrics, rates, frame_count), (epoch_panes, epoch_metrics, epoch_rates, epoch_frame_count) = outputs
    for expected, actual in zip(panes, epoch_panes, strict=True):
        assert cv2.PSNR(expected.analysis, actual.analysis) > 45, expected.view
    assert len({pane.analysis.tobytes() for pane in panes}) == len(View)
    assert (epoch_metrics, epoch_rates, epoch_frame_count) == (metrics, pytest.approx(rates, rel=0.01), frame_count)
    save_snapshot(panes[2], tmp_path / "snapshot.png")
    legend_colors = set(map(tuple, cv2.imread(str(tmp_path / "snapshot.png"))[-12].tolist()))
    assert legend_colors >= {color for color, _ in panes[2].legend.entries}


def test_overlay_shows_the_events_of_a_real_recording_with_epoch_timestamps(real_recordings):
    source = open_recording(real_recordings / "davis346_cradle.aedat4")
    request = next(islice(synchronize(source, Rig(Shutter(0))), 3, None))
    assert request.frame.stamp_us > 1e15
    with_events, without_events = (
        draw_input_panes(EventRegistration(shown), DisplayOptions(View.OVERLAY)).analysis
        for shown in (request, replace(request, packets=()))
    )
    assert (with_events != without_events).any(2).sum() > 100


@pytest.mark.parametrize(
    ("flow_px", "expected"), [((-20, 0), "right"), ((20, 0), "left"), ((0, -20), "down"), ((0, 20), "up")]
)
def test_flow_color_matches_the_legend_for_the_direction_that_pixels_moved(flow_px, expected):
    image, legend = draw_flow(make_result(flow_px))
    assert find_legend_label(legend, image[50, 50] * 1.6) == expected


def test_trusted_view_tints_the_pixels_that_no_frame_saw():
    image, legend = draw_trusted_mask(make_result((32, 0)))
    assert (image[:, :286, 2].max(), image[:, 290:, 2].min() > 150) == (0, True)
    assert legend.entries[0][1] == "not trusted: 10% of pixels"


def test_disparity_colors_match_the_legend():
    image, legend = draw_disparity(make_request(), make_disparity(-6, 30))
    labels = [find_legend_label(legend, image[row, column]) for row, column in ((100, 50), (100, 270))]
    assert labels == ["-6", "30 px"]
    assert np.ptp(image[:30]) == 0
    assert "No disparity" in draw_disparity(make_request(), None)[1].caption


def test_disparity_is_shown_as_depth_with_a_stereo_calibration():
    camera = CameraIntrinsics.from_camera_info(*SIZE, "plumb_bob", [0] * 5, [300, 0, 159.5, 0, 300, 79.5, 0, 0, 1])
    transform = ((1, 0, 0, 0.05), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1))
    rig = Rig(Shutter(20_000), frame_intrinsics=camera, event_intrinsics=camera, frame_to_event=transform)
    image, legend = draw_disparity(make_request(rig), make_disparity(300 * 0.05 / 0.6, 300 * 0.05 / 5))
    assert [find_legend_label(legend, image[100, column]) for column in (50, 270)] == ["0.6", "5"]
    assert legend.entries[-2][1] == "10 m"
