"""Everything that fitting a `Classifier` settles, and how it does."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules import InputError
from datamodules.storage.copies import distinct
from fewshot.serving.copies import Ties, find_copies, may_coincide, vote_of_class
from fewshot.serving.encoders import Encoder
from fewshot.serving.head import Calibration
from fewshot.serving.held_out import HeldOut, familiarity, shuffled_within_classes
from fewshot.serving.inputs import Skip, name_of, read_in_chunks, require_finite
from fewshot.serving.tuning import TuningResult, tune

_MOST_EXAMINED, _TIES_LISTED = 2000, 10
_SAME_ROW, _CLOSE = 1e-5, 0.999


class Outcome(NamedTuple):
    """For each query: its logits, its familiarity, and whether it is one of the examples."""

    logits: Tensor
    familiarity: Tensor
    is_example: Tensor


@dataclass
class Fitted:
    """An encoder and a head, with the support set as they see it.

    Attributes:
        x: The examples' features.
        y: Their class numbers.
        names: Their paths or texts.
        held_out: The logits of examples that were left out.
        members: The familiarity of examples that were left out.
        may_coincide: Whether a separate observation could well equal each example.
        columns: How the command line read the support table.
    """

    encoder: Encoder
    head: Any
    x: Tensor
    y: Tensor
    names: list[str]
    held_out: HeldOut
    members: Tensor
    ties: Ties
    may_coincide: Tensor
    verdict: TuningResult | None = None
    columns: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._space = self.encoder.space(self.x, self.x)

    def logits(self, features: Tensor) -> Tensor:
        logits = self.head(features)
        return self.ties.shared(logits, self.encoder.space(features, self.x)) if len(self.ties.points) else logits

    def answer(self, features: Tensor) -> Outcome:
        space = self.encoder.space(features, self.x)
        familiar, is_example = familiarity(space, self._space), torch.zeros(len(space), dtype=torch.bool)
        close = space[(mask := familiar > _CLOSE).to(space.device)]
        rows = torch.cdist(close, self._space).argmin(1)
        # A row's numbers are exact, while a network's outputs vary a little with the batch.
        radius = _SAME_ROW if self.encoder.kind == "features" else max(_SAME_ROW, self.ties.radius.item())
        is_example[mask] = ((close - self._space[rows]).norm(dim=1) <= radius).cpu() & ~self.may_coincide[rows.cpu()]
        return Outcome(self.logits(features).cpu(), familiar, is_example)


def fit_support(
    encoder: Encoder,
    inputs: Sequence[Any],
    classes: NDArray[Any],
    numbers: NDArray[np.int64],
    called: Sequence[str] | None,
    skip: Skip | None,
    tuning_seed: int | None,
) -> Fitted:
    """Embed the examples, find their copies, and calibrate a head on those that are left out.

    Args:
        numbers: Each input's place in `classes`.
        called: Each input's name, if it is not its path, text or position.
        tuning_seed: With `None`, the backbone is not tuned.
    """
    encoder.measure(inputs, torch.from_numpy(numbers))
    positions, identities, items, parts = list[int](), list[object](), list[Any](), []
    for where, chunk in read_in_chunks(encoder, inputs, len(inputs), encoder.chunk, "Support", skip):
        positions += where
        identities += map(encoder.identity, chunk)
        items += [] if tuning_seed is None else chunk
        parts.append(encoder.embed(chunk))
    if lost := np.delete(classes, numbers[positions]).tolist():
        raise InputError(f"No example of the class {lost[0]!r} can be read.")
    names, labels = [called[i] if called else name_of(inputs[i], i) for i in positions], numbers[positions].tolist()
    x = require_finite(torch.cat(parts), names.__getitem__)
    coincide = may_coincide(np.asarray(inputs)) if encoder.kind == "features" else torch.zeros(len(x), dtype=torch.bool)
    keys = (None if free else key for free, *key in zip(coincide.tolist(), identities, labels, strict=True))
    kept = distinct((key and tuple(key) for key in keys), labels, names)
    x, y, names, coincide = x[kept], torch.tensor(labels)[kept].to(x.device), [names[i] for i in kept], coincide[kept]

    rows = torch.arange(len(y)) if len(y) <= _MOST_EXAMINED else shuffled_within_classes(y.cpu())
    rows = rows[:: 1 + (len(rows) - 1) // _MOST_EXAMINED] if len(rows) else torch.arange(_MOST_EXAMINED)
    every_copy = find_copies(space := encoder.space(x, x), y, rows)
    copies = every_copy.apart_from(coincide, rows)
    verdict, trial = None, None
    if tuning_seed is not None:
        items = [items[i] for i in kept]
        verdict, trial = tune(encoder, items, x, y, copies, tuning_seed)
    if trial:
        space = x = encoder.embed(items)
        head, held_out, members = encoder.head(x, y, Calibration(trial.weights)), trial.held_out, trial.familiarity
    else:
        head, rows = encoder.head(x, y, copies=copies), every_copy.examined
        rows = rows[y.bincount()[y[rows]].cpu() > 1]
        held_out = head.held_out
        members = familiarity(space[rows], space, rows, every_copy.groups)
    ties = Ties.find(space, y, every_copy)
    _name_ties(ties, space, names, coincide)
    if len(ties.points) and (free := coincide[held_out.rows]).any():  # Their equals stayed, and vote as for a query.
        rows, logits = held_out.rows[free], held_out.outputs
        own = torch.diag(vote_of_class(y.cpu()))[y.cpu()[rows]].to(logits)
        logits[free] = ties.shared(logits[free], space[rows].cpu(), own)
    return Fitted(encoder, head, x, y, names, held_out, members[members.isfinite()], ties, coincide, verdict)


def _name_ties(ties: Ties, space: Tensor, names: list[str], coincide: Tensor) -> None:
    """Warn of examples that look the same and have different labels, unless that is to be expected."""
    lines = []
    for point in ties.points[:_TIES_LISTED]:
        rows = ((space.cpu() - point).norm(dim=1) <= ties.radius).nonzero()[:, 0]
        if not coincide[rows].any():
            lines.append(" = ".join(f"{names[row]:.200}" for row in rows[:3].tolist()))
    if lines:
        heading = "These examples look the same and stand in two classes, which share the probability there:"
        warnings.warn("\n  ".join([heading, *lines]), stacklevel=1)
