"""Turning an image file into a network's input."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from datamodules.cache import Pixels
from datamodules.errors import InputError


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

    def record(self) -> dict[str, Any]:
        """This format as primitives, for a checkpoint."""
        return {"kind": "image", **asdict(self)}

    def read(self, file: Path | IO[bytes], name: str | None = None) -> Pixels:
        """Decode to uint8 (channels, size, size). `name` stands for the file in an error."""
        try:
            with Image.open(file) as opened:
                # Converting first matters: Pillow resizes 1-bit images without any filter.
                image = opened.convert("L" if self.channels == 1 else "RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {name or file}: {error}. Replace the file.") from error
        image = image.resize((self.size, self.size), Image.Resampling.LANCZOS)
        return np.atleast_3d(ImageOps.invert(image) if self.invert else image).transpose(2, 0, 1)


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Sorted matches in `folder`, without hidden entries and Windows' thumbnail files."""
    return sorted(
        path
        for path in folder.glob(pattern)
        if not path.name.startswith(".") and path.name.lower() not in ("thumbs.db", "desktop.ini")
    )
