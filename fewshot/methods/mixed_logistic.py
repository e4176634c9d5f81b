"""A mixed-effects logistic model with learned features."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import ClassTasks, Episode, EpisodicDataModule, InputError
from datamodules.errors import require_at_least
from fewshot.adaptation.objectives import Objective, ObjectiveName
from fewshot.adaptation.task import Outcome, Predictor, check_support
from fewshot.learners.base import MetaLearner

_NEWTON_STEPS = 6
# A group's rows are alike, so more than these add little to what is known of the shared weights.
_ROWS_THAT_COUNT = 20


class MixedLogistic(MetaLearner):
    """Classifies in a new group: shared logits, plus coefficients of the group's own that have a learned prior.

        logits = g(x) + z·L·U,    z = (1, x),    with U standard normal

    Adapting finds the most probable U, by a few steps of Böhning's bound on Newton's method. A group with no example
    gets the shared logits, and one with many gets its own model. Training descends the query loss.

    Stiratelli, Laird and Ware, "Random-Effects Models for Serial Observations with Binary Response", 1984.

    Examples:
        >>> learner = fewshot.MixedLogistic(fewshot.MLP(1, 2), input_shape=[1], outputs=2)
        >>> x, _, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, (x[:, 0] > 0).long())(queries).shape
        torch.Size([10, 2])

    Args:
        network: A module with one output for each class. g is a linear map plus this, which starts with no say.
        input_shape: The shape of one input. The command line takes it from the data.
        outputs: The number of classes. The command line takes it from the data.
        effects: The rank of L, beyond the intercept.
        objective: It must take labels that mean the same in every task.
    """

    needs_head = True
    takes_empty_support: ClassVar[bool] = True

    def __init__(
        self,
        network: nn.Module,
        *,
        input_shape: list[int] | None = None,
        outputs: int | None = None,
        effects: int = 16,
        objective: ObjectiveName | Objective | None = "grouped",
        **kwargs: Any,
    ) -> None:
        super().__init__(network, objective=objective, **kwargs)
        inputs = math.prod(input_shape or [0])
        require_at_least(1, input_shape=inputs, outputs=outputs or 0, effects=effects)
        self.linear = nn.Linear(inputs, outputs or 0)
        nn.init.zeros_(self.linear.weight)
        self._training_rows = math.inf
        self.say = nn.Parameter(torch.zeros(()))
        slopes = nn.init.orthogonal_(torch.empty(inputs, min(inputs, effects)), 0.3 / min(inputs, effects) ** 0.5)
        self.spread = nn.Parameter(torch.block_diag(torch.tensor([[0.5]]), slopes))

    def prepare(self, data: EpisodicDataModule | None, stage: str) -> None:
        super().prepare(data, stage)
        if stage == "fit" and data and isinstance(tasks := data.tasks("train"), ClassTasks):
            self._training_rows = sum(min(len(rows), _ROWS_THAT_COUNT) for rows in tasks.classes.values())

    def meta_loss(self, episode: Episode) -> Outcome:
        """The query loss, and its share of a Gaussian prior that holds the model near a linear one."""
        outcome = super().meta_loss(episode)
        hidden = (weight for weight in self.network.parameters() if weight.requires_grad)
        scaled = self.linear.weight / 0.25, self.say[None] / 0.2, self.spread[1:] / 0.15, *(w / 0.5 for w in hidden)
        penalty = torch.cat([part.flatten() for part in scaled]).square().sum() / 2
        return outcome._replace(loss=outcome.loss + penalty / self._training_rows)

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        if data.objective != "grouped":
            raise InputError("MixedLogistic needs labels that mean the same in every task: give a label and a task.")
        super().check(data, stage)

    def adapt(self, support_x: Tensor, support_y: Tensor) -> Predictor:
        check_support(support_x, support_y, may_be_empty=True)
        network = self.conditioned(support_x)

        def terms(x: Tensor) -> tuple[Tensor, Tensor]:
            flat = x.flatten(1)
            return self.linear(flat) + self.say * network(x), F.pad(flat, (1, 0), value=1.0) @ self.spread

        shared, basis = terms(support_x)
        labels = (support_y[:, None] == torch.arange(shared.shape[1], device=shared.device)).to(shared)
        # The softmax's curvature is at most ½, so every step descends, and all share one matrix.
        bound = torch.linalg.inv_ex(basis.T @ basis / 2 + torch.eye(basis.shape[1]).to(basis)).inverse
        own = basis.new_zeros(basis.shape[1], shared.shape[1])
        for _ in range(_NEWTON_STEPS):
            own = own - bound @ (basis.T @ ((shared + basis @ own).softmax(1) - labels) + own)

        def predict(query_x: Tensor) -> Tensor:
            shared, basis = terms(query_x)
            return shared + basis @ own

        return predict
