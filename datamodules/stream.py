"""The base of every DataModule: endless numbered tasks, shared out among steps and processes."""

import os
from abc import ABC, abstractmethod
from typing import Any

from lightning import LightningDataModule

from datamodules.errors import InputError, require_at_least, require_at_most
from datamodules.sampling.episode import Split
from datamodules.sampling.loader import Loader
from datamodules.sampling.splitting import Splitter

STEPS_PER_EPOCH = 500
MAX_EPISODES = 1_000_000
MAX_TASKS_PER_STEP = 100_000


class TaskStream(LightningDataModule, ABC):
    """Each task is a pure function of (seed, split, index).

    Examples:
        >>> batch = datamodules.Sinusoid(tasks_per_step=4).train_dataloader()[2]
        >>> batch.indices
        range(8, 12)

    Args:
        tasks_per_step: The whole meta-batch, over all processes.
        val_episodes: Tasks in one validation.
        test_episodes: Tasks in one test.
        seed: Fixes the training tasks. By default it is `seed_everything`'s, or 0.
        eval_seed: Fixes the validation and test tasks.
    """

    #: What divides a user's own classes among the splits, in a source that does so.
    splitter: Splitter | None = None
    #: Whether evaluation is meant to be on training classes, as with new drawings of known characters.
    splits_share_classes = False

    def __init__(
        self,
        *,
        tasks_per_step: int = 8,
        val_episodes: int = 200,
        test_episodes: int = 1000,
        seed: int | None = None,
        eval_seed: int = 0,
    ) -> None:
        super().__init__()
        require_at_least(1, tasks_per_step=tasks_per_step, val_episodes=val_episodes, test_episodes=test_episodes)
        require_at_most(MAX_EPISODES, val_episodes=val_episodes, test_episodes=test_episodes)
        require_at_most(MAX_TASKS_PER_STEP, tasks_per_step=tasks_per_step)
        self.tasks_per_step, self.val_episodes, self.test_episodes = tasks_per_step, val_episodes, test_episodes
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.eval_seed = eval_seed

    @abstractmethod
    def tasks(self, split: Split) -> Any:
        """The split's distribution of tasks, which has a `fingerprint`."""

    @abstractmethod
    def dimensions(self) -> Any:
        """The sizes that a network must be built for, as a named tuple."""

    @abstractmethod
    def protocol(self) -> dict[str, Any]:
        """The shape of evaluation tasks, as a result file gives it."""

    @abstractmethod
    def _evaluation_batch(self, split: Split) -> int:
        """How many tasks to score at a time."""

    @abstractmethod
    def _loader(self, split: Split, batch_size: int, episodes: int) -> Loader: ...

    def idle_options(self) -> dict[str, str]:
        """The options that the other settings leave without effect, each with the reason."""
        return {}

    def remarks(self) -> list[str]:
        """What the user should know of how the data was read."""
        return []

    def preprocessing(self) -> dict[str, Any] | None:
        """How raw files become inputs, as primitives. Checkpoints keep it for `predict` and `export`."""
        return None

    def stated_preprocessing(self) -> dict[str, Any]:
        """The part of `preprocessing` that the settings give, with no file read."""
        return {}

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        """Prepare inputs as a trained learner expects, where this source leaves a choice."""

    def splits(self, stage: str) -> tuple[Split, ...]:
        """The splits that a Trainer stage reads. Fitting never reads the test split."""
        if stage == "fit":
            return ("train",) if self.trainer and self.trainer.limit_val_batches == 0 else ("train", "val")
        return ("val",) if stage == "validate" else ("test",)

    def setup(self, stage: str) -> None:
        if (trainer := self.trainer) and trainer.world_size != (asked := trainer.num_devices * trainer.num_nodes):
            raise InputError(
                f"The Trainer has {asked} devices, but the job was launched with {trainer.world_size} process(es). "
                f"Under SLURM, ask for --ntasks-per-node={trainer.num_devices}, and start it with srun."
            )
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

    def train_dataloader(self) -> Loader:
        """One pass is the Trainer's `max_steps`, or 500 steps where it counts epochs."""
        trainer = self.trainer
        steps = trainer.max_steps if trainer and trainer.max_steps > 0 else STEPS_PER_EPOCH
        batches_per_step = trainer.accumulate_grad_batches if trainer else 1
        loader = self._shared("train", self.tasks_per_step, steps * batches_per_step * self.tasks_per_step)
        if trainer:
            loader.first_batch = self._batches_done
        return loader

    def val_dataloader(self) -> Loader:
        return self._shared("val", self._evaluation_batch("val"), self.val_episodes)

    def test_dataloader(self) -> Loader:
        return self._shared("test", self._evaluation_batch("test"), self.test_episodes)

    def predict_dataloader(self) -> Loader:
        """The test episodes."""
        return self.test_dataloader()

    def _batches_done(self) -> int:
        """Counted, rather than derived from the steps, because a callback may change the accumulation."""
        assert self.trainer is not None
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]

    def _seed(self, split: Split) -> int:
        return self.seed if split == "train" else self.eval_seed

    def _shared(self, split: Split, batch_size: int, episodes: int) -> Loader:
        loader = self._loader(split, batch_size, episodes)
        if self.trainer:
            loader.rank, loader.world_size = self.trainer.global_rank, self.trainer.world_size
            loader.batch_size = max(batch_size, loader.world_size)
        return loader
