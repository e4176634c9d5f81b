"""Removing the idle work that autograd leaves in a trace. No value changes."""

from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten
_ALIASES = aten.alias.default, aten.detach.default
_IDLE_AT_ONE = aten.mul.Scalar, aten.mul.Tensor, aten.pow.Tensor_Scalar


def simplify(graph: Graph) -> None:
    """Drop products with one, sums with zero, repeats of an operation, and whatever is then unused."""
    written = {_storage(x) for node in graph.nodes if _writes(node) for x in _written_by(node)}
    seen: dict[tuple[Any, str], Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or any(_storage(x) in written for x in (node, *node.all_input_nodes)):
            continue
        same = _unchanged_input(node) or seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if same is not node and not node.is_impure() and not _is_random(node):
            node.replace_all_uses_with(same)
            graph.erase_node(node)
    graph.eliminate_dead_code()


def loosen_views(graph: Graph) -> None:
    """Let a view copy, unless its memory is written later. A compiler's layouts may allow no view."""
    written: set[Node] = set()
    for node in reversed(graph.nodes):
        if _writes(node):
            written |= set(map(_storage, _written_by(node)))
        elif node.target in (aten.view.default, aten._unsafe_view.default) and _storage(node) not in written:
            node.target = aten.reshape.default


def _unchanged_input(node: Node) -> Node | None:
    same = None
    if node.target in _ALIASES or (node.target in _IDLE_AT_ONE and node.args[1] == 1):
        same = node.args[0]
    elif node.target is aten.add.Tensor and not node.kwargs:
        same = next((x for x, other in (node.args, node.args[::-1]) if _is_zero(other)), None)
    # Later views were recorded for the result's layout.
    return same if isinstance(same, Node) and _layout(same) == _layout(node) else None


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_zero(x: Any) -> bool:
    return isinstance(x, Node) and x.target is aten.zeros_like.default


def _layout(node: Node) -> Any:
    value = node.meta["val"]
    return value.dtype, value.shape, value.stride()


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _written_by(node: Node) -> list[Node]:
    schema: Any = node.target._schema  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
    found: list[Node] = []
    torch.fx.map_arg([given.get(a.name) for a in schema.arguments if a.is_write], found.append)
    return found


def _storage(node: Node) -> Node:
    """The node that made the memory which this one's result may share."""
    while node.target is getitem or _writes(node) or _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_view(node: Node) -> bool:
    # The `unsafe` operations, such as a GRU's split, are views that their schemas do not declare.
    return isinstance(node.target, torch._ops.OpOverload) and (node.target.is_view or "unsafe" in node.target.name())
