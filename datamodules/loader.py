"""Cuts a split's stream of episodes into steps, and each step into the processes' shares."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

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
            plain: Any = replace(self, first_batch=int, embed=None)
            yield from DataLoader(
                plain, None, sampler=numbers, num_workers=self.num_workers, worker_init_fn=_outlast_sigterm
            )
        else:
            yield from map(self.__getitem__, numbers)


def _outlast_sigterm(worker: int) -> None:
    """SLURM signals every process of a job. A worker that died of it would keep its parent from saving."""
    if sys.platform == "linux":

        def obey_parent_only() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_parent_only, daemon=True).start()
