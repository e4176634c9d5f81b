"""Muon (Jordan et al., 2024) for convolution filters or weight matrices, and AdamW for every other weight."""

from collections import defaultdict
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
        super().__init__(params, fused=True, **options)
        self.filters = set(filters)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        taken = {}
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in (w for w in group["params"] if w in self.filters and w.grad is not None):
                # AdamW's loader expects a step count in every state.
                self.state[weight] = self.state[weight] or {"step": 0.0, "momentum": torch.zeros_like(weight)}
                by_shape[weight.shape].append(weight)
                taken[weight], weight.grad = weight.grad, None  # AdamW passes over it.
            for weights in by_shape.values():
                self._update(weights, [taken[weight] for weight in weights], group["lr"], group["weight_decay"])
        super().step()
        for weight, gradient in taken.items():
            weight.grad = gradient
        return loss

    def _update(self, weights: list[Tensor], gradients: list[Tensor], lr: float, decay: float) -> None:
        """Weights of one shape are orthogonalised together."""
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = orthogonalise(torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM)).flatten(2))
        rate = lr * _ADAM_SIZE * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_sub_(weights, updates.view(-1, *weights[0].shape).unbind(), alpha=rate)


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by five Newton-Schulz steps. It takes a stack too."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT.contiguous()
    x, (a, b, c) = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=1e-7), _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
