"""What a DataModule hands to a learner."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from datamodules.storage.items import Items

Split = Literal["train", "val", "test"]
"""The name of a split."""
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Episode(NamedTuple):
    """One task's examples, or several tasks' along a leading dimension.

    Class labels are integers from 0 to ways - 1, of shape (N,). Regression targets are floats of
    shape (N, targets). Inputs are a tensor, or a dict or tuple of tensors. Examples come in random order.

    Attributes:
        support_x: The inputs that a method learns from.
        support_y: Their labels or targets.
        query_x: The inputs that it is scored on.
        query_y: Their labels or targets.

    Examples:
        >>> support_x, support_y, query_x, query_y = datamodules.Subspace(ways=5, shots=1).episode("test", 0)
        >>> support_y.shape, query_x.shape
        (torch.Size([5]), torch.Size([75, 40]))
    """

    support_x: Nested
    support_y: Tensor
    query_x: Nested
    query_y: Tensor

    def select(self, tasks: int | slice | list[int] | None) -> "Episode":
        """Index the leading task dimension. `None` adds one."""
        return nested.take(self, tasks)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Episode":
        """Move to `device` and cast the floating-point parts to `dtype`."""
        return nested.place(self, device, dtype)


class EpisodeSize(NamedTuple):
    """The size of an episode.

    Attributes:
        ways: Its classes, or `None` in regression.
        shots: Support examples of each class.
        queries: Queries of each class.

    Examples:
        >>> datamodules.Subspace(ways=5, shots=1).size("test")
        EpisodeSize(ways=5, shots=1, queries=15)
    """

    ways: int | None
    shots: int
    queries: int

    def require_classes(self, available: int, split: str, remedy: str) -> None:
        """Refuse a size that a split of `available` classes cannot fill."""
        if self.ways is None:
            raise InputError("These are classification tasks. Set --data.ways, or use a run that classifies.")
        if self.ways > available:
            raise InputError(
                f"{self.ways}-way episodes need {self.ways} classes, but the {split} split has {available}. {remedy}"
            )


class Batch:
    """This process's share of the tasks of one step.

    Examples:
        >>> datamodules.Sinusoid(tasks_per_step=4).train_dataloader()[0].episodes.support_x.shape
        torch.Size([4, 10, 1])

    Attributes:
        drawn: The tasks, stacked. Where there are `items`, the inputs are still row numbers.
        indices: Each task's position in its split's stream.
        seeds: A seed for each task's own randomness, such as dropout.
        ways: Classes in each task, or `None` where it has none.
        total: Tasks in the step, over all processes.
        objective: The name of what the source takes these tasks to be, such as `regression`.
        items: The store that the rows refer to, if its inputs recur unchanged. A learner may embed each just once.
        variety: How many shapes the stream's episodes can have.
    """

    variety: float = 1

    # Not a dataclass, which Lightning would copy field by field at every step.
    def __init__(
        self,
        drawn: Episode,
        indices: Sequence[int],
        seeds: list[int],
        ways: int | None,
        total: int,
        objective: str,
        items: Items | None = None,
    ) -> None:
        self.drawn, self.indices, self.seeds, self.ways, self.total = drawn, indices, seeds, ways, total
        self.objective, self.items = objective, items

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def groups(self) -> list["Batch"]:
        """Its tasks by their shape, as in a `MixedBatch`."""
        return [self]

    @property
    def episodes(self) -> Episode:
        """The tasks, stacked, with their inputs."""
        return self.drawn if self.items is None else looked_up(self.drawn, self.items)

    def holding(self, episodes: Episode) -> "Batch":
        """The same tasks in another form, such as another precision."""
        return Batch(episodes, self.indices, self.seeds, self.ways, self.total, self.objective)

    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        """Move the episodes to `device`, in place. Lightning calls this. Row numbers stay on the host."""
        if self.items is None:
            self.drawn = nested.each(lambda part: part.to(device, non_blocking=non_blocking), self.drawn)
        return self


class MixedBatch:
    """This process's share of a step whose tasks vary in shape, as one `Batch` of each shape.

    Examples:
        >>> batch = datamodules.Sinusoid(shots=(5, 6), tasks_per_step=20).train_dataloader()[0]
        >>> sorted(group.episodes.support_x.shape[1] for group in batch.groups)
        [5, 6]

    Args:
        groups: The batches.
        total: Tasks in the step, over all processes.
        variety: How many shapes the stream's episodes can have.
    """

    def __init__(self, groups: list[Batch], total: int, variety: float) -> None:
        self.groups, self.total, self.variety = groups, total, variety

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        """Move every group to `device`, in place."""
        self.groups = [group.to(device, non_blocking) for group in self.groups]
        return self


def looked_up(rows: Episode, items: Items) -> Episode:
    """Episodes of row numbers, with each replaced by its item."""
    support, queries = (items.gather(x.numpy().ravel()).unflatten(0, x.shape) for x in (rows.support_x, rows.query_x))
    return rows._replace(support_x=support, query_x=queries)
