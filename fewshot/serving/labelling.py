"""Answering a stream of queries, one record for each."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from datamodules import InputError
from fewshot.serving.classifier import Classifier
from fewshot.serving.files import Entry

SkipEntry = Callable[[Entry, InputError], None]


class Labelled(NamedTuple):
    """One answer. A rejected query has no `label`.

    Attributes:
        ranked: Two or more classes, with their probabilities.
        points: Where the queries of its batch lie, as familiarity is measured, and its own `place` among them.
    """

    entry: Entry
    label: str
    ranked: list[tuple[str, float]]
    familiarity: float
    is_example: bool
    points: Tensor | None
    place: int


def paired(
    answers: Callable[..., Iterator[Any]], entries: Iterator[Entry], count: int, skip: SkipEntry
) -> Iterator[tuple[list[Entry], Any]]:
    """Each batch of an estimator's `answers`, which starts with its positions, after the entries that it answers."""
    waiting: dict[int, Entry] = {}

    def inputs() -> Iterator[Any]:
        for position, entry in enumerate(entries):
            waiting[position] = entry
            yield entry.input

    for batch in answers(inputs(), count, lambda position, error: skip(waiting.pop(position), error)):
        yield list(map(waiting.pop, batch[0])), batch


def label_all(
    classifier: Classifier, entries: Iterator[Entry], count: int, top: int, skip: SkipEntry
) -> Iterator[Labelled]:
    classes = classifier.classes_.astype(str)
    for answered, answers in paired(classifier.answers, entries, count, skip):
        chances, order = torch.from_numpy(answers.probabilities).sort(dim=1, descending=True, stable=True)
        names, shares = classes[order[:, : max(2, top)].numpy()].tolist(), chances[:, : max(2, top)].numpy().round(7)
        rows = (
            answered,
            names,
            shares.tolist(),
            answers.familiarity.round(6).tolist(),
            answers.rejected,
            answers.is_example,
        )
        for place, (entry, ranked, share, familiarity, rejected, is_example) in enumerate(zip(*rows, strict=True)):
            pairs = list(zip(ranked, share, strict=True))
            yield Labelled(entry, "" if rejected else ranked[0], pairs, familiarity, is_example, answers.points, place)
