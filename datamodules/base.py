"""The base of every episodic DataModule."""

import os
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

from lightning import LightningDataModule

from datamodules.classes import ClassTasks, MiniBatches
from datamodules.episode import Episode, EpisodeSize, Split
from datamodules.errors import InputError, require_at_least
from datamodules.loader import EpisodeLoader
from datamodules.randomness import Draws
from datamodules.tasks import Tasks

STEPS_PER_EPOCH = 500
MAX_EXAMPLES_PER_CLASS = 10_000
_EVALUATION_BATCH_ELEMENTS = 2**23


class Dimensions(NamedTuple):
    """The sizes that a network must be built for.

    Attributes:
        input_shape: The shape of one input.
        outputs: The ways of a training episode, or the number of regression targets.
        classes: The number of training classes, where mini-batches carry global labels.
    """

    input_shape: tuple[int, ...]
    outputs: int
    classes: int | None


class EpisodicDataModule(LightningDataModule, ABC):
    """Streams of episodes, each a pure function of (seed, split, index). Subclasses write `load`.

    Args:
        ways: Classes in an episode, or null for regression.
        shots: Support examples of each class.
        queries: Query examples of each class.
        train_ways: Ways in training, if they differ from evaluation's.
        train_shots: Shots in training, if they differ from evaluation's.
        train_queries: Queries in training, if they differ from evaluation's.
        tasks_per_step: The whole meta-batch, over all processes.
        supervised_batch: Train on ordinary mini-batches of this size, with global labels.
        val_episodes: Episodes in one validation.
        test_episodes: Episodes in one test.
        seed: Fixes the training episodes. By default it is `seed_everything`'s, or 0.
        eval_seed: Fixes the validation and test episodes.
        num_workers: Background processes that draw episodes. They never change the episodes.
    """

    def __init__(
        self,
        *,
        ways: int | None = 5,
        shots: int = 1,
        queries: int = 15,
        train_ways: int | None = None,
        train_shots: int | None = None,
        train_queries: int | None = None,
        tasks_per_step: int = 8,
        supervised_batch: int | None = None,
        val_episodes: int = 200,
        test_episodes: int = 1000,
        seed: int | None = None,
        eval_seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        require_at_least(2, ways=ways, train_ways=train_ways, supervised_batch=supervised_batch)
        require_at_least(1, shots=shots, queries=queries, train_shots=train_shots)
        require_at_least(1, tasks_per_step=tasks_per_step, val_episodes=val_episodes)
        require_at_least(1, test_episodes=test_episodes)
        require_at_least(0, train_queries=train_queries, num_workers=num_workers)
        if ways is None and (train_ways or supervised_batch):
            raise InputError("Regression tasks have no classes: unset train_ways and supervised_batch.")
        if max(shots, queries, train_shots or 0, train_queries or 0) > MAX_EXAMPLES_PER_CLASS:
            raise InputError(f"Shots and queries are limited to {MAX_EXAMPLES_PER_CLASS:,} each.")
        self.eval_size = EpisodeSize(ways, shots, queries)
        self.train_size = EpisodeSize(
            train_ways or ways, train_shots or shots, queries if train_queries is None else train_queries
        )
        self.tasks_per_step = tasks_per_step
        self.supervised_batch = supervised_batch
        self.val_episodes = val_episodes
        self.test_episodes = test_episodes
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.eval_seed = eval_seed
        self.num_workers = num_workers
        self._loaded: dict[Split, Tasks] = {}

    @abstractmethod
    def load(self, split: Split) -> Tasks:
        """Read one split. It is called once, and only for splits that are used."""

    def preprocessing(self) -> dict[str, Any] | None:
        """How raw files become inputs, as primitives. Checkpoints keep it for `predict` and `export`."""
        return None

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        """Prepare inputs as a trained learner expects, where this source leaves a choice."""

    def tasks(self, split: Split) -> Tasks:
        """The split's tasks, checked against the episode size."""
        if split not in self._loaded:
            tasks = self.load(split)
            if split == "train" and self.supervised_batch:
                if not isinstance(tasks, ClassTasks):
                    raise InputError(f"{type(self).__name__} has no fixed classes for supervised_batch.")
                tasks = MiniBatches(tasks.items, tasks.classes, tasks.digest, tasks.augment)
            self._loaded[split] = tasks
            try:
                tasks.check(self.size(split), split)
            except InputError:
                del self._loaded[split]
                raise
        return self._loaded[split]

    def size(self, split: Split) -> EpisodeSize:
        """The ways, shots and queries of the split's episodes."""
        if split != "train":
            return self.eval_size
        if self.supervised_batch:
            tasks = self._loaded.get("train") or self.tasks("train")
            assert isinstance(tasks, ClassTasks)
            return EpisodeSize(len(tasks.classes), self.supervised_batch, 0)
        return self.train_size

    def episode(self, split: Split, index: int) -> Episode:
        """Episode `index` of a split, with no task dimension."""
        draws = Draws(self._seed(split), split, [index])
        return self.tasks(split).draw(draws, self.size(split)).select(0)

    def dimensions(self) -> Dimensions:
        """The sizes that a network must be built for."""
        x, y, _, _ = self.episode("train", 0)
        classes = self.size("train").ways if self.supervised_batch else None
        return Dimensions(tuple(x.shape[1:]), self.train_size.ways or y.shape[-1], classes)

    def splits(self, stage: str) -> tuple[Split, ...]:
        """The splits that a Trainer stage reads. Fitting never reads the test split."""
        if stage == "fit":
            return ("train",) if self.trainer and self.trainer.limit_val_batches == 0 else ("train", "val")
        return ("val",) if stage == "validate" else ("test",)

    def setup(self, stage: str) -> None:
        for split in self.splits(stage):
            self.tasks(split)
        if stage == "fit" and self.trainer:
            self.check_processes(self.trainer.world_size)

    def check_processes(self, processes: int) -> None:
        """Refuse a layout in which a process would have no training task."""
        if self.tasks_per_step < processes:
            raise InputError(
                f"{processes} processes cannot share {self.tasks_per_step} task(s) a step. Set "
                f"--data.tasks_per_step to at least {processes}, or lower --trainer.devices."
            )

    def train_dataloader(self) -> EpisodeLoader:
        """One pass is the Trainer's `max_steps`, or 500 steps where it counts epochs."""
        trainer = self.trainer
        steps = trainer.max_steps if trainer and trainer.max_steps > 0 else STEPS_PER_EPOCH
        batches_per_step = trainer.accumulate_grad_batches if trainer else 1
        loader = self._loader("train", self.tasks_per_step, steps * batches_per_step * self.tasks_per_step)
        if trainer:
            loader.first_batch = partial(self._batches_done, batches_per_step)
        return loader

    def val_dataloader(self) -> EpisodeLoader:
        return self._loader("val", self._evaluation_batch("val"), self.val_episodes)

    def test_dataloader(self) -> EpisodeLoader:
        return self._loader("test", self._evaluation_batch("test"), self.test_episodes)

    def _batches_done(self, batches_per_step: int) -> int:
        assert self.trainer is not None
        return self.trainer.global_step * batches_per_step

    def _seed(self, split: Split) -> int:
        return self.seed if split == "train" else self.eval_seed

    def _evaluation_batch(self, split: Split) -> int:
        elements = sum(part.numel() for part in self.episode(split, 0))
        return min(max(_EVALUATION_BATCH_ELEMENTS // elements, 8), 100)

    def _loader(self, split: Split, batch_size: int, episodes: int) -> EpisodeLoader:
        loader = EpisodeLoader(self.tasks(split), self.size(split), self._seed(split), split, batch_size, episodes)
        loader.num_workers = self.num_workers
        if self.trainer:
            loader.rank, loader.world_size = self.trainer.global_rank, self.trainer.world_size
            if not self.num_workers:
                loader.tasks = loader.tasks.on(self.trainer.strategy.root_device)
        return loader
