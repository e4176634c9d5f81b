"""What the code of one task can ask about it, and what it hands back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Normal

from datamodules import InputError
from datamodules.sampling.nested import Nested, tensors
from fewshot.adaptation.precision import exact_kernels

T = TypeVar("T")
Predictor = Callable[[Nested], Tensor]
"""What `adapt` returns: a function from (queries, …) inputs to their (queries, …) logits or values."""
Predictive = Callable[[Nested], Normal]
Weights = dict[str, Tensor]


class Outcome(NamedTuple):
    """What one training task gives the outer loop.

    Examples:
        >>> outcome = fewshot.MAML(fewshot.MLP(1, 1)).meta_loss(datamodules.Sinusoid().episode("train", 0))
        >>> outcome.loss.requires_grad, list(outcome.metrics)
        (True, ['loss'])

    Attributes:
        loss: The scalar whose gradient, averaged over tasks, updates the learner.
        metrics: Scalars to average and log under `train/`.
        state: New values for the learner's buffers, by name. Every task of a step starts from the
            same buffers, and the mean of what they return is stored.
    """

    loss: Tensor
    metrics: Mapping[str, Tensor] = MappingProxyType({})
    state: Mapping[str, Tensor] = MappingProxyType({})


class TaskSettings(NamedTuple):
    """Constants that a task cannot read from its tensors while it is batched with others.

    Attributes:
        ways: The number of classes, if known.
        batched: Whether the task runs under `torch.func.vmap`.
        autocast: The reduced precision that networks run in. All else keeps the weights' precision.
        objective: What the source takes its tasks to be, or `None` in a direct call of `adapt`.
    """

    ways: int | None = None
    batched: bool = False
    autocast: torch.dtype | None = None
    objective: str | None = None


_settings = ContextVar("task_settings", default=TaskSettings())  # noqa: B039
current_settings = _settings.get


@contextmanager
def task_settings(settings: TaskSettings) -> Iterator[None]:
    token = _settings.set(settings)
    try:
        yield
    finally:
        _settings.reset(token)


@contextmanager
def running(
    device: torch.device, ways: int | None = None, batched: bool = False, objective: str | None = None
) -> Iterator[None]:
    """The surroundings of a task. Autocast is held back for networks, so updates and solvers stay exact."""
    reduced = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    settings = TaskSettings(ways, batched, reduced, objective)
    with task_settings(settings), torch.autocast(device.type, enabled=False), exact_kernels(device):
        yield


def check_support(support_x: Nested, support_y: Tensor | None, may_be_empty: bool = False) -> None:
    """Refuse a support set whose parts are not tensors of one length."""
    parts = tensors(support_x) + ([] if support_y is None else [support_y])
    if not tensors(support_x) or not all(isinstance(part, Tensor) for part in parts):
        raise InputError("The support targets must be a torch tensor, and the inputs one, or a dict or tuple of them.")
    lengths = {len(part) if part.ndim else None for part in parts}
    if len(lengths) > 1 or None in lengths or (0 in lengths and not may_be_empty):
        raise InputError(
            "The support set needs one or more inputs, and a target for each, but their shapes are "
            f"{' and '.join(str(tuple(part.shape)) for part in parts)}."
        )


def count_ways(support_y: Tensor) -> int:
    """The number of classes that the support labels span. Unlike `max()`, it works in a batched task.

    Examples:
        >>> fewshot.count_ways(torch.tensor([2, 0, 1, 0]))
        3

    Args:
        support_y: (examples,) labels from 0 to ways − 1.
    """
    if ways := current_settings().ways:
        return ways
    present = support_y.unique().tolist()
    if support_y.is_floating_point() or support_y.ndim != 1 or not present or present != [*range(len(present))]:
        raise InputError(
            "Support labels must be a vector of integers from 0 to ways - 1, with an example of each. "
            f"These have type {support_y.dtype}, shape {tuple(support_y.shape)} and values {present[:10]}."
        )
    return len(present)


def check_ways(method: str, outputs: int, ways: int) -> None:
    """Refuse a task whose classes do not match a fixed head."""
    if outputs != ways:
        raise InputError(
            f"{method}'s head has {outputs} outputs, so it cannot learn {ways}-way tasks. Use {outputs} "
            f"classes, or train it with --data.ways {ways} or, if it takes steps, with --model.any_ways true. A "
            "method with no head, such as ProtoNet, takes any."
        )


def one_hot(support_y: Tensor, dtype: torch.dtype) -> Tensor:
    """Support labels as an (examples, ways) matrix.

    Examples:
        >>> fewshot.one_hot(torch.tensor([1, 0]), torch.float32).tolist()
        [[0.0, 1.0], [1.0, 0.0]]

    Args:
        support_y: (examples,) labels from 0 to ways − 1.
        dtype: The matrix's type.
    """
    return (support_y[:, None] == torch.arange(count_ways(support_y), device=support_y.device)).to(dtype)


def class_means(features: Tensor, support_y: Tensor) -> Tensor:
    """The (ways, features) mean of each class's rows. Classes may differ in size.

    Examples:
        >>> fewshot.class_means(torch.tensor([[1.0], [3.0], [8.0]]), torch.tensor([0, 0, 1])).tolist()
        [[2.0], [8.0]]

    Args:
        features: (examples, features).
        support_y: (examples,) labels from 0 to ways − 1.
    """
    members = one_hot(support_y, features.dtype)
    return (members / members.sum(0)).T @ features


def squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """‖query − point‖² for every pair, without forming the differences.

    Examples:
        >>> fewshot.squared_distances(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]])).tolist()
        [[25.0]]

    Args:
        queries: (queries, features).
        points: (points, features).
    """
    centre = points.mean(0).detach() if len(points) else 0  # This keeps the expansion accurate far from the origin.
    queries, points = queries - centre, points - centre
    return queries.square().sum(1, keepdim=True) - 2 * queries @ points.T + points.square().sum(1)


def cosines(queries: Tensor, points: Tensor) -> Tensor:
    """The cosine of every pair.

    Examples:
        >>> fewshot.cosines(torch.rand(10, 4), torch.rand(5, 4)).shape
        torch.Size([10, 5])

    Args:
        queries: (queries, features).
        points: (points, features).
    """
    return F.normalize(queries, dim=1) @ F.normalize(points, dim=1).T


@contextmanager
def no_graph() -> Iterator[None]:
    """Record no graph, and leave Lightning's inference mode, within which no inner gradient could be taken."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def last(items: Iterable[T]) -> T:
    """The final item, keeping none of the others."""
    return deque(items, maxlen=1)[0]
