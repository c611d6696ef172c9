"""Parity with the CPU, time per stage, throughput and latency of the device backend; then adaptation and training.

    PYTHONPATH=. python benchmarks/gpu.py [CHECK ...] [--device cuda] [--size 1280 720] [--events 1000000]

It needs torch, numba, OpenCV and safetensors, and reads no recording. A failed check prints its traceback, and the
others still run.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import cv2
import numpy as np
import torch
from gpu_input import Loop, simulate_loop

from unjello.core.request import CorrectionRequest
from unjello.estimation.stream_state import StreamState
from unjello.model.adaptation.tuning import adapt_network
from unjello.model.backends.base import Backend
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.backends.device.backend import DeviceBackend
from unjello.model.backends.device.encoding import EventInputs, encode_request, pack_parameters
from unjello.model.backends.device.streams import create_stream
from unjello.model.header import SHIPPED_WEIGHTS
from unjello.model.result import CorrectionResult
from unjello.model.weights import load_network

_CALLER_COUNT = 12  # the scheduler's workers on a large machine
_SWITCH_INTERVAL_S = 0.00025  # as in `pipeline.runtime`, which needs a library that a bare server may lack


class Benchmark:
    def __init__(self, device: str, size: tuple[int, int], event_count: int, frame_count: int) -> None:
        self._device, self._size, self._event_count, self._frame_count = device, size, event_count, frame_count
        self._get_loop, self._get_backend = cache(self._simulate_loop), cache(self._load_backend)

    def _simulate_loop(self, has_parallax: bool) -> Loop:
        torch.set_default_device(self._device)
        try:
            sensor_size = self._size if has_parallax else None
            loop = simulate_loop(self._size, events_per_frame=self._event_count, side_by_side_size=sensor_size)
        finally:
            torch.set_default_device(None)
        print(f"input: {self._size[0]}x{self._size[1]}, {len(loop.events) // len(loop.frames):,} events per frame")
        return loop

    def _load_backend(self, name: str, uses_half_precision: bool | None = None) -> DeviceBackend:
        def refuse_fallback() -> Backend:
            raise AssertionError("The device backend failed.")

        return DeviceBackend(load_network(SHIPPED_WEIGHTS[name]), self._device, refuse_fallback, uses_half_precision)

    @cached_property
    def _requests(self) -> list[CorrectionRequest]:
        return self._get_loop(False).make_requests(self._frame_count)

    def check_parity(self, name: str, has_parallax: bool = False) -> None:
        loop, frame_count = self._get_loop(has_parallax), 3 if name == "live" else 1
        requests = loop.make_requests(frame_count)
        backends = {
            "device": self._get_backend(name),
            "device float32": self._get_backend(name, False),
            "CPU": TorchBackend(load_network(SHIPPED_WEIGHTS[name]), "cpu"),
        }
        scores_db = {"input": cv2.PSNR(requests[0].frame.image, loop.ground_truths[0])}
        for label, backend in backends.items():
            images = [result.output.image for result in _correct_serially(backend, requests)]
            scores_db[label] = statistics.mean(map(cv2.PSNR, images, loop.ground_truths))
        print("dB against the ground truth:", ", ".join(f"{label} {db:.3f}" for label, db in scores_db.items()))
        assert abs(scores_db["device"] - scores_db["CPU"]) < 0.1

    def check_speed(self, name: str, has_parallax: bool = False, uses_half_precision: bool | None = None) -> None:
        """Latency runs from a request's submission, with a new frame and its events to upload, to the host's image."""
        backend = self._get_backend(name, uses_half_precision)
        requests = self._get_loop(True).make_requests(self._frame_count) if has_parallax else self._requests
        requests = requests if name == "live" else requests[: max(self._frame_count // 3, 12)]
        start_s = time.perf_counter()
        backend.warm_up(requests[0])
        print(f"warm-up {time.perf_counter() - start_s:.2f} s")
        state, latencies_ms, images = backend.update_state(requests[0], StreamState()), [], []
        for request in requests[1:40]:
            start_s = time.perf_counter()
            state = backend.update_state(request, state)
            result = backend.correct(request, state)
            latencies_ms.append((time.perf_counter() - start_s) * 1e3)
            images.append(result.output.image.copy())
        print("latency: median {:.2f} ms, 90th percentile {:.2f} ms".format(*np.percentile(latencies_ms, [50, 90])))
        for caller_count in (_CALLER_COUNT, 4, _CALLER_COUNT):
            requests = [replace(request) for request in requests]  # without their cached properties
            state = backend.update_state(requests[0], StreamState())
            start_s, start_cpu_s = time.perf_counter(), backend.worker.submit(time.thread_time).result()
            kept = _correct_in_parallel(backend, requests[1:], state, caller_count, len(images))
            count, elapsed_s = len(requests) - 1, time.perf_counter() - start_s
            worker_ms = (backend.worker.submit(time.thread_time).result() - start_cpu_s) / count * 1e3
            print(
                f"throughput with {caller_count} callers: {count / elapsed_s:.0f} frames/s; worker thread "
                f"{worker_ms:.2f} ms per frame; at least {min(map(cv2.PSNR, kept, images)):.0f} dB from serial images"
            )

    def check_stages(self, name: str) -> None:
        """Each stage alone: the host's time to queue it, and the time until it has finished."""
        backend, requests = self._get_backend(name), self._requests[:12]
        worker, model = backend.worker, backend.update_state(requests[0], StreamState()).sensor_model
        stream, times_ms = create_stream(worker.device), dict[str, list[tuple[float, float]]]()

        def time_stage(label: str, function: Callable[..., Any], *arguments: Any) -> Any:
            start_s = time.perf_counter()
            result = function(*arguments)
            queued_s = time.perf_counter()
            if worker.device.type != "cpu":
                torch.accelerator.synchronize()
            times_ms.setdefault(label, []).append(((queued_s - start_s) * 1e3, (time.perf_counter() - start_s) * 1e3))
            return result

        def run_stages(request: CorrectionRequest) -> None:
            frames = request.frame, *request.neighbor_frames
            uploaded = time_stage("frame upload", lambda: tuple(worker.frames.get_frame(f).value for f in frames))
            window_us = (request.event_target_us + model.latency_us + t for t in request.timing.get_event_window_us())
            time_stage(
                "event upload and sort", worker.events.get_events, request.packets, request.event_size, *window_us
            )
            measured = time_stage("integration", worker.measure, request, model, None, None).value
            has_voxels = backend.capabilities.uses_voxels
            voxels = time_stage("voxels", worker.make_voxels, request, model).value if has_voxels else None
            settings, packed = time_stage("parameters and event gaps", pack_parameters, request, model, True)
            inputs = settings, torch.tensor(packed, device=worker.device), uploaded, EventInputs(*measured[:3], voxels)
            with stream.activate():
                time_stage("encoding and initial motion", stream.run_static, encode_request, *inputs)
                outputs = time_stage("the same, network and compositing", stream.run_static, backend.model, *inputs)
                time_stage("download", stream.download, outputs.image)

        for request in requests:
            worker.submit(run_stages, request).result()
        for label, samples_ms in times_ms.items():
            print("{:36} queued in {:.2f} ms, finished in {:.2f} ms".format(label, *np.median(samples_ms, 0)))

    def check_adaptation(self) -> None:
        network, start_s = load_network(SHIPPED_WEIGHTS["live"]), time.perf_counter()
        result = adapt_network(network, self._requests[:30], 30, self._device, lambda *_: None)
        print(
            f"{result.step_count} steps in {time.perf_counter() - start_s:.1f} s; validation score "
            f"{result.before_db:.2f} to {result.after_db:.2f} dB"
        )

    def check_training(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            options = "--start-from", "live", "--steps", "50", "--clips", "8", "--device", self._device, "--json"
            subprocess.run(
                [sys.executable, "-m", "unjello", "train", "--out", directory, *options], check=True, timeout=60
            )


def _correct_serially(backend: Backend, requests: list[CorrectionRequest]) -> list[CorrectionResult]:
    state = StreamState()
    return [backend.correct(request, state := backend.update_state(request, state)) for request in requests]


def _correct_in_parallel(
    backend: Backend, requests: list[CorrectionRequest], state: StreamState, caller_count: int, kept_count: int
) -> list[np.ndarray]:
    """Call `backend` as the scheduler does, and return the first `kept_count` images."""
    lock, pending, images = threading.Lock(), iter(enumerate(requests)), dict[int, np.ndarray]()

    def run_caller() -> None:
        nonlocal state
        while True:
            with lock:
                if (job := next(pending, None)) is None:
                    return
                own_state = state = backend.update_state(job[1], state)
            result = backend.correct(job[1], own_state)
            if job[0] < kept_count:
                images[job[0]] = result.output.image.copy()

    with ThreadPoolExecutor(caller_count) as executor:
        for future in [executor.submit(run_caller) for _ in range(caller_count)]:
            future.result()
    return [images[index] for index in range(kept_count)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only the checks whose names start with these")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720))
    parser.add_argument("--events", type=int, default=1_000_000, help="per frame")
    parser.add_argument("--frames", type=int, default=150, help="for the throughput")
    args = parser.parse_args()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    cv2.setNumThreads(1)
    sys.stdout.reconfigure(line_buffering=True)
    benchmark = Benchmark(args.device, tuple(args.size), args.events, args.frames)
    checks = {
        "live-speed": partial(benchmark.check_speed, "live"),
        "live-stages": partial(benchmark.check_stages, "live"),
        "live-parity": partial(benchmark.check_parity, "live"),
        "parallax-speed": partial(benchmark.check_speed, "live", has_parallax=True),
        "parallax-parity": partial(benchmark.check_parity, "live", has_parallax=True),
        "tma-speed": partial(benchmark.check_speed, "tma"),
        "tma-parity": partial(benchmark.check_parity, "tma"),
        "jamnet-speed": partial(benchmark.check_speed, "jamnet"),
        "jamnet-parity": partial(benchmark.check_parity, "jamnet"),
        "float32-speed": partial(benchmark.check_speed, "live", uses_half_precision=False),
        "adaptation": benchmark.check_adaptation,
        "training": benchmark.check_training,
    }
    print("torch", torch.__version__, torch.cuda.get_device_name(args.device) if "cuda" in args.device else args.device)
    failures, start_s = [], time.perf_counter()
    for name, check in checks.items():
        if name.startswith(tuple(args.checks or [""])):
            print(f"== {name} (at {time.perf_counter() - start_s:.0f} s)")
            try:
                check()
            except Exception:
                traceback.print_exc(limit=-6, file=sys.stdout)
                failures.append(name)
    print(f"{time.perf_counter() - start_s:.0f} s; failed: {', '.join(failures) or 'none'}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
