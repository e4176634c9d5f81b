"""Meta-Baseline."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.adaptation.task import Predictor, class_means, cosines
from fewshot.learners.embedding import EmbeddingLearner


class MetaBaseline(EmbeddingLearner):
    """Classifies by the cosine to each class's mean, and is meant to start from a supervised backbone.

        logit_k(x) = s·cos(f(x), mean of f over class k)

    Chen, Liu, Xu, Darrell and Wang, "Meta-Baseline: Exploring Simple Meta-Learning for Few-Shot Learning", 2021.

    Examples:
        >>> learner = fewshot.MetaBaseline(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        scale: The first value of s, which is learned.
    """

    regresses = False

    def __init__(self, network: nn.Module, *, scale: float = 10.0, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1e-12, scale=scale)
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        means = class_means(support, support_y)
        return lambda queries: self.log_scale.exp() * cosines(queries, means)
