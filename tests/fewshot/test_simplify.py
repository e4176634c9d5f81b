"""A simplified trace gives exactly what the function does."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fewshot.execution.simplify import simplify


def simplified(function, x):
    graph = make_fx(function)(x.clone())
    simplify(graph.graph)
    graph.recompile()
    return graph


def test_idle_and_repeated_operations_go():
    graph = simplified(lambda x: (x * 1).sin() * (torch.zeros_like(x) + x).sin(), torch.randn(3))
    assert [str(node.target) for node in graph.graph.nodes][1:-1] == ["aten.sin.default", "aten.mul.Tensor"]


def changed_copy(x):
    return (x * 1).add_(2) + x


def changed_twin(x):
    first, second = x.sin(), x.sin()
    first[0].zero_()
    return first + second


def read_around_a_change(x):
    y = x.sin()
    part = y.split(1)[0]
    before = y.cos()
    part.mul_(3)
    return before - y.cos()


@pytest.mark.parametrize(
    "function",
    [
        changed_copy,
        changed_twin,
        read_around_a_change,
        lambda x: (x + 1).unsafe_chunk(3)[0].mul_(2) + (x + 1).unsafe_chunk(3)[0].mul_(2),
        lambda x: torch.gru_cell(x, x.sin(), *[x.repeat(3, 1)] * 2) + torch.gru_cell(x, x, *[x.repeat(3, 1)] * 2),
        lambda x: torch.rand_like(x) - torch.rand_like(x),
        lambda x: x.long() * 1.0,
        lambda x: (x.long() + 2) + (x.long() + 2.0),
        lambda x: x[0] + torch.zeros_like(x),
        lambda x: torch.zeros_like(x).add(x, alpha=2),
        lambda x: (x[:, :2] * 1).view(-1),
    ],
)
def test_what_only_looks_idle_stays(function):
    x, results = torch.randn(3, 3), []
    for version in (simplified(function, x), function):
        torch.manual_seed(0)
        results.append(version(x.clone()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
