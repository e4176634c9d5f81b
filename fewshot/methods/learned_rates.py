"""MAML with learned step sizes."""

from typing import Any

import torch
from torch import nn

from datamodules.errors import require_at_least
from fewshot.adaptation.task import Weights
from fewshot.methods.maml import MAML


class LearnedRateMAML(MAML):
    """MAML with a learned, positive step size for each step and each tensor or weight.

        θᵢ = θᵢ₋₁ − αᵢ ⊙ ∇L_support(θᵢ₋₁),    αᵢ = α·exp(k·ρᵢ)

    The layers of a SIREN want rates that differ a hundredfold, and weights that change slowly. So the rates are learned
    by their logs, k times as fast as the weights. Steps past `inner_steps` reuse the last step's rates.

    After Sitzmann, Chan, Tucker, Snavely and Wetzstein, "MetaSDF: Meta-learning Signed Distance Functions", 2020.

    Examples:
        >>> learner = fewshot.LearnedRateMAML(fewshot.SIREN(1, 1), inner_steps=3)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        per_weight: Give each weight its own rates, as Meta-SGD does, on top of its tensor's.
        rate_speed: k.
    """

    def __init__(
        self, network: nn.Module, *, per_weight: bool = False, rate_speed: float = 40.0, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1, inner_steps=self.inner_steps)
        require_at_least(0, rate_speed=rate_speed)
        self.rate_speed, weights = rate_speed, self.adaptable_weights().values()
        self.log_rates = nn.Parameter(torch.zeros(self.inner_steps, len(weights)))
        self.weight_log_rates = nn.ParameterList(w.new_zeros(self.inner_steps, *w.shape) for w in weights if per_weight)

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        step = min(step, self.inner_steps - 1)
        log_rates = list(self.log_rates[step])
        for i, own in enumerate(self.weight_log_rates):
            log_rates[i] = log_rates[i] + own[step]
        by_name = dict(zip(self.adaptable_weights(), log_rates, strict=True))
        return {
            name: weights[name] - self.inner_lr * (self.rate_speed * by_name[name]).exp() * gradient
            for name, gradient in gradients.items()
        }
