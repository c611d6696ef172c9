"""Output formats. Every output is written to a temporary directory and moved into place when it is complete."""

from unjello.pipeline.sinks.png import check_png_directory, write_pngs
from unjello.pipeline.sinks.video import SLOW_MOTION_FPS, VIDEO_SUFFIXES, is_video, write_video

__all__ = ["SLOW_MOTION_FPS", "VIDEO_SUFFIXES", "check_png_directory", "is_video", "write_pngs", "write_video"]
