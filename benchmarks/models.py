"""Compares models: size, work and CPU time at 640x360 on one core, and PSNR at five target times on random scenes.

python benchmarks/models.py [MODEL...]  default: the shipped ones, and JAMNet at its published size, untrained
python benchmarks/models.py --scenes 0  the costs alone
"""

import argparse
import time
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from robustness import FIRST_SEED, Condition, compute_middle_psnr, simulate_source
from torch.utils.flop_counter import FlopCounterMode

from unjello.core.request import CorrectionRequest
from unjello.drivers.simulated_rig import SimulatedRig
from unjello.estimation.stream_state import StreamState
from unjello.model.backends.base import Backend
from unjello.model.backends.cpu_torch import TorchBackend
from unjello.model.backends.loading import load_backend, resolve_weights_path
from unjello.model.header import SHIPPED_WEIGHTS
from unjello.model.network import Network
from unjello.model.registry import create_network, get_form
from unjello.model.weights import load_network
from unjello.pipeline.runtime import configure_runtime
from unjello.pipeline.synchronizer import synchronize

TARGET_TIMES = (0.1, 0.3, 0.5, 0.7, 0.9)
TIMED_FRAME_COUNT = 7


def measure_cost(network: Network, backend: Backend, requests: Sequence[CorrectionRequest]) -> str:
    """The time is from frames and events in memory to the image. Only convolutions and matrix products are counted."""
    with FlopCounterMode(display=False) as counter:
        TorchBackend(network, "cpu").correct(requests[0], StreamState())
    times_s = []
    for request in requests:
        start_time = time.process_time()
        backend.correct(request, StreamState())
        times_s.append(time.process_time() - start_time)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return f"{parameter_count:,} | {counter.get_total_flops() / 2e9:.2f} | {np.median(times_s[1:]) * 1e3:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--scenes", type=int, default=12)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rig = SimulatedRig()
    requests = list(islice(synchronize(rig, rig.rig), 1, 2 + TIMED_FRAME_COUNT))
    scenes = [simulate_source(FIRST_SEED + index, Condition()) for index in range(args.scenes)]
    print("Model | Parameters | GMAC | ms | dB at", TARGET_TIMES, "| the input's dB")
    for model in args.models or SHIPPED_WEIGHTS:
        backend = load_backend(model, "cpu")
        columns = [model, measure_cost(load_network(resolve_weights_path(model)), backend, requests)]
        if scenes:
            psnrs_db = [[compute_middle_psnr(*scene, backend, at) for at in TARGET_TIMES] for scene in scenes]
            columns += np.mean(psnrs_db, 0).round(2).T[::-1].tolist()
        print(*columns, sep=" | ", flush=True)
    if not args.models:
        published = create_network(get_form("jamnet", "published"))
        print("JAMNet, published size |", measure_cost(published, TorchBackend(published, "cpu"), requests[:3]))


if __name__ == "__main__":
    with configure_runtime():
        main()
