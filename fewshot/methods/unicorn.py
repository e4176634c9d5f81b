"""UNICORN-MAML."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules import Episode
from datamodules.errors import InputError, require_at_least
from datamodules.sampling.nested import Nested
from fewshot.adaptation.heads import LinearHead
from fewshot.adaptation.task import Outcome, count_ways
from fewshot.learners.embedding import feature_size
from fewshot.methods.maml import MAML


class UnicornMAML(MAML):
    """First-order MAML in which every row of the head starts from one learned vector, so no class order matters.

        W_k = w for every class k,        θ′, W′ = many large steps on L_support
        L = cross-entropy(query logits / τ)

    Its authors start it from a pre-trained backbone, train w at ten times the backbone's rate, and normalise queries
    by stored statistics. Here one outer rate serves all weights, and `normalisation` says what queries use.

    Ye and Chao, "How to Train Your MAML to Excel in Few-Shot Classification", 2022.

    Examples:
        >>> learner = fewshot.UnicornMAML(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        features: The size of the network's output, where the network does not state it.
        inner_steps: Adaptation steps in training.
        inner_lr: Their size, for the body and the head alike.
        temperature: τ, which only the outer loss has.
        any_ways: It is always on.
    """

    regresses = False
    second_order = False

    def __init__(
        self,
        network: nn.Module,
        *,
        features: int | None = None,
        inner_steps: int = 5,
        inner_lr: float = 0.1,
        temperature: float = 0.5,
        any_ways: bool = True,
        **kwargs: Any,
    ) -> None:
        if not any_ways:
            raise InputError("UnicornMAML makes its head from one vector, so any_ways cannot be off.")
        require_at_least(1e-9, temperature=temperature)
        super().__init__(network, inner_steps=inner_steps, inner_lr=inner_lr, any_ways=True, **kwargs)
        self.temperature, self.task_head = temperature, LinearHead()
        #: w, with its bias last.
        self.row = nn.Parameter(torch.zeros(feature_size(network, features) + 1))

    def first_head(self, support_x: Nested, support_y: Tensor) -> Tensor:
        return self.row.expand(count_ways(support_y), -1)

    def head_rate(self, ways: int) -> float:
        return self.inner_lr

    def meta_loss(self, episode: Episode) -> Outcome:
        predict = self.adapt(episode.support_x, episode.support_y)
        return self.query_outcome(predict(episode.query_x) / self.temperature, episode.query_y)
