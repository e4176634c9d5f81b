"""Training on support and query sets: choosing and checking how the meta-gradient is taken."""

from torch import Tensor

from datamodules import Batch, MixedBatch
from fewshot.checks.divergence import explain
from fewshot.checks.meta_gradient import check_meta_gradient
from fewshot.checks.second_derivatives import check_second_order
from fewshot.checks.transduction import note_transduction
from fewshot.execution.batching import MetaGradient, Sums
from fewshot.execution.choice import PlanRequest, choose_step
from fewshot.interfaces.method import Method
from fewshot.interfaces.plan import Plan
from fewshot.training.optimisation import OuterLoop
from fewshot.training.step import Fit


class EpisodeFit(Fit):
    """A fit on episodes. How its `gradient` is taken is chosen and checked at the first step, and at any change."""

    learner: Method

    def __init__(self, learner: Method, outer_loop: OuterLoop) -> None:
        self.gradient: MetaGradient | None = None
        self._resumed: Plan | None = learner.plan if learner.trainer.ckpt_path else None
        self._trained = 0
        learner.kept.hold()
        super().__init__(learner, outer_loop)

    def start_epoch(self) -> None:
        self.learner.kept.put_back()
        super().start_epoch()

    def sums(self, batch: Batch | MixedBatch) -> tuple[Sums, list[Tensor]]:
        for group in batch.groups:
            group.drawn = group.episodes.to(*self.learner.placement)
        # A `MetaGradient` runs the learner's `training_outcome` for each task, and differentiates it.
        if self.gradient is None or self.gradient.outdated:
            self.gradient = self._choose(batch.groups[0], batch.variety)
        return self.gradient(batch), self.gradient.weights

    def explain(self, batch: Batch | MixedBatch, step: int) -> None:
        explain(self.learner, self.learner.training_outcome, batch, step)

    def _choose(self, batch: Batch, variety: float) -> MetaGradient:
        learner, request, before = self.learner, PlanRequest.of(self.learner), self.gradient
        if before and not request.compile and len(before.weights) == self._trained:
            # A setting that has changed once may do so at every step, which no trace would repay.
            return MetaGradient(learner, self.learner.training_outcome, before.plan._replace(mode="eager"))
        check_second_order(learner, self.learner.training_outcome, batch)
        check_meta_gradient(learner, batch)
        earlier = (
            self._resumed if not before and self._resumed and self._resumed.device == learner.device.type else None
        )
        steps = learner.trainer.max_steps * learner.trainer.accumulate_grad_batches
        gradient = choose_step(learner, self.learner.training_outcome, batch, steps, request, earlier, variety)
        self._trained, learner.plan, learner.history.objective = len(gradient.weights), gradient.plan, batch.objective
        if not learner.supervised:
            note_transduction(learner, batch.episodes.select(slice(1)), batch)
        return gradient
