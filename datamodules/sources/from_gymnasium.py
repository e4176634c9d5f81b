"""Tasks from any Gymnasium environment."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from datamodules.errors import InputError, require_at_least
from datamodules.family import TaskFamily
from datamodules.sampling.environments import Environments, Play, Spaces, Transition
from datamodules.sampling.randomness import Draws


def require_gymnasium() -> Any:
    if not find_spec("gymnasium"):
        raise InputError("This needs the `gymnasium` extra. In a clone of fewshot: pip install '.[gymnasium]'")
    import gymnasium

    return gymnasium


def _spaces_of(env: Any) -> Spaces:
    spaces = require_gymnasium().spaces
    if not isinstance(env, require_gymnasium().Env):
        raise InputError(f"Expected one Gymnasium environment, and got {type(env).__name__}.")
    seen, done = env.observation_space, env.action_space
    if not seen.is_np_flattenable or not isinstance(done, spaces.Discrete | spaces.Box):
        raise InputError(f"Actions must be Discrete or a Box, and observations of a fixed size, not {done} and {seen}.")
    if isinstance(done, spaces.Discrete):
        return Spaces(int(spaces.flatdim(seen)), int(done.n))
    bounds = tuple(done.low.ravel().tolist()), tuple(done.high.ravel().tolist())
    return Spaces(int(spaces.flatdim(seen)), done.low.size, bounds)


def _time_limit(env: Any) -> int | None:
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None


class Vectorised(Environments):
    """`make` builds a task's environment from that task's generator, once for each rollout."""

    def __init__(self, draws: Draws, make: Callable[[np.random.Generator], Any], horizon: int | None) -> None:
        super().__init__(draws)
        self.make = make
        self._vector: Any = None
        # The same for every batch, so that no task depends on which others come with it.
        self.example = make(np.random.default_rng(0))
        self.spaces, self._stated = _spaces_of(self.example), horizon is not None
        if (limit := horizon if self._stated else _time_limit(self.example)) is None:
            raise InputError("This environment states no time limit. Give a `horizon`.")
        require_at_least(1, horizon=limit)
        self.horizon = limit

    @classmethod
    def of_one(cls, environment: Any, horizon: int | None, seed: int) -> "Vectorised":
        """From an environment, which is copied and left as it is, or a function of no arguments that makes one."""
        if isinstance(getattr(environment, "unwrapped", None), require_gymnasium().utils.EzPickle):
            raise InputError("A copy of this environment would lose any changes to it. Pass a function that makes one.")
        make = environment if callable(environment) else partial(copy.deepcopy, environment)
        return cls(Draws(seed, "adapt", [0]), lambda _: make(), horizon)

    def _copy(self, index: int, seed: int) -> Any:
        if (spaces := _spaces_of(env := self.make(np.random.default_rng(seed)))) != self.spaces:
            raise InputError(
                f"All tasks need the same spaces, but task {index} has {spaces!r}, and not {self.spaces!r}."
            )
        if not self._stated and _time_limit(env) != self.horizon:
            raise InputError("The tasks have different time limits. Give the longest as `horizon`.")
        return env

    def flattened(self, observation: Any) -> Any:
        return require_gymnasium().spaces.flatten(self.example.observation_space, observation)

    def native(self, actions: Any) -> Any:
        """Actions along a first axis, as the environment's own space has them."""
        space = self.example.action_space
        return (actions + space.start if self.spaces.discrete else actions.reshape(-1, *space.shape)).astype(
            space.dtype
        )

    def play(self, rollouts: int, chance: Draws) -> Play:
        gymnasium, shape = require_gymnasium(), (len(self), rollouts)
        if getattr(self._vector, "num_envs", 0) != len(self) * rollouts:
            tasks = zip(self.draws.indices, self.draws.seeds, strict=True)
            makers = [partial(self._copy, *task) for task in tasks for _ in range(rollouts)]
            self._vector = gymnasium.vector.SyncVectorEnv(makers, observation_mode="different")
            if len({id(env.unwrapped) for env in self._vector.envs}) < len(makers):
                raise InputError("Each rollout needs an environment of its own. Make a new one at each call.")
        vector = self._vector
        plain = isinstance(vector.single_observation_space, gymnasium.spaces.Box)

        def seen(batch: Any) -> torch.Tensor:
            each = () if plain else gymnasium.vector.utils.iterate(vector.observation_space, batch)
            return self.tensor(batch if plain else np.stack(list(map(self.flattened, each)))).reshape(*shape, -1)

        actions = yield seen(vector.reset(seed=(chance.uniform(rollouts) * 2**53).astype(int).ravel().tolist())[0])
        while True:
            # An ended episode's last observation is its own: the vector resets it only at the next step.
            batch, reward, *ends, _ = vector.step(self.native(actions.flatten(0, 1).nan_to_num().cpu().numpy()))
            terminated, truncated = (torch.as_tensor(end, device=self.device).view(shape) for end in ends)
            actions = yield Transition(seen(batch), self.tensor(reward).view(shape), terminated, truncated)


class FromGymnasium(TaskFamily):
    """Runs `make(generator)`, which returns the environment of one task, through Gymnasium's vector API.

    Args:
        make: It must take all its chance from the NumPy generator. For the command line, pass it from a subclass.
        horizon: Truncate episodes at this many steps. By default, the environment's own limit.
    """

    def __init__(self, make: Any, *, horizon: int | None = None, rollouts: int = 10, **kwargs: Any) -> None:
        super().__init__(rollouts=rollouts, **kwargs)
        if not callable(make):
            raise InputError(
                "make must be a function from a NumPy generator to an environment. Pass it from a subclass."
            )
        self.make, self._horizon = make, horizon

    def draw(self, draws: Draws) -> Vectorised:
        return Vectorised(draws, self.make, self._horizon)

    def definition(self) -> object:
        """A function cannot be compared, so what the first tasks do in a few steps stands for it."""
        tasks = self.draw(Draws(0, "definition", range(4)))
        play, bounds = tasks.play(1, tasks.draws.fork("play")), tasks.spaces.bounds
        action = (
            torch.ones(4, 1, 1).clamp(*map(torch.tensor, bounds)) if bounds else torch.zeros(4, 1, dtype=torch.long)
        )
        seen = [next(play), *(part for _ in range(5) for part in play.send(action)[:2])]
        return [f"{value:.3g}" for part in seen for value in part.flatten().tolist()]
