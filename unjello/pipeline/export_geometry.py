"""Puts a correction's image, maps and events on one output pixel grid: undistorted and upright, as requested."""

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from unjello.core.alignment import make_pixel_grid
from unjello.core.camera_geometry import CameraIntrinsics
from unjello.core.depth import compute_depth_m, has_metric_baseline
from unjello.core.errors import UnjelloError
from unjello.core.events import Packets, Size
from unjello.core.rig import Rig
from unjello.model.result import CorrectionResult
from unjello.ops.cpu.registration import register_events
from unjello.pipeline.export_options import ExportOptions
from unjello.pipeline.panes import draw_side_by_side
from unjello.pipeline.sinks.dataset import OutputImage
from unjello.pipeline.sinks.video_properties import Orientation

_DEPTH_GRID_WIDTH = 160  # triangulation is iterative, and the disparity is no finer than this
_MAX_OCCLUSION = 0.5


class OutputRenderer:
    def __init__(self, rig: Rig, options: ExportOptions, orientation: Orientation) -> None:
        if options.with_depth and not has_metric_baseline(rig):
            raise UnjelloError(
                "`with_depth=True` needs both cameras' intrinsics and their baseline. Import a stereo calibration: "
                "unjello calibrate RECORDING --import FILE --out rig.toml"
            )
        self._rig, self._options, self.orientation = rig, options, orientation
        self._distorted_camera = rig.get_frame_intrinsics() if options.undistort else None

    def get_intrinsics(self, size: Size) -> CameraIntrinsics | None:
        """Return the intrinsics of output images of `size`, before `orientation`; None if they are unknown."""
        intrinsics = self._rig.frame_intrinsics and self._rig.frame_intrinsics.resize(size)
        return intrinsics.get_pinhole() if intrinsics and self._options.undistort else intrinsics

    def render_image(self, result: CorrectionResult) -> OutputImage:
        frame, options = result.output, self._options
        if options.panes:
            image = draw_side_by_side(result, self.orientation.transform_image)
            return OutputImage(replace(frame, image=image, bits=0))
        image = self._transform(frame.image, cv2.INTER_CUBIC)
        if options.undistort and frame.bits:
            image = image.clip(max=frame.white_level)  # cubic interpolation overshoots
        output = OutputImage(replace(frame, image=image))
        if options.with_masks:
            output = output._replace(mask=self._transform(result.get_trusted_mask().astype(np.uint8)) > 0)
        if options.with_disparity or options.with_depth:
            disparity, depth_mm = _compute_depth_maps(result, options.with_depth)
            output = output._replace(
                disparity=self._transform(disparity) if options.with_disparity else None,
                depth_mm=self._transform(depth_mm) if options.with_depth else None,
            )
        return output

    def register_events(self, packets: Packets, result: CorrectionResult) -> list[np.ndarray]:
        """Return the events in output pixel coordinates. `packets` may be modified."""
        size, registered = result.output.size, []
        for packet in register_events(packets, result.request, result.get_disparity()):
            if self._distorted_camera:
                pixels, is_inside = _compute_undistorted_pixels(self._distorted_camera.resize(size))
                packet = packet[is_inside[packet["y"], packet["x"]]]
                packet["x"], packet["y"] = pixels[packet["y"], packet["x"]].T
            if any(self.orientation):
                packet["x"], packet["y"] = self.orientation.transform_points(packet["x"].copy(), packet["y"], size)
            registered.append(packet)
        return registered

    def _transform(self, image: np.ndarray, interpolation: int = cv2.INTER_NEAREST) -> np.ndarray:
        undistorted = self._distorted_camera.undistort(image, interpolation) if self._distorted_camera else image
        return self.orientation.transform_image(undistorted)


def _compute_depth_maps(result: CorrectionResult, needs_depth: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `OutputImage.disparity` and `.depth_mm` on the corrected image's grid. Both are 0 where unknown."""
    (width, height), disparity = result.output.size, result.get_disparity()
    maps: np.ndarray = np.zeros((height, width, 3), np.float32)
    if disparity is not None:
        maps[..., 0], maps[..., 1] = disparity.disparity_px, disparity.confidence * (1 - disparity.occlusion)
        if needs_depth:
            grid_size = _DEPTH_GRID_WIDTH, max(2, _DEPTH_GRID_WIDTH * height // width)
            depth_m = compute_depth_m(result.request.rig, disparity.resize(grid_size))
            assert depth_m is not None
            inverse_depth = cv2.resize(np.nan_to_num(1 / depth_m, posinf=0), (width, height))
            is_known = (inverse_depth > 1000 / np.iinfo(np.uint16).max) & (disparity.occlusion < _MAX_OCCLUSION)
            np.divide(1000, inverse_depth, out=maps[..., 2], where=is_known)
        # The disparity is on the rolling-shutter frame's grid.
        maps = cv2.remap(maps, make_pixel_grid((width, height)) + result.get_flow(), None, cv2.INTER_NEAREST)
    return np.ascontiguousarray(maps[..., :2]), maps[..., 2].round().astype(np.uint16)


@lru_cache(maxsize=1)
def _compute_undistorted_pixels(camera: CameraIntrinsics) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's (H, W, 2) undistorted pixel, and whether that is inside the image."""
    rays = camera.unproject(make_pixel_grid(camera.size).astype(float))
    pixels = np.rint(camera.get_pinhole().project(rays))
    is_inside = ((pixels >= 0) & (pixels < camera.size)).all(2) & (rays[..., 2] > 0)
    return np.where(is_inside[..., None], pixels, 0).astype(np.uint16), is_inside
