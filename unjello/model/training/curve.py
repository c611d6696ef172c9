"""Writes a training run's validation curve as a table and as a plot."""

from pathlib import Path

import cv2
import numpy as np

_WIDTH, _HEIGHT, _MARGIN = 720, 400, 64


def save_curve(directory: Path, curve: list[tuple[int, float]]) -> None:
    rows = "".join(f"{step},{psnr_db:.3f}\n" for step, psnr_db in curve)
    (directory / "validation.csv").write_text("step,psnr_db\n" + rows)
    steps, psnrs_db = np.array(curve).T
    min_db, max_db = np.floor(psnrs_db.min()), np.floor(psnrs_db.max()) + 1

    def map_to_pixel(step: float, psnr_db: float) -> tuple[int, int]:
        x, y = step / steps[-1], (psnr_db - min_db) / (max_db - min_db)
        return round(_MARGIN + x * (_WIDTH - 2 * _MARGIN)), round(_HEIGHT - _MARGIN - y * (_HEIGHT - 2 * _MARGIN))

    image = np.full((_HEIGHT, _WIDTH, 3), 255, np.uint8)
    labels = [
        (f"{steps[-1]:.0f} steps", (_WIDTH - 2 * _MARGIN, _HEIGHT - 36)),
        (f"Validation PSNR {psnrs_db[-1]:.2f} dB", (_MARGIN, 36)),
    ]
    for psnr_db in np.linspace(min_db, max_db, 5):
        cv2.line(image, map_to_pixel(0, psnr_db), map_to_pixel(steps[-1], psnr_db), (220, 220, 220))
        labels.append((f"{psnr_db:.2f}", (10, map_to_pixel(0, psnr_db)[1] + 5)))
    for text, position in labels:
        cv2.putText(image, text, position, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    points = np.array([map_to_pixel(*point) for point in curve], np.int32)
    cv2.polylines(image, [points], False, (200, 100, 20), 2, cv2.LINE_AA)
    (directory / "validation.png").write_bytes(cv2.imencode(".png", image)[1].tobytes())
