"""Stores of examples that episodes are gathered from."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]


class Items(ABC):
    """Inputs addressed by row number."""

    #: Whether gathering may draw from the global generators, as a torch data set's transform does.
    random = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, ids: Ids) -> Tensor:
        """The inputs of a flat array of rows, stacked, ready for a network."""

    def on(self, device: torch.device) -> "Items":
        """The same items, kept on `device` where that is possible."""
        return self

    def checksums(self, ids: Ids) -> list[int] | None:
        """A number for the contents of each row, or `None` if they are not fixed or are slow to read."""
        return None


class ArrayItems(Items):
    """Rows of one tensor. uint8 pixels are scaled to [0, 1] as they are gathered."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def gather(self, ids: Ids) -> Tensor:
        rows = self.rows.index_select(0, torch.from_numpy(ids).to(self.rows.device, non_blocking=True))
        return rows.float().div_(255) if rows.dtype == torch.uint8 else rows

    def checksums(self, ids: Ids) -> list[int]:
        rows = self.rows[torch.from_numpy(ids)].cpu().reshape(len(ids), self.rows[0].numel()).view(torch.uint8)
        return list(map(zlib.crc32, rows.numpy()))

    def on(self, device: torch.device) -> "ArrayItems":
        # A quarter of the card leaves room for the other splits and for training.
        if device.type == "cuda" and self.rows.nbytes < torch.cuda.mem_get_info(device)[1] / 4:
            return ArrayItems(self.rows.to(device))
        return self


class RowNumbers(Items):
    """Stands in for a store, to learn which of its rows an episode takes."""

    def __init__(self, items: Items) -> None:
        self.count = len(items)

    def __len__(self) -> int:
        return self.count

    def gather(self, ids: Ids) -> Tensor:
        return torch.from_numpy(ids)


class EmbeddedItems(Items):
    """Features of other items, each computed the first time that it is gathered.

    Args:
        kept: Holds the features, and passes them on to another of these with the same items and embedding.
    """

    def __init__(self, items: Items, embed: Callable[[Tensor], Tensor], kept: dict[str, Any] | None = None) -> None:
        self.items, self.embed, kept = items, embed, {} if kept is None else kept
        first = items.gather(np.zeros(1, dtype=np.int64))
        if not kept:
            like = embed(first)
            kept |= {"features": like.new_empty(len(items), *like.shape[1:]), "known": np.zeros(len(items), dtype=bool)}
        self.features, self.known = kept["features"], kept["known"]
        self.items_per_pass = max(1, 2**19 // first.numel())

    def __len__(self) -> int:
        return len(self.items)

    def gather(self, ids: Ids) -> Tensor:
        missing = np.unique(ids[~self.known[ids]])
        for start in range(0, len(missing), self.items_per_pass):
            rows = missing[start : start + self.items_per_pass]
            self.features[rows] = self.embed(self.items.gather(rows))
        self.known[missing] = True
        return self.features.index_select(0, torch.from_numpy(ids).to(self.features.device))
