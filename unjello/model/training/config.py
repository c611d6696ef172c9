"""What a training run is given, and the presets that `networks` selects."""

from dataclasses import dataclass, replace
from pathlib import Path

from unjello.core.errors import UnjelloError
from unjello.model.header import SHIPPED_WEIGHTS
from unjello.model.registry import ABLATIONS


@dataclass(frozen=True)
class NetworkConfig:
    """How one network is trained. Weights files and checkpoints store these names, in their recipe."""

    network: str = "live"  # the architecture
    form: str | None = None
    start_from: Path | None = None  # with a form too, which must be at least as large, only its tensors are taken
    batch: int = 4  # per process
    perceptual: float = 0.0  # alpha and beta of Eq. 14
    cycle: float = 0.0
    backbone: str = "microsoft/resnet-50"
    learning_rate: float = 1.3e-3


@dataclass(frozen=True)
class RunConfig:
    """The schedule ends at `steps` or after `minutes`, whichever comes first; at least one must be given."""

    steps: int | None = None  # per network
    minutes: float | None = None  # of wall-clock time, summed over resumed runs; rendering a fixed set is free
    pause_after_minutes: float | None = None  # of this call
    clips: int | None = None  # in a fixed training set on disk; None for an endless stream
    worker_count: int | None = None  # processes that render clips; None for a default that suits the device


@dataclass(frozen=True)
class JobConfig:
    name: str  # of the subdirectory; empty if the run has only this network
    network: NetworkConfig
    time_weight: float = 1.0  # its share of the device's time, relative to the other jobs'


_PRESETS = {
    "live": JobConfig("live", NetworkConfig("live", None, SHIPPED_WEIGHTS["live"], 32, learning_rate=1e-3), 8),
    "jamnet": JobConfig("jamnet", NetworkConfig("jamnet", "narrow", SHIPPED_WEIGHTS["jamnet"], 16), 6),
    "tma": JobConfig("tma", NetworkConfig("tma", "guided", SHIPPED_WEIGHTS["tma"], 16, learning_rate=1e-3), 4),
    **{form: JobConfig(form, NetworkConfig("tma", form, batch=8), 0.6) for form in ABLATIONS},
    "published": JobConfig("published", NetworkConfig("jamnet", "published", batch=8), 6),
}
_GROUPS = {"all": [*SHIPPED_WEIGHTS, *ABLATIONS], "ablations": list(ABLATIONS)}


def parse_networks(specs: list[str], is_cpu: bool) -> list[JobConfig]:
    """Return the jobs for NAME or NAME=WEIGHT `specs`. A group's weight is divided among its members."""
    jobs = {}
    for spec in specs:
        name, separator, weight_text = spec.partition("=")
        if name not in _PRESETS | _GROUPS:
            raise UnjelloError(f"`networks` takes {', '.join([*_GROUPS, *_PRESETS])}; got {name!r}.")
        if separator and not (weight_text.replace(".", "", 1).isdecimal() and float(weight_text) > 0):
            raise UnjelloError(f"A weight in `networks` must be a positive number; got {spec!r}.")
        members = [_PRESETS[member] for member in _GROUPS.get(name, [name])]
        scale = float(weight_text) / sum(job.time_weight for job in members) if separator else 1
        for job in members:
            network = _reduce_for_cpu(job.network) if is_cpu else job.network
            jobs[job.name] = JobConfig(job.name, network, job.time_weight * scale)
    return list(jobs.values())


def _reduce_for_cpu(config: NetworkConfig) -> NetworkConfig:
    """Small batches give more steps, and their noisier gradients need a lower learning rate."""
    return replace(config, batch=max(config.batch // 8, 2), learning_rate=config.learning_rate * 0.6)
