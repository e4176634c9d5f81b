"""Relation networks."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.task import Predictor, class_means
from fewshot.learners.embedding import EmbeddingLearner, feature_size

_FIRST_SCALE = 50.0


class RelationNetwork(EmbeddingLearner):
    """Learns the comparison too: a small network scores each pair of a query and a class's mean.

        logit_k(x) = g([c_k, f(x)])

    Where the network ends in a map and states its `channels`, g's first layer is applied at each position, and
    averaged. g has no batch norm, which would let queries inform each other, and it trains by cross-entropy.

    After Sung, Yang, Zhang, Xiang, Torr and Hospedales, "Learning to Compare", 2018.

    Examples:
        >>> learner = fewshot.RelationNetwork(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        features: The size of the network's output, where the network does not state it.
        hidden: Units in each of g's two hidden layers.
    """

    regresses = False

    def __init__(self, network: nn.Module, *, features: int | None = None, hidden: int = 256, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1, hidden=hidden)
        require_at_most(4096, hidden=hidden)
        self.channels: int = getattr(network, "channels", None) or feature_size(network, features)
        # One layer on the joined pair, in halves, so that no pair has to be joined.
        self.read_class, self.read_query = nn.Linear(self.channels, hidden), nn.Linear(self.channels, hidden, False)
        self.mix, self.score = nn.Linear(hidden, hidden), nn.Linear(hidden, 1, False)
        with torch.no_grad():  # g starts as a distance, which spares training the long plateau of finding that out.
            self.read_class.weight.copy_(-nn.init.orthogonal_(self.read_query.weight, (hidden / self.channels) ** 0.5))
            nn.init.eye_(self.mix.weight)
            nn.init.constant_(self.score.weight, -_FIRST_SCALE / hidden)
            for layer in (self.read_class, self.mix):
                nn.init.zeros_(layer.bias)

    def _by_position(self, features: Tensor) -> Tensor:
        return features.unflatten(1, (self.channels, -1)).mT

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        classes = self.read_class(self._by_position(class_means(support, support_y)))

        def predict(queries: Tensor) -> Tensor:
            pairs = self.read_query(self._by_position(queries))[:, None] + classes
            return self.score(self.mix(pairs.relu().mean(2)).relu())[..., 0]

        return predict
