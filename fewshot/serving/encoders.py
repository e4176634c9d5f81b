"""What every encoder does, and the reading of images. `images`, `texts` and `rows` have the encoders."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import warn_once
from datamodules.storage.cache import Pixels
from datamodules.storage.decoding import Bands, Picture, deep_bands, picture_of
from datamodules.storage.depth import shared_levels
from datamodules.storage.images import ImageFormat
from fewshot.kernels.linear import fastest_linear
from fewshot.serving.copies import Copies
from fewshot.serving.head import Calibration, Head

_PIXELS_PER_BATCH = 8 * 224 * 224
_ELONGATED = 2


class Encoder:
    """Two steps, so that tuning can repeat the second: `read` takes one item, and `features` a batch of those."""

    kind: str
    network: nn.Module = nn.Identity()
    #: How many items to hold at once.
    chunk = 1024
    bfloat16 = False
    cached = True
    #: Whether each feature has a meaning of its own, as a table's column has.
    has_columns = False
    #: A trained learner's, where the encoder is one's.
    checkpoint: bytes | None = None

    def record(self) -> dict[str, Any]:
        """The constructor's arguments, as primitives."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        """What to call it in a report."""
        return "None: the table's own columns are compared"

    def tensors(self) -> dict[str, Tensor]:
        """Those of its arguments that are tensors."""
        return {}

    def measure(self, support: Sequence[Any], y: Tensor | None) -> None:
        """Settle whatever the support set is to decide. `y` holds its classes, if it has any."""

    def use_cache(self, cached: bool) -> None:
        """Turn the cache of embeddings on or off. An encoder that is tuned must not use it."""
        self.cached = cached

    def remarks(self) -> list[str]:
        """What it settled, for the user."""
        return []

    def read(self, item: Any) -> Any:
        return item

    def identity(self, item: Any) -> object:
        """Equal for read items that are copies."""
        raise NotImplementedError

    def batches(self, items: Sequence[Any]) -> list[list[int]]:
        """The positions of the read items that should pass through the network together."""
        return [list(range(len(items)))]

    def features(self, items: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    def of_names(self, names: Sequence[str]) -> Tensor | None:
        """For each name of a class, a vector whose product with an input's features is their cosine, if it can tell."""
        return None

    def head(self, x: Tensor, y: Tensor, calibration: Calibration | None = None, copies: Copies | None = None) -> Any:
        """What turns these features into logits."""
        return Head(x, y, calibration, copies, self.kind)

    def space(self, features: Tensor, support: Tensor) -> Tensor:
        """Where familiarity is measured, and copies are found, given the `support` set's features."""
        return features

    def exported(self) -> tuple[dict[str, Any], Callable[..., Tensor]]:
        """The preprocessing that an exported file leaves to its user, and the part of `features` that it holds."""
        raise InputError("This predictor cannot be exported. Use `predict --save`.")

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters(), torch.empty(0)).device

    def embed(self, items: Sequence[Any]) -> Tensor:
        """`features` of any number of read items."""
        batches = self.batches(items)
        with fastest_linear(), torch.autocast(self.device.type, torch.bfloat16, self.bfloat16):
            parts = [self.features([items[i] for i in batch]) for batch in batches]
        return torch.cat(parts)[torch.tensor([i for batch in batches for i in batch]).argsort()]


class ImageReader(Encoder):
    """Takes paths, PIL images and arrays, and gives their pixels."""

    kind = "image"

    def __init__(self, format: dict[str, Any]) -> None:
        self.format = ImageFormat.from_record(format)
        self.chunk = self.batch_size = min(256, max(1, _PIXELS_PER_BATCH // self.format.size**2))

    def measure(self, support: Sequence[Any], y: Tensor | None) -> None:
        def deep(item: Any) -> Picture | None:
            try:
                return deep_bands(Path(item)) if isinstance(item, str | PathLike) else self._picture(item)
            except InputError:
                return None  # Reading it will report that.

        self.format = replace(self.format, levels=self.format.levels or shared_levels(map(deep, support)))

    def _picture(self, item: Any) -> Picture:
        if isinstance(item, str | PathLike):
            if len(pages := self.format.pages(path := Path(item))) > 1:
                raise InputError(f"{path} has {len(pages)} pages. Name each as an image, such as {pages[1]}.")
            return self.format.open(Path(item))
        if isinstance(item, Image.Image):
            turned = item.getexif().get(ExifTags.Base.Orientation, 1) != 1
            return picture_of(ImageOps.exif_transpose(item) if turned else item)
        return picture_of(np.asarray(item))

    def read(self, item: Any) -> Pixels:
        picture = self._picture(item)
        sides = picture.values.shape[:2] if isinstance(picture, Bands) else picture.size
        if self.format.framing and self.format.framing[2] == "center" and max(sides) > _ELONGATED * min(sides):
            warn_once("The backbone's own centre crop leaves out most of a long image. --squash keeps all of it.")
        return self.format.convert(picture)

    def identity(self, item: Pixels) -> bytes:
        return hashlib.sha1(item.tobytes()).digest()

    def batches(self, items: Sequence[Any]) -> list[list[int]]:
        return [batch.tolist() for batch in torch.arange(len(items)).split(self.batch_size)]

    def features(self, items: Sequence[Pixels]) -> Tensor:
        return torch.from_numpy(np.stack(items)).to(self.device).contiguous() / 255
