"""A linear head that each task starts at zero, with a row for each of its classes.

    z = (f(x) − mean of f over the support set) / its length
    logits = z·Wᵀ,        W ← W − s·ways·∇_W L

Nothing in it is learned across tasks, so one network serves any number of classes. With equal shots, the first
step makes each row s times its class's mean z: a cosine prototype. The body has no gradient until then.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor

from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.optimisers import InnerOptimiser
from fewshot.adaptation.task import Weights

HEAD = "head.weight"


class Fitted(Protocol):
    """A predictor that also knows its outputs on the support set."""

    @property
    def support_output(self) -> Tensor: ...
    def __call__(self, query_x: Nested) -> Tensor: ...


@dataclass
class LinearHead:
    """A conditioned network's features, under a head whose last column is its bias."""

    body: Conditioned
    weight: Tensor

    def _logits(self, features: Tensor) -> Tensor:
        return features.flatten(1) @ self.weight[:, :-1].T + self.weight[:, -1]

    @property
    def support_output(self) -> Tensor:
        return self._logits(self.body.support_output)

    def __call__(self, query_x: Nested) -> Tensor:
        return self._logits(self.body(query_x))


class OpenHead(LinearHead):
    """The same with no bias, on centred features of unit length."""

    @cached_property
    def _centre(self) -> Tensor:
        return self.body.support_output.flatten(1).mean(0)

    def _logits(self, features: Tensor) -> Tensor:
        return F.normalize(features.flatten(1) - self._centre, eps=1e-6) @ self.weight.T


@dataclass
class WithOpenHead:
    """Plain steps for the head, and the method's own optimiser for the body."""

    body: InnerOptimiser
    rate: Callable[[int], float]

    def init(self, weights: Weights) -> Any:
        body = without_head(weights)
        return self.body.init(body) if body else None

    def update(self, weights: Weights, gradients: Weights, loss: Tensor, state: Any) -> tuple[Weights, Any]:
        changed: Weights = {}
        if body := without_head(gradients):
            changed, state = self.body.update(weights, body, loss, state)
        return changed | {HEAD: weights[HEAD].add(gradients[HEAD], alpha=-self.rate(len(weights[HEAD])))}, state


def without_head(weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if name != HEAD}
