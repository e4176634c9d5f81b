"""Newton's method with conjugate gradients, for convex heads. No Hessian is ever formed."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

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
