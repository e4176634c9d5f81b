"""Playing a policy in several tasks at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import Draws, Environments, InputError
from fewshot.rl.actions import actions_of

# Finding out that every episode has ended makes a GPU wait.
_LOOK_EVERY = 10


class Timestep(NamedTuple):
    """What a policy may know at one step, for each (task, rollout). Before its first step, `action` is `None`.

    Attributes:
        alive: Whether the episode is still running. If not, the step will be ignored.
        ended: Whether the last step ended an episode.
    """

    observation: Tensor
    alive: Tensor
    action: Tensor | None
    reward: Tensor
    ended: Tensor


class Rollouts(NamedTuple):
    """Each part is (tasks, rollouts, steps, …).

    Attributes:
        log_probs: Of the actions, under the policy that took them.
        rewards: Zero once an episode has ended.
        weights: 1 while an episode runs, and then 0.
        after: The observation after each step.
        terminated: Whether that has no future.
        ended: Whether the episode was terminated or truncated there.
    """

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    weights: Tensor
    after: Tensor
    terminated: Tensor
    ended: Tensor

    @property
    def returns(self) -> Tensor:
        """Each task's mean, over its rollouts, of the undiscounted total."""
        return self.rewards.sum(2).mean(1)


@torch.no_grad()
def roll_out(
    tasks: Environments, policy: Callable[[Timestep], Tensor], rollouts: int, rng: Draws, episodes: int = 1
) -> Rollouts:
    """Play `episodes` in a row in each rollout. `policy` gives the outputs that `actions_of` the spaces reads."""
    noise = tasks.tensor(actions_of(tasks.spaces).noise(rng, episodes, tasks.horizon, rollouts))
    rng = rng.fork("environment")
    # Where few environments can be open, they take the rollouts in turns, with the same outcome.
    turns = [_play(tasks, policy, part, rng) for part in noise.split(tasks.most_rollouts or rollouts, 3)]
    if len(turns) == 1:
        return turns[0]
    steps = max(turn.rewards.shape[2] for turn in turns)

    def padded(part: Tensor) -> Tensor:
        return F.pad(part, (0, 0) * (part.ndim - 3) + (0, steps - part.shape[2]))

    return Rollouts(*(torch.cat(list(map(padded, parts)), 1) for parts in zip(*turns, strict=True)))


def _play(tasks: Environments, policy: Callable[[Timestep], Tensor], noise: Tensor, rng: Draws) -> Rollouts:
    """`noise` is (tasks, episodes, steps, rollouts, …)."""
    actions, steps, rollouts = actions_of(tasks.spaces), [], noise.shape[3]
    action, reward = None, noise.new_zeros(len(tasks), rollouts)
    ended = never = reward.bool()
    for episode in noise.unbind(1):
        play, alive = tasks.play(rollouts, rng), ~never
        observation = next(play)
        for step, step_noise in enumerate(episode.unbind(1), 1):
            outputs = policy(Timestep(observation, alive, action, reward, ended))
            action = actions.sample(outputs, step_noise)
            after, reward, terminated, truncated = play.send(actions.for_environment(action))
            ended = terminated | truncated if step < tasks.horizon else ~never
            steps.append((observation, action, outputs, reward, alive, after, terminated, ended))
            observation, alive = after, alive & ~ended
            if step % _LOOK_EVERY == 0 and not alive.any():
                break
    observations, taken, outputs, rewards, alive, after, *ends = (
        torch.stack(part, 2) for part in zip(*steps, strict=True)
    )
    if not (observations.sum() + after.sum() + rewards.sum()).isfinite():
        _blame_environment(tasks, alive, outputs, observations, torch.cat([after, rewards[..., None]], 3))
        # What is left is a diverged policy's, or lies past an episode's end.
        observations, after, taken = (x.nan_to_num(0, 0, 0) for x in (observations, after, taken))
    log_probs, rewards = (x.masked_fill(~alive, 0) for x in (actions.log_prob(outputs, taken), rewards))
    return Rollouts(observations, taken, log_probs, rewards, alive.to(rewards.dtype), after, *(x & alive for x in ends))


def _blame_environment(tasks: Environments, alive: Tensor, outputs: Tensor, before: Tensor, after: Tensor) -> None:
    """Raise `InputError` if the environment gave a value that is not finite before the policy did."""
    diverged, shown, answered = (~x.isfinite().all(3) & alive for x in (outputs, before, after))
    earlier = diverged.cumsum(2) > diverged.long()
    if faults := (~earlier & (shown | (answered & ~diverged))).nonzero()[:1].tolist():
        task, _, step = faults[0]
        raise InputError(
            f"The environment gave an observation or a reward that is NaN or infinite, at step {step + 1} of "
            f"{tasks.draws.stream} task {tasks.draws.indices[task]}. Correct the environment."
        )
