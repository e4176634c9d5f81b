"""What a DataModule hands to a learner."""

from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Episode(NamedTuple):
    """One task's examples, or several tasks' along a leading dimension.

    Class labels are integers from 0 to ways - 1, of shape (N,). Regression targets are floats of
    shape (N, targets). Examples come in random order.
    """

    support_x: Tensor
    support_y: Tensor
    query_x: Tensor
    query_y: Tensor

    def select(self, tasks: int | slice) -> "Episode":
        """Index the leading task dimension."""
        return Episode(*(part[tasks] for part in self))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Episode":
        """Move to `device` and cast the floating-point parts to `dtype`."""
        return Episode(*(p.to(device, dtype if p.is_floating_point() else p.dtype) for p in self))


class EpisodeSize(NamedTuple):
    """Classes in an episode, and examples of each. Regression has `ways=None`."""

    ways: int | None
    shots: int
    queries: int


class Batch:
    """This process's share of the tasks of one step.

    Attributes:
        episodes: The tasks, stacked.
        indices: Each task's position in its split's stream.
        seeds: A seed for each task's own randomness, such as dropout.
        ways: Classes in each task, or `None` for regression.
        total: Tasks in the step, over all processes.
        embedded: Whether the inputs are already the learner's features.
    """

    # Not a dataclass, which Lightning would copy field by field at every step.
    def __init__(self, episodes: Episode, indices: range, seeds: list[int], ways: int | None, total: int) -> None:
        self.episodes, self.indices, self.seeds, self.ways, self.total = episodes, indices, seeds, ways, total
        self.embedded = False

    def __len__(self) -> int:
        return len(self.indices)

    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        """Move the episodes to `device`, in place. Lightning calls this."""
        self.episodes = Episode(*(part.to(device, non_blocking=non_blocking) for part in self.episodes))
        return self
