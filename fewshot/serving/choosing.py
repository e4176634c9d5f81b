"""Choosing among encodings of one support set, by how well each labels the examples that are left out."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot.serving.copies import find_copies
from fewshot.serving.head import Head
from fewshot.serving.held_out import shuffled_within_classes

_MOST_EXAMPLES, _MOST_CLASSES = 400, 50
# By this many standard errors another encoding must lead. Taking any leader would flatter the reported accuracy.
_CLEAR_LEAD = 2.0


class Choice(NamedTuple):
    """The chosen encoding's name, and each one's held-out accuracy, if any example can be left out."""

    name: str
    accuracies: dict[str, float]


def trial_rows(y: Tensor) -> Tensor:
    """Enough examples to choose by, evenly from the classes that have several."""
    rows = shuffled_within_classes(y)
    rows = rows[torch.isin(y[rows], y[rows].unique()[:_MOST_CLASSES])]
    if len(classes := y[rows].unique()) < 2:
        return rows[:0]
    places = torch.arange(len(rows)) - torch.searchsorted(y[rows], y[rows])
    return rows[places < _MOST_EXAMPLES // len(classes)]


def choose(encodings: Mapping[str, Tensor], y: Tensor) -> Choice:
    """The first of the encodings of `trial_rows`, unless another has a clearly lower loss."""
    usual, y = next(iter(encodings)), y.unique(return_inverse=True)[1]
    copies = find_copies(encodings[usual], y, torch.arange(len(y)))
    losses, accuracies = {}, {}
    for name, x in encodings.items():
        rows, logits = Head(x, y.to(x.device), copies=copies).held_out
        if len(rows) < 2:
            return Choice(usual, {})
        losses[name] = F.cross_entropy(logits, y[rows], reduction="none")
        accuracies[name] = (logits.argmax(1) == y[rows]).double().mean().item()
    best = min(losses, key=lambda name: losses[name].mean().item())
    gains = losses[usual] - losses[best]
    return Choice(best if gains.mean() > _CLEAR_LEAD * gains.std() / len(gains) ** 0.5 else usual, accuracies)
