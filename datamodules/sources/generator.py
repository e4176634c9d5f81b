"""Tasks from a function of the user's own."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling import nested
from datamodules.sampling.episode import Episode, EpisodeSize, Split
from datamodules.sampling.randomness import Draws
from datamodules.sampling.shapes import Count
from datamodules.sampling.tasks import Tasks
from datamodules.storage.digests import digest_of


class TaskGenerator(EpisodicDataModule):
    """The base of a source whose tasks are made up as they are needed. A subclass writes `generate`.

    Examples:
        >>> class Lines(datamodules.TaskGenerator):
        ...     def generate(self, rng, count):
        ...         x = rng.normal(size=(count, 1))
        ...         return x, rng.normal() * x
        >>> Lines(shots=5).episode("train", 0).support_y.shape
        torch.Size([5, 1])

    Args:
        ways: Classes in an episode, or null for regression.
    """

    def __init__(self, *, ways: Count | None = None, **kwargs: Any) -> None:
        super().__init__(ways=ways, **kwargs)

    @abstractmethod
    def generate(self, rng: np.random.Generator, count: int) -> Any:
        """The inputs and the targets of `count` examples of a new task or, with `ways`, the inputs of a new class.

        All randomness must come from `rng`.
        """

    def load(self, split: Split) -> "GeneratedTasks":
        return GeneratedTasks(self)


@dataclass
class GeneratedTasks(Tasks):
    source: TaskGenerator
    complete = True

    @property
    def fingerprint(self) -> str:
        """A function cannot be compared, so its first tasks stand for it."""
        size = EpisodeSize(self.source.eval_size.ways and 2, 2, 2)
        first, again = (nested.tensors(self.draw(Draws(0, "definition", range(4)), size)) for _ in range(2))
        if not all(map(torch.equal, first, again)):
            raise InputError("`generate` gave other values for the same `rng`, or NaN. Take all randomness from `rng`.")
        return digest_of(ascii([f"{x:.3g}" for part in first for x in part.flatten()[:200].tolist()]).encode())

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        return nested.stack([self._episode(np.random.default_rng(seed), size) for seed in draws.seeds])

    def _episode(self, rng: np.random.Generator, size: EpisodeSize) -> Episode:
        count = size.shots + size.queries
        if not size.ways:
            if not isinstance(pair := self.source.generate(rng, count), tuple) or len(pair) != 2:
                raise InputError(
                    "Without `ways`, `generate` must return a pair: the inputs and the targets. If each call makes "
                    "one class's inputs, set `ways`, as in --data.ways 5."
                )
            order = rng.permutation(count)  # Or a sorted grid would put every query beyond the support set.
            x, y = (_tensor(part, count)[order] for part in pair)
            return Episode(x[: size.shots], y[: size.shots], x[size.shots :], y[size.shots :])
        x = torch.cat([_tensor(self.source.generate(rng, count), count) for _ in range(size.ways)])
        labels, places = np.divmod(np.arange(len(x)), count)
        support, queries = (
            rng.permutation(np.flatnonzero(rows)) for rows in (places < size.shots, places >= size.shots)
        )
        return Episode(x[support], torch.from_numpy(labels[support]), x[queries], torch.from_numpy(labels[queries]))


def _tensor(values: Any, count: int) -> torch.Tensor:
    tensor = None if isinstance(values, tuple) else torch.from_numpy(np.array(values))
    if tensor is None or tensor.ndim < 2 or len(tensor) != count:
        raise InputError(f"`generate` must give arrays with a row for each example, of a shape such as ({count}, 1).")
    return tensor.float() if tensor.is_floating_point() else tensor
