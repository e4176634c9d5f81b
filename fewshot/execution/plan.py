"""How the tasks of a step should run, by their size. `choice.py` then checks that it changes no answer.

The proposal follows from the model, the shapes and the run's length, never from timings or from
what a cache holds, so the same command always rounds the same way.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from datamodules import Episode
from datamodules.sampling.nested import tensors

Mode = Literal["eager", "traced", "compiled"]

# A task's size is its inputs, at the activations that each one becomes, plus its weights.
_ACTIVATIONS_PER_INPUT = 32
_CHUNK_SIZE = {"cpu": 2**24, "cuda": 2**29}
# Beyond this size, grouped convolutions cost a CPU more than running tasks together saves.
_LARGEST_TASK_BATCHED_ON_CPU = 2**22

# A trace costs about as much as it saves in this many steps.
SHORTEST_TRACED_RUN = 100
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
    mode: Mode = "eager"
    device: str = "cpu"


def propose_chunk(episodes: Episode, weights: int, embedded: bool = False) -> int:
    """How many such tasks should run together, if each holds that many weights of its own."""
    device = episodes.support_y.device.type
    size = sum(part[0].numel() for part in tensors((episodes.support_x, episodes.query_x)))
    size = size if embedded else size * _ACTIVATIONS_PER_INPUT + weights
    size += episodes.support_y.shape[1] * episodes.query_y.shape[1]  # Attention holds a value for each pair.
    small = size <= (_LARGEST_TASK_BATCHED_ON_CPU if device == "cpu" else _CHUNK_SIZE["cpu"])
    return max(1, _CHUNK_SIZE.get(device, _CHUNK_SIZE["cpu"]) // size) if small else 1


def propose_mode(operations: Sequence[str], steps: float, small: bool) -> Mode:
    """Whether a run of `steps` repays tracing, or compiling, a task of these operations."""
    if len(operations) > _MOST_OPERATIONS_TRACED:
        return "eager"
    repays = len(operations) * (steps * _SAVED_PER_OPERATION - _COMPILE_PER_OPERATION) > _COMPILE_START
    # Compiled, a convolutional step is faster on some CPUs and much slower on others.
    convolves = any("convolution" in name for name in operations)
    return "compiled" if small and repays and not convolves else "traced"
