"""Mini-ImageNet (Vinyals et al., 2016) in Ravi and Larochelle's split of 64, 16 and 20 classes."""

import warnings
import zlib
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.base import Dimensions, EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.augment import Augment
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import SPLITS, Split
from datamodules.storage import mini_imagenet_layouts as layouts
from datamodules.storage.cache import cached_images
from datamodules.storage.download import data_folder, fetch
from datamodules.storage.items import Ids
from datamodules.storage.ravi import CLASSES

URL = "https://zenodo.org/record/7978538/files"
DOWNLOADS = {
    split: f"mini-imagenet-cache-{name}.pkl"
    for split, name in zip(SPLITS, ("train", "validation", "test"), strict=True)
}
IMAGES_PER_CLASS = 600
_FEWEST_DISTINCT = 0.98  # ImageNet itself repeats a few photographs.


class MiniImageNet(EpisodicDataModule):
    """Photographs as 3×84×84 floats in [0, 1].

    Examples:
        >>> datamodules.MiniImageNet("data").episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([5, 3, 84, 84])

    Args:
        root: A folder with the data in any usual layout. It may be read-only.
        augment: Crop, flip and colour-jitter training images.
        crop_size: The side of training images, from 16 to 84, when `augment` is on. Smaller ones train faster,
            and evaluation stays at 84. The method must take images of any size.
        crop_shares: The least and the most of an image's side that a crop shows. By default, about as much as
            keeps objects at their size in evaluation.
        download: Fetch the pickles into the cache folder if `root` holds no data.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        augment: bool = True,
        crop_size: int = 84,
        crop_shares: tuple[float, float] | None = None,
        download: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 16 <= crop_size <= layouts.FORMAT.size:
            raise InputError(f"crop_size must be from 16 to {layouts.FORMAT.size}, but is {crop_size}.")
        share = crop_size / layouts.FORMAT.size
        shares = self.crop_shares = crop_shares or (0.7 * share, share**0.5)
        if np.shape(shares) != (2,) or not 0 < shares[0] <= shares[1] <= 1:
            raise InputError(f"crop_shares must be two rising numbers above 0 and up to 1, but is {crop_shares}.")
        self.root, self.augment, self.crop_size, self.download = root, augment, crop_size, download

    def idle_options(self) -> dict[str, str]:
        idle = () if self.augment else ("crop_size", "crop_shares")
        return super().idle_options() | dict.fromkeys(idle, "only augmentation crops, and it is off")

    def preprocessing(self) -> dict[str, Any]:
        return layouts.FORMAT.record()

    def dimensions(self) -> Dimensions:
        return super().dimensions()._replace(input_shape=(3, layouts.FORMAT.size, layouts.FORMAT.size))

    def load(self, split: Split) -> ClassTasks:
        root = data_folder(self.root, "mini-imagenet")
        layout = layouts.find(root, split) or self._download(root, split)
        images = cached_images(f"mini-imagenet-{split}", root, *layout)
        classes = rows_by_class(images.labels)
        _check_classes(classes, split, root)
        augment = self._augmentation() if self.augment and split == "train" else None
        return ClassTasks(images.items, classes, images.digest, augment)

    def _augmentation(self) -> Augment:
        least, most = self.crop_shares
        return Augment(crop=least, largest=most, size=self.crop_size, flip=True, jitter=0.2)

    def _download(self, root: Path, split: Split) -> layouts.Layout:
        name = DOWNLOADS[split]
        advice = (
            f"Put one of these in {root}, or in the folder that --data.root names: {split}/<wnid>/*.jpg; "
            f"{split}.csv with images/ or with ILSVRC2012's training folders; {name}; or Gidaris's "
            "miniImageNet_category_split_*.pickle."
        )
        # Mixing the user's copy with a downloaded one would mix two ways of resizing.
        if self.root is not None and any(layouts.find(root, other) for other in SPLITS):
            raise InputError(f"Mini-ImageNet's {split} split is missing. {advice}")
        return layouts.from_pickle(
            fetch(URL, name, partial(_check_download, split), allowed=self.download, advice=advice)
        )


def _check_download(split: Split, path: Path) -> None:
    """Copies of these pickles differ in their bytes, so no checksum would do."""
    labels, images = layouts.from_pickle(path).decode()
    if Counter(labels) != dict.fromkeys(CLASSES[split], IMAGES_PER_CLASS):
        raise InputError(f"It lacks {IMAGES_PER_CLASS} images of each of Ravi and Larochelle's {split} classes.")
    if len({zlib.crc32(image.tobytes()) for image in images}) < _FEWEST_DISTINCT * len(labels):
        raise InputError("Many of its images are blank or repeated.")


def _check_classes(classes: dict[str, Ids], split: Split, root: Path) -> None:
    if foreign := sorted(classes.keys() - CLASSES[split]):
        raise InputError(
            f"The {split} split in {root} holds {len(foreign)} class(es), such as {foreign[0]!r}, that are "
            f"not among Ravi and Larochelle's {split} classes. Check that no splits are swapped or mixed; "
            "for classes of your own, use the folder-<method> presets."
        )
    images, expected = sum(map(len, classes.values())), IMAGES_PER_CLASS * len(CLASSES[split])
    if images != expected:
        warnings.warn(
            f"The {split} split in {root} has {images:,} images, not Mini-ImageNet's {expected:,}. "
            "Results will not compare with published ones.",
            stacklevel=2,
        )
