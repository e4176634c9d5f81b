"""Episodes from any labelled torch `Dataset`."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datamodules.base import EpisodicDataModule
from datamodules.classes import ClassTasks, rows_by_class
from datamodules.episode import Split
from datamodules.errors import InputError
from datamodules.images import ImageFormat, pixels_of
from datamodules.items import Ids, Items
from datamodules.randomness import Draws
from datamodules.splitting import Splitter
from datamodules.tasks import digest_of


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Other libraries' transforms draw from the global generators. This ties them to one episode."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def label_name(label: Any) -> str:
    return str(label.item() if hasattr(label, "item") else label)


class DatasetItems(Items):
    """The inputs of (input, label) pairs, read as they are needed."""

    def __init__(self, dataset: Any, format: ImageFormat | None = None) -> None:
        self.dataset, self.format = dataset, format

    def __len__(self) -> int:
        return len(self.dataset)

    def gather(self, ids: Ids) -> Tensor:
        inputs = [self._tensor(self.dataset[int(row)][0]) for row in (ids if len(ids) else [0])]
        if len({x.shape for x in inputs}) > 1:
            raise InputError("The data set's inputs differ in shape. Pass `size`, or resize in its transform.")
        return torch.stack(inputs)[: len(ids)]

    def _tensor(self, x: Any) -> Tensor:
        if isinstance(x, Image.Image):
            mode = "L" if x.mode in ("1", "L") else "RGB"
            x = self.format.convert(x) if self.format else pixels_of(x.convert(mode))
        x = torch.as_tensor(x)
        return x / 255 if x.dtype == torch.uint8 else x.float() if x.is_floating_point() else x


class DatasetTasks(ClassTasks):
    def _inputs(self, draws: Draws, rows: Ids) -> Tensor:
        episodes = []
        for seed, episode_rows in zip(draws.uniform() * 2**53, rows, strict=True):
            with global_seed(int(seed)):
                episodes.append(self.items.gather(episode_rows))
        return torch.stack(episodes)

    def embedded(self, embed: Any) -> None:
        return None  # A transform may be random, so an item has no one embedding.


def dataset_tasks(dataset: Any, labels: Sequence[Any], format: ImageFormat | None = None) -> DatasetTasks:
    names, items = [label_name(label) for label in labels], DatasetItems(dataset, format)
    # Reading every item would take long, so the labels and a few items stand for the contents.
    with global_seed(0):
        sample = items.gather(np.linspace(0, len(items) - 1, 8, dtype=np.int64))
    return DatasetTasks(items, rows_by_class(names), digest_of(ascii(names).encode(), sample.numpy().tobytes()))


class FromDataset(EpisodicDataModule):
    """Splits a data set of (input, label) pairs by class: `FromDataset(CIFAR100("data"), ways=5)`.

    Args:
        dataset: Its inputs may be tensors, arrays or PIL images.
        labels: Each item's label. By default the data set's `targets`, or else one pass over it.
        size: Squash PIL images to RGB squares of this side.
        split_seed: Fixes which classes are held out.
        val_classes: How many classes validate. By default a fifth, and at least five where possible.
        test_classes: How many classes test, with the same default.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset,
        *,
        labels: Sequence[Any] | None = None,
        size: int | None = None,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset: Any = dataset
        self.labels, self.format = labels, ImageFormat(size) if size else None
        self.splitter = Splitter(split_seed, val_classes, test_classes)

    @cached_property
    def _all(self) -> DatasetTasks:
        labels = self.labels
        if labels is None and getattr(self.dataset, "target_transform", None) is None:
            labels = getattr(self.dataset, "targets", None)
        if labels is None:
            labels = [self.dataset[i][1] for i in range(len(self.dataset))]
        if len(labels) != len(self.dataset):
            raise InputError(f"There are {len(labels)} labels for {len(self.dataset)} items. Pass `labels`.")
        return dataset_tasks(self.dataset, labels, self.format)

    def load(self, split: Split) -> DatasetTasks:
        classes = {name: self._all.classes[name] for name in self.splitter(self._all.classes, split)}
        return DatasetTasks(self._all.items, classes, self._all.digest)
