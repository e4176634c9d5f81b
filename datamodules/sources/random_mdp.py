"""Random tabular Markov decision processes."""

from typing import Any

import numpy as np
import torch

from datamodules.errors import require_at_least, require_at_most
from datamodules.family import TaskFamily
from datamodules.sampling.environments import Environments, Play, Spaces, Transition
from datamodules.sampling.randomness import Draws

MAX_TRANSITIONS = 100_000


class Tables(Environments):
    """`means` is (tasks, states, actions), and `transitions` has the next state's chances too."""

    def __init__(self, draws: Draws, states: int, actions: int, horizon: int) -> None:
        super().__init__(draws)
        self.spaces, self.horizon = Spaces(states, actions), horizon
        self.means = torch.from_numpy(1 + draws.normal(states, actions))
        shares = -np.log1p(-draws.uniform(states, actions, states))  # Normalised, these are a flat Dirichlet.
        self.transitions = torch.from_numpy(shares / shares.sum(-1, keepdims=True))
        self._thresholds = self.transitions.cumsum(-1)[..., :-1]

    def play(self, rollouts: int, rng: Draws) -> Play:
        noise, uniform = (self.tensor(draw(self.horizon, rollouts)) for draw in (rng.normal, rng.uniform))
        means, thresholds = self.tensor(self.means), self.tensor(self._thresholds)
        one_hot, task = (
            self.tensor(np.eye(self.spaces.observations)),
            torch.arange(len(self), device=self.device)[:, None],
        )
        state = torch.zeros_like(noise[:, 0], dtype=torch.long)
        never = state.bool()
        action = yield one_hot[state]
        for step in range(self.horizon):
            reward = means[task, state, action] + noise[:, step]
            state = (uniform[:, step, :, None] > thresholds[task, state, action]).sum(2)
            action = yield Transition(one_hot[state], reward, ~never if step == self.horizon - 1 else never, never)


class RandomMDP(TaskFamily):
    """Transitions come from a flat Dirichlet, and mean rewards from N(1, 1), with unit noise (Duan et al., 2016).

    An episode starts in the first state. An observation is the state, one-hot.

    Examples:
        >>> data = datamodules.RandomMDP(rollouts=10)

    Args:
        states: How many there are.
        actions: How many each state has.
        horizon: The steps of an episode.
        rollouts: Episodes to learn from.
    """

    def __init__(
        self, *, states: int = 10, actions: int = 5, horizon: int = 10, rollouts: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(rollouts=rollouts, **kwargs)
        require_at_least(2, states=states, actions=actions)
        require_at_most(MAX_TRANSITIONS, **{"states² × actions": states**2 * actions})
        self._sizes = states, actions, horizon

    def draw(self, draws: Draws) -> Tables:
        return Tables(draws, *self._sizes)

    def definition(self) -> object:
        return "random MDP"
