"""Drawing each episode's ways, and the shots and queries of each of its classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.errors import InputError
from datamodules.sampling.episode import EpisodeSize
from datamodules.sampling.randomness import Draws
from datamodules.storage.items import Ids

#: A number, or the least and the most.
Count = int | tuple[int, int]


def bounds(name: str, count: int | Sequence[int]) -> tuple[int, int]:
    if isinstance(count, int | np.integer):
        return int(count), int(count)
    if len(count) != 2 or count[0] > count[1]:
        raise InputError(f'{name} must be a number, or the least and the most, as in "[5,20]", but is {list(count)}.')
    return count[0], count[1]


@dataclass(frozen=True)
class Shapes(ABC):
    """A rule for episodes that differ in shape. Each method takes the `Draws` of a single episode.

    Attributes:
        imbalance: The concentration of the Dirichlet distribution of the classes' shares of the queries, if any.
    """

    imbalance: float | None

    @abstractmethod
    def way_bounds(self, classes: float) -> tuple[int, int]:
        """The fewest and the most ways, in a split of that many classes. Regression counts as one."""

    @abstractmethod
    def balanced_counts(self, draws: Draws, sizes: Ids) -> tuple[Ids, int]:
        """The shots of classes of these sizes, and the queries that each gets."""

    @abstractmethod
    def most_examples(self, classes: float) -> tuple[int, int]:
        """The most support examples and queries in an episode."""

    @property
    def variety(self) -> float:
        """How many shapes the episodes' tensors can have."""
        return math.inf

    def sizes(self, draws: Draws) -> list[EpisodeSize] | None:
        """Each episode's size, for any number at once, under a rule that gives all of an episode's classes one."""
        return None

    def ways(self, draws: Draws, classes: float) -> int:
        return int(_between(draws, *self.way_bounds(classes), 1)[0])

    def counts(self, draws: Draws, sizes: Ids) -> tuple[Ids, Ids]:
        """The shots and the queries of classes of these sizes."""
        shots, each = self.balanced_counts(draws, sizes)
        if not (self.imbalance and each):
            return shots, np.full_like(shots, each)
        shares = draws.dirichlet(self.imbalance, len(sizes))[0]
        # Where a class is too small for its share, the episode has fewer queries, and keeps its shares.
        total = int(min(each * len(sizes), ((sizes - shots) / np.maximum(shares, 1e-9)).min()))
        queries = np.floor(total * shares).astype(np.int64)
        queries[(queries - total * shares).argsort(kind="stable")[: total - queries.sum()]] += 1
        return shots, queries


@dataclass(frozen=True)
class Ranges(Shapes):
    """The ways, and each class's shots, are uniform between their bounds."""

    way_range: tuple[int, int]
    shot_range: tuple[int, int]
    queries: int

    def way_bounds(self, classes: float) -> tuple[int, int]:
        return self.way_range

    def balanced_counts(self, draws: Draws, sizes: Ids) -> tuple[Ids, int]:
        return _between(draws, *self.shot_range, len(sizes)), self.queries

    def most_examples(self, classes: float) -> tuple[int, int]:
        return self.way_range[1] * self.shot_range[1], self.way_range[1] * self.queries

    @property
    def variety(self) -> float:
        (fewest, most), spread = self.way_range, self.shot_range[1] - self.shot_range[0]
        return math.inf if self.imbalance else (most - fewest + 1) * (1 + spread * (fewest + most) / 2)


@dataclass(frozen=True)
class Points(Shapes):
    """Regression tasks whose shots are uniform between their bounds.

    Attributes:
        queries: The fewest. Their number is uniform from there to as many as make `total` points.
        alike: How many consecutive tasks share their sizes.
    """

    shot_range: tuple[int, int]
    queries: int
    total: int
    alike: int

    def way_bounds(self, classes: float) -> tuple[int, int]:
        return 1, 1

    def sizes(self, draws: Draws) -> list[EpisodeSize]:
        first, second = Draws(draws.seed, f"{draws.stream}/sizes", (draws.indices // self.alike).tolist()).uniform(2).T
        least, most = self.shot_range
        shots = least + (first * (most - least + 1)).astype(np.int64)
        queries = self.queries + (second * np.maximum(1, self.total - shots - self.queries + 1)).astype(np.int64)
        return [EpisodeSize(None, *pair) for pair in zip(shots.tolist(), queries.tolist(), strict=True)]

    def balanced_counts(self, draws: Draws, sizes: Ids) -> tuple[Ids, int]:
        [size] = self.sizes(draws)
        return np.array([size.shots]), size.queries

    def most_examples(self, classes: float) -> tuple[int, int]:
        return self.shot_range[1], max(self.queries, self.total - self.shot_range[0])

    @property
    def variety(self) -> float:
        shots = range(self.shot_range[0], self.shot_range[1] + 1)
        return sum(max(1, self.total - count - self.queries + 1) for count in shots)


class MetaDataset(Shapes):
    """The rule of Triantafillou et al. (2020), without its use of ImageNet's and Omniglot's class hierarchies."""

    #: What a split must be able to fill.
    LEAST = EpisodeSize(5, 1, 1)

    def way_bounds(self, classes: float) -> tuple[int, int]:
        return 5, int(max(5, min(50, classes)))

    def balanced_counts(self, draws: Draws, sizes: Ids) -> tuple[Ids, int]:
        queries = min(10, int(sizes.min()) // 2)
        left, fraction = sizes - queries, 1 - draws.uniform()[0]
        support = min(500, np.ceil(fraction * np.minimum(100, left)).sum())
        weights = sizes * 2 ** (2 * draws.uniform(len(sizes))[0] - 1)
        return np.minimum((weights / weights.sum() * (support - len(sizes))).astype(np.int64) + 1, left), queries

    def most_examples(self, classes: float) -> tuple[int, int]:
        return 500, 10 * self.way_bounds(classes)[1]


def _between(draws: Draws, least: int, most: int, count: int) -> Ids:
    return least + (draws.uniform(count)[0] * (most - least + 1)).astype(np.int64)


def size_and_shapes(
    ways: Count | None, shots: Count, queries: int, meta_dataset: bool, imbalance: float | None
) -> tuple[EpisodeSize, Shapes | None]:
    """The size that a split must be able to fill, and the rule, if its episodes are not all of that size."""
    if meta_dataset:
        return MetaDataset.LEAST, MetaDataset(imbalance)
    way_range, shot_range = bounds("ways", ways or 1), bounds("shots", shots)
    shapes = Ranges(imbalance, way_range, shot_range, queries)
    return EpisodeSize(way_range[1] if ways else None, shot_range[1], queries), shapes if shapes.variety > 1 else None
