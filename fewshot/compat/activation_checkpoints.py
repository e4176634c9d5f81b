"""Making `torch.utils.checkpoint` repeat a block under a task's weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.utils.checkpoint as checkpointing
from torch import nn


def may_checkpoint(network: nn.Module) -> bool:
    """Whether any of the network's code is neither this package's nor torch's own layers', which never do."""
    layers = network.modules()
    return any("forward" in vars(x) or not type(x).__module__.startswith(("fewshot.", "torch.nn.")) for x in layers)


@contextmanager
def recomputing_within(surroundings: Callable[[], Callable[[], AbstractContextManager[Any]]]) -> Iterator[None]:
    """Make activation checkpointing repeat a block as it first ran, with the task's weights and statistics.

    The backward pass comes after those have been put back. `surroundings` is called as the block starts, and
    returns what the repeat must enter. The reentrant form has no second derivative, so it becomes the other.
    """
    frame, reentrant = checkpointing._CheckpointFrame, checkpointing.CheckpointFunction

    def frame_within(recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        enter = surroundings()

        def again(*inputs: Any) -> Any:
            with enter():
                return recompute(*inputs)

        return getattr(frame, "stock", frame)(again, *args, **kwargs)

    frame_within.stock = getattr(frame, "stock", frame)  # type: ignore[attr-defined]
    vars(checkpointing).update(_CheckpointFrame=frame_within, CheckpointFunction=_NotReentrant)
    try:
        yield
    finally:
        vars(checkpointing).update(_CheckpointFrame=frame, CheckpointFunction=reentrant)


class _NotReentrant:
    @staticmethod
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return checkpointing.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
