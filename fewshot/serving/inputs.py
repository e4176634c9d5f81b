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


def listed(inputs: Any) -> Any:
    """A column of a frame, or a frame of one column of texts, as a list. Tensors become arrays."""
    if isinstance(inputs, str | PathLike | Image.Image) or not (
        hasattr(inputs, "__iter__") or hasattr(inputs, "__array__")
    ):
        raise InputError(f"Pass a list of inputs, and not a single {type(inputs).__name__}.")
    if isinstance(inputs, Tensor):
        return inputs.detach().cpu().numpy()
    shape: Any = getattr(inputs, "shape", ())
    if shape[1:] == (1,) and shape[0] and isinstance(np.asarray(inputs)[0, 0], str | PathLike):
        return np.asarray(inputs)[:, 0].tolist()
    return inputs if len(shape) > 1 or not hasattr(inputs, "__iter__") else list(inputs)


def kind_of(inputs: Any) -> str:
    """`image`, `text` or `features`. Strings name images if all are files, or most end as image files do."""
    if not isinstance(inputs, list):
        return "image" if len(getattr(inputs, "shape", ())) > 2 else "features"
    if words := [x for x in inputs if isinstance(x, str)]:
        paths = sum(file_and_page(Path(x))[0].suffix.lower() in SUFFIXES for x in words)
        return "image" if 2 * paths > len(words) or all(map(os.path.isfile, words)) else "text"
    return (
        "image" if inputs and (isinstance(inputs[0], PathLike | Image.Image) or np.ndim(inputs[0]) > 1) else "features"
    )


def require_kind(inputs: Any, kind: str) -> None:
    """Going through a frame would give its columns' names, and going through one image its rows of pixels."""
    shape = tuple(getattr(inputs, "shape", ()))
    if kind == "features":
        for name in (name for name, dtype in dict(getattr(inputs, "dtypes", {})).items() if dtype.kind not in "biuf"):
            raise InputError(
                f"The column {name!r} is not numeric. Pass one column of texts or paths, encode it first, or give "
                "the table to `fewshot predict`."
            )
    elif shape and (kind == "text" or len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4)):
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
    for row in (~torch.isfinite(outputs)).reshape(len(outputs), -1).any(1).nonzero()[:1, 0].tolist():
        raise InputError(
            f"The prediction for {name(row)} is not a finite number, so nothing was written. Look for a vast value "
            "there or in the support set, or lower the inner rate if adapting has diverged."
        )
    return outputs
