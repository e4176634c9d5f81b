"""Choosing the plan: what `plan.py` proposes, where it gives the plain loop's answer on real episodes.

A faster way that disagrees or fails is dropped. If the user asked for it, it is refused instead.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from datamodules import Batch, Episode, InputError
from datamodules.sampling import nested
from fewshot.adaptation.probing import distance, holds_batched_tensor, probing
from fewshot.adaptation.task import Outcome, running
from fewshot.execution.batching import MetaGradient, as_tensors, chunks, map_tasks
from fewshot.execution.plan import (
    MOST_GRAPHS,
    SHORTEST_TRACED_RUN,
    measure_chunk,
    propose_chunk,
    propose_mode,
)
from fewshot.interfaces.method import Method
from fewshot.interfaces.plan import Mode, Plan
from fewshot.recipes.ownership import has_hooks, untraceable_parts

_TOLERANCE = 3e-5
MetaLoss = Callable[[Episode], Outcome]
Run = Callable[[Batch, Plan], Any]


class PlanRequest(NamedTuple):
    """What the user asked for, and what the method says of itself.

    Attributes:
        tasks_per_chunk: `None` leaves it to the tasks' size.
        compile: `None` leaves it to the run's length.
        weight_copies: How many tasks' worth of weights one counts for in a chunk, as with a long inner loop.
        recomputes: Whether the method saves memory by recomputing, which a trace would undo.
    """

    tasks_per_chunk: int | None = None
    compile: bool | None = None
    weight_copies: int = 1
    recomputes: bool = False

    @classmethod
    def of(cls, learner: Method) -> "PlanRequest":
        holds = learner.footprint(training=True)
        return cls(learner.tasks_per_chunk, learner.compile_step, max(1, holds.inner_steps // 10), holds.recomputes)


def choose_step(
    learner: nn.Module,
    meta_loss: MetaLoss,
    batch: Batch,
    steps: float,
    request: PlanRequest,
    earlier: Plan | None = None,
    variety: float = 1,
) -> MetaGradient:
    """How to take `steps` training steps like this one, on episodes of `variety` shapes.

    A resumed run keeps its `earlier` plan, and its rounding.
    """
    device = batch.episodes.support_y.device.type
    proposed = propose_chunk(batch.episodes, request.weight_copies * _count_weights(learner))
    chunk = earlier.tasks_per_chunk if earlier else request.tasks_per_chunk
    if batch.total > 1:
        chunk = _chunk(learner, lambda b, p: MetaGradient(learner, meta_loss, p)(b), batch, chunk, proposed, request)
    chunk = chunk or 1
    if variety > 1:  # Each shape has a graph of its own, for each number of tasks that may happen to share it.
        graphs = variety * min(chunk, batch.total)
        if graphs > MOST_GRAPHS[device] and request.compile:
            raise InputError("These episodes have too many shapes to compile each. Leave `compile` unset.")
        steps = steps / graphs if graphs <= MOST_GRAPHS[device] else 0
    mode: Mode = "eager"
    if earlier or request.compile:
        mode = earlier.mode if earlier else "compiled"
    # A trace freezes whatever Python decided. No first step can show that the user's code never decides anew.
    elif request.compile is None and steps >= SHORTEST_TRACED_RUN and not untraceable_parts(learner):
        if device == "cuda":
            mode = "traced"
        elif device == "cpu" and not request.recomputes and (operations := _operations(learner, meta_loss, batch)):
            mode = propose_mode(operations, steps, small=proposed > 1)
    while mode != "eager":
        step = MetaGradient(learner, meta_loss, Plan(chunk, mode, device))
        if not (fault := _fault(_replay_error, step, meta_loss, batch)):
            return step
        if request.compile:
            raise InputError(f"This step cannot be compiled: {fault}. Leave `compile` unset, or set it to false.")
        if mode == "compiled":
            warnings.warn(f"The step could not be compiled, so it runs as a trace: {fault}.", stacklevel=1)
        mode = "traced" if mode == "compiled" else "eager"
    return MetaGradient(learner, meta_loss, Plan(chunk, mode, device))


def choose_map(
    learner: nn.Module, task: Callable[[Episode], Any], batch: Batch, request: PlanRequest, embedded: bool
) -> Plan:
    """How to run a task that gives tensors and needs no meta-gradient."""
    proposed = propose_chunk(batch.episodes, _count_weights(learner), embedded)
    chunk = _chunk(learner, lambda b, p: map_tasks(task, b, p), batch, request.tasks_per_chunk, proposed, request)
    return Plan(chunk, device=batch.episodes.support_y.device.type)


def _count_weights(learner: nn.Module) -> int:
    return sum(weight.numel() for weight in learner.parameters())


def _fault(measure: Callable[..., float], *arguments: Any) -> str | None:
    """Why a faster way is unfit, if it is."""
    try:
        error = measure(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # A fault of the task itself shows again in the plain loop.
        return str(failure).strip().partition("\n")[0].rstrip(".")[:200] or type(failure).__name__
    return None if error <= _TOLERANCE else f"its answer is {error:.2%} from the plain loop's"


def _chunk(learner: nn.Module, run: Run, batch: Batch, given: int | None, on_cpu: int, request: PlanRequest) -> int:
    """The `given` number of tasks at a time, or else the device's, if they can run together."""
    if not request.tasks_per_chunk and any(map(has_hooks, learner.modules())):
        return 1  # A hook may keep what it sees, anywhere.
    chunk, device = given or on_cpu, batch.episodes.support_y.device
    if not given and device.type == "cuda":
        with probing(learner):
            chunk = measure_chunk(lambda: run(_first_and_last(batch), Plan(1)), device)
    if chunk == 1 or not (fault := _fault(_batching_error, learner, run, batch)):
        return chunk
    if request.tasks_per_chunk:
        with probing(learner):
            run(_first_and_last(batch), Plan(1))  # The task's own error would be the better one to see.
        raise InputError(f"These tasks cannot run together: {fault}. Leave `tasks_per_chunk` unset, or set it to 1.")
    return 1


def _first_and_last(batch: Batch, dtype: torch.dtype | None = None) -> Batch:
    episodes = batch.episodes.select([0, -1])
    episodes = episodes.to(episodes.support_y.device, dtype) if dtype else episodes
    return Batch(episodes, range(2), [batch.seeds[0], batch.seeds[-1]], batch.ways, 2, batch.objective)


def _batching_error(learner: nn.Module, run: Run, batch: Batch) -> float:
    """The relative difference between batched and looped tasks. One that float32 could explain is judged in float64."""
    device = batch.episodes.support_y.device.type

    def error(dtype: torch.dtype | None) -> float:
        answers = []
        for plan in (Plan(2), Plan(1)):
            with probing(learner, 1, dtype), torch.autocast(device, enabled=False):
                answer = run(_first_and_last(batch, dtype), plan)
                if holds_batched_tensor(learner):
                    raise RuntimeError("a layer or a metric keeps a tensor from one call to the next")
                answers.append((answer, list(learner.buffers())))
        return _largest(*answers)

    if torch.is_autocast_enabled(device):  # Too coarse to compare in, but it must run.
        with probing(learner):
            run(_first_and_last(batch), Plan(2))
    if (found := error(None)) > _TOLERANCE:
        with suppress(RuntimeError):  # A network may insist on float32.
            return error(torch.float64)
    return found


def _largest(found: Any, expected: Any) -> float:
    """The largest relative difference among gradients, metrics, state and buffers, each on its own scale."""
    (a, a_buffers), (b, b_buffers) = found, expected
    groups = zip(a, b, strict=True) if isinstance(a, tuple) else [(a, b)]
    return max(distance(*group) for group in (*groups, (a_buffers, b_buffers)))


def _replay_error(step: MetaGradient, meta_loss: MetaLoss, batch: Batch) -> float:
    """A trace's relative error at other weights and examples than those that it was recorded on."""
    learner, (episodes, seed) = step.learner, next(chunks(batch, step.plan.tasks_per_chunk))
    eager = MetaGradient(learner, meta_loss, step.plan._replace(mode="eager"))
    others = nested.each(lambda x: x.roll((1, 1), (0, 1)).contiguous(), episodes)

    def answer(by: MetaGradient, jitter: int, nudge: float = 0.0) -> Any:
        with probing(learner, jitter):
            for weight in by.weights if nudge else ():
                weight.data.mul_(1 + nudge * torch.randn_like(weight))
            return by.chunk(others, seed, batch), list(learner.buffers())

    with probing(learner):
        step.chunk(episodes, seed, batch)
    least = math.inf
    for jitter in (1, 2, 3):
        expected = answer(eager, jitter)
        if (error := _largest(answer(step, jitter), expected)) <= _TOLERANCE:
            return error
        # Fused kernels round differently, so they may be as far off as a change in the weights' last bits is.
        device = episodes.support_y.device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else eager.weights[0].dtype
        if step.plan.mode == "compiled" and error < 4 * _largest(
            answer(eager, jitter, torch.finfo(precision).eps), expected
        ):
            return 0.0
        least = min(least, error)
    return least


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.operations.append(func.name())
        return func(*args, **(kwargs or {}))


def _operations(learner: nn.Module, meta_loss: MetaLoss, batch: Batch) -> list[str] | None:
    """The operations of one task, or `None` if they depend on the data or are random, which `vmap` refuses."""
    task = batch.episodes.select(slice(1))
    with suppress(RuntimeError), probing(learner), running(task.support_y.device, batch.ways, True, batch.objective):
        with _Recorder() as recorder:
            torch.func.vmap(lambda episode: as_tensors(meta_loss, episode))(task)
        return recorder.operations
    return None
