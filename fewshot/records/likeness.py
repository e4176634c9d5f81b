"""Perceptual signatures, by which an image is known again after it has been resized or recompressed."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from datamodules.storage.items import ArrayItems, Ids, Items

#: The cosine between signatures above which two images are copies, and that above which they are alike.
SAME, ALIKE = 0.99, 0.97
Signatures = NDArray[np.int8]
_SIDE, _FREQUENCIES, _AT_ONCE = 16, 48, 256


def has_pixels(items: Items) -> bool:
    return isinstance(items, ArrayItems) and items.rows.ndim == 4 and items.rows.dtype == torch.uint8


@cache
def _lowest_frequencies() -> Tensor:
    """Those of the discrete cosine transform but the mean, weighted up as photographs' fall off."""
    waves = torch.cos(torch.arange(_SIDE)[:, None] * (torch.arange(_SIDE) + 0.5) * torch.pi / _SIDE).double()
    pairs = sorted(np.ndindex(_SIDE, _SIDE), key=lambda pair: np.hypot(*pair))[1 : _FREQUENCIES + 1]
    return torch.stack([torch.outer(waves[i], waves[j]).flatten() * np.hypot(i, j) ** 0.7 for i, j in pairs], 1)


def signatures(items: Items, rows: Ids) -> Signatures:
    """Each grey image's lowest frequencies, as bytes."""
    parts = np.array_split(rows, 1 + len(rows) // _AT_ONCE)
    small = torch.cat([F.adaptive_avg_pool2d(items.gather(part).sum(1), _SIDE).cpu() for part in parts])
    frequencies = small.flatten(1).double() @ _lowest_frequencies()
    return (127 * frequencies / frequencies.abs().amax(1, keepdim=True).clamp_min(0.1)).round().to(torch.int8).numpy()


def pairs_above(cosine: float, ours: Signatures, theirs: Signatures) -> tuple[Ids, Ids]:
    """The rows of each, in the pairs that are so alike."""
    left, right = (F.normalize(torch.tensor(part).double()) for part in (ours, theirs))
    pairs = [torch.empty(0, 2, dtype=torch.long)]
    for start in range(0, len(left), _AT_ONCE):
        pairs.append((left[start : start + _AT_ONCE] @ right.T > cosine).nonzero() + torch.tensor([start, 0]))
    first, second = torch.cat(pairs).numpy().T
    return first, second


def from_text(text: str) -> Signatures:
    return np.frombuffer(bytes.fromhex(text), np.int8).reshape(-1, _FREQUENCIES)
