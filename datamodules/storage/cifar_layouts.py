"""Reading CIFAR-100 from torchvision's pickles or from folders of images, and downloading it."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock

from datamodules.errors import InputError
from datamodules.storage.cache import CachedImages, Decoded, Pixels, cached_images
from datamodules.storage.download import fetch, with_md5
from datamodules.storage.image_files import image_files
from datamodules.storage.images import ImageFormat
from datamodules.storage.pickles import load_arrays

FORMAT = ImageFormat(size=32)
PICKLES = "cifar-100-python"
_PARTS = ("train", "test")
ADVICE = (
    f"Set --data.root to a folder that holds {PICKLES}/, as torchvision leaves it, or train/<class>/ and "
    "test/<class>/ with the images."
)


def find(root: Path, name: str, classes: Collection[str]) -> CachedImages | None:
    """The images of `classes`, in the same order from either layout. `None` if `root` holds neither.

    Args:
        name: Names the cache.
    """
    for folder in (root / PICKLES, root):
        pickles = [folder / part for part in ("meta", *_PARTS)]
        if all(path.is_file() for path in pickles):
            return cached_images(name, root, pickles, partial(_from_pickles, folder, classes))
    if not all((root / part).is_dir() for part in _PARTS):
        return None
    folders = [root / part / label for part in _PARTS for label in sorted(classes)]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"{absent[0]} is missing, so {root} is not a whole copy of CIFAR-100. {ADVICE}")
    files = [(folder.name, path) for folder in folders for path in image_files(folder)]
    paths = [path for _, path in files]
    return cached_images(name, root, paths, lambda: _in_order([(label, FORMAT.read(path)) for label, path in files]))


def _from_pickles(folder: Path, classes: Collection[str]) -> Decoded:
    images = []
    try:
        names = load_arrays(folder / "meta")["fine_label_names"]
        for part in _PARTS:
            stored = load_arrays(folder / part)
            pixels = np.asarray(stored["data"], np.uint8).reshape(-1, 3, FORMAT.size, FORMAT.size)
            labels = [names[number] for number in stored["fine_labels"]]
            images += [(label, image) for label, image in zip(labels, pixels, strict=True) if label in classes]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The pickles in {folder} are not those of CIFAR-100 ({error!r}). {ADVICE}") from error
    return _in_order(images)


def _in_order(images: list[tuple[str, Pixels]]) -> Decoded:
    """Sorted by class and then by content, since copies of the data set name and order their files differently."""
    images.sort(key=lambda pair: (pair[0], hashlib.sha1(pair[1].tobytes()).digest()))
    return [label for label, _ in images], [pixels for _, pixels in images]


def download(allowed: bool) -> Path:
    """Fetch and unpack the archive that torchvision names, and return the folder that holds its pickles."""
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import extract_archive

    address = CIFAR100.url.removesuffix(CIFAR100.filename)
    archive = fetch(address, CIFAR100.filename, with_md5(CIFAR100.tgz_md5), allowed=allowed, advice=ADVICE)
    folder = archive.parent
    with FileLock(folder / f"{PICKLES}.lock"), TemporaryDirectory(dir=folder) as unpacked:
        if not (folder / PICKLES).exists():
            extract_archive(archive, unpacked)
            Path(unpacked, PICKLES).rename(folder / PICKLES)
    return folder
