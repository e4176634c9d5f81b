"""Turning a function that takes gradients into one flat graph of operations."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from fewshot.simplify import loosen_views, simplify


def capture(function: Callable[..., Any], inputs: Sequence[Tensor], compile: bool) -> tuple[Callable[..., Any], bool]:
    """Trace `function`, with the backward passes inside it, for these shapes, and perhaps compile the trace.

    `torch.compile` alone would drop the higher-order graph. After tracing there is none left to drop.
    Returns the function to call, and whether it was compiled.
    """
    structures = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        leaves, structure = tree_flatten(function(*tensors))
        structures.append(structure)
        return leaves

    graph = make_fx(flat)(*inputs)
    simplify(graph.graph)
    graph.recompile()
    plain = partial(torch.autocast, inputs[0].device.type, enabled=False)
    with torch.no_grad(), plain():
        run = _compiled(graph, [x.detach() for x in inputs]) if compile else graph

    def call(*tensors: Tensor) -> Any:
        with torch.no_grad(), plain():
            outputs = run(*tensors)
        # The next replay of a CUDA graph overwrites its outputs.
        return tree_unflatten([x.clone() for x in outputs] if tensors[0].is_cuda else outputs, structures[0])

    return call, run is not graph


def _compiled(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    # These imports take seconds, which only compiled runs should pay.
    from torch._inductor import compile as inductor
    from torch._inductor.cpp_builder import get_cpp_compiler

    loose = copy.deepcopy(graph)
    loosen_views(loose.graph)
    loose.recompile()
    try:
        if not inputs[0].is_cuda:
            get_cpp_compiler()  # Inductor itself would notice only after most of its work.
        return inductor(loose, inputs, {"triton.cudagraphs": inputs[0].is_cuda})
    except Exception as error:  # Whatever stops the compiler, the trace is still right.
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"The step could not be compiled, so it runs as a trace. ({cause})", stacklevel=2)
        return graph
