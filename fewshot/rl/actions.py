"""A policy's outputs as a distribution over actions."""

import math

import torch
from torch import Tensor

from datamodules import Draws, Spaces


class Categorical:
    """The outputs are a logit for each action."""

    def __init__(self, spaces: Spaces) -> None:
        self.size = self.outputs = spaces.actions

    def noise(self, rng: Draws, *shape: int) -> object:
        return rng.uniform(*shape, 1)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (noise > outputs.softmax(-1).cumsum(-1)[..., :-1]).sum(-1)

    def likeliest(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return outputs.log_softmax(-1).gather(-1, actions[..., None])[..., 0]

    def entropy(self, outputs: Tensor) -> Tensor:
        return -(outputs.softmax(-1) * outputs.log_softmax(-1)).sum(-1)

    def for_environment(self, actions: Tensor) -> Tensor:
        return actions

    def as_input(self, actions: Tensor, dtype: torch.dtype) -> Tensor:
        return (actions[..., None] == torch.arange(self.size, device=actions.device)).to(dtype)


class Gaussian:
    """The outputs are means, and then log deviations, in units that put an action's bounds at ±1."""

    def __init__(self, spaces: Spaces) -> None:
        self.size, self.outputs = spaces.actions, 2 * spaces.actions
        self._low, self._high = torch.tensor(spaces.bounds, dtype=torch.float64)
        bounded = (self._high - self._low).isfinite()
        self._middle = torch.where(bounded, (self._high + self._low) / 2, 0)
        self._radius = torch.where(bounded, (self._high - self._low) / 2, 1)

    def noise(self, rng: Draws, *shape: int) -> object:
        return rng.normal(*shape, self.size)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        mean, log_deviation = outputs.chunk(2, -1)
        return torch.addcmul(mean, log_deviation.exp(), noise)

    def likeliest(self, outputs: Tensor) -> Tensor:
        return outputs[..., : self.size]

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_deviation = outputs.chunk(2, -1)
        standard = (actions - mean) * (-log_deviation).exp()
        return -(standard.square() / 2 + log_deviation).sum(-1) - self.size * math.log(2 * math.pi) / 2

    def entropy(self, outputs: Tensor) -> Tensor:
        return outputs[..., self.size :].sum(-1) + self.size * math.log(2 * math.pi * math.e) / 2

    def for_environment(self, actions: Tensor) -> Tensor:
        if (self._low.dtype, self._low.device) != (actions.dtype, actions.device):
            parts = self._low, self._high, self._middle, self._radius
            self._low, self._high, self._middle, self._radius = (part.to(actions) for part in parts)
        return torch.addcmul(self._middle, self._radius, actions).clamp(self._low, self._high)

    def as_input(self, actions: Tensor, dtype: torch.dtype) -> Tensor:
        return actions.to(dtype)


Actions = Categorical | Gaussian


def actions_of(spaces: Spaces) -> Actions:
    return Categorical(spaces) if spaces.discrete else Gaussian(spaces)
