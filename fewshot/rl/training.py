"""Training and scoring on environments."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from datamodules import Environments
from datamodules.sampling.environments import TaskBatch
from fewshot.adaptation.forward import swapped
from fewshot.adaptation.task import no_graph, running
from fewshot.execution.batching import Sums, add_values
from fewshot.interfaces.plan import Plan
from fewshot.rl.method import PolicyMethod
from fewshot.training.optimisation import OuterLoop
from fewshot.training.scores import Scores
from fewshot.training.step import Fit

_STEPS_PER_CHUNK, _VALUES_PER_CHUNK = 2**17, 2**24


def chunk_size(learner: PolicyMethod, family: Any) -> int:
    steps = min(_STEPS_PER_CHUNK, _VALUES_PER_CHUNK // family.spaces.observations)
    size = learner.tasks_per_chunk or steps // (family.rollouts * family.horizon)
    return max(1, min(size, family.most_open // family.rollouts) if family.most_open else size)


def _tasks(learner: PolicyMethod, batch: TaskBatch, indices: range) -> closing[Environments]:
    return closing(batch.family.environments(batch.split, indices).to(*learner.placement))


class PolicyFit(Fit):
    """Plays a step's tasks, and learns from the same experience in each of its epochs.

    Experience is a pure function of the tasks and of the `behaviour` weights, which checkpoints keep. So it is held
    only to save time, and a run that resumes between two epochs plays it again.
    """

    learner: PolicyMethod

    def __init__(self, learner: PolicyMethod, outer_loop: OuterLoop) -> None:
        super().__init__(learner, outer_loop)
        self._experience: dict[range, Any] = {}
        self._played_at: int | None = None

    def sums(self, batch: TaskBatch) -> tuple[Sums, list[Tensor]]:
        learner, named = self.learner, dict(self.learner.named_parameters())
        learner.plan = Plan(chunk_size(learner, batch.family), device=learner.device.type)
        if (batch.epoch == 0 or not learner.behaviour) and self._played_at != learner.global_step:
            learner.behaviour = {name: weight.detach().clone() for name, weight in named.items()}
            self._experience, self._played_at = {}, learner.global_step
        weights = [weight for weight in named.values() if weight.requires_grad]
        gradients, metrics = [torch.zeros_like(weight) for weight in weights], dict[str, Tensor]()
        for indices in batch.chunks(learner.plan.tasks_per_chunk):
            with running(learner.device):
                if (experience := self._experience.get(indices)) is None:
                    then = {
                        id(w): learner.behaviour[name].to(w).requires_grad_(w.requires_grad)
                        for name, w in named.items()
                    }
                    with swapped(learner, then), torch.no_grad(), _tasks(learner, batch, indices) as tasks:
                        experience = learner.collect(tasks, batch.family.rollouts)
                    self._experience |= {indices: experience} if batch.family.epochs > 1 else {}
                loss, scores, _ = learner.meta_loss(experience)
                torch._foreach_add_(gradients, torch.autograd.grad(loss.sum(), weights, materialize_grads=True))
            scores = {"objective": loss, "loss": -scores["return"], **scores}
            metrics = add_values(metrics, {name: values.detach().sum() for name, values in scores.items()})
        return (gradients, metrics, {}), list(weights)


class PolicyEvaluator:
    """Scores each task's return as a `PolicyLearner` adapts. The loss is minus the return."""

    def __init__(self, learner: PolicyMethod) -> None:
        self.learner, self._steps, self._rows = learner, list[int](), dict[int, dict[str, list[float]]]()

    def _curves(self, batch: TaskBatch) -> Tensor:
        parts = []
        with no_graph(), running(self.learner.device):
            for indices in batch.chunks(chunk_size(self.learner, batch.family)):
                with _tasks(self.learner, batch, indices) as tasks:
                    curve = self.learner.returns(tasks, batch.family.rollouts)
                self._steps = list(curve)
                parts.append(torch.stack(list(curve.values()), 1))
        return torch.cat(parts) if parts else torch.empty(0, 1)

    def score(self, batch: TaskBatch) -> None:
        for index, curve in zip(batch.indices, self._curves(batch).tolist(), strict=True):
            self._rows[index] = {"loss": [-value for value in curve], "return": curve}

    def predict(self, batch: TaskBatch) -> Tensor:
        return self._curves(batch)[:, -1]

    def finish(self) -> Scores:
        return Scores.gather(self._steps, self._rows)
