"""The bridge from learn2learn. It imports nothing of that library, and only calls the objects given."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import torch

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import Episode, EpisodeSize, Split
from datamodules.sampling.randomness import Draws, global_seed
from datamodules.sampling.tasks import Tasks
from datamodules.sources.from_dataset import DatasetItems, dataset_tasks, label_name
from datamodules.storage.digests import digest_of
from datamodules.storage.items import ArrayItems

# A task set is sampled until this many tasks in a row bring no new class.
_QUIET_TASKS = 200
_ITEMS_COMPARED_PER_CLASS = 2


@dataclass(eq=False)
class TasksetTasks(Tasks):
    """Tasks from a learn2learn task set, through its own transforms, each divided into support and queries."""

    taskset: Any

    complete = True

    def _task(self, seed: int) -> ClassTasks:
        with global_seed(seed):
            x, y = self.taskset.get_task(self.taskset.sample_task_description())
        x = x.float() if x.is_floating_point() else x
        return ClassTasks(ArrayItems(x), rows_by_class([label_name(label) for label in y]), "")

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self._task(0).items.gather(np.arange(2)).numpy().tobytes())

    def check(self, size: EpisodeSize, split: str) -> None:
        classes = self._task(0).classes
        fewest = min(map(len, classes.values()))
        if len(classes) < (size.ways or 1) or fewest < size.shots + size.queries:
            raise InputError(
                f"The {split} task set gives {len(classes)} classes of {fewest} examples, but episodes need "
                f"{size.ways} of {size.shots} + {size.queries}. Pass `ways`, `shots` and `queries` that fit."
            )

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        episodes = [self._task(seed).draw(Draws(seed, "partition", [0]), size) for seed in draws.seeds]
        return Episode(*map(torch.cat, zip(*episodes, strict=True)))


class FromLearn2Learn(EpisodicDataModule):
    """Three task sets or meta-data sets: `FromLearn2Learn(*tasksets, ways=5, shots=1, queries=1)`.

    Splits are refused if the classes that they really sample overlap. To split one meta-data set by
    class, use `FromDataset`.

    Examples:
        >>> data = datamodules.FromLearn2Learn(train, validation, test, ways=5, shots=1, queries=1)  # doctest: +SKIP

    Args:
        train: A `Taskset` (`TaskDataset`) or a `MetaDataset`.
        val: The same, for validation.
        test: The same, for testing.
        local_labels: Each split numbers its own classes from 0, so equal labels mean nothing. Only the
            examples are then compared.
        queries: Query examples of each class.
    """

    def __init__(
        self, train: Any, val: Any, test: Any, *, local_labels: bool = False, queries: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(queries=queries, **kwargs)
        self.sources = {"train": train, "val": val, "test": test}
        sampled = {split: _sampled_classes(source) for split, source in self.sources.items()}
        for (a, first), (b, second) in combinations(sampled.items(), 2):
            if not local_labels and (shared := first.keys() & second.keys()):
                raise InputError(
                    f"The {a} and {b} splits overlap: both sample {len(shared)} class(es), such as "
                    f"{min(shared)!r}. Make them disjoint or, if each numbers its own classes from 0, pass "
                    "local_labels=True."
                )
            if set().union(*first.values()) & set().union(*second.values()):
                raise InputError(f"The {a} and {b} splits overlap: they sample identical examples.")

    def load(self, split: Split) -> Tasks:
        source = self.sources[split]
        if hasattr(source, "sample_task_description"):
            return TasksetTasks(source)
        return dataset_tasks(DatasetItems(source), [source.indices_to_labels[i] for i in range(len(source))])


def _sampled_classes(source: Any) -> dict[str, set[str]]:
    """Digests of the first few examples of each class that the source yields."""
    dataset = source.dataset if hasattr(source, "sample_task_description") else source
    if not hasattr(dataset, "labels_to_indices"):
        raise InputError(f"Expected a learn2learn task set or MetaDataset, but got a {type(source).__name__}.")
    labels, quiet = set(dataset.labels) if dataset is source else set(), 0
    with global_seed(0):
        while dataset is not source and quiet < _QUIET_TASKS:
            found = {dataset.indices_to_labels[item.index] for item in source.sample_task_description()}
            quiet, labels = quiet + 1 if found <= labels else 0, labels | found
    items = DatasetItems(dataset)

    def digest(row: int) -> str:
        with global_seed(0):
            return digest_of(items.gather(np.array([row])).numpy().tobytes())

    rows = {label: dataset.labels_to_indices[label][:_ITEMS_COMPARED_PER_CLASS] for label in labels}
    return {label_name(label): set(map(digest, rows[label])) for label in labels}
