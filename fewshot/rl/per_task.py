"""Running a network with other weights for each task."""

import torch
from torch import Tensor, nn

from fewshot.adaptation.forward import run_network
from fewshot.adaptation.normalisation import Running
from fewshot.adaptation.task import TaskSettings, Weights, task_settings


class PerTask:
    """From (tasks, rows, inputs) to (tasks, rows, outputs), under weights that have a leading dimension of tasks.

    A network may offer `per_task(weights)`, a function that does the same. Called at every step of every rollout,
    that is several times as fast as `vmap`.
    """

    def __init__(self, network: nn.Module, weights: Weights) -> None:
        self.network, self.weights = network, weights
        # A subclass may have changed `forward`.
        self._own = network.per_task(weights) if "per_task" in vars(type(network)) else None  # type: ignore[operator]

    def __call__(self, x: Tensor) -> Tensor:
        if self._own:
            return self._own(x)
        with task_settings(TaskSettings(batched=True)):
            return torch.func.vmap(lambda weights, rows: run_network(self.network, rows, Running(), weights))(
                self.weights, x
            )
