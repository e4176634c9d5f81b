"""The interface of one split's family of tasks."""

from abc import ABC, abstractmethod

import torch

from datamodules.sampling.episode import Episode, EpisodeSize
from datamodules.sampling.randomness import Draws
from datamodules.storage.items import Items


class Tasks(ABC):
    """A distribution over tasks. It holds no sampling state: all chance comes from the `Draws`."""

    #: Whether every class has a support example by construction, so that no episode need be checked for it.
    complete = False

    @abstractmethod
    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        """One episode for each index of `draws`, stacked."""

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
