"""Reptile."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules import Episode, EpisodicDataModule, InputError
from datamodules.errors import require_one_of
from datamodules.sampling.nested import Nested
from fewshot.adaptation.optimisers import Adam, AdamState, InnerOptimiser
from fewshot.adaptation.task import Outcome, Weights
from fewshot.methods.maml import MAML
from fewshot.training.optimisation import Choice


class Reptile(MAML):
    """Moves the starting point towards the weights that each task trains to.

        φ = θ after k inner steps on mini-batches of one task
        θ ← θ + ε·(mean over tasks of φ − θ)

    That is SGD at rate ε on ½‖θ − φ‖² with φ held constant, which is how it is computed. One task a
    step is the serial form. Queries, if the data gives any, are only logged.

    Inner Adam has β₁ = 0. Its second moments are part of the learner: every task starts from them,
    training stores the mean of the tasks' final ones, and evaluation leaves them alone.

    Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", 2018.

    Examples:
        >>> learner = fewshot.Reptile(fewshot.MLP(1, 1), inner_steps=8, inner_optimizer="adam")
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        inner_steps: Adaptation steps in training, k.
        inner_optimizer: The rule of an inner step.
        gradient_weights: Weigh each inner step in the outer update. All ones is Reptile; [0, …, 0, 1] is
            shared-tail FOMAML; [1, 0, …] is joint training.
        log_alignment: Log the mean cosine between the gradients of a task's mini-batches, at θ.
        optimizer: The outer optimiser.
        lr: The outer step, ε.
        schedule: How ε falls over `max_steps`.
    """

    second_order = False

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 5,
        inner_optimizer: Literal["adam", "sgd"] = "sgd",
        gradient_weights: Sequence[float] | None = None,
        log_alignment: bool = False,
        optimizer: Choice = "sgd",
        lr: float = 1.0,
        schedule: Choice = "linear",
        **kwargs: Any,
    ) -> None:
        super().__init__(network, inner_steps=inner_steps, optimizer=optimizer, lr=lr, schedule=schedule, **kwargs)
        require_one_of(("sgd", "adam"), inner_optimizer=inner_optimizer)
        self.inner_optimizer, self.gradient_weights = inner_optimizer, gradient_weights
        self.log_alignment = log_alignment
        if log_alignment and self.task_head.names:
            raise InputError("Under a head of zeros the body has no gradient, so log_alignment needs a fixed head.")
        if inner_optimizer == "adam":
            self.register_buffer("adam_correction", torch.zeros(()))
            for i, weight in enumerate(self.adaptable_weights().values()):
                self.register_buffer(f"adam_moment_{i}", torch.zeros_like(weight))

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        super().check(data, stage)
        trained = dict(self.network.named_parameters())
        if stage == "fit" and not any(name in trained for name in self.adapting_weights()):
            raise InputError("Reptile trains only the weights that adapt, and no parameter is among them.")

    def initial_weights(self) -> Weights:
        """Constants: nothing is differentiated through the inner loop."""
        return {name: weight.detach() for name, weight in super().initial_weights().items()}

    def inner_optimiser(self) -> InnerOptimiser:
        if self.inner_optimizer == "sgd":
            return super().inner_optimiser()
        moments = {name: self.get_buffer(f"adam_moment_{i}") for i, name in enumerate(self.adaptable_weights())}
        return Adam(self.update, AdamState(moments, self.get_buffer("adam_correction")))

    def meta_loss(self, episode: Episode) -> Outcome:
        support = episode.support_x, episode.support_y
        # Σ wᵢ·(θᵢ − θᵢ₋₁), regrouped so that plain Reptile needs only the last weights.
        factors = [1.0, *self._step_weights(), 0.0]
        terms = []
        for i, step in enumerate(self.descend(*support)):
            if factor := factors[i] - factors[i + 1]:
                terms.append({name: factor * w if factor != 1 else w for name, w in step.weights.items()})
        start = super().initial_weights()
        distances = [
            (weight - sum((term[name] for term in terms[1:]), terms[0][name])).square().sum()
            for name, weight in start.items()
        ]
        metrics = {"alignment": self._alignment(*support)} if self.log_alignment else {}
        if len(episode.query_y):
            predictions = self.predictor(episode.support_x, step.weights)(episode.query_x)
            metrics |= self.query_outcome(predictions, episode.query_y).metrics
        state = {}
        if isinstance(step.state, AdamState):
            state = {f"adam_moment_{i}": moment for i, moment in enumerate(step.state.moments.values())}
            state["adam_correction"] = step.state.correction
        return Outcome(torch.stack(distances).sum() / 2, metrics, state)

    def _step_weights(self) -> Sequence[float]:
        if self.gradient_weights is not None and len(self.gradient_weights) != self.steps:
            raise InputError(f"gradient_weights needs one entry for each of the {self.steps} inner steps.")
        return self.gradient_weights or [1.0] * self.steps

    def _alignment(self, x: Nested, y: Tensor) -> Tensor:
        batches = (self.batch(x, y, step) for step in range(max(2, self.steps)))
        gradients = (self.gradients(self.initial_weights(), *batch)[0] for batch in batches)
        flat = [torch.cat([g.flatten() for g in gradient.values()]) for gradient in gradients]
        return torch.stack([torch.cosine_similarity(a, b, dim=0) for a, b in combinations(flat, 2)]).mean()
