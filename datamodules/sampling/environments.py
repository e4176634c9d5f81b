"""What a reinforcement-learning DataModule hands to a learner: several tasks, whose rollouts all step together."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from datamodules.sampling.loader import Loader
from datamodules.sampling.randomness import Draws


class Spaces(NamedTuple):
    """What a policy sees and does.

    Attributes:
        observations: The size of an observation, which is a vector.
        actions: How many actions there are or, with `bounds`, the size of one.
        bounds: The lowest and the highest values of a continuous action.
        image: The (channels, height, width), where an observation is a flattened picture.

    Examples:
        >>> datamodules.Spaces(observations=4, actions=2).bounds is None
        True
    """

    observations: int
    actions: int
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    image: tuple[int, ...] | None = None

    @property
    def discrete(self) -> bool:
        """Whether an action is one of a list."""
        return self.bounds is None

    def __str__(self) -> str:
        actions = f"one of {self.actions} actions" if self.discrete else f"actions of {self.actions} number(s)"
        return f"observations of {self.observations} number(s) and {actions}"


class Transition(NamedTuple):
    """One step of every (task, rollout).

    Attributes:
        observation: (tasks, rollouts, observations), after the step.
        reward: (tasks, rollouts).
        terminated: Whether the episode has ended for good.
        truncated: Whether it was cut short.

    Examples:
        >>> ended = torch.zeros(4, 10, dtype=torch.bool)
        >>> step = datamodules.Transition(torch.rand(4, 10, 2), torch.rand(4, 10), ended, ended)
    """

    observation: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


#: Yields the first observations and then, for each batch of actions that is sent, a `Transition`.
Play = Generator[Any, Tensor, None]


class Environments(ABC):
    """The tasks that `draws` stands for, one for each of its indices.

    Examples:
        >>> isinstance(datamodules.Navigation().task("train", 0), datamodules.Environments)
        True

    Attributes:
        horizon: The most steps of an episode.
        goals: Where the tasks have one, a (tasks, 2) point to draw beside the first two observations.
        most_rollouts: How many of each task can be played at once, if there is a limit.

    Args:
        draws: The source of all the tasks' randomness.
    """

    spaces: Spaces
    horizon: int
    goals: Tensor | None = None
    most_rollouts: int | None = None

    def __init__(self, draws: Draws) -> None:
        self.draws, self.device, self.dtype = draws, torch.device("cpu"), torch.float32

    def __len__(self) -> int:
        return len(self.draws)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Where to play, and in what precision."""
        self.device, self.dtype = device, dtype
        return self

    def close(self) -> None:  # noqa: B027
        """Give back whatever playing has taken."""

    def tensor(self, values: Any) -> Tensor:
        """Values on these environments' device, in their floating-point type."""
        return torch.as_tensor(values).to(self.device, self.dtype)

    @abstractmethod
    def play(self, rollouts: int, rng: Draws) -> Play:
        """One episode in each of `rollouts` copies of each task. Whatever follows an episode's end is ignored.

        Draw all randomness before the first step: how many steps are taken depends on the other tasks too.
        """


class TaskBatch:
    """This process's share of the tasks of one step.

    Attributes:
        family: Has `environments(split, indices)` and `rollouts`.
        epoch: How many steps in a row have had these same tasks before.
    """

    # Not a dataclass, which Lightning would take apart.
    def __init__(self, family: Any, split: str, indices: range, total: int, epoch: int) -> None:
        self.family, self.split, self.indices, self.total, self.epoch = family, split, indices, total, epoch

    def __len__(self) -> int:
        return len(self.indices)

    def to(self, *_: Any, **__: Any) -> Self:
        """Nothing has been drawn yet."""
        return self

    def chunks(self, size: int) -> Iterator[range]:
        count = -(-len(self) // size)
        return (self.indices[len(self) * i // count : len(self) * (i + 1) // count] for i in range(count))


@dataclass(eq=False)
class TaskLoader(Loader):
    """Each step's tasks, which are `accumulation` batches, come `epochs` times in a row."""

    family: Any
    epochs: int = 1
    accumulation: int = 1

    def __getitem__(self, number: int) -> TaskBatch:
        step, part = divmod(number, self.accumulation)
        fresh, epoch = divmod(step, self.epochs)
        return TaskBatch(self.family, self.split, *self.share(fresh * self.accumulation + part), epoch)
