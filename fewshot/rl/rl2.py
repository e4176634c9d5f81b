"""RL²."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import Environments, Spaces
from datamodules.errors import require_at_least
from datamodules.sampling import nested
from fewshot.adaptation.task import Outcome
from fewshot.rl.actions import Actions, actions_of
from fewshot.rl.learner import PolicyLearner
from fewshot.rl.policy_gradients import advantages, clipped
from fewshot.rl.recurrent import EXTRA_INPUTS
from fewshot.rl.rollouts import Rollouts, Timestep, roll_out

_POINTS_ON_CURVE = 10


class Memory:
    """A recurrent policy as it plays a trial of `episodes`. It keeps what the network was given, and its values."""

    def __init__(self, network: nn.Module, actions: Actions, episodes: int, reward_scale: float) -> None:
        self.network, self.actions, self.episodes, self.reward_scale = network, actions, episodes, reward_scale
        self.inputs, self.values = list[Tensor](), list[Tensor]()
        self._state: Any = None
        self._last: Any = None
        self._played = self._over = torch.tensor(False)

    def note(self, action: Tensor, reward: Tensor, ended: Tensor) -> None:
        """Take in the outcome of the last step, in the tasks whose episode was still running."""
        self._over = self._over + (ended & self._played)
        reward = reward / self.reward_scale
        told = torch.stack([reward, ended.to(reward), (self._over / self.episodes).clamp(max=1).to(reward)], 2)
        self._last = torch.where(
            self._played[..., None], torch.cat([self.actions.as_input(action, reward.dtype), told], 2), self._last
        )

    def __call__(self, now: Timestep) -> Tensor:
        if self._last is None:
            self._last = now.reward.new_zeros(*now.reward.shape, self.actions.size + EXTRA_INPUTS)
            self._over = torch.zeros_like(now.reward)
        elif now.action is not None:
            self.note(now.action, now.reward, now.ended)
        outputs, state = self.network(x := torch.cat([now.observation, self._last], 2), self._state)
        self._played = now.alive
        if self._state is not None and not now.alive.all():
            state = nested.each(
                lambda new, old: torch.where(now.alive.view(-1, *[1] * (new.ndim - 1)), new, old), state, self._state
            )
        self._state = state
        self.inputs.append(x)
        self.values.append(outputs[..., -1])
        return outputs[..., :-1]


class Trial(NamedTuple):
    """Each task's episodes, end to end. Parts are (tasks, steps, …), and `share` is 0 after the last step."""

    inputs: Tensor
    taken: Tensor
    log_probs: Tensor
    advantages: Tensor
    targets: Tensor
    share: Tensor
    returns: Tensor
    actions: Actions


class RL2(PolicyLearner):
    """A recurrent policy whose state lasts through all of a task's episodes. PPO trains it for their total return.

    Nothing is differentiated to adapt: the network's own dynamics learn to explore, and then to exploit. Its `return`
    is that total, exploration included.

    Duan, Schulman, Chen, Bartlett, Sutskever and Abbeel, "RL²: Fast Reinforcement Learning via Slow Reinforcement
    Learning", 2016.

    Examples:
        >>> policy = fewshot.RL2(fewshot.Recurrent(1, 5, discrete=True)).adapt(datamodules.Bandits().task("val", 0))
        >>> int(policy([1.0])) in range(5)
        True

    Args:
        network: A policy with a memory, such as `Recurrent`.
        gae_lambda: The λ of generalised advantage estimation.
        entropy: The bonus for the policy's entropy. It falls to zero over the run.
        value_weight: The weight of the critic's squared error.
        value_scale: A typical return, in units of `reward_scale`. The critic's output is multiplied by it.
    """

    return_definition = "the total of a task's episodes, while learning"

    def __init__(
        self,
        network: nn.Module,
        *,
        gae_lambda: float = 0.9,
        entropy: float = 0.01,
        value_weight: float = 0.02,
        value_scale: float = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, gae_lambda=gae_lambda, **kwargs)
        require_at_least(0, entropy=entropy, value_weight=value_weight, value_scale=value_scale)
        # Some weights shift all logits alike. With a smaller ε, Adam would make full steps of their rounding errors.
        self.outer_loop = replace(self.outer_loop, epsilon=1e-5)
        self.entropy, self.value_weight, self.value_scale = entropy, value_weight, value_scale

    @property
    def reward_scale(self) -> float:
        """The unit in which the network sees rewards: the largest that a Gymnasium family paid for random actions."""
        return (self.preprocessing or {}).get("reward_scale", 1.0)

    def play(self, tasks: Environments, episodes: int) -> tuple[Rollouts, Memory]:
        """Play that many episodes of each task in a row, with one recurrent state throughout."""
        memory = Memory(self.network, actions_of(tasks.spaces), episodes, self.reward_scale)
        return roll_out(tasks, memory, 1, tasks.draws.fork("trial"), episodes), memory

    def collect(self, tasks: Environments, rollouts: int) -> Trial:
        played, memory = self.play(tasks, rollouts)
        # An episode that ended early leaves a gap, which the network never saw.
        steps = (
            torch.arange(len(tasks), device=tasks.device)[:, None],
            (-played.weights[:, 0]).argsort(dim=1, stable=True),
        )
        _, taken, log_probs, rewards, alive, *_ = (part[:, 0][steps] for part in played)
        inputs, values = (
            torch.cat(memory.inputs, 1)[steps],
            self.value_scale * torch.cat(memory.values, 1)[steps] * alive,
        )
        # The next episode follows a truncated one as it does any other, and nothing follows the last.
        rewards = rewards / self.reward_scale
        gains = advantages(rewards, values, F.pad(values[:, 1:], (0, 1)), alive, self.discount, self.gae_lambda)
        share = alive / (rollouts * tasks.horizon)
        return Trial(
            inputs * alive[..., None], taken, log_probs, gains, gains + values, share, played.returns, memory.actions
        )

    def meta_loss(self, trial: Trial) -> Outcome:
        outputs, _ = self.network(trial.inputs, None)
        policy, values = outputs[..., :-1], self.value_scale * outputs[..., -1]
        log_ratios = (trial.actions.log_prob(policy, trial.taken) - trial.log_probs) * (trial.share > 0)
        entropy, error = trial.actions.entropy(policy), (values - trial.targets).square()
        gain = clipped(log_ratios, trial.advantages, self.clip) + self.entropy * (1 - self.progress) * entropy
        loss, entropy, error = ((x * trial.share).sum(1) for x in (self.value_weight * error - gain, entropy, error))
        return Outcome(loss, {"return": trial.returns, "entropy": entropy, "value_error": error})

    def returns(self, tasks: Environments, rollouts: int) -> dict[int, Tensor]:
        """The total so far, by the number of episodes played."""
        played = self.play(tasks, rollouts)[0]
        marks = sorted({rollouts * i // _POINTS_ON_CURVE for i in range(_POINTS_ON_CURVE + 1)})
        return {mark: (played.rewards * (_episodes_over(played) < mark)).sum((1, 2)) for mark in marks}

    def before_and_after(self, tasks: Environments, rollouts: int) -> tuple[Rollouts, Rollouts]:
        played = self.play(tasks, rollouts)[0]
        first, final = (played.weights * (_episodes_over(played) == episode) for episode in (0, rollouts - 1))
        return played._replace(weights=first), played._replace(weights=final)

    def adapted(self, task: Environments, rollouts: int) -> Callable[[Timestep], Tensor]:
        """With no rollouts, the policy starts afresh, and learns in the user's own loop."""
        if not rollouts:
            episodes = (self.preprocessing or {}).get("rollouts", 1)
            return Memory(self.network, actions_of(task.spaces), episodes, self.reward_scale)
        played, memory = self.play(task, rollouts)
        memory.note(played.actions[:, :, -1], played.rewards[:, :, -1], played.ended[:, :, -1])
        return memory

    def check_network(self, spaces: Spaces) -> None:
        x = self.progress.new_zeros(2, 3, spaces.observations + spaces.actions + EXTRA_INPUTS, dtype=self.placement[1])
        if (shape := self.network(x, None)[0].shape) != (2, 3, needed := actions_of(spaces).outputs + 1):
            raise RuntimeError(f"it must give {needed} outputs at each step, and gives {tuple(shape[2:])}.")


def _episodes_over(played: Rollouts) -> Tensor:
    """Before each step."""
    return played.ended.cumsum(2) - played.ended.long()
