"""Solvers for heads and for implicit gradients. No Hessian is ever formed."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fewshot.adaptation.gradients import gradients_and_loss

Operator = Callable[[Tensor], Tensor]

_NEWTON_STEPS = 100
_GRADIENT_TOLERANCE = 1e-9


class Convex(Protocol):
    def value(self, theta: Tensor) -> Tensor: ...
    def gradient(self, theta: Tensor) -> Tensor: ...
    def hessian(self, theta: Tensor) -> Operator: ...


def conjugate_gradients(operator: Operator, target: Tensor, tolerance: float) -> Tensor:
    """Solve `operator(x) = target` to a relative residual, for a positive definite operator."""
    x, residual, direction = torch.zeros_like(target), target, target
    squared = _dot(residual, residual)
    goal = tolerance**2 * squared
    for _ in range(4 * target.numel()):
        if not squared > goal:
            break
        product = operator(direction)
        if not (curvature := _dot(direction, product)) > 0:
            break
        x, residual = (
            x.add(direction, alpha=squared / curvature),
            residual.sub(product, alpha=squared / curvature),
        )
        squared, before = _dot(residual, residual), squared
        direction = residual.add(direction, alpha=squared / before)
    return x


def conjugate_gradient_steps(operator: Operator, target: Tensor, steps: int) -> Tensor:
    """The same for a vector, by a fixed number of steps, so that tasks can run together and no GPU waits.

    It stays where it is once it has converged, or has met a direction of negative curvature.
    """
    x, residual, direction = torch.zeros_like(target), target, target
    squared = target @ target
    least, going = torch.finfo(target.dtype).eps ** 2 * squared, squared > 0
    for _ in range(steps):
        product = operator(direction)
        curvature = direction @ product
        going = going & (curvature > 0) & (squared > least)
        rate = torch.where(going, squared / curvature, 0)
        x, residual = x + rate * direction, residual - rate * product
        squared, before = residual @ residual, squared
        direction = residual + torch.where(going, squared / before, 0) * direction
    return x


def adam_steps(loss: Callable[..., Tensor], x: Tensor, *constants: Tensor, steps: int, lr: float) -> Tensor:
    """`x` after that many steps of Adam on `loss(x, *constants)`, at its usual settings, as a constant."""
    mean = square = torch.zeros_like(x)
    for step in range(1, steps + 1):
        g, _ = gradients_and_loss(loss, [x, *constants], 1, differentiable=False)
        mean, square = mean.lerp(g, 0.1), square.lerp(g * g, 0.001)
        root = (1 - 0.999**step) ** 0.5
        x = torch.addcdiv(x.detach(), mean, square.sqrt().add_(1e-8 * root), value=-lr * root / (1 - 0.9**step))
    return x


def _dot(a: Tensor, b: Tensor) -> float:
    return torch.vdot(a.flatten(), b.flatten()).item()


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
