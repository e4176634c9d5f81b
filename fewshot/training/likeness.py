"""Perceptual hashes, by which an image is known again after it has been resized or recompressed."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from datamodules.storage.items import ArrayItems, Ids, Items

BITS = 128
#: Copies differ in a few bits, and other photographs in 64 ± 6.
SAME_WITHIN = 16
_SIDE, _AT_ONCE = 16, 256


def has_pixels(items: Items) -> bool:
    return isinstance(items, ArrayItems) and items.rows.ndim == 4 and items.rows.dtype == torch.uint8


@cache
def _lowest_frequencies() -> Tensor:
    """Those of the discrete cosine transform, less the mean, as (pixels, BITS)."""
    waves = torch.cos(torch.arange(_SIDE)[:, None] * (torch.arange(_SIDE) + 0.5) * torch.pi / _SIDE)
    pairs = sorted(np.ndindex(_SIDE, _SIDE), key=lambda pair: pair[0] ** 2 + pair[1] ** 2)[1 : BITS + 1]
    return torch.stack([torch.outer(waves[i], waves[j]).flatten() for i, j in pairs], 1)


def hashes(items: Items, rows: Ids) -> NDArray[np.bool_]:
    """(rows, BITS): the signs of each grey image's lowest frequencies."""
    parts = np.array_split(rows, 1 + len(rows) // _AT_ONCE)
    small = torch.cat([F.adaptive_avg_pool2d(items.gather(part).sum(1), _SIDE).cpu() for part in parts])
    return (small.flatten(1).double() @ _lowest_frequencies().double() > 0).numpy()


def within(bits: int, ours: NDArray[np.bool_], theirs: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """The pairs of rows that differ in at most so many bits."""
    left, right = (torch.from_numpy(part).float() * 2 - 1 for part in (ours, theirs))
    pairs = [torch.empty(0, 2, dtype=torch.long)]
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(left), _AT_ONCE):
            close = left[start : start + _AT_ONCE] @ right.T >= BITS - 2 * bits
            pairs.append(close.nonzero() + torch.tensor([start, 0]))
    first, second = torch.cat(pairs).numpy().T
    return first, second


def as_text(bits: NDArray[np.bool_]) -> str:
    return np.packbits(bits).tobytes().hex()


def from_text(text: str) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8)).astype(bool).reshape(-1, BITS)
