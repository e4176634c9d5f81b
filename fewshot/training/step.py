"""The state of one `Trainer.fit`, and what happens around each of its steps."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from fewshot.checks.divergence import DivergedError
from fewshot.execution.batching import Sums, add_values, with_gradient
from fewshot.interfaces.plan import Plan
from fewshot.interfaces.trainable import Trainable
from fewshot.training.optimisation import OuterLoop
from fewshot.training.reporting import PendingMetrics, report, sum_over_processes


class Fit:
    """Takes each batch's meta-gradient, stores the state that tasks return, follows the schedule, and logs.

    Attributes:
        steps: The run's length.
        validation_plan: Chosen at the first validation.
    """

    def __init__(self, learner: Trainable, outer_loop: OuterLoop) -> None:
        self.learner, self.outer_loop = learner, outer_loop
        self.steps = math.inf
        self.validation_plan: Plan | None = None
        self._state: dict[str, Tensor] = {}
        self._state_tasks, self._first = 0, True
        self._rate, self._gradient_norm = 0.0, torch.zeros(())
        self._unlogged = PendingMetrics()
        self.start_epoch()  # A resumed epoch does not start again.

    def start_epoch(self) -> None:
        self._count_steps()
        self.outer_loop.set_rates(self.learner.trainer, self.steps)

    def _count_steps(self) -> None:
        """In epochs, the length may change with the accumulation."""
        trainer = self.learner.trainer
        if trainer.max_steps > 0:
            self.steps = trainer.max_steps
        elif trainer.max_epochs and trainer.max_epochs > 0:
            each = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            done = trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.num_training_batches
            left = (trainer.max_epochs - trainer.current_epoch) * each - done // trainer.accumulate_grad_batches
            self.steps = max(1, trainer.global_step + left)

    def loss(self, batch: Any) -> Tensor:
        """The batch's mean objective, whose backward pass gives the meta-gradient."""
        trainer, first, self._first = self.learner.trainer, self._first, False
        self.learner.progress.fill_(trainer.global_step / self.steps)
        (gradients, metrics, state), weights = self.sums(batch)
        # Looking costs a CPU nothing. A GPU would have to wait, and other processes must stop together.
        if (first or (self.learner.device.type == "cpu" and trainer.world_size == 1)) and not self._searching:
            size = torch.stack(torch._foreach_norm(gradients, 1)).sum().item()
            if math.isnan(size) or not math.isfinite(metrics["objective"]):
                self.explain(batch, trainer.global_step + 1)
        self._state, self._state_tasks = add_values(self._state, state), self._state_tasks + batch.total
        self._unlogged.add(metrics, batch.total)
        # DDP averages over processes, which turns this into the mean over tasks however they are shared.
        return with_gradient(metrics["objective"], trainer.world_size / batch.total, gradients, weights)

    def sums(self, batch: Any) -> tuple[Sums, list[Tensor]]:
        """The gradients, metrics and state, summed over the batch's tasks, and what the gradients are by."""
        raise NotImplementedError

    def explain(self, batch: Any, step: int) -> None:
        """Raise an error that says why this batch's gradient is not finite."""
        raise DivergedError(step)

    @property
    def _searching(self) -> bool:
        """Whether Lightning is searching for a learning rate, which diverges on purpose."""
        callbacks: Any = getattr(self.learner.trainer, "callbacks", ())
        return any(type(callback).__module__.endswith("tuner.lr_finder") for callback in callbacks)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Store the mean of the state that the step's tasks returned, and measure the gradient before it is clipped."""
        for name, total in sum_over_processes(self.learner.trainer, self._state).items():
            self.learner.get_buffer(name).copy_(total / self._state_tasks)
        self._state, self._state_tasks, self._rate = {}, 0, optimizer.param_groups[0]["lr"]
        if self._logs_at(self.learner.global_step + 1):
            gradients = [weight.grad for weight in self.learner.parameters() if weight.grad is not None]
            self._gradient_norm = torch.stack(torch._foreach_norm(gradients)).norm() if gradients else torch.zeros(())

    def _logs_at(self, step: int) -> bool:
        return step % (self.learner.trainer.log_every_n_steps or math.inf) == 0 or step == self.steps  # type: ignore[attr-defined]

    def clip(self) -> None:
        """Lightning declines to clip for a fused optimiser, fearing loss scaling, which is never used here."""
        if limit := self.learner.trainer.gradient_clip_val:
            by_value = self.learner.trainer.gradient_clip_algorithm == "value"
            (clip_grad_value_ if by_value else clip_grad_norm_)(self.learner.parameters(), limit)

    def after_batch(self) -> None:
        self._log()
        self.outer_loop.set_rates(self.learner.trainer, self.steps)

    def _log(self) -> None:
        """Log means over the steps since the last entry. Only here does a step wait for a GPU."""
        trainer, step = self.learner.trainer, self.learner.global_step
        if self._state_tasks or not self._logs_at(step):
            return
        means = self._unlogged.take_means(trainer)
        if not (math.isfinite(means["objective"]) or self._searching):
            raise DivergedError(step)
        report(self.learner, "train", means | {"lr": self._rate, "gradient_norm": self._gradient_norm.item()})
