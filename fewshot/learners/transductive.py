"""The base of methods that label a task's queries together, on a network that something else has trained."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import EpisodicDataModule, InputError
from fewshot.adaptation.task import Predictor
from fewshot.learners.embedding import EmbeddingLearner


class TransductiveLearner(EmbeddingLearner):
    """Subclasses write `label`, which sees all of a task's queries at once, and none of their labels.

    Examples:
        >>> class CentredOnQueries(fewshot.TransductiveLearner):
        ...     def label(self, support, support_y, queries):
        ...         return fewshot.cosines(queries - queries.mean(0), fewshot.class_means(support, support_y))

    Args:
        network: A trained module that maps inputs to features.
        centre: Subtract the task's mean feature, and scale each to unit length, first.
    """

    regresses = False

    def __init__(self, network: nn.Module, *, centre: bool = True, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.centre = centre

    def label(self, support: Tensor, support_y: Tensor, queries: Tensor) -> Tensor:
        """The (queries, ways) logits."""
        raise NotImplementedError

    def prepared(self, features: Tensor, examples: int) -> Tensor:
        """All of a task's features, as `label` takes them. The first `examples` are the support set's."""
        return F.normalize(features - features.mean(0)) if self.centre else features

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        def predict(queries: Tensor) -> Tensor:
            features = self.prepared(torch.cat([support, queries]), len(support))
            return self.label(features[: len(support)], support_y, features[len(support) :])

        return predict

    @property
    def transductive(self) -> bool:
        return True

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        if stage == "fit":
            name = type(self).__name__
            raise InputError(
                f"{name} has no training of its own. Fit another method, such as SimpleShot, and then run "
                f"`fewshot test --run_dir RUN --model fewshot.{name}`."
            )
        super().check(data, stage)
