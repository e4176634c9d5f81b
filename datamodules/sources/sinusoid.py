"""Sine-wave regression (Finn, Abbeel and Levine, 2017)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError, require_at_least
from datamodules.sampling.episode import Episode, EpisodeSize, Split
from datamodules.sampling.randomness import Draws
from datamodules.sampling.shapes import Count
from datamodules.sampling.tasks import Tasks
from datamodules.storage.digests import digest_of

Range = tuple[float, float]


@dataclass(frozen=True)
class Waves(Tasks):
    amplitude: Range
    phase: Range
    frequency: Range
    inputs: Range
    noise: float
    query_grid: bool

    @property
    def fingerprint(self) -> str:
        return digest_of(repr(self).encode())

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        points = size.shots + size.queries
        uniform = draws.uniform(3 + points, 1)
        amplitude, phase, frequency = (
            low + (high - low) * uniform[:, i, None]
            for i, (low, high) in enumerate((self.amplitude, self.phase, self.frequency))
        )
        x = self.inputs[0] + (self.inputs[1] - self.inputs[0]) * uniform[:, 3:]
        if self.query_grid:
            x[:, size.shots :, 0] = np.linspace(*self.inputs, size.queries)
        y = amplitude * np.sin(frequency * x + phase)
        if self.noise:
            y += self.noise * draws.normal(points, 1)
        parts = x[:, : size.shots], y[:, : size.shots], x[:, size.shots :], y[:, size.shots :]
        return Episode(*(torch.from_numpy(part.astype(np.float32)) for part in parts))


class Sinusoid(EpisodicDataModule):
    """Each task is a wave y = A·sin(ω·x + φ), with A, ω, φ and x uniform in their ranges.

    Examples:
        >>> datamodules.Sinusoid(shots=5).episode("test", 0).support_x.shape
        torch.Size([5, 1])

    Args:
        amplitude: The range of A.
        phase: The range of φ.
        frequency: The range of ω.
        inputs: The range of x.
        noise: The standard deviation of Gaussian noise on y.
        query_grid: Space the evaluation queries evenly over the range of x.
        ways: Must stay null: regression has no classes.
        shots: Support points of each wave.
        queries: Query points of each wave.
        tasks_per_step: The whole meta-batch, over all processes.
    """

    def __init__(
        self,
        *,
        amplitude: Range = (0.1, 5.0),
        phase: Range = (0.0, math.pi),
        frequency: Range = (1.0, 1.0),
        inputs: Range = (-5.0, 5.0),
        noise: float = 0.0,
        query_grid: bool = False,
        ways: int | None = None,
        shots: Count = 10,
        queries: int = 10,
        tasks_per_step: int = 25,
        **kwargs: Any,
    ) -> None:
        if ways is not None:
            raise InputError("Sinusoids are regression tasks and have no classes: leave out --data.ways.")
        super().__init__(ways=None, shots=shots, queries=queries, tasks_per_step=tasks_per_step, **kwargs)
        require_at_least(0, noise=noise)
        ranges = {"amplitude": amplitude, "phase": phase, "frequency": frequency, "inputs": inputs}
        for name, (low, high) in ranges.items():
            if not -math.inf < low <= high < math.inf:
                raise InputError(f"{name} must be a finite range [low, high], but is [{low}, {high}].")
        self.ranges = {name: (float(low), float(high)) for name, (low, high) in ranges.items()}
        self.noise = float(noise)
        self.query_grid = query_grid

    def load(self, split: Split) -> Waves:
        return Waves(**self.ranges, noise=self.noise, query_grid=self.query_grid and split != "train")
