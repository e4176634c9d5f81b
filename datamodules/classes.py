"""N-way K-shot episodes, and ordinary mini-batches, from labelled items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from datamodules.augment import Augment
from datamodules.episode import Episode, EpisodeSize
from datamodules.errors import InputError
from datamodules.items import EmbeddedItems, Ids, Items
from datamodules.randomness import Draws
from datamodules.tasks import Tasks, digest_of


@dataclass(eq=False)
class ClassTasks(Tasks):
    """Episodes over the classes of one split, with a fresh class-to-label map in each.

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
        if size.ways is None:
            raise InputError("These are classification tasks. Set --data.ways, or use a run that classifies.")
        if size.ways > len(self.classes):
            raise InputError(
                f"{size.ways}-way episodes need {size.ways} classes, but the {split} split has "
                f"{len(self.classes)}. Lower --data.{option}ways."
            )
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

    def _shuffled(self, draws: Draws, rows: Ids) -> tuple[Tensor, Tensor]:
        """Inputs and labels of (tasks, ways, examples) rows, in an order that says nothing of the label."""
        tasks, ways, examples = rows.shape
        order = draws.permutation(ways * examples)
        rows = rows.reshape(tasks, ways * examples)[np.arange(tasks)[:, None], order]
        return self._inputs(draws, rows), torch.from_numpy(order // max(examples, 1))

    def _inputs(self, draws: Draws, rows: Ids) -> Tensor:
        inputs = self.items.gather(rows.ravel()).unflatten(0, rows.shape)
        return self.augment(inputs, draws) if self.augment and rows.size else inputs

    def on(self, device: torch.device) -> "ClassTasks":
        return replace(self, items=self.items.on(device))

    def embedded(self, embed: Callable[[Tensor], Tensor]) -> "ClassTasks | None":
        return None if self.augment else replace(self, items=EmbeddedItems(self.items, embed))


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
        return Episode(inputs, labels, inputs[:, :0], labels[:, :0])


@lru_cache(maxsize=2)
def _pass_order(seed: int, number: int, size: int) -> Ids:
    return Draws(seed, "pass", [number]).permutation(size)[0]


def rows_by_class(labels: Sequence[str]) -> dict[str, Ids]:
    """The row numbers of each distinct label, with the labels sorted."""
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: np.array(rows[label], dtype=np.int64) for label in sorted(rows)}
