"""The names and the form of a task's metrics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from datamodules import InputError

#: The definition of a metric that is the built-in objective's.
STANDARD = "standard"
#: Ends the definition of a metric of predictions that have a shape of their own, such as means with variances.
UNCHECKED = "of its own outputs"
# A metric stands beside these in a result file or a log.
_RESERVED = {
    *("format", "method", "preset", "model", "split", "episodes", "ways", "shots", "queries", "transductive", "data"),
    *("diverged", "curve", "per_episode", "checkpoint", "seed", "versions", "training", "objective", "loss", "lr"),
    *("step", "steps", "seconds", "median_loss", "sampling", "query_imbalance", "network_of", "shot_unit", "changes"),
    "queries_are_support",
}


def as_scalar(loss: Tensor, hook: str) -> Tensor:
    """`loss`, if it is one number."""
    if not isinstance(loss, Tensor) or loss.ndim:
        raise InputError(f"`{hook}` must return one number, as a tensor. Take the mean over the examples.")
    return loss


def as_metrics(loss: Tensor, others: Mapping[str, Any]) -> dict[str, Tensor]:
    """The loss and a learner's other metrics, as scalar tensors of one type."""
    metrics = {"loss": loss} | {name: torch.as_tensor(value).to(loss) for name, value in others.items()}
    if reserved := _RESERVED.intersection(others):
        raise InputError(
            f"A metric cannot be called {min(reserved)!r}, which results use for something else. Rename it."
        )
    for name, value in metrics.items():
        if value.ndim:
            raise InputError(f"The metric {name!r} must be one number for a task, but has shape {tuple(value.shape)}.")
    return metrics
