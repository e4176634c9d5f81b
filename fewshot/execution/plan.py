"""How the tasks of a step should run, by their size. `choice.py` then checks that it changes no answer.

The proposal follows from the model, the shapes and the run's length, never from timings or from
what a cache holds, so the same command always rounds the same way.
"""

import math
from collections.abc import Callable, Sequence

import torch

from datamodules import Episode
from datamodules.sampling.nested import tensors
from fewshot.interfaces.plan import Mode

# A task's size is its inputs, at the activations that each one becomes, plus its weights.
_ACTIVATIONS_PER_INPUT = 32
_CHUNK_SIZE = 2**24
# Beyond this size, grouped convolutions cost a CPU more than running tasks together saves.
_LARGEST_TASK_BATCHED = 2_500_000
# A chunk's share of a GPU. The data, the checks and the graph's own pool need the rest.
_SHARE_OF_GPU = 1 / 4

# A trace costs about as much as it saves in this many steps.
SHORTEST_TRACED_RUN = 100
# Graphs for episodes of varying shape. On a GPU, each would hold its own activations for good.
MOST_GRAPHS = {"cpu": 64, "cuda": 1}
# Rough costs and savings of compiling a trace, in seconds on two CPU cores.
_COMPILE_START, _COMPILE_PER_OPERATION = 20.0, 0.06
_SAVED_PER_OPERATION = 20e-6
# Recording takes memory and time for every operation, and compiling many more takes many minutes.
_MOST_OPERATIONS_TRACED = 2000


def propose_chunk(episodes: Episode, weights: int, embedded: bool = False) -> int:
    """How many such tasks should run together on a CPU, if each holds that many weights of its own."""
    size = sum(part[0].numel() for part in tensors((episodes.support_x, episodes.query_x)))
    size = size if embedded else size * _ACTIVATIONS_PER_INPUT + weights
    size += episodes.support_y.shape[1] * episodes.query_y.shape[1]  # Attention holds a value for each pair.
    return _CHUNK_SIZE // size if size <= _LARGEST_TASK_BATCHED else 1


def measure_chunk(run_one_task: Callable[[], object], device: torch.device) -> int:
    """How many tasks fit a GPU together. It is a power of two, which a few bytes more or less seldom change."""
    run_one_task()  # Libraries take their workspaces.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run_one_task()
    needed = max(1, torch.cuda.max_memory_allocated(device) - before)
    fitting = _SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory / needed
    return 2 ** max(0, int(math.log2(fitting)))


def propose_mode(operations: Sequence[str], steps: float, small: bool) -> Mode:
    """Whether a run of `steps` repays tracing, or compiling, a task of these operations."""
    if len(operations) > _MOST_OPERATIONS_TRACED:
        return "eager"
    repays = len(operations) * (steps * _SAVED_PER_OPERATION - _COMPILE_PER_OPERATION) > _COMPILE_START
    # Compiled, a convolutional step is faster on some CPUs and much slower on others.
    convolves = any("convolution" in name for name in operations)
    return "compiled" if small and repays and not convolves else "traced"
