"""The head of a gradient method: the network's own, a zero-initialised one, or one that starts from prototypes.

The last two are made for each task, so one network serves any number of classes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import InputError
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation.backbone import declared_features
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.optimisers import InnerOptimiser
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import Weights, check_ways, class_means, count_ways, current_settings

HEAD = "head.weight"


class AdaptedNetwork(Protocol):
    """A predictor that knows its weights, and its outputs on the support set."""

    @property
    def weights(self) -> Weights | None: ...
    @property
    def support_output(self) -> Tensor: ...
    def __call__(self, query_x: Nested) -> Tensor: ...


class Head:
    """A linear head that each task makes for itself, and that takes plain gradient steps."""

    #: The weights that it adds to a task's.
    names: ClassVar[tuple[str, ...]] = (HEAD,)
    starts_at_zero: ClassVar[bool] = False
    idle_options: ClassVar[dict[str, str]] = {}

    def first_weight(self, body: Conditioned, support_y: Tensor) -> Tensor:
        """The head's weight before the first step, with a row for each class."""
        raise NotImplementedError

    def apply(self, body: Conditioned, weight: Tensor) -> AdaptedNetwork:
        """The body's features under this head."""
        raise NotImplementedError

    def split(self, weights: Weights) -> tuple[Weights, Tensor | None]:
        """A task's weights, as the network's and this head's."""
        return _without_head(weights), weights[HEAD]

    def optimiser(self, of_body: InnerOptimiser, rate: Callable[[int], float]) -> InnerOptimiser:
        """The method's inner optimiser, extended to this head. `rate` gives its step size from the ways."""
        return _WithHead(of_body, rate)

    def check(self, method: str, body: Conditioned, labels: Tensor | None) -> None:
        """Refuse a task that does not suit this head. `labels` is `None` unless the task has classes."""
        if labels is None:
            raise InputError(
                "any_ways is for classification, and needs the support labels. Give the network a head of its own."
            )


class NetworkHead(Head):
    """The network's own last layer, which is meta-learned and adapts as its other weights do."""

    names = ()
    idle_options: ClassVar[dict[str, str]] = {"head_scale": "any_ways is off"}

    def split(self, weights: Weights) -> tuple[Weights, None]:
        return weights, None

    def optimiser(self, of_body: InnerOptimiser, rate: Callable[[int], float]) -> InnerOptimiser:
        return of_body

    def check(self, method: str, body: Conditioned, labels: Tensor | None) -> None:
        settings = current_settings()
        if labels is not None and settings.ways is None and not settings.batched:  # Else a Trainer has checked.
            outputs = _sample_output(body)
            if outputs.ndim == 2 and not labels.is_floating_point():  # The objective reports any other kind.
                check_ways(method, outputs.shape[1], count_ways(labels))


class ZeroHead(Head):
    """A cosine head that starts at zero.

        z = (f(x) − mean of f over the support set) / its length
        logits = z·Wᵀ,        W ← W − s·ways·∇_W L

    With equal shots, the first step makes each row s times its class's mean z: a cosine prototype.
    """

    starts_at_zero = True

    def __init__(self, network: nn.Module) -> None:
        if HEAD in dict(network.named_parameters()):
            raise InputError("any_ways brings its own head. End the network in features, with `outputs` unset.")

    def first_weight(self, body: Conditioned, support_y: Tensor) -> Tensor:
        features = declared_features(body.network) or _sample_output(body)[0].numel()
        return torch.zeros(count_ways(support_y), features, device=support_y.device)

    def apply(self, body: Conditioned, weight: Tensor) -> AdaptedNetwork:
        return _UnderCosineHead(body, weight)


class LinearHead(Head):
    """A linear classifier with a bias, whose first weight the method gives."""

    idle_options: ClassVar[dict[str, str]] = {"head_scale": "this head steps at inner_lr"}

    def apply(self, body: Conditioned, weight: Tensor) -> AdaptedNetwork:
        return _UnderLinearHead(body, weight)


@dataclass
class PrototypeHead(LinearHead):
    """A prototypical network, as the linear classifier that it is.

    W_k = 2·c_k / τ,    b_k = −‖c_k‖² / τ,    c_k = mean of f(x) over class k
    """

    temperature: float

    def first_weight(self, body: Conditioned, support_y: Tensor) -> Tensor:
        prototypes = class_means(body.support_output.flatten(1), support_y)
        return torch.cat([2 * prototypes, -prototypes.square().sum(1, keepdim=True)], dim=1) / self.temperature


@dataclass
class _UnderLinearHead:
    """A conditioned network's features, under a head whose last column is its bias."""

    body: Conditioned
    weight: Tensor

    def _logits(self, features: Tensor) -> Tensor:
        return features.flatten(1) @ self.weight[:, :-1].T + self.weight[:, -1]

    @property
    def weights(self) -> Weights:
        return (self.body.weights or {}) | {HEAD: self.weight}

    @property
    def support_output(self) -> Tensor:
        return self._logits(self.body.support_output)

    def __call__(self, query_x: Nested) -> Tensor:
        return self._logits(self.body(query_x))


class _UnderCosineHead(_UnderLinearHead):
    """The same with no bias, on centred features of unit length."""

    @cached_property
    def _centre(self) -> Tensor:
        return self.body.support_output.flatten(1).mean(0)

    def _logits(self, features: Tensor) -> Tensor:
        return F.normalize(features.flatten(1) - self._centre, eps=1e-6) @ self.weight.T


@dataclass
class _WithHead:
    """Plain steps for the head, and the method's own optimiser for the body."""

    body: InnerOptimiser
    rate: Callable[[int], float]

    def init(self, weights: Weights) -> Any:
        body = _without_head(weights)
        return self.body.init(body) if body else None

    def update(self, weights: Weights, gradients: Weights, loss: Tensor, state: Any) -> tuple[Weights, Any]:
        changed: Weights = {}
        if body := _without_head(gradients):
            changed, state = self.body.update(weights, body, loss, state)
        return changed | {HEAD: weights[HEAD].add(gradients[HEAD], alpha=-self.rate(len(weights[HEAD])))}, state


def _without_head(weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if name != HEAD}


def _sample_output(body: Conditioned) -> Tensor:
    """The body's output on two support examples, from a pass that leaves no trace."""
    with torch.no_grad(), probing(body.network):
        few = nested.take(body.support_x, slice(2))
        return Conditioned(body.network, few, body.normalisation, None, body.kept).support_output
