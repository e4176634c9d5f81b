"""Inputs that are a tensor, or dicts and tuples of tensors whose first dimension counts the examples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Nested = Any


def each(function: Callable[..., Any], x: Nested, *others: Nested) -> Nested:
    """`function` of each tensor. Unlike torch's `tree_map`, it opens any mapping, such as a tokeniser's output."""
    if isinstance(x, Mapping):
        return {key: each(function, x[key], *(other[key] for other in others)) for key in x}
    if isinstance(x, tuple | list):
        parts = [each(function, *group) for group in zip(x, *others, strict=True)]
        return getattr(type(x), "_make", tuple)(parts)
    return function(x, *others)


def tensors(x: Nested) -> list[Tensor]:
    found: list[Tensor] = []
    each(found.append, x)
    return found


def length(x: Nested) -> int:
    return len(x if isinstance(x, Tensor) else tensors(x)[0])


def take(x: Nested, rows: Any) -> Nested:
    return each(lambda part: part[rows], x)


def concatenate(xs: Sequence[Nested]) -> Nested:
    return each(lambda *parts: torch.cat(parts), *xs)


def stack(xs: Sequence[Nested]) -> Nested:
    return each(lambda *parts: torch.stack(parts), *xs)


def place(x: Nested, device: torch.device, dtype: torch.dtype) -> Nested:
    """Move to `device`, and cast the floating-point parts to `dtype`."""
    return each(lambda part: part.to(device, dtype if part.is_floating_point() else part.dtype), x)
