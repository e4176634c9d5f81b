"""Training on support and query sets: choosing and checking how the meta-gradient is taken."""

from typing import Any

from torch import Tensor

from datamodules import Batch, MixedBatch
from fewshot.execution.batching import MetaGradient, Sums
from fewshot.execution.choice import choose_step
from fewshot.execution.derivatives import check_second_order
from fewshot.execution.diagnosis import explain
from fewshot.execution.plan import Plan
from fewshot.execution.transduction import note_transduction
from fewshot.training.fitting import Fit


class EpisodeFit(Fit):
    """The `gradient` of a `MetaLearner` is chosen and checked at the first step, and whenever a setting changes."""

    def __init__(self, learner: Any) -> None:
        self.gradient: MetaGradient | None = None
        self._resumed: Plan | None = learner.plan if learner.trainer.ckpt_path else None
        self._trained = 0
        learner.kept.hold()
        super().__init__(learner)

    def start_epoch(self) -> None:
        self.learner.kept.put_back()
        super().start_epoch()

    def sums(self, batch: Batch | MixedBatch) -> tuple[Sums, list[Tensor]]:
        for group in batch.groups:
            group.drawn = group.episodes.to(*self.learner.placement)
        if self.gradient is None or self.gradient.outdated:
            self.gradient = self._choose(batch.groups[0], batch.variety)
        return self.gradient(batch), self.gradient.weights

    def explain(self, batch: Batch | MixedBatch, step: int) -> None:
        explain(self.learner, self.learner.training_outcome, batch, step)

    def _choose(self, batch: Batch, variety: float) -> MetaGradient:
        learner, wishes, before = self.learner, self.learner.wishes(), self.gradient
        if before and not wishes.compile and len(before.weights) == self._trained:
            # A setting that has changed once may do so at every step, which no trace would repay.
            return MetaGradient(learner, self.learner.training_outcome, before.plan._replace(mode="eager"))
        check_second_order(learner, self.learner.training_outcome, batch)
        earlier = (
            self._resumed if not before and self._resumed and self._resumed.device == learner.device.type else None
        )
        steps = learner.trainer.max_steps * learner.trainer.accumulate_grad_batches
        gradient = choose_step(learner, self.learner.training_outcome, batch, steps, wishes, earlier, variety)
        self._trained, learner.plan, learner.history.objective = len(gradient.weights), gradient.plan, batch.objective
        if not learner.supervised:
            note_transduction(learner, batch.episodes.select(slice(1)), batch)
        return gradient
