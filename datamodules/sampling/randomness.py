"""Random numbers that are a pure function of (seed, stream, index)."""

import hashlib
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Each succeeds 95 times in 100, or more.
_GAMMA_TRIES = 12


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 output function (Steele, Lea and Flood, 2014)."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


class Draws:
    """One random stream for each index, drawn together: every result has a row per index.

    A row never depends on the other indices, so an episode is the same in any batch. Hashing
    counters, rather than seeding a generator per episode, draws a whole meta-batch in a few array
    operations and does not tie the episodes to a NumPy version.

    Examples:
        >>> datamodules.Draws(seed=0, stream="train", indices=[7, 8]).normal(3).shape
        (2, 3)

    Args:
        seed: With `stream`, it fixes every number.
        stream: A name, such as a split's.
        indices: The episodes to draw for.
    """

    def __init__(self, seed: int, stream: str, indices: Sequence[int]) -> None:
        digest = hashlib.sha256(f"{seed}/{stream}".encode()).digest()
        self.seed, self.stream = seed, stream
        self.indices = np.array(indices, dtype=np.int64)
        self._keys = _mix(self.indices.astype(np.uint64) * _GOLDEN + np.frombuffer(digest, "<u8")[0])
        self._used = 0

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def seeds(self) -> list[int]:
        """A 63-bit seed for each index, for code that needs a generator of its own."""
        return (self._keys >> np.uint64(1)).tolist()

    def fork(self, name: object) -> "Draws":
        """Other streams for the same indices, which do not depend on what these have given."""
        return Draws(self.seed, f"{self.stream}/{name}", self.indices.tolist())

    def uniform(self, *shape: int) -> NDArray[np.float64]:
        """Values in [0, 1), of shape (indices, *shape)."""
        start, self._used = self._used, self._used + math.prod(shape)
        counters = np.arange(start + 1, self._used + 1, dtype=np.uint64)
        bits = _mix(self._keys[:, None] + counters * _GOLDEN)
        return ((bits >> np.uint64(11)) * 2.0**-53).reshape(len(self), *shape)

    def normal(self, *shape: int) -> NDArray[np.float64]:
        """Standard normal values, by the Box-Muller transform."""
        radius = np.sqrt(-2 * np.log1p(-self.uniform(*shape)))
        return radius * np.cos(2 * np.pi * self.uniform(*shape))

    def dirichlet(self, concentration: float, count: int) -> NDArray[np.float64]:
        """`count` shares that sum to 1, from gamma variates by Marsaglia and Tsang's method (2000)."""
        d = concentration + 2 / 3  # For a shape one higher, which that method needs, and the last line undoes.
        x = self.normal(count, _GAMMA_TRIES)
        v = np.maximum(1 + x / np.sqrt(9 * d), 1e-30) ** 3
        accepted = np.log1p(-self.uniform(count, _GAMMA_TRIES)) < x**2 / 2 + d * (1 - v + np.log(v))
        logs = np.log(np.take_along_axis(v, accepted.argmax(-1)[..., None], -1)[..., 0])
        logs += np.log1p(-self.uniform(count)) / concentration
        weights = np.exp(logs - logs.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def permutation(self, size: int) -> NDArray[np.int64]:
        """A random order of range(size) for each index."""
        return self.uniform(size).argsort(axis=-1)

    def choose(self, count: int, population: int | NDArray[np.int64]) -> NDArray[np.int64]:
        """`count` distinct values below `population`, in random order, along a new last axis.

        `population` is a number, or an array with a row per index. The cost does not depend on it.
        """
        sizes = np.asarray(population)[..., None]
        picks = (self.uniform(*sizes.shape[1:-1], count) * (sizes - np.arange(count))).astype(np.int64)
        # Pick j is a rank among the values that earlier picks left; step over those picks.
        for j in reversed(range(count - 1)):
            later = picks[..., j + 1 :]
            later += later >= picks[..., j, None]
        return picks


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Other libraries' code draws from the global generators. This ties them to `seed`, and then restores them."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
