"""The interface of one split's family of tasks."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.sampling import nested
from datamodules.sampling.episode import Episode, EpisodeSize
from datamodules.sampling.randomness import Draws
from datamodules.sampling.shapes import Shapes
from datamodules.storage.items import Ids, Items

# The size of a class that never runs out.
_PLENTY = 2**40


class Tasks(ABC):
    """A distribution over tasks. It holds no sampling state: all randomness comes from the `Draws`.

    Examples:
        >>> draws, size = datamodules.Draws(0, "train", [7, 8]), datamodules.EpisodeSize(None, 5, 3)
        >>> datamodules.Sinusoid().tasks("train").draw(draws, size).query_x.shape
        torch.Size([2, 3, 1])
    """

    #: Whether every class has a support example by construction, so that no episode need be checked for it.
    complete = False

    @abstractmethod
    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        """One episode for each index of `draws`, stacked."""

    @property
    def class_count(self) -> float:
        """How many classes there are, where that is known."""
        return math.inf

    def draw_shaped(self, draws: Draws, size: EpisodeSize, shapes: Shapes) -> Episode:
        """The single episode of `draws`, in a shape of its own. By default, it is cut from a larger one."""
        ways = shapes.ways(draws, self.class_count)
        counts = shapes.counts(draws, np.full(ways, _PLENTY))
        self.check(larger := EpisodeSize(size.ways and ways, *(int(each.max()) for each in counts)), "sampled")
        whole = self.draw(draws, larger).select(0)
        support, queries = (
            nested.take((x, y), _first_of_each(y if size.ways else torch.zeros(len(y)), wanted))
            for (x, y), wanted in zip((whole[:2], whole[2:]), counts, strict=True)
        )
        return Episode(*support, *queries).select(None)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything that the episodes' contents depend on."""

    def check(self, size: EpisodeSize, split: str) -> None:  # noqa: B027
        """Raise `InputError` if episodes of this size cannot be drawn."""

    def on(self, device: torch.device) -> "Tasks":
        """The same tasks, drawn on `device` where that is possible."""
        return self

    def by_row(self) -> "tuple[Tasks, Items] | None":
        """The same tasks with row numbers for inputs, and the store of those rows. `None` if inputs never recur."""
        return None


def _first_of_each(labels: Tensor, wanted: Ids) -> Tensor:
    """Which rows to keep, for that many of each label."""
    members = labels.cpu()[:, None] == torch.arange(len(wanted))
    if (members.sum(0).numpy() < wanted).any():
        raise InputError("This source's own episodes have too few examples for these. Use a fixed, balanced size.")
    return (members & (members.cumsum(0) <= torch.from_numpy(wanted))).any(1)
