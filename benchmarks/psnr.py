"""Mean PSNR of a recording's corrected frames against the ground truth, with and without the next frame.

python benchmarks/psnr.py RECORDING GROUND_TRUTH_DIRECTORY [READOUT_MS]
"""

import sys
from pathlib import Path

import cv2
import numpy as np

import unjello

recording, directory, *readout = sys.argv[1:]
for use_next_frame in (True, False):
    outputs = unjello.correct(
        recording, readout_ms=float(readout[0]) if readout else None, use_next_frame=use_next_frame
    )
    ground_truths = (cv2.imread(str(path)) for path in sorted(Path(directory).glob("*.png")))
    mean_db = np.mean([cv2.PSNR(output.to_bgr8(), image) for output, image in zip(outputs, ground_truths, strict=True)])
    print(f"{'with' if use_next_frame else 'without'} the next frame: {mean_db:.2f} dB")
