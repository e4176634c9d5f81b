"""Batch statistics and max-pooling of one feature map, with a single backward pass for both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot.kernels.layout import into_channels, out_of_channels

_POSITIONS_PER_PASS = 2**14


def _mean_and_variance(z: Tensor) -> tuple[Tensor, Tensor]:
    """The CPU's batch-norm kernel is quick but sums naively, so it gets a few images at a time."""
    # Running statistics, which are thrown away, make the kernel answer in their precision with no copy of `z`.
    running = z.new_zeros(2, z.shape[1], dtype=torch.promote_types(z.dtype, torch.float32))
    images = max(1, _POSITIONS_PER_PASS // (z.shape[2] * z.shape[3]))
    parts = z.split(images) if z.device.type == "cpu" else (z,)
    moments = [torch.batch_norm_update_stats(part, running[0], running[1], 0.0) for part in parts]
    if len(parts) == 1:
        return moments[0]
    means, variances = (torch.stack(column) for column in zip(*moments, strict=True))
    shares = means.new_tensor([len(part) / len(z) for part in parts])
    mean = shares @ means
    return mean, shares @ (variances + (means - mean).square())


def _positions(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


class _Moments(torch.autograd.Function):
    """(mean, variance) per channel and, with `pool`, also (2×2 maxima, their positions)."""

    @staticmethod
    def forward(z: Tensor, pool: bool, round_up: bool) -> tuple[Tensor, ...]:
        return *_mean_and_variance(z), *(F.max_pool2d(z, 2, ceil_mode=round_up, return_indices=True) if pool else ())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool, bool], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[3:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[0], output[0], *output[2:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None, None]:
        z, mean, *pooled = ctx.saved_tensors
        by_mean, by_variance = (torch.zeros_like(mean) if g is None else g for g in gradients[:2])
        count = z.numel() // z.shape[1]
        slope = by_variance * (2 / count)
        offset, slope = (by_mean / count - slope * mean).to(z.dtype), slope.to(z.dtype)
        result = torch.addcmul(offset, _positions(z), slope)
        if pooled and gradients[2] is not None:
            maxima, where, by_maxima = map(_positions, (*pooled, gradients[2]))
            if z.dtype == torch.bfloat16 and not torch.is_grad_enabled():
                # The CPU scatters bfloat16 through a float32 copy of the whole map, but integers in place.
                values = torch.addcmul(offset, maxima, slope) + by_maxima
                result = result.view(torch.int16).scatter_(1, where, values.view(torch.int16)).view(z.dtype)
            else:
                result = result.scatter_add_(1, where, by_maxima)
        return result.unflatten(1, z.shape[2:]).permute(0, 3, 1, 2), None, None

    @staticmethod
    def vmap(info: Any, dims: tuple[int, None, None], z: Tensor, pool: bool, round_up: bool) -> Any:
        tasks = info.batch_size
        mean, variance, *pooled = _Moments.apply(into_channels(z, dims[0], tasks), pool, round_up)
        return (mean.view(tasks, -1), variance.view(tasks, -1), *(out_of_channels(x, tasks) for x in pooled)), 0


def moments_and_pool(z: Tensor, pool: bool, round_up: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and biased variance of each channel of `z`, and `z` itself, 2×2 max-pooled if asked."""
    mean, variance, *pooled = _Moments.apply(z, pool, round_up)
    return mean, variance, pooled[0] if pool else z
