"""Decoded images as a uint8 memory map, built once and shared by every process on a machine."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules.errors import InputError
from datamodules.storage.digests import digest_of
from datamodules.storage.files import atomic_write, cache_folder, remove_partial_files
from datamodules.storage.items import ArrayItems

Pixels = NDArray[np.uint8]
# Each image's class, and the images themselves as (channels, height, width), decoded lazily.
Decoded = tuple[Sequence[str], Iterable[Pixels]]

# Raise this whenever decoding changes, so that old caches are rebuilt.
_VERSION = 3
_DAMAGED = OSError, ValueError, KeyError, TypeError


class CachedImages(NamedTuple):
    items: ArrayItems
    labels: list[str]
    digest: str


def cached_images(name: str, root: Path, sources: Sequence[Path], decode: Callable[[], Decoded]) -> CachedImages:
    """The images that `decode` gives, which is called only if a file among `sources` has changed."""
    stem = _stem(name, root, sources)
    folder = stem.parent
    # A whole cache needs no lock, so it may be read-only. One that is absent or damaged is built anew.
    with suppress(*_DAMAGED):
        return _open(stem)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            with suppress(*_DAMAGED):  # Another process may have built it meanwhile.
                return _open(stem)
            remove_partial_files(folder)
            _build(stem, name, *decode())
            for stale in folder.glob("*.*"):
                if stale.stem != stem.name:
                    stale.unlink()
            return _open(stem)
    except OSError as error:
        raise InputError(
            f"Cannot build the cache in {folder}: {error}. Set FEWSHOT_CACHE to a folder with room."
        ) from error


def remembered(name: str, root: Path, sources: Sequence[Path], measure: Callable[[], Any]) -> Any:
    """Likewise for something small, as JSON. Where it cannot be kept, it is measured each time."""
    file = _stem(name, root, sources).with_suffix(".json")
    with suppress(*_DAMAGED):
        return json.loads(file.read_bytes())
    text = json.dumps(measure())
    with suppress(OSError), atomic_write(file) as stream:
        stream.write(text.encode())
    return json.loads(text)


def _stem(name: str, root: Path, sources: Sequence[Path]) -> Path:
    stamps = [(os.path.relpath(path, root), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sources]
    folder = cache_folder() / f"{name}-{digest_of(os.fsencode(root.resolve()))}"
    return folder / digest_of(ascii((_VERSION, stamps)).encode())


def _open(stem: Path) -> CachedImages:
    index = json.loads(stem.with_suffix(".json").read_bytes())
    stat = (file := stem.with_suffix(".u8")).stat()
    if index["seal"] != _seal(index) or index["digest"] != _digest(file, stat.st_mtime_ns, stat.st_ctime_ns):
        raise ValueError("damaged cache")
    # Copy-on-write keeps the pages shared, and gives torch the writable array that it wants.
    pixels = np.memmap(file, np.uint8, "c", shape=tuple(index["shape"]))
    return CachedImages(ArrayItems(torch.from_numpy(pixels)), index["labels"], index["digest"])


def _seal(index: dict[str, Any]) -> str:
    return digest_of(json.dumps([index["shape"], index["labels"]]).encode())


@cache
def _digest(path: Path, *stamps: int) -> str:
    """The splits of a source may share one file, which is read once while its `stamps` stay the same."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _build(stem: Path, name: str, labels: Sequence[str], images: Iterable[Pixels]) -> None:
    if not labels:
        raise InputError(f"Found no images for {name}.")
    digest = hashlib.sha256()
    with atomic_write(stem.with_suffix(".u8")) as file:
        for image in tqdm(images, f"Decoding {name}", len(labels), unit="image", leave=False, delay=0.5):
            data = image.tobytes()
            if not file.tell() and (size := len(data) * len(labels)) > shutil.disk_usage(stem.parent).free:
                raise OSError(errno.ENOSPC, f"it would take {size / 1e9:,.1f} GB, which is more than is free")
            digest.update(data)
            file.write(data)
    index = {"shape": [len(labels), *image.shape], "labels": list(labels), "digest": digest.hexdigest()}
    with atomic_write(stem.with_suffix(".json")) as file:
        file.write(json.dumps(index | {"seal": _seal(index)}).encode())
