"""The fine-tuning baseline."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most
from fewshot.adaptation.solvers import adam_steps
from fewshot.adaptation.task import Predictor, count_ways
from fewshot.methods.maml import MAX_STEPS
from fewshot.methods.simpleshot import SimpleShot


class Finetune(SimpleShot):
    """Trains an ordinary classifier on all training classes, and fits a fresh linear head to each support set.

        logits = W·f(x) + b,        with f fixed

    The head starts at zero and takes Adam's steps on the whole support set. The authors' starts at random, and takes
    SGD's on mini-batches of four.

    The "Baseline" of Chen, Liu, Kira, Wang and Huang, "A Closer Look at Few-shot Classification", 2019.

    Examples:
        >>> learner = fewshot.Finetune(fewshot.MLP(40), classes=64)
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        head_steps: Steps on the new head.
        head_lr: Their size.
    """

    for_training_only = *SimpleShot.for_training_only, "centre"

    def __init__(self, network: nn.Module, *, head_steps: int = 100, head_lr: float = 0.001, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, head_steps=head_steps, head_lr=head_lr)
        require_at_most(MAX_STEPS, head_steps=head_steps)
        self.head_steps, self.head_lr = head_steps, head_lr

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | {"temperature": "a linear head has none"}

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        def loss(head: Tensor, x: Tensor, y: Tensor) -> Tensor:
            return F.cross_entropy(_logits(head, x), y)

        zeros = support.new_zeros(count_ways(support_y), support.shape[1] + 1)
        head = adam_steps(loss, zeros, support, support_y, steps=self.head_steps, lr=self.head_lr)
        return lambda queries: _logits(head, queries)


def _logits(head: Tensor, features: Tensor) -> Tensor:
    return features @ head[:, :-1].T + head[:, -1]
