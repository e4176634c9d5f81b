"""Recording a function's kernels once, so that a GPU runs them all from one launch."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten


def record(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """`function`, for inputs of these shapes, as a CUDA graph. It must reach every tensor through its arguments."""
    # A graph reads and writes fixed addresses, so it gets tensors of its own.
    own = [copy.deepcopy(x) if isinstance(x, nn.Parameter) else x.clone() for x in inputs]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            function(*own)  # Libraries load, and constants reach the device.
            with _never_waiting():
                function(*own)
            versions = [x._version for x in own]
            with _capturing(graph):
                outputs, structure = tree_flatten(function(*own))
    finally:
        torch.cuda.synchronize()
    written = [i for i, x in enumerate(own) if x._version != versions[i]]

    @torch.no_grad()
    def replay(*tensors: Tensor) -> Any:
        torch._foreach_copy_(own, tensors)
        graph.replay()
        for i in written:  # A layer may keep state in its buffers.
            tensors[i].copy_(own[i])
        return tree_unflatten(torch._foreach_mul(outputs, 1), structure)  # The next replay overwrites them.

    return replay


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Reading a value from the device would wreck a capture. This makes it an ordinary error beforehand."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It says that it may miss some, which the capture then finds.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """`torch.cuda.graph`, but a failure leaves the process able to go on without the graph."""
    torch.cuda.empty_cache()
    pool = torch.cuda.graph_pool_handle()
    # Other threads, such as NCCL's watchdog, go on using the device.
    graph.capture_begin(pool, "thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator and the random generator are both left waiting for a capture to end.
            with suppress(RuntimeError):
                end = getattr(torch._C, "_cuda_endAllocateToPool", None)  # Before torch 2.8, it had the longer name.
                (end or torch._C._cuda_endAllocateCurrentStreamToPool)(torch.cuda.current_device(), pool)  # type: ignore[attr-defined]
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                torch.zeros(1, device="cuda")
            raise
