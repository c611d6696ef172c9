"""Scores models on a benchmark, and writes a table and a sheet of example images."""

import csv
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from unjello.core.errors import UnjelloError
from unjello.core.files import check_output_directory, write_atomically
from unjello.core.progress import ProgressCallback, ignore_progress
from unjello.drivers.files.benchmarks import find_sequences
from unjello.model.backends.base import Backend
from unjello.model.backends.loading import load_backend
from unjello.pipeline.correction import correct_source
from unjello.pipeline.panes import stack_with_titles

TABLE_NAME, SHEET_NAME = "scores.csv", "sheet.png"
_MAX_SHEET_ROW_COUNT, _THUMBNAIL_WIDTH_PX = 12, 400
_MAX_PSNR_DB = 100.0  # for equal images

Metric = Callable[[np.ndarray, np.ndarray], float]
_Scores = dict[str, dict[str, list[list[float]]]]  # by model, sequence, frame and metric


def evaluate_models(
    root: Path,
    models: Sequence[str],
    output_directory: Path,
    device: str,
    with_lpips: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, dict[str, float]]:
    """Return each metric's mean over all frames, by model. No `models` means every shipped one that applies."""
    table_path, sheet_path = output_directory / TABLE_NAME, output_directory / SHEET_NAME
    check_output_directory(output_directory, overwrite, replaced_paths=[table_path, sheet_path])
    sequences = find_sequences(root)
    backends = _load_backends(models, device, root, all(sequence.has_events for sequence in sequences))
    metrics: dict[str, Metric] = {"psnr_db": _compute_psnr, "ssim": _compute_ssim}
    if with_lpips:
        metrics["lpips"] = _load_lpips()

    scores: _Scores = {model: {} for model in ("input", *backends)}
    sheet_rows, sheet_stride = [], math.ceil(len(sequences) / _MAX_SHEET_ROW_COUNT)
    done_count, frame_count = 0, sum(len(sequence.read_timestamps_us()) for sequence in sequences)
    for index, sequence in enumerate(sequences):
        name = f"{index + 1} {sequence.name}"  # the number keeps a spreadsheet from reading the name as a formula
        timestamps_us = sequence.read_timestamps_us()
        streams = (correct_source(sequence, sequence.rig, backend) for backend in backends.values())
        for results in zip(*streams, strict=True):
            frame = results[0].request.frame
            images = [frame.to_bgr8(), *(result.output.to_bgr8() for result in results)]
            ground_truth = sequence.get_ground_truth(frame.stamp_us).to_bgr8()
            if ground_truth.shape != images[0].shape:
                raise UnjelloError(f"The frames and the ground truth of {sequence.name} differ in size.")
            for model_scores, image in zip(scores.values(), images, strict=True):
                model_scores.setdefault(name, []).append([metric(image, ground_truth) for metric in metrics.values()])
            if index % sheet_stride == 0 and frame.stamp_us == timestamps_us[len(timestamps_us) // 2]:
                titles = [f"{Path(model).stem} {scores[model][name][-1][0]:.1f} dB" for model in scores]
                thumbnails = [_make_thumbnail(image) for image in (*images, ground_truth)]
                sheet_rows.append(stack_with_titles(thumbnails, [*titles, name]))
            done_count += 1
            progress("Evaluating", done_count / frame_count)

    for model_scores in scores.values():
        model_scores["all"] = [row for rows in model_scores.values() for row in rows]
    _write_table(table_path, scores, metrics)
    with write_atomically(sheet_path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", np.vstack(sheet_rows))[1].tobytes())
    return {model: dict(zip(metrics, _average_rows(scores[model]["all"]), strict=True)) for model in scores}


def _load_backends(models: Sequence[str], device: str, root: Path, has_events: bool) -> dict[str, Backend]:
    backends = {model: load_backend(model, device) for model in models or ["live", "tma"] * has_events + ["jamnet"]}
    for model, backend in backends.items():
        if backend.capabilities.uses_events and not has_events:
            raise UnjelloError(f"{root} has no events, so it scores jamnet only, not {model}.")
    return backends


def _write_table(path: Path, scores: _Scores, metric_names: Iterable[str]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sequence", "model", "frames", *metric_names])
        for model, model_scores in scores.items():
            label = f"'{model}" if model.startswith(("=", "+", "-", "@")) else model
            writer.writerows([name, label, len(rows), *_average_rows(rows)] for name, rows in model_scores.items())


def _average_rows(rows: list[list[float]]) -> list[float]:
    return np.mean(rows, 0).round(4).tolist()


def _make_thumbnail(image: np.ndarray) -> np.ndarray:
    size = _THUMBNAIL_WIDTH_PX, max(image.shape[0] * _THUMBNAIL_WIDTH_PX // image.shape[1], 1)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _compute_psnr(image: np.ndarray, ground_truth: np.ndarray) -> float:
    return _MAX_PSNR_DB if np.array_equal(image, ground_truth) else float(peak_signal_noise_ratio(ground_truth, image))


def _compute_ssim(image: np.ndarray, ground_truth: np.ndarray) -> float:
    return float(structural_similarity(ground_truth, image, channel_axis=2))


def _load_lpips() -> Metric:
    try:
        import lpips
    except (ImportError, RuntimeError) as error:
        raise UnjelloError(f'LPIPS needs an extra: pip install ".[lpips]" ({error})') from error
    network = lpips.LPIPS(net="alex", verbose=False).requires_grad_(False)
    return lambda *pair: float(network(*(lpips.im2tensor(image[..., ::-1]) for image in pair)))
