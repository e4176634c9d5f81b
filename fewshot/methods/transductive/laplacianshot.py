"""LaplacianShot."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.task import class_means, squared_distances
from fewshot.learners.transductive import TransductiveLearner
from fewshot.methods.maml import MAX_STEPS
from fewshot.methods.transductive.bdcspn import rectified


class LaplacianShot(TransductiveLearner):
    """Labels each query by its distance to the class means, and by the labels of its nearest queries.

        logit_k(x) ← −‖x − c_k‖² + λ·Σ over the neighbours x′ of x of p_k(x′)

    By default, nothing is assumed of the classes' shares of the queries, as in Veilleux et al.'s version. That centres
    on the training classes' mean, and this on the mean of the support set.

    Ziko, Dolz, Granger and Ben Ayed, "Laplacian Regularized Few-Shot Learning", 2020.

    Examples:
        >>> learner = fewshot.LaplacianShot(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A trained module that maps inputs to features.
        neighbours: How many other queries have a say in each one's label.
        strength: λ.
        steps: How often the labels are passed on.
        rectify: Centre on the whole task, and use BD-CSPN's prototypes. That helps only if the shares are equal.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        neighbours: int = 2,
        strength: float = 0.5,
        steps: int = 20,
        rectify: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, neighbours=neighbours, strength=strength, steps=steps)
        require_at_most(MAX_STEPS, steps=steps)
        self.neighbours, self.strength, self.steps, self.rectify = neighbours, strength, steps, rectify

    def prepared(self, features: Tensor, examples: int) -> Tensor:
        if self.rectify or not self.centre:
            return super().prepared(features, examples)
        return F.normalize(features - features[:examples].mean(0))

    def label(self, support: Tensor, support_y: Tensor, queries: Tensor) -> Tensor:
        means = rectified(support, support_y, queries, 1.0) if self.rectify else class_means(support, support_y)
        logits = own = -squared_distances(queries, means)
        products = queries @ queries.T
        itself = torch.eye(len(queries), dtype=torch.bool, device=queries.device)
        nearness = (2 * products - products.diagonal()).masked_fill(itself, -torch.inf)
        nearest = nearness.topk(min(self.neighbours, len(queries) - 1)).indices
        graph = torch.zeros_like(nearness).scatter(1, nearest, self.strength)
        for _ in range(self.steps):
            logits = own + graph @ logits.softmax(1)
        return logits
