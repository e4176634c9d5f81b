"""Muon (Jordan et al., 2024) for convolution filters, and AdamW for every other weight."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC = 3.4445, -4.7750, 2.0315
# The root mean square of a typical Adam update, so that both take the same rate and decay (Liu et al., 2025).
_ADAM_SIZE = 0.2


class Muon(torch.optim.AdamW):
    """Muon for convolution filters. torch's own takes only matrices, and works in bfloat16, which most CPUs emulate."""

    def __init__(self, params: Iterable[Any], filters: Iterable[Tensor], **options: Any) -> None:
        super().__init__(params, **options)
        self.filters = set(filters)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        taken = {}
        for group in self.param_groups:
            for weight in (w for w in group["params"] if w in self.filters and w.grad is not None):
                # AdamW's loader expects a step count in every state.
                state = self.state[weight] = self.state[weight] or {"step": 0.0, "momentum": torch.zeros_like(weight)}
                state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                update = orthogonalise(weight.grad.lerp(state["momentum"], _MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view_as(weight), alpha=group["lr"] * _ADAM_SIZE * max(update.shape) ** 0.5)
                taken[weight], weight.grad = weight.grad, None  # AdamW passes over it.
        super().step()
        for weight, gradient in taken.items():
            weight.grad = gradient
        return loss


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    x, (a, b, c) = matrix / matrix.norm().clamp(min=1e-7), _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
