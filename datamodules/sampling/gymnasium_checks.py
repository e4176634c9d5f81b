"""What must be known of a user's environment before training on it."""

import ast
import inspect
import random
import textwrap
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
import torch

from datamodules.errors import InputError
from datamodules.sampling.gymnasium_play import GymnasiumTasks, Make
from datamodules.sampling.randomness import Draws, global_seed


def most_open(make: Make, wanted: int) -> int:
    """How many environments can be open at once, up to `wanted`. A simulator may have only a few licences."""
    with ExitStack() as stack:
        for count in range(wanted):
            try:
                env = stack.enter_context(closing(make(np.random.default_rng(0))))
                env.reset(seed=0)
            except Exception:
                if not count:
                    raise
                return count
    return wanted


def at_random(tasks: GymnasiumTasks, steps: int) -> list[torch.Tensor]:
    """The first observation, and then each step's observation and reward, under fixed random actions."""
    draws, spaces = Draws(0, "actions", tasks.draws.indices.tolist()), tasks.spaces
    with closing(tasks):
        seen = [next(play := tasks.play(1, tasks.draws.fork("play")))]
        for _ in range(min(steps, tasks.horizon)):
            if spaces.bounds:
                low, high = np.clip(spaces.bounds, -1e3, 1e3)
                action = low + (high - low) * draws.uniform(1, spaces.actions)
                action = np.where(np.isfinite(spaces.bounds).all(0), action, action / 1e3)
            else:
                action = (draws.uniform(1) * spaces.actions).astype(np.int64)
            seen += play.send(torch.from_numpy(action))[:2]
    return seen


def require_repeatable(tasks: GymnasiumTasks, steps: int) -> list[torch.Tensor]:
    """`at_random`, which must come out the same again, and must leave the global generators alone."""
    plays, used = [], set()
    for seed in (1, 2):
        with global_seed(seed):
            before = _global_states()
            plays.append(at_random(tasks, steps))
            used |= {name for name, state in _global_states().items() if state != before[name]}
    differs = [i for i, (a, b) in enumerate(zip(*plays, strict=True)) if not a.allclose(b, atol=0, equal_nan=True)]
    # Drawing the first weights of a network within the environment is harmless, unless it shows.
    if differs or used - {"torch"}:
        cause = f"It draws from the global generator of {' and '.join(sorted(used))}" if used else ""
        what = (
            "first observation"
            if differs[:1] == [0]
            else "reward"
            if differs and differs[0] % 2 == 0
            else "observation"
        )
        cause = cause or f"Its {what} differs between two plays, as with a generator that has no seed"
        raise InputError(
            f"The environment has randomness that the seed does not control, so a run could not be repeated or "
            f"resumed. {cause}. Draw from the generator that `make` is given, or from `self.np_random` after "
            "`super().reset(seed=seed)`. To train on it as it is, give repeatable=False."
        )
    return plays[0]


def _global_states() -> dict[str, object]:
    numpy: Any = np.random.get_state()
    return {
        "`random`": random.getstate(),
        "`np.random`": (numpy[1].tobytes(), numpy[2]),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }


def code_of(make: Make) -> list[str]:
    """That of `make` and of its environment's classes, without comments or layout. Gymnasium's own is left out."""
    with closing(env := make(np.random.default_rng(0))):
        layers = [env]
        while hasattr(layers[-1], "env") and layers[-1] is not env.unwrapped:
            layers.append(layers[-1].env)
    texts = []
    for part in [getattr(make, "func", make), *(cls for layer in layers for cls in type(layer).__mro__)]:
        if not getattr(part, "__module__", "").startswith(("gymnasium.", "typing", "builtins")):
            with suppress(OSError, TypeError, SyntaxError):  # It was typed at a prompt, or is compiled.
                texts.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(part)))))
    return texts
