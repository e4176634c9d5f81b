"""FEAT: few-shot embedding adaptation with a transformer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import Episode
from datamodules.errors import require_at_least
from fewshot.adaptation.task import Outcome, Predictor, class_means, squared_distances
from fewshot.learners.embedding import EmbeddingLearner, feature_size


class FEAT(EmbeddingLearner):
    """A prototypical network whose prototypes attend to each other, and so move apart to suit the task.

        T(c) = LayerNorm(c + softmax(Q·Kᵀ/√d)·V·W),    with Q, K and V linear in the set c
        logit_k(x) = −‖f(x) − T(prototypes)_k‖² / τ

    Training adds a second loss: T is applied within each class, and every example must stay nearest to the mean
    of its own. W starts at zero, so that T starts as a layer norm. The authors' dropout of 0.5 is absent, and
    so is their separate temperature for the second loss.

    Ye, Hu, Zhan and Sha, "Few-Shot Learning via Embedding Adaptation with Set-to-Set Functions", 2020.

    Examples:
        >>> learner = fewshot.FEAT(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        features: The size of the network's output, where the network does not state it.
        temperature: τ.
        balance: The weight of the second loss.
    """

    regresses = False

    def __init__(
        self,
        network: nn.Module,
        *,
        features: int | None = None,
        temperature: float = 16.0,
        balance: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1e-9, temperature=temperature)
        require_at_least(0, balance=balance)
        self.temperature, self.balance, size = temperature, balance, feature_size(network, features)
        self.read, self.write = nn.Linear(size, 3 * size, bias=False), nn.Linear(size, size)
        self.gain, self.shift = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        for weight in self.write.parameters():
            nn.init.zeros_(weight)

    def transform(self, points: Tensor, apart: Tensor | None = None) -> Tensor:
        """T of a set. `apart` marks the pairs that may not attend to each other."""
        query, key, value = self.read(points).chunk(3, dim=1)
        scores = query @ key.T / points.shape[1] ** 0.5
        attention = (scores if apart is None else scores.masked_fill(apart, -torch.inf)).softmax(1)
        return F.layer_norm(points + self.write(attention @ value), points.shape[1:]) * self.gain + self.shift

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        prototypes = self.transform(class_means(support, support_y))
        return lambda queries: -squared_distances(queries, prototypes) / self.temperature

    def embedded_loss(self, episode: Episode) -> Outcome:
        outcome = super().embedded_loss(episode)
        x, y = torch.cat([episode.support_x, episode.query_x]), torch.cat([episode.support_y, episode.query_y])
        means = class_means(self.transform(x, y[:, None] != y), y)
        together = F.cross_entropy(-squared_distances(x, means) / self.temperature, y)
        return outcome._replace(loss=outcome.loss + self.balance * together)
