"""Decoded images as a uint8 memory map, built once and shared by every process on a machine."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import torch
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules.errors import InputError
from datamodules.files import atomic_write, remove_partial_files
from datamodules.items import ArrayItems
from datamodules.tasks import digest_of

Pixels = NDArray[np.uint8]
# Each image's class, and the images themselves as (channels, height, width), decoded lazily.
Decoded = tuple[Sequence[str], Iterable[Pixels]]

# Raise this whenever decoding changes, so that old caches are rebuilt.
_VERSION = 1


class CachedImages(NamedTuple):
    items: ArrayItems
    labels: list[str]
    digest: str


def cache_folder() -> Path:
    """The user's cache folder, or `FEWSHOT_CACHE`."""
    return Path(os.environ.get("FEWSHOT_CACHE") or platformdirs.user_cache_dir("fewshot"))


def cached_images(name: str, root: Path, sources: Sequence[Path], decode: Callable[[], Decoded]) -> CachedImages:
    """The images that `decode` gives, which is called only if a file among `sources` has changed."""
    folder = cache_folder() / f"{name}-{digest_of(os.fsencode(root.resolve()))}"
    stamps = [(os.path.relpath(path, root), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sources]
    stem = folder / digest_of(ascii((_VERSION, stamps)).encode())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            # A cache that is absent, or that something has damaged, is built anew.
            with suppress(FileNotFoundError, ValueError):
                return _open(stem)
            remove_partial_files(folder)
            _build(stem, name, *decode())
            for stale in folder.glob("*.*"):
                if stale.stem != stem.name:
                    stale.unlink()
            return _open(stem)
    except OSError as error:
        raise InputError(
            f"Cannot build the image cache in {folder}: {error}. Set FEWSHOT_CACHE to a folder with room."
        ) from error


def _open(stem: Path) -> CachedImages:
    index = json.loads(stem.with_suffix(".json").read_bytes())
    if stem.with_suffix(".u8").stat().st_size != np.prod(index["shape"]):
        raise ValueError("truncated cache")
    # Copy-on-write keeps the pages shared, and gives torch the writable array that it wants.
    pixels = np.memmap(stem.with_suffix(".u8"), np.uint8, "c", shape=tuple(index["shape"]))
    return CachedImages(ArrayItems(torch.from_numpy(pixels)), index["labels"], index["digest"])


def _build(stem: Path, name: str, labels: Sequence[str], images: Iterable[Pixels]) -> None:
    if not labels:
        raise InputError(f"Found no images for {name}.")
    digest = hashlib.sha256()
    with atomic_write(stem.with_suffix(".u8")) as file:
        for image in tqdm(images, f"Decoding {name}", len(labels), unit="image", leave=False, delay=0.5):
            data = image.tobytes()
            digest.update(data)
            file.write(data)
    index = {"shape": [len(labels), *image.shape], "labels": list(labels), "digest": digest.hexdigest()}
    with atomic_write(stem.with_suffix(".json")) as file:
        file.write(json.dumps(index).encode())
