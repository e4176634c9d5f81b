"""N-way K-shot episodes, and ordinary mini-batches, from labelled items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.sampling import nested
from datamodules.sampling.augment import Augment
from datamodules.sampling.episode import Episode, EpisodeSize
from datamodules.sampling.nested import Nested
from datamodules.sampling.randomness import Draws, global_seed
from datamodules.sampling.shapes import Shapes
from datamodules.sampling.tasks import Tasks
from datamodules.storage.digests import digest_of
from datamodules.storage.items import ArrayItems, Ids, Items, RowNumbers


@dataclass(eq=False)
class ClassTasks(Tasks):
    """Episodes over the classes of one split, with a fresh class-to-label map in each.

    Examples:
        >>> pairs = [(torch.rand(3), i % 20) for i in range(400)]
        >>> len(datamodules.FromDataset(pairs).tasks("train").classes)
        10

    Attributes:
        items: The inputs. They may include rows of other splits.
        classes: The rows of each class of this split, by name.
        digest: A digest of the items' contents.
        augment: Applied to every input drawn.
        variant: Whatever else changes the inputs that the same contents give, such as their scaling.
    """

    items: Items
    classes: dict[str, Ids]
    digest: str
    augment: Augment | None = None
    variant: str = ""

    complete = True

    @cached_property
    def _sizes(self) -> Ids:
        return np.array([len(rows) for rows in self.classes.values()], dtype=np.int64)

    @cached_property
    def _starts(self) -> Ids:
        return self._sizes.cumsum() - self._sizes

    @cached_property
    def _rows(self) -> Ids:
        return np.concatenate(list(self.classes.values()))

    @property
    def fingerprint(self) -> str:
        return digest_of((self.digest + self.variant).encode(), self._sizes.tobytes(), self._rows.tobytes())

    def check(self, size: EpisodeSize, split: str) -> None:
        option = "train_" if split == "train" else ""
        size.require_classes(len(self.classes), split, f"Lower --data.{option}ways.")
        name = min(self.classes, key=lambda name: len(self.classes[name]))
        if len(self.classes[name]) < size.shots + size.queries:
            raise InputError(
                f"Class {name!r} of the {split} split has {len(self.classes[name])} examples, but "
                f"{size.shots} shots and {size.queries} queries need {size.shots + size.queries}. "
                f"Lower --data.{option}shots or --data.{option}queries."
            )

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        assert size.ways is not None
        classes = draws.choose(size.ways, len(self.classes))
        members = draws.choose(size.shots + size.queries, self._sizes[classes])
        rows = self._rows[self._starts[classes][..., None] + members]
        support = self._shuffled(draws, rows[..., : size.shots])
        return Episode(*support, *self._shuffled(draws, rows[..., size.shots :]))

    @property
    def class_count(self) -> int:
        return len(self.classes)

    def draw_shaped(self, draws: Draws, size: EpisodeSize, shapes: Shapes) -> Episode:
        if type(self).draw is not ClassTasks.draw:
            return super().draw_shaped(draws, size, shapes)
        [classes] = draws.choose(shapes.ways(draws, len(self.classes)), len(self.classes))
        shots, queries = shapes.counts(draws, sizes := self._sizes[classes])
        # A smaller class has picks to spare, which are never used.
        place = np.arange((shots + queries).max())
        members = self._starts[classes, None] + draws.choose(len(place), sizes[None])[0]
        parts = []
        for taken in (place < shots[:, None], (place >= shots[:, None]) & (place < (shots + queries)[:, None])):
            order = draws.permutation(taken.sum())
            parts += [
                self._inputs(draws, self._rows[members[taken]][order]),
                torch.from_numpy(taken.nonzero()[0][order]),
            ]
        return Episode(*parts)

    def _shuffled(self, draws: Draws, rows: Ids) -> tuple[Nested, Tensor]:
        """Inputs and labels of (tasks, ways, examples) rows, in an order that says nothing of the label."""
        tasks, ways, examples = rows.shape
        order = draws.permutation(ways * examples)
        rows = rows.reshape(tasks, ways * examples)[np.arange(tasks)[:, None], order]
        return self._inputs(draws, rows), torch.from_numpy(order // max(examples, 1))

    def _inputs(self, draws: Draws, rows: Ids) -> Nested:
        if self.items.random:
            episodes = []
            for seed, episode_rows in zip(draws.uniform() * 2**53, rows, strict=True):
                with global_seed(int(seed)):
                    episodes.append(self.items.gather(episode_rows))
            return nested.stack(episodes)
        inputs = nested.each(lambda x: x.unflatten(0, rows.shape), self.items.gather(rows.ravel()))
        return self.augment(inputs, draws) if self.augment and rows.size else inputs

    def on(self, device: torch.device) -> "ClassTasks":
        return replace(self, items=self.items.on(device))

    def by_row(self) -> "tuple[ClassTasks, Items] | None":
        # A subclass may change the inputs as it draws them.
        if type(self) is not ClassTasks or self.augment or not isinstance(self.items, ArrayItems):
            return None
        return replace(self, items=RowNumbers(self.items)), self.items


class GroupTasks(ClassTasks):
    """Each "class" is all the examples of one task, and each item is a pair of an input and its target."""

    def check(self, size: EpisodeSize, split: str) -> None:
        if not self.classes:
            raise InputError(f"The {split} split has no tasks. Set --data.{split}_classes to 1 or more.")
        super().check(size._replace(ways=1), split)

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        support, _, queries, _ = super().draw(draws, size._replace(ways=1))
        return Episode(*self.pair(support), *self.pair(queries))

    def pair(self, items: Nested) -> tuple[Nested, Tensor]:
        return items


class MiniBatches(ClassTasks):
    """Supervised training: a "task" is the next `shots` items of a shuffled pass, with global labels.

    The items are the support set, and there are no queries.
    """

    def check(self, size: EpisodeSize, split: str) -> None:
        if size.shots > len(self._rows):
            raise InputError(
                f"The {split} split has {len(self._rows)} examples, fewer than one mini-batch of "
                f"{size.shots}. Lower --data.supervised_batch."
            )

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        passes, batches = np.divmod(draws.indices, len(self._rows) // size.shots)
        positions = np.stack(
            [
                _pass_order(draws.seed, int(number), len(self._rows))[start : start + size.shots]
                for number, start in zip(passes, batches * size.shots, strict=True)
            ]
        )
        inputs = self._inputs(draws, self._rows[positions])
        labels = torch.from_numpy(self._starts.searchsorted(positions, side="right") - 1)
        return Episode(inputs, labels, nested.take(inputs, np.s_[:, :0]), labels[:, :0])


@lru_cache(maxsize=2)
def _pass_order(seed: int, number: int, size: int) -> Ids:
    return Draws(seed, "pass", [number]).permutation(size)[0]


def rows_by_class(labels: Sequence[str]) -> dict[str, Ids]:
    """The row numbers of each distinct label, with the labels sorted."""
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: np.array(rows[label], dtype=np.int64) for label in sorted(rows)}
