"""The base LightningModule: the outer loop, scores and checkpoints, whatever a task is."""

from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from datamodules import InputError, TaskStream
from datamodules.errors import require_at_least
from fewshot.compat import slurm
from fewshot.interfaces.trainable import Trainable
from fewshot.learners import restoring
from fewshot.learners.hooks import essential, keep_essential_hooks
from fewshot.recipes.building import flatten
from fewshot.recipes.ownership import is_stock
from fewshot.recipes.recording import describe
from fewshot.records.checkpoint import CheckpointRecord, History
from fewshot.training.optimisation import Choice, OuterLoop
from fewshot.training.reporting import report
from fewshot.training.scores import Scores
from fewshot.training.step import Fit


class Learner(Trainable):
    """What `MetaLearner`, which learns from examples, shares with `PolicyLearner`, which learns from rewards.

    Examples:
        >>> learner = fewshot.MAML(fewshot.MLP(1, 1), optimizer="sgd", lr=0.01, schedule="cosine")
        >>> isinstance(learner, fewshot.Learner)
        True

    Args:
        network: The module that is trained.
        optimizer: The outer optimiser: `adam`, `sgd`, `muon` (Adam but for convolution filters), `muon-all` (for
            weight matrices too), or a class path.
        lr: The outer learning rate.
        weight_decay: Decay of the weight matrices and filters.
        schedule: How the outer rate falls: `constant`, `linear`, `cosine`, `halving`, or a scheduler's class path.
        warmup: The fraction of the run over which the rate first rises.
        halve_every: Steps between halvings, under the `halving` schedule.
        tasks_per_chunk: How many tasks run together; 1 is a plain loop. By default, set by their size.
    """

    #: The kind of DataModule that it learns from.
    takes: ClassVar[type[TaskStream]]
    #: Whether the network ends in one output per way, target or action, rather than in features.
    needs_head: ClassVar[bool] = False
    #: The weights and buffers that `adapt` does not read.
    for_training_only: ClassVar[Collection[str]] = ()
    #: These exist only while the Trainer fits, or evaluates.
    fit_state: Fit
    evaluator: Any

    def __init__(
        self,
        network: nn.Module,
        *,
        optimizer: Choice = "adam",
        lr: float = 0.001,
        weight_decay: float = 0.0,
        schedule: Choice = "constant",
        warmup: float = 0.0,
        halve_every: int = 2000,
        tasks_per_chunk: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is {network!r}.")
        require_at_least(0, lr=lr)
        require_at_least(1, tasks_per_chunk=tasks_per_chunk)
        self.network, self.lr, self.tasks_per_chunk = network, lr, tasks_per_chunk
        self.outer_loop = OuterLoop(optimizer, weight_decay, schedule, warmup, halve_every)
        self.register_buffer("progress", torch.zeros(()), persistent=False)
        self.history = History()
        self.plan = self.preprocessing = None
        #: The latest validation or test.
        self.scores: Scores | None = None

    def __init_subclass__(cls) -> None:
        keep_essential_hooks(cls, Learner)

    @LightningModule.trainer.setter  # type: ignore[attr-defined,untyped-decorator]
    def trainer(self, trainer: Trainer | None) -> None:
        slurm.ignore_hpc_checkpoints(trainer)
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    # What a family of methods writes.

    def check(self, data: Any, stage: str) -> None:
        """Raise `InputError` if this learner cannot run that Trainer stage on that data."""
        raise NotImplementedError

    def new_fit(self) -> Fit:
        """The object that takes this learner's training steps."""
        raise NotImplementedError

    def new_evaluator(self, fit: Fit | None) -> Any:
        """An object that has `score(batch)`, `predict(batch)` and `finish()`."""
        raise NotImplementedError

    def prepare(self, data: Any, stage: str) -> None:
        """Take note of what is about to be trained or scored. `data` is `None` under a loader of the user's own."""
        if data and not isinstance(data, self.takes):
            raise InputError(
                f"{type(self).__name__} cannot learn from {type(data).__name__}: one is for reinforcement learning, "
                "and the other for examples with labels or targets. `fewshot presets` lists pairs that suit."
            )
        if stage != "fit":
            keep_preprocessing(self.preprocessing, data)
            return
        restoring.forget_altered_network(self)
        self.preprocessing = data.preprocessing() if data else self.preprocessing

    def idle_options(self) -> dict[str, str]:
        """The options that the other settings leave without effect, each with the reason."""
        return self.outer_loop.idle_options()

    def before_saving(self, data: Any) -> None:
        """Bring up to date whatever in `history` follows from the weights."""

    def weights_replaced(self) -> None:
        """Called after other weights have been loaded into the network."""

    # Before the first step.

    @essential
    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-mixed", "16-true", "bf16-true"):
            raise InputError("Inner updates need float32. For reduced precision, use bf16-mixed.")
        if self.trainer.strategy.root_device.type == "mps":
            raise InputError("Apple's MPS lacks the float64 that gradients are checked in. Set accelerator to cpu.")
        data = getattr(self.trainer, "datamodule", None)
        self.prepare(data := data if isinstance(data, TaskStream) else None, stage)
        if data:
            self.check(data, stage)
        # This package sets buffers alike in every process, so DDP need not send them at each step.
        own = [name for name, _ in self.named_buffers()] if is_stock(self) else ["progress"]
        self._ddp_params_and_buffers_to_ignore = own
        if not self.hparams:
            self.save_hyperparameters(flatten(describe(self), "model") | {"model.lr": self.lr})

    # Training.

    def configure_optimizers(self) -> Any:
        return self.outer_loop.configure(self, self.lr)

    @essential
    def on_fit_start(self) -> None:
        if not self.training:
            self.train()

    @essential
    def on_train_start(self) -> None:
        self.fit_state = self.new_fit()

    @essential
    def on_train_epoch_start(self) -> None:
        self.fit_state.start_epoch()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """The batch's mean loss. Its meta-gradient has been taken task by task, and `backward` only hands it over."""
        return self.fit_state.loss(batch)

    @essential
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.fit_state.before_update(optimizer)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.fit_state.clip()

    @essential
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.fit_state.after_batch()

    @essential
    def on_train_end(self) -> None:
        del self.fit_state  # Compiled code cannot be copied or pickled with the learner.

    @essential
    def on_fit_end(self) -> None:
        """Leave the learner ready to use, as `load` does."""
        self.eval()

    # Evaluation.

    @essential
    def on_validation_start(self) -> None:
        fitting = self.trainer.state.fn == "fit"
        if not fitting:
            slurm.stop_without_saving(self.trainer)
        self.evaluator = self.new_evaluator(getattr(self, "fit_state", None) if fitting else None)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.evaluator.score(batch)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor | list[Tensor]:
        """What a batch of test tasks gives after adapting: (tasks, queries, …) predictions, or returns."""
        return self.evaluator.predict(batch)

    @essential
    def on_validation_epoch_end(self) -> None:
        self.scores = self.evaluator.finish()
        del self.evaluator  # It holds the features of a whole split.
        report(self, "test" if self.trainer.testing else "val", self.scores.scalars())

    on_test_start = on_predict_start = on_validation_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    # Checkpoints.

    @essential
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = restoring.record_of(self)
        self.before_saving(getattr(self._trainer, "datamodule", None))
        record.write_into(checkpoint)

    @essential
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restoring.apply_record(self, CheckpointRecord.of(checkpoint))
        keep_preprocessing(self.preprocessing, getattr(self._trainer, "datamodule", None))
        self.weights_replaced()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: Collection[str] = (),
        **changes: Any,
    ) -> Self:
        """The stored learner with its settings, but for `changes`. It loads tensors and primitives only."""
        learner = restoring.load_as(cls, checkpoint_path, trust, strict is not False, changes)
        return learner.to(map_location) if isinstance(map_location, str | torch.device) else learner


def keep_preprocessing(trained: dict[str, Any] | None, data: Any) -> None:
    """Have data of the kind that a learner was trained on prepared as it was then, rather than measured anew."""
    if trained and isinstance(data, TaskStream) and data.stated_preprocessing().items() <= trained.items():
        data.adopt(trained)
