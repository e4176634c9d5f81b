"""Bringing an instrument's values to 8 bits. A file says how many bits it stores, and not how many are in use."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.storage.decoding import UPRIGHT, Bands, Picture

#: The values that stand for black and for white.
Levels = tuple[float, float]

_WHITES = (255, 1023, 4095, 16383, 65535)
_MOST_CLIPPED = 0.01
_TOO_DIM = 16


def shared_levels(pictures: Iterable[Picture | None]) -> Levels | None:
    """One scale for a set of images, so that a dim one stays dim. `None` if each has bytes, or floats from 0 to 1."""
    found = [own for x in pictures if isinstance(x, Bands) and (own := _own_levels(_colours(x.values)))]
    if not found:
        return None
    black, white = min(low for low, _ in found), max(high for _, high in found)
    if dim := sum((high - low) * _TOO_DIM <= white - black for low, high in found):
        warnings.warn(
            f"{dim:,} of {len(found):,} images are nearly black beside the brightest, which needs {white:g} for "
            "white. If they come from an instrument with fewer bits, convert them all to one depth.",
            stacklevel=1,
        )
    return black, white


def _colours(values: NDArray[Any]) -> NDArray[Any]:
    return values[..., : 3 if values.shape[2] >= 3 else 1]


def _own_levels(values: NDArray[Any]) -> Levels | None:
    if values.dtype == np.uint8:
        return None
    low, high = (float(f(values, where=np.isfinite(values), initial=0)) for f in (np.min, np.max))
    if values.dtype.kind == "f":
        return None if -0.002 < low <= high < 1.002 else (low, high)
    return low, next((white for white in _WHITES if high <= white and not low), high)


def _bytes(values: NDArray[Any], levels: Levels | None) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    black, white = own = _own_levels(values) or (0, 1)
    if levels and own != (0, 1):
        fits = ((values < levels[0]) | (values > levels[1])).mean() <= _MOST_CLIPPED
        black, white = levels if fits else (min(black, levels[0]), max(white, levels[1]))
    return np.nan_to_num((values - float(black)) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8)


def eight_bit(picture: Picture, levels: Levels | None = None) -> Image.Image:
    """A picture that would be clipped under `levels`, or that is given none, takes its own."""
    if not isinstance(picture, Bands):
        return picture
    colours = _bytes(_colours(picture.values), levels)
    bands = [255 - colours if picture.negative else colours]
    if picture.values.shape[2] in (2, 4):
        bands.append(_bytes(picture.values[..., -1:], None))
    image = Image.fromarray(stacked[..., 0] if (stacked := np.dstack(bands)).shape[2] == 1 else stacked)
    return image.transpose(UPRIGHT[picture.orientation]) if picture.orientation in UPRIGHT else image


def has_band_for_opacity(image: Image.Image) -> bool:
    """Writers call any fourth band opacity. Real opacity is mostly none or full, or else is itself the drawing."""
    if image.mode not in ("RGBA", "LA"):
        return False
    partial = sum(image.getchannel("A").histogram()[1:255])
    return 2 * partial > image.width * image.height and any(low < high for low, high in image.getextrema()[:-1])  # type: ignore[misc]
