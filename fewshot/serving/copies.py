"""Finding the support examples that are copies or near-copies of each other, as the encoder sees them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Distances are relative to the root mean square distance between examples.
_EQUAL_WITHIN, _ALWAYS_NEAR = 0.003, 0.02
_MOST_NEAR_COPIES, _PAIRS_AT_ONCE = 32, 2**21
# Near-copies are this much closer than the next neighbour, or closer still where few dimensions make that common.
_GAP, _GAP_BY_CHANCE = 0.4, 0.02
_EXPECTED_TIES, _COLUMNS_COMPARED, _FEWEST_PASTED = 0.2, 200, 12


class Copies(NamedTuple):
    """Which examples stand or fall together.

    Attributes:
        examined: The rows whose copies were sought, one of each group. Only these can be left out.
        groups: For each example, a number that it shares with its copies and near-copies.
        equal_within: The distance under which two inputs are the same to the encoder.
    """

    examined: Tensor
    groups: Tensor
    equal_within: float

    def apart_from(self, free: Tensor, rows: Tensor) -> "Copies":
        """The same, but each example that is `free` stands alone. `rows` are those whose copies were sought."""
        groups = torch.where(free, len(free) + torch.arange(len(free)), self.groups)
        return Copies(one_of_each(rows, groups), groups, self.equal_within)


def equal_within(space: Tensor) -> float:
    return _EQUAL_WITHIN * (2 * space.var(0, correction=0).sum()).sqrt().item()


def find_copies(space: Tensor, y: Tensor, rows: Tensor) -> Copies:
    """Group each of `rows` with the examples that lie far closer to it than the rest of its class does."""
    space, y, equal = (space - space.mean(0)).float().cpu(), y.cpu(), equal_within(space)
    neighbours = min(len(y), _MOST_NEAR_COPIES + 2)
    gap, sizes = min(_GAP, _GAP_BY_CHANCE ** (1 / space.shape[1])), y.bincount()
    groups = torch.full_like(y, -1)
    for part in rows.split(max(1, _PAIRS_AT_ONCE // len(y))):
        distances = torch.cdist(space[part], space)
        distances[torch.arange(len(part)), part] = 0
        near, nearest = distances.topk(neighbours, largest=False)
        # A whole class that lies close together is only an easy one.
        leaves_one = (y[nearest] == y[part, None]).cumsum(1) < sizes[y[part], None]
        possible = leaves_one | (near < equal * _ALWAYS_NEAR / _EQUAL_WITHIN)
        radii = (near[:, :-1] * (possible[:, :-1] & (near[:, :-1] < gap * near[:, 1:]))).amax(1).clamp_min(equal)
        covered, first = (distances <= radii[:, None]).max(0)
        groups = torch.where((groups < 0) & covered, part[first], groups)
    groups = torch.where(groups < 0, len(y) + torch.arange(len(y)), groups)
    return Copies(one_of_each(rows, groups), groups, equal)


def one_of_each(rows: Tensor, groups: Tensor) -> Tensor:
    """The first of `rows` in each group, in their order."""
    return rows[np.sort(np.unique(groups[rows].numpy(), return_index=True)[1])]


def may_coincide(x: NDArray[np.float64]) -> Tensor:
    """Whether separate observations could well equal each row, as with a few categories or counts.

    That is so if a table of this length would be expected to have the row again, were its columns independent.
    """
    from scipy.stats import rankdata

    x = np.nan_to_num(x[:, :: 1 + x.shape[1] // _COLUMNS_COMPARED])
    distinct, place, counts = np.unique(x, axis=0, return_inverse=True, return_counts=True)
    if len(distinct) == 1:
        return torch.ones(len(x), dtype=torch.bool)
    steps = np.diff(np.sort(distinct, 0), axis=0)
    finest = np.where(steps > 0, steps, np.inf).min(0)
    on_grid = 1 / (1 + np.ptp(distinct, axis=0) / finest)  # The chance of a value that no other row has.
    shared = rankdata(distinct, "max", axis=0) - rankdata(distinct, "min", axis=0) + 1
    log_probs = np.log(np.where(shared > 1, shared / len(distinct), on_grid)).sum(1)
    expected = np.exp(log_probs) * len(x)
    # Where most rows come again and chance cannot explain it, the table was pasted twice.
    pasted = len(distinct) >= _FEWEST_PASTED and np.mean(counts > 1) > 0.4 + np.mean(-np.expm1(-expected))
    return torch.from_numpy((expected[place.ravel()] >= _EXPECTED_TIES) & (not pasted))


def vote_of_class(y: Tensor, classes: int) -> Tensor:
    """What one example of each class counts for, so that all classes count alike."""
    sizes = y.bincount(minlength=classes).double()
    return sizes[sizes > 0].mean() / sizes.clamp_min(1)


class Ties(NamedTuple):
    """The points at which examples of different classes are the same to the encoder.

    Attributes:
        points: Where they lie.
        votes: For each point, how many examples of each class lie there, with large classes counted down.
        radius: How near a query must be to count as the same too.
    """

    points: Tensor
    votes: Tensor
    radius: Tensor

    @classmethod
    def find(cls, space: Tensor, y: Tensor, copies: Copies, classes: int) -> "Ties":
        space, y = space.cpu(), y.cpu()
        rows = (copies.groups < len(y)).nonzero()[:, 0]
        rows = rows[(space[rows] - space[copies.groups[rows]]).norm(dim=1) <= copies.equal_within]
        leaders = copies.groups[rows]
        mixed = leaders[y[rows] != y[leaders]].unique()
        rows, leaders = rows[inside := torch.isin(leaders, mixed)], leaders[inside]
        votes = torch.zeros(len(mixed), classes, dtype=torch.float64)
        votes.index_put_(
            (torch.searchsorted(mixed, leaders), y[rows]), vote_of_class(y, classes)[y[rows]], accumulate=True
        )
        return cls(space[mixed], votes, torch.tensor(copies.equal_within))

    def shared(self, logits: Tensor, space: Tensor, own: Tensor | float = 0) -> Tensor:
        """Logits in which a query at one of the points has the labels there, with the head's as one more vote.

        Args:
            own: The votes of the queries themselves, if they are examples that are left out.
        """
        queries, points = space.double(), self.points.to(space.device, torch.float64)
        squares = queries.square().sum(1, keepdim=True) + points.square().sum(1) - 2 * queries @ points.T
        votes = (squares <= self.radius.item() ** 2).double() @ self.votes.to(space.device)
        votes = (votes.to(logits) - own).clamp_min(0)
        return torch.where(
            votes.sum(1, keepdim=True) > 1e-4, (votes + logits.softmax(1)).clamp_min(1e-30).log(), logits
        )
