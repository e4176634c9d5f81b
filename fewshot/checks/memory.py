"""Estimating, from shapes and two examples, the memory that a learner needs.

The estimates are low rather than high, so that no job that would fit is refused.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from datamodules import EpisodicDataModule, Split
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from datamodules.storage.memory import memory_limit, require_memory
from fewshot.interfaces.method import Method

# A weight, its gradient, and the optimiser's two moments.
_COPIES_IN_TRAINING = 4


class WeightBudget(TorchFunctionMode):
    """While a learner is built, refuses the weight that would take it past the memory, before that is allocated."""

    def __init__(self) -> None:
        self.size, self.limit = 0, memory_limit()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and args:
            self.size += 4 * math.prod(args if isinstance(args[0], int) else args[0])
            require_memory(
                _COPIES_IN_TRAINING * self.size, "Training these weights", "Choose a smaller network.", self.limit
            )
        return func(*args, **(kwargs or {}))


def check_memory(learner: Method, data: EpisodicDataModule, split: Split, x: Nested) -> None:
    """Refuse a split of which one task would not fit. Any number of tasks run in chunks of bounded size."""
    support, queries = data.examples(split)
    kept, largest = _activations(learner, x)
    weights = sum(weight.nbytes for weight in learner.parameters() if weight.requires_grad)
    training = split == "train"
    holds = learner.footprint(training)
    size: float = weights * (_COPIES_IN_TRAINING * training + holds.weight_copies)
    size += kept * (min(support, getattr(learner, "inner_batch", None) or support) * holds.support_passes)
    size += kept * queries * training + 2 * largest * max(support, queries)
    size += 4 * support * queries * holds.values_per_pair
    advice = "Lower the ways, shots or queries, --data.size, the network's width or --model.inner_steps."
    require_memory(size, f"One task of the {split} split", advice, _device_memory(learner))


def _device_memory(learner: Method) -> int | None:
    device = learner._trainer.strategy.root_device if learner._trainer else learner.placement[0]
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _activations(learner: Method, x: Nested) -> tuple[float, float]:
    """For one example: the bytes that a backward pass keeps, and those of the largest activation."""
    x, sizes = nested.take(x, [0, -1]), {}
    own = {weight.untyped_storage().data_ptr() for weight in learner.parameters()}
    trains = any(weight.requires_grad for weight in learner.network.parameters())

    def count(saved: Tensor) -> Tensor:
        if (storage := saved.untyped_storage()).data_ptr() not in own and saved.ndim and len(saved) % 2 == 0:
            sizes[storage.data_ptr()] = saved.nbytes / 2
        return saved.detach()

    # The trial that follows reports whatever stops this pass.
    with suppress(Exception), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        x = nested.each(lambda part: part.requires_grad_(part.is_floating_point() and not trains), x)
        _ = learner.conditioned(x).support_output
    return sum(sizes.values()) * trains, max(sizes.values(), default=0)
