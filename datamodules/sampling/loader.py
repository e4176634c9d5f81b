"""Cuts a split's stream of episodes into steps, and each step into the processes' shares."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader

from datamodules.errors import InputError
from datamodules.sampling import nested
from datamodules.sampling.episode import Batch, Episode, EpisodeSize, MixedBatch, Split
from datamodules.sampling.randomness import Draws
from datamodules.sampling.shapes import Shapes
from datamodules.sampling.tasks import Tasks
from datamodules.storage.items import Items


@dataclass(eq=False)
class Loader:
    """Batch b holds tasks b·batch_size onwards, of which this rank draws one contiguous slice.

    It is no `DataLoader`, so Lightning adds no distributed sampler, which would pad evaluation
    with repeated tasks. A rank's slice of the last evaluation batch may be empty instead.

    Attributes:
        episodes: How many tasks one pass yields, over all ranks.
        first_batch: Where a pass starts, asked as it starts. This is all that resuming needs.
    """

    seed: int
    split: Split
    batch_size: int
    episodes: int
    _: KW_ONLY
    rank: int = 0
    world_size: int = 1
    first_batch: Callable[[], int] = int

    def __len__(self) -> int:
        return -(-self.episodes // self.batch_size)

    def share(self, number: int) -> tuple[range, int]:
        """This rank's tasks of a batch, and the number over all ranks."""
        start = number * self.batch_size
        total = self.batch_size if self.split == "train" else min(self.batch_size, self.episodes - start)
        return range(*(start + total * r // self.world_size for r in (self.rank, self.rank + 1))), total

    def __getitem__(self, number: int) -> Any:
        raise NotImplementedError

    def numbers(self) -> range:
        return range(first := self.first_batch(), first + len(self))

    def __iter__(self) -> Iterator[Any]:
        yield from map(self.__getitem__, self.numbers())


@dataclass(eq=False)
class EpisodeLoader(Loader):
    """With `shapes`, the rule of episodes that vary in shape, each batch is a `MixedBatch`."""

    tasks: Tasks
    size: EpisodeSize
    objective: str
    shapes: Shapes | None = None
    num_workers: int = 0

    def __getitem__(self, number: int) -> Any:
        indices, total = self.share(number)
        if not indices:
            return Batch(Episode(*[torch.empty(0)] * 4), indices, [], self.size.ways, total, self.objective)
        tasks, items = self._by_row or (self.tasks, None)

        def batch(episodes: Episode, indices: Sequence[int], ways: int | None) -> Batch:
            if self.objective == "classification" and ways and not tasks.complete:
                require_every_class(episodes, ways, self.split, indices)
            seeds = Draws(self.seed, self.split, indices).seeds
            return Batch(episodes, indices, seeds, ways, total, self.objective, items)

        if self.shapes is None:
            return batch(tasks.draw(Draws(self.seed, self.split, indices), self.size), indices, self.size.ways)
        if sizes := self.shapes.sizes(Draws(self.seed, self.split, indices)):
            by_size = defaultdict(list)
            for index, size in zip(indices, sizes, strict=True):
                by_size[size].append(index)
            drawn = ((tasks.draw(Draws(self.seed, self.split, own), size), own) for size, own in by_size.items())
            return MixedBatch([batch(episodes, own, None) for episodes, own in drawn], total, self.shapes.variety)
        alike: dict[Any, dict[int, Episode]] = defaultdict(dict)
        for index in indices:
            ways = self.size.ways and self.shapes.ways(Draws(self.seed, self.split, [index]), tasks.class_count)
            episode = tasks.draw_shaped(Draws(self.seed, self.split, [index]), self.size, self.shapes)
            alike[ways, *(part.shape for part in nested.tensors(episode))][index] = episode
        groups = [batch(nested.concatenate([*each.values()]), [*each], ways) for (ways, *_), each in alike.items()]
        return MixedBatch(groups, total, self.shapes.variety)

    @cached_property
    def _by_row(self) -> tuple[Tasks, Items] | None:
        return None if self.split == "train" else self.tasks.by_row()

    def __iter__(self) -> Iterator[Batch]:
        numbers = self.numbers()
        if not self.num_workers or self._by_row:
            yield from map(self.__getitem__, numbers)
            return
        # `first_batch` refers to the Trainer, which workers must not have to unpickle.
        portable: Any = _Portable(replace(self, first_batch=int))
        with _signals_held():
            batches = iter(
                DataLoader(
                    portable, None, sampler=numbers, num_workers=self.num_workers, worker_init_fn=_outlast_signals
                )
            )
        yield from batches


def require_every_class(episodes: Episode, ways: int, split: str, indices: Sequence[int]) -> None:
    """A class with no support example has no mean and no evidence, and would end as a NaN."""
    labels = episodes.support_y
    if labels.ndim == 2 and not labels.is_floating_point():  # The learner's objective judges any other kind.
        absent = ~(labels[:, :, None] == torch.arange(ways, device=labels.device)).any(1)
        if absent.any():
            task, label = absent.nonzero()[0].tolist()
            raise InputError(
                f"Class {label} has no support example in episode {indices[task]} of the {split} split. The source "
                f"must give each of its {ways} ways, labelled from 0, at least one."
            )


class _Portable:
    """Where workers are spawned rather than forked, plain pickling would refuse a lambda among the transforms."""

    def __init__(self, loader: EpisodeLoader) -> None:
        self.loader = loader

    def __getitem__(self, number: int) -> Batch:
        return self.loader[number]

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.loader)

    def __setstate__(self, state: bytes) -> None:
        self.loader = cloudpickle.loads(state)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Workers inherit the mask, so no signal to the whole job can end one, even as it starts."""
    if sys.platform != "linux":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _outlast_signals(worker: int) -> None:
    """SLURM signals every process of a job. A worker that died of it would keep its parent from saving."""
    if sys.platform == "linux":

        def obey_parent_only(parent: int) -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
                pass
            os._exit(0)

        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        parent = multiprocessing.parent_process()
        threading.Thread(target=obey_parent_only, args=(parent and parent.pid,), daemon=True).start()
