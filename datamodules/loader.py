"""Cuts a split's stream of episodes into steps, and each step into the processes' shares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.episode import Batch, Episode, EpisodeSize, Split
from datamodules.randomness import Draws
from datamodules.tasks import Tasks


@dataclass(eq=False)
class EpisodeLoader:
    """Batch b holds episodes b·batch_size onwards, of which this rank draws one contiguous slice.

    It is no `DataLoader`, so Lightning adds no distributed sampler, which would pad evaluation
    with repeated episodes. A rank's slice of the last evaluation batch may be empty instead.

    Attributes:
        episodes: How many episodes one pass yields, over all ranks.
        first_batch: Where a pass starts, asked as it starts. This is all that resuming needs.
        embed: If set, inputs that recur are passed through it once, and batches hold the features.
    """

    tasks: Tasks
    size: EpisodeSize
    seed: int
    split: Split
    batch_size: int
    episodes: int
    rank: int = 0
    world_size: int = 1
    num_workers: int = 0
    first_batch: Callable[[], int] = int
    embed: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return -(-self.episodes // self.batch_size)

    def __getitem__(self, number: int) -> Batch:
        start = number * self.batch_size
        total = self.batch_size if self.split == "train" else min(self.batch_size, self.episodes - start)
        indices = range(*(start + total * r // self.world_size for r in (self.rank, self.rank + 1)))
        if not indices:
            return Batch(Episode(*[torch.empty(0)] * 4), indices, [], self.size.ways, total)
        draws = Draws(self.seed, self.split, indices)
        return Batch(self.tasks.draw(draws, self.size), indices, draws.seeds, self.size.ways, total)

    def __iter__(self) -> Iterator[Batch]:
        first = self.first_batch()
        numbers = range(first, first + len(self))
        if self.embed and (features := self.tasks.embedded(self.embed)):
            for batch in map(replace(self, tasks=features).__getitem__, numbers):
                batch.embedded = True
                yield batch
        elif self.num_workers:
            # The hooks refer to the Trainer, which workers must not have to unpickle.
            plain = replace(self, first_batch=int, embed=None)
            yield from DataLoader(plain, None, sampler=numbers, num_workers=self.num_workers)  # type: ignore[arg-type]
        else:
            yield from map(self.__getitem__, numbers)
