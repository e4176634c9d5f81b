"""Proto-MAML."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import InputError, require_at_least
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.open_head import LinearHead
from fewshot.adaptation.task import class_means
from fewshot.methods.maml import MAML


class ProtoMAML(MAML):
    """MAML whose head starts each task as a prototypical network, which is a linear classifier.

        W_k = 2·c_k / τ,    b_k = −‖c_k‖² / τ,    c_k = mean of f_θ(x) over class k

    The head and the body then take the same steps, and the meta-gradient also flows through the c_k.

    Triantafillou et al., "Meta-Dataset: A Dataset of Datasets for Learning to Learn from Few Examples", 2020.

    Example:
        >>> learner = fewshot.ProtoMAML(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        temperature: τ.
        any_ways: It is always on.
    """

    regresses = False
    head_starts_at_zero = False

    def __init__(self, network: nn.Module, *, temperature: float = 1.0, any_ways: bool = True, **kwargs: Any) -> None:
        if not any_ways:
            raise InputError("ProtoMAML makes its head from each task's classes, so any_ways cannot be off.")
        require_at_least(1e-9, temperature=temperature)
        super().__init__(network, any_ways=True, **kwargs)
        self.temperature = temperature

    def first_head(self, support_x: Nested, support_y: Tensor) -> Tensor:
        prototypes = class_means(self.conditioned(support_x).support_output.flatten(1), support_y)
        return torch.cat([2 * prototypes, -prototypes.square().sum(1, keepdim=True)], dim=1) / self.temperature

    def under_head(self, body: Conditioned, weight: Tensor) -> LinearHead:
        return LinearHead(body, weight)

    def head_rate(self, ways: int) -> float:
        return self.inner_lr

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | {"head_scale": "this head steps at inner_lr"}
