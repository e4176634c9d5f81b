"""Gaussian classes that differ only within a low-dimensional subspace."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.base import EpisodicDataModule
from datamodules.errors import require_at_least
from datamodules.sampling.episode import Episode, EpisodeSize, Split
from datamodules.sampling.randomness import Draws
from datamodules.sampling.tasks import Tasks
from datamodules.storage.digests import digest_of
from datamodules.storage.memory import require_memory


@dataclass(eq=False)
class Clusters(Tasks):
    centres: NDArray[np.float64]
    noise: float

    complete = True

    @property
    def fingerprint(self) -> str:
        # Rounded, because the last bits of a QR decomposition vary between machines.
        return digest_of(self.centres.round(5).tobytes(), repr(self.noise).encode())

    @property
    def class_count(self) -> int:
        return len(self.centres)

    def check(self, size: EpisodeSize, split: str) -> None:
        size.require_classes(len(self.centres), split, "Lower --data.ways or raise --data.classes.")

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        assert size.ways is not None
        classes = draws.choose(size.ways, len(self.centres))
        return Episode(*self._points(draws, classes, size.shots), *self._points(draws, classes, size.queries))

    def _points(self, draws: Draws, classes: NDArray[np.int64], each: int) -> tuple[Tensor, Tensor]:
        labels = draws.permutation(classes.shape[1] * each) // max(each, 1)
        centres = self.centres[np.take_along_axis(classes, labels, axis=1)]
        points = centres + self.noise * draws.normal(*centres.shape[1:])
        return torch.from_numpy(points).float(), torch.from_numpy(labels)


class Subspace(EpisodicDataModule):
    """Class centres lie along a few fixed orthonormal directions; noise covers every dimension.

    Examples:
        >>> datamodules.Subspace(ways=5, shots=2).episode("test", 0).support_x.shape
        torch.Size([10, 40])

    Args:
        features: The size of an input.
        rank: How many directions carry the classes.
        spread: The standard deviation of the centres along those directions.
        noise: The standard deviation of the points about their centre.
        classes: Classes in each split. No two splits share one.
        family: Fixes the directions and the centres. Change it at test time for another family.
    """

    def __init__(
        self,
        *,
        features: int = 40,
        rank: int = 4,
        spread: float = 3.0,
        noise: float = 1.0,
        classes: int = 64,
        family: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_at_least(1, rank=rank, classes=classes)
        require_at_least(rank, features=features)
        require_at_least(0, spread=spread, noise=noise)
        require_memory(
            32 * features * (classes + rank), "The class centres", "Lower --data.features or --data.classes."
        )
        self.spread, self.noise, self.classes, self.family = spread, float(noise), classes, family
        self.directions = np.linalg.qr(Draws(family, "directions", [0]).normal(features, rank)[0]).Q

    def load(self, split: Split) -> Clusters:
        draws = Draws(self.family, f"{split} centres", range(self.classes))
        return Clusters(self.spread * draws.normal(self.directions.shape[1]) @ self.directions.T, self.noise)
