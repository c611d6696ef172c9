"""Detects corners in live corrected frames, inside the confidence mask.

python examples/opencv_loop.py [EVENT_CAMERA FRAME_CAMERA]    default: the simulated cameras
"""

import sys
from itertools import islice

import cv2
import numpy as np

import unjello

event_camera, frame_camera = sys.argv[1:] or ("simulated-events", "simulated-frames")
for frame in islice(unjello.stream(event_camera, frame_camera), 60):
    corners = cv2.goodFeaturesToTrack(frame.grey, 200, 0.01, 8, mask=frame.trusted.astype(np.uint8))
    print(frame.stamp_us, 0 if corners is None else len(corners), f"corners, {frame.trusted.mean():.0%} trusted")
