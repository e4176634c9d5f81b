"""Bernoulli bandits."""

from typing import Any

import torch

from datamodules.errors import require_at_least, require_at_most
from datamodules.family import TaskFamily
from datamodules.sampling.environments import Environments, Play, Spaces, Transition
from datamodules.sampling.randomness import Draws

MAX_ARMS = 10_000


class Arms(Environments):
    horizon = 1

    def __init__(self, draws: Draws, arms: int) -> None:
        super().__init__(draws)
        self.spaces, self.probabilities = Spaces(1, arms), torch.from_numpy(draws.uniform(arms))

    def play(self, rollouts: int, rng: Draws) -> Play:
        uniform = self.tensor(rng.uniform(rollouts))
        nothing, over = torch.ones_like(uniform)[..., None], torch.ones_like(uniform, dtype=torch.bool)
        arm = yield nothing
        yield Transition(nothing, self.tensor(uniform < self.tensor(self.probabilities).gather(1, arm)), over, ~over)


class Bandits(TaskFamily):
    """Each arm pays 1 with a probability that is uniform on [0, 1] (Duan et al., 2016).

    Examples:
        >>> data = datamodules.Bandits(arms=10)

    Args:
        arms: How many there are.
        rollouts: Pulls, each of which is an episode.
    """

    def __init__(self, *, arms: int = 5, rollouts: int = 100, **kwargs: Any) -> None:
        super().__init__(rollouts=rollouts, **kwargs)
        require_at_least(2, arms=arms)
        require_at_most(MAX_ARMS, arms=arms)
        self.arms = arms

    def draw(self, draws: Draws) -> Arms:
        return Arms(draws, self.arms)

    def definition(self) -> object:
        return "bandits"
