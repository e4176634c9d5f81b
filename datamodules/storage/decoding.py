"""Opening image files of any depth and any number of bands."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from datamodules.errors import InputError
from datamodules.storage.image_files import TIFF_SUFFIXES, file_and_page, imagej_channels

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}
_MOST_PIXELS = 178_956_970  # Pillow's own limit.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2


class Bands(NamedTuple):
    """An image whose values are not yet known to be bytes.

    Attributes:
        values: (height, width, bands): grey or RGB, and then perhaps what claims to be opacity.
        negative: Whether the lowest value is white.
        orientation: Its EXIF orientation.
    """

    values: NDArray[Any]
    negative: bool = False
    orientation: int = 1


Picture = Image.Image | Bands


def picture_of(image: Image.Image | NDArray[Any]) -> Picture:
    """An image in memory. An array is (height, width), or has one to four bands last or first."""
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):
            return image
        negative = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return _bands(np.atleast_3d(np.asarray(image)), negative, 16)
    if image.ndim == 3 and image.shape[0] <= 4 < image.shape[2]:
        image = image.transpose(1, 2, 0)
    if (
        image.ndim not in (2, 3)
        or np.atleast_3d(image).shape[2] > 4
        or not image.size
        or image.dtype.kind not in "biuf"
    ):
        raise InputError(f"An array of {image.dtype} with shape {image.shape} is not an image of one to four bands.")
    return Bands(np.atleast_3d(image.astype(np.float32) if image.dtype == bool else image))


def decode(
    file: Path | IO[bytes],
    name: object = None,
    least: int | None = None,
    plain: bool = False,
    whole_colour: bool = True,
) -> Picture:
    """The upright picture in a file.

    Args:
        name: Stands for the file in an error.
        least: A large JPEG may be decoded at a fraction of its size, down to this side.
        plain: Take the file as Pillow alone gives it.
        whole_colour: Join an ImageJ file's channels, and read all the bits of a 16-bit colour PPM.
    """
    with _opened(file, name, plain, whole_colour) as image:
        if isinstance(image, Bands):
            return image
        image.draft(None, (least, least) if least else None)
        image.load()
        # Not `exif_transpose`, which writes the tags back and fails on any that is malformed.
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        animated = image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
        upright = image if turn is None else image.transpose(turn)
        picture = picture_of(upright.copy() if plain else upright)  # A copy has no tags.
    if animated:
        warnings.warn(f"{name or file} is an animation. Only its first frame is read.", stacklevel=1)
    return picture


def deep_bands(file: Path) -> Bands | None:
    """The same, for a file that may have over 8 bits a band. Of any other, only the header is read."""
    with _opened(file, None, False, True) as image:
        picture = image if isinstance(image, Bands) else picture_of(image)
    return picture if isinstance(picture, Bands) else None


@contextmanager
def _opened(file: Path | IO[bytes], name: object, plain: bool, whole_colour: bool) -> Iterator[Picture]:
    path, page = file_and_page(file) if isinstance(file, Path) else (None, None)
    suffix = path.suffix.lower() if path else ""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
        stream: Any = path.open("rb") if path else file
        with stream, warnings.catch_warnings(action="ignore"):
            if suffix in TIFF_SUFFIXES and not plain and (bands := _tiff_bands(stream, (page or 1) - 1, whole_colour)):
                yield bands
                return
            stream.seek(0)
            may_be_heif = stream.read(8).endswith(b"ftyp")  # Phones and chat programs save it as .jpg too.
            image = Image.open(stream, formats=_FORMATS + (_heif() if may_be_heif else ()))
            if page:
                image.seek(page - 1)
            deep = None if plain else _png_bands(image, stream) or (_ppm_bands(image, stream) if whole_colour else None)
            yield deep or image
    except Image.DecompressionBombError as error:
        raise InputError(f"{name or file} has over 178 million pixels. Scale it down.") from error
    except Exception as error:  # A damaged file can raise almost anything.
        cause = "not a known image format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read {name or file}: {cause}. Replace or remove it.") from error


def _heif() -> tuple[str]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _png_bands(image: Any, stream: IO[bytes]) -> Bands | None:
    """Of 16-bit colour, Pillow keeps only the high byte."""
    if image.format != "PNG" or image.mode.startswith("I") or ";16" not in image.tile[0][3]:
        return None
    import imagecodecs

    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    stream.seek(0)
    return Bands(imagecodecs.png_decode(stream.read()), False, orientation)


def _ppm_bands(image: Any, stream: IO[bytes]) -> Bands | None:
    """Likewise. A file that states a lower maximum is scaled by Pillow."""
    if image.format != "PPM" or image.tile[0][0] != "ppm" or image.tile[0][3] != ("RGB", 65535):
        return None
    stream.seek(image.tile[0][2])
    values = np.frombuffer(stream.read(6 * image.width * image.height), ">u2")
    return Bands(values.astype(np.uint16).reshape(image.height, image.width, 3))


def _tiff_bands(stream: Any, index: int, join_channels: bool) -> Bands | None:
    """Pillow knows more colour spaces, and tifffile more depths and bands."""
    import tifffile

    try:
        page: Any = (tiff := tifffile.TiffFile(stream)).pages[index]
    except tifffile.TiffFileError:
        return None  # Another format may hide behind the suffix.
    if page.imagelength * page.imagewidth > _MOST_PIXELS:
        raise Image.DecompressionBombError
    if join_channels and (channels := imagej_channels(tiff)) > 1:
        if channels > 3:
            raise ValueError(f"it has {channels} channels, and does not say which are red, green and blue")
        planes = [tiff.pages[index + channel].asarray() for channel in range(channels)]
        return Bands(np.dstack(planes + [np.zeros_like(planes[0])] * (3 - channels)))
    colours = 3 if page.photometric == _RGB else 1
    ordinary = page.bitspersample <= 8 and page.samplesperpixel == colours
    if ordinary or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return None
    if page.imagedepth > 1 or (colours == 1 and page.samplesperpixel > 4):
        raise ValueError(f"it has shape {page.shape}, and does not say which bands are red, green and blue")
    values = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    shown = 3 if page.samplesperpixel >= 3 else 1
    claims_opacity = page.samplesperpixel == colours + 1 and any(page.extrasamples)
    bands = _bands(values[..., : shown + claims_opacity], page.photometric == _WHITE_IS_ZERO, page.bitspersample)
    return bands._replace(orientation=page.tags.valueof("Orientation", 1))


def _bands(values: NDArray[Any], negative: bool, bits: int) -> Bands:
    if negative and values.dtype.kind == "u" and values.min() > 0.75 * (top := 2**bits - 1):
        return Bands(top - values)  # Few bits, counted down from the top of many.
    return Bands(values, negative)
