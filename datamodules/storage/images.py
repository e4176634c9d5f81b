"""Finding image files, and turning each into a network's input."""

import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from datamodules.errors import InputError
from datamodules.storage.cache import Pixels
from datamodules.storage.names import require_one_encoding

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
# HEIC cannot be read, but is listed so that such photographs are reported rather than passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif"),
    *(".heic", ".heif"),
}
MAX_SIZE = 1024
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}


@dataclass(frozen=True)
class ImageFormat:
    """The preprocessing of a data set's images, which prediction must repeat.

    Attributes:
        size: The side of the square that an image is squashed to, with a Lanczos filter.
        channels: 1 for grey, 3 for RGB.
        invert: Whether dark ink on white becomes bright on black.
    """

    size: int
    channels: int = 3
    invert: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_SIZE or self.channels not in (1, 3):
            raise InputError(
                f"Images need a size from 1 to {MAX_SIZE} and 1 or 3 channels, not {self.size} and {self.channels}."
            )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "ImageFormat":
        return cls(record["size"], record["channels"], record["invert"])

    def record(self) -> dict[str, Any]:
        """This format as primitives, for a checkpoint."""
        return {"kind": "image", **asdict(self)}

    def read(self, file: Path | IO[bytes], name: str | None = None) -> Pixels:
        """Decode to uint8 (channels, size, size). `name` stands for the file in an error."""
        try:
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
            stream = file.open("rb") if isinstance(file, Path) else file
            with (
                stream,
                warnings.catch_warnings(action="ignore"),
                Image.open(stream, formats=_FORMATS) as image,
            ):
                image.draft(None, (2 * self.size, 2 * self.size))  # A large JPEG decodes at a fraction.
                image.load()
                # Not `exif_transpose`, which writes the tags back and fails on any that is malformed.
                turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
                return self.convert(image if turn is None else image.transpose(turn))
        except Image.DecompressionBombError as error:
            raise InputError(f"{name or file} has over 178 million pixels. Scale it down.") from error
        except Exception as error:  # A damaged file can raise almost anything.
            cause = "not a known image format" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(f"Cannot read {name or file}: {cause}. Replace or remove it.") from error

    def convert(self, image: Image.Image) -> Pixels:
        """The same, from an image of any mode. What is transparent becomes white."""
        image = eight_bit(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        # Converting first matters: Pillow resizes 1-bit and palette images without any filter.
        image = image.convert("L" if self.channels == 1 else "RGB")
        image = image.resize((self.size, self.size), Image.Resampling.LANCZOS)
        return pixels_of(ImageOps.invert(image) if self.invert else image)


def eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit and floating-point values, rather than scale them."""
    if not (image.mode.startswith("I") or image.mode == "F"):
        return image
    values = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
    if not -0.5 < values.min() <= values.max() < 255.5 or (image.mode == "I" and values.max() < 1):
        raise InputError("its values do not fit 0 to 1 (floating point) or span 16 bits (integers)")
    return Image.fromarray(values.round().astype(np.uint8))


def pixels_of(image: Image.Image) -> Pixels:
    """An 8-bit image as (channels, height, width)."""
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Sorted matches in `folder`, without what operating systems leave there."""
    return sorted(path for path in folder.glob(pattern) if not _is_clutter(path.name))


def image_files(folder: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The images at any depth under `folder`, in sorted order. Links are followed, but not in circles."""
    if (real := folder.resolve()) not in _ancestors:
        for name in sorted(name for name in os.listdir(folder) if not _is_clutter(name)):
            if (path := folder / name).is_dir():
                yield from image_files(path, (*_ancestors, real))
            elif path.suffix.lower() in SUFFIXES:
                yield path


def class_folders(folder: Path, names: Collection[str] | None = None) -> dict[str, list[Path]]:
    """The images of each subfolder, or of those named, by its name."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. It should hold a subfolder of images for each class.")
    classes = {x.name: list(image_files(x)) for x in visible(folder, "*/") if names is None or x.name in names}
    if len(classes) < 2:
        raise InputError(f"{folder} needs a subfolder of images for each of two or more classes.")
    require_one_encoding(classes, folder)
    for name in (name for name, files in classes.items() if not files):
        raise InputError(f"The class folder {folder / name} holds no images. Add some, or remove it.")
    return classes
