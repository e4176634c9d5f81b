"""Meta-Curvature."""

from typing import Any

import torch
from torch import Tensor, nn

from fewshot.adaptation.task import Weights
from fewshot.methods.maml import MAML


class MetaCurvature(MAML):
    """MAML that learns to transform each layer's gradient, by a small matrix along each of its dimensions.

        θ′ = θ − α·(G ×₁ M_out ×₂ M_in ×₃ M_filter)

    That is the Kronecker product of the three, applied to the flattened gradient G. Each starts as the identity.
    A bias or a scale has a learned factor for each entry instead.

    Park and Oliva, "Meta-Curvature", 2019.

    Examples:
        >>> learner = fewshot.MetaCurvature(fewshot.MLP(1, 1))
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
    """

    def __init__(self, network: nn.Module, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.curvatures = nn.ModuleList(map(_Curvature, self.adaptable_weights().values()))

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        curvatures = dict(zip(self.adaptable_weights(), self.curvatures, strict=True))
        return super().update(weights, {name: curvatures[name](g) for name, g in gradients.items()}, step)


class _Curvature(nn.Module):
    def __init__(self, like: Tensor) -> None:
        super().__init__()
        sizes = like.reshape(*like.shape[:2], -1).shape if like.ndim > 1 else ()
        self.factors = nn.ParameterList([torch.eye(size).to(like) for size in sizes] or [torch.ones_like(like)])

    def forward(self, g: Tensor) -> Tensor:
        if g.ndim < 2:
            return self.factors[0] * g
        outputs, inputs, positions = self.factors
        mixed = inputs @ g.reshape(*g.shape[:2], -1) @ positions.T
        return (outputs @ mixed.flatten(1)).view(g.shape)
