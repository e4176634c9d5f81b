"""Proto-MAML."""

from typing import Any

from torch import nn

from datamodules.errors import InputError, require_at_least
from fewshot.adaptation.heads import PrototypeHead
from fewshot.methods.maml import MAML


class ProtoMAML(MAML):
    """MAML whose head starts each task as a prototypical network, which is a linear classifier.

        W_k = 2·c_k / τ,    b_k = −‖c_k‖² / τ,    c_k = mean of f_θ(x) over class k

    The head and the body then take the same steps, and the meta-gradient also flows through the c_k.

    Triantafillou et al., "Meta-Dataset: A Dataset of Datasets for Learning to Learn from Few Examples", 2020.

    Examples:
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

    def __init__(self, network: nn.Module, *, temperature: float = 1.0, any_ways: bool = True, **kwargs: Any) -> None:
        if not any_ways:
            raise InputError("ProtoMAML makes its head from each task's classes, so any_ways cannot be off.")
        require_at_least(1e-9, temperature=temperature)
        super().__init__(network, any_ways=True, **kwargs)
        self.task_head = PrototypeHead(temperature)

    def head_rate(self, ways: int) -> float:
        return self.inner_lr
