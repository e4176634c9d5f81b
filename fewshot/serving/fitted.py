"""Everything that fitting a `Classifier` or a `Regressor` settles, and how it does."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.storage.copies import distinct
from fewshot.serving.copies import Copies, Ties, find_copies, may_coincide, vote_of_class
from fewshot.serving.encoders import Encoder
from fewshot.serving.head import Calibration
from fewshot.serving.held_out import HeldOut, familiarity, shuffled_within_classes
from fewshot.serving.inputs import Skip, name_of, read_in_chunks, require_finite
from fewshot.serving.kernel_head import KernelHead
from fewshot.serving.names import NamedHead, worth_using
from fewshot.serving.tags import TagHead
from fewshot.serving.tuning import TuningResult, tune

_MOST_EXAMINED, _TIES_LISTED = 2000, 10
_SAME_ROW, _CLOSE = 1e-5, 0.999


class Outcome(NamedTuple):
    """For each query: its logits, its familiarity, whether it is an example, and where it lies as that is measured."""

    logits: Tensor
    familiarity: Tensor
    is_example: Tensor
    points: Tensor


class Support(NamedTuple):
    """The examples that can be read, with copies counted once.

    Attributes:
        rows: Their positions among the inputs.
        x: Their features.
        names: Their paths or texts.
        may_coincide: Whether a separate observation could well equal each.
        items: What the encoder read, if that was kept.
    """

    rows: list[int]
    x: Tensor
    names: list[str]
    may_coincide: Tensor
    items: list[Any]


def embed_support(
    encoder: Encoder,
    inputs: Sequence[Any],
    answers: Sequence[object],
    called: Sequence[str] | None,
    skip: Skip | None,
    keep_items: bool = False,
) -> Support:
    """`called` has each input's name, if that is not its path, text or position."""
    positions, identities, items, parts = list[int](), list[object](), list[Any](), []
    for where, chunk in read_in_chunks(encoder, inputs, len(inputs), encoder.chunk, "Support", skip):
        positions += where
        identities += map(encoder.identity, chunk)
        items += chunk if keep_items else []
        parts.append(encoder.embed(chunk))
    if not parts:
        return Support([], torch.empty(0, 0), [], torch.zeros(0, dtype=torch.bool), [])
    names, answers = (
        [called[i] if called else name_of(inputs[i], i) for i in positions],
        [answers[i] for i in positions],
    )
    x = require_finite(torch.cat(parts), names.__getitem__)
    coincide = may_coincide(np.asarray(inputs)) if encoder.kind == "features" else torch.zeros(len(x), dtype=torch.bool)
    keys = (None if free else key for free, *key in zip(coincide.tolist(), identities, answers, strict=True))
    kept = distinct((key and tuple(key) for key in keys), answers, names)
    items = [items[i] for i in kept] if keep_items else []
    return Support([positions[i] for i in kept], x[kept], [names[i] for i in kept], coincide[kept], items)


@dataclass
class FittedValues:
    """An encoder, and a head that gives numbers: for `y` of one dimension a regression's, and else each tag's logit.

    Attributes:
        name_vectors: The tags' names, as the encoder sees them.
        settings: Those of the regression's kernel.
        columns: How the command line read the support table.
    """

    encoder: Encoder
    x: Tensor
    y: Tensor
    names: list[str]
    name_vectors: Tensor | None = None
    settings: Tensor | None = None
    columns: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.y = self.y.to(self.x.device)
        #: As in `Fitted`.
        self.chosen = torch.zeros(len(self.y), dtype=torch.bool)
        self.head: Any
        if self.y.ndim == 1:
            self.estimator, self.head = "Regressor", KernelHead(self.x, self.y, self.encoder.has_columns, self.settings)
            self.settings = self.head.settings
        else:
            self.estimator, self.head = "Classifier", TagHead(self.x, self.y, self.name_vectors)

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def familiarity(self, features: Tensor) -> Tensor:
        return familiarity(features, self.x)

    def answer(self, features: Tensor) -> Outcome:
        familiar = self.familiarity(features).cpu()
        return Outcome(self.head(features).cpu(), familiar, familiar > 1 - _SAME_ROW, features)

    def remarks(self) -> list[str]:
        return []


@dataclass
class Fitted:
    """An encoder and a head that chooses one class, with the support set as they see it.

    Attributes:
        x: The examples' features.
        y: Their class numbers. A class that is known by its name may have no example.
        names: Their paths or texts.
        held_out: The logits of examples that were left out.
        members: The familiarity of examples that were left out.
        may_coincide: Whether a separate observation could well equal each example.
        name_vectors: The classes' names as the encoder sees them, if it can. The head may not be using them.
        chosen: Whether `suggest` chose each example for what it is, which makes it no fair test of the accuracy.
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
    name_vectors: Tensor | None
    chosen: Tensor
    verdict: TuningResult | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    estimator = "Classifier"

    def __post_init__(self) -> None:
        self._space = self._known = self.encoder.space(self.x, self.x)
        if self.name_vectors is not None:
            unseen = self.y.bincount(minlength=len(self.name_vectors)) == 0
            self._known = torch.cat([self._space, self.name_vectors[unseen]])

    def logits(self, features: Tensor) -> Tensor:
        logits = self.head(features)
        return self.ties.shared(logits, self.encoder.space(features, self.x)) if len(self.ties.points) else logits

    def familiarity(self, points: Tensor) -> Tensor:
        """From points in the encoder's `space` to the nearest example or, for a class that has none, its name."""
        return familiarity(points, self._known)

    def answer(self, features: Tensor) -> Outcome:
        points = self.encoder.space(features, self.x)
        familiar, is_example = self.familiarity(points).cpu(), torch.zeros(len(features), dtype=torch.bool)
        if (mask := familiar > _CLOSE).any() and len(self.y):
            close = points[mask.to(features.device)]
            rows = torch.cdist(close, self._space).argmin(1)
            # A row's numbers are exact, while a network's outputs vary a little with the batch.
            radius = _SAME_ROW if self.encoder.kind == "features" else max(_SAME_ROW, self.ties.radius.item())
            is_example[mask] = ((close - self._space[rows]).norm(dim=1) <= radius).cpu() & ~self.may_coincide[
                rows.cpu()
            ]
        return Outcome(self.logits(features).cpu(), familiar, is_example, points)

    def not_among(self, features: Tensor) -> list[int]:
        """The examples that are not these inputs again. Rows that may be equal by chance are taken to be others."""
        points = self.encoder.space(features, self.x)
        radius = _SAME_ROW if self.encoder.kind == "features" else max(_SAME_ROW, self.ties.radius.item())
        parts = (torch.cdist(part.double(), points.double()).amin(1) for part in self._space.split(_MOST_EXAMINED))
        return ((torch.cat(list(parts)).cpu() > radius) | self.may_coincide).nonzero()[:, 0].tolist()

    def remarks(self) -> list[str]:
        remarks = [str(self.verdict)] if self.verdict else []
        if isinstance(self.head, NamedHead):
            unseen = len(self.head.names) - len(self.y.unique())
            remarks.append(
                "The classes' names count as evidence" + (f". Classes with no example: {unseen:,}." if unseen else ".")
            )
        elif self.name_vectors is not None:
            remarks.append("The examples do not bear the classes' names out, so the names are not used.")
        return remarks


def fit_classes(
    encoder: Encoder, support: Support, y: Tensor, chosen: Tensor, name_vectors: Tensor | None, tuning_seed: int | None
) -> Fitted:
    """Find the examples' copies, and calibrate a head on those that are left out.

    Args:
        tuning_seed: With `None`, the backbone is not tuned. A tuned one has no use for names.
    """
    x, y, names, coincide = support.x, y.to(support.x.device), support.names, support.may_coincide
    if name_vectors is not None and len(y) < 2:
        x, y = (x, y.to(name_vectors.device)) if len(y) else (name_vectors[:0], y.to(name_vectors.device))
        head: Any = NamedHead(x, y, name_vectors, encoder.kind, copies=Copies(y[:0], torch.arange(len(y)), 0))
        no_ties, nothing = Ties(torch.empty(0), torch.empty(0), torch.tensor(0.0)), torch.empty(0)
        return Fitted(encoder, head, x, y, names, head.held_out, nothing, no_ties, coincide, name_vectors, chosen)
    rows = torch.arange(len(y)) if len(y) <= _MOST_EXAMINED else shuffled_within_classes(y.cpu())
    rows = rows[:: 1 + (len(rows) - 1) // _MOST_EXAMINED] if len(rows) else torch.arange(_MOST_EXAMINED)
    every_copy = find_copies(space := encoder.space(x, x), y, rows)
    copies = every_copy.apart_from(coincide, rows)
    verdict, trial = (None, None) if tuning_seed is None else tune(encoder, support.items, x, y, copies, tuning_seed)

    if trial:
        space = x = encoder.embed(support.items)
        head, held_out, members = encoder.head(x, y, Calibration(trial.weights)), trial.held_out, trial.familiarity
        name_vectors = None
    else:
        if name_vectors is not None and worth_using(name_vectors, x, y):
            head = NamedHead(x, y, name_vectors, encoder.kind, copies=copies)
        else:
            head = encoder.head(x, y, copies=copies)
        held_out, rows = head.held_out, every_copy.examined
        rows = rows[y.bincount()[y[rows]].cpu() > 1]
        members = familiarity(space[rows], space, rows, every_copy.groups).cpu()
    classes = int(y.max()) + 1 if name_vectors is None else len(name_vectors)
    ties = Ties.find(space, y, every_copy, classes)
    _name_ties(ties, space, names, coincide)
    if len(ties.points) and (free := coincide[held_out.rows]).any():  # Their equals stayed, and vote as for a query.
        rows, logits = held_out.rows[free], held_out.outputs
        own = torch.diag(vote_of_class(y.cpu(), classes))[y.cpu()[rows]].to(logits)
        logits[free] = ties.shared(logits[free], space[rows].cpu(), own)
    members = members[members.isfinite()]
    return Fitted(encoder, head, x, y, names, held_out, members, ties, coincide, name_vectors, chosen, verdict)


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
