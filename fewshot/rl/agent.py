"""An adapted policy, for a loop of the user's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from datamodules import Draws, Environments, InputError
from datamodules.sampling.gymnasium_play import GymnasiumTasks
from datamodules.sampling.gymnasium_spaces import one_number
from fewshot.rl.actions import actions_of
from fewshot.rl.rollouts import Timestep


class Agent:
    """Takes an observation and gives an action, both as the environment has them."""

    def __init__(self, task: Environments, policy: Callable[[Timestep], Tensor], seed: int) -> None:
        self._task, self._policy, self._actions = task, policy, actions_of(task.spaces)
        self._chance = Draws(seed, "agent", [0])
        self._action: Tensor | None = None

    @property
    def weights(self) -> dict[str, Tensor]:
        """The adapted weights of a gradient method. A recurrent policy has none."""
        return getattr(self._policy, "weights", {})

    @torch.no_grad()
    def __call__(self, observation: Any, reward: float = 0.0, ended: bool = False, *, greedy: bool = False) -> Any:
        """The next action, which is drawn at random unless `greedy`.

        Args:
            reward: What the last action earned. A recurrent policy goes on learning from it.
            ended: Whether that action ended an episode.
        """
        task = self._task
        try:
            flat = task.translator.flattened(observation) if isinstance(task, GymnasiumTasks) else observation
            seen, reward = task.tensor(flat).reshape(1, 1, -1), float(one_number(reward, "reward"))
            sound = seen.numel() == task.spaces.observations and (seen + reward).isfinite().all()
        except (TypeError, ValueError, LookupError):
            sound = False
        if not sound:
            raise InputError(
                f"The policy takes an observation of {task.spaces.observations} finite number(s) and a finite reward, "
                f"and got {observation!r:.80} and {reward!r}."
            )
        alive, earned, over = (task.tensor([[float(x)]]) for x in (True, reward, one_number(ended, "flag")))
        outputs = self._policy(Timestep(seen, alive.bool(), self._action, earned, over.bool()))
        noise = task.tensor(self._actions.noise(self._chance, 1))
        self._action = self._actions.likeliest(outputs) if greedy else self._actions.sample(outputs, noise)
        action = self._actions.for_environment(self._action)[0].cpu().numpy()
        return (task.translator.native(action) if isinstance(task, GymnasiumTasks) else action)[0]
