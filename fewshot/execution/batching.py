"""Running the tasks of a step as a `Plan` says: together under `vmap`, in chunks, or one by one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from datamodules import Batch, Episode, MixedBatch
from datamodules.sampling import nested
from fewshot.adaptation.forward import slots, swapped
from fewshot.adaptation.gradients import seeded
from fewshot.adaptation.precision import exact_kernels
from fewshot.adaptation.task import Outcome, running
from fewshot.execution.compilation import capture
from fewshot.execution.cuda_graphs import record
from fewshot.interfaces.plan import Plan

T = TypeVar("T")
Sums = tuple[list[Tensor], dict[str, Tensor], dict[str, Tensor]]


def chunks(batch: Batch, size: int) -> Iterator[tuple[Episode, int]]:
    """Chunks of nearly equal size, each with the seed of its first task."""
    count, episodes = -(-len(batch) // size), batch.episodes
    for i in range(count):
        start, stop = len(batch) * i // count, len(batch) * (i + 1) // count
        yield episodes if count == 1 else episodes.select(slice(start, stop)), batch.seeds[start]


def run_chunk(task: Callable[[Episode], T], episodes: Episode, batch: Batch) -> T:
    """The task's results, with a leading task dimension if the chunk has several."""
    batched = len(episodes.support_y) > 1
    with running(episodes.support_y.device, batch.ways, batched, batch.objective):
        return torch.func.vmap(task)(episodes) if batched else task(episodes.select(0))


def map_tasks(task: Callable[[Episode], T], batch: Batch, plan: Plan) -> T:
    """Each task's tensors, stacked."""
    results = []
    for episodes, seed in chunks(batch, plan.tasks_per_chunk):
        with seeded(seed, episodes.support_y.device):
            result = run_chunk(task, episodes, batch)
        results.append(result if len(episodes.support_y) > 1 else nested.take(result, None))
    return nested.concatenate(results)


def as_tensors(meta_loss: Callable[[Episode], Outcome], episode: Episode) -> tuple[Any, ...]:
    """An outcome in the plain containers that `vmap` can stack."""
    loss, metrics, state = meta_loss(episode)
    return loss, {"objective": loss, **metrics}, dict(state)


class MetaGradient:
    """Sums the gradient, the metrics and the state of a batch's tasks.

    Each chunk's graph is freed before the next is built, so memory does not grow with the tasks.
    """

    def __init__(self, learner: nn.Module, meta_loss: Callable[[Episode], Outcome], plan: Plan) -> None:
        self.task = lambda episode: as_tensors(meta_loss, episode)
        self.learner, self.plan = learner, plan
        self._slots = list({id(store[key]): (store, key) for store, key in slots(learner)}.values())
        self._graphs: dict[Any, Callable[..., Sums]] = {}
        self._plain = [
            (vars(layer), name)
            for layer in learner.modules()
            for name, value in vars(layer).items()
            if name[0] != "_" and isinstance(value, int | float | str | None) and (layer, name) != (learner, "lr")
        ]
        self._first_settings = self._settings()

    @property
    def weights(self) -> list[Tensor]:
        """What the gradients are by."""
        return [store[key] for store, key in self._slots if store[key].requires_grad]

    def _settings(self) -> list[Any]:
        values = [value if isinstance(value := of.get(name), int | float | str) else None for of, name in self._plain]
        return values + [store[key].requires_grad for store, key in self._slots]

    @property
    def outdated(self) -> bool:
        """A graph holds settings as constants, and a callback may change one, such as `inner_lr` or what is frozen."""
        return self._settings() != self._first_settings

    def __call__(self, batch: Batch | MixedBatch) -> Sums:
        size = self.plan.tasks_per_chunk
        parts = (self.chunk(*chunk, group) for group in batch.groups for chunk in chunks(group, size))
        gradients, metrics, state = next(parts)
        for more_gradients, more_metrics, more_state in parts:
            gradients = list(torch._foreach_add(gradients, more_gradients))
            metrics, state = add_values(metrics, more_metrics), add_values(state, more_state)
        return gradients, metrics, state

    def chunk(self, episodes: Episode, seed: int, batch: Batch) -> Sums:
        run = self._run if self.plan.mode == "eager" else self._run_graph
        if len(episodes.support_y) > 1:  # `vmap` refuses random numbers.
            return run(episodes, batch)
        with seeded(seed, episodes.support_y.device):
            return run(episodes, batch)

    def _run(self, episodes: Episode, batch: Batch) -> Sums:
        # A weight's gradient hook is for the meta-gradient, which reaches it later, so the tasks get an alias.
        aliases = {id(w): nn.Parameter(w.detach()) for w in self.weights if w._backward_hooks}
        with swapped(self.learner, aliases) if aliases else nullcontext():
            loss, *named = run_chunk(self.task, episodes, batch)
            with torch.autocast(loss.device.type, enabled=False), exact_kernels(loss.device):
                gradients = torch.autograd.grad(loss.sum(), self.weights, materialize_grads=True)
        metrics, state = ({k: v.detach().sum(0) if loss.ndim else v.detach() for k, v in d.items()} for d in named)
        return [g.to_dense() if g.is_sparse else g for g in gradients], metrics, state

    def _run_graph(self, episodes: Episode, batch: Batch) -> Sums:
        parts = [part.contiguous() for part in nested.tensors(episodes)]
        inputs = [*(store[key] for store, key in self._slots), *parts]
        if (shapes := (batch.ways, *(part.shape for part in parts))) not in self._graphs:
            with seeded(0, parts[0].device):
                self._graphs[shapes] = self._graph_of(episodes, batch, inputs)
        return self._graphs[shapes](*inputs)

    def _graph_of(self, like: Episode, batch: Batch, inputs: list[Tensor]) -> Callable[..., Sums]:
        def run(*tensors: Tensor) -> Sums:
            given = iter(tensors)
            with swapped(self.learner, {id(store[key]): next(given) for store, key in self._slots}):
                return self._run(nested.each(lambda _: next(given), like), batch)

        compile = self.plan.mode == "compiled"
        if self.plan.device != "cuda":
            return capture(run, inputs, compile)
        with exact_kernels(like.support_y.device):
            return record(capture(run, inputs, compile) if compile else run, inputs)


def add_values(total: dict[str, Tensor], more: dict[str, Tensor]) -> dict[str, Tensor]:
    """The sum of two dictionaries with the same keys. `total` may be empty."""
    return {name: total[name] + value for name, value in more.items()} if total else more


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, scale: float, gradients: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.scale, ctx.gradients = scale, gradients
        return value * scale

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(ctx.gradients, factor * ctx.scale)


def with_gradient(value: Tensor, scale: float, gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """`scale · value` as a loss, given the gradients of `value`, so that Lightning treats it as any other."""
    return _WithGradient.apply(value, scale, gradients, *weights)
