"""Regression on functions drawn from a Gaussian process, as the neural-process papers test."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError, require_at_least, require_at_most, require_one_of
from datamodules.sampling.episode import Episode, EpisodeSize, Split
from datamodules.sampling.randomness import Draws
from datamodules.sampling.shapes import Count, Points, bounds
from datamodules.sampling.tasks import Tasks
from datamodules.storage.digests import digest_of

Range = tuple[float, float]
Array = NDArray[np.float64]
KERNELS = "rbf", "matern", "periodic"
MOST_POINTS = 3000
_FEWEST_QUERIES, _USUAL_POINTS = 3, 49
# Consecutive training tasks share their sizes, as a batch does in the papers, so that they can run together.
_TASKS_OF_ONE_SIZE = 16
_JITTER = 1e-10


def correlation(kernel: str, distances: Array, length: Array, period: Array) -> Array:
    """The kernel at these distances, for a scale of 1."""
    if kernel == "periodic":
        return np.exp(-2 * (np.sin(np.pi * distances / period) / length) ** 2)
    if kernel == "matern":
        reach = math.sqrt(5) * distances / length
        return (1 + reach + reach**2 / 3) * np.exp(-reach)
    return np.exp(-0.5 * (distances / length) ** 2)


@dataclass(frozen=True)
class RandomFunctions(Tasks):
    kernel: str
    length: Range
    scale: Range
    period: Range
    inputs: Range
    noise: float

    @property
    def fingerprint(self) -> str:
        return digest_of(repr(self).encode())

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        points = size.shots + size.queries
        length, scale, period = (
            low + (high - low) * draws.uniform(1, 1) for low, high in (self.length, self.scale, self.period)
        )
        x = self.inputs[0] + (self.inputs[1] - self.inputs[0]) * draws.uniform(points, 1)
        covariance = scale**2 * correlation(self.kernel, np.abs(x - x.transpose(0, 2, 1)), length, period)
        covariance += (self.noise**2 + _JITTER * scale**2) * np.eye(points)
        y = np.linalg.cholesky(covariance) @ draws.normal(points, 1)
        parts = x[:, : size.shots], y[:, : size.shots], x[:, size.shots :], y[:, size.shots :]
        return Episode(*(torch.from_numpy(part.astype(np.float32)) for part in parts))


class GaussianProcess(EpisodicDataModule):
    """Each task is a random function of one number, with a kernel's length and scale of its own.

    The defaults are the protocol of Nguyen and Grover, "Transformer Neural Processes", 2022.

    Examples:
        >>> datamodules.GaussianProcess(kernel="matern", shots=8).episode("test", 0).support_x.shape
        torch.Size([8, 1])

    Args:
        kernel: `rbf`, `matern` (of order 5/2) or `periodic`. Test on another than training's to measure a shift.
        length: The range of the kernel's length.
        scale: The range of the function's standard deviation.
        period: The range of the periodic kernel's period.
        inputs: The range of x.
        noise: The standard deviation of Gaussian noise on y.
        ways: Must stay null: regression has no classes.
        shots: Support points. A pair is a range, drawn from for each task.
        queries: Query points. By default, from 3 to as many as make 49 points in all.
        tasks_per_step: The whole meta-batch, over all processes.
    """

    def __init__(
        self,
        *,
        kernel: Literal["rbf", "matern", "periodic"] = "rbf",
        length: Range = (0.1, 0.6),
        scale: Range = (0.1, 1.0),
        period: Range = (0.1, 0.5),
        inputs: Range = (-2.0, 2.0),
        noise: float = 0.02,
        ways: int | None = None,
        shots: Count = (3, 46),
        queries: int | None = None,
        train_shots: Count | None = None,
        train_queries: int | None = None,
        tasks_per_step: int = 16,
        **kwargs: Any,
    ) -> None:
        if ways is not None:
            raise InputError("These are regression tasks and have no classes: leave out --data.ways.")
        require_at_least(1, queries=queries)
        sizes: dict[str, Any] = {"train_shots": train_shots, "train_queries": train_queries}
        super().__init__(
            ways=None, shots=shots, queries=queries or _FEWEST_QUERIES, tasks_per_step=tasks_per_step, **sizes, **kwargs
        )
        require_one_of(KERNELS, kernel=kernel)
        require_at_least(0, noise=noise)
        ranges = {"length": length, "scale": scale, "period": period, "inputs": inputs}
        for name, (low, high) in ranges.items():
            if not (-math.inf if name == "inputs" else 0) < low <= high < math.inf:
                kind = "finite" if name == "inputs" else "positive"
                raise InputError(f"{name} must be a {kind} range [low, high], but is [{low}, {high}].")
        floats = {name: (float(low), float(high)) for name, (low, high) in ranges.items()}
        self.functions = RandomFunctions(kernel, noise=float(noise), **floats)
        self._eval_shapes = _points(shots, queries, 1)
        training = train_shots or shots, queries if train_queries is None else train_queries
        self._train_shapes = _points(*training, _TASKS_OF_ONE_SIZE)

    def load(self, split: Split) -> RandomFunctions:
        return self.functions

    def idle_options(self) -> dict[str, str]:
        idle = {} if self.functions.kernel == "periodic" else {"period": "the kernel is not periodic"}
        return super().idle_options() | idle


def _points(shots: Count, queries: int | None, alike: int) -> Points:
    if queries is None:
        rule = Points(None, bounds("shots", shots), _FEWEST_QUERIES, _USUAL_POINTS, alike)
    else:
        rule = Points(None, bounds("shots", shots), queries, 0, alike)
    require_at_most(MOST_POINTS, points=sum(rule.most_examples(1)))
    return rule
