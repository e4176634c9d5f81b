"""Turning a function that takes gradients into one flat graph of operations."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from fewshot.execution.simplify import loosen_views, simplify


def capture(function: Callable[..., Any], inputs: Sequence[Tensor], compile: bool) -> Callable[..., Any]:
    """Trace `function`, with the backward passes inside it, for these shapes, and perhaps compile the trace.

    `torch.compile` alone would drop the higher-order graph. After tracing there is none left to drop.
    """
    structures = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        leaves, structure = tree_flatten(function(*tensors))
        structures.append(structure)
        return leaves

    buffers = [x for x in inputs if not x.requires_grad]
    versions, values = [x._version for x in buffers], [x.clone() for x in buffers]
    graph = make_fx(flat)(*inputs)
    for x, version, value in zip(buffers, versions, values, strict=True):
        if x._version != version:  # Tracing is a real pass, and a layer may write to its own buffers.
            x.copy_(value)
    simplify(graph.graph)
    graph.recompile()
    plain = partial(torch.autocast, inputs[0].device.type, enabled=False)
    with torch.no_grad(), plain():
        run = _compiled(graph, [x.detach() for x in inputs]) if compile else graph

    def call(*tensors: Tensor) -> Any:
        with torch.no_grad(), plain():
            return tree_unflatten(run(*tensors), structures[0])

    return call


def _compiled(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    # These imports take seconds, which only compiled runs should pay.
    from torch._inductor import compile as inductor
    from torch._inductor.cpp_builder import get_cpp_compiler

    loose = copy.deepcopy(graph)
    loosen_views(loose.graph)
    loose.recompile()
    if not inputs[0].is_cuda:
        get_cpp_compiler()  # Inductor itself would notice only after most of its work.
    # Its own generator would give dropout other masks than the episode's.
    return inductor(loose, inputs, {"fallback_random": True})
