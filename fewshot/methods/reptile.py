"""Reptile."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from datamodules import Episode, InputError
from datamodules.errors import require_one_of
from fewshot.inner_loop import InnerLoopLearner
from fewshot.optimisation import OptimizerName, Schedule
from fewshot.task import Outcome, Weights

_BETA2, _EPSILON = 0.999, 1e-8


class _Step(NamedTuple):
    weights: Weights
    state: dict[str, Tensor]


class Reptile(InnerLoopLearner):
    """Moves the starting point towards the weights that each task trains to.

        φ = θ after k inner steps on mini-batches of one task
        θ ← θ + ε·(mean over tasks of φ − θ)

    That is SGD at rate ε on ½‖θ − φ‖² with φ held constant, which is how it is computed. One task a
    step is the serial form. Queries, if the data gives any, are only logged.

    Inner Adam has β₁ = 0. Its second moments are part of the learner: every task starts from them,
    training stores the mean of the tasks' final ones, and evaluation leaves them alone.

    Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", 2018.

    Example:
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

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 5,
        inner_optimizer: Literal["adam", "sgd"] = "sgd",
        gradient_weights: Sequence[float] | None = None,
        log_alignment: bool = False,
        optimizer: OptimizerName = "sgd",
        lr: float = 1.0,
        schedule: Schedule = "linear",
        **kwargs: Any,
    ) -> None:
        super().__init__(network, inner_steps=inner_steps, optimizer=optimizer, lr=lr, schedule=schedule, **kwargs)
        require_one_of(("sgd", "adam"), inner_optimizer=inner_optimizer)
        self.inner_optimizer, self.gradient_weights = inner_optimizer, gradient_weights
        self.log_alignment = log_alignment
        if inner_optimizer == "adam":
            # The weight of all past gradients in the moments, 1 − β₂ᵗ, stands in for the step count.
            self.register_buffer("adam_correction", torch.zeros(()))
            for i, weight in enumerate(self.adapting_weights().values()):
                self.register_buffer(f"adam_moment_{i}", torch.zeros_like(weight))

    def descend(self, support_x: Tensor, support_y: Tensor) -> Iterator[Weights]:
        return (step.weights for step in self._inner_steps(support_x, support_y))

    def _inner_steps(self, x: Tensor, y: Tensor) -> Iterator[_Step]:
        weights = {name: weight.detach() for name, weight in self.initial_weights().items()}
        state = {name: buffer for name, buffer in self.named_buffers(recurse=False) if name.startswith("adam")}
        yield _Step(weights, state)
        for step, batch in enumerate(islice(self.mini_batches(x, y), self.steps)):
            gradients, _ = self.gradients(weights, *batch)
            if self.inner_optimizer == "adam":
                gradients, state = _adam(gradients, state)
            weights = weights | self.update(weights, gradients, step)
            yield _Step(weights, state)

    def meta_loss(self, episode: Episode) -> Outcome:
        support = episode.support_x, episode.support_y
        # Σ wᵢ·(θᵢ − θᵢ₋₁), regrouped so that plain Reptile needs only the last weights.
        factors = [1.0, *self._step_weights(), 0.0]
        terms = []
        for i, step in enumerate(self._inner_steps(*support)):
            if factor := factors[i] - factors[i + 1]:
                terms.append({name: factor * w if factor != 1 else w for name, w in step.weights.items()})
        distances = [
            (weight - sum((term[name] for term in terms[1:]), terms[0][name])).square().sum()
            for name, weight in self.initial_weights().items()
        ]
        metrics = {"alignment": self._alignment(*support)} if self.log_alignment else {}
        if len(episode.query_x):
            predictions = self.conditioned(episode.support_x, step.weights)(episode.query_x)
            metrics |= self.query_outcome(predictions, episode.query_y).metrics
        return Outcome(torch.stack(distances).sum() / 2, metrics, step.state)

    def _step_weights(self) -> Sequence[float]:
        if self.gradient_weights is not None and len(self.gradient_weights) != self.steps:
            raise InputError(f"gradient_weights needs one entry for each of the {self.steps} inner steps.")
        return self.gradient_weights or [1.0] * self.steps

    def _alignment(self, x: Tensor, y: Tensor) -> Tensor:
        batches = islice(self.mini_batches(x, y), max(2, self.steps))
        gradients = (self.gradients(self.initial_weights(), *batch)[0] for batch in batches)
        flat = [torch.cat([g.flatten() for g in gradient.values()]) for gradient in gradients]
        return torch.stack([torch.cosine_similarity(a, b, dim=0) for a, b in combinations(flat, 2)]).mean()


def _adam(gradients: Weights, state: dict[str, Tensor]) -> tuple[Weights, dict[str, Tensor]]:
    """Adam's direction, g / (√v̂ + ε), and its next state."""
    correction = _BETA2 * state["adam_correction"] + (1 - _BETA2)
    directions, following = {}, {"adam_correction": correction}
    for i, (name, gradient) in enumerate(gradients.items()):
        moment = torch.addcmul(_BETA2 * state[f"adam_moment_{i}"], gradient, gradient, value=1 - _BETA2)
        directions[name] = gradient / (moment / correction).sqrt_().add_(_EPSILON)
        following[f"adam_moment_{i}"] = moment
    return directions, following
