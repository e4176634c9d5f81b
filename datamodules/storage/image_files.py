"""Finding the images in a folder."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from datamodules.errors import InputError
from datamodules.storage.names import require_one_encoding

TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
    *TIFF_SUFFIXES,
}
_PAGE = re.compile(r"(.*\.tiff?)#page=([1-9]\d*)", re.IGNORECASE | re.DOTALL)


def file_and_page(path: Path) -> tuple[Path, int | None]:
    """`stack.tif#page=2` names one page of a TIFF, counted from 1."""
    match = _PAGE.fullmatch(path.name)
    return (path.with_name(match[1]), int(match[2])) if match else (path, None)


def imagej_channels(tiff: Any) -> int:
    """How many pages in a row are the channels of one picture."""
    return (tiff.imagej_metadata or {}).get("channels", 1) if tiff.pages[0].samplesperpixel == 1 else 1


def pages_of(path: Path, join_channels: bool = True) -> list[Path]:
    """A name for each picture in a file. Thumbnails, masks and the lower levels of a pyramid are none."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        import tifffile

        with suppress(Exception), tifffile.TiffFile(path) as tiff:  # Reading a damaged file will report it.
            frames: list[Any] = [page.keyframe for page in tiff.pages]
            pages = [n for n, frame in enumerate(frames, 1) if not (frame.is_reduced or frame.is_mask)]
            pages = pages[:: imagej_channels(tiff) if join_channels else 1]
            if pages and pages != [1]:
                return [path.with_name(f"{path.name}#page={number}") for number in pages]
    return [path]


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Sorted matches in `folder`, without what operating systems leave there."""
    return sorted(path for path in folder.glob(pattern) if not _is_clutter(path.name))


def image_files(folder: Path, skipped: list[Path] | None = None, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The image files at any depth, sorted, with the others in `skipped`. Links are not followed in circles."""
    if (real := folder.resolve()) not in _ancestors:
        for name in sorted(name for name in os.listdir(folder) if not _is_clutter(name)):
            if (path := folder / name).is_dir():
                yield from image_files(path, skipped, (*_ancestors, real))
            elif path.suffix.lower() in SUFFIXES:
                yield path
            elif skipped is not None:
                skipped.append(path)


def class_folders(
    folder: Path, names: Collection[str] | None = None, skipped: list[Path] | None = None, fewest: int = 2
) -> dict[str, list[Path]]:
    """The image files of each subfolder, or of those named, by its name."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. It should hold a subfolder of images for each class.")
    chosen = [path for path in visible(folder, "*/") if names is None or path.name in names]
    classes = {path.name: list(image_files(path, skipped)) for path in chosen}
    if len(classes) < fewest:
        raise InputError(f"{folder} needs a subfolder of images for each of two or more classes.")
    require_one_encoding(classes, folder)
    if empty := [name for name, files in classes.items() if not files]:
        raise InputError(f"The class folder {folder / empty[0]} holds no images. Add some, or remove it.")
    if skipped is not None:
        skipped += [path for path in visible(folder) if path.is_file()]
    return classes


def count_skipped(skipped: list[Path]) -> str:
    shown = ", ".join(map(str, skipped[:3])) + (", …" if len(skipped) > 3 else "")
    return f"Skipped {len(skipped):,} file(s) that are not images of a known format, or are in no class: {shown}"
