"""Inner optimisers: `init` and `update`, with the state passed in and out, so that tasks share nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fewshot.adaptation.task import Weights

Rule = Callable[[Weights, Weights, int], Weights]


class InnerOptimiser(Protocol):
    """What turns an inner loop's gradients into steps. `init` gives its state, and `update` takes one step.

    Examples:
        >>> optimiser = fewshot.MAML(fewshot.MLP(1, 1), inner_lr=0.5).inner_optimiser()
        >>> weights = {"w": torch.ones(1)}
        >>> optimiser.update(weights, weights, torch.ones(()), optimiser.init(weights))[0]
        {'w': tensor([0.5000])}
    """

    def init(self, weights: Weights) -> Any:
        """The state that a task starts from, given the weights that adapt."""

    def update(self, weights: Weights, gradients: Weights, loss: Tensor, state: Any) -> tuple[Weights, Any]:
        """The weights that one step changes, and the next state. Neither input is modified."""


@dataclass
class Stateless:
    """A rule of (weights, gradients, step), such as SGD with fixed or learned rates. The state counts the steps.

    Examples:
        >>> class HalfSteps(fewshot.MAML):
        ...     def inner_optimiser(self):
        ...         return fewshot.Stateless(lambda w, g, step: {name: w[name] - g[name] / 2 for name in g})

    Args:
        rule: It returns the weights that change, by name.
    """

    rule: Rule

    def init(self, weights: Weights) -> int:
        """The number of the first step."""
        return 0

    def update(self, weights: Weights, gradients: Weights, loss: Tensor, state: int) -> tuple[Weights, int]:
        """The weights after `rule`, and the next step's number."""
        return self.rule(weights, gradients, state), state + 1


class AdamState(NamedTuple):
    """What Adam carries from step to step.

    Attributes:
        moments: v, the running mean of each weight's squared gradient.
        correction: The weight of all past gradients in v, 1 − β₂ᵗ, which stands in for the step count.
        step: The steps of this task.
        momentum: m, the running mean of each weight's gradient, which every task starts at zero.
    """

    moments: Weights
    correction: Tensor
    step: int = 0
    momentum: Weights | None = None


@dataclass
class Adam:
    """Adam (Kingma and Ba, 2015), which hands `rule` its direction in place of the gradient.

        m ← β₁·m + (1 − β₁)·g,    v ← β₂·v + (1 − β₂)·g²
        direction = (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    β₁ is 0 by default, as in Reptile's inner loop. The usual value is 0.9.

    Examples:
        >>> class AdamMAML(fewshot.MAML):
        ...     def inner_optimiser(self):
        ...         return fewshot.Adam(self.update)

    Args:
        rule: A function of the weights, the direction and the step's number, such as `MAML.update`.
        start: The moments to start from. By default they are zero.
        beta2: The decay of the second moments.
        epsilon: Added to the denominator.
        beta1: The decay of the first moments.
    """

    rule: Rule
    start: AdamState | None = None
    beta2: float = 0.999
    epsilon: float = 1e-8
    beta1: float = 0.0

    def init(self, weights: Weights) -> AdamState:
        """No moments yet, or those of `start`."""
        if self.start:
            return self.start
        moments = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        return AdamState(moments, next(iter(moments.values())).new_zeros(()))

    def update(self, weights: Weights, gradients: Weights, loss: Tensor, state: AdamState) -> tuple[Weights, AdamState]:
        """The weights after one step, and the new moments."""
        correction = self.beta2 * state.correction + (1 - self.beta2)
        moments, momentum, directions = dict(state.moments), dict(state.momentum or {}), {}
        for name, g in gradients.items():
            moments[name] = torch.addcmul(self.beta2 * moments[name], g, g, value=1 - self.beta2)
            mean_square = moments[name] / correction
            if g.requires_grad:  # The root's derivative is infinite where a gradient is zero.
                mean_square = mean_square + self.epsilon**3
            if self.beta1:
                momentum[name] = (1 - self.beta1) * g + self.beta1 * momentum.get(name, 0)
                g = momentum[name] / (1 - self.beta1 ** (state.step + 1))
            directions[name] = g / (mean_square.sqrt() + self.epsilon)
        return self.rule(weights, directions, state.step), AdamState(moments, correction, state.step + 1, momentum)
