"""Turning a function that takes gradients into one compiled forward graph."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.cache import cache_folder


def compile_function(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Trace `function`, with the backward passes inside it, and compile the trace for these shapes.

    `torch.compile` alone would drop the higher-order graph. After tracing there is none left to drop.
    Without a C++ compiler the trace runs as it is.
    """
    # Inductor's default cache is in the temporary folder, which cluster jobs do not keep.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    # These imports take seconds, which only compiled runs should pay.
    from torch._inductor import compile as inductor
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._pytree import tree_flatten, tree_unflatten

    structures = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        leaves, structure = tree_flatten(function(*tensors))
        structures.append(structure)
        return leaves

    graph = make_fx(flat)(*inputs)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    device = inputs[0].device.type
    run: Any = graph
    try:
        if device == "cpu":
            get_cpp_compiler()
        with torch.no_grad(), torch.autocast(device, enabled=False):
            options = {"triton.cudagraphs": device == "cuda"}
            run = inductor(graph, [x.detach() for x in inputs], options)
    except InvalidCxxCompiler:
        warnings.warn("No C++ compiler was found, so the traced step runs uncompiled.", stacklevel=2)

    def call(*tensors: Tensor) -> Any:
        with torch.no_grad(), torch.autocast(device, enabled=False):
            return tree_unflatten(run(*tensors), structures[0])

    return call
