"""SimpleShot."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import Episode, InputError
from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.task import Outcome, Predictor, class_means, squared_distances
from fewshot.learners.embedding import EmbeddingLearner, feature_size

_CENTRE_MOMENTUM = 0.02


class SimpleShot(EmbeddingLearner):
    """Trains an ordinary classifier on all training classes, then uses the nearest class mean.

        z(x) = (f(x) − μ) / ‖f(x) − μ‖        μ is a running mean of the training features
        logit_k(x) = −‖z(x) − mean of z over class k‖² / τ

    There is no meta-learning, which makes it the baseline to beat. The DataModule needs
    `supervised_batch`. `fewshot fit --init_from` starts another method from its network.

    Wang, Chao, Weinberger and van der Maaten, "SimpleShot: Revisiting Nearest-Neighbor Classification
    for Few-Shot Learning", 2019.

    Examples:
        >>> learner = fewshot.SimpleShot(fewshot.MLP(40), classes=64)
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        classes: The number of training classes. The command line takes it from the data.
        features: The size of the network's output, where the network does not state it.
        average: Where the network ends in a flattened map and states its `channels`, as Conv4 does, the
            classifier and μ average over positions. Training images may then be smaller than test images.
        temperature: τ, which changes the loss and the confidences but no predicted class.
        label_smoothing: Smoothing of the training labels.
        dropout: The share of the features that the classifier does not see. More of them then carry information.
    """

    regresses = False
    supervised = True
    for_training_only: ClassVar[Collection[str]] = "classifier.weight", "classifier.bias"
    centre: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        classes: int | None = None,
        features: int | None = None,
        average: bool = False,
        temperature: float = 0.1,
        label_smoothing: float = 0.0,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not classes:
            raise InputError("SimpleShot needs the number of training `classes`, and --data.supervised_batch.")
        require_at_least(1e-9, temperature=temperature)
        require_at_least(0, label_smoothing=label_smoothing, dropout=dropout)
        require_at_most(1, label_smoothing=label_smoothing, dropout=dropout)
        self.temperature, self.label_smoothing, self.dropout = temperature, label_smoothing, dropout
        self.channels: int | None = getattr(network, "channels", None) if average else None
        self.classifier = nn.Linear(self.channels or feature_size(network, features), classes)
        self.register_buffer("centre", torch.zeros(self.classifier.in_features))

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | (
            {} if hasattr(self.network, "channels") else {"average": "the network has no map"}
        )

    def meta_loss(self, episode: Episode) -> Outcome:
        features, state = self.training_features(episode.support_x)
        features = self._by_position(features).mean(2)
        logits = self.classify(F.dropout(features, self.dropout, self.training))
        loss = F.cross_entropy(logits, episode.support_y, label_smoothing=self.label_smoothing)
        state["centre"] = self.centre + _CENTRE_MOMENTUM * (features.mean(0) - self.centre)
        return Outcome(loss, self.query_outcome(logits, episode.support_y).metrics, state)

    def classify(self, features: Tensor) -> Tensor:
        """The logits of the training classes."""
        return self.classifier(features)

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        means = class_means(self._normalised(support), support_y)
        return lambda queries: -squared_distances(self._normalised(queries), means) / self.temperature

    def _normalised(self, features: Tensor) -> Tensor:
        return F.normalize((self._by_position(features) - self.centre[:, None]).flatten(1))

    def _by_position(self, features: Tensor) -> Tensor:
        return features.unflatten(1, (self.channels, -1)) if self.channels else features[..., None]
