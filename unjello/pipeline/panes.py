"""The three images that show a correction: the frame, the events or another view, and the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from unjello.core.events import Packets, accumulate_counts, slice_events
from unjello.core.files import write_atomically
from unjello.model.result import CorrectionResult
from unjello.ops.cpu.registration import EventRegistration
from unjello.ops.cpu.time_reference import shift_event_timestamps
from unjello.pipeline.field_views import draw_disparity, draw_flow, draw_trusted_mask
from unjello.pipeline.legends import BACKGROUND_COLOR, TEXT_COLOR, Legend, draw_legend

_ON_COLOR, _OFF_COLOR = (255, 255, 255), (245, 140, 50)
_EVENT_LEGEND = Legend(((_ON_COLOR, "ON"), (_OFF_COLOR, "OFF")))


class View(StrEnum):
    """What the second pane shows. The values are its titles, and are stored in the window's settings."""

    EVENTS = "Events"
    OVERLAY = "Events over the frame"
    FLOW = "Motion field"
    DISPARITY = "Disparity"
    TRUSTED = "Trusted mask"


@dataclass(frozen=True)
class DisplayOptions:
    view: View = View.EVENTS
    accumulation_us: float = 4000


class Panes(NamedTuple):
    """8-bit BGR images of one size."""

    frame: np.ndarray
    analysis: np.ndarray
    corrected: np.ndarray | None
    view: View  # of `analysis`: the events, if the requested view needs a result and there is none
    legend: Legend

    def get_titles(self) -> tuple[str, str, str]:
        return "Rolling shutter", self.view, "Not corrected" if self.corrected is None else "Corrected"

    def stack_images(self, transform: Callable[[np.ndarray], np.ndarray] | None = None) -> np.ndarray:
        """Return one image of the titled panes side by side. `transform` is applied to each pane."""
        corrected = np.full_like(self.frame, BACKGROUND_COLOR) if self.corrected is None else self.corrected
        images = self.frame, self.analysis, corrected
        return stack_with_titles([*map(transform, images)] if transform else images, self.get_titles())


def stack_with_titles(images: Sequence[np.ndarray], titles: Sequence[str]) -> np.ndarray:
    padded = [cv2.copyMakeBorder(image, 30, 0, 2, 2, cv2.BORDER_CONSTANT, value=BACKGROUND_COLOR) for image in images]
    for image, title in zip(padded, titles, strict=True):
        cv2.putText(image, str(title), (8, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.6, TEXT_COLOR, 1, cv2.LINE_AA)
    return np.hstack(padded)


def draw_side_by_side(
    result: CorrectionResult, transform: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """Return the frame, its events and the corrected image as one BGR image. `transform` is applied to each."""
    registration = EventRegistration(result.request, result.get_disparity())
    return add_result(draw_input_panes(registration, DisplayOptions()), result, View.EVENTS).stack_images(transform)


def draw_input_panes(registration: EventRegistration, options: DisplayOptions) -> Panes:
    """Draw all that needs no result, so that it can run during the correction."""
    request, accumulation_us = registration.request, options.accumulation_us
    if options.view is View.OVERLAY:
        view, analysis = View.OVERLAY, draw_overlay(registration, accumulation_us)
    else:
        view, analysis = (
            View.EVENTS,
            _draw_events(registration, request.packets, request.event_target_us, accumulation_us),
        )
    return Panes(request.frame.to_bgr8(), analysis, None, view, _EVENT_LEGEND)


def add_result(panes: Panes, result: CorrectionResult | None, view: View) -> Panes:
    if result is None:
        return panes
    match view:
        case View.FLOW:
            analysis, legend = draw_flow(result)
        case View.DISPARITY:
            analysis, legend = draw_disparity(result.request, result.get_disparity())
        case View.TRUSTED:
            analysis, legend = draw_trusted_mask(result)
        case _:
            analysis, legend = panes.analysis, panes.legend
    return Panes(panes.frame, analysis, result.output.to_bgr8(), view, legend)


def save_snapshot(panes: Panes, path: Path) -> None:
    """Write the panes as a PNG file, with the legend under the second one."""
    image = panes.stack_images()
    width_px = image.shape[1] // 3
    footer = np.hstack([draw_legend(legend, width_px) for legend in (Legend(), panes.legend, Legend())])
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", np.vstack([image, footer]))[1].data)


def draw_overlay(registration: EventRegistration, accumulation_us: float) -> np.ndarray:
    """Draw over each row of the frame the events of that row's time. With a correct rig, they lie on its edges."""
    request, delays_us = registration.request, registration.row_delay_us
    first_row_us = request.rig.shutter.compute_target_time_us(request.frame, 0) + request.rig.offset_us
    start_us, end_us = first_row_us - accumulation_us, first_row_us + request.rig.shutter.readout_us + accumulation_us
    packets = shift_event_timestamps(slice_events(request.packets, start_us, end_us), request.event_size, delays_us)
    events = _draw_events(registration, packets, first_row_us, accumulation_us)
    return cv2.addWeighted(cv2.cvtColor(request.frame.grey, cv2.COLOR_GRAY2BGR), 0.55, events, 0.9, -25)


def draw_event_counts(counts: np.ndarray) -> np.ndarray:
    """Return the BGR image of (H, W) int8 counts of ON events minus OFF events."""
    return cv2.applyColorMap(counts.view(np.uint8), _EVENT_PALETTE)


def _make_event_palette() -> np.ndarray:
    """Return a color for each int8 count, indexed by its unsigned byte."""
    counts = np.arange(256, dtype=np.uint8).view(np.int8).astype(float)[:, None]
    weights, colors = 1 - 0.4 ** np.abs(counts), np.where(counts > 0, _ON_COLOR, _OFF_COLOR)
    return (BACKGROUND_COLOR + (colors - BACKGROUND_COLOR) * weights).astype(np.uint8)[:, None]


_EVENT_PALETTE = _make_event_palette()


def _draw_events(
    registration: EventRegistration, packets: Packets, center_us: float, accumulation_us: float
) -> np.ndarray:
    """Draw the events around `center_us`, on the event clock, on the frame's pixel grid."""
    counts = np.zeros(registration.request.event_size[::-1], np.int8)
    for packet in slice_events(packets, center_us - accumulation_us / 2, center_us + accumulation_us / 2):
        accumulate_counts(counts, packet, -1)
    return draw_event_counts(registration.remap_to_frame(counts.view(np.uint8), cv2.INTER_NEAREST).view(np.int8))
