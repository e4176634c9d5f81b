"""Running the tasks of a step as a `Plan` says: together under `vmap`, in chunks, or one by one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from datamodules import Batch, Episode
from fewshot.compilation import capture
from fewshot.gradients import seeded
from fewshot.plan import Plan
from fewshot.task import Outcome, running

T = TypeVar("T")
Sums = tuple[list[Tensor], dict[str, Tensor], dict[str, Tensor]]


def _chunks(batch: Batch, plan: Plan) -> Iterator[tuple[Episode, int]]:
    """Chunks of nearly equal size, each with the seed of its first task."""
    count = -(-len(batch) // plan.tasks_per_chunk)
    for i in range(count):
        start, stop = len(batch) * i // count, len(batch) * (i + 1) // count
        yield batch.episodes if count == 1 else batch.episodes.select(slice(start, stop)), batch.seeds[start]


def _map(task: Callable[[Episode], T], episodes: Episode, seed: int, batch: Batch) -> T:
    """The task's results, with a leading task dimension if the chunk has several."""
    batched = len(episodes.support_x) > 1
    with running(episodes.support_x.device, batch.ways, batched):
        if batched:
            return torch.func.vmap(task)(episodes)
        with seeded(seed, episodes.support_x.device):
            return task(episodes.select(0))


def map_tasks(task: Callable[[Episode], Tensor], batch: Batch, plan: Plan) -> Tensor:
    """Each task's result, stacked."""
    results = [(_map(task, *chunk, batch), len(chunk[0].support_x)) for chunk in _chunks(batch, plan)]
    return torch.cat([result if tasks > 1 else result[None] for result, tasks in results])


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
        self.weights = [weight for weight in learner.parameters() if weight.requires_grad]
        self._tensors = [*learner.parameters(), *learner.buffers()]
        self._graphs: dict[int, Callable[..., Sums]] = {}
        self._first_settings = self._settings()

    def _settings(self) -> list[Any]:
        return [v for k, v in vars(self.learner).items() if k[0] != "_" and isinstance(v, int | float | str)]

    def __call__(self, batch: Batch) -> Sums:
        # A graph holds the settings as constants, so it is not used once a callback changes one, such as `inner_lr`.
        replay = self.plan.mode != "eager" and self._settings() == self._first_settings
        run = self._run_graph if replay else self._run
        chunks = (run(episodes, seed, batch) for episodes, seed in _chunks(batch, self.plan))
        gradients, metrics, state = next(chunks)
        for more_gradients, more_metrics, more_state in chunks:
            gradients = list(torch._foreach_add(gradients, more_gradients))
            metrics, state = add_values(metrics, more_metrics), add_values(state, more_state)
        return gradients, metrics, state

    def _run(self, episodes: Episode, seed: int, batch: Batch) -> Sums:
        loss, *named = _map(self.task, episodes, seed, batch)
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(loss.sum(), self.weights, materialize_grads=True)
        metrics, state = ({k: v.detach().sum(0) if loss.ndim else v.detach() for k, v in d.items()} for d in named)
        return list(gradients), metrics, state

    def _run_graph(self, episodes: Episode, seed: int, batch: Batch) -> Sums:
        tasks, inputs = len(episodes.support_x), [*self._tensors, *(part.contiguous() for part in episodes)]
        if tasks not in self._graphs:
            self._graphs[tasks], compiled = capture(
                lambda *tensors: self._run(Episode(*tensors[-4:]), seed, batch),
                inputs,
                self.plan.mode == "compiled",
            )
            if not compiled:  # So that the run rounds the same way if it resumes where there is a compiler.
                self.plan = self.plan._replace(mode="traced")
        return self._graphs[tasks](*inputs)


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
