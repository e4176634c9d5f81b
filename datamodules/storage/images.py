"""Turning an image into a network's input."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from datamodules.errors import InputError
from datamodules.storage.cache import Pixels
from datamodules.storage.decoding import Picture, decode
from datamodules.storage.depth import Levels, eight_bit, has_band_for_opacity
from datamodules.storage.image_files import pages_of

MAX_SIZE = 1024


@dataclass(frozen=True)
class ImageFormat:
    """The preprocessing of a data set's images, which prediction must repeat.

    Attributes:
        size: The side of the square that an image is brought to.
        channels: 1 for grey, 3 for RGB.
        invert: Whether dark ink on white becomes bright on black.
        levels: What is black and what is white in images of over 8 bits. Without them, each is scaled alone.
        framing: timm's `interpolation`, `crop_pct` and `crop_mode`. Without them, a Lanczos filter squashes it.
        plain: Take files as Pillow alone gives them: the first page, and any fourth band as opacity.
        whole_colour: Join an ImageJ file's channels, and read all the bits of a 16-bit colour PPM.
    """

    size: int
    channels: int = 3
    invert: bool = False
    levels: Levels | None = None
    framing: tuple[str, float, str] | None = None
    plain: bool = False
    whole_colour: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_SIZE or self.channels not in (1, 3):
            raise InputError(
                f"Images need a size from 1 to {MAX_SIZE} and 1 or 3 channels, not {self.size} and {self.channels}."
            )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "ImageFormat":
        # A run that recorded no levels was trained on plain files, scaled by all 16 bits.
        fields = {"levels": (0, 65535), "plain": True, "whole_colour": False} | record
        given: dict[str, Any] = {
            key: tuple(x) if isinstance(x, list) else x for key, x in fields.items() if key != "kind"
        }
        return cls(**given)

    def record(self) -> dict[str, Any]:
        """This format as primitives, for a checkpoint."""
        return {"kind": "image"} | {key: list(x) if isinstance(x, tuple) else x for key, x in asdict(self).items()}

    def pages(self, file: Path) -> list[Path]:
        """A name for each picture that this format sees in a file."""
        return [file] if self.plain else pages_of(file, self.whole_colour)

    def open(self, file: Path | IO[bytes], name: str | None = None) -> Picture:
        """`name` stands for the file in an error."""
        return decode(file, name, 2 * self.size, self.plain, self.whole_colour)

    def read(self, file: Path | IO[bytes], name: str | None = None) -> Pixels:
        """Decode to uint8 (channels, size, size)."""
        return self.convert(self.open(file, name))

    def convert(self, picture: Picture) -> Pixels:
        """The same, from a picture of any mode. What is transparent becomes white."""
        image = eight_bit(picture, self.levels)
        if image.has_transparency_data and (self.plain or not has_band_for_opacity(image)):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode == "LAB":  # Pillow converts it to nothing else.
            image = image.convert("RGB")
        # Converting first matters: Pillow resizes 1-bit and palette images without any filter.
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.framing:
            return np.asarray(_timm_transform(self.size, *self.framing)(image))
        image = image.resize((self.size, self.size), Image.Resampling.LANCZOS)
        return pixels_of(ImageOps.invert(image) if self.invert else image)


@cache
def _timm_transform(size: int, interpolation: str, share: float, mode: str) -> Callable[[Image.Image], Pixels]:
    from timm.data import create_transform

    return create_transform(size, interpolation=interpolation, crop_pct=share, crop_mode=mode, use_prefetcher=True)


def stated_levels(levels: Sequence[float] | None) -> Levels | None:
    if levels is not None and not (np.shape(levels) == (2,) and -np.inf < levels[0] < levels[1] < np.inf):
        raise InputError(f"levels must be the values of black and of white, such as [0, 4095], but is {levels}.")
    return None if levels is None else (levels[0], levels[1])


def pixels_of(image: Image.Image) -> Pixels:
    """An 8-bit image as (channels, height, width)."""
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)
