"""A user's own images, in a folder for each class."""

import hashlib
import warnings
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.augment import Augment
from datamodules.sampling.class_lists import listed_classes
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import SPLITS, Split
from datamodules.sampling.splitting import Splitter
from datamodules.storage.cache import CachedImages, cached_images, remembered
from datamodules.storage.copies import distinct
from datamodules.storage.decoding import deep_bands
from datamodules.storage.depth import Levels, shared_levels
from datamodules.storage.digests import digest_of
from datamodules.storage.image_files import class_folders, count_skipped, pages_of, visible
from datamodules.storage.images import ImageFormat, stated_levels
from datamodules.storage.items import Ids
from datamodules.storage.names import SPLIT_NAMES, folded


class ImageFolder(EpisodicDataModule):
    """Images under `root/<class>/`, split by class, or under `root/{train,val,test}/<class>/`.

    An image that stands in two classes is reported and left out of both. Copies within a class count once.

    Examples:
        >>> datamodules.ImageFolder("classes", size=32).episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([5, 3, 32, 32])

    Args:
        root: The folder. It may be read-only.
        classes: A folder with `train`, `val` and `test` lists of the classes under `root`, as text, CSV or
            EasyFSL's JSON. Classes that they leave out are not read.
        size: The side that images are squashed to.
        channels: 3 for colour, 1 for grey.
        levels: The values of black and white in images of over 8 bits. By default, the training images show them.
        augment: Crop, flip and colour-jitter training images.
        split_seed: Fixes which classes are held out.
        val_classes: How many classes validate. By default a fifth, and at least five where possible.
        test_classes: How many classes test, with the same default.
        queries: Query examples of each class.
    """

    splitter: Splitter

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        classes: str | Path | None = None,
        size: int = 84,
        channels: int = 3,
        levels: list[float] | None = None,
        augment: bool = False,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        queries: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(queries=queries, **kwargs)
        if root is None:
            raise InputError("Set --data.root to a folder that holds a subfolder of images for each class.")
        self.root, self.augment = Path(root).expanduser(), augment
        self.stated = ImageFormat(size, channels, levels=stated_levels(levels))
        self.splitter = Splitter(split_seed, val_classes, test_classes)
        self.lists = None if classes is None else Path(classes).expanduser()

    def idle_options(self) -> dict[str, str]:
        options = ("split_seed", "val_classes", "test_classes") if self.lists or self._split_folders else ()
        reason = "--data.classes lists the split" if self.lists else f"{self.root} has split folders"
        shallow = {"levels": "no training image has over 8 bits"} if self.stated.levels and not self._levels else {}
        return super().idle_options() | dict.fromkeys(options, reason) | shallow

    def preprocessing(self) -> dict[str, Any]:
        return self.format.record()

    def stated_preprocessing(self) -> dict[str, Any]:
        record = self.stated.record()
        return {key: record[key] for key in ("kind", "size", "channels", "levels") if record[key]}

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if preprocessing and preprocessing["kind"] == "image":
            trained = ImageFormat.from_record(preprocessing)
            if vars(self).get("format") != trained:
                self.forget("_images")
            self.format = self.stated = trained

    @cached_property
    def format(self) -> ImageFormat:
        return self.stated if self.stated.levels else replace(self.stated, levels=self._levels)

    @cached_property
    def _levels(self) -> Levels | None:
        classes = self._classes.get(None) or self._classes["train"]
        files = [path for name in self._names("train") for path in classes[name]]
        deep = (deep_bands(page) for file in files for page in pages_of(file))
        return stated_levels(remembered("levels", self.root, files, lambda: shared_levels(deep)))

    def load(self, split: Split) -> ClassTasks:
        images, rows = self._images
        augment = Augment(crop=0.7, flip=True, jitter=0.2) if self.augment and split == "train" else None
        classes = {name: rows[name] for name in self._names(split)}
        if empty := [name for name in classes if not len(rows[name])]:
            raise InputError(
                f"Every image of the class {empty[0]!r} stands in another class too. Remove one of the two."
            )
        return ClassTasks(images.items, classes, images.digest, augment)

    @cached_property
    def _split_folders(self) -> dict[str | None, Path]:
        folders = {SPLIT_NAMES.get(path.name.lower()): path for path in visible(self.root, "*/")}
        return folders if "train" in folders and folders.keys() & {"val", "test"} else {}

    def _names(self, split: Split) -> list[str]:
        return self.splitter(self._classes[None], split) if None in self._classes else list(self._classes[split])

    @cached_property
    def _classes(self) -> dict[Split | None, dict[str, list[Path]]]:
        """The files of each class, by split, or under `None` where nothing gives one."""
        classes = self._find_classes(skipped := list[Path]())
        if skipped:
            warnings.warn(count_skipped(skipped), stacklevel=1)
        return classes

    def _find_classes(self, skipped: list[Path]) -> dict[Split | None, dict[str, list[Path]]]:
        if self.lists:
            if self._split_folders:
                raise InputError(f"{self.root} has split folders of its own. Leave --data.classes unset.")
            lists = listed_classes(self.lists, [path.name for path in visible(self.root, "*/")])
            files = class_folders(self.root, {name for names in lists.values() for name in names}, skipped)
            return {split: {name: files[name] for name in names} for split, names in lists.items()}
        if not (folders := self._split_folders):
            return {None: class_folders(self.root, skipped=skipped)}
        if missing := set(SPLITS) - folders.keys():
            raise InputError(f"{self.root} has split folders, but no {min(missing)}/. Give it classes of its own.")
        classes: dict[Split | None, dict[str, list[Path]]] = {
            split: class_folders(folders[split], skipped=skipped) for split in SPLITS
        }
        for a, b in combinations(SPLITS, 2):
            if shared := set(map(folded, classes[a])) & set(map(folded, classes[b])):
                raise InputError(
                    f"{folders[a]} and {folders[b]} share {len(shared)} class(es), such as {min(shared)!r}. "
                    "Few-shot splits must have different classes. To have them split for you, point "
                    "--data.root at a single folder of classes."
                )
        return classes

    @cached_property
    def _images(self) -> tuple[CachedImages, dict[str, Ids]]:
        """All splits are decoded together, because a duplicate can only be seen across them."""
        named = sorted((name, path) for part in self._classes.values() for name in part for path in part[name])
        format, files = self.format, [path for _, path in named]
        pages = [(name, page) for name, path in named for page in format.pages(path)]
        labels, paths = [name for name, _ in pages], [path for _, path in pages]

        name = f"folder-{format.size}x{format.channels}-{digest_of(repr(format).encode())[:6]}"
        images = cached_images(name, self.root, files, lambda: (labels, map(format.read, paths)))
        # Decoded pixels are compared, so a copy saved in another format is found too.
        kept = distinct((hashlib.sha1(pixels).digest() for pixels in images.items.rows.numpy()), labels, paths)
        keep = np.isin(np.arange(len(paths)), kept)
        return images, {name: rows[keep[rows]] for name, rows in rows_by_class(labels).items()}
