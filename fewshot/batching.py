"""How the tasks of a step run: together under `vmap`, in chunks, one by one, or compiled.

This is decided here and nowhere else, from the model and the shapes alone, never from timings.
It changes no answer beyond rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from datamodules import Batch, Episode
from fewshot.compilation import compile_function
from fewshot.gradients import seeded
from fewshot.task import Outcome, TaskSettings, task_settings

T = TypeVar("T")
Sums = tuple[list[Tensor], dict[str, Tensor], dict[str, Tensor]]

# A task's size is its inputs, at the activations that each one becomes, plus its weights.
_ACTIVATIONS_PER_INPUT = 32
_CHUNK_BUDGET = {"cpu": 2**23, "cuda": 2**29}
# Compiling pays where Python, not arithmetic, takes the time, and only over a long run.
_LARGEST_COMPILED_TASK = 2**15
_SHORTEST_COMPILED_RUN = 20_000


class Plan(NamedTuple):
    """Up to `tasks_per_chunk` tasks run together. One at a time is a plain loop, with no `vmap`."""

    tasks_per_chunk: int = 1
    compiled: bool = False


def choose_plan(
    learner: nn.Module,
    task: Callable[[Episode], Any],
    batch: Batch,
    *,
    steps: int = 0,
    tasks_per_chunk: int | None = None,
    compile: bool | None = None,
) -> Plan:
    """The plan for running `task` on batches like this one for `steps` steps, unless overridden."""
    device = batch.episodes.support_x.device.type
    inputs = batch.episodes.support_x[0].numel() + batch.episodes.query_x[0].numel()
    size = inputs if batch.embedded else inputs * _ACTIVATIONS_PER_INPUT
    size += 0 if batch.embedded else sum(weight.numel() for weight in learner.parameters())
    if tasks_per_chunk is None:
        tasks_per_chunk = max(1, _CHUNK_BUDGET.get(device, _CHUNK_BUDGET["cpu"]) // size)
    if compile is None:
        compile = device == "cpu" and size <= _LARGEST_COMPILED_TASK and steps >= _SHORTEST_COMPILED_RUN
    if (tasks_per_chunk > 1 or compile) and not _can_batch(task, batch):
        return Plan()
    return Plan(tasks_per_chunk, compile)


def _can_batch(task: Callable[[Episode], Any], batch: Batch) -> bool:
    """`vmap` refuses dropout, branches on data and some layers. A real fault shows again in the loop."""
    try:
        with running(batch.episodes.support_x.device, batch.ways, batched=True):
            torch.func.vmap(task)(batch.episodes.select(slice(1)))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


@contextmanager
def running(device: torch.device, ways: int | None = None, batched: bool = False) -> Iterator[None]:
    """The surroundings of a task. Autocast is held back for networks, so updates and solvers stay exact."""
    reduced = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    with task_settings(TaskSettings(ways, batched, reduced)), torch.autocast(device.type, enabled=False):
        yield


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
        self.plan = plan
        self.weights = [weight for weight in learner.parameters() if weight.requires_grad]
        self._tensors = [*learner.parameters(), *learner.buffers()]
        self._compiled: dict[int, Callable[..., Sums]] = {}

    def __call__(self, batch: Batch) -> Sums:
        run = self._run_compiled if self.plan.compiled else self._run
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
        metrics, state = (
            {k: v.detach().sum(0) if loss.ndim else v.detach() for k, v in d.items()} for d in named
        )
        return list(gradients), metrics, state

    def _run_compiled(self, episodes: Episode, seed: int, batch: Batch) -> Sums:
        tasks, inputs = len(episodes.support_x), [*self._tensors, *(part.contiguous() for part in episodes)]
        if tasks not in self._compiled:
            self._compiled[tasks] = compile_function(
                lambda *x: self._run(Episode(*x[-4:]), seed, batch), inputs
            )
        return self._compiled[tasks](*inputs)


def add_values(total: dict[str, Tensor], more: dict[str, Tensor]) -> dict[str, Tensor]:
    """The sum of two dictionaries with the same keys. `total` may be empty."""
    return {name: total[name] + value for name, value in more.items()} if total else more


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, scale)


def with_gradient(value: Tensor, gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """`value` as a loss with these gradients, so that DDP, clipping and accumulation treat it as any other."""
    return _WithGradient.apply(value, gradients, *weights)
