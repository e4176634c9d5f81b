"""Bringing an instrument's values to 8 bits. A file says how many bits it stores, and not how many are in use."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.errors import warn_once
from datamodules.storage.decoding import UPRIGHT, Bands, Picture

#: The values that stand for black and for white.
Levels = tuple[float, float]

_WHITES = (255, 1023, 4095, 16383, 65535)
_MOST_CLIPPED = 0.01
_TOO_DIM = 16
# What writers put where they have no data. The highest value of an integer type serves too.
_NO_DATA = -9999


def shared_levels(pictures: Iterable[Picture | None]) -> Levels | None:
    """One scale for a set of images, so that a dim one stays dim. `None` if all have bytes."""
    deep = (_colours(x.values) for x in pictures if isinstance(x, Bands) and x.values.dtype != np.uint8)
    if not (ranges := [_range(values) for values in deep]):
        return None
    lows, highs, whole = zip(*ranges, strict=True)
    return _levels(min(lows), max(highs), any(whole))


def _colours(values: NDArray[Any]) -> NDArray[Any]:
    return values[..., : 3 if values.shape[2] >= 3 else 1]


def _measured(values: NDArray[Any]) -> NDArray[Any]:
    top = np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return values[(values > np.int64(_NO_DATA)) & (values < top)]


def _range(values: NDArray[Any]) -> tuple[float, float, bool]:
    """The lowest and the highest measurement, and whether they are integers."""
    known, whole = _measured(values), values.dtype.kind != "f"
    return (float(known.min()), float(known.max()), whole) if known.size else (np.inf, -np.inf, whole)


def _levels(low: float, high: float, whole: bool) -> Levels:
    """From zero to the first usual white, unless the values do not fit one, or would hardly differ under it."""
    white = next((white for white in (_WHITES if whole else (1,)) if high <= white + 0.002), None)
    if low >= high:
        return (0, white) if white and low >= 0 else (min(0, low), max(1, high))
    return (0, white) if white and low > -0.002 and (high - low) * _TOO_DIM > white else (low, high)


def _bytes(values: NDArray[Any], levels: Levels | None) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    low, high, whole = _range(values)
    black, white = _levels(low, high, whole)
    if levels and levels[1] in _WHITES and not whole and high < 1.002:
        black, white = 0, 1  # Floats among integers.
    elif levels:
        known = _measured(values)
        fits = np.count_nonzero((known < levels[0]) | (known > levels[1])) <= _MOST_CLIPPED * known.size
        # A narrow range is kept as it is, since a warmer or brighter scene should look so.
        black, white = levels if fits or (levels[0] > 0 and low > 0) else (min(black, levels[0]), max(white, levels[1]))
    scaled = (values.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def eight_bit(picture: Picture, levels: Levels | None = None) -> Image.Image:
    """A picture that would be clipped under `levels`, or that is given none, takes its own."""
    if not isinstance(picture, Bands):
        return picture
    colours = _bytes(_colours(picture.values), levels)
    if levels and picture.values.dtype != np.uint8 and 0 < colours.max() <= 256 / _TOO_DIM:
        warn_once(
            f"Some images are nearly black, as {levels[1]:g} stands for white. If they come from an instrument with "
            "fewer bits than the examples or the training images, convert them all to one depth."
        )
    bands = [255 - colours if picture.negative else colours]
    if picture.values.shape[2] in (2, 4):
        bands.append(_bytes(picture.values[..., -1:], (0, 255)))
    image = Image.fromarray(stacked[..., 0] if (stacked := np.dstack(bands)).shape[2] == 1 else stacked)
    return image.transpose(UPRIGHT[picture.orientation]) if picture.orientation in UPRIGHT else image


def has_band_for_opacity(image: Image.Image) -> bool:
    """Writers call any fourth band opacity. Real opacity is full for most of what shows, or is the drawing."""
    if image.mode not in ("RGBA", "LA"):
        return False
    pixels = np.asarray(image)
    clear, *between, opaque = image.getchannel("A").histogram()
    if sum(between) < opaque:
        return False
    # Under real transparency, there is seldom a picture.
    judged = pixels[..., :-1] if sum(between) > clear + opaque else pixels[pixels[..., -1] == 0][None, :, :-1]
    return bool(judged.size and np.ptp(judged, (0, 1)).any())
