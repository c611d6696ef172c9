"""The live network's hyperparameters, which the CPU backend reads without importing torch."""

from dataclasses import dataclass
from typing import NamedTuple

FEATURE_CHANNELS = 44  # of a stage's input
HEAD_CHANNELS = 16  # of every trunk's output
MIXER_INPUT_CHANNELS, MIXER_CHANNELS, MIXER_DILATIONS = 5, 16, (1, 1)
MIN_GRADIENT_ENERGY = 2e-5  # the squared gradient below which an image has nothing to match
UNCOVERED_WEIGHT = 0.05  # in the row fit of the flow, where a cell without events votes for its current flow


class StageConfig(NamedTuple):
    cell_px: int  # working pixels per motion vector, each way
    pixel_px: int  # working pixels per pixel of the matched images
    channels: int
    dilations: tuple[int, ...]  # of the 3x3 layers

    @property
    def has_row_context(self) -> bool:
        return self.cell_px == 8

    @property
    def sigma_rows(self) -> float:
        """Of the Gaussian window over neighboring rows of cells, in the row fit."""
        return 0.8 if self.pixel_px == 1 else 1.1


STAGES = (StageConfig(8, 4, 48, (1, 2, 4)), StageConfig(4, 2, 32, (1, 2, 4)), StageConfig(4, 1, 32, (1, 2, 1)))


@dataclass(frozen=True)
class LiveConfig:
    stages: tuple[tuple[int, int, int, tuple[int, ...]], ...] = STAGES
    # Adaptation sets this where the camera moves smoothly: the fraction of the readout that the flow is smoothed over.
    steadiness: float = 0.0
