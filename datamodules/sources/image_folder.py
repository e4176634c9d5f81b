"""A user's own images, in a folder for each class."""

import hashlib
import warnings
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.augment import Augment
from datamodules.sampling.class_lists import SPLIT_NAMES, listed_classes
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import SPLITS, Split
from datamodules.sampling.splitting import Splitter
from datamodules.storage.cache import CachedImages, cached_images
from datamodules.storage.images import ImageFormat, class_folders, visible
from datamodules.storage.items import Ids
from datamodules.storage.names import folded

_DUPLICATES_LISTED = 10


class ImageFolder(EpisodicDataModule):
    """Images under `root/<class>/`, split by class, or under `root/{train,val,test}/<class>/`.

    An image that stands in two classes is reported and left out of both. Copies within a class count once.

    Args:
        root: The folder. It may be read-only.
        classes: A folder with `train`, `val` and `test` lists of the classes under `root`, as text, CSV or
            EasyFSL's JSON. Classes that they leave out are not read.
        size: The side that images are squashed to.
        channels: 3 for colour, 1 for grey.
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
        self.root, self.format, self.augment = Path(root).expanduser(), ImageFormat(size, channels), augment
        self.splitter = Splitter(split_seed, val_classes, test_classes)
        self.lists = None if classes is None else Path(classes).expanduser()

    def idle_options(self) -> dict[str, str]:
        options = ("split_seed", "val_classes", "test_classes") if self.lists or self._split_folders else ()
        reason = "--data.classes lists the split" if self.lists else f"{self.root} has split folders"
        return super().idle_options() | dict.fromkeys(options, reason)

    def preprocessing(self) -> dict[str, Any]:
        return self.format.record()

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if preprocessing and preprocessing["kind"] == "image":
            self.format = ImageFormat.from_record(preprocessing)

    def load(self, split: Split) -> ClassTasks:
        images, rows = self._images
        augment = Augment(crop=0.7, flip=True, jitter=0.2) if self.augment and split == "train" else None
        classes = {name: rows[name] for name in self._names(split)}
        for name in (name for name in classes if not len(rows[name])):
            raise InputError(f"Every image of the class {name!r} stands in another class too. Remove one of the two.")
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
        if self.lists:
            if self._split_folders:
                raise InputError(f"{self.root} has split folders of its own. Leave --data.classes unset.")
            lists = listed_classes(self.lists, [path.name for path in visible(self.root, "*/")])
            files = class_folders(self.root, {name for names in lists.values() for name in names})
            return {split: {name: files[name] for name in names} for split, names in lists.items()}
        if not (folders := self._split_folders):
            return {None: class_folders(self.root)}
        for missing in sorted(set(SPLITS) - folders.keys()):
            raise InputError(f"{self.root} has split folders, but no {missing}/. Give it classes of its own.")
        classes: dict[Split | None, dict[str, list[Path]]] = {split: class_folders(folders[split]) for split in SPLITS}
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
        labels, paths = [name for name, _ in named], [path for _, path in named]
        cache_name = f"folder-{self.format.size}x{self.format.channels}{'-inverted' * self.format.invert}"
        images = cached_images(cache_name, self.root, paths, lambda: (labels, map(self.format.read, paths)))
        keep = _distinct(images, paths)
        return images, {name: rows[keep[rows]] for name, rows in rows_by_class(labels).items()}


def _distinct(images: CachedImages, paths: list[Path]) -> np.ndarray:
    """Which rows to keep. Decoded pixels are compared, so a copy saved in another format is found too."""
    copies: dict[bytes, list[int]] = {}
    for row, pixels in enumerate(images.items.rows.numpy()):
        copies.setdefault(hashlib.sha1(pixels).digest(), []).append(row)
    keep, notes = np.zeros(len(paths), dtype=bool), []
    for rows in copies.values():
        one_class = len({images.labels[row] for row in rows}) == 1
        keep[rows[0]] = one_class
        if len(rows) > 1:
            listed = " = ".join(str(paths[row]) for row in rows[:3])
            notes.append((one_class, f"\n  {listed} ({'counted once' if one_class else 'left out'})"))
    if notes:
        shown = "".join(note for _, note in sorted(notes)[:_DUPLICATES_LISTED])
        warnings.warn(f"Found {len(notes)} set(s) of identical (duplicate) images:{shown}", stacklevel=2)
    return keep
