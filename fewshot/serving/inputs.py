"""Telling what kind of inputs a `Classifier` was given, and reading them."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from datamodules import InputError
from datamodules.storage.image_files import SUFFIXES, file_and_page
from fewshot.serving.encoders import Encoder

#: Is told the position of an input that cannot be read, and why.
Skip = Callable[[int, InputError], None]
_SMALLEST_SIDE, _MOST_ELONGATED = 8, 4


def listed(inputs: Any, as_rows: bool) -> Any:
    """A column of a frame as a list, and likewise a frame of one column of texts or paths unless it is `as_rows`."""
    if isinstance(inputs, str | PathLike | Image.Image) or not any(
        hasattr(inputs, name) for name in ("__iter__", "__array__", "columns")
    ):
        raise InputError(f"Pass a list of inputs, and not a single {type(inputs).__name__}.")
    if isinstance(inputs, Tensor):
        return inputs.detach().cpu().numpy()
    shape: Any = getattr(inputs, "shape", ())
    if not as_rows and shape[1:] == (1,) and shape[0] and isinstance(np.asarray(inputs)[0, 0], str | PathLike):
        return np.asarray(inputs)[:, 0].tolist()
    return inputs if len(shape) > 1 or not hasattr(inputs, "__iter__") else list(inputs)


def kind_of(inputs: Any) -> str:
    """`image`, `text` or `features`. Strings name images if all are files, or most end as image files do."""
    if not isinstance(inputs, list):
        return _kind_of_array(tuple(getattr(inputs, "shape", ()))[1:])
    if words := [x for x in inputs if isinstance(x, str)]:
        paths = sum(file_and_page(Path(x))[0].suffix.lower() in SUFFIXES for x in words)
        return "image" if 2 * paths > len(words) or all(map(os.path.isfile, words)) else "text"
    if inputs and isinstance(inputs[0], PathLike | Image.Image):
        return "image"
    return _kind_of_array(np.shape(inputs[0]) if inputs else ())


def _kind_of_array(shape: tuple[int, ...]) -> str:
    if len(shape) == 2 and (min(shape) < _SMALLEST_SIDE or max(shape) > _MOST_ELONGATED * min(shape)):
        raise InputError(
            f"Each input has the shape {shape}, which is more like a series than an image. Flatten each to one row, "
            'or give inputs="image".'
        )
    return "image" if len(shape) > 1 else "features"


def require_kind(inputs: Any, kind: str) -> None:
    """Going through a frame would give its columns' names, and going through one image its rows of pixels."""
    shape = tuple(getattr(inputs, "shape", ()))
    if kind != "features" and shape and (kind == "text" or len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4)):
        raise InputError(
            f"Expected a list or a column of {kind}s, and got one {type(inputs).__name__} of shape {shape}."
        )


def name_of(item: Any, position: int) -> str:
    return str(item) if isinstance(item, str | PathLike) else f"input {position + 1}"


def read_in_chunks(
    encoder: Encoder, inputs: Iterable[Any], total: int, size: int, title: str, skip: Skip | None
) -> Iterator[tuple[list[int], list[Any]]]:
    """Positions, and what the encoder read there. Without `skip`, an input that cannot be read is an error."""

    def readable() -> Iterator[tuple[int, Any]]:
        for position, item in enumerate(tqdm(inputs, title, total, leave=False, delay=2, mininterval=1)):
            try:
                yield position, encoder.read(item)
            except InputError as error:
                if not skip:
                    raise
                skip(position, error)

    items = readable()
    while chunk := list(islice(items, size)):
        yield [position for position, _ in chunk], [item for _, item in chunk]


def require_finite(outputs: Tensor, name: Callable[[int], object]) -> Tensor:
    """`outputs`, unless one is NaN or infinite. `name` says which input a row is."""
    finite = torch.isfinite(outputs).reshape(len(outputs), -1).all(1)
    if not finite.all():
        row = int((~finite).nonzero()[0])
        raise InputError(
            f"The prediction for {name(row)} is not a finite number, so nothing was written. Look for a vast value "
            "there or in the support set, or lower the inner rate if adapting has diverged."
        )
    return outputs
