"""TIM: transductive information maximisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.solvers import adam_steps
from fewshot.adaptation.task import class_means, one_hot
from fewshot.learners.transductive import TransductiveLearner
from fewshot.methods.maml import MAX_STEPS


class TIM(TransductiveLearner):
    """Tunes a cosine classifier so that each query's label is certain, and the classes are used evenly.

        minimise  λ·cross-entropy(support) + γ·mean H(p(x)) − H(mean p(x))        over the queries x

    H is the entropy. Its last term assumes that the classes have equal shares of the queries.

    The defaults suit a Conv4's features. Veilleux et al. weigh the three terms equally.

    Boudiaf, Ziko, Rony, Dolz, Piantanida and Ben Ayed, "Transductive Information Maximization", 2020.

    Examples:
        >>> learner = fewshot.TIM(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A trained module that maps inputs to features.
        steps: Adam's steps on the classifier, which starts at the class means.
        head_lr: Their size.
        temperature: What the cosines are divided by.
        support_weight: λ.
        certainty_weight: γ.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        steps: int = 15,
        head_lr: float = 0.003,
        temperature: float = 0.2,
        support_weight: float = 0.1,
        certainty_weight: float = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, steps=steps, head_lr=head_lr, support_weight=support_weight)
        require_at_least(0, certainty_weight=certainty_weight)
        require_at_least(1e-9, temperature=temperature)
        require_at_most(MAX_STEPS, steps=steps)
        self.steps, self.head_lr, self.temperature = steps, head_lr, temperature
        self.support_weight, self.certainty_weight = support_weight, certainty_weight

    def entropy(self, log_p: Tensor) -> Tensor:
        """Of each column."""
        return -(log_p.exp() * log_p).sum(0)

    def _logits(self, weight: Tensor, points: Tensor) -> Tensor:
        """With the classes down, since kernels work along the last side, and that of the examples is longer."""
        return weight @ points / (self.temperature * weight.norm(dim=1, keepdim=True).clamp(min=1e-12))

    def _objective(self, weight: Tensor, points: Tensor, members: Tensor) -> Tensor:
        log_p = self._logits(weight, points).log_softmax(0)
        known, unknown = log_p.split([members.shape[1], points.shape[1] - members.shape[1]], dim=1)
        fit, doubt = -(members * known).sum(0).mean(), self.entropy(unknown).mean()
        spread = self.entropy((unknown.exp().mean(1) + 1e-30).log())
        return self.support_weight * fit + self.certainty_weight * doubt - spread

    def label(self, support: Tensor, support_y: Tensor, queries: Tensor) -> Tensor:
        points, members = F.normalize(torch.cat([support, queries])).T, one_hot(support_y, support.dtype).T
        means = class_means(support, support_y)
        weight = adam_steps(self._objective, means, points, members, steps=self.steps, lr=self.head_lr)
        return self._logits(weight, points[:, len(support) :]).T
