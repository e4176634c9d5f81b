"""The interface of one split's family of tasks."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from datamodules.episode import Episode, EpisodeSize
from datamodules.randomness import Draws


class Tasks(ABC):
    """A distribution over tasks. It holds no sampling state: all chance comes from the `Draws`."""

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

    def embedded(self, embed: Callable[[Tensor], Tensor]) -> "Tasks | None":
        """The same tasks with each input replaced by its features, or `None` if inputs never recur."""
        return None


def digest_of(*parts: bytes) -> str:
    """A short digest, for fingerprints and cache names."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
