"""The features of a domain, and tasks drawn from them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from own_data import domains

from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE
from datamodules.storage.sentences import TextFormat
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.serving.images import ImageEncoder
from fewshot.serving.texts import TextEncoder


def embedded(name: str, root: Path, cache: Path) -> tuple[torch.Tensor, np.ndarray]:
    if not (file := cache / f"{name}.npz").exists():
        backbone, load = (domains.VALIDATION | domains.TEST)[name]
        inputs, labels = load(root)
        text = isinstance(inputs[0], str)
        encoder = (
            TextEncoder(TextFormat(backbone or DEFAULT_TEXT_BACKBONE).record())
            if text
            else ImageEncoder.published(backbone or DEFAULT_BACKBONE)
        )
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, x=encoder.embed(list(map(encoder.read, inputs))).numpy(), y=labels)
    stored = np.load(file)
    return torch.from_numpy(stored["x"]), np.unique(stored["y"], return_inverse=True)[1]


def tasks(y: np.ndarray, ways: int, shots: list[int], count: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The rows and labels of a support set, and of up to 20 queries of each of its classes."""
    chance, fewest = np.random.default_rng(0), np.bincount(y).min()
    for _ in range(count):
        sizes = chance.permutation(np.resize(shots, ways)).clip(max=fewest - 4)
        members = [chance.permutation(np.flatnonzero(y == label)) for label in chance.permutation(y.max() + 1)[:ways]]
        queries = min(20, fewest - sizes.max())
        yield (
            np.concatenate([rows[:size] for rows, size in zip(members, sizes, strict=True)]),
            np.repeat(range(ways), sizes),
            np.concatenate([rows[-queries:] for rows in members]),
            np.repeat(range(ways), queries),
        )
