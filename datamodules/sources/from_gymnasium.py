"""Tasks from any Gymnasium environment."""

from contextlib import closing
from functools import cached_property
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from datamodules.errors import InputError, require_at_least
from datamodules.family import TaskFamily
from datamodules.sampling import gymnasium_checks as checks
from datamodules.sampling.episode import Split
from datamodules.sampling.gymnasium_play import SEED_BITS, GymnasiumTasks
from datamodules.sampling.gymnasium_spaces import Translator
from datamodules.sampling.randomness import Draws
from datamodules.storage.digests import digest_of

#: The episodes of format 2, and of the built-in CartPole, are reset by seeds of this size.
WIDE_SEED_BITS = 53
_TASKS_TRIED, _MOST_TASKS_TRIED, _STEPS_TRIED, _STEPS_DEFINING = 4, 100, 200, 20


class FromGymnasium(TaskFamily):
    """Plays `make(generator)`, which returns the environment of one task.

    Examples:
        >>> data = datamodules.FromGymnasium(lambda rng: gymnasium.make("Pendulum-v1", g=rng.uniform(5, 15)))

    Args:
        make: It must take all its randomness from the NumPy generator. For the command line, pass it from a subclass.
        horizon: Truncate episodes at this many steps. By default, the environment's own limit.
        max_environments: The most that may be open at once. By default, a step's rollouts, or as many as will open.
        repeatable: Whether to refuse an environment with randomness that the seed does not control.
    """

    seed_bits = SEED_BITS

    def __init__(
        self,
        make: Any,
        *,
        horizon: int | None = None,
        rollouts: int = 10,
        max_environments: int | None = None,
        repeatable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(rollouts=rollouts, **kwargs)
        if not callable(make):
            raise InputError(
                "make must be a function from a NumPy generator to an environment. Pass it from a subclass."
            )
        require_at_least(1, max_environments=max_environments)
        self.make, self._horizon, self.max_environments, self.repeatable = make, horizon, max_environments, repeatable

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if preprocessing and preprocessing["kind"] == "environment":
            self.seed_bits = max(self.seed_bits, preprocessing.get("seed_bits", WIDE_SEED_BITS))

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"seed_bits": self.seed_bits, "reward_scale": self._reward_scale}

    @cached_property
    def _reward_scale(self) -> float:
        """The largest reward for random actions in the first tasks, or else in the first task that pays any."""
        later = range(_TASKS_TRIED, _MOST_TASKS_TRIED if self._tried else 0)
        more = ([checks.at_random(self.draw(Draws(0, "definition", [i])), _STEPS_TRIED)] for i in later)
        for plays in chain([self._tried], more):
            if largest := max((part.abs().item() for play in plays for part in play[2::2]), default=0):
                return largest
        return 1.0

    @cached_property
    def _translator(self) -> Translator:
        """The same for every batch, so that no task depends on which others come with it."""
        env = self.make(np.random.default_rng(0))
        try:
            return Translator(env, images=self.seed_bits == SEED_BITS, format_2=self.seed_bits != SEED_BITS)
        finally:
            getattr(env, "close", dict)()

    @cached_property
    def most_open(self) -> int:  # type: ignore[override]
        return self.max_environments or checks.most_open(self.make, self.tasks_per_step * self.rollouts)

    def draw(self, draws: Draws) -> GymnasiumTasks:
        return GymnasiumTasks(draws, self.make, self._translator, self._horizon, self.most_open, self.seed_bits)

    @cached_property
    def _tried(self) -> list[list[torch.Tensor]]:
        """What the first tasks do under random actions."""
        if self.seed_bits == WIDE_SEED_BITS:
            return []
        play = checks.require_repeatable if self.repeatable else checks.at_random
        return [play(self.draw(Draws(0, "definition", [index])), _STEPS_TRIED) for index in range(_TASKS_TRIED)]

    def definition(self) -> object:
        """A function cannot be compared, so what the first tasks do in a few steps stands for it."""
        if self.seed_bits == WIDE_SEED_BITS:
            seen = self._under_one_action()
        elif self.repeatable:
            seen = [part.sum() for tried in self._tried for part in tried[: 1 + 2 * _STEPS_DEFINING]]
        else:
            seen = []
        return [f"{value:.3g}" for part in seen for value in part.flatten().tolist()]

    def _under_one_action(self) -> list[torch.Tensor]:
        with closing(self.draw(Draws(0, "definition", range(4)))) as tasks:
            play, bounds = tasks.play(1, tasks.draws.fork("play")), tasks.spaces.bounds
            action = torch.ones(4, 1, 1).clamp(*map(torch.tensor, bounds)) if bounds else torch.zeros(4, 1).long()
            return [next(play), *(part for _ in range(5) for part in play.send(action)[:2])]

    def tasks(self, split: Split) -> Any:
        """An edit to the code may show only late in an episode. So it parts test results, but lets a run resume."""
        return self._tested if split == "test" and self.seed_bits == SEED_BITS else self

    @cached_property
    def _tested(self) -> SimpleNamespace:
        returns = [f"{sum(tried[2::2]).item():.2g}" for tried in self._tried if self.repeatable]  # type: ignore[union-attr]
        facts = self.fingerprint, returns, checks.code_of(self.make)
        return SimpleNamespace(fingerprint=digest_of(ascii(facts).encode()))
