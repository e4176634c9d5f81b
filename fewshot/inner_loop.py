"""The base of methods that adapt by changing a network's weights, step by step."""

from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from datamodules import Draws, InputError
from datamodules.errors import require_at_least, require_one_of
from fewshot.forward import Conditioned, twice_differentiable
from fewshot.gradients import gradients_and_loss, recomputed_gradients_and_loss
from fewshot.learner import MetaLearner
from fewshot.normalisation import norm_layers
from fewshot.task import Predictor, Weights, check_support, count_ways, current_settings

T = TypeVar("T")

# Inner steps beyond these keep no activations: the backward pass computes them again.
STEPS_KEPT_IN_MEMORY = 5


class InnerLoopLearner(MetaLearner):
    """Adapts by descending the support loss. Subclasses change the update, the loop or the meta-loss.

    Args:
        network: A module with one output per way, or per regression target.
        inner_steps: Adaptation steps in training.
        eval_inner_steps: Adaptation steps in evaluation, if they differ.
        inner_lr: The step size, for a loss that is a mean over examples.
        inner_batch: Examples in each step's mini-batch. By default, the whole support set.
        eval_inner_batch: The mini-batch size in evaluation, if it differs.
        sampling: Mini-batches `cycle` through reshuffled passes, or are each drawn afresh (`replace`).
        adapt_norm: Whether batch norm's scale and shift adapt too.
    """

    needs_head = True
    second_order = False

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
        adapt_norm: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, inner_steps=inner_steps, eval_inner_steps=eval_inner_steps, inner_lr=inner_lr)
        require_at_least(1, inner_batch=inner_batch, eval_inner_batch=eval_inner_batch)
        require_one_of(("cycle", "replace"), sampling=sampling)
        self.inner_steps, self.eval_inner_steps, self.inner_lr = inner_steps, eval_inner_steps, inner_lr
        self.inner_batch, self.eval_inner_batch, self.sampling = inner_batch, eval_inner_batch, sampling
        self.adapt_norm = adapt_norm

    def adapt(self, support_x: Tensor, support_y: Tensor) -> Predictor:
        return last(self.adapt_steps(support_x, support_y))

    def adapt_steps(self, support_x: Tensor, support_y: Tensor) -> Iterator[Predictor]:
        check_support(support_x, support_y)
        if current_settings().ways is None and not current_settings().batched:
            self._check_head(support_x, support_y)
        for weights in self.descend(support_x, support_y):
            yield Conditioned(self.adapted_module, support_x, self.normalisation, weights)

    def descend(self, support_x: Tensor, support_y: Tensor) -> Iterator[Weights]:
        """The weights at the start, and after each step."""
        weights = self.initial_weights()
        yield weights
        for step, batch in enumerate(islice(self.mini_batches(support_x, support_y), self.steps)):
            gradients, _ = self.gradients(weights, *batch, step)
            weights = weights | self.update(weights, gradients, step)
            yield weights

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        """The weights that one step changes: θ − α·g."""
        return {name: weights[name].add(g, alpha=-self.inner_lr) for name, g in gradients.items()}

    @property
    def adapted_module(self) -> nn.Module:
        """The part of the learner that the inner loop runs and changes."""
        return self.network

    @property
    def steps(self) -> int:
        """The number of adaptation steps in the present mode."""
        return self.inner_steps if self.training or self.eval_inner_steps is None else self.eval_inner_steps

    def initial_weights(self) -> Weights:
        """Every weight that the outer loop trains, whether or not it adapts."""
        return {name: w for name, w in self.adapted_module.named_parameters() if w.requires_grad}

    def adapting_weights(self) -> Weights:
        """The initial values of the weights that adapt."""
        layers = [] if self.adapt_norm else norm_layers(self.adapted_module)
        fixed = {id(weight) for layer in layers for weight in layer.parameters()}
        return {name: w for name, w in self.initial_weights().items() if id(w) not in fixed}

    def mini_batches(self, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """An endless run of mini-batches.

        Their positions are the same in every task. Episodes come in random order, so the batches are
        random all the same, follow the episode, and need no generator.
        """
        size = self.inner_batch if self.training else self.eval_inner_batch or self.inner_batch
        while size is None or size >= len(x):
            yield x, y
        pending = np.empty(0, dtype=np.int64)
        for number in count():
            order = Draws(0, "inner batches", [number]).permutation(len(x))[0]
            pending = np.concatenate([pending, order]) if self.sampling == "cycle" else order[:size]
            while len(pending) >= size:
                rows, pending = (
                    torch.from_numpy(pending[:size]).to(x.device, non_blocking=True),
                    pending[size:],
                )
                yield x[rows], y[rows]

    def gradients(self, weights: Weights, x: Tensor, y: Tensor, step: int = 0) -> tuple[Weights, Tensor]:
        """The loss of a mini-batch at `weights`: its gradient by those that adapt, and its value."""
        adapting = list(self.adapting_weights())
        if not adapting:
            raise InputError(f"{type(self).__name__} has no weight to adapt. Unfreeze a part of the network.")
        names = [*adapting, *(name for name in weights if name not in adapting)]
        differentiable = self.second_order and torch.is_grad_enabled()

        def loss(*tensors: Tensor) -> Tensor:
            *values, x, y = tensors
            named = dict(zip(names, values, strict=True))
            with twice_differentiable(self.adapted_module):
                return self.loss(Conditioned(self.adapted_module, x, self.normalisation, named).support_output, y)

        inputs = [*(weights[name] for name in names), x, y]
        if differentiable and step >= STEPS_KEPT_IN_MEMORY:
            *found, value = recomputed_gradients_and_loss(loss, inputs, len(adapting))
        else:
            *found, value = gradients_and_loss(loss, inputs, len(adapting), differentiable=differentiable)
        return dict(zip(adapting, found, strict=True)), value

    @property
    def recomputes(self) -> bool:
        """Whether training saves memory by computing its later inner steps twice."""
        return self.second_order and self.inner_steps > STEPS_KEPT_IN_MEMORY

    def _check_head(self, support_x: Tensor, support_y: Tensor) -> None:
        if support_y.is_floating_point():
            return
        with torch.no_grad():
            outputs = Conditioned(self.adapted_module, support_x[:2], self.normalisation).support_output
        check_ways(type(self).__name__, outputs.shape[-1], count_ways(support_y))


def check_ways(method: str, outputs: int, ways: int) -> None:
    """Refuse a task whose classes do not match a fixed head."""
    if outputs != ways:
        raise InputError(
            f"{method}'s head has {outputs} outputs, so it cannot learn {ways}-way tasks. Use {outputs} "
            f"classes, train it with --data.ways {ways}, or use a method with no head, such as ProtoNet."
        )


def last(items: Iterator[T]) -> T:
    """The final item, keeping none of the others."""
    return deque(items, maxlen=1)[0]
