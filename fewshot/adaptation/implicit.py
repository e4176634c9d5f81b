"""Differentiating through the minimum of a regularised loss, rather than through the steps that found it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot.adaptation.gradients import gradients_and_loss
from fewshot.adaptation.solvers import conjugate_gradients
from fewshot.adaptation.task import Weights

Loss = Callable[[Weights], Tensor]


class Damping(NamedTuple):
    """The factors of I and of H/λ in the linear system. With both at 1, it is exact."""

    identity: float
    hessian: float


def through_minimum(
    inner: Loss, outer: Loss, minimum: Weights, prior: Weights, pulls: Mapping[str, float], steps: int, damping: Damping
) -> Tensor:
    """A term to add to a loss, whose value is zero and whose gradient is the implicit gradient of `outer(φ)`.

    At φ = argmin inner(φ) + Σ (λ/2)·‖φ − prior‖², r = ∇inner(φ) + λ·(φ − prior) is zero.
    So the gradient is that of −w·r, where (H + λ)·w = ∇outer(φ).

    Args:
        inner: It may also depend on other weights, which then get their gradient too.
        outer: The loss whose gradient is wanted.
        minimum: φ, as constants.
        prior: Where φ is pulled to. A weight that it lacks is pulled to zero.
        pulls: Each weight's λ.
        steps: Steps of conjugate gradients, each of which is one product with the Hessian H.
        damping: What keeps that system positive definite.
    """
    values = list(minimum.values())

    def flat(parts: list[Tensor]) -> Tensor:
        return torch.cat([part.flatten() for part in parts])

    def gradient(loss: Loss, at: list[Tensor], create_graph: bool) -> Tensor:
        def positional(*tensors: Tensor) -> Tensor:
            return loss(dict(zip(minimum, tensors, strict=True)))

        return flat(list(gradients_and_loss(positional, at, len(at), create_graph=create_graph)[:-1]))

    def hessian_times(v: Tensor) -> Tensor:
        return gradient(lambda at: gradient(inner, list(at.values()), True) @ v, values, False)

    pull = flat([torch.full_like(x, pulls[name]) for name, x in minimum.items()])
    scale = pull.rsqrt()  # In these units the pull is 1 everywhere, which is what lets a few steps do.
    target = scale * gradient(outer, values, False)

    def system(v: Tensor) -> Tensor:
        return damping.identity * v + damping.hessian * scale * hessian_times(scale * v)

    w = scale * conjugate_gradients(system, target, steps=steps)
    offset = flat([x - prior[name] if name in prior else x for name, x in minimum.items()])
    term = w @ (gradient(inner, values, True) + pull * offset)
    return term.detach() - term
