"""The layouts that Mini-ImageNet is passed around in. Each finder returns `None` if it sees none of its own."""

import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from datamodules.errors import InputError
from datamodules.storage.cache import Decoded
from datamodules.storage.image_files import visible
from datamodules.storage.images import ImageFormat
from datamodules.storage.pickles import load_arrays

FORMAT = ImageFormat(size=84)
_SUFFIXES = (".jpg", ".jpeg", ".png")
_SPLIT_NAMES = {"train": ["train"], "val": ["val", "validation"], "test": ["test"]}


class Layout(NamedTuple):
    sources: list[Path]
    decode: Callable[[], Decoded]


def find(root: Path, split: str) -> Layout | None:
    """The first layout that `root` holds the split in."""
    finders = _split_folders, _pickles, _split_archives, _csv_lists
    return next(filter(None, (finder(root, split) for finder in finders)), None)


def _from_files(files: list[tuple[str, Path]], *others: Path) -> Layout:
    paths = [path for _, path in files]
    return Layout([*paths, *others], lambda: ([label for label, _ in files], map(FORMAT.read, paths)))


def _images_in(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in _SUFFIXES]


def _split_folders(root: Path, split: str) -> Layout | None:
    # An ILSVRC2012 root also has a `train` folder, but with far more than 100 classes.
    for name in _SPLIT_NAMES[split]:
        classes = visible(root / name, "*/")
        if 0 < len(classes) <= 100 and not _holds_ilsvrc(root, split, classes[0]):
            return _from_files([(folder.name, path) for folder in classes for path in _images_in(folder)])
    return None


def _holds_ilsvrc(root: Path, split: str, folder: Path) -> bool:
    """Whether `folder` is ImageNet's own, for the CSV lists to select from, and not a ready split."""
    return _csv_path(root, split) is not None and not (root / "test").is_dir() and bool(_by_rank(folder))


def _split_archives(root: Path, split: str) -> Layout | None:
    archives = visible(root, f"{split}*.tar*")
    return Layout(archives, partial(_decode_archives, archives)) if archives else None


def _decode_archives(archives: list[Path]) -> Decoded:
    files = []
    for path in archives:
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    name = PurePosixPath(member.name)
                    wanted = member.isfile() and name.suffix.lower() in _SUFFIXES and name.name[0] != "."
                    if wanted and (file := archive.extractfile(member)):
                        files.append((name.parent.name, name.name, f"{path}/{name}", file.read()))
        except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error, OSError) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise InputError(f"{path} is truncated or corrupt ({cause}). Replace the file.") from error
    files.sort()
    return [file[0] for file in files], (FORMAT.read(io.BytesIO(data), name) for *_, name, data in files)


def _pickles(root: Path, split: str) -> Layout | None:
    # Gidaris's train_phase_val and train_phase_test files hold training classes, so they are never read.
    gidaris = "train_phase_train" if split == "train" else split
    names = [f"mini-imagenet-cache-{name}.pkl" for name in _SPLIT_NAMES[split]]
    names.append(f"miniImageNet_category_split_{gidaris}.pickle")
    return next((from_pickle(root / name) for name in names if (root / name).is_file()), None)


def from_pickle(path: Path) -> Layout:
    return Layout([path], partial(_decode_pickle, path))


def _decode_pickle(path: Path) -> Decoded:
    content = load_arrays(path)
    try:
        if "class_dict" in content:
            images = content["image_data"]
            rows = [(str(name), int(row)) for name, rows in content["class_dict"].items() for row in rows]
        else:
            images = content["data"]
            names = {label: str(name) for name, label in content["catname2label"].items()}
            rows = [(names[label], row) for row, label in enumerate(content["labels"])]
        sound = images.dtype == np.uint8 and images.shape == (len({row for _, row in rows}), 84, 84, 3)
        sound = sound and sorted(row for _, row in rows) == list(range(len(images)))
    except (KeyError, TypeError, AttributeError, ValueError):
        sound = False
    if not sound:
        raise InputError(
            f"{path} is not a Mini-ImageNet pickle. It must hold uint8 images of shape (N, 84, 84, 3), with "
            "one class each, as image_data and class_dict, or as data, labels and catname2label."
        )
    rows.sort()
    return [name for name, _ in rows], (images[row].transpose(2, 0, 1) for _, row in rows)


def _csv_path(root: Path, split: str) -> Path | None:
    paths = (folder / f"{name}.csv" for folder in (root, root / "ravi") for name in _SPLIT_NAMES[split])
    return next(filter(Path.is_file, paths), None)


def _csv_lists(root: Path, split: str) -> Layout | None:
    if (listing := _csv_path(root, split)) is None:
        return None
    ranked: dict[str, list[Path]] = {}
    files = []
    for label, name in _read_list(listing):
        path = root / "images" / name
        if not path.is_file():
            if label not in ranked:
                ranked[label] = _by_rank(root / label) or _by_rank(root / "train" / label)
            # A listed name is the class id and the file's 1-based rank in ILSVRC2012's training folder.
            rank = int(name[9:17])
            if not 0 < rank <= len(ranked[label]):
                raise InputError(
                    f"{listing} lists {name}, which is missing. Put it in {root / 'images'}, or put "
                    f"ILSVRC2012's complete training folder {label} in {root}."
                )
            path = ranked[label][rank - 1]
        files.append((label, path))
    return _from_files(files, listing)


def _read_list(path: Path) -> list[tuple[str, str]]:
    """Sorted (class, file name) pairs. A name begins with its class, so the other cells do not matter."""
    pairs = set()
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if match := re.search(r"(n\d{8})\d{8}\.\w+", line, re.IGNORECASE):
            pairs.add((match[1].lower(), match[0].lower()))
        elif pairs and re.search(r"n\d", line):
            raise InputError(f"{path}, line {number}: expected a name like n0153282900000005.jpg in {line!r}.")
    if not pairs:
        raise InputError(f"{path} lists no names like n0153282900000005.jpg. Save Ravi's list there as UTF-8.")
    return sorted(pairs)


def _by_rank(folder: Path) -> list[Path]:
    """ILSVRC2012's files of one class, in the numerical order that the lists count them in."""
    numbered = [(int(m[1]), p) for p in _images_in(folder) if (m := re.fullmatch(r"n\d{8}_(\d+)", p.stem))]
    return [path for _, path in sorted(numbered)]
