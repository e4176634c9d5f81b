"""Prototypical networks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.adaptation.task import Predictor, class_means, squared_distances
from fewshot.learners.embedding import EmbeddingLearner


class ProtoNet(EmbeddingLearner):
    """Classifies by the distance to each class's mean embedding.

        c_k = mean of f(x) over the support examples of class k
        logit_k(x) = −‖f(x) − c_k‖² / τ

    Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning", 2017.

    Examples:
        >>> learner = fewshot.ProtoNet(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        temperature: τ. Wide features train much faster with distances divided down.
        unit_length: Scale each embedding to length 1 first, which suits a backbone from supervised training.
    """

    regresses = False

    def __init__(
        self, network: nn.Module, *, temperature: float = 1.0, unit_length: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1e-9, temperature=temperature)
        self.temperature, self.unit_length = temperature, unit_length

    def _scaled(self, features: Tensor) -> Tensor:
        return F.normalize(features) if self.unit_length else features

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        prototypes = class_means(self._scaled(support), support_y)
        return lambda queries: -squared_distances(self._scaled(queries), prototypes) / self.temperature
