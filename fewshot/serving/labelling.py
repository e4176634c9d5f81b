"""Answering a stream of queries, one record for each."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from datamodules import InputError
from fewshot.serving.classifier import Classifier
from fewshot.serving.files import Entry


class Labelled(NamedTuple):
    """One answer. `ranked` has two or more classes with their probabilities. A rejected query has no `label`."""

    entry: Entry
    label: str
    ranked: list[tuple[str, float]]
    familiarity: float
    is_example: bool


def label_all(
    classifier: Classifier, entries: Iterator[Entry], count: int, top: int, skip: Callable[[Entry, InputError], None]
) -> Iterator[Labelled]:
    waiting: dict[int, Entry] = {}
    classes = classifier.classes_.astype(str)

    def inputs() -> Iterator[Any]:
        for position, entry in enumerate(entries):
            waiting[position] = entry
            yield entry.input

    for answers in classifier.answers(inputs(), count, lambda position, error: skip(waiting.pop(position), error)):
        chances, order = torch.from_numpy(answers.probabilities).sort(dim=1, descending=True, stable=True)
        names, shares = classes[order[:, : max(2, top)].numpy()].tolist(), chances[:, : max(2, top)].numpy().round(7)
        rows = answers.positions, names, shares.tolist(), answers.familiarity.round(6).tolist(), answers.rejected
        for position, ranked, share, familiarity, rejected, is_example in zip(*rows, answers.is_example, strict=True):
            label = "" if rejected else ranked[0]
            yield Labelled(waiting.pop(position), label, list(zip(ranked, share, strict=True)), familiarity, is_example)
