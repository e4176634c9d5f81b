"""Model-agnostic meta-learning."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from datamodules import Episode
from datamodules.sampling.nested import Nested
from fewshot.adaptation.optimisers import InnerOptimiser, Stateless
from fewshot.adaptation.task import Outcome, Predictor, Weights
from fewshot.learners.inner_loop import InnerLoopLearner, last


class Step(NamedTuple):
    weights: Weights
    state: Any


class MAML(InnerLoopLearner):
    """Learns a starting point from which a few gradient steps fit a new task.

        θ′ = θ − α·∇L_support(θ)        the inner step, repeated `inner_steps` times
        θ  ← θ − β·∇_θ L_query(θ′)      the outer step, through the inner gradient

    For one step the meta-gradient is (I − α·H)·g, with H the support Hessian at θ and g the query gradient at θ′.
    The other gradient methods run this same loop, and each changes one part of it.

    Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks", 2017.

    Example:
        >>> learner = fewshot.MAML(fewshot.MLP(1, 1), inner_steps=3)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])
    """

    second_order = True

    def descend(self, support_x: Nested, support_y: Tensor) -> Iterator[Step]:
        """The inner loop: θ, and then θ′ after each step."""
        weights, optimiser = self.task_weights(support_x, support_y), self.with_head(self.inner_optimiser())
        state = optimiser.init({name: weights[name] for name in self.adapting_weights()})
        yield Step(weights, state)
        for step, (x, y) in enumerate(islice(self.mini_batches(support_x, support_y), self.steps)):
            gradients, loss = self.gradients(weights, x, y, step)  # ∇L_support, kept in the graph if `second_order`.
            changed, state = optimiser.update(weights, gradients, loss, state)
            weights = weights | changed
            yield Step(weights, state)

    def inner_optimiser(self) -> InnerOptimiser:
        """What turns gradients into steps. Here it is `update`, which needs no state."""
        return Stateless(self.update)

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        """The inner step: θ − α·g."""
        return {name: weights[name].add(g, alpha=-self.inner_lr) for name, g in gradients.items()}

    def adapt_steps(self, support_x: Nested, support_y: Tensor) -> Iterator[Predictor]:
        self.check_task(support_x, support_y)
        for weights, _ in self.descend(support_x, support_y):
            yield self.predictor(support_x, weights)

    def adapt(self, support_x: Nested, support_y: Tensor) -> Predictor:
        """The network at θ′."""
        return last(self.adapt_steps(support_x, support_y))

    def meta_loss(self, episode: Episode) -> Outcome:
        """L_query(θ′), whose gradient by θ the outer optimiser descends."""
        predict = self.adapt(episode.support_x, episode.support_y)
        return self.query_outcome(predict(episode.query_x), episode.query_y)
