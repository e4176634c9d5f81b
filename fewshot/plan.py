"""How the tasks of a step run. It is decided here alone, and changes no answer beyond rounding.

The decision follows from the model, the shapes and the run's length, never from timings or from
what a cache holds, so the same command always rounds the same way.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from datamodules import Batch, Episode
from fewshot.task import running

# A task's size is its inputs, at the activations that each one becomes, plus its weights.
_ACTIVATIONS_PER_INPUT = 32
_CHUNK_SIZE = {"cpu": 2**24, "cuda": 2**29}
# Beyond this size, grouped convolutions cost a CPU more than running tasks together saves.
_LARGEST_TASK_BATCHED_ON_CPU = 2**22

# Under `vmap`, PyTorch's second derivative of these kernels is silently wrong: it takes the mean and
# variance for constants. They are what layer norm and instance norm run; batch norm is rewritten before.
_WRONG_WHEN_BATCHED = re.compile("native_layer_norm|(native|cudnn|miopen)_batch_norm")

# A trace costs about as much as it saves in this many steps.
_SHORTEST_TRACED_RUN = 100
# Rough costs and savings of compiling a trace, in seconds on two CPU cores.
_COMPILE_START, _COMPILE_PER_OPERATION = 20.0, 0.06
_SAVED_PER_OPERATION = 20e-6
# Recording takes memory and time for every operation, and compiling many more takes many minutes.
_MOST_OPERATIONS_TRACED = 2000


class Plan(NamedTuple):
    """How tasks run.

    Attributes:
        tasks_per_chunk: Up to this many run together under `vmap`. One at a time is a plain loop.
        mode: A `traced` step replays recorded operations, free of Python and autograd overhead.
            A `compiled` one also fuses them.
        device: The kind of device that it was chosen for.
    """

    tasks_per_chunk: int = 1
    mode: Literal["eager", "traced", "compiled"] = "eager"
    device: str = "cpu"


def choose_plan(
    learner: nn.Module,
    task: Callable[[Episode], Any],
    batch: Batch,
    steps: int = 0,
    tasks_per_chunk: int | None = None,
    compile: bool | None = None,
) -> Plan:
    """The plan for running `task` on `steps` batches like this one. The last two arguments override it."""
    device = batch.episodes.support_x.device.type
    size = batch.episodes.support_x[0].numel() + batch.episodes.query_x[0].numel()
    if not batch.embedded:
        size = size * _ACTIVATIONS_PER_INPUT + sum(weight.numel() for weight in learner.parameters())
    small = size <= (_LARGEST_TASK_BATCHED_ON_CPU if device == "cpu" else _CHUNK_SIZE["cpu"])
    chunk = tasks_per_chunk or (max(1, _CHUNK_SIZE.get(device, _CHUNK_SIZE["cpu"]) // size) if small else 1)
    may_trace = compile is None and device == "cpu" and steps >= _SHORTEST_TRACED_RUN and _is_static(learner)
    may_trace = may_trace and not getattr(learner, "recomputes", False)  # Recording would undo the saving.
    if chunk == 1 and not (compile or may_trace):
        return Plan(device=device)
    if (operations := _batched_operations(learner, task, batch)) is None:
        return Plan(device=device)
    if not may_trace or len(operations) > _MOST_OPERATIONS_TRACED:
        return Plan(chunk, "compiled" if compile else "eager", device)
    repays = len(operations) * (steps * _SAVED_PER_OPERATION - _COMPILE_PER_OPERATION) > _COMPILE_START
    # Compiled, a convolutional step is faster on some CPUs and much slower on others.
    convolves = any("convolution" in name for name in operations)
    return Plan(chunk, "compiled" if small and repays and not convolves else "traced")


def _is_static(learner: nn.Module) -> bool:
    """A trace freezes whatever Python decided, which is known to be safe only for our code and torch's."""
    return all(
        type(module).__module__.startswith(("fewshot.", "torch.nn."))
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        for module in learner.modules()
    )


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.operations.append(func.name())
        return func(*args, **(kwargs or {}))


def _batched_operations(learner: nn.Module, task: Callable[[Episode], Any], batch: Batch) -> list[str] | None:
    """The operations that the task runs under `vmap`, or `None` if it cannot.

    `vmap` refuses dropout, branches on data and some layers. A real fault shows again in the loop.
    """
    try:
        with running(batch.episodes.support_x.device, batch.ways, batched=True), _Recorder() as recorder:
            torch.func.vmap(task)(batch.episodes.select(slice(1)))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None
    twice = learner.second_order and torch.is_grad_enabled()
    if twice and any(map(_WRONG_WHEN_BATCHED.search, recorder.operations)):
        return None
    return recorder.operations
