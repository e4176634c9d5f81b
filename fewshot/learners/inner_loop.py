"""What methods that take gradient steps have to hand. The loop itself is in `methods/maml.py`."""

from collections import deque
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import count
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from datamodules import Draws, Episode, EpisodicDataModule, InputError
from datamodules.errors import require_at_least, require_at_most, require_one_of
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned, run_network
from fewshot.adaptation.gradients import gradients_and_loss, recomputed_gradients_and_loss
from fewshot.adaptation.normalisation import Measured, Normalisation, norm_layers
from fewshot.adaptation.open_head import HEAD, Fitted, OpenHead, WithOpenHead, without_head
from fewshot.adaptation.optimisers import InnerOptimiser
from fewshot.adaptation.task import Outcome, Weights, check_support, check_ways, count_ways, current_settings
from fewshot.execution.choice import Wishes
from fewshot.execution.probing import probing
from fewshot.execution.reach import require_replaceable
from fewshot.learners.base import MetaLearner
from fewshot.learners.footprint import Footprint

T = TypeVar("T")

MAX_STEPS = 2000
# Inner steps beyond these keep no activations: the backward pass computes them again.
STEPS_KEPT_IN_MEMORY = 5


class InnerLoopLearner(MetaLearner):
    """The settings of an inner loop, the weights that it changes, its mini-batches and their gradients.

    Args:
        network: A module with one output per way, or per regression target. With `any_ways`, it ends in features.
        inner_steps: Adaptation steps in training.
        eval_inner_steps: Adaptation steps in evaluation, if they differ.
        inner_lr: The step size, for a loss that is a mean over examples.
        inner_batch: Examples in each step's mini-batch. By default, the whole support set.
        eval_inner_batch: The mini-batch size in evaluation, if it differs.
        sampling: Mini-batches `cycle` through reshuffled passes, or are each drawn afresh (`replace`).
        adapted: Patterns, such as `head.*`, for the names of the weights that adapt. By default, all do.
        adapt_norm: Whether batch norm's scale and shift adapt too.
        any_ways: Classify with a head that each task starts at zero, so that tasks may have any number of classes.
        head_scale: That head's step size, which is also the range of the logits after its first step.
    """

    needs_head = True
    estimates_statistics = True
    #: Whether inner gradients stay in the graph, so that the meta-gradient flows through them.
    second_order: ClassVar[bool]
    #: Whether a head of any width starts at zero, under which the body's first gradient is zero too.
    head_starts_at_zero: ClassVar[bool] = True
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
        self.any_ways, self.head_scale = any_ways, head_scale
        if any_ways and HEAD in dict(network.named_parameters()):
            raise InputError("any_ways brings its own head. End the network in features, with `outputs` unset.")

    @property
    def steps(self) -> int:
        """The number of adaptation steps in the present mode."""
        return self.inner_steps if self.training or self.eval_inner_steps is None else self.eval_inner_steps

    # Weights.

    @property
    def adapted_module(self) -> nn.Module:
        """The part of the learner that the inner loop runs and changes."""
        return self.network

    def conditioned(self, support_x: Nested, weights: Weights | None = None) -> Conditioned:
        return Conditioned(self.network, support_x, self._statistics, weights, self.kept.layers)

    def predictor(self, support_x: Nested, weights: Weights) -> Fitted:
        """That part as a function of queries, at these weights."""
        own = without_head(weights) if self.any_ways else weights
        network = Conditioned(self.adapted_module, support_x, self._statistics, own, self.kept.layers)
        return self.under_head(network, weights[HEAD]) if self.any_ways else network

    def task_weights(self, support_x: Nested, support_y: Tensor) -> Weights:
        """What one task starts from: the initial weights and, with `any_ways`, a head of its own."""
        return self.initial_weights() | ({HEAD: self.first_head(support_x, support_y)} if self.any_ways else {})

    def under_head(self, body: Conditioned, weight: Tensor) -> Fitted:
        """The body's features under a head of any width."""
        return OpenHead(body, weight)

    def head_rate(self, ways: int) -> float:
        """That head's step size."""
        return self.head_scale * ways

    def first_head(self, support_x: Nested, support_y: Tensor) -> Tensor:
        """That head's weight before the first step, with a row for each class."""
        if not isinstance(features := getattr(self.adapted_module, "features", None), int):
            with torch.no_grad(), probing(self.adapted_module):
                few = Conditioned(
                    self.adapted_module, nested.take(support_x, slice(2)), self._statistics, None, self.kept.layers
                )
                features = few.support_output[0].numel()
        device, dtype = self.placement
        return torch.zeros(count_ways(support_y), features, device=device, dtype=dtype)

    def initial_weights(self) -> Weights:
        """Every weight that the outer loop trains, whether or not it adapts."""
        return {name: w for name, w in self.adapted_module.named_parameters() if w.requires_grad}

    def adaptable_weights(self) -> Weights:
        """The weights that `adapted` chooses among. What a method learns for each is kept for all of these."""
        layers = [] if self.adapt_norm else norm_layers(self.adapted_module)
        fixed = {id(weight) for layer in layers for weight in layer.parameters()}
        return {n: w for n, w in self.adapted_module.named_parameters() if w.requires_grad and id(w) not in fixed}

    def adapting_weights(self) -> Weights:
        """The initial values of the weights that adapt. A head of any width always does, and is not among them."""
        weights, chosen = self.adaptable_weights(), set()
        for pattern in self.adapted or ():
            matches = {name for name in weights if fnmatchcase(self.adapted_prefix + name, pattern)}
            if not (matches or (self.any_ways and fnmatchcase(HEAD, pattern))):
                names = [self.adapted_prefix + name for name in weights] + [HEAD] * self.any_ways
                raise InputError(
                    f"The pattern {pattern!r} in `adapted` matches no weight that can adapt. These can: "
                    f"{', '.join(names if len(names) < 13 else [*names[:6], '…', *names[-6:]])}."
                )
            chosen |= matches
        return weights if self.adapted is None else {name: w for name, w in weights.items() if name in chosen}

    # Steps.

    def mini_batches(self, x: Nested, y: Tensor) -> Iterator[tuple[Nested, Tensor]]:
        """An endless run of mini-batches.

        Their positions are the same in every task. Episodes come in random order, so the batches are
        random all the same, follow the episode, and need no generator.
        """
        size = self.inner_batch if self.training else self.eval_inner_batch or self.inner_batch
        while size is None or size >= len(y):
            yield x, y
        for step in count():
            yield nested.take((x, y), _batch_rows(len(y), size, self.sampling, step, y.device))

    def gradients(self, weights: Weights, x: Nested, y: Tensor, step: int = 0) -> tuple[Weights, Tensor]:
        """The loss of a mini-batch at `weights`: its gradient by those that adapt, and its value."""
        adapting = list(self.adapting_weights())
        if self.any_ways:
            adapting = [HEAD] if step == 0 and self.head_starts_at_zero else [HEAD, *adapting]
        names = [*adapting, *(name for name in weights if name not in adapting)]
        differentiable = self.second_order and torch.is_grad_enabled()

        def loss(*tensors: Tensor) -> Tensor:
            named, rest = dict(zip(names, tensors, strict=False)), iter(tensors[len(names) :])
            inputs, targets = nested.each(lambda _: next(rest), (x, y))
            return self.loss(self.predictor(inputs, named).support_output, targets)

        tensors = [*(weights[name] for name in names), *nested.tensors((x, y))]
        if differentiable and step >= STEPS_KEPT_IN_MEMORY:
            *found, value = recomputed_gradients_and_loss(loss, tensors, len(adapting))
        else:
            *found, value = gradients_and_loss(loss, tensors, len(adapting), differentiable=differentiable)
        return dict(zip(adapting, found, strict=True)), value

    def with_head(self, optimiser: InnerOptimiser) -> InnerOptimiser:
        """`optimiser`, extended to a head of any width if there is one."""
        return WithOpenHead(optimiser, self.head_rate) if self.any_ways else optimiser

    # Running statistics.

    @property
    def _estimating(self) -> bool:
        """Under `running`, training takes the support set's statistics, and stores their mean for evaluation."""
        return (
            self.training and self.normalisation == "running" and len(norm_layers(self.network)) > len(self.kept.layers)
        )

    @property
    def _statistics(self) -> Normalisation:
        return "support" if self._estimating else self.normalisation

    def training_outcome(self, episode: Episode) -> Outcome:
        outcome = self.meta_loss(episode)
        if not self._estimating:
            return outcome
        with torch.no_grad():
            x, _ = next(self.mini_batches(episode.support_x, episode.support_y))
            run_network(self.network, x, measured := Measured(self.kept.layers))
        return outcome._replace(state=measured.running_update(self) | dict(outcome.state))

    # Checks.

    def check_task(self, support_x: Nested, support_y: Tensor) -> None:
        """Refuse a support set that does not suit the network, unless a Trainer has checked its source."""
        check_support(support_x, support_y)
        if not (self.adapting_weights() or self.any_ways):
            raise InputError(f"{type(self).__name__} has no weight to adapt. Unfreeze a part of the network.")
        settings, classifies = current_settings(), self.objective_for(support_y).classifies
        if self.any_ways and not classifies:
            raise InputError("any_ways is for classification. Give the network a head of its own.")
        if settings.ways is None and not settings.batched and classifies and not self.any_ways:
            with torch.no_grad(), probing(self.adapted_module):
                outputs = self.predictor(nested.take(support_x, slice(2)), {}).support_output
            if outputs.ndim == 2 and not support_y.is_floating_point():  # The objective reports any other kind.
                check_ways(type(self).__name__, outputs.shape[1], count_ways(support_y))

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        super().check(data, stage)
        if self.adapted_module is self.network and self.adapting_weights():
            x = data.sample(data.splits(stage)[0]).to(*self.placement).support_x
            require_replaceable(self.network, nested.take(x, [0, -1]), self.adapting_weights())

    def idle_options(self) -> dict[str, str]:
        idle = {} if norm_layers(self.adapted_module) else {"adapt_norm": "no batch norm is within the inner loop"}
        if not self.any_ways:
            idle["head_scale"] = "any_ways is off"
        if not (self.inner_batch or self.eval_inner_batch):
            idle["sampling"] = "there is no inner_batch"
        return super().idle_options() | idle

    def footprint(self, training: bool) -> Footprint:
        if not (training and self.second_order):
            return Footprint(weight_copies=2, support_passes=1)
        return Footprint(2 * self.inner_steps, 2 * min(self.inner_steps, STEPS_KEPT_IN_MEMORY))

    def wishes(self) -> Wishes:
        recomputes = self.second_order and self.inner_steps > STEPS_KEPT_IN_MEMORY
        return Wishes(self.tasks_per_chunk, self.compile_step, max(1, self.inner_steps // 10), recomputes)


@cache
def _batch_rows(examples: int, size: int, sampling: str, step: int, device: torch.device) -> Tensor:
    """Kept for good, so that no step copies from the host, and a CUDA graph may hold their address."""
    number, start = divmod(step * size, examples) if sampling == "cycle" else (step, 0)
    passes = Draws(0, "inner batches", [number, number + 1]).permutation(examples)
    with torch.inference_mode(False):
        return torch.from_numpy(passes.ravel()[start : start + size].copy()).to(device)


def last(items: Iterator[T]) -> T:
    """The final item, keeping none of the others."""
    return deque(items, maxlen=1)[0]
