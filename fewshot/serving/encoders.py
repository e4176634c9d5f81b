"""Turning a user's images, texts or rows into feature vectors."""

import hashlib
import warnings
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
from datamodules.storage.hub import sentence_model
from datamodules.storage.image_files import pages_of
from datamodules.storage.images import ImageFormat, stated_levels
from datamodules.storage.names import composed
from fewshot.kernels.linear import fastest_linear
from fewshot.networks.pretrained import DEFAULT_BACKBONE, Pretrained, published_config
from fewshot.serving.head import Head

_PIXELS_PER_BATCH = 8 * 224 * 224
_CHARACTERS_PER_BATCH = 4096
_WIDE, _UNLIKE, _FRACTIONS_OF_A_COPY = 32, 10, 3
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

    def measure(self, support: Sequence[Any]) -> None:
        """Settle whatever the support set is to decide."""

    def read(self, item: Any) -> Any:
        return item

    def identity(self, item: Any) -> object:
        """Equal for read items that are copies. `None` where equal items may be separate observations."""
        return None

    def batches(self, items: Sequence[Any]) -> list[list[int]]:
        """The positions of the read items that should pass through the network together."""
        return [list(range(len(items)))]

    def features(self, items: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    def head(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Any:
        """What turns these features into logits."""
        return Head(x, y, weights)

    def exported(self) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        """The preprocessing that an exported file leaves to its user, and the part of `features` that it holds."""
        raise InputError("Only a predictor of images, or of a run's table, can be exported. Use `predict --save`.")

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

    def measure(self, support: Sequence[Any]) -> None:
        def deep(item: Any) -> Picture | None:
            try:
                return deep_bands(Path(item)) if isinstance(item, str | PathLike) else self._picture(item)
            except InputError:
                return None  # Reading it will report that.

        self.format = replace(self.format, levels=self.format.levels or shared_levels(map(deep, support)))

    def _picture(self, item: Any) -> Picture:
        if isinstance(item, str | PathLike):
            if not self.format.plain and len(pages := pages_of(path := Path(item))) > 1:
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


class TextEncoder(Encoder):
    """A sentence-transformers model."""

    kind = "text"

    def __init__(self, backbone: str) -> None:
        self.backbone, self.model = backbone, sentence_model(backbone)
        self.network = self.model.requires_grad_(False)

    def record(self) -> dict[str, Any]:
        return {"backbone": self.backbone}

    def read(self, item: Any) -> str:
        if not (isinstance(item, str) and item.strip()):
            raise InputError(f"Each input must be a text that is not empty, and one is {item!r:.60}.")
        return composed(item.strip())

    def identity(self, item: str) -> str:
        return " ".join(item.split())

    def batches(self, items: Sequence[str]) -> list[list[int]]:
        """Texts of like length, so that little is padding."""
        batches: list[list[int]] = []
        for i in sorted(range(len(items)), key=lambda i: -len(items[i])):
            longest = len(items[batches[-1][0]]) if batches else 0
            if not batches or longest * len(batches[-1]) > _CHARACTERS_PER_BATCH or longest > 2 * len(items[i]) + 20:
                batches.append([])
            batches[-1].append(i)
        return batches

    def features(self, items: Sequence[str]) -> Tensor:
        tokens = self.model.preprocess(list(items), prompt=self.model.prompts.get(self.model.default_prompt_name))
        placed = {key: x.to(self.device) if isinstance(x, Tensor) else x for key, x in tokens.items()}
        return F.normalize(self.model(placed)["sentence_embedding"].float())


class RowEncoder(Encoder):
    """Rows of numbers, centred and scaled to a mean squared length of 1. A missing value becomes the mean."""

    kind = "features"

    def __init__(self, mean: Sequence[float] = (), deviation: Sequence[float] = ()) -> None:
        self.mean, self.deviation = np.array(mean), np.array(deviation)

    def record(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "deviation": self.deviation.tolist()}

    def measure(self, support: Sequence[Any]) -> None:
        rows = np.asarray(support, np.float64)
        with warnings.catch_warnings(action="ignore"):
            self.mean, deviation = np.nan_to_num(np.nanmean(rows, 0)), np.nan_to_num(np.nanstd(rows, 0))
        deviation[~(np.fmax.reduce(rows) > np.fmin.reduce(rows))] = 0  # Rounding leaves a constant a little.
        varying = deviation[deviation > 0]
        if len(varying) >= _WIDE and varying.max() < _UNLIKE * np.median(varying):
            # Many columns on one scale, as in an embedding: their relative sizes mean something.
            self.deviation = np.where(deviation > 0, np.linalg.norm(deviation), np.inf)
        else:
            flags = np.isin(support, (0, 1)).all(0)  # Standardised, a rare one would outweigh everything else.
            self.deviation = np.where(flags, 0.5, np.where(deviation > 0, deviation, np.inf)) * len(deviation) ** 0.5

    def identity(self, item: Any) -> bytes | None:
        """Rows of counts or categories may well be equal, but hardly several measurements."""
        return item.tobytes() if np.count_nonzero(item % 1 > 0) >= _FRACTIONS_OF_A_COPY else None

    def features(self, items: Sequence[Any]) -> Tensor:
        scaled = torch.from_numpy((np.array(items) - self.mean) / self.deviation)
        return scaled.nan_to_num(0, np.inf, -np.inf)
