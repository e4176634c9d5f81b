"""Linear layers on oneDNN. On some processors, it multiplies matrices twice as fast as torch's default."""

import timeit
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WORTHWHILE = 0.8


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """First derivatives only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, upstream.flatten(0, -2)
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            _product(upstream, weight.T) if of_x else None,
            _product(rows.T, x.flatten(0, -2).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


class OneDNNLinear(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3:
            x = args[0]
            if (
                x.is_cpu
                and x.dtype == torch.float32
                and x.ndim > 1
                and x.numel()
                and not torch.is_autocast_enabled("cpu")
            ):
                return _Linear.apply(*args)
        return function(*args, **kwargs or {})


@cache
def _is_faster() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    x = torch.ones(384, 384)
    ours, default = (min(timeit.repeat(lambda f=f: f(x, x), number=1, repeat=5)) for f in (_product, F.linear))  # type: ignore[misc,operator]
    return ours < _WORTHWHILE * default


def fastest_linear() -> AbstractContextManager[Any]:
    """Within this, float32 linear layers on a CPU use whichever library is measured to be faster."""
    return OneDNNLinear() if _is_faster() else nullcontext()
