"""Playing Gymnasium environments side by side."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.errors import InputError, require_at_least
from datamodules.sampling.environments import Environments, Play, Transition
from datamodules.sampling.gymnasium_spaces import Translator, one_number, require_gymnasium
from datamodules.sampling.randomness import Draws

Make = Callable[[np.random.Generator], Any]
SEED_BITS = 31  # Some simulators take a signed 32-bit integer.
_MOST_FRAMES, _FRAME_SIDE = 50, 240


class GymnasiumTasks(Environments):
    """`make` builds a task's environment from that task's generator. It serves all of a rollout's episodes.

    Args:
        like: The spaces that all must have.
        horizon: By default, their own time limit.
        most_open: How many environments may be open at once.
        owned: Whether they are to be closed.

    Attributes:
        films: Once it is a list, each play adds the frames of its first episode.
    """

    def __init__(
        self,
        draws: Draws,
        make: Make,
        like: Translator,
        horizon: int | None,
        most_open: int | None = None,
        seed_bits: int = SEED_BITS,
        owned: bool = True,
    ) -> None:
        super().__init__(draws)
        self.make, self.translator, self.spaces, self._seed_bits = make, like, like.spaces, seed_bits
        if (limit := like.time_limit if horizon is None else horizon) is None:
            raise InputError("This environment states no time limit. Give a `horizon`.")
        require_at_least(1, horizon=limit)
        self.horizon, self._stated, self._owned = limit, horizon is not None, owned
        self.most_rollouts = most_open and max(1, most_open // len(draws))
        self.films: list[list[Image.Image]] | None = None
        self._open: list[list[Any]] = [[] for _ in draws.indices]
        if owned:
            weakref.finalize(self, _close, self._open)

    @classmethod
    def of_one(cls, environment: Any, horizon: int | None, seed: int, images: bool) -> "GymnasiumTasks":
        """From an environment, which is played itself and left open, or a function of no arguments that makes one."""
        owned = callable(environment) and not isinstance(environment, require_gymnasium().Env)
        env = environment() if owned else environment
        try:
            tasks = cls(Draws(seed, "adapt", [0]), lambda _: env, Translator(env, images), horizon, 1, owned=owned)
        except InputError:
            if owned and hasattr(env, "close"):
                env.close()
            raise
        tasks._open[0].append(env)
        return tasks

    def close(self) -> None:
        if self._owned:
            _close(self._open)

    def _environments(self, rollouts: int) -> list[Any]:
        for index, seed, own in zip(self.draws.indices, self.draws.seeds, self._open, strict=True):
            while len(own) < rollouts:
                own.append(env := self.make(np.random.default_rng(seed)))
                found = Translator(env, self.translator.images, self.translator.format_2)
                if found.spaces != self.spaces:
                    raise InputError(
                        f"All tasks need the same spaces, but task {index} has {found.spaces!r}, not {self.spaces!r}."
                    )
                if not self._stated and found.time_limit != self.horizon:
                    raise InputError("The tasks have different time limits. Give the longest as `horizon`.")
        envs = [env for own in self._open for env in own[:rollouts]]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError("Each rollout needs an environment of its own. Make a new one at each call.")
        return envs

    def play(self, rollouts: int, rng: Draws) -> Play:
        envs, shape, flattened = self._environments(rollouts), (len(self), rollouts), self.translator.flattened
        seeds = (rng.uniform(rollouts) * 2**self._seed_bits).astype(np.int64).ravel().tolist()
        seen = [flattened(env.reset(seed=seed)[0]) for env, seed in zip(envs, seeds, strict=True)]
        running, film = np.ones(len(envs), bool), list[Image.Image]()
        if self.films is not None:
            self.films.append(film := _frames(envs[0]))
        actions = yield self.tensor(np.stack(seen)).view(*shape, -1)
        for step in count(1):
            native = self.translator.native(actions.flatten(0, 1).cpu().numpy())
            outcomes, filming = np.zeros((3, len(envs))), film and running[0]
            for i in np.flatnonzero(running).tolist():
                observation, *numbers, _ = envs[i].step(native[i])
                if len(numbers) != 3:
                    raise InputError("`step` must return five values, as in Gymnasium, and not the four of Gym.")
                seen[i], outcomes[:, i] = flattened(observation), list(map(one_number, numbers, _OUTCOMES))
            running &= ~outcomes[1:].any(0)
            if filming and (step % -(-self.horizon // _MOST_FRAMES) == 0 or not running[0]):
                film += _frames(envs[0])
            terminated, truncated = torch.from_numpy(outcomes[1:] != 0).to(self.device).view(2, *shape)
            after, reward = self.tensor(np.stack(seen)).view(*shape, -1), self.tensor(outcomes[0]).view(shape)
            actions = yield Transition(after, reward, terminated, truncated)


_OUTCOMES = "reward", "`terminated`", "`truncated`"


def _close(open_ones: list[list[Any]]) -> None:
    for own in open_ones:
        while own:
            own.pop().close()


def _frames(env: Any) -> list[Image.Image]:
    """What the environment shows now, or nothing if it cannot draw."""
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
        try:
            env.render()
        except Exception:  # It needs the mode from the start, or a library that is missing.
            env.unwrapped.render_mode = None
    with suppress(require_gymnasium().error.DependencyNotInstalled):
        if env.render_mode == "rgb_array" and (pixels := env.render()) is not None:
            frame = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
            scale = _FRAME_SIDE / max(frame.size)
            resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
            return [frame.resize((max(1, round(frame.width * scale)), max(1, round(frame.height * scale))), resampling)]
    return []
