"""Model-agnostic meta-learning, and the inner loop that every gradient method runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from datamodules import Episode, EpisodicDataModule, InputError
from datamodules.errors import require_at_least, require_at_most, require_one_of
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation import selection
from fewshot.adaptation.batches import mini_batch
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.gradients import grad_and_value
from fewshot.adaptation.heads import AdaptedNetwork, Head, NetworkHead, ZeroHead
from fewshot.adaptation.normalisation import norm_layers
from fewshot.adaptation.optimisers import InnerOptimiser, Stateless
from fewshot.adaptation.task import Outcome, Predictor, Weights, check_support, last
from fewshot.checks.inner_loop import require_adaptation, require_meta_gradients
from fewshot.checks.replaceable_weights import require_replaceable
from fewshot.interfaces.metrics import as_scalar
from fewshot.interfaces.plan import Footprint
from fewshot.learners.base import MetaLearner
from fewshot.recipes.ownership import overrides

MAX_STEPS = 2000
# Inner steps beyond these keep no activations: the backward pass computes them again.
STEPS_KEPT_IN_MEMORY = 5


class Step(NamedTuple):
    """A task's weights, and the inner optimiser's state."""

    weights: Weights
    state: Any


def inner_loop(
    start: Step, optimiser: InnerOptimiser, gradients_at: Callable[[Weights, int], tuple[Weights, Tensor]], steps: int
) -> Iterator[Step]:
    """θ, and then θ′ after each step. `gradients_at(weights, step)` gives the gradients and the loss there."""
    weights, state = start
    yield start
    for step in range(steps):
        gradients, loss = gradients_at(weights, step)
        changed, state = optimiser.update(weights, gradients, loss, state)
        weights = weights | changed
        yield Step(weights, state)


class MAML(MetaLearner):
    """Learns a starting point from which a few gradient steps fit a new task.

        θ′ = θ − α·∇L_support(θ)        the inner step, repeated inner_steps times
        θ  ← θ − β·∇_θ L_query(θ′)      the outer step, through the inner gradient

    For one step the meta-gradient is (I − α·H)·g, with H the support Hessian at θ and g the query gradient at θ′.
    The other gradient methods run this same loop, and each changes one part of it.

    Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks", 2017.

    Examples:
        >>> learner = fewshot.MAML(fewshot.MLP(1, 1), inner_steps=3)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target. With `any_ways`, it ends in features.
        inner_steps: Adaptation steps in training.
        eval_inner_steps: Adaptation steps in evaluation, if they differ.
        inner_lr: The step size α, for a loss that is a mean over examples.
        inner_batch: Examples in each step's mini-batch. By default, the whole support set.
        eval_inner_batch: The mini-batch size in evaluation, if it differs.
        sampling: Mini-batches `cycle` through reshuffled passes, or are each drawn afresh (`replace`).
        adapted: Patterns, such as `head.*`, for the names of the weights that adapt. By default, all do. A buffer that
            is named in full adapts too, without being meta-learned.
        adapt_norm: Whether batch norm's scale and shift adapt too.
        any_ways: Classify with a zero-initialised cosine head, so that tasks may have any number of classes.
        head_scale: That head's step size, which is also the range of the logits after its first step.
    """

    needs_head = True
    estimates_statistics = True
    #: Whether inner gradients stay in the graph, so that the meta-gradient flows through them.
    second_order: ClassVar[bool] = True
    #: What `adapted` patterns see before the names of `adapted_module`'s weights.
    adapted_prefix: ClassVar[str] = ""

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 1,
        eval_inner_steps: int | None = None,
        inner_lr: float = 0.01,
        inner_batch: int | None = None,
        eval_inner_batch: int | None = None,
        sampling: Literal["cycle", "replace"] = "cycle",
        adapted: Sequence[str] | None = None,
        adapt_norm: bool = True,
        any_ways: bool = False,
        head_scale: float = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, inner_steps=inner_steps, eval_inner_steps=eval_inner_steps, inner_lr=inner_lr)
        require_at_least(0, head_scale=head_scale)
        require_at_most(MAX_STEPS, inner_steps=inner_steps, eval_inner_steps=eval_inner_steps)
        require_at_least(1, inner_batch=inner_batch, eval_inner_batch=eval_inner_batch)
        require_one_of(("cycle", "replace"), sampling=sampling)
        self.inner_steps, self.eval_inner_steps, self.inner_lr = inner_steps, eval_inner_steps, inner_lr
        self.inner_batch, self.eval_inner_batch, self.sampling = inner_batch, eval_inner_batch, sampling
        self.adapted, self.adapt_norm = [adapted] if isinstance(adapted, str) else adapted, adapt_norm
        self.head_scale = head_scale
        self.task_head: Head = ZeroHead(network) if any_ways else NetworkHead()

    # The algorithm.

    def meta_loss(self, episode: Episode) -> Outcome:
        """L_query(θ′), whose gradient by θ the outer optimiser descends."""
        predict = self.adapt(episode.support_x, episode.support_y)
        return self.query_outcome(predict(episode.query_x), episode.query_y)

    def adapt(self, support_x: Nested, support_y: Tensor | None = None) -> AdaptedNetwork:
        """The network at θ′, which it holds as `weights`."""
        return last(self.adapt_steps(support_x, support_y))

    def adapt_steps(self, support_x: Nested, support_y: Tensor | None = None) -> Iterator[AdaptedNetwork]:
        self.check_task(support_x, support_y)
        for weights, _ in self.descend(support_x, support_y):
            yield self.predictor(support_x, weights)

    def descend(self, support_x: Nested, support_y: Tensor | None) -> Iterator[Step]:
        """The inner loop on this support set."""

        def gradients_at(weights: Weights, step: int) -> tuple[Weights, Tensor]:
            return self.gradients(weights, *self.batch(support_x, support_y, step), step)

        weights = self.task_weights(support_x, support_y)
        # Plain MAML's optimiser is `update`, below. A task's own head is added to it.
        optimiser = self.task_head.optimiser(self.inner_optimiser(), self.head_rate)
        state = optimiser.init({name: weights[name] for name in self.adapting_weights()})
        return inner_loop(Step(weights, state), optimiser, gradients_at, self.steps)

    def gradients(self, weights: Weights, x: Nested, y: Tensor | None, step: int = 0) -> tuple[Weights, Tensor]:
        """∇L_support by the weights that adapt, and L_support."""

        def loss(weights: Weights, x: Nested, y: Tensor | None) -> Tensor:
            return as_scalar(self.inner_loss(self.predictor(x, weights), x, y, weights), "inner_loss")

        # With the gradient in the graph, the outer step differentiates through it. Without, this is FOMAML.
        create_graph = self.second_order and torch.is_grad_enabled()
        recompute = create_graph and step >= STEPS_KEPT_IN_MEMORY and self._loss_has_no_weights
        names = list(self.task_head.names)
        if step or self._body_has_a_first_gradient:
            names += self.adapting_weights()
        return grad_and_value(loss, weights, names, x, y, create_graph=create_graph, recompute=recompute)

    def inner_loss(self, predict: Predictor, support_x: Nested, support_y: Tensor | None, weights: Weights) -> Tensor:
        """L_support: what the inner loop descends, on one mini-batch. `predict` is the network at `weights`."""
        if support_y is None:
            raise InputError(f"{type(self).__name__} adapts on labels. To do without, override `inner_loss`.")
        own = self.objective_for(support_y).inner_loss(predictions := predict(support_x), support_y)
        return self.loss(predictions, support_y) if own is None else own

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        """The inner step: θ − α·g."""
        return {name: weights[name].add(g, alpha=-self.inner_lr) for name, g in gradients.items()}

    def inner_optimiser(self) -> InnerOptimiser:
        """What turns gradients into steps. Here it is `update`, which needs no state."""
        return Stateless(self.update)

    # Steps and their mini-batches.

    @property
    def steps(self) -> int:
        """The number of adaptation steps in the present mode."""
        return self.inner_steps if self.training or self.eval_inner_steps is None else self.eval_inner_steps

    def batch(self, x: Nested, y: Tensor | None, step: int) -> tuple[Nested, Any]:
        """The support examples of one step."""
        size = self.inner_batch if self.training else self.eval_inner_batch or self.inner_batch
        return mini_batch(x, y, size, self.sampling, step)

    def first_batch(self, support_x: Nested) -> Nested:
        return self.batch(support_x, None, 0)[0]

    # The weights, and the network at them.

    @property
    def adapted_module(self) -> nn.Module:
        """The part of the learner that the inner loop runs and changes."""
        return self.network

    def predictor(self, support_x: Nested, weights: Weights) -> AdaptedNetwork:
        """`adapted_module` as a function of queries, at these weights."""
        own, head = self.task_head.split(weights)
        body = Conditioned(self.adapted_module, support_x, self.current_normalisation, own, self.kept.layers)
        return body if head is None else self.under_head(body, head)

    def task_weights(self, support_x: Nested, support_y: Any) -> Weights:
        """What one task starts from: θ, and any head of its own."""
        return self.initial_weights() | {name: self.first_head(support_x, support_y) for name in self.task_head.names}

    def initial_weights(self) -> Weights:
        """θ: every weight that the outer loop trains, whether or not it adapts, and any buffer that adapts."""
        return selection.starting_weights(self.adapted_module, self.adapted, self.adapted_prefix)

    def adaptable_weights(self) -> Weights:
        """The weights that may adapt, before `adapted` filters them. Learned rates and the like cover all of these."""
        weights = selection.starting_weights(self.adapted_module, self.adapted, self.adapted_prefix)
        return weights if self.adapt_norm else selection.without_norms(weights, self.adapted_module)

    def adapting_weights(self) -> Weights:
        """The weights that the inner loop updates, apart from a task's own head, which always adapts."""
        return selection.matching(self.adaptable_weights(), self.adapted, self.adapted_prefix, self.task_head.names)

    # A task's own head, which a subclass may start or apply in another way.

    def first_head(self, support_x: Nested, support_y: Tensor) -> Tensor:
        """The task head's weight before the first step, with a row for each class."""
        body = Conditioned(self.adapted_module, support_x, self.current_normalisation, None, self.kept.layers)
        return self.task_head.first_weight(body, support_y).to(*self.placement)

    def under_head(self, body: Conditioned, weight: Tensor) -> AdaptedNetwork:
        """The predictor that applies the task head to the body's features."""
        return self.task_head.apply(body, weight)

    def head_rate(self, ways: int) -> float:
        """The task head's step size."""
        return self.head_scale * ways

    # What the checks and the plan are told.

    def claims_exact_gradient(self) -> bool:
        return self.exact_gradient and self.second_order

    @property
    def _loss_has_no_weights(self) -> bool:
        """Whether the inner loss reads no parameter outside `weights`. Only then may a step be recomputed."""
        return not overrides(self, "inner_loss", "loss", "predictor", "under_head")

    @property
    def _body_has_a_first_gradient(self) -> bool:
        """Whether the first step reaches the body. Under a head of zeros it does not, and that pass is saved."""
        hooks = "inner_loss", "predictor", "task_weights", "first_head", "under_head"
        return not self.task_head.starts_at_zero or overrides(self, *hooks)

    def check_task(self, support_x: Nested, support_y: Tensor | None) -> None:
        """Refuse a support set that does not suit the network."""
        check_support(support_x, support_y)
        if not (self.adapting_weights() or self.task_head.names):
            raise InputError(f"{type(self).__name__} has no weight to adapt. Unfreeze a part of the network.")
        classifies = support_y is not None and self.objective_for(support_y).classifies
        body = Conditioned(self.adapted_module, support_x, self.current_normalisation, {}, self.kept.layers)
        self.task_head.check(type(self).__name__, body, support_y if classifies else None)

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        super().check(data, stage)
        if self.adapted_module is self.network and self.adapting_weights():
            x = data.sample(data.splits(stage)[0]).to(*self.placement).support_x
            require_replaceable(self.network, nested.take(x, [0, -1]), self.adapting_weights())
        if stage == "fit" and self.plan is None and self.inner_steps and self.inner_lr:
            require_adaptation(self, data)
            if not self.second_order and overrides(self, "inner_loss", "update"):
                require_meta_gradients(self, data)

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options() | self.task_head.idle_options
        if not norm_layers(self.adapted_module):
            idle["adapt_norm"] = "no batch norm is within the inner loop"
        if not (self.inner_batch or self.eval_inner_batch):
            idle["sampling"] = "there is no inner_batch"
        return idle

    def footprint(self, training: bool) -> Footprint:
        if not (training and self.second_order):
            return Footprint(weight_copies=2, support_passes=1, inner_steps=self.inner_steps)
        kept = min(self.inner_steps, STEPS_KEPT_IN_MEMORY) if self._loss_has_no_weights else self.inner_steps
        return Footprint(2 * self.inner_steps, 2 * kept, 0, self.inner_steps, recomputes=kept < self.inner_steps)
