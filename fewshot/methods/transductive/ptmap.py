"""PT-MAP: a power transform, and class means by optimal transport."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.task import one_hot
from fewshot.learners.transductive import TransductiveLearner
from fewshot.methods.maml import MAX_STEPS


class PTMAP(TransductiveLearner):
    """Shares the queries equally among the classes, moves each class's mean towards its share, and repeats.

        x ← x^β, of unit length
        P = exp(−λ·‖x − c_k‖²), scaled until each query's row sums to 1 and the columns are equal
        c_k ← c_k + η·(the mean of class k's support examples and P's queries − c_k)

    Where the classes do not have equal shares, that assumption does harm.

    Hu, Gripon and Pateux, "Leveraging the Feature Distribution in Transfer-based Few-Shot Learning", 2021.

    Examples:
        >>> learner = fewshot.PTMAP(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A trained module that maps inputs to features.
        power: β. A negative feature keeps its sign.
        sharpness: λ.
        steps: How often the means move.
        head_lr: η.
        scalings: Sinkhorn's iterations in each step. Each step's go on from the last one's.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        power: float = 0.5,
        sharpness: float = 10.0,
        steps: int = 10,
        head_lr: float = 0.2,
        scalings: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1e-9, power=power)
        require_at_least(0, sharpness=sharpness, steps=steps, head_lr=head_lr, scalings=scalings)
        require_at_most(MAX_STEPS, steps=steps, scalings=scalings)
        self.power, self.sharpness, self.steps, self.head_lr, self.scalings = power, sharpness, steps, head_lr, scalings

    def prepared(self, features: Tensor, examples: int) -> Tensor:
        powers = features.abs().pow(self.power).copysign(features)
        return super().prepared(F.normalize(powers) if self.centre else powers, examples)

    def label(self, support: Tensor, support_y: Tensor, queries: Tensor) -> Tensor:
        # Each mean is a mixture of the examples, so their inner products are all that the steps need.
        points, members = torch.cat([support, queries]), one_hot(support_y, support.dtype).T
        products, mixtures = points @ points.T, F.pad(F.normalize(members, p=1), (0, len(queries)))
        bias = members.new_zeros(len(members), 1)
        for _ in range(self.steps + 1):
            with_points = mixtures @ products
            nearness = 2 * with_points[:, len(support) :] - (with_points * mixtures).sum(1, keepdim=True)
            for _ in range(self.scalings):
                shares = (self.sharpness * nearness + bias).softmax(0).mean(1, keepdim=True)
                bias = bias - (len(members) * shares).clamp(min=1e-30).log()
            logits = self.sharpness * nearness + bias
            mixtures = mixtures.lerp(F.normalize(torch.cat([members, logits.softmax(0)], dim=1), p=1), self.head_lr)
        return logits.T
