"""CAVIA: fast context adaptation."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import require_at_least
from datamodules.sampling.nested import Nested
from fewshot.adaptation import selection
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.heads import AdaptedNetwork
from fewshot.adaptation.task import Weights, check_support
from fewshot.methods.maml import MAML


class CAVIA(MAML):
    """MAML in which only a short context vector adapts. It starts at zero in every task.

        φ′ = φ − α·∇_φ L_support(θ, φ),    from φ = 0
        θ  ← θ − β·∇_θ L_query(θ, φ′)

    The context shifts some of the network's biases, b + C·φ, with C learned. For a first linear layer that is the
    same as joining φ to the inputs, as the paper does in regression. For images, the paper's context scales as well as
    shifts a layer.

    Zintgraf, Shiarlis, Kurin, Hofmann and Whiteson, "Fast Context Adaptation via Meta-Learning", 2019.

    Examples:
        >>> learner = fewshot.CAVIA(fewshot.MLP(1, 1), context=4)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y).weights["context"].shape
        torch.Size([4])

    Args:
        network: A module with one output per way, or per regression target.
        context: The size of φ.
        shifted: Patterns, such as `body.*.bias`, for the biases that the context shifts. By default, the first.
        inner_lr: The step size α.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        context: int = 16,
        shifted: Sequence[str] | None = None,
        inner_lr: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, inner_lr=inner_lr, **kwargs)
        require_at_least(1, context=context)
        if self.adapted or self.task_head.names:
            raise InputError("CAVIA adapts its context alone, so it takes neither `adapted` nor `any_ways`.")
        biases: Weights = {name: w for name, w in network.named_parameters() if name.endswith("bias") and w.ndim == 1}
        if not biases:
            raise InputError("CAVIA's context shifts biases, and this network has none.")
        patterns = [shifted] if isinstance(shifted, str) else shifted or [next(iter(biases))]
        self.shifted = list(selection.matching(biases, patterns))
        self.shifts = nn.ModuleList(nn.Linear(context, len(biases[name]), bias=False) for name in self.shifted)
        self.start = nn.Module()
        self.start.register_buffer("context", torch.zeros(context), persistent=False)

    @property
    def adapted_module(self) -> nn.Module:
        return self.start

    def initial_weights(self) -> Weights:
        return {"context": self.start.get_buffer("context")}

    def adaptable_weights(self) -> Weights:
        return self.initial_weights()

    def predictor(self, support_x: Nested, weights: Weights) -> AdaptedNetwork:
        # Not `get_parameter`, which refuses the plain tensors that the checks put in a parameter's place.
        biases = {
            name: attrgetter(name)(self.network) + shift(weights["context"])
            for name, shift in zip(self.shifted, self.shifts, strict=True)
        }
        return _InContext(self.conditioned(support_x, biases), weights)

    def check_task(self, support_x: Nested, support_y: Tensor | None) -> None:
        check_support(support_x, support_y)
        classifies = support_y is not None and self.objective_for(support_y).classifies
        self.task_head.check("CAVIA", self.conditioned(support_x), support_y if classifies else None)

    @property
    def _loss_has_no_weights(self) -> bool:
        return False


@dataclass
class _InContext:
    network: Conditioned
    weights: Weights

    @property
    def support_output(self) -> Tensor:
        return self.network.support_output

    def __call__(self, query_x: Nested) -> Tensor:
        return self.network(query_x)
