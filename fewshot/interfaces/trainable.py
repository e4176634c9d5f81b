"""What the outer loop needs of any learner, whether it learns from examples or from rewards."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch import Tensor, nn

from fewshot.adaptation.objectives import Direction
from fewshot.interfaces.plan import Plan
from fewshot.recipes.recording import Recorded
from fewshot.records.checkpoint import History


class Trainable(Recorded, LightningModule):
    """The state of a learner that the lower layers read. `Learner` sets it.

    Attributes:
        progress: The fraction of training done, for losses that anneal.
        plan: How training tasks run. It is chosen at the first step, and checkpoints keep it.
        preprocessing: How the training data's files became inputs.
        compile_step: The `compile` option.
    """

    network: nn.Module
    progress: Tensor
    history: History
    plan: Plan | None
    preprocessing: dict[str, Any] | None
    tasks_per_chunk: int | None
    compile_step: bool | None = None
    #: Which way is better, for the metrics that a subclass adds.
    directions: ClassVar[Mapping[str, Direction]] = {}

    def ranking(self, data: Any) -> tuple[str, dict[str, Direction]]:
        """The metric that picks the best checkpoint on this data, and the direction of each that has one."""
        raise NotImplementedError

    @property
    def transductive(self) -> bool:
        """Whether a query's prediction depends on the other queries."""
        return self.history.transductive

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """The device and the precision that the weights really have. `device` and `dtype` can lag behind both."""
        weight = next(self.network.parameters(), next(self.parameters(), self.progress))
        return weight.device, weight.dtype
