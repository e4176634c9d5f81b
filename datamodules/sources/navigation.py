"""A point that must reach a goal which it cannot see."""

from typing import Any

import torch

from datamodules.family import TaskFamily
from datamodules.sampling.environments import Environments, Play, Spaces, Transition
from datamodules.sampling.randomness import Draws

_SPEED, _ARRIVED = 0.1, 0.01


class Goals(Environments):
    spaces = Spaces(2, 2, ((-_SPEED, -_SPEED), (_SPEED, _SPEED)))
    goals: torch.Tensor

    def __init__(self, draws: Draws, horizon: int) -> None:
        super().__init__(draws)
        self.horizon, self.goals = horizon, torch.from_numpy(draws.uniform(2) - 0.5)

    def play(self, rollouts: int, rng: Draws) -> Play:
        goals = self.tensor(self.goals)[:, None]
        position = goals.new_zeros(len(self), rollouts, 2)
        never = torch.zeros_like(position[..., 0], dtype=torch.bool)
        velocity = yield position
        for step in range(1, self.horizon + 1):
            position = position + velocity.clamp(-_SPEED, _SPEED)
            distance = torch.hypot(*(position - goals).unbind(2))
            # The time limit is part of the task, so nothing lies beyond it.
            over = distance < _ARRIVED if step < self.horizon else ~never
            velocity = yield Transition(position, -distance, over, never)


class Navigation(TaskFamily):
    """The goal is uniform on [−0.5, 0.5]², and the reward is minus the distance to it (Finn, Abbeel and Levine, 2017).

    The point starts at the origin, sees its position, and moves by up to 0.1 on each axis. An episode ends within
    0.01 of the goal.

    Examples:
        >>> data = datamodules.Navigation(rollouts=20)

    Args:
        horizon: The most steps of an episode.
    """

    def __init__(self, *, horizon: int = 100, tasks_per_step: int = 20, **kwargs: Any) -> None:
        super().__init__(tasks_per_step=tasks_per_step, **kwargs)
        self._horizon = horizon

    def draw(self, draws: Draws) -> Goals:
        return Goals(draws, self._horizon)

    def definition(self) -> object:
        return "navigation"
