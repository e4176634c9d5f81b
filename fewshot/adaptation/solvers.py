"""Solvers for heads and for implicit gradients. No Hessian is ever formed."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fewshot.adaptation.gradients import gradients_and_loss
from fewshot.adaptation.optimisers import Adam

Operator = Callable[[Tensor], Tensor]

_NEWTON_STEPS = 100
_GRADIENT_TOLERANCE = 1e-9


class Convex(Protocol):
    def value(self, theta: Tensor) -> Tensor: ...
    def gradient(self, theta: Tensor) -> Tensor: ...
    def hessian(self, theta: Tensor) -> Operator: ...


def conjugate_gradients(
    operator: Operator, target: Tensor, tolerance: float | None = None, steps: int | None = None
) -> Tensor:
    """Solve `operator(x) = target` to a relative residual or, with no `tolerance`, by a fixed number of steps.

    Fixed steps read no value, so tasks can run together and no GPU waits. Either way, x stays where it is once it has
    converged, or has met a direction of negative curvature.
    """
    x, residual, direction = torch.zeros_like(target), target, target
    squared = _dot(target, target)
    least, going = (tolerance or torch.finfo(target.dtype).eps) ** 2 * squared, squared > 0
    for _ in range(steps or 4 * target.numel()):
        if tolerance and not squared > least:
            break
        curvature = _dot(direction, product := operator(direction))
        if tolerance and not curvature > 0:
            break
        rate = squared / curvature
        if not tolerance:
            going = going & (curvature > 0) & (squared > least)
            rate = torch.where(going, rate, 0)
        x, residual = torch.addcmul(x, rate, direction), torch.addcmul(residual, rate, product, value=-1)
        squared, before = _dot(residual, residual), squared
        ratio = squared / before if tolerance else torch.where(going, squared / before, 0)
        direction = torch.addcmul(residual, ratio, direction)
    return x


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.flatten(), b.flatten())


def adam_steps(loss: Callable[..., Tensor], x: Tensor, *constants: Tensor, steps: int, lr: float) -> Tensor:
    """`x` after that many steps of Adam on `loss(x, *constants)`, as a constant."""
    adam = Adam(lambda weights, directions, _: {"x": weights["x"].add(directions["x"], alpha=-lr)}, beta1=0.9)
    state = adam.init(weights := {"x": x.detach()})
    for _ in range(steps):
        g, value = gradients_and_loss(loss, [weights["x"], *constants], 1, create_graph=False)
        weights, state = adam.update(weights, {"x": g}, value, state)
    return weights["x"]


def minimise(problem: Convex, theta: Tensor) -> Tensor:
    """Damped Newton steps from `theta`, until the gradient is a billionth of its first size."""
    first = problem.gradient(theta).norm().item()
    for _ in range(_NEWTON_STEPS):
        gradient = problem.gradient(theta)
        if not (size := gradient.norm().item()) > _GRADIENT_TOLERANCE * first:
            break
        step = conjugate_gradients(problem.hessian(theta), gradient, min(0.1, (size / first) ** 0.5))
        # The slack lets through the last steps, whose gain is lost in the value's rounding.
        ceiling = problem.value(theta) + 1e-14
        while problem.value(theta - step) > ceiling:
            step = step / 2
        theta = theta - step
    return theta


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, target: Tensor) -> Tensor:
        ctx.operator = operator
        return conjugate_gradients(operator, target, 1e-2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, conjugate_gradients(ctx.operator, gradient, 1e-10)


def solve_constant(operator: Operator, residual: Tensor) -> Tensor:
    """`operator⁻¹(residual)` for a residual near zero: rough in value, exact in its derivative by `residual`."""
    return _Solve.apply(operator, residual)
