"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015): 1,623 characters, 20 drawings of each."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError, require_one_of
from datamodules.sampling.augment import Augment
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.storage.cache import Decoded, Pixels, cached_images
from datamodules.storage.download import data_folder, fetch, with_md5
from datamodules.storage.image_files import visible
from datamodules.storage.images import ImageFormat

URL = "https://github.com/brendenlake/omniglot/raw/master/python"
MD5 = {
    "images_background": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
}
FORMAT = ImageFormat(size=28, channels=1, invert=True)

# All five are background alphabets, so they validate under both splits.
VALIDATION_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
VINYALS_TEST_ALPHABETS = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}
VINYALS_TEST_CHARACTERS = {f"Gurmukhi/character{number}" for number in range(42, 46)}

_DRAWING = re.compile(r"(?:^|/)([^/]+/character\d+)/[^./][^/]*\.png$", re.IGNORECASE)


class Omniglot(EpisodicDataModule):
    """Handwritten characters as 1×28×28 floats, with ink at 1.

    Examples:
        >>> datamodules.Omniglot(ways=5, shots=1).episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([5, 1, 28, 28])

    Args:
        root: A folder with the two official zips, or torchvision's unpacked copy. It may be read-only.
        split: `vinyals` is 1,028 / 172 / 423 characters. `lake` tests on the evaluation alphabets,
            and validates on five of the background ones.
        rotations: Make each quarter turn of a character a class. By default, only under `vinyals`.
        augment: Shift, stretch and tilt training images slightly.
        download: Fetch missing archives into the cache folder.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        split: Literal["vinyals", "lake"] = "vinyals",
        rotations: bool | None = None,
        augment: bool = False,
        download: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_one_of(("vinyals", "lake"), split=split)
        self.root, self.split, self.augment, self.download = root, split, augment, download
        self.rotations = split == "vinyals" if rotations is None else rotations

    def preprocessing(self) -> dict[str, Any]:
        return FORMAT.record()

    def load(self, split: Split) -> ClassTasks:
        root = data_folder(self.root, "omniglot-py", "omniglot")
        parts = {part: self._files(root, part) for part in MD5}
        sources = [path for files in parts.values() for path in files]
        images = cached_images("omniglot", root, sources, partial(_decode, parts))
        classes = {}
        for label, rows in rows_by_class(images.labels).items():
            character, part, turn = label.split("|")
            if self._split_of(character, part) == split and (self.rotations or turn == "0"):
                classes[f"{character}/rot{turn}"] = rows
        augment = Augment(crop=0.85, shift=0.04, turn=10) if self.augment and split == "train" else None
        return ClassTasks(images.items, classes, images.digest, augment)

    def _split_of(self, character: str, part: str) -> Split:
        alphabet = character.split("/")[0]
        if alphabet in VALIDATION_ALPHABETS:
            return "val"
        if self.split == "lake":
            return "test" if part == "images_evaluation" else "train"
        held_out = alphabet in VINYALS_TEST_ALPHABETS or character in VINYALS_TEST_CHARACTERS
        return "test" if held_out else "train"

    def _files(self, root: Path, part: str) -> list[Path]:
        """The part's archive, or else its unpacked drawings."""
        if (archive := root / f"{part}.zip").is_file():
            return [archive]
        if drawings := visible(root / part, "*/character*/*.[pP][nN][gG]"):
            return drawings
        advice = (
            f"Put images_background.zip and images_evaluation.zip, from {URL}, "
            f"in {root} or in the folder that --data.root names."
        )
        return [fetch(URL, archive.name, with_md5(MD5[part]), allowed=self.download, advice=advice)]


def _decode(parts: dict[str, list[Path]]) -> Decoded:
    drawings = sorted(
        (match[1], part, name, data)
        for part, files in parts.items()
        for name, data in _read(files)
        if (match := _DRAWING.search(name))
    )
    if empty := parts.keys() - {part for _, part, _, _ in drawings}:
        raise InputError(f"{parts[min(empty)][0]} holds no Omniglot drawings. Replace it with the one at {URL}.")

    def images() -> Iterator[Pixels]:
        for _, _, name, data in drawings:
            image = FORMAT.read(io.BytesIO(data), name)
            yield from (np.rot90(image, turns, axes=(1, 2)) for turns in range(4))

    labels = [f"{character}|{part}|{90 * turns}" for character, part, _, _ in drawings for turns in range(4)]
    return labels, images()


def _read(files: list[Path]) -> list[tuple[str, bytes]]:
    if files[0].suffix != ".zip":
        return [(path.as_posix(), path.read_bytes()) for path in files]
    try:
        with zipfile.ZipFile(files[0]) as archive:
            return [(f"{files[0]}/{name}", archive.read(name)) for name in archive.namelist()]
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise InputError(f"{files[0]} is truncated or corrupt ({error}). Replace it with the one at {URL}.") from error
