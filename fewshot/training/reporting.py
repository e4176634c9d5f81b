"""Sums over processes, and scalars logged against optimiser steps."""

import torch
from lightning import LightningModule, Trainer
from torch import Tensor


def sum_over_processes(trainer: Trainer, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each value's sum, in one collective."""
    if trainer.world_size == 1 or not values:
        return values
    # Lightning's `reduce` would add a barrier, for which a GPU's host waits.
    torch.distributed.all_reduce(flat := torch.cat([v.flatten() for v in values.values()]))
    parts = flat.split([value.numel() for value in values.values()])
    return {name: part.view_as(value) for (name, value), part in zip(values.items(), parts, strict=True)}


class PendingMetrics:
    """The training metrics since the last log entry. They stay on the device until then."""

    def __init__(self) -> None:
        self._sums: list[dict[str, Tensor]] = []
        self._tasks = 0

    def add(self, sums: dict[str, Tensor], tasks: int) -> None:
        """This process's sums for a batch, and the batch's tasks over all processes."""
        self._sums.append(sums)
        self._tasks += tasks

    def take_means(self, trainer: Trainer) -> dict[str, float]:
        sums = {name: torch.stack([each[name] for each in self._sums]).sum() for name in self._sums[0]}
        means = {name: total.item() / self._tasks for name, total in sum_over_processes(trainer, sums).items()}
        self._sums, self._tasks = [], 0
        return means


def report(learner: LightningModule, prefix: str, scalars: dict[str, float]) -> None:
    """Log values that are already the same on every process."""
    named = {f"{prefix}/{name}": value for name, value in scalars.items()}
    # While fitting, Lightning would log against its own count of batches, which drifts on resume.
    fitting = learner.trainer.state.fn == "fit"
    learner.log_dict(named, logger=False if fitting else None, sync_dist=prefix != "train", reduce_fx="max")
    if fitting and not learner.trainer.sanity_checking:
        for logger in learner.loggers:
            logger.log_metrics(named, learner.global_step)
            logger.save()  # A job that is killed has then lost nothing that it logged.
