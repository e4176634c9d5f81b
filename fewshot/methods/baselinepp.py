"""Baseline++."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.solvers import adam_steps
from fewshot.adaptation.task import Predictor, class_means, cosines
from fewshot.methods.maml import MAX_STEPS
from fewshot.methods.simpleshot import SimpleShot


class BaselinePlusPlus(SimpleShot):
    """Trains a cosine classifier on all training classes, and fits a new one to each support set.

        logit_k(x) = cos(f(x), w_k) / τ

    The new w_k start at the class means, rather than at random, and take Adam's steps on the whole support set.
    The authors' classifier also learns a norm for each class, and this one does not.

    Chen, Liu, Kira, Wang and Huang, "A Closer Look at Few-shot Classification", 2019.

    Examples:
        >>> learner = fewshot.BaselinePlusPlus(fewshot.MLP(40), classes=64)
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        head_steps: Steps on the new classifier.
        head_lr: Their size.
    """

    for_training_only = *SimpleShot.for_training_only, "centre"

    def __init__(self, network: nn.Module, *, head_steps: int = 20, head_lr: float = 0.001, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, head_steps=head_steps, head_lr=head_lr)
        require_at_most(MAX_STEPS, head_steps=head_steps)
        self.head_steps, self.head_lr = head_steps, head_lr

    def classify(self, features: Tensor) -> Tensor:
        return cosines(features, self.classifier.weight) / self.temperature

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        def loss(weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
            return F.cross_entropy(cosines(x, weight) / self.temperature, y)

        weight = adam_steps(
            loss, class_means(support, support_y), support, support_y, steps=self.head_steps, lr=self.head_lr
        )
        return lambda queries: cosines(queries, weight) / self.temperature
