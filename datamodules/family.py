"""The base of every reinforcement-learning DataModule."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from datamodules.errors import require_at_least, require_at_most
from datamodules.sampling.environments import Environments, Spaces, TaskLoader
from datamodules.sampling.episode import Split
from datamodules.sampling.randomness import Draws
from datamodules.storage.digests import digest_of
from datamodules.storage.memory import require_memory
from datamodules.stream import TaskStream

MAX_ROLLOUTS = MAX_HORIZON = 100_000
_EVALUATION_BATCH = 1000
_BYTES_PER_VALUE, _VALUES_PER_STEP = 8, 32


class PolicyDimensions(NamedTuple):
    """The sizes that a policy must be built for: of an observation, and of an action or the choice of one."""

    input_shape: tuple[int, ...]
    outputs: int
    discrete: bool


class TaskFamily(TaskStream):
    """The base of a source of reinforcement-learning tasks. A subclass writes `draw`.

    Each task, and all randomness in its rollouts, is a pure function of (seed, split, index).

    Examples:
        >>> issubclass(datamodules.Bandits, datamodules.TaskFamily)
        True

    Args:
        rollouts: The episodes that a method learns from: at each of its gradient steps or, in RL², one after another.
        epochs: How many training steps in a row take the same tasks and rollouts, as PPO's epochs do.
    """

    #: How many environments may be open at once, if there is a limit.
    most_open: int | None = None

    def __init__(self, *, rollouts: int = 20, epochs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_at_least(1, rollouts=rollouts, epochs=epochs)
        require_at_most(MAX_ROLLOUTS, rollouts=rollouts)
        self.rollouts, self.epochs = rollouts, epochs

    @abstractmethod
    def draw(self, draws: Draws) -> Environments:
        """A task for each index of `draws`."""

    @abstractmethod
    def definition(self) -> object:
        """Whatever the tasks depend on, as primitives. Results can be compared only where it is equal."""

    def environments(self, split: Split, indices: Sequence[int]) -> Environments:
        """The tasks at these places in a split, as one batch."""
        return self.draw(Draws(self._seed(split), split, indices))

    def task(self, split: Split, index: int) -> Environments:
        """One task, for a learner's `adapt`."""
        return self.environments(split, [index])

    @cached_property
    def _first(self) -> Environments:
        first = self.task("train", 0)
        require_at_least(1, horizon=first.horizon)
        require_at_most(MAX_HORIZON, horizon=first.horizon)
        values = self.rollouts * first.horizon * (first.spaces.observations + first.spaces.actions + _VALUES_PER_STEP)
        require_memory(_BYTES_PER_VALUE * values, "One task's rollouts", "Lower --data.rollouts, or the horizon.")
        return first

    @property
    def spaces(self) -> Spaces:
        """The observations and actions that all tasks share."""
        return self._first.spaces

    @property
    def horizon(self) -> int:
        """The most steps in an episode."""
        return self._first.horizon

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(ascii((self.definition(), self.spaces[:3], self.horizon)).encode())

    def tasks(self, split: Split) -> Any:
        """All splits are one distribution, under other random streams."""
        return self

    def dimensions(self) -> PolicyDimensions:
        return PolicyDimensions(
            self.spaces.image or (self.spaces.observations,), self.spaces.actions, self.spaces.discrete
        )

    def preprocessing(self) -> dict[str, Any]:
        return {"kind": "environment", "rollouts": self.rollouts, **self.spaces._asdict()}

    def protocol(self) -> dict[str, Any]:
        shape = {"ways": None, "shots": self.rollouts, "queries": None, "shot_unit": "rollout"}
        return shape | {"sampling": "uniform", "query_imbalance": None}

    def _evaluation_batch(self, split: Split) -> int:
        return _EVALUATION_BATCH

    def _loader(self, split: Split, batch_size: int, episodes: int) -> TaskLoader:
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        repeats = (self.epochs, accumulation) if split == "train" else ()
        return TaskLoader(self._seed(split), split, batch_size, episodes, self, *repeats)
