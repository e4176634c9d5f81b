"""Checking the plain loop's second-order term against finite differences, and naming the layer that breaks it.

Whatever a task differentiates twice is run again in float64. Along a random direction v, autograd's H·v must
equal (∇f(x + εv) − ∇f(x − εv)) / 2ε. Where even ∇f is not f's derivative, the user has chosen another gradient,
as with `detach` or a straight-through estimator. That is no fault, and only the parts inside can be judged.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import combinations
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from datamodules import Batch, Episode, InputError
from fewshot.adaptation.forward import swapped, within
from fewshot.adaptation.gradients import seeded
from fewshot.adaptation.normalisation import Measured
from fewshot.adaptation.probing import abridged, distance, jittered, on_either, probing
from fewshot.adaptation.task import Outcome, running
from fewshot.checks.calls import Call, Spy, plain

Verdict = Literal["right", "wrong", "missing", "unknown"]
Function = Callable[[list[Tensor]], list[Tensor]]

# A small step seldom crosses a ReLU's kink, and a large one outweighs any part that rounds to float32.
_STEPS = 1e-7, 1e-9, 1e-5, 1e-3, 3e-3
_TOLERANCE = 1e-4
_MISSING = re.compile("derivative for .* is not implemented|differentiate twice|double backward", re.IGNORECASE)
_ADVICE = "Replace it, or use a method that takes no gradient through a gradient, such as FOMAML, Reptile or ANIL."


def check_second_order(learner: nn.Module, meta_loss: Callable[[Episode], Outcome], batch: Batch) -> None:
    """Raise `InputError` if the meta-gradient would pass through a wrong or missing second derivative."""
    whole = batch.episodes.select(0)
    device = whole.support_y.device

    def watch(episode: Episode) -> list[Call]:
        spy = Spy(learner)
        with spy.watching(), running(device, batch.ways, objective=batch.objective):
            meta_loss(episode)
        return spy.twice_differentiated

    with probing(learner, 1), torch.autocast(device.type, enabled=False):
        calls = on_either(watch, abridged(whole, batch.ways), lambda: whole)
        if all(_verdict(call, device) == "right" for call in calls if call.outermost and _is_layer(call)):
            calls = [call for call in calls if call.outermost and not _is_layer(call)]
        for call in calls:
            if (verdict := _verdict(call, device)) == "missing":
                raise InputError(
                    f"The meta-gradient needs the second derivative of {call.name}, and it has none. {_ADVICE}"
                )
            if verdict == "wrong":
                raise InputError(
                    f"The second derivative of {call.name} differs from finite differences, so the meta-gradient "
                    f"would be wrong. {_ADVICE}"
                )


def _is_layer(call: Call) -> bool:
    return isinstance(call.function, nn.Module)


def _verdict(call: Call, device: torch.device) -> Verdict:
    # Over a large step, the kinks of a whole network could add up to what looks like a fault.
    single = not (isinstance(call.function, nn.Module) and any(call.function.children()))
    for dtype in (torch.float64, torch.float32)[: 1 + single]:
        try:
            with seeded(0, device):
                return _judge(*_as_function(call, device, dtype), _STEPS if single else _STEPS[:3])
        except Exception as error:  # Not everything can run apart from its task, or in float64.
            if _MISSING.search(str(error)):
                return "missing"
    return "unknown"


def _as_function(call: Call, device: torch.device, dtype: torch.dtype) -> tuple[Function, list[Tensor]]:
    """The call as a function of its differentiable inputs and weights, and a point near where it was made."""
    layer = call.function if isinstance(call.function, nn.Module) else nn.Identity()
    leaves, structure = tree_flatten(plain(call.arguments, dtype))
    weights, buffers = dict(layer.named_parameters()), list(layer.buffers())
    values = [*leaves, *plain([*weights.values(), *buffers], dtype)]
    varied = [i for i, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]

    def function(point: list[Tensor]) -> list[Tensor]:
        replaced = dict(zip(varied, point, strict=True))
        # Copies, since a call may write to its inputs or its buffers.
        given = [replaced.get(i, x).clone() if isinstance(x, Tensor) else x for i, x in enumerate(values)]
        args, kwargs = tree_unflatten(given[: len(leaves)], structure)
        named = dict(zip(weights, given[len(leaves) :], strict=False))
        copies = dict(zip(map(id, buffers), given[len(leaves) + len(weights) :], strict=True))
        bare = call.outermost and not _is_layer(call)  # Nothing is mended outside a network.
        with seeded(0, device), swapped(layer, copies), nullcontext() if bare else within(layer, Measured(), named):
            output = call.function(*args, **kwargs)
        return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]

    return function, [jittered(values[i].detach()) for i in varied]


def _judge(function: Function, point: list[Tensor], steps: Sequence[float]) -> Verdict:
    mixes: list[tuple[Tensor, Tensor]] = []

    def value_and_gradient(at: list[Tensor], twice: bool = False) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Of a random quadratic of the outputs, so that the gradient arriving from above varies too."""
        outputs = function([x.requires_grad_() for x in at])
        for y in outputs[len(mixes) :]:
            size = y.detach().abs().mean() + 1e-30
            mixes.append((torch.randn_like(y) / size, torch.randn_like(y) / size**2))
        value = torch.stack([((a + b * y) * y).double().sum() for (a, b), y in zip(mixes, outputs, strict=True)]).sum()
        return value.detach(), torch.autograd.grad(value, at, create_graph=twice, materialize_grads=True)

    _, gradient = value_and_gradient(point, twice=True)
    # Weights that get no gradient, such as a padding row, stay where they are.
    direction = [torch.randn_like(x) * x.detach().abs().mean() * (g != 0) for x, g in zip(point, gradient, strict=True)]
    terms = torch.cat([(g * v).flatten() for g, v in zip(gradient, direction, strict=True)])
    slope, scale = terms.sum(), terms.detach().norm()
    found = torch.autograd.grad(slope, point, materialize_grads=True) if slope.requires_grad else [0 * x for x in point]

    trials = []
    for step in steps:
        (up, above), (down, below) = (
            value_and_gradient([x.detach() + sign * step * v for x, v in zip(point, direction, strict=True)])
            for sign in (1, -1)
        )
        expected = [(a - b) / (2 * step) for a, b in zip(above, below, strict=True)]
        if (error := distance(found, expected)) < _TOLERANCE and any(x.any() for x in expected):
            return "right" if scale.isfinite() else "unknown"
        trials.append((((up - down) / (2 * step) - slope).div(scale).item(), error, expected))
    # Rounding differs from step to step. An error that two steps agree on is autograd's.
    pairs = list(combinations([trial for trial in trials if abs(trial[0]) < 0.01], 2))
    agreed = any(abs(a - b) < abs(a) * (0.1 if abs(a) > 1e-3 else 0.003) for (a, *_), (b, *_) in pairs)
    chosen = agreed and min(abs(trial[0]) for trial in trials) > 1e-7
    wrong = any(distance(a, b) < error / 10 for (_, error, a), (_, _, b) in pairs)
    return "wrong" if wrong and not chosen else "unknown"
