"""Support and query images from folders."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from datamodules import InputError
from datamodules.storage.images import ImageFormat, class_folders, image_files
from fewshot.learners.base import MetaLearner
from fewshot.serving.adapted import Adapted, require_finite

_PIXELS_PER_BATCH = 16 * 224 * 224
# A transductive learner must see all queries at once, and one without a shared embedding all the support.
MOST_IMAGES_AT_ONCE = 2000


class ImageTask:
    """A learner adapted to a folder of class folders.

    Attributes:
        classes: The folders' names, in label order.
        unreadable: A message for each image that was passed over.
    """

    def __init__(self, learner: MetaLearner, format: ImageFormat, support: Path) -> None:
        self.format, self.unreadable = format, list[str]()
        files = class_folders(support)
        self.classes = list(files)
        labels = {path: label for label, name in enumerate(files) for path in files[name]}
        if not learner.shared_embedding():
            _refuse_too_many(len(labels), "support")
        self.batch_size = min(256, max(1, _PIXELS_PER_BATCH // format.size**2))
        self.example = torch.zeros(2, format.channels, format.size, format.size)

        def examples() -> Iterator[tuple[Tensor, Tensor]]:
            seen = set()
            for paths, x in self._batches(_progress(labels, "Support", len(labels)), self.batch_size):
                seen.update(y := [labels[path] for path in paths])
                yield x, torch.tensor(y)
            for label in sorted(set(labels.values()) - seen):
                raise InputError(f"No image in {support / self.classes[label]} can be read. {self.unreadable[0]}")

        self.adapted = Adapted(learner, examples())

    def label(self, query: Path) -> Iterator[tuple[str, str, float]]:
        """(path, label, confidence) for an image, or for each one under a folder, as they are read."""

        def files() -> Iterator[Path]:
            return image_files(query) if query.is_dir() else iter([query])

        if not (total := sum(1 for _ in files())):
            raise InputError(f"There are no images under {query}.")
        if transductive := self.adapted.transductive:
            _refuse_too_many(total, "query")
        for paths, x in self._batches(
            _progress(files(), "Labelling", total), total if transductive else self.batch_size
        ):
            confidences, labels = require_finite(self.adapted(x).softmax(1), paths.__getitem__).max(1)
            yield from zip(
                map(str, paths),
                [self.classes[i] for i in labels],
                confidences.double().round(decimals=7).tolist(),
                strict=True,
            )

    def _batches(self, paths: Iterable[Path], size: int) -> Iterator[tuple[list[Path], Tensor]]:
        images = self._readable(paths)
        while batch := list(islice(images, size)):
            yield (
                [path for path, _ in batch],
                torch.from_numpy(np.stack([x for _, x in batch])).contiguous() / 255,
            )

    def _readable(self, paths: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray]]:
        for path in paths:
            try:
                yield path, self.format.read(path)
            except InputError as error:
                self.unreadable.append(str(error))


def _progress(paths: Iterable[Path], title: str, total: int) -> Iterable[Path]:
    return tqdm(paths, title, total, unit="image", leave=False, delay=0.5, mininterval=1)


def _refuse_too_many(count: int, kind: str) -> None:
    if count > MOST_IMAGES_AT_ONCE:
        raise InputError(
            f"This learner takes all {kind} images at once, up to {MOST_IMAGES_AT_ONCE:,}, and there are "
            f"{count:,}. Use fewer, or an inductive metric learner such as ProtoNet."
        )
