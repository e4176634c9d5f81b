"""Neural fields: one image is a task, and its pixels are the examples."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.base import MAX_EXAMPLES_PER_CLASS, EpisodicDataModule
from datamodules.errors import InputError, require_at_least
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import SPLITS, Episode, EpisodeSize, Split
from datamodules.sampling.randomness import Draws
from datamodules.sampling.splitting import Splitter
from datamodules.storage.cache import CachedImages, cached_images, remembered
from datamodules.storage.decoding import deep_bands
from datamodules.storage.depth import shared_levels
from datamodules.storage.digests import digest_of
from datamodules.storage.image_files import image_files
from datamodules.storage.images import ImageFormat, stated_levels
from datamodules.storage.items import Ids
from datamodules.storage.names import SPLIT_NAMES

# With fewer class folders than this, images are split one by one, in this many lots.
_FEWEST_CLASSES, _LOTS = 5, 100


def coordinates(size: int) -> Tensor:
    """The (row, column) of each pixel of a square image, row by row, in [−1, 1]."""
    side = torch.linspace(-1, 1, size)
    return torch.cartesian_prod(side, side)


@dataclass(eq=False)
class PixelTasks(ClassTasks):
    """Under `fitting`, the queries are the support pixels."""

    fitting: bool = False

    @property
    def class_count(self) -> int:
        """Each image is a task."""
        return len(self._rows)

    def check(self, size: EpisodeSize, split: str) -> None:
        if not self.classes:
            raise InputError(f"The {split} split has no images. Add some, or raise --data.{split}_classes.")

    def draw(self, draws: Draws, size: EpisodeSize) -> Episode:
        images = self.items.gather(self._rows[draws.choose(1, len(self._rows))[:, 0]])
        order = torch.from_numpy(draws.permutation(images[0, 0].numel())).to(images.device)
        x = coordinates(images.shape[-1]).to(images)[order]
        y = images.flatten(2).mT.take_along_dim(order[..., None], 1)
        support = slice(size.shots)
        queries = slice(size.queries) if self.fitting else slice(size.shots, size.shots + size.queries)
        return Episode(x[:, support], y[:, support], x[:, queries], y[:, queries])


class Pixels(EpisodicDataModule):
    """Each task is one image: an input is a pixel's (row, column) in [−1, 1], and its target the colour in [0, 1].

    Folders `train/`, `val/` and `test/` that share no class are the splits. Otherwise the split is by the folder that
    holds each image or, where there are fewer than five such names, by image. Copies of an image count once.

    Examples:
        >>> datamodules.Pixels("photos", shots=100).episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([100, 2])

    Args:
        root: A folder with images at any depth. It may be read-only.
        size: The side that images are squashed to.
        channels: 3 for colour, 1 for grey.
        shots: How many pixels are given, for completion. By default all are, and the same pixels are scored: fitting.
        queries: How many pixels are scored. By default, all that are not given, or in fitting all.
        split_seed: Fixes which classes or images are held out.
        val_classes: How many classes validate, or how many images in a hundred. By default a fifth.
        test_classes: How many test, with the same default.
        ways: Must stay null: regression has no classes.
    """

    splitter: Splitter

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        size: int = 32,
        channels: int = 3,
        shots: int | None = None,
        queries: int | None = None,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        ways: int | None = None,
        **kwargs: Any,
    ) -> None:
        if root is None or ways is not None:
            raise InputError("Set --data.root to a folder of images, and leave out --data.ways.")
        require_at_least(1, shots=shots, queries=queries)
        if (pixels := size * size) > MAX_EXAMPLES_PER_CLASS:
            raise InputError(f"A task is limited to {MAX_EXAMPLES_PER_CLASS:,} pixels. Set --data.size to 100 or less.")
        self.stated, self.fitting = ImageFormat(size, channels), shots is None
        queries = queries or max(1, pixels - (shots or 0))
        super().__init__(ways=None, shots=shots or pixels, queries=queries, **kwargs)
        for _, given, scored in (self.eval_size, self.train_size):
            if (max(given, scored) if self.fitting else given + scored) > pixels:
                raise InputError(
                    f"An image has {pixels:,} pixels, too few to give {given:,} and score {scored:,}. Lower the shots "
                    "or the queries, or leave --data.shots unset to fit whole images."
                )
        if self._train_shapes:
            raise InputError("--data.train_shots must be one number here, and not a range.")
        self.root, self.objective = Path(root).expanduser(), "pixels"
        self.splitter = Splitter(split_seed, val_classes, test_classes)

    def protocol(self) -> dict[str, Any]:
        return super().protocol() | {"shot_unit": "pixel", "queries_are_support": self.fitting}

    def idle_options(self) -> dict[str, str]:
        options = ("split_seed", "val_classes", "test_classes") if self._own_splits else ()
        return super().idle_options() | dict.fromkeys(options, f"{self.root} has split folders")

    def remarks(self) -> list[str]:
        if self._own_splits or not any(split for split, _ in self._places):
            return []
        return [f"The folders of {self.root} are not three splits with classes of their own, so all are split anew."]

    def load(self, split: Split) -> PixelTasks:
        images, groups = self._images
        if self._own_splits:
            names = [name for name in groups if name.partition("/")[0] == split]
        else:
            names = self.splitter(groups, split)
        return PixelTasks(images.items, {name: groups[name] for name in names}, images.digest, fitting=self.fitting)

    @cached_property
    def _files(self) -> list[Path]:
        if not (self.root.is_dir() and (files := list(image_files(self.root)))):
            raise InputError(f"{self.root} is not a folder with images in it.")
        return files

    @cached_property
    def _places(self) -> list[tuple[str | None, str]]:
        """Each file's split folder, if it is in one, and the name of any folder below that which holds it."""
        places = []
        for file in self._files:
            folders = file.relative_to(self.root).parts[:-1]
            split = SPLIT_NAMES.get(folders[0].lower()) if folders else None
            places.append((split, folders[-1] if len(folders) > bool(split) else ""))
        return places

    @cached_property
    def _own_splits(self) -> bool:
        places = set(self._places)
        classes = [name for _, name in places if name]
        return {split for split, _ in places} == set(SPLITS) and len(classes) == len(set(classes))

    @cached_property
    def _images(self) -> tuple[CachedImages, dict[str, Ids]]:
        """The distinct images, and the rows of each group that a split takes whole."""
        files, stated = self._files, self.stated
        pages = [(place, page) for place, file in zip(self._places, files, strict=True) for page in stated.pages(file)]
        levels = remembered("pixel-levels", self.root, files, lambda: shared_levels(deep_bands(x) for _, x in pages))
        format = ImageFormat(stated.size, stated.channels, levels=stated_levels(levels))
        cache = f"pixels-{format.size}x{format.channels}-{digest_of(repr(format).encode())[:6]}"
        images = cached_images(cache, self.root, files, lambda: ([""] * len(pages), (format.read(x) for _, x in pages)))
        digests = [hashlib.sha1(pixels).digest() for pixels in images.items.rows.numpy()]
        if self._own_splits:
            names = [f"{split}/{name}" for (split, name), _ in pages]
        elif len({name for (_, name), _ in pages}) >= _FEWEST_CLASSES:
            names = [name for (_, name), _ in pages]
        else:
            # By name, since the pixels change with the size that an evaluation asks for.
            names = [
                f"lot {zlib.crc32(os.fsencode(page.relative_to(self.root).as_posix())) % _LOTS}" for _, page in pages
            ]
        first = np.zeros(len(pages), bool)
        first[np.unique(digests, return_index=True)[1]] = True
        return images, {name: rows[first[rows]] for name, rows in rows_by_class(names).items() if first[rows].any()}
