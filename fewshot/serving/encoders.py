"""What every encoder does, and the one for images. `texts` and `rows` have the others."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import warn_once
from datamodules.storage.cache import Pixels
from datamodules.storage.decoding import Bands, Picture, deep_bands, picture_of
from datamodules.storage.depth import shared_levels
from datamodules.storage.images import ImageFormat, stated_levels
from fewshot.kernels.linear import fastest_linear
from fewshot.networks.pretrained import DEFAULT_BACKBONE, Pretrained, published_config
from fewshot.serving.copies import Copies
from fewshot.serving.head import Calibration, Head

_PIXELS_PER_BATCH = 8 * 224 * 224
# DINOv2 was trained and evaluated at this size. Its published 518 costs seven times as much.
_DEFAULT_SIZE = 224
_ELONGATED = 2


class Encoder:
    """Two steps, so that tuning can repeat the second: `read` takes one item, and `features` a batch of those."""

    kind: str
    network: nn.Module = nn.Identity()
    #: How many items to hold at once.
    chunk = 1024
    bfloat16 = False
    #: A trained learner's, where the encoder is one's.
    checkpoint: bytes | None = None

    def record(self) -> dict[str, Any]:
        """The constructor's arguments, as primitives."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """Those of its arguments that are tensors."""
        return {}

    def measure(self, support: Sequence[Any], y: Tensor) -> None:
        """Settle whatever the support set is to decide."""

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

    def head(self, x: Tensor, y: Tensor, calibration: Calibration | None = None, copies: Copies | None = None) -> Any:
        """What turns these features into logits."""
        return Head(x, y, calibration, copies, self.kind)

    def space(self, features: Tensor, support: Tensor) -> Tensor:
        """Where familiarity is measured, and copies are found, given the `support` set's features."""
        return features

    def exported(self) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        """The preprocessing that an exported file leaves to its user, and the part of `features` that it holds."""
        raise InputError("Only a predictor of images or of a table can be exported. Use `predict --save`.")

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
        self.chunk = min(256, max(1, _PIXELS_PER_BATCH // self.format.size**2))

    def measure(self, support: Sequence[Any], y: Tensor) -> None:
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
        return [batch.tolist() for batch in torch.arange(len(items)).split(self.chunk)]

    def features(self, items: Sequence[Pixels]) -> Tensor:
        return torch.from_numpy(np.stack(items)).to(self.device).contiguous() / 255


class ImageEncoder(ImageReader):
    """A timm model, with its publisher's preprocessing."""

    def __init__(self, backbone: str, format: dict[str, Any]) -> None:
        super().__init__(format)
        self.backbone, self.network = backbone, Pretrained(backbone, size=self.format.size).eval()

    @classmethod
    def published(
        cls, backbone: str, size: int | None = None, squash: bool = False, levels: Sequence[float] | None = None
    ) -> "ImageEncoder":
        config = published_config(backbone)
        size = _DEFAULT_SIZE if size is None and backbone == DEFAULT_BACKBONE else size
        framing = None if squash else (config["interpolation"], config["crop_pct"], config["crop_mode"] or "center")
        return cls(
            backbone,
            ImageFormat(
                config["input_size"][-1] if size is None else size, levels=stated_levels(levels), framing=framing
            ).record(),
        )

    def record(self) -> dict[str, Any]:
        return {"backbone": self.backbone, "format": self.format.record()}

    def features(self, items: Sequence[Pixels]) -> Tensor:
        # Convolutions are faster with the channels last.
        return self.of_tensor(super().features(items).contiguous(memory_format=torch.channels_last))

    def exported(self) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        return self.format.record(), self.of_tensor

    def of_tensor(self, inputs: Tensor) -> Tensor:
        return F.normalize(self.network(inputs).float())
