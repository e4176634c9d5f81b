"""The two few-shot benchmarks that split CIFAR-100 (Krizhevsky, 2009) by class."""

import warnings
from pathlib import Path
from typing import Any, ClassVar

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.augment import Augment
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.storage import cifar_classes, cifar_layouts
from datamodules.storage.download import data_folder

IMAGES_PER_CLASS = 600


class CIFARFS(EpisodicDataModule):
    """CIFAR-FS (Bertinetto et al., 2019): 64, 16 and 20 classes of 600 colour images of 32 × 32 pixels.

    CIFAR-100 has a few identical images, some in different splits. They are kept, as in the published figures.

    Examples:
        >>> datamodules.CIFARFS("data").episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([5, 3, 32, 32])

    Args:
        root: A folder with torchvision's `cifar-100-python/`, or with `train/<class>/` and `test/<class>/`. It may
            be read-only. By default, the data is downloaded.
        augment: Crop, flip and colour-jitter training images.
        download: Whether missing data may be downloaded.
    """

    class_names: ClassVar[dict[str, str]] = cifar_classes.CIFAR_FS

    def __init__(
        self, root: str | Path | None = None, *, augment: bool = True, download: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.root, self.augment, self.download = root, augment, download

    def preprocessing(self) -> dict[str, Any]:
        return cifar_layouts.FORMAT.record()

    def load(self, split: Split) -> ClassTasks:
        root, names = data_folder(self.root, "cifar-100"), self.class_names[split].split()
        cache = f"{type(self).__name__.lower()}-{split}"
        images = cifar_layouts.find(root, cache, names)
        if images is None:
            images = cifar_layouts.find(cifar_layouts.download(self.download), cache, names)
            assert images is not None
        classes = rows_by_class(images.labels)
        if absent := sorted(set(names) - classes.keys()):
            raise InputError(f"{root} has no image of the class {absent[0]!r}. {cifar_layouts.ADVICE}")
        if len(images.labels) != IMAGES_PER_CLASS * len(names):
            warnings.warn(
                f"The {split} split in {root} has {len(images.labels):,} images, where CIFAR-100 has "
                f"{IMAGES_PER_CLASS * len(names):,}. Results will not compare with published ones.",
                stacklevel=2,
            )
        augment = Augment(crop=0.7, flip=True, jitter=0.2) if self.augment and split == "train" else None
        return ClassTasks(images.items, classes, images.digest, augment)


class FC100(CIFARFS):
    """FC100 (Oreshkin et al., 2018): 60, 20 and 20 classes, split by superclass so that the splits differ more.

    It takes the same arguments as `CIFARFS`.

    Examples:
        >>> datamodules.FC100("data").episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([5, 3, 32, 32])
    """

    class_names = cifar_classes.FC100
