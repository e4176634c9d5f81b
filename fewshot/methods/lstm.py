"""The LSTM meta-learner."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import require_at_least, require_at_most
from datamodules.sampling.nested import Nested
from fewshot.adaptation.task import Weights
from fewshot.interfaces.plan import Footprint
from fewshot.methods.maml import MAML


def log_and_sign(x: Tensor, p: float = 10.0) -> Tensor:
    """(ln|x| / p, sign x) where |x| > e⁻ᵖ, else (−1, eᵖ·x): values of any size become inputs near 1."""
    return torch.stack([x.abs().clamp(min=math.exp(-p)).log() / p, (x * math.exp(p)).clamp(-1, 1)])


class LSTMMetaLearner(MAML):
    """An LSTM whose cell state is the network's weights, so that its gates are the update rule.

        hₜ = LSTM(log_and_sign(∇ₜ), log_and_sign(Lₜ))
        fₜ = W_f·[hₜ, θₜ₋₁, fₜ₋₁] + b_f
        iₜ = W_i·[hₜ, θₜ₋₁, iₜ₋₁] + b_i
        θₜ = σ(fₜ)·θₜ₋₁ − σ(iₜ)·∇ₜ

    The network's own weights are the learned θ₀. Every coordinate has its own state and shares the
    LSTM's weights. The loss and the gradient enter as constants, so there is no second derivative.

    Ravi and Larochelle, "Optimization as a Model for Few-Shot Learning", 2017.

    Examples:
        >>> learner = fewshot.LSTMMetaLearner(fewshot.MLP(1, 1), inner_steps=3)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        inner_steps: Adaptation steps in training.
        inner_lr: The input gate's first value, which is the step size that training starts from.
        hidden: Units in the LSTM's first layer.
        forget_bias: The forget gate's first bias. Larger values shrink the weights less.
    """

    second_order = False

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 5,
        inner_lr: float = 0.011,
        hidden: int = 20,
        forget_bias: float = 4.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, inner_steps=inner_steps, inner_lr=inner_lr, **kwargs)
        require_at_least(1, hidden=hidden)
        require_at_most(1024, hidden=hidden)
        if not 0 < inner_lr < 1:
            raise InputError(f"inner_lr is a gate's value and must lie between 0 and 1, but is {inner_lr}.")
        self.hidden = hidden
        # Rows of `cell` are the first layer's four gates; rows of the others are (forget, input).
        self.cell = nn.Linear(4 + hidden, 4 * hidden)
        self.gates = nn.Linear(hidden + 1, 2)
        self.gate_recurrence = nn.Parameter(torch.empty(2))
        for weight in (*self.cell.parameters(), self.gates.weight, self.gate_recurrence):
            nn.init.uniform_(weight, -0.01, 0.01)
        self.gates.bias = nn.Parameter(torch.tensor([forget_bias, math.log(inner_lr / (1 - inner_lr))]))

    def inner_optimiser(self) -> "_Gates":
        return _Gates(self.cell, self.gates, self.gate_recurrence)

    def footprint(self, training: bool) -> Footprint:
        """Each coordinate has about eight values for each hidden unit, which training keeps for every step."""
        return (
            super().footprint(training)._replace(weight_copies=8 * self.hidden * (self.inner_steps if training else 1))
        )

    def traces(self, support_x: Nested, support_y: Tensor) -> dict[str, Tensor]:
        """Each gate's 10th, 50th and 90th percentile over the coordinates, at each step."""
        first = 1 + len(self.task_head.names)  # A zero-initialised head takes the first step alone.
        if self.steps < first or not self.adapting_weights():
            return {}
        gates = torch.stack([state.gates for _, state in self.descend(support_x, support_y)])
        gates = gates[first:].sigmoid().sort(dim=2).values
        picks = [int(fraction * (gates.shape[2] - 1)) for fraction in (0.1, 0.5, 0.9)]
        return {
            "forget gate (10th, 50th, 90th percentile)": gates[:, 0, picks],
            "input gate (10th, 50th, 90th percentile)": gates[:, 1, picks],
        }


class _State(NamedTuple):
    """Coordinates lie along the last dimension, so that each gate is one contiguous block."""

    theta: Tensor
    hidden: Tensor
    memory: Tensor
    gates: Tensor


@dataclass
class _Gates:
    """The LSTM as an inner optimiser."""

    cell: nn.Linear
    gates: nn.Linear
    recurrence: Tensor

    def init(self, weights: Weights) -> _State:
        theta = torch.cat([weight.flatten() for weight in weights.values()])
        zeros = theta.new_zeros(self.gates.in_features - 1, len(theta))
        return _State(theta, zeros, zeros, theta.new_zeros(2, len(theta)))

    def update(self, weights: Weights, gradients: Weights, loss: Tensor, state: _State) -> tuple[Weights, _State]:
        theta, hidden, memory, gates = state
        gradient = torch.cat([g.flatten() for g in gradients.values()])
        inputs = torch.cat([log_and_sign(gradient), log_and_sign(loss[None]).expand(2, len(theta)), hidden])
        write, keep, read, candidate = _affine(self.cell, inputs).chunk(4)
        memory = keep.sigmoid() * memory + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * memory.tanh()
        gates = _affine(self.gates, torch.cat([hidden, theta[None]])) + self.recurrence[:, None] * gates
        forget, step_size = gates.sigmoid()
        theta = forget * theta - step_size * gradient
        parts = theta.split([g.numel() for g in gradients.values()])
        changed = {name: part.view_as(g) for (name, g), part in zip(gradients.items(), parts, strict=True)}
        return changed, _State(theta, hidden, memory, gates)


def _affine(layer: nn.Linear, columns: Tensor) -> Tensor:
    return torch.addmm(layer.bias[:, None], layer.weight, columns)
