"""Checking the whole meta-gradient against finite differences, so that a mistake in any hook shows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations

import torch
from torch import Tensor

from datamodules import Batch, Episode, InputError
from fewshot.adaptation.forward import swapped
from fewshot.adaptation.probing import abridged, on_either, probing
from fewshot.adaptation.task import running
from fewshot.interfaces.method import Method
from fewshot.recipes.ownership import is_stock

# Such small steps seldom cross a ReLU's kink, at which an inner gradient jumps.
_STEPS = 1e-6, 1e-7, 1e-8
_TOLERANCE = 1e-5


def check_meta_gradient(learner: Method, batch: Batch) -> None:
    """Raise `InputError` if autograd's gradient of a task's loss is not that loss's derivative.

    This package's own methods on its own networks are checked in its tests instead.
    """
    if is_stock(learner) or not learner.claims_exact_gradient():
        return
    device = batch.episodes.support_y.device
    whole = batch.episodes.select(0).to(device, torch.float64)
    with (
        probing(learner, 1, torch.float64),
        _making_float64(),
        torch.autocast(device.type, enabled=False),
        running(device, batch.ways, objective=batch.objective),
    ):
        try:
            error = on_either(lambda episode: _fault(learner, episode), abridged(whole, batch.ways), lambda: whole)
        except (RuntimeError, TypeError) as cause:  # A real error shows in the first step.
            reason = str(cause).partition("\n")[0]
            warnings.warn(
                f"The meta-gradient was not checked, as this learner fails in float64: {reason}", stacklevel=1
            )
            return
    if error:
        name = type(learner).__name__
        raise InputError(
            f"{name}'s meta-gradient is {error:.2%} from the finite difference of its loss. Look for a `detach`, "
            "or for a gradient taken without `create_graph=True`. If that is intended, set `exact_gradient = False` "
            f"in {name}."
        )


@contextmanager
def _making_float64() -> Iterator[None]:
    """Have the tensors that a hook makes be of the type of the weights."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _fault(learner: Method, episode: Episode) -> float:
    """The meta-gradient's error, unless the network or the loss has a gradient of the user's own choosing."""
    weights = [weight for weight in learner.parameters() if weight.requires_grad]

    def at_weights(function: Callable[[], Tensor]) -> Callable[..., Tensor]:
        def loss(*values: Tensor) -> Tensor:
            with probing(learner), swapped(learner, dict(zip(map(id, weights), values, strict=True))):
                return function()

        return loss

    if not (error := _gradient_error(at_weights(lambda: learner.meta_loss(episode).loss), weights)):
        return 0.0
    of_network = at_weights(lambda: learner.conditioned(episode.support_x).support_output.sin().sum())
    with torch.no_grad():
        predictions = learner.adapt(episode.support_x, episode.support_y)(episode.query_x)
    with suppress(RuntimeError, TypeError):  # A method may give its network other inputs than the task's.
        if _gradient_error(of_network, weights):
            return 0.0
    return 0.0 if _gradient_error(lambda x: learner.loss(x, episode.query_y), [predictions]) else error


def _gradient_error(loss: Callable[..., Tensor], point: Sequence[Tensor]) -> float:
    """Autograd's relative error along a random direction, or 0 if it is right or finite differences cannot tell."""
    point = [x.detach().requires_grad_() for x in point]
    value = loss(*point)
    gradients = (
        torch.autograd.grad(value, point, materialize_grads=True) if value.requires_grad else [0 * x for x in point]
    )
    # The part of a weight that gets no gradient, such as a padding row, stays where it is.
    direction = [torch.randn_like(g) * ((g != 0) | ~g.any()) for g in (g.to_dense() for g in gradients)]
    slope = sum((g.to_dense() * v).sum().item() for g, v in zip(gradients, direction, strict=True))
    size, differences = sum(g.to_dense().square().sum().item() for g in gradients) ** 0.5, []
    for step in _STEPS:
        up, down = (loss(*(x + sign * step * v for x, v in zip(point, direction, strict=True))) for sign in (1, -1))
        differences.append((up - down).item() / (2 * step))
        if abs(differences[-1] - slope) <= _TOLERANCE * size:
            return 0.0
    # Rounding differs from step to step. An error that two steps agree on is autograd's.
    for a, b in combinations(differences, 2):
        if abs(a - b) < abs(a - slope) / 100:
            return abs(a - slope) / max(size, abs(a))
    return 0.0
