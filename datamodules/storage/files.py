"""Where the cache is, and writing a file so that a reader sees the old contents or the new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    """The user's cache folder, or `FEWSHOT_CACHE`."""
    return Path(os.environ.get("FEWSHOT_CACHE") or platformdirs.user_cache_dir("fewshot"))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a sibling of `path`, which replaces it once it is whole and on disk, and keeps its permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{os.getpid()}.fewshot-partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # There may be no earlier file, or no right to give one away.
                shutil.copymode(path, partial)
                if hasattr(os, "chown"):
                    os.chown(partial, path.stat().st_uid, path.stat().st_gid)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must hold the folder's lock."""
    for partial in folder.glob(".*.fewshot-partial"):
        partial.unlink()
