"""Episodes from any labelled torch `Dataset`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError, require_one_of
from datamodules.sampling import nested
from datamodules.sampling.classes import ClassTasks, GroupTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.sampling.nested import Nested
from datamodules.sampling.randomness import global_seed
from datamodules.sampling.splitting import Splitter
from datamodules.storage.decoding import decode, deep_bands, picture_of
from datamodules.storage.depth import Levels, eight_bit, shared_levels
from datamodules.storage.digests import digest_of
from datamodules.storage.images import ImageFormat, pixels_of, stated_levels
from datamodules.storage.items import Ids, Items

_TARGET_KEYS = ("label", "labels", "target", "y")
_LEVELS_FROM = 64


def label_name(label: Any) -> str:
    if getattr(label, "shape", None) and np.prod(label.shape) != 1:
        raise InputError(
            f"A class label is one value, but this has shape {tuple(label.shape)}. An item with several inputs is "
            "((a, b), label) or a dict. For targets that are not classes, pass `objective` and `labels`."
        )
    return str(label.item() if hasattr(label, "item") else label)


@dataclass(eq=False)
class DatasetItems(Items):
    """A data set's inputs or, `with_targets`, its (input, target) pairs, read as they are needed."""

    dataset: Any
    format: ImageFormat | None = None
    inputs: Sequence[str] | None = None
    target: str | None = None
    with_targets: bool = False
    levels: Levels | None = None
    #: A key that is no input, and each item's target where that is not the item's own.
    unused: str | None = None
    targets: Ids | None = None

    random = True

    def __len__(self) -> int:
        return len(self.dataset)

    def pair(self, row: int) -> tuple[Any, Any]:
        """An item's input and target, as the data set gives them."""
        item = self.dataset[row]
        if not isinstance(item, Mapping):
            return item[0], item[1]
        targets = [self.target] if self.target else [key for key in _TARGET_KEYS if key in item]
        keys = self.inputs or [
            key for key in item if key not in (*targets, self.unused) and not isinstance(item[key], str)
        ]
        if len(targets) != 1 or not keys or targets[0] in keys or not {*keys, *targets} <= item.keys():
            raise InputError(f"The items have the keys {list(item)}. Name one as `target`, and others as `inputs`.")
        return item[keys[0]] if len(keys) == 1 else {key: item[key] for key in keys}, item[targets[0]]

    def gather(self, ids: Ids) -> Nested:
        items = [self._item(int(row)) for row in (ids if len(ids) else [0])]
        if len({tuple(x.shape for x in nested.tensors(item)) for item in items}) > 1:
            raise InputError("The data set's inputs differ in shape. Pass `size`, or resize or pad in its transform.")
        return nested.take(nested.stack(items), slice(len(ids)))

    def _item(self, row: int) -> Nested:
        x, y = self.pair(row)
        if not self.with_targets:
            return self._input(x)
        return self._input(x), _target(y) if self.targets is None else torch.tensor(self.targets[row])

    def _input(self, x: Any) -> Nested:
        if isinstance(x, Mapping):
            return {key: self._input(part) for key, part in x.items()}
        if isinstance(x, tuple | list) and any(isinstance(part, Tensor | np.ndarray | Image.Image) for part in x):
            return tuple(map(self._input, x))
        if isinstance(x, Image.Image):
            x = eight_bit(picture_of(x), self.levels)
            x = self.format.convert(x) if self.format else pixels_of(x.convert("L" if x.mode in ("1", "L") else "RGB"))
        x = torch.as_tensor(x)
        return x / 255 if x.dtype == torch.uint8 else x.float() if x.is_floating_point() else x


def with_depth(items: DatasetItems) -> DatasetItems:
    """The same items, with those of over 8 bits on one scale, which a sample of them shows."""
    dataset = items.dataset
    rows = np.unique(np.linspace(0, len(dataset) - 1, _LEVELS_FROM, dtype=int)).tolist() if len(dataset) else []
    if hasattr(dataset, "samples") and getattr(getattr(dataset, "loader", 0), "__name__", "") == "default_loader":
        # torchvision's loader would clip them to white.
        if not (levels := shared_levels(deep_bands(Path(dataset.samples[row][0])) for row in rows)):
            return items
        dataset = copy.copy(dataset)
        dataset.loader = partial(_load, levels=items.levels or levels)
        return replace(items, dataset=dataset)
    with global_seed(0):
        images = takewhile(lambda x: isinstance(x, Image.Image), (items.pair(row)[0] for row in rows))
        return replace(items, levels=items.levels or shared_levels(map(picture_of, images)))


def _load(path: str, levels: Levels) -> Image.Image:
    return eight_bit(decode(Path(path)), levels).convert("RGB")


def _target(y: Any) -> Tensor:
    """A single number becomes a vector of one, like a network's single output."""
    y = torch.atleast_1d(torch.as_tensor(np.array(y) if isinstance(y, Image.Image) else y))
    return y.float() if y.is_floating_point() else y.long()


def dataset_tasks(items: DatasetItems, labels: Sequence[Any]) -> ClassTasks:
    names = [label_name(label) for label in labels]
    # Reading every item would take long, so the labels and a few items stand for the contents.
    with global_seed(0):
        sample = nested.tensors(items.gather(np.linspace(0, len(items) - 1, 8, dtype=np.int64)))
    digest = digest_of(ascii(names).encode(), *(part.numpy().tobytes() for part in sample))
    return (GroupTasks if items.with_targets else ClassTasks)(items, rows_by_class(names), digest)


class FromDataset(EpisodicDataModule):
    """Splits a data set of (input, label) pairs, or of dicts, by class: `FromDataset(CIFAR100("data"), ways=5)`.

    Examples:
        >>> pairs = [(torch.rand(3), i % 20) for i in range(400)]
        >>> datamodules.FromDataset(pairs, ways=5).episode("test", 0).support_x.shape
        torch.Size([5, 3])

    Args:
        dataset: Its inputs may be tensors, arrays or PIL images, or dicts or tuples of them.
        labels: Each item's class. By default the data set's `targets`, or else one pass over it.
        objective: Under any but `classification`, `labels` names each item's task, and the item holds its target.
        task: Each item's task, such as its patient, or where items are dicts the key of that. The labels then mean
            the same in every task, and the split is by task.
        inputs: Where items are dicts, the keys of the inputs. By default, all but the target and texts.
        target: Where items are dicts, the key of the label. By default `label`, `labels`, `target` or `y`.
        size: Squash PIL images to RGB squares of this side.
        levels: The values of black and white in PIL images of over 8 bits. By default, 64 images show them.
        split_seed: Fixes which classes are held out.
        val_classes: How many classes validate. By default a fifth, and at least five where possible.
        test_classes: How many classes test, with the same default.
    """

    splitter: Splitter

    def __init__(
        self,
        dataset: torch.utils.data.Dataset,
        *,
        labels: Sequence[Any] | None = None,
        objective: Literal["classification", "regression", "multilabel", "dense"] = "classification",
        task: Sequence[Any] | str | None = None,
        inputs: Sequence[str] | None = None,
        target: str | None = None,
        size: int | None = None,
        levels: list[float] | None = None,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_one_of(("classification", "regression", "multilabel", "dense"), objective=objective)
        grouped = objective != "classification"
        if grouped:
            task, labels = labels if task is None else task, None
        if (grouped or task is not None) and (task is None or kwargs.setdefault("ways", None)):
            raise InputError(f"These {objective} tasks have no `ways`, and need `task` or `labels`: each item's task.")
        super().__init__(**kwargs)
        self.objective = objective if grouped or task is None else "grouped"
        self.labels, self.task = labels, task
        self.items = DatasetItems(
            dataset, ImageFormat(size) if size else None, inputs, target, grouped, stated_levels(levels)
        )
        self.items.unused = task if isinstance(task, str) else None
        self.splitter = Splitter(split_seed, val_classes, test_classes)

    @cached_property
    def _labels(self) -> Sequence[Any]:
        labels, dataset = self.labels, self.items.dataset
        if labels is None and getattr(dataset, "target_transform", None) is None:
            labels = getattr(dataset, "targets", None)
        if labels is None:
            with global_seed(0):
                labels = [self.items.pair(i)[1] for i in range(len(dataset))]
        if len(labels) != len(dataset):
            raise InputError(f"There are {len(labels)} labels for {len(dataset)} items. Pass `labels`.")
        return labels

    @cached_property
    def shared_labels(self) -> list[str]:
        """Sorted, and as numbers if they are, so that labels from 0 upwards keep their values."""
        names = set(map(label_name, self._labels)) if self.objective == "grouped" else set()
        return sorted(names, key=int) if all(name.lstrip("-").isdecimal() for name in names) else sorted(names)

    @cached_property
    def _all(self) -> ClassTasks:
        items, tasks = with_depth(self.items), self.task
        if tasks is None:
            return dataset_tasks(items, self._labels)
        if isinstance(tasks, str):
            if not (isinstance(first := items.dataset[0], Mapping) and tasks in first):
                raise InputError(f"The items have no key {tasks!r}. Pass `task` as a list, with each item's task.")
            tasks = [items.dataset[i][tasks] for i in range(len(items))]
        if len(tasks) != len(items):
            raise InputError(f"There are {len(tasks)} tasks or labels for {len(items)} items. Give one for each.")
        if self.objective == "grouped":
            places = {name: place for place, name in enumerate(self.shared_labels)}
            numbers = np.array([places[label_name(label)] for label in self._labels])
            items = replace(items, with_targets=True, targets=numbers)
        return dataset_tasks(items, tasks)

    def load(self, split: Split) -> ClassTasks:
        classes = self._all.classes
        return replace(self._all, classes={name: classes[name] for name in self.splitter(classes, split)})
