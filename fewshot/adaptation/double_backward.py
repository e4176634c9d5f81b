"""Stock functions whose second derivative is missing or wrong, written in operations that have it.

Nothing relies on this table being complete: `checks/second_derivatives.py` measures what is left.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's derivative takes the norm for a constant."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Dense, and with the padding row a constant in derivatives of every order."""
    rows = F.embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % len(weight))[..., None], rows.detach(), rows)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    ids = input.flatten()
    bags = torch.arange(len(ids), device=ids.device)
    if offsets is None:
        count, bags = len(input), bags // input.shape[1]
    else:
        count, bags = len(offsets) - include_last_offset, torch.bucketize(bags, offsets, right=True) - 1
    if padding_idx is not None:  # Padding goes to a spare bag, as does whatever follows a last offset.
        bags = torch.where(ids == padding_idx % len(weight), count, bags)
    rows = F.embedding(ids, weight, None, max_norm, norm_type, scale_grad_by_freq)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    empty, index = rows.new_zeros(count + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    if mode == "max":
        return empty.scatter_reduce(0, index, rows, "amax", include_self=False)[:count]
    sums = empty.scatter_add(0, index, rows)
    return (sums if mode == "sum" else sums / empty.scatter_add(0, index, torch.ones_like(rows)).clamp(min=1))[:count]


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    gaps = x1[..., :, None, :] - x2[..., None, :, :]
    apart = (gaps != 0).any(-1)  # At zero, a norm has no derivative.
    return torch.linalg.vector_norm(torch.where(apart[..., None], gaps, 1), p, dim=-1) * apart


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    torch._weight_norm: _weight_norm,
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    F.hardsigmoid: _hardsigmoid,
    torch.cdist: _cdist,
}
