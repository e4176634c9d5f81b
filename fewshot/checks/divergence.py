"""Finding where a step that is not finite went wrong, so that the right thing gets the blame."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from datamodules import Batch, Episode, InputError, MixedBatch
from datamodules.sampling import nested
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import Outcome
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from fewshot.recipes.ownership import is_stock

# Values beyond this have been blown up by steps that were too large.
_LARGE = 1e9


class DivergedError(InputError):
    """Training reached a loss or weights that are not finite."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged by step {step}: the loss or the weights were NaN, infinite or vast. Checkpoints "
            "keep the last finite weights. In a new --run_dir, lower --model.lr or --model.inner_lr, or set "
            "--trainer.gradient_clip_val."
        )


def explain(learner: nn.Module, meta_loss: Callable[[Episode], Outcome], batch: Batch | MixedBatch, step: int) -> None:
    """Raise the error of the data or of the user's code, or else `DivergedError`."""
    for group in batch.groups:
        for i, index in enumerate(group.indices):
            if not all(part.isfinite().all() for part in nested.tensors(group.episodes.select(i))):
                raise InputError(f"Training episode {index} holds NaN or infinite values. Remove them from the data.")
    if not is_stock(learner):
        # Anomaly mode adds the forward line to an error in the backward pass.
        with probing(learner), torch.autograd.set_detect_anomaly(True, check_nan=False), _FirstNaN():
            MetaGradient(learner, meta_loss, Plan(1))(batch)
    raise DivergedError(step)


class _FirstNaN(TorchDispatchMode):
    """Raises from within the first operation that turns ordinary values into ones that are not finite."""

    blown_up = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ordinary = not self.blown_up and all(_size(x) < _LARGE for x in tree_leaves((args, kwargs)))
        output = func(*args, **(kwargs or {}))
        if ordinary and "empty" not in func.name() and not func.is_view:
            size = torch.tensor([0.0, *map(_size, tree_leaves(output))], dtype=torch.float64).max()
            if not size.isfinite():
                raise FloatingPointError(f"{func.name()} turned finite values into NaN or infinity.")
            self.blown_up = bool(size > _LARGE)
        return output


def _size(x: Any) -> float:
    if isinstance(x, Tensor):
        return x.abs().max().item() if x.is_floating_point() and x.numel() and not x.is_sparse else 0.0
    return abs(x) if isinstance(x, float) else 0.0
