"""Meta-SGD."""

from typing import Any

import torch
from torch import nn

from fewshot.adaptation.task import Weights
from fewshot.methods.maml import MAML


class MetaSGD(MAML):
    """MAML with a learned step size, of either sign, for every weight.

        θ′ = θ − α ⊙ ∇L_support(θ)

    Each entry of α starts at `inner_lr`.

    Li, Zhou, Chen and Li, "Meta-SGD: Learning to Learn Quickly for Few-Shot Learning", 2017.

    Examples:
        >>> learner = fewshot.MetaSGD(fewshot.MLP(1, 1))
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
    """

    def __init__(self, network: nn.Module, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.rates = nn.ParameterList(torch.full_like(w, self.inner_lr) for w in self.adaptable_weights().values())

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        rates = dict(zip(self.adaptable_weights(), self.rates, strict=True))
        return {name: weights[name] - rates[name] * g for name, g in gradients.items()}
