"""BD-CSPN: prototype rectification."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.adaptation.task import class_means, cosines, count_ways, one_hot
from fewshot.learners.transductive import TransductiveLearner


class BDCSPN(TransductiveLearner):
    """Shifts the queries onto the support set, gives each to its nearest prototype, and averages again.

        q ← q + mean(support) − mean(queries)
        c′_k = mean of the support examples and queries of class k, weighted by exp(ε·cos(x, c_k))
        logit_k(x) = cos(x, c′_k) / τ

    The shift assumes that the classes have equal shares of the queries. The authors' ε is 10.

    Liu, Song and Qin, "Prototype Rectification for Few-Shot Learning", 2020.

    Examples:
        >>> learner = fewshot.BDCSPN(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A trained module that maps inputs to features.
        sharpness: ε.
        temperature: τ, which changes the loss and the confidences but no predicted class.
    """

    def __init__(self, network: nn.Module, *, sharpness: float = 1.0, temperature: float = 0.1, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, sharpness=sharpness)
        require_at_least(1e-9, temperature=temperature)
        self.sharpness, self.temperature = sharpness, temperature

    def label(self, support: Tensor, support_y: Tensor, queries: Tensor) -> Tensor:
        return cosines(queries, rectified(support, support_y, queries, self.sharpness)) / self.temperature


def rectified(support: Tensor, support_y: Tensor, queries: Tensor, sharpness: float) -> Tensor:
    """The prototypes c′."""
    points = torch.cat([support, queries + (support.mean(0) - queries.mean(0))])
    similarity = cosines(points, class_means(support, support_y))
    classes = torch.arange(count_ways(support_y), device=support.device)
    members = torch.cat([one_hot(support_y, torch.bool), similarity[len(support) :].argmax(1)[:, None] == classes])
    return (sharpness * similarity).masked_fill(~members, -torch.inf).softmax(0).T @ points
