"""The encoders of images: a timm model, or one that reads class names too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import InputError
from datamodules.storage.cache import Pixels
from datamodules.storage.embeddings import EmbeddingCache, vectors_of, weights_digest
from datamodules.storage.image_files import file_and_page
from datamodules.storage.images import ImageFormat, stated_levels
from fewshot.kernels.linear import fastest_linear
from fewshot.networks.clip import ImagesAndTexts
from fewshot.networks.pretrained import DEFAULT_BACKBONE, Pretrained, published_config
from fewshot.serving.encoders import ImageReader

# DINOv2 was trained and evaluated at this size. Its published 518 costs seven times as much.
_DEFAULT_SIZE = 224
_BATCHES_IN_A_CHUNK = 8


class ReadImage(NamedTuple):
    """An image's digest, with its pixels or, if its file is known to the cache and was not decoded, its embedding.

    Attributes:
        stamp: What shows that its file has not changed, if it has a file.
    """

    digest: bytes
    pixels: Pixels | None
    stamp: bytes | None = None
    embedding: bytes = b""


class ImageEncoder(ImageReader):
    """A published model, with its publisher's preprocessing.

    Args:
        reads_names: Whether `backbone` is an OpenCLIP model, rather than timm's.
        network: That model, if it is loaded already.
    """

    def __init__(self, backbone: str, format: dict[str, Any], reads_names: bool = False, network: Any = None) -> None:
        super().__init__(format)
        self.backbone, self.reads_names, self.chunk = backbone, reads_names, _BATCHES_IN_A_CHUNK * self.batch_size
        network = network or (ImagesAndTexts(backbone) if reads_names else Pretrained(backbone, size=self.format.size))
        self.network = network.eval()

    @classmethod
    def published(
        cls, backbone: str, size: int | None = None, squash: bool = False, levels: Sequence[float] | None = None
    ) -> "ImageEncoder":
        config = published_config(backbone)
        size = _DEFAULT_SIZE if size is None and backbone == DEFAULT_BACKBONE else size
        framing = None if squash else (config["interpolation"], config["crop_pct"], config["crop_mode"] or "center")
        size = config["input_size"][-1] if size is None else size
        return cls(backbone, ImageFormat(size, levels=stated_levels(levels), framing=framing).record())

    @classmethod
    def reading_names(
        cls, backbone: str, size: int | None = None, squash: bool = False, levels: Sequence[float] | None = None
    ) -> "ImageEncoder":
        network = ImagesAndTexts(backbone)
        if size not in (None, network.size):
            raise InputError(f"{backbone} takes images of side {network.size} only. Leave out the size.")
        mode = "squash" if squash or network.config["resize_mode"] == "squash" else "center"
        format = ImageFormat(
            network.size, levels=stated_levels(levels), framing=(network.config["interpolation"], 1.0, mode)
        )
        return cls(backbone, format.record(), True, network)

    @property
    def title(self) -> str:
        return self.backbone

    def record(self) -> dict[str, Any]:
        return {"backbone": self.backbone, "format": self.format.record(), "reads_names": self.reads_names}

    @cached_property
    def _weights(self) -> list[bytes]:
        return weights_digest(iter(self.network.state_dict().values()))

    @cached_property
    def _cache(self) -> EmbeddingCache:
        """Not before the support set has settled the format."""
        return EmbeddingCache(self.backbone, self._weights, self.format, self.bfloat16)

    def read(self, item: Any) -> ReadImage:  # type: ignore[override]
        stamp = _stamp(Path(item)) if self.cached and isinstance(item, str | PathLike) else None
        if stamp and (digest := self._cache.get([stamp]).get(stamp)) and (found := self._cache.get([digest])):
            return ReadImage(digest, None, None, found[digest])
        pixels = super().read(item)
        return ReadImage(super().identity(pixels), pixels, stamp)

    def identity(self, item: ReadImage) -> bytes:  # type: ignore[override]
        return item.digest

    def embed(self, items: Sequence[ReadImage]) -> Tensor:
        compute = super().embed
        if not self.cached:
            return compute(items)
        vectors = {item.digest: item.embedding for item in items if item.embedding}
        if new := [item for item in items if item.digest not in vectors]:
            rows = self._cache.embedded([item.digest for item in new], lambda places: compute([new[i] for i in places]))
            self._cache.put({item.stamp: item.digest for item in new if item.stamp})
            vectors |= {item.digest: row.tobytes() for item, row in zip(new, rows.numpy(), strict=True)}
        return vectors_of([vectors[item.digest] for item in items]).to(self.device)

    def features(self, items: Sequence[Any]) -> Tensor:
        # Convolutions are faster with the channels last.
        pixels = super().features([item.pixels for item in items])
        return self.of_tensor(pixels.contiguous(memory_format=torch.channels_last))

    def of_names(self, names: Sequence[str]) -> Tensor | None:
        if not isinstance(network := self.network, ImagesAndTexts):
            return None
        with fastest_linear():
            if not self.cached:
                return network.of_names(names).to(self.device)
            contents = [name.encode(errors="surrogatepass") for name in names]
            cache = EmbeddingCache("names", self.backbone, self._weights)
            return cache.embedded(contents, lambda new: network.of_names([names[i] for i in new])).to(self.device)

    def exported(self) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        return self.format.record(), self.of_tensor

    def of_tensor(self, inputs: Tensor) -> Tensor:
        return F.normalize(self.network(inputs).float())


def _stamp(path: Path) -> bytes | None:
    """No edit leaves the time of a file's last change as it was, even one that restores its modification time."""
    file, page = file_and_page(path)
    with suppress(OSError, ValueError):
        stat = file.stat()
        return ascii(
            (str(path.absolute()), page, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        ).encode()
    return None
