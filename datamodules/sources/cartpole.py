"""Gymnasium's CartPole, with varied physics."""

from typing import Any

import numpy as np

from datamodules.sampling.gymnasium_spaces import require_gymnasium
from datamodules.sources.from_gymnasium import WIDE_SEED_BITS, FromGymnasium


def varied_cartpole(generator: np.random.Generator) -> Any:
    env = require_gymnasium().make("CartPole-v1", disable_env_checker=True).unwrapped
    env.length, env.gravity = generator.uniform(0.25, 1), generator.uniform(5, 15)
    env.polemass_length = env.masspole * env.length
    env.force_mag = generator.uniform(5, 15) * generator.choice([-1, 1])
    return env


class CartPole(FromGymnasium):
    """The pole's length, gravity and the motor's force vary. Half the motors are reversed, so no one policy suits all.

    Examples:
        >>> data = datamodules.CartPole(tasks_per_step=8)

    Args:
        horizon: The most steps of an episode, each of which earns 1.
    """

    seed_bits = WIDE_SEED_BITS

    def __init__(self, *, horizon: int = 100, rollouts: int = 10, **kwargs: Any) -> None:
        super().__init__(varied_cartpole, horizon=horizon, rollouts=rollouts, **kwargs)
